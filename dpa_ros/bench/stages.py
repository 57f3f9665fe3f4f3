"""Looks inside a UNet step: each stage's error against the interpreter, and the kernels' own clock."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from dpa_ros.bench.references import mean_relative_error
from dpa_ros.engine.cuda.pipeline import Pipeline
from dpa_ros.engine.cuda.unet.packing import channel_order
from dpa_ros.engine.cuda.unet.tiling import PADDING
from dpa_ros.engine.interpreter import run_stage
from dpa_ros.engine.plan import SAMPLE, Plan


def read_tensors(plan: Plan, pipeline: Pipeline, sample: Tensor) -> dict[int, Tensor]:
    """What a run of `unet_probe` on `sample` left in every tensor, as the interpreter holds them."""
    tensors = {SAMPLE: sample.T}
    for index, shape in list(enumerate(plan.shapes))[1:]:
        # The last stage stores its result as the next sample.
        stored = pipeline.stages.values[SAMPLE if index == plan.stages[-1].output else index].cpu().float()
        order = channel_order(shape)
        tensors[index] = stored.permute(0, 2, 4, 1, 3).reshape(len(order), -1)[:, : shape.length][order != PADDING]
    return tensors


def stage_errors(plan: Plan, tensors: dict[int, Tensor], film: Tensor) -> list[float]:
    """Each stage is given the kernel's own inputs, so that one stage's error does not count against the next."""
    normalised = plan.normalised

    def comparable(index: int, values: Tensor) -> Tensor:
        if index not in normalised:
            return values
        groups = values.reshape(plan.shapes[index].groups, -1)
        return groups - groups.mean(dim=1, keepdim=True)  # the kernels drop what GroupNorm would

    return [
        max(
            mean_relative_error(comparable(index, tensors[index]), comparable(index, expected))
            for index, expected in run_stage(plan, stage, tensors, film).items()
        )
        for stage in plan.stages
    ]


def phase_seconds(pipeline: Pipeline) -> np.ndarray:
    """(stages, marks): the mean time to each mark from the one before, over all steps but the first."""
    assert pipeline.timeline is not None
    marks = pipeline.timeline.cpu().numpy()
    return np.diff(marks.ravel(), prepend=0).reshape(marks.shape)[1:].mean(axis=0) * 1e-9
