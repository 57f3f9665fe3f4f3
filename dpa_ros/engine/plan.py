"""Lowers the UNet to a list of stages, one per convolution, which every accelerated engine runs.

GroupNorm needs a whole group, which many workers wrote, so a stage stores its convolution's raw output and the
stage that reads it applies GroupNorm, Mish, FiLM and the residual as it loads. The linear layers leave the loop:
Mish acts elementwise on [timestep embedding, conditioning], so a step's FiLM vector is exactly

    film_table[step] + film_weight @ mish(conditioning)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.engine.quantise import Convolution, int8_layers
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.unet import ConvBlock, Level, ResidualBlock
from dpa_ros.spec import PolicySpec, VitSpec

SAMPLE = 0  # the tensor that the first stage reads
_SMALL_LAYER = 2**15  # weights: so few that a stage's time hardly depends on them


class Shape(NamedTuple):
    length: int
    channels: int
    groups: int  # how GroupNorm splits it, or would split a tensor that it is added to


@dataclass(frozen=True)
class Norm:
    """GroupNorm's parameters. Mish always follows it."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Film:
    """Where one block's scales and shifts start in the FiLM vector."""

    scale: int | None
    shift: int


@dataclass(frozen=True)
class Source:
    """An input: `mish(norm(tensor)) * scale + shift + residual`, or with no norm the tensor as it is."""

    tensor: int
    norm: Norm | None = None
    film: Film | None = None
    residual: int | None = None


@dataclass(frozen=True)
class Shortcut:
    """A stage's second output: a 1x1 convolution of its input or, with no weight, the input itself."""

    output: int
    weight: Tensor | None = None  # (outputs, inputs, 1)
    bias: Tensor | None = None


@dataclass(frozen=True)
class Stage:
    """`output[t] = bias + sum over taps j of weight[:, :, j] @ input[(t * stride + j - padding) / spread]`.

    Rows that are fractional or out of range count as zero, so a spread of 2 makes a transposed convolution.
    """

    name: str
    sources: tuple[Source, ...]  # joined along the channels
    output: int
    weight: Tensor  # (outputs, inputs, taps)
    bias: Tensor
    padding: int
    stride: int = 1
    spread: int = 1
    shortcut: Shortcut | None = None
    is_int8: bool = False  # an engine stores `quantise` of the weight, and of the shortcut's


@dataclass(frozen=True)
class UnetPlan:
    shapes: tuple[Shape, ...]  # of each tensor; every one is written once a step
    stages: tuple[Stage, ...]  # the last one's output is the UNet's
    film_table: Tensor  # (steps, FiLM values)
    film_weight: Tensor  # (FiLM values, conditioning)

    @property
    def normalised(self) -> set[int]:
        """The tensors that are read through GroupNorm."""
        return {source.tensor for stage in self.stages for source in stage.sources if source.norm}


@torch.no_grad()
def make_plan(model: DiffusionPolicy, timesteps: Sequence[int], precision: str = "fp16") -> UnetPlan:
    spec, unet = model.spec, model.unet
    assert spec.unet is not None
    lowering = _Lowering(Shape(spec.horizon, spec.channels, 1), spec.unet.groups, int8_layers(unet, precision))
    x, skips = Source(SAMPLE), []
    for index, level in enumerate(unet.down):
        x, skip = lowering.level(f"down{index}", cast(Level, level), (x,))
        skips.append(skip)
    x, _ = lowering.level("middle", unet.middle, (x,))
    for index, level in enumerate(unet.up):
        x, _ = lowering.level(f"up{index}", cast(Level, level), (x, skips.pop()))
    x = lowering.conv_block("final", unet.final, (x,))
    lowering.conv("output", unet.output, (x,), groups=1)

    time = F.mish(unet.time(torch.tensor(timesteps)))
    size = unet.time.expand.in_features
    table = torch.cat([F.linear(time, film.weight[:, :size], film.bias) for film in lowering.films], dim=1)
    weight = torch.cat([film.weight[:, size:] for film in lowering.films])
    plan = UnetPlan(tuple(lowering.shapes), tuple(lowering.stages), table, weight)
    if limit := unrounded_layer_size(spec):
        plan = _with_centred_output(plan)
        plan = replace(plan, stages=tuple(_unrounded(s) if s.weight.numel() <= limit else s for s in plan.stages))
    return plan


def unrounded_layer_size(spec: PolicySpec) -> int:
    """Convolutions of up to this many weights are not rounded to fp16.

    A ViT's own rounding takes a share of the tolerance, and beside its time the extra work does not show.
    """
    return _SMALL_LAYER if any(isinstance(encoder, VitSpec) for encoder in spec.encoders) else 0


def _with_centred_output(plan: UnetPlan) -> UnetPlan:
    """Moves the constant part of the last layer's input into its bias, where fp16 does not round it."""
    *stages, last = plan.stages
    (source,) = last.sources
    assert source.norm is not None
    centre = F.mish(source.norm.bias)
    source = replace(source, film=Film(None, len(plan.film_weight)))
    stages.append(replace(last, sources=(source,), bias=last.bias + last.weight[:, :, 0] @ centre))
    table = torch.cat([plan.film_table, -centre.expand(len(plan.film_table), -1)], dim=1)
    unconditioned = plan.film_weight.new_zeros(len(centre), plan.film_weight.shape[1])
    return UnetPlan(plan.shapes, tuple(stages), table, torch.cat([plan.film_weight, unconditioned]))


def _unrounded(stage: Stage) -> Stage:
    """Reads the input twice, for the weights in fp16 and for what that leaves of them, if a source is to spare."""
    shortcut = stage.shortcut
    if len(stage.sources) > 1 or stage.is_int8 or (shortcut and shortcut.weight is None):
        return stage
    if shortcut and shortcut.weight is not None:
        shortcut = replace(shortcut, weight=_in_two_halves(shortcut.weight))
    return replace(stage, sources=stage.sources * 2, weight=_in_two_halves(stage.weight), shortcut=shortcut)


def _in_two_halves(weight: Tensor) -> Tensor:
    rounded = weight.half().to(weight.dtype)
    return torch.cat([rounded, weight - rounded], dim=1)


class _Lowering:
    """Mirrors the UNet's forward pass, with a `Source` wherever that has a tensor."""

    def __init__(self, sample: Shape, groups: int, int8: set[Convolution]) -> None:
        self.shapes = [sample]
        self.stages: list[Stage] = []
        self.films: list[nn.Linear] = []
        self._groups, self._int8 = groups, int8

    def level(self, name: str, level: Level, sources: tuple[Source, ...]) -> tuple[Source, Source]:
        for index, block in enumerate(level.blocks):
            sources = (self._block(f"{name}.block{index}", cast(ResidualBlock, block), sources),)
        if not isinstance(level.resample, Convolution):
            return sources[0], sources[0]
        return self.conv(f"{name}.resample", level.resample, sources, self._groups), sources[0]

    def conv_block(self, name: str, block: ConvBlock, sources: tuple[Source, ...]) -> Source:
        raw = self.conv(name, block.conv, sources, block.norm.num_groups)
        return replace(raw, norm=Norm(block.norm.weight.detach(), block.norm.bias.detach()))

    def conv(self, name: str, conv: Convolution, sources: tuple[Source, ...], groups: int) -> Source:
        assert conv.bias is not None
        weight, stride, spread, padding = conv.weight.detach(), conv.stride[0], 1, int(conv.padding[0])
        if conv.transposed:
            weight, stride, spread, padding = weight.transpose(0, 1).flip(2), 1, stride, weight.shape[2] - 1 - padding
        length = self.shapes[sources[0].tensor].length * spread // stride
        output = self._tensor(Shape(length, conv.out_channels, groups))
        bias, is_int8 = conv.bias.detach(), conv in self._int8
        self.stages.append(Stage(name, sources, output, weight, bias, padding, stride, spread, is_int8=is_int8))
        return Source(output)

    def _block(self, name: str, block: ResidualBlock, sources: tuple[Source, ...]) -> Source:
        hidden = self.conv_block(f"{name}.first", block.first, sources)
        shortcut = Shortcut(self._tensor(self.shapes[hidden.tensor]))
        if block.shortcut is not None:
            assert block.shortcut.bias is not None
            shortcut = replace(shortcut, weight=block.shortcut.weight.detach(), bias=block.shortcut.bias.detach())
        self.stages[-1] = replace(self.stages[-1], shortcut=shortcut)

        start = sum(film.out_features for film in self.films)
        self.films.append(block.film)
        film = Film(start, start + block.film.out_features // 2) if block.film_scale else Film(None, start)
        result = self.conv_block(f"{name}.second", block.second, (replace(hidden, film=film),))
        return replace(result, residual=shortcut.output)

    def _tensor(self, shape: Shape) -> int:
        self.shapes.append(shape)
        return len(self.shapes) - 1
