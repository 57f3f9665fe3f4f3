"""The engines, choosing one, and saying why a faster one was passed over."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch

from dpa_ros.engine.cpu.engine import CpuEngine
from dpa_ros.engine.cuda.engine import CudaEngine, TorchGraphEngine
from dpa_ros.engine.cuda.pipeline import Pipeline
from dpa_ros.engine.cuda.unet.loops import PersistentLoop, StagedLoop
from dpa_ros.engine.devices import resolve_device
from dpa_ros.engine.eager import EagerEngine
from dpa_ros.errors import EngineBrokenError, EngineUnavailableError, InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.guide import Guide
from dpa_ros.model.schedule import Schedule
from dpa_ros.util.text import one_line

logger = logging.getLogger(__name__)


class Engine(Protocol):
    """Made from (model, schedule, device).

    Making one raises `EngineUnavailableError` if the machine or the policy rules it out, and the subclass
    `EngineBrokenError` if it should have worked.
    """

    name: str

    def run(
        self,
        observation: Mapping[str, np.ndarray],
        noise: np.ndarray,
        committed: np.ndarray,
        guide: Guide | None = None,
    ) -> np.ndarray:
        """Returns a new float32 array (horizon, action_dim), in the checkpoint's units.

        The caller has checked the arguments: contiguous uint8 frames and float32 vectors, float32 noise
        (1 + draws, horizon, channels), and normalised float32 committed actions (n, action_dim), n >= 0.
        """
        ...


class EngineKind(NamedTuple):
    make: Callable[..., Engine]  # from (model, schedule, device)
    has_int8: bool = False  # then it takes `precision` too
    is_cpu_only: bool = False  # then it takes `threads` too


# Fastest first, as a rule.
ENGINES = {
    PersistentLoop.name: EngineKind(partial(CudaEngine, PersistentLoop), has_int8=True),
    StagedLoop.name: EngineKind(partial(CudaEngine, StagedLoop), has_int8=True),
    CpuEngine.name: EngineKind(CpuEngine, has_int8=True, is_cpu_only=True),
    TorchGraphEngine.name: EngineKind(TorchGraphEngine),
    EagerEngine.name: EngineKind(EagerEngine),
}
INT8_ENGINES = tuple(name for name, kind in ENGINES.items() if kind.has_int8)


def device_for(engine: str | None, device: str) -> torch.device:
    """Whoever names the `cpu` engine means the CPU. `device` says where the others run."""
    return resolve_device("cpu" if engine in ENGINES and ENGINES[engine].is_cpu_only else device)


def require_precision(name: str, precision: str) -> None:
    if precision == "int8" and not (name in ENGINES and ENGINES[name].has_int8):
        raise EngineUnavailableError(f"{name} has no int8; use fp16, or one of {', '.join(INT8_ENGINES)}")


def require_device(name: str, device: torch.device) -> None:
    if name in ENGINES and ENGINES[name].is_cpu_only and device.type != "cpu":
        raise EngineUnavailableError(f"the device is {device}; set it to cpu to use the cpu kernels")


def make_engine(
    name: str,
    model: DiffusionPolicy,
    schedule: Schedule,
    device: torch.device,
    threads: int | None = None,
    precision: str = "fp16",
) -> Engine:
    """The engine of that name, or `EngineUnavailableError`."""
    if not (kind := ENGINES.get(name)):
        raise InputError(f"engine {name!r} is unknown; use one of {', '.join(ENGINES)}")
    require_precision(name, precision)
    require_device(name, device)
    options: dict[str, object] = {"threads": threads} if kind.is_cpu_only else {}
    return kind.make(model, schedule, device, **options, **({"precision": precision} if kind.has_int8 else {}))


def _unless_outrun(engine: Engine) -> Engine:
    """`cuda-persistent` saves the launches, but a few multiprocessors on very fast memory read quicker without it."""
    if isinstance(engine, CudaEngine) and engine.name == PersistentLoop.name and isinstance(engine.pipeline, Pipeline):
        persistent, staged = engine.time_loops(PersistentLoop, StagedLoop)
        if persistent > 1.03 * staged:  # beyond the noise of the timing
            raise EngineUnavailableError(f"it is {persistent / staged - 1:.0%} slower for this policy on this GPU")
    return engine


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
            offered = precision if ENGINES[name].has_int8 else "fp16"
            return _unless_outrun(make_engine(name, model, schedule, device, threads, offered)), reasons()
        except EngineUnavailableError as error:
            why = one_line(error)
            if isinstance(error, EngineBrokenError):
                logger.error("The %s engine is broken: %s", name, why)
                any_broken = True
            passed_over.setdefault(why, []).append(name)
    raise (EngineBrokenError if any_broken else EngineUnavailableError)(f"no engine can run ({reasons()})")
