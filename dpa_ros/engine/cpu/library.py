"""Builds and loads csrc/cpu/, and gives it threads and memory."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import platform
import shutil
import weakref
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from dpa_ros.engine.build import CSRC, Recipe, build_library, load_library
from dpa_ros.errors import EngineUnavailableError

# Named sets, not -march=native: the flags key the cache, which machines may share.
INSTRUCTION_SETS = {
    "avx512": ("-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma"),
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "neon": ("-fno-schedule-insns",),  # g++ would move loads so early that the sums no longer fit the registers
}
# The two math flags let loops with comparisons and roots vectorise. Unlike -ffast-math, they keep NaN.
_FLAGS = ("-std=c++17", "-O3", "-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast", "-fopenmp-simd")
_LIBRARY_FLAGS = ("-pthread", "-fPIC", "-fvisibility=hidden")
_CACHE_LINE = 64
_SLAB_BYTES = 64 * 2**20  # only the pages that are touched cost anything


def native_instruction_set() -> str:
    """The widest set that PyTorch uses here, so ATEN_CPU_CAPABILITY=avx2 holds both back."""
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    if (capability := torch.backends.cpu.get_cpu_capability().lower()) in INSTRUCTION_SETS:
        return capability
    raise EngineUnavailableError("the cpu kernels need a processor with AVX2, AVX-512 or 64-bit NEON")


def find_compiler() -> str:
    if chosen := os.environ.get("CXX"):
        if found := shutil.which(chosen):
            return found
        raise EngineUnavailableError(f"the C++ compiler CXX={chosen!r} was not found; name one program, or unset CXX")
    if found := shutil.which("g++") or shutil.which("clang++"):
        return found
    raise EngineUnavailableError("no C++ compiler was found; install g++ (`sudo apt install g++`), or set CXX")


def cpu_recipe(instruction_set: str, compiler: str) -> Recipe:
    sources = tuple(sorted((CSRC / "cpu").glob("*.cpp")))
    flags = (*_FLAGS, *_LIBRARY_FLAGS, *INSTRUCTION_SETS[instruction_set])
    return Recipe(f"cpu-{instruction_set}", compiler, sources, flags, ("-pthread",))


def build_cpu_library() -> Path:
    """Builds the kernels for this machine unless they are cached, or raises `EngineUnavailableError`."""
    return build_library(cpu_recipe(native_instruction_set(), find_compiler()))


def load_cpu_library() -> ctypes.CDLL:
    library = load_library(build_cpu_library())
    for function, arguments, result in (
        (library.dpa_cpu_start_pool, [c_int], c_void_p),
        (library.dpa_cpu_stop_pool, [c_void_p], None),
        (library.dpa_cpu_winograd_scratch_size, [c_int], c_size_t),
        (library.dpa_cpu_int8_channels, [], c_int),
        (library.dpa_cpu_encode, [c_void_p] * 3, None),
        (library.dpa_cpu_denoise, [c_void_p] * 7 + [c_int], None),
    ):
        function.argtypes, function.restype = arguments, result
    return library


class ThreadPool:
    """The library's worker threads. They end when this object is dropped."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self.threads = library, threads
        self._start()

    @property
    def address(self) -> int:
        if self._process != os.getpid():  # threads do not survive a fork
            self._start()
        return self._address

    def _start(self) -> None:
        self._process, self._address = os.getpid(), self._library.dpa_cpu_start_pool(self.threads)
        if not self._address:
            raise EngineUnavailableError(f"the system refused to start {self.threads} threads; ask for fewer")
        # At exit a daemon thread may still be inside a chunk.
        weakref.finalize(self, _stop_pool, self._library, self._address, self._process).atexit = False


def _stop_pool(library: ctypes.CDLL, address: int, process: int) -> None:
    if process == os.getpid():
        library.dpa_cpu_stop_pool(address)


class Memory:
    """Cuts arrays from slabs of huge pages, which saves a TLB miss every 4 KB of weights, and keeps them alive."""

    def __init__(self) -> None:
        self._slabs: list[np.ndarray] = []
        self._free = np.empty(0, np.uint8)

    def zeros(self, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Starts on a cache line, so that no vector straddles two."""
        return self._cut(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def store(self, values: ArrayLike | Tensor, dtype: DTypeLike = np.float32) -> int:
        """The address of a copy."""
        source = np.asarray(values.detach() if isinstance(values, Tensor) else values)
        copy = self.zeros(*source.shape, dtype=dtype)
        copy[...] = source
        return copy.ctypes.data

    def _cut(self, size: int) -> np.ndarray:
        if size >= len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only advice, which not every system takes
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(slab, np.uint8)
            self._slabs.append(self._free)
        block, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return block
