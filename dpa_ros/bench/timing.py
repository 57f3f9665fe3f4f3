"""Timing calls, and the yardsticks that a time is held against."""

from __future__ import annotations

import math
import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from dpa_ros.engine.cuda.small_gpu import small_gpu
from dpa_ros.util.text import progress_bar

Result = TypeVar("Result")

FEWEST_CALLS = 3  # a time limit never leaves a median with less
WARM_UP_SECONDS = 0.2  # an idle GPU takes a while to raise its clock


@dataclass(frozen=True)
class TimingSummary:
    median: float  # seconds
    p99: float
    count: int

    @classmethod
    def of(cls, seconds: np.ndarray) -> TimingSummary:
        return cls(float(np.median(seconds)), float(np.percentile(seconds, 99)), len(seconds))


def warm_up(call: Callable[[], object]) -> None:
    end = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < end:
        call()


def time_calls(
    call: Callable[[], Result],
    count: int,
    *,
    time_limit: float = math.inf,
    after: Callable[[Result], object] | None = None,
    label: str = "",
) -> TimingSummary:
    """Times `count` calls, or as many as fit `time_limit`. `call` must wait for its device; `after` is not timed."""
    seconds = []
    end = time.perf_counter() + time_limit
    for _ in progress_bar(iterable=range(count), desc=label, leave=False, delay=1, disable=None):
        start = time.perf_counter()
        result = call()
        stop = time.perf_counter()
        seconds.append(stop - start)
        if after is not None:
            after(result)
        if stop > end and len(seconds) >= FEWEST_CALLS:
            break
    return TimingSummary.of(np.array(seconds))


def relative_error(values: np.ndarray, exact: np.ndarray) -> float:
    """The norm of the difference over the norm of `exact`."""
    return float(np.linalg.norm(np.asarray(values, np.float64) - exact) / np.linalg.norm(exact))


def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second: the better of a sum and a copy over a buffer that is larger than any cache."""
    # Repeats hide the cost of launching and waiting, which is a tenth of one pass on a fast GPU.
    size, repeats = (2**30, 10) if device.type == "cuda" else (2**29, 1)
    buffer = torch.ones(size // 4, device=device)
    source, target = buffer.chunk(2)

    def seconds(operation: Callable[[], object]) -> float:
        def run() -> None:
            for _ in range(repeats):
                operation()
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        warm_up(run)
        return time_calls(run, 5).median / repeats

    return size / min(seconds(buffer.sum), seconds(lambda: target.copy_(source)))


def describe_hardware(device: torch.device) -> str:
    """For example `NVIDIA H200, beside AMD EPYC (family 25, model 1, AVX2), torch 2.11.0`. Eager waits on the host."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        if part := small_gpu(device):
            name += f" confined to {part.multiprocessors} multiprocessors"
            name += f" (our kernels: sm_{part.architecture}, {part.shared_bytes >> 10} KB)"
        return f"{name}, beside {_processor()}, torch {torch.__version__}"
    return f"{_processor()}, {torch.get_num_threads()} of {os.cpu_count()} threads, torch {torch.__version__}"


def _processor() -> str:
    """A virtual machine often gives only the brand as the name. The family and model still tell the generation."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    details = [f"{key.split()[-1]} {facts[key]}" for key in ("cpu family", "model", "CPU part") if key in facts]
    details.append(torch.backends.cpu.get_cpu_capability())
    return f"{facts.get('model name', platform.machine())} ({', '.join(details)})"
