"""Turns torch's CUDA errors into one line that says whether the engine is at fault, and if the process can go on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dpa_ros.errors import DeviceError, EngineBrokenError, EngineUnavailableError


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
