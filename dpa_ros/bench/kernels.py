"""`dpa bench kernels`: each CUDA kernel beside its PyTorch reference, and where a UNet step's time goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dpa_ros.bench import references
from dpa_ros.bench.models import seeded_observation, unet_alone
from dpa_ros.bench.report import Report
from dpa_ros.bench.timing import describe_hardware, time_calls, warm_up
from dpa_ros.engine.cuda.engine import CudaEngine
from dpa_ros.engine.cuda.graphs import capture, rehearse
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.pipeline import LoopType, Pipeline
from dpa_ros.engine.cuda.small_gpu import new_stream
from dpa_ros.engine.cuda.unet.loops import PersistentLoop, StagedLoop
from dpa_ros.engine.cuda.unet.packing import channel_order
from dpa_ros.engine.cuda.unet.tiling import PADDING
from dpa_ros.engine.interpreter import film_vectors, run_stage
from dpa_ros.engine.plan import SAMPLE, Norm, Stage, UnetPlan, make_plan
from dpa_ros.errors import EngineBrokenError, EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule, make_schedule, unet_probe
from dpa_ros.spec import ImageInput, SamplerSpec
from dpa_ros.util.text import Column, format_megabytes, format_seconds

TOLERANCE = 2e-3
LARGE_TENSOR = (3, 1024, 1024)
# ResNet-18's first and last level, on two frames of 96x96 and of 480x640.
ENCODER_TENSORS = {
    (2, 64, 24, 24): "group",
    (2, 512, 3, 3): "group",
    (2, 64, 120, 160): "batch",
    (2, 512, 15, 20): "batch",
}
REPEATS = 20

_ERROR = Column("error", "mean relative error", "{:.1e}".format)


def graph_seconds(calls: Sequence[Callable[[], object]]) -> float:
    """The GPU's time for one call, with Python out of the way: the calls are replayed in turn from a CUDA graph."""
    stream = new_stream(torch.cuda.current_stream().device)

    def call_each(repeats: int) -> None:
        for call in [*calls] * repeats:
            call()

    rehearse(partial(call_each, 1), stream)
    graph = capture(partial(call_each, REPEATS), stream)

    def replay() -> None:
        for _ in range(5):
            graph.replay()
        torch.cuda.synchronize()

    return time_calls(replay, 9).median / (5 * REPEATS * len(calls))


@torch.no_grad()
def kernel_report(kernels: Kernels) -> Report:
    columns = (
        Column("kernel", "kernel"),
        _ERROR,
        Column("seconds", "ours", format_seconds),
        Column("pytorch_seconds", "PyTorch", format_seconds),
    )
    report = Report("kernels", "Each kernel beside its PyTorch reference", describe_hardware(kernels.device), columns)
    step = make_schedule(SamplerSpec("ddpm")).steps[50]
    tensor_bytes = 4 * int(np.prod(LARGE_TENSOR))
    # Going round several times more memory than L2 holds keeps the cache cold.
    copies = 2 + kernels.limits.l2_bytes // tensor_bytes
    cases = [
        [references.scheduler_case(kernels, LARGE_TENSOR, step) for _ in range(copies)],
        [references.film_case(kernels, 14336, 129, 10)],
        [references.preprocess_case(kernels, ImageInput("small", (96, 96), crop=(84, 84)))],
        [references.preprocess_case(kernels, ImageInput("large", (480, 640), resize=(240, 320), antialias=True))],
        *(
            [references.layer_case(kernels, shape, shape[1], 3, 1, norm, in_half=True)]
            for shape, norm in ENCODER_TENSORS.items()
        ),
        [references.stem_case(kernels, (2, 3, 96, 96), 64, "group", in_half=True)],
        [references.stem_case(kernels, (2, 3, 480, 640), 64, "batch", in_half=True)],
        [references.keypoint_case(kernels, (2, 512, 15, 20), 32)],
    ]
    warm_up(cases[0][0].kernel)
    for case in cases:
        report.rows.append(
            {
                "kernel": case[0].name,
                "error": case[0].error(),
                "seconds": graph_seconds([pair.kernel for pair in case]),
                "pytorch_seconds": graph_seconds([pair.pytorch for pair in case]),
            }
        )
    # The step reads three tensors and writes one, as many bytes as a copy of two.
    buffers = torch.zeros(copies, 2, 2, *LARGE_TENSOR, device=kernels.device)
    copy_seconds = graph_seconds([partial(target.copy_, source) for target, source in buffers])
    share = copy_seconds / report.rows[0]["seconds"]
    report.facts["scheduler_share_of_copy"] = share
    report.notes.append(
        "The engines take the scheduler's step inside the UNet's last stage. The separate kernel only shows how near "
        "a plain one comes to the memory's speed."
    )
    report.notes.append(
        f"With a cold cache the scheduler step moves {4 * tensor_bytes / report.rows[0]['seconds'] / 1e9:.0f} GB/s, "
        f"{share:.0%} of a copy of as many bytes."
    )
    return _judged(report, "kernel")


@torch.no_grad()
def stage_report(kernels: Kernels, policy: DiffusionPolicy, name: str) -> Report:
    columns = (
        Column("stage", "stage"),
        Column("weight_bytes", "weights", format_megabytes),
        _ERROR,
        Column("pytorch_seconds", "PyTorch fp16", format_seconds),
        *(
            Column(key, key, format_seconds)
            for key in (StagedLoop.name, PersistentLoop.name, "wait", "multiply", "finish")
        ),
    )
    report = Report("stages", f"One denoising step of {name}", describe_hardware(kernels.device), columns)
    model, schedule = unet_alone(policy), make_schedule(SamplerSpec("ddim", 50))
    spec, plan = model.spec, make_plan(model, [0])
    observation = seeded_observation(spec)
    noise = np.random.default_rng(0).standard_normal((1, spec.horizon, spec.channels), np.float32)

    def run(loop: LoopType, schedule: Schedule) -> CudaEngine:
        engine = CudaEngine(loop, model, schedule, kernels.device, kernels=kernels, timed=True)
        warm_up(partial(engine.run, observation, noise, np.empty((0, spec.action_dim), np.float32)))
        return engine

    features = model.features({key: torch.tensor(values)[None] for key, values in observation.items()})[0]
    if spec.inpaint:
        noise[0, : spec.obs_steps, spec.action_dim :] = features.numpy()
    film = film_vectors(plan, features.flatten()[: spec.conditioning_size])[0]
    tensors = read_tensors(plan, run(StagedLoop, unet_probe(0)).pipeline, torch.tensor(noise[0]))
    report.rows = [
        {"stage": stage.name, "weight_bytes": _weight_bytes(stage), "error": error, "pytorch_seconds": seconds}
        for stage, error, seconds in zip(
            plan.stages,
            stage_errors(plan, tensors, film),
            _pytorch_seconds(plan, tensors, film, kernels.device),
            strict=True,
        )
    ]
    if spec.inpaint:
        report.rows[-1]["error"] = None  # its output is overwritten with the known values

    for row, phases in zip(report.rows, phase_seconds(run(StagedLoop, schedule).pipeline), strict=True):
        row[StagedLoop.name] = float(phases.sum())
    try:
        for row, phases in zip(report.rows, phase_seconds(run(PersistentLoop, schedule).pipeline), strict=True):
            row[PersistentLoop.name] = float(phases.sum())
            row["wait"], row["multiply"], row["finish"] = phases.tolist()
        report.notes.append(f"wait, multiply and finish are the three parts of {PersistentLoop.name}'s time.")
    except EngineBrokenError as error:
        report.failures.append(f"{PersistentLoop.name} is broken: {error}")
    except EngineUnavailableError as error:
        report.notes.append(f"{PersistentLoop.name} cannot run: {error}")
    summed = [key for key in report.rows[0] if key not in ("stage", "error")]
    report.rows.append({"stage": "whole step"} | {key: sum(row[key] for row in report.rows) for key in summed})
    return _judged(report, "stage")


def read_tensors(plan: UnetPlan, pipeline: Pipeline, sample: Tensor) -> dict[int, Tensor]:
    """What a run of `unet_probe` on `sample` left in every tensor, as the interpreter holds them."""
    tensors = {SAMPLE: sample.T}
    for index, shape in list(enumerate(plan.shapes))[1:]:
        # The last stage stores its result as the next sample.
        stored = pipeline.stages.values[SAMPLE if index == plan.stages[-1].output else index].cpu().float()
        order = channel_order(shape)
        tensors[index] = stored.permute(0, 2, 4, 1, 3).reshape(len(order), -1)[:, : shape.length][order != PADDING]
    return tensors


def stage_errors(plan: UnetPlan, tensors: dict[int, Tensor], film: Tensor) -> list[float]:
    """Each stage is given the kernel's own inputs, so that one stage's error does not count against the next."""
    normalised = plan.normalised

    def comparable(index: int, values: Tensor) -> Tensor:
        if index not in normalised:
            return values
        groups = values.reshape(plan.shapes[index].groups, -1)
        return groups - groups.mean(dim=1, keepdim=True)  # the kernels drop what GroupNorm would

    return [
        max(
            references.mean_relative_error(comparable(index, tensors[index]), comparable(index, expected))
            for index, expected in run_stage(plan, stage, tensors, film).items()
        )
        for stage in plan.stages
    ]


def phase_seconds(pipeline: Pipeline) -> np.ndarray:
    """(stages, marks): the mean time to each mark from the one before, over all steps but the first."""
    assert pipeline.timeline is not None
    marks = pipeline.timeline.cpu().numpy()
    return np.diff(marks.ravel(), prepend=0).reshape(marks.shape)[1:].mean(axis=0) * 1e-9


def _weight_bytes(stage: Stage) -> int:
    shortcut = stage.shortcut.weight if stage.shortcut else None
    return 2 * (stage.weight.numel() + (0 if shortcut is None else shortcut.numel()))


def _pytorch_seconds(plan: UnetPlan, tensors: dict[int, Tensor], film: Tensor, device: torch.device) -> list[float]:
    def moved(values: Tensor) -> Tensor:
        return values.to(device, torch.half).contiguous()

    def on_device(stage: Stage) -> Stage:
        sources = tuple(
            replace(s, norm=s.norm and Norm(moved(s.norm.weight), moved(s.norm.bias))) for s in stage.sources
        )
        shortcut = stage.shortcut
        if shortcut and shortcut.weight is not None and shortcut.bias is not None:
            shortcut = replace(shortcut, weight=moved(shortcut.weight), bias=moved(shortcut.bias))
        return replace(stage, sources=sources, weight=moved(stage.weight), bias=moved(stage.bias), shortcut=shortcut)

    tensors, film = {index: moved(values) for index, values in tensors.items()}, moved(film)
    return [graph_seconds([partial(run_stage, plan, on_device(stage), tensors, film)]) for stage in plan.stages]


def _judged(report: Report, key: str) -> Report:
    wrong = [row for row in report.rows if not (row.get("error") or 0) <= TOLERANCE]
    report.failures += [f"{row[key]} is off by more than {TOLERANCE}" for row in wrong]
    return report
