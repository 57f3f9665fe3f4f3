"""Turns torch's CUDA errors into one line that says whether the process can go on."""

from __future__ import annotations

import torch

from dpa_ros.errors import DeviceError


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def device_error(error: RuntimeError, device: torch.device) -> DeviceError:
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        # A fault such as a bad address poisons the context, and every later call repeats it.
        return DeviceError(f"the GPU failed ({first_line(error)}); restart the process", needs_restart=True)
    return DeviceError(f"the GPU failed ({first_line(error)}); the next chunk may work", needs_restart=False)
