"""Capturing GPU work as a CUDA graph, which the driver then replays in one call.

While `torch.cuda.CUDAGraph` captures, PyTorch refuses every other thread its random numbers. An engine draws none on
the GPU, so `record` asks the driver for the capture, and PyTorch only for a pool of memory.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p

import torch

from dpa_ros.engine.cuda.driver import DriverStream, call, check, driver
from dpa_ros.errors import EngineUnavailableError

ATTEMPTS = 3
HAS_THREAD_POOLS = hasattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool")  # from torch 2.8 on

_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: other threads may allocate and wait for their streams
_INVALIDATED = 901  # CUDA_ERROR_STREAM_CAPTURE_INVALIDATED


class CaptureInterruptedError(EngineUnavailableError):
    pass


def rehearse(work: Callable[[], object], stream: torch.cuda.Stream) -> None:
    """Runs `work` to its end on the stream that will capture it. Libraries cannot set themselves up in a capture."""
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        work()
    stream.synchronize()


def capture(work: Callable[[], object], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Records `work` without running it. It must use only tensors that stay in place, and never wait for the GPU."""
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the current stream, which a failed capture does not.
    # In the default error mode, another thread's allocation would end the capture.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph


def record(work: Callable[[], object], stream: torch.cuda.Stream) -> Callable[[], None]:
    """Returns what replays `work` on `stream`. `work` is as `capture` wants it, and has been rehearsed."""
    if not HAS_THREAD_POOLS:
        return functools.partial(_replay_on, capture(work, stream), stream)
    for _ in range(ATTEMPTS - 1):
        try:
            return _DriverGraph(work, stream).replay
        except CaptureInterruptedError:
            continue
    return _DriverGraph(work, stream).replay


def _replay_on(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        graph.replay()


class _DriverGraph:
    def __init__(self, work: Callable[[], object], stream: torch.cuda.Stream) -> None:
        with torch.cuda.stream(stream), self._own_memory(stream.device.index):
            self._stream, self._graph = DriverStream(stream), c_void_p()
            captured = self._capture(work)
            try:
                call("cuGraphInstantiateWithFlags", byref(self._graph), captured, ctypes.c_uint64(0))
            finally:
                driver().cuGraphDestroy(captured)
        weakref.finalize(self, driver().cuGraphExecDestroy, self._graph).atexit = False

    def replay(self) -> None:
        self._stream.enqueue("cuGraphLaunch", self._graph)

    @contextmanager
    def _own_memory(self, device: int) -> Iterator[None]:
        """Tensors that the work frees are written again by each replay, so nobody else may be given their memory."""
        pool = torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, device, pool).atexit = False
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(device, pool)

    def _capture(self, work: Callable[[], object]) -> c_void_p:
        captured = c_void_p()
        call("cuStreamBeginCapture_v2", self._stream.handle, _THREAD_LOCAL)
        try:
            work()
        finally:
            status = driver().cuStreamEndCapture(self._stream.handle, byref(captured))
            if status == _INVALIDATED:  # which is also why `work` failed, if it did
                raise CaptureInterruptedError(
                    "its CUDA graph's capture was interrupted; while a policy loads, other threads must wait for "
                    "their own streams, and not call torch.cuda.synchronize()"
                )
        check("cuStreamEndCapture", status)
        return captured
