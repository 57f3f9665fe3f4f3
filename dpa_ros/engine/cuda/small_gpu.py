"""A part of a GPU that plays a small card, so that one large GPU can show how the kernels suit the others.

The part is a green context, whose streams reach only some multiprocessors. Inside `confined`, torch's current stream is
one of those. An engine made there takes its other streams and its limits from that stream, and keeps them for good.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from contextlib import AbstractContextManager, nullcontext
from ctypes import byref, c_uint, c_void_p

import torch

from dpa_ros.engine.cuda.driver import NON_BLOCKING, OwnStream, call, driver
from dpa_ros.errors import InputError

_STREAMS = 16  # handed out in turn, as torch does with its own
_MULTIPROCESSORS, _IGNORE_CLUSTERS, _DEFAULT_STREAM = 1, 1, 1  # of three enums in cuda.h
_Resource, _COUNT = c_uint * 128, 24  # `CUdevResource` with room to grow, and where its count of multiprocessors is
_by_stream: dict[int, SmallGpu] = {}


class SmallGpu:
    architecture = 80  # whose instructions our kernels keep to
    shared_bytes = 99 << 10  # of a block on an RTX card

    def __init__(self, device: torch.device, multiprocessors: int) -> None:
        self.multiprocessors = multiprocessors
        description, context, streams = c_void_p(), c_void_p(), []
        call("cuDevResourceGenerateDesc", byref(description), byref(_split(device, multiprocessors)), 1)
        call("cuGreenCtxCreate", byref(context), description, device.index, _DEFAULT_STREAM)
        for _ in range(_STREAMS):
            call("cuGreenCtxStreamCreate", byref(handle := c_void_p()), context, NON_BLOCKING, 0)
            streams.append(torch.cuda.ExternalStream(handle.value, device))
        _by_stream.update({stream.cuda_stream: self for stream in streams})
        self.streams = itertools.cycle(streams)


_make_once = functools.cache(SmallGpu)


def confined(device: torch.device, multiprocessors: int | None) -> AbstractContextManager[object]:
    """Keeps this thread's work, and the engines that it makes, to so many multiprocessors. None keeps nothing back."""
    if multiprocessors is None:
        return nullcontext()
    if multiprocessors < 1:
        raise InputError(f"multiprocessors must be 1 or more, not {multiprocessors}")
    if device.type != "cuda":
        raise InputError("multiprocessors are a GPU's, and the device is the CPU; use threads there")
    if not hasattr(driver(), "cuGreenCtxStreamCreate"):
        raise InputError("this driver cannot confine a process to some multiprocessors; that needs 555 or later")
    torch.zeros(1, device=device)  # a green context is a part of the ordinary one, which this starts
    return torch.cuda.stream(next(_make_once(device, multiprocessors).streams))


def small_gpu(device: torch.device) -> SmallGpu | None:
    """The part that torch's current stream is confined to, if it is."""
    return _by_stream.get(torch.cuda.current_stream(device).cuda_stream) if _by_stream else None


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """One that reaches the same multiprocessors as the current stream."""
    return next(part.streams) if (part := small_gpu(device)) else OwnStream.on(device)


def _split(device: torch.device, multiprocessors: int) -> ctypes.Array[c_uint]:
    whole, part = _Resource(), _Resource()
    call("cuDeviceGetDevResource", device.index, byref(whole), _MULTIPROCESSORS)
    if multiprocessors > whole[_COUNT]:
        raise InputError(f"the GPU has only {whole[_COUNT]} multiprocessors, not {multiprocessors}")
    if multiprocessors == whole[_COUNT]:
        return whole
    # The driver rounds up. It has finer steps if the part need not hold whole clusters, which cuDNN would like to use.
    for flags in (0, _IGNORE_CLUSTERS):
        arguments = byref(part), byref(c_uint(1)), byref(whole), None, flags, multiprocessors
        if not driver().cuDevSmResourceSplitByCount(*arguments) and part[_COUNT] == multiprocessors:
            return part
    nearest = part[_COUNT] or whole[_COUNT]
    raise InputError(f"this GPU cannot be confined to {multiprocessors} multiprocessors; try {nearest}")
