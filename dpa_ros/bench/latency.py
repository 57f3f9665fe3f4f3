"""latency-eval: the time of a whole `predict()`, numpy in to numpy out, and whether it stays the same."""

from __future__ import annotations

import os
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dpa_ros.bench.models import seeded_observation
from dpa_ros.bench.peers import PeerPolicy
from dpa_ros.bench.report import Report, row_name
from dpa_ros.bench.settings import COMPILED_PEERS
from dpa_ros.bench.suite import Case, Suite, add_speed_ups
from dpa_ros.bench.timing import describe_hardware, time_calls, warm_up
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import SamplerSpec
from dpa_ros.util.text import Column, Row, format_megabytes, format_seconds, format_yes_no

STANDARD_SAMPLERS = (("ddim", 10), ("ddpm", 100))
COLUMNS = (
    Column("model", "model"),
    Column("sampler", "sampler"),
    Column("steps", "steps"),
    Column("engine", "engine"),
    Column("precision", "precision"),
    Column("eager_difference", "from eager", "{:.1e}".format),
    Column("ready_seconds", "ready", format_seconds),
    Column("evals", "evals"),
    Column("median_seconds", "median", format_seconds),
    Column("p99_seconds", "p99", format_seconds),
    Column("p99_over_median", "p99/median", "{:.2f}".format),
    Column("speed_up", "speed-up", "{:.1f}x".format),
    Column("peer_speed_up", "over best peer", "{:.1f}x".format),
    Column("same_bits", "same bits", format_yes_no),
    Column("host_growth_bytes", "RAM growth", format_megabytes),
    Column("gpu_growth_bytes", "GPU growth", format_megabytes),
    Column("gpu_bytes", "GPU memory", format_megabytes),
    Column("gpu_budget_bytes", "budget", format_megabytes),
)


class _Measured(NamedTuple):
    row: Row
    actions: np.ndarray  # normalised


def bench_latency(suite: Suite) -> Report:
    settings = suite.settings
    report = Report("latency-eval", "Time per chunk, through predict()", describe_hardware(suite.device), COLUMNS)
    is_chosen = settings.checkpoint or settings.sampler or settings.steps is not None
    context_bytes = _gpu_bytes(suite.device)
    for name, model in suite.models():
        has_own = model.spec.sampler != SamplerSpec()
        samplers = ((settings.sampler, settings.steps),) if is_chosen or has_own else STANDARD_SAMPLERS
        groups: list[list[_Measured]] = [[] for _ in samplers]
        # PyTorch comes last, so that the library code which it loads onto the GPU is not counted against the others.
        for case in suite.cases:
            for group, (sampler, steps) in zip(groups, samplers, strict=True):
                measure = partial(_measure, suite, model, case, sampler, steps, context_bytes)
                if measured := suite.attempt(case, measure):
                    group.append(measured)
        for group in groups:
            eager = next((actions for row, actions in group if row["engine"] == "eager"), None)
            for row, actions in group:
                if eager is not None and actions is not eager:
                    row["eager_difference"] = float(np.abs(actions - eager).max())
            rows = [{"model": name, **row} for row, _ in group]
            add_speed_ups(rows)
            report.rows += rows
    for row in report.rows:
        if not row["same_bits"] and row["engine"] not in COMPILED_PEERS:
            report.failures.append(f"{row_name(row)} gave different actions, or NaN, for the same input and noise")
    if any("eager_difference" in row for row in report.rows):
        report.notes.append(
            "From eager is the largest difference in the normalised actions. Random weights magnify it."
        )
    report.notes.append("Ready runs from weights in memory to the first chunk. Growth is over the timed chunks.")
    if suite.device.type == "cuda":
        report.notes.append(
            "GPU memory is what the device has in use beyond the CUDA context, so other programs disturb it. "
            "Its budget is 1.5 times the fp16 weights plus 256 MB."
        )
    return report


def _measure(
    suite: Suite, model: DiffusionPolicy, case: Case, sampler: str | None, steps: int | None, context_bytes: int
) -> _Measured:
    device, engine, observation = suite.device, case.engine, seeded_observation(model.spec)
    start = time.perf_counter()
    policy = (
        PeerPolicy(engine, model, device, sampler, steps)
        if engine in COMPILED_PEERS
        else suite.policy(model, case, sampler=sampler, steps=steps, seed=0)
    )
    predict = partial(policy.predict, observation)
    first = predict()
    ready_seconds = time.perf_counter() - start

    different = 0

    def compare(actions: np.ndarray) -> None:
        nonlocal different
        different += not np.array_equal(actions, first)
        policy.reset()  # so drawing the noise is timed, and yet it is the same each time

    warm_up(predict)
    time_calls(predict, 1)  # the timer loads modules of its own the first time, which is not the policy's growth
    policy.reset()
    host_before, gpu_before = _host_bytes(), _gpu_bytes(device)
    timing = time_calls(
        predict, suite.settings.count, time_limit=suite.time_limit(engine), after=compare, label=str(case)
    )
    row: Row = {
        **case._asdict(),
        "sampler": policy.spec.sampler.kind,
        "steps": policy.spec.sampler.steps,
        "ready_seconds": ready_seconds,
        "evals": timing.count,
        "median_seconds": timing.median,
        "p99_seconds": timing.p99,
        "p99_over_median": timing.p99 / timing.median,
        "same_bits": not different,
        "host_growth_bytes": _host_bytes() - host_before,
    }
    if device.type == "cuda":
        gpu_after, half_weights = _gpu_bytes(device), 2 * sum(weight.numel() for weight in model.parameters())
        row["gpu_growth_bytes"] = gpu_after - gpu_before
        row["gpu_bytes"] = gpu_after - context_bytes
        row["gpu_budget_bytes"] = int(1.5 * half_weights + 256e6)
    return _Measured(row, model.spec.action.normalise(first))


def _host_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _gpu_bytes(device: torch.device) -> int:
    """Asks the driver, since torch's own count leaves out graphs and the libraries' code."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free
