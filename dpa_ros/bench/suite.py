"""Which models and engines a run covers, and what it says about an engine that cannot take part."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch

from dpa_ros.bench.models import standard_model
from dpa_ros.bench.peers import peer_dtype, peer_failures_reported
from dpa_ros.bench.report import Report, row_name
from dpa_ros.bench.settings import COMPILED_PEERS, PEERS, BenchSettings, is_baseline
from dpa_ros.checkpoint import load_model
from dpa_ros.engine.select import ENGINES, require_device, resolve_device
from dpa_ros.errors import DeviceError, EngineBrokenError, EngineUnavailableError, InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.policy import MAX_THREADS, Policy, check_task
from dpa_ros.util.text import Row, one_line

Result = TypeVar("Result")


class Case(NamedTuple):
    engine: str
    precision: str  # of the UNet's weights

    def __str__(self) -> str:
        return row_name(self._asdict())

    @property
    def asked_precision(self) -> str:
        """An engine takes `fp16` to mean its own floating-point weights."""
        return "int8" if self.precision == "int8" else "fp16"


class Suite:
    def __init__(self, settings: BenchSettings) -> None:
        self.settings = settings
        self.device = resolve_device(settings.device)
        peers = PEERS[self.device.type]
        known = dict.fromkeys((*ENGINES, *peers))
        if unknown := [name for name in settings.engines if name not in known]:
            raise InputError(f"engine {unknown[0]!r} is unknown on {self.device}; use one of {', '.join(known)}")
        chosen = {*(settings.engines or (ENGINES if settings.accelerated else ["eager"])), *(peers * settings.peers)}
        # Fastest first, and peers last: one that fails in a graph capture may leave the GPU unusable.
        self.cases = [Case(name, each) for name in known if name in chosen for each in self._precisions(name)]
        self._passed_over: dict[str, list[str]] = {}
        self._failures: list[str] = []
        if settings.threads is not None:
            if not 1 <= settings.threads <= MAX_THREADS:
                raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {settings.threads}")
            torch.set_num_threads(settings.threads)  # every engine and peer follows torch
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.zeros(1, device=self.device)  # no row should pay for the CUDA context

    def models(self) -> Iterator[tuple[str, DiffusionPolicy]]:
        """One at a time, since a wide one takes a gigabyte."""
        settings = self.settings
        if settings.checkpoint or settings.mode == "policy-eval":
            source = settings.checkpoint or "pusht"
            model = load_model(source)
            check_task(model, settings.task, is_needed=settings.mode == "policy-eval")
            yield source, model if settings.mode == "policy-eval" else model.without_text()
        else:
            for name in dict.fromkeys(settings.models or ["reference"]):
                yield name, standard_model(name)

    def policy(self, model: DiffusionPolicy, case: Case, **options: Any) -> Policy:
        return Policy(model, device=str(self.device), engine=case.engine, precision=case.asked_precision, **options)

    def _precisions(self, engine: str) -> list[str]:
        """The baselines run as they are, whatever our engines are asked for."""
        if not is_baseline(engine):
            return list(dict.fromkeys(self.settings.precisions))
        return ["fp16" if engine != "eager" and peer_dtype(self.device) == torch.float16 else "fp32"]

    def time_limit(self, engine: str) -> float:
        return self.settings.baseline_seconds if is_baseline(engine) else math.inf

    def attempt(self, case: Case, measure: Callable[[], Result]) -> Result | None:
        """The measurement, or None if the engine cannot make it: the other rows are still worth having."""
        try:
            require_device(case.engine, self.device)
            with peer_failures_reported() if case.engine in COMPILED_PEERS else nullcontext():
                result = measure()
        except (EngineUnavailableError, DeviceError) as error:
            reason = one_line(error)
            if isinstance(error, (EngineBrokenError, DeviceError)) or case.engine in self.settings.engines:
                self._failures.append(f"{case}: {reason}")
            elif str(case) not in self._passed_over.setdefault(reason, []):
                self._passed_over[reason].append(str(case))
            return None
        gc.collect()  # so that the engine's memory does not count against the next
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return result

    def explain_gaps(self, report: Report) -> None:
        """Adds why rows are missing or short."""
        report.failures += self._failures
        report.notes += [f"Not run: {', '.join(names)}: {reason}" for reason, names in self._passed_over.items()]
        if not self.settings.accelerated:
            report.notes.append("accelerated is false, so no accelerated engine was run.")
        elif not (self.settings.engines or self._failures) and all(is_baseline(row["engine"]) for row in report.rows):
            report.notes.append("No accelerated engine can run here.")
        if any(row.get("evals", math.inf) < self.settings.count for row in report.rows):
            limit = self.settings.baseline_seconds
            report.notes.append(f"Rows with fewer evals were stopped after {limit:g} s; --baseline-seconds sets that.")


def add_speed_ups(rows: list[Row]) -> None:
    """Sets each row of one model and sampler against eager's median, and ours against the fastest baseline's.

    A wrong result earns no speed-up.
    """
    right = [row for row in rows if row.get("agrees", True)]
    baselines = {row["engine"]: row["median_seconds"] for row in right if is_baseline(row["engine"])}
    for row in right:
        if "eager" in baselines and row["engine"] != "eager":
            row["speed_up"] = baselines["eager"] / row["median_seconds"]
        if baselines.keys() - {"eager"} and row["engine"] not in baselines:
            row["peer_speed_up"] = min(baselines.values()) / row["median_seconds"]
