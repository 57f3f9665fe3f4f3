"""Choosing a device, and saying in one line why a GPU cannot be used or has failed."""

from __future__ import annotations

import functools
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dpa_ros.engine.cuda.toolkit import driver_major
from dpa_ros.errors import DeviceError, EngineBrokenError, EngineUnavailableError, InputError

JETSON_RELEASE = Path("/etc/nv_tegra_release")  # before JetPack 6, a Jetson has no nvidia-smi

logger = logging.getLogger(__name__)


def resolve_device(name: str) -> torch.device:
    if name == "auto" and not torch.cuda.is_available():
        _warn_of_an_unused_gpu(_why_a_gpu_is_unused())
        name = "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if name not in ("auto", "cuda") and not (kind == "cuda" and index.isdecimal()):
        raise InputError(f"device {name!r} is unknown; use auto, cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise InputError(f"device {name!r} is not there: {why_no_gpu()}, or use cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name!r} is not there: torch sees {torch.cuda.device_count()} GPUs; use auto or cpu")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def why_no_gpu() -> str:
    if torch.cuda.is_available():
        return "the device is the CPU"
    return _why_a_gpu_is_unused() or "torch sees no GPU" + ("" if torch.version.cuda else ", being a CPU build")


def _why_a_gpu_is_unused() -> str | None:
    """None unless the machine has a GPU and torch's build is the cause. pip's default does not suit a Jetson."""
    is_jetson, driver, built_for = JETSON_RELEASE.exists(), driver_major(), torch.version.cuda
    if not built_for and (is_jetson or driver or shutil.which("nvidia-smi")):
        cause = "is a CPU build"
    elif built_for and driver and int(built_for.partition(".")[0]) > driver:
        cause = f"is built for CUDA {built_for}, and the driver runs only up to CUDA {driver}"
    else:
        return None
    cure = "NVIDIA's build for your JetPack" if is_jetson else f"a CUDA {driver} build" if driver else "a CUDA build"
    return f"this machine has an NVIDIA GPU, but torch {torch.__version__} {cause}; install {cure} in its place"


@functools.cache
def _warn_of_an_unused_gpu(why: str | None) -> None:
    if why:
        logger.warning("Using the CPU: %s", why)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def device_error(error: RuntimeError, device: torch.device) -> DeviceError:
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        # A fault such as a bad address poisons the context, and every later call repeats it.
        return DeviceError(f"the GPU failed ({first_line(error)}); restart the process", needs_restart=True)
    return DeviceError(f"the GPU failed ({first_line(error)}); the next chunk may work", needs_restart=False)


@contextmanager
def setting_up_on_gpu() -> Iterator[None]:
    """A lack of memory means that an engine cannot run here. Any other fault means that it is broken."""
    try:
        yield
    except EngineUnavailableError:
        raise
    except torch.cuda.OutOfMemoryError as error:
        raise EngineUnavailableError(
            f"the GPU did not take the model ({first_line(error)}); free its memory, or use device=cpu"
        ) from error
    except RuntimeError as error:
        raise EngineBrokenError(
            f"setting it up failed ({first_line(error)}); try another engine, or device=cpu"
        ) from error
