"""The encoder's convolutions: on the kernels of csrc/cuda/vision/, which explain their words, or on cuDNN."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.packing import to_half
from dpa_ros.engine.cuda.unet.tiling import ceil_div
from dpa_ros.model.encoder import CHANNELS_PER_GROUP

STRIP_PIXELS = 16
ROUND_VALUES = 32
STEM_STRIP_COLUMNS, STEM_BLOCKS_AT_ONCE = 7, 3
MAX_STEM_BLOCK_ROWS = 15  # enough to pay for loading the weights, and few enough to end at about the same time
LARGE = 400_000_000  # multiplications. Below this our own kernel is quicker than cuDNN's
MOMENT_PIXELS = 256  # in each partial sum after cuDNN


class Tile(NamedTuple):
    strips: int
    groups: int


class Block(NamedTuple):
    tile: Tile
    teams: int
    splits: int


TILES = (Tile(2, 2), Tile(1, 2), Tile(1, 1))


def to_channels_last(x: Tensor) -> Tensor:
    """(N, C, H, W) to fp16 (N, H, W, C). Three channels become four, and their rows whole octets."""
    if x.shape[1] == 3:
        x = F.pad(x, (0, x.shape[3] % 2, 0, 0, 0, 1))
    return x.movedim(1, -1).half().contiguous()


def from_channels_last(x: Tensor) -> Tensor:
    return x.movedim(-1, 1)


class Conv2d:
    """A square filter of odd size, padded by half of it. The outputs are padded to whole groups."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, kernels: Kernels) -> None:
        self._stride, self._kernels = stride, kernels
        outputs, inputs, size, _ = weight.shape
        spare = -outputs % CHANNELS_PER_GROUP
        rows = F.pad(weight.detach().movedim(1, -1).flatten(2), (0, 0, 0, 0, 0, spare))
        self._octet_padding = size // 2 * inputs // 8
        self._weights = _pack(rows).to(kernels.device)  # packing on the GPU would leave holes in its memory
        self._bias = None if bias is None else F.pad(bias.detach(), (0, spare)).to(kernels.device)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, *, relu: bool = False, moments: Tensor | None = None
    ) -> Tensor:
        """Only a convolution with a bias takes a residual."""
        images, rows, columns, channels = x.shape
        groups, filter_rows, row_rounds = self._weights.shape[:3]
        output_rows, output_columns = ceil_div(rows, self._stride), ceil_div(columns, self._stride)
        output = x.new_empty((images, output_rows, output_columns, groups * CHANNELS_PER_GROUP))
        multiprocessors = self._kernels.limits.multiprocessors
        block = choose_block(images, self._strips(x), groups, filter_rows * row_rounds, multiprocessors)
        launch = abi.Conv2dLaunch(
            input=x,
            weights=self._weights,
            bias=self._bias,
            residual=residual,
            output=output,
            moments=moments,
            images=images,
            rows=rows,
            row_octets=columns * channels // 8,
            pixels=output_rows * output_columns,
            output_columns=output_columns,
            groups=groups,
            filter_rows=filter_rows,
            row_rounds=row_rounds,
            stride=self._stride,
            octet_stride=self._stride * channels // 8,
            octet_padding=self._octet_padding,
            relu=relu,
            tile_strips=block.tile.strips,
            tile_groups=block.tile.groups,
            teams=block.teams,
            splits=block.splits,
        )
        self._kernels.launch("conv2d", launch)
        return output

    def with_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and its partial sums (images, groups, partials, 2) for GroupNorm."""
        moments = x.new_empty((len(x), len(self._weights), self._strips(x), 2), dtype=torch.float32)
        return self(x, moments=moments), moments

    def _strips(self, x: Tensor) -> int:
        return ceil_div(ceil_div(x.shape[1], self._stride) * ceil_div(x.shape[2], self._stride), STRIP_PIXELS)


def choose_block(images: int, strips: int, groups: int, rounds: int, multiprocessors: int) -> Block:
    """The largest tile that leaves no multiprocessor idle, and the most splits with which all blocks run at once."""

    def tiles(tile: Tile) -> int:
        return images * ceil_div(strips, tile.strips) * groups // tile.groups

    tile = next((t for t in TILES if groups % t.groups == 0 and tiles(t) >= multiprocessors), TILES[-1])
    splits = max(min(abi.MAX_CONV2D_WARPS // ceil_div(tiles(tile), multiprocessors), rounds // 2), 1)
    return Block(tile, teams=max(4 // splits, 1), splits=splits)


class PooledStem:
    """The 7x7 convolution and the max pool. It takes a least in place of a largest value where `signs` is negative."""

    def __init__(self, weight: Tensor, bias: Tensor, signs: Tensor, kernels: Kernels) -> None:
        self._kernels, device = kernels, kernels.device
        # A fourth channel, and a column on the left, so that the filter starts on an octet.
        self._weights = _pack(F.pad(weight.movedim(1, -1), (0, 1, 1, 0)).flatten(2)).to(device)
        self._bias, self._signs = bias.to(device), torch.zeros_like(signs).copysign(signs).to(device, torch.half)

    def __call__(self, x: Tensor, *, with_moments: bool) -> tuple[Tensor, Tensor | None]:
        """The output after ReLU, or else before it and with the moments."""
        images, groups, (rows, columns) = len(x), len(self._weights), (ceil_div(side, 4) for side in x.shape[1:3])
        strips = ceil_div(columns, STEM_STRIP_COLUMNS)
        at_once = max(STEM_BLOCKS_AT_ONCE * self._kernels.limits.multiprocessors // (images * strips), 1)
        block_rows = min(ceil_div(rows, at_once), MAX_STEM_BLOCK_ROWS)
        output = x.new_empty((images, rows, columns, groups * CHANNELS_PER_GROUP))
        partials = strips * ceil_div(rows, block_rows)
        moments = x.new_empty((images, groups, partials, 2), dtype=torch.float32) if with_moments else None
        launch = abi.StemLaunch(
            input=x,
            weights=self._weights,
            bias=self._bias,
            signs=self._signs,
            output=output,
            moments=moments,
            images=images,
            rows=x.shape[1],
            row_octets=x.shape[2] // 2,
            groups=groups,
            block_rows=block_rows,
        )
        self._kernels.launch("stem", launch)
        return output, moments


def _pack(rows: Tensor) -> Tensor:
    """(outputs, filter rows, values) to fp16 [group][filter row][round][half of the group][lane][8].

    Channel 4q + 2h + i of a group is column 2q + i of half h, which leaves each lane four neighbouring channels.
    """
    rounds = F.pad(rows, (0, -rows.shape[2] % ROUND_VALUES)).unflatten(2, (-1, ROUND_VALUES))
    ordered = rounds.unflatten(0, (-1, 4, 2, 2)).permute(0, 4, 5, 2, 1, 3, 6)
    return to_half(ordered, rows.device).contiguous()


def suits_cudnn(weight: Tensor, output_pixels: int, device: torch.device) -> bool:
    is_there = device.type == "cuda" and torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled
    return is_there and weight.numel() * output_pixels >= LARGE


class CudnnConv2d:
    """For large layers, since cuDNN has a kernel tuned for each GPU. It takes and gives what `Conv2d` does."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, kernels: Kernels) -> None:
        half = to_half(weight.contiguous(memory_format=torch.channels_last), weight.device)
        self._weight, self._kernels = half.to(kernels.device), kernels
        self._bias = None if bias is None else bias.to(kernels.device, torch.half)
        self._geometry = ([stride] * 2, [weight.shape[2] // 2] * 2, [1, 1], 1)  # with padding, dilation and groups

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = False) -> Tensor:
        x, added = from_channels_last(x), None if residual is None else from_channels_last(residual)
        if not (relu and x.is_cuda):
            x = F.conv2d(x, self._weight, self._bias, *self._geometry)
            x = x if added is None else x + added
            x = F.relu(x) if relu else x
        elif added is None:
            x = torch.cudnn_convolution_relu(x, self._weight, self._bias, *self._geometry)
        else:
            x = torch.cudnn_convolution_add_relu(x, self._weight, added, 1, self._bias, *self._geometry)
        return x.movedim(1, -1).contiguous()

    def with_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self(x)
        return x, moments_of(x, self._kernels)


def moments_of(x: Tensor, kernels: Kernels) -> Tensor:
    """The partial sums (images, groups, partials, 2) that GroupNorm needs."""
    images, rows, columns, channels = x.shape
    pixels, groups = rows * columns, channels // CHANNELS_PER_GROUP
    partials = ceil_div(pixels, MOMENT_PIXELS)
    moments = x.new_empty((images, groups, partials, 2), dtype=torch.float32)
    launch = abi.NormLaunch(values=x, moments=moments, images=images, groups=groups, pixels=pixels, partials=partials)
    kernels.launch("moments", launch)
    return moments
