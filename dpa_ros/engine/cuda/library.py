"""Building the CUDA kernels, and calling them."""

from __future__ import annotations

import ctypes
from pathlib import Path

import torch

from dpa_ros.engine.build import CSRC, Recipe, build_library, load_library
from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.small_gpu import small_gpu
from dpa_ros.engine.cuda.toolkit import find_nvcc, search_flags
from dpa_ros.engine.devices import why_no_gpu
from dpa_ros.errors import EngineBrokenError, EngineUnavailableError

OLDEST_ARCHITECTURE = 80
FLAGS = ("-O3", "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden")
# The slowest to compile come first, so that the others fill the remaining cores.
SOURCES = tuple(sorted(CSRC.rglob("*.cu"), key=lambda path: (not path.stem.startswith(("persistent", "stage")), path)))
# The values of `cudaError_t` that blame the machine. Any other means that a kernel or its launch is wrong.
_MACHINE_ERRORS = {
    2,  # cudaErrorMemoryAllocation
    35,  # cudaErrorInsufficientDriver
    36,  # cudaErrorCallRequiresNewerDriver
    46,  # cudaErrorDevicesUnavailable
    100,  # cudaErrorNoDevice
    720,  # cudaErrorCooperativeLaunchTooLarge: only a part of the GPU is ours
    801,  # cudaErrorNotSupported
    803,  # cudaErrorSystemDriverMismatch
    804,  # cudaErrorCompatNotSupportedOnDevice
}


def target_flag(architecture: int, instruction_set: int | None = None) -> str:
    if instruction_set not in (None, architecture):
        return f"-gencode=arch=compute_{instruction_set},code=sm_{architecture}"
    # Moving registers between warps is offered only to code built for exactly one architecture.
    exact = f"{architecture}a" if architecture >= 90 else architecture
    return f"-gencode=arch=compute_{exact},code=sm_{exact}"


def build_cuda_library(architecture: int, instruction_set: int | None = None, *, to_run_here: bool = True) -> Path:
    """Builds for one compute capability, written as 86 for 8.6, or with only an older one's instructions."""
    if architecture < OLDEST_ARCHITECTURE:
        raise EngineUnavailableError(f"the kernels need sm_{OLDEST_ARCHITECTURE} or later, not sm_{architecture}")
    nvcc, target = find_nvcc(architecture, to_run_here=to_run_here), target_flag(architecture, instruction_set)
    includes, libraries = search_flags(nvcc)
    return build_library(Recipe(f"sm_{architecture}", nvcc, SOURCES, (*FLAGS, target, *includes), (target, *libraries)))


def architecture_of(device: torch.device) -> int:
    if device.type != "cuda":
        raise EngineUnavailableError(why_no_gpu())
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def instruction_set_of(device: torch.device) -> int:
    """The newest architecture whose instructions the kernels may use."""
    architecture, part = architecture_of(device), small_gpu(device)
    return min(architecture, part.architecture) if part else architecture


class Kernels:
    """The built library. Launches go to torch's current stream, so a CUDA graph captures them like its own."""

    def __init__(self, library: Path, device: torch.device) -> None:
        self._library = load_library(library)
        self._library.dpa_error_text.restype = ctypes.c_char_p
        self.device = device
        self.limits = abi.DeviceLimits()
        self._check("reading the GPU's limits", self._library.dpa_device_limits(ctypes.byref(self.limits)))

    @classmethod
    def for_device(cls, device: torch.device) -> Kernels:
        library = build_cuda_library(architecture_of(device), instruction_set_of(device))
        with torch.cuda.device(device):
            kernels = cls(library, device)
        if part := small_gpu(device):
            kernels.limits.multiprocessors = part.multiprocessors
            kernels.limits.shared_bytes = min(kernels.limits.shared_bytes, part.shared_bytes)
        return kernels

    def launch(self, kernel: str, arguments: abi.Struct) -> None:
        stream = torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else None
        error = self._library[f"dpa_{kernel}"](ctypes.byref(arguments), ctypes.c_void_p(stream))
        self._check(f"launching the {kernel} kernel", error)

    def _check(self, action: str, error: int) -> None:
        if error:
            kind = EngineUnavailableError if error in _MACHINE_ERRORS else EngineBrokenError
            raise kind(f"{action} failed: {self._library.dpa_error_text(error).decode()}")
