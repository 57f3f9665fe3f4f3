"""The sizes of the encoders and the denoisers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated

from dpa_ros.errors import InputError
from dpa_ros.spec.base import (
    MAX_IMAGE_SIDE,
    MAX_VECTOR_SIZE,
    Fraction,
    Positive,
    SpecPart,
    added,
    check_choice,
    listing,
    whole,
)

PRECISIONS = ("fp16", "int8")  # how an engine stores the UNet's weights
POOLINGS = ("average", "max", "softmax", "weighted", "attention", "constant")
RESNET_DEPTHS = (18, 34, 50, 101, 152)
# Every checkpoint family gives the UNet's last conv block 8 groups, whatever its config says.
FINAL_GROUPS = 8
NORM_EPSILON = 1e-5

MAX_WIDTH = 8192
MAX_LEVELS = 8
MAX_LAYERS = 64
MAX_KERNEL_SIZE = 15
Width = Annotated[int, whole(1, MAX_WIDTH)]


@dataclass(frozen=True)
class EncoderSpec(SpecPart):
    """A ResNet, followed by a keypoint head or, with `keypoints=None`, by its pooling."""

    _owner = "the ResNet"
    depth: int = 18
    width: int = 64  # channels of the first layer
    norm: str = "group"  # GroupNorm has 16 channels a group
    keypoints: Annotated[int, whole(1, 1024)] | None = None
    levels: Annotated[int, whole(3, 4)] = added(4)
    pooling: str = added("average")
    positions: Annotated[int, whole(0, MAX_IMAGE_SIDE**2)] = added(0)  # in the last map, for a pooling with weights
    outputs: Annotated[int, whole(1, MAX_VECTOR_SIZE)] | None = added(None)  # of the head, if not two a keypoint

    def _check(self) -> None:
        check_choice("the ResNet depth", self.depth, RESNET_DEPTHS)
        check_choice("the ResNet width", self.width, (16, 32, 48, 64))
        check_choice("the ResNet norm", self.norm, ("group", "batch"))
        check_choice("the pooling", self.pooling, POOLINGS if self.keypoints is None else POOLINGS[:1])

    @property
    def channels(self) -> int:
        return self.width * 2 ** (self.levels - 1) * (4 if self.depth >= 50 else 1)

    @property
    def features(self) -> int:
        return self.channels if self.keypoints is None else self.outputs or 2 * self.keypoints

    def fits(self, size: tuple[int, int]) -> bool:
        positions = math.prod(math.ceil(side / 2 ** (self.levels + 1)) for side in size)
        return self.pooling not in ("weighted", "attention") or positions == self.positions


@dataclass(frozen=True)
class VitSpec(SpecPart):
    """A vision transformer. The defaults are CLIP's ViT-B/16 at 224 x 224."""

    _owner = "the ViT"
    width: Width = 768
    depth: Annotated[int, whole(1, MAX_LAYERS)] = 12
    heads: Width = 12
    mlp_width: Annotated[int, whole(1, 4 * MAX_WIDTH)] = 3072
    patch: Annotated[int, whole(1, 64)] = 16  # pixels along its side
    patches: Annotated[int, whole(1, 4096)] = 196
    patch_bias: bool = False
    first_norm: bool = True
    epsilon: Fraction = 1e-5
    quick_gelu: bool = False
    last_norm: bool = added(True)

    def _check(self) -> None:
        if self.width % self.heads:
            raise InputError(f"the ViT's width {self.width} cannot be split into {self.heads} heads")

    @property
    def features(self) -> int:
        return self.width

    def fits(self, size: tuple[int, int]) -> bool:
        return math.prod(side // self.patch for side in size) == self.patches


@dataclass(frozen=True)
class TextSpec(SpecPart):
    """CLIP's text tower, which turns the task into features. The defaults are those beside its ViT-B/16."""

    _owner = "the text tower"
    width: Width = 512
    depth: Annotated[int, whole(1, MAX_LAYERS)] = 12
    heads: Width = 8
    mlp_width: Annotated[int, whole(1, 4 * MAX_WIDTH)] = 2048
    epsilon: Fraction = 1e-5
    quick_gelu: bool = True
    vocabulary: Annotated[int, whole(2, 2**20)] = 49_408
    positions: Annotated[int, whole(2, 4096)] = 77
    features: Annotated[int, whole(1, MAX_VECTOR_SIZE)] = 512
    length: Annotated[int, whole(2, 2**20)] = 77  # in tokens, to which training cut and padded each task
    truncates: bool = True
    pads_left: bool = False

    def _check(self) -> None:
        if self.width % self.heads:
            raise InputError(f"the text tower's width {self.width} cannot be split into {self.heads} heads")


@dataclass(frozen=True)
class UnetSpec(SpecPart):
    _owner = "the UNet"
    widths: Annotated[
        tuple[Width, ...], listing(f"1 to {MAX_LEVELS} whole numbers from 1 to {MAX_WIDTH}", 1, MAX_LEVELS)
    ] = (256, 512, 1024)
    kernel_size: Annotated[int, whole(1, MAX_KERNEL_SIZE)] = 5
    groups: Width = 8
    time_size: Annotated[int, whole(4, 4096, "the timestep embedding's size")] = 256
    film_scale: bool = True

    def _check(self) -> None:
        if self.kernel_size % 2 == 0:
            raise InputError(f"the UNet's kernel size must be odd, not {self.kernel_size}")
        if self.time_size % 2:
            raise InputError(f"the timestep embedding's size must be even, not {self.time_size}")
        for width in self.widths:
            if width % self.groups:
                raise InputError(f"the UNet width {width} cannot be split into {self.groups} groups")
        if self.widths[0] % FINAL_GROUPS:
            raise InputError(f"the first UNet width must be a multiple of {FINAL_GROUPS}, not {self.widths[0]}")


@dataclass(frozen=True)
class TransformerSpec(SpecPart):
    _owner = "the transformer"
    width: Annotated[int, whole(4, MAX_WIDTH)] = 256
    layers: Annotated[int, whole(1, MAX_LAYERS, "the number of transformer layers")] = 8
    heads: Width = 4
    causal: bool = True
    has_memory: bool = True  # if not, the timestep is a token beside the actions', and observations are inpainted
    memory_layers: Annotated[int, whole(0, MAX_LAYERS)] = 0  # with none, its tokens pass through a small MLP

    def _check(self) -> None:
        if self.width % 2 or self.width % self.heads:
            raise InputError(f"the transformer's width {self.width} must be even, and split into {self.heads} heads")


@dataclass(frozen=True)
class DitSpec(SpecPart):
    """A diffusion transformer, whose norms the conditioning modulates. The defaults are LeRobot's."""

    _owner = "the transformer"
    width: Width = 512
    layers: Annotated[int, whole(1, MAX_LAYERS, "the number of transformer layers")] = 6
    heads: Width = 8
    time_size: Annotated[int, whole(4, 4096, "the timestep embedding's size")] = 256
    rope_base: Positive | None = 10_000.0  # None turns rotary positions (RoPE) off
    has_positions: bool = False  # learnt ones, which are added to the tokens

    def _check(self) -> None:
        if self.width % (self.heads * (2 if self.rope_base else 1)):
            even = " of an even size" if self.rope_base else ""
            raise InputError(f"the transformer's width {self.width} cannot be split into {self.heads} heads{even}")
        if self.time_size % 2:
            raise InputError(f"the timestep embedding's size must be even, not {self.time_size}")
