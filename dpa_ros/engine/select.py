"""Choosing a device and an engine, and saying why a faster one was passed over."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

import torch

from dpa_ros.engine.base import Engine
from dpa_ros.engine.cpu.engine import CpuEngine
from dpa_ros.engine.cuda.engine import CudaEngine, TorchGraphEngine
from dpa_ros.engine.cuda.unet.persistent_loop import PersistentLoop
from dpa_ros.engine.cuda.unet.staged_loop import StagedLoop
from dpa_ros.engine.eager import EagerEngine
from dpa_ros.errors import EngineBrokenError, EngineUnavailableError, InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule
from dpa_ros.util.text import one_line

logger = logging.getLogger(__name__)

# Fastest first. Each is made from (model, schedule, device).
ENGINES: dict[str, Callable[..., Engine]] = {
    PersistentLoop.name: partial(CudaEngine, PersistentLoop),
    StagedLoop.name: partial(CudaEngine, StagedLoop),
    "cpu": CpuEngine,
    TorchGraphEngine.name: TorchGraphEngine,
    "eager": EagerEngine,
}
# These take `precision` too.
INT8_ENGINES: tuple[str, ...] = (PersistentLoop.name, StagedLoop.name, "cpu")


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise InputError(f"device {name!r} is unknown; use auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name!r} is not there: torch sees {torch.cuda.device_count()} GPUs; use auto or cpu")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def require_precision(name: str, precision: str) -> None:
    if precision == "int8" and name not in INT8_ENGINES:
        raise EngineUnavailableError(f"{name} has no int8; use fp16, or one of {', '.join(INT8_ENGINES)}")


def make_engine(
    name: str,
    model: DiffusionPolicy,
    schedule: Schedule,
    device: torch.device,
    threads: int | None = None,
    precision: str = "fp16",
) -> Engine:
    """The engine of that name, or `EngineUnavailableError`."""
    if name not in ENGINES:
        raise InputError(f"engine {name!r} is unknown; use one of {', '.join(ENGINES)}")
    options: dict[str, object] = {"threads": threads} if name == "cpu" else {}
    require_precision(name, precision)
    if name in INT8_ENGINES:
        options["precision"] = precision
    return ENGINES[name](model, schedule, device, **options)


def fastest_engine(
    model: DiffusionPolicy,
    schedule: Schedule,
    device: torch.device,
    threads: int | None = None,
    precision: str = "fp16",
) -> tuple[Engine, str]:
    """The first engine that can run here, and why it is not a faster one ("" if there is none).

    A broken engine is passed over too, since a slow robot is better than none, but that is logged as an error.
    """
    passed_over: dict[str, list[str]] = {}
    any_broken = False

    def reasons() -> str:
        return "; ".join(f"not {' or '.join(names)}: {why}" for why, names in passed_over.items())

    for name in ENGINES:
        try:
            offered = precision if name in INT8_ENGINES else "fp16"
            return make_engine(name, model, schedule, device, threads, offered), reasons()
        except EngineUnavailableError as error:
            why = one_line(error)
            if isinstance(error, EngineBrokenError):
                logger.error("The %s engine is broken: %s", name, why)
                any_broken = True
            passed_over.setdefault(why, []).append(name)
    raise (EngineBrokenError if any_broken else EngineUnavailableError)(f"no engine can run ({reasons()})")
