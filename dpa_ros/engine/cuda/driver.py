"""The few calls that go straight to NVIDIA's driver, which is there wherever torch sees a GPU."""

from __future__ import annotations

import ctypes
import functools
from collections import defaultdict
from ctypes import byref, c_size_t, c_void_p
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

_OUT_OF_MEMORY, NON_BLOCKING = 2, 1  # of two enums in cuda.h


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(function: str, status: int) -> None:
    """Raises what torch would."""
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, byref(text))
        kind = torch.cuda.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA error in {function}: {text.value.decode() if text.value else status}")


def call(function: str, *arguments: object) -> None:
    check(function, getattr(driver(), function)(*arguments))


class DriverStream:
    """Puts work on one of torch's streams without making it the current one, which takes longer than the call."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.handle, self._context = c_void_p(stream.cuda_stream), c_void_p()
        call("cuStreamGetCtx", self.handle, byref(self._context))

    def enqueue(self, function: str, *arguments: object) -> None:
        self.call(function, *arguments, self.handle)

    def call(self, function: str, *arguments: object) -> None:
        call("cuCtxPushCurrent_v2", self._context)  # the calling thread may never have used this GPU
        try:
            call(function, *arguments)
        finally:
            driver().cuCtxPopCurrent_v2(byref(c_void_p()))

    def upload(self, target: Tensor, source: np.ndarray) -> None:
        """The driver copies ordinary memory piece by piece, and sends each piece while it copies the next.

        That is quicker than copying it to pinned memory first.
        """
        assert source.flags.c_contiguous and source.nbytes == target.nbytes
        addresses = c_void_p(target.data_ptr()), c_void_p(source.ctypes.data)
        self.enqueue("cuMemcpyHtoDAsync_v2", *addresses, c_size_t(source.nbytes))


class OwnStream(torch.cuda.ExternalStream):
    """torch hands out 32 streams in turn, so one engine's capture could swallow the work of another that is running.

    One that is dropped is used again, since torch keeps its cached memory and cuBLAS's workspace by stream.
    """

    _spare: ClassVar[defaultdict[torch.device, list[int]]] = defaultdict(list)

    @classmethod
    def on(cls, device: torch.device) -> OwnStream:
        shared = torch.cuda.Stream(device)
        try:
            return cls(cls._spare[shared.device].pop(), device)
        except IndexError:
            DriverStream(shared).call("cuStreamCreate", byref(handle := c_void_p()), NON_BLOCKING)
            return cls(handle.value, device)

    def __del__(self) -> None:
        self._spare[self.device].append(self.cuda_stream)
