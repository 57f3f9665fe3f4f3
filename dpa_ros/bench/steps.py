"""inference-eval: the time of one denoising step, which is the UNet and the sampler's update."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from dpa_ros.bench.models import seeded_observation, unet_alone
from dpa_ros.bench.peers import prepare_peer
from dpa_ros.bench.report import Report, row_name
from dpa_ros.bench.settings import COMPILED_PEERS, PEER_NAMES, is_baseline
from dpa_ros.bench.suite import Case, Suite, add_speed_ups
from dpa_ros.bench.timing import describe_hardware, memory_bandwidth, relative_error, time_calls, warm_up
from dpa_ros.engine.quantise import Convolution, dequantised, int8_layers
from dpa_ros.engine.select import Engine, make_engine
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.dit import Dit
from dpa_ros.model.schedule import make_schedule, unet_probe
from dpa_ros.model.unet import Unet
from dpa_ros.util.text import Column, Row, format_megabytes, format_seconds

TOLERANCE = 2e-3  # of the UNet's output, relative to float64
PEER_TOLERANCE = 2e-2  # peers keep every activation in fp16
# A wrong sampler step is off by far more. A right one magnifies fp16's rounding, rarely this far.
ACTION_TOLERANCE = 5e-2
PROBES = 8  # inputs behind the error: one gives only 32 numbers, whose norm varies severalfold
# A chunk's own cost should vanish among its steps; on a CPU ten do that, and a hundred take seconds.
DEFAULT_STEPS = {"cuda": 100, "cpu": 10}
COLUMNS = (
    Column("model", "model"),
    Column("engine", "engine"),
    Column("precision", "precision"),
    Column("error", "error", "{:.1e}".format),
    Column("eager_difference", "from eager", "{:.1e}".format),
    Column("setup_seconds", "set-up", format_seconds),
    Column("evals", "evals"),
    Column("median_seconds", "median", format_seconds),
    Column("p99_seconds", "p99", format_seconds),
    Column("speed_up", "speed-up", "{:.1f}x".format),
    Column("peer_speed_up", "over best peer", "{:.1f}x".format),
    Column("step_bytes", "weights", format_megabytes),
    Column("bytes_per_second", "GB/s", lambda speed: f"{speed / 1e9:.1f}"),
    Column("bandwidth_share", "of bandwidth", "{:.0%}".format),
)


def bench_steps(suite: Suite) -> Report:
    report = Report("inference-eval", "Time per denoising step", describe_hardware(suite.device), COLUMNS)
    bandwidth = report.facts["bandwidth_bytes_per_second"] = memory_bandwidth(suite.device)
    for name, model in suite.models():
        trial = _Trial(suite, model)
        attempts = (suite.attempt(case, partial(trial.measure, case)) for case in suite.cases)
        rows = [{"model": name, **row} for row in attempts if row]
        trial.add_differences(rows)
        add_speed_ups(rows)
        report.rows += rows
    for row in report.rows:
        row["bytes_per_second"] = row["step_bytes"] / row["median_seconds"]
        row["bandwidth_share"] = row["bytes_per_second"] / bandwidth
        if not row["agrees"]:
            actions = f", and its actions by {row['eager_difference']:.1e}" if "eager_difference" in row else ""
            report.failures.append(f"{row_name(row)} is off by {row['error']:.1e} on {row['model']}{actions}")
    sampler = trial.sampler
    report.notes += [
        f"An eval is a chunk of {sampler.steps} {sampler.kind} steps with no encoder, divided by {sampler.steps}.",
        f"Error is that of the UNet's output, relative to float64; an engine may have up to {TOLERANCE:g}.",
        f"From eager is the largest difference in the normalised actions; an engine fails above {ACTION_TOLERANCE:g}.",
        f"Weights are the bytes that one step reads. Memory bandwidth, measured now: {bandwidth / 1e9:.1f} GB/s.",
    ]
    if any(row["precision"] == "int8" for row in report.rows):
        report.notes.append("For both limits, int8 is held to PyTorch with the same rounded weights.")
    return report


def step_bytes(denoiser: torch.nn.Module, case: Case) -> int:
    """The bytes of weights that one step reads."""
    if isinstance(denoiser, Dit) and case.engine != "onnxruntime":
        denoiser = denoiser.body
    if is_baseline(case.engine) or not isinstance(denoiser, Unet):
        return (4 if case.precision == "fp32" else 2) * sum(weight.numel() for weight in denoiser.parameters())
    # Our engines take the linear layers out of the loop. An int8 layer has a float32 scale for each output.
    int8 = int8_layers(denoiser, case.precision)
    return sum(
        layer.weight.numel() + 4 * layer.out_channels if layer in int8 else 2 * layer.weight.numel()
        for layer in denoiser.modules()
        if isinstance(layer, Convolution)
    )


class _Trial:
    """One UNet with seeded inputs, and its exact outputs."""

    def __init__(self, suite: Suite, model: DiffusionPolicy) -> None:
        self._suite, self._model = suite, unet_alone(model)
        settings, spec = suite.settings, self._model.spec
        steps = min(DEFAULT_STEPS[suite.device.type], spec.sampler.train_steps)
        kind = settings.sampler or ("euler" if spec.sampler.is_flow else "ddpm")
        self.sampler = replace(spec.sampler, kind=kind, steps=steps if settings.steps is None else settings.steps)
        random = np.random.default_rng(0)
        self._noise = random.standard_normal(replace(spec, sampler=self.sampler).noise_shape, np.float32)
        self._observations = [seeded_observation(spec, seed) for seed in range(PROBES)]
        self._samples = random.standard_normal((PROBES, 1, spec.horizon, spec.channels), np.float32)
        self._probe = unet_probe(spec.sampler.train_steps // 2)
        self._nothing_committed = np.empty((0, spec.action_dim), np.float32)
        self._exact: dict[str, np.ndarray] = {}
        self._actions: dict[Case, np.ndarray] = {}

    def measure(self, case: Case) -> Row:
        model, device, name, precision = self._model, self._suite.device, case.engine, case.asked_precision
        start = time.perf_counter()
        make = (
            prepare_peer(name, model, device)
            if name in COMPILED_PEERS
            else partial(make_engine, name, model, device=device, precision=precision)
        )
        chunk = partial(self._chunk, make(make_schedule(self.sampler)))
        actions = self._actions[case] = chunk()
        setup_seconds = time.perf_counter() - start

        probe = make(self._probe)
        probes = zip(self._observations, self._samples, strict=True)
        output = np.stack([probe.run(observation, sample, self._nothing_committed) for observation, sample in probes])
        if precision not in self._exact:
            self._exact[precision] = self._float64_output(precision)
        error = relative_error(output, self._exact[precision]) if np.isfinite(actions).all() else float("nan")
        warm_up(chunk)
        timing = time_calls(chunk, self._suite.settings.count, time_limit=self._suite.time_limit(name), label=str(case))
        return {
            **case._asdict(),
            "sampler": self.sampler.kind,
            "steps": self.sampler.steps,
            "error": error,
            "agrees": error <= (PEER_TOLERANCE if name in PEER_NAMES else TOLERANCE),
            "setup_seconds": setup_seconds,
            "evals": timing.count,
            "median_seconds": timing.median / self.sampler.steps,
            "p99_seconds": timing.p99 / self.sampler.steps,
            "step_bytes": step_bytes(model.denoiser, case),
        }

    def add_differences(self, rows: list[Row]) -> None:
        eager = self._actions.get(Case("eager", "fp32"))
        if eager is None:
            return
        expected = {"fp16": eager}
        if any(row["precision"] == "int8" for row in rows):
            rounded = make_engine("eager", dequantised(self._model), make_schedule(self.sampler), self._suite.device)
            expected["int8"] = self._chunk(rounded)
        for row in (row for row in rows if row["engine"] != "eager"):
            actions = self._actions[Case(row["engine"], row["precision"])]
            row["eager_difference"] = float(np.abs(actions - eager).max())
            if row["engine"] not in PEER_NAMES:
                row["agrees"] &= bool(np.abs(actions - expected[row["precision"]]).max() <= ACTION_TOLERANCE)

    def _chunk(self, engine: Engine) -> np.ndarray:
        return engine.run(self._observations[0], self._noise, self._nothing_committed)

    def _float64_output(self, precision: str) -> np.ndarray:
        """int8 is held to its own rounded weights. Its distance from eager shows what the rounding costs."""
        device, model = self._suite.device, dequantised(self._model, precision)

        def exact(values: torch.Tensor | np.ndarray) -> torch.Tensor:
            return torch.as_tensor(values).to(device).double()

        state = {name: exact(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        batch = {name: exact(np.stack([each[name] for each in self._observations])) for name in self._observations[0]}
        with torch.no_grad():
            return torch.func.functional_call(model, state, (batch, exact(self._samples), self._probe)).cpu().numpy()
