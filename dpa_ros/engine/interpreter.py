"""Runs a plan in PyTorch. It says what each stage means, and tells a planner's bug from a kernel's."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from dpa_ros.engine.plan import Source, Stage, UnetPlan
from dpa_ros.spec import NORM_EPSILON


def film_vectors(plan: UnetPlan, conditioning: Tensor) -> Tensor:
    """(steps, FiLM values) for one chunk."""
    return plan.film_table + plan.film_weight @ F.mish(conditioning)


def run_stage(plan: UnetPlan, stage: Stage, tensors: Mapping[int, Tensor], film: Tensor) -> dict[int, Tensor]:
    """The tensors (channels, length) that a stage writes, given one row of `film_vectors`."""
    x = torch.cat([_load(plan, source, tensors, film) for source in stage.sources])
    spread = x
    if stage.spread > 1:
        spread = x.new_zeros(len(x), (x.shape[1] - 1) * stage.spread + 1)
        spread[:, :: stage.spread] = x
    written = {stage.output: F.conv1d(spread, stage.weight, stage.bias, stage.stride, stage.padding)}
    if shortcut := stage.shortcut:
        written[shortcut.output] = x if shortcut.weight is None else F.conv1d(x, shortcut.weight, shortcut.bias)
    return written


def _load(plan: UnetPlan, source: Source, tensors: Mapping[int, Tensor], film: Tensor) -> Tensor:
    x = tensors[source.tensor]
    if source.norm:
        groups = plan.shapes[source.tensor].groups
        x = F.mish(F.group_norm(x[None], groups, source.norm.weight, source.norm.bias, NORM_EPSILON)[0])
    if source.film:
        if source.film.scale is not None:
            x = x * film.narrow(0, source.film.scale, len(x))[:, None]
        x = x + film.narrow(0, source.film.shift, len(x))[:, None]
    return x if source.residual is None else x + tensors[source.residual]
