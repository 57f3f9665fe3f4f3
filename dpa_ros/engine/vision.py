"""Lowers a camera's resize and its ResNet to the tables and layers that every accelerated engine runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.model.encoder import ConvNorm, Encoder, ResNetBlock
from dpa_ros.spec import ImageInput

POOLED = 0  # the tensor that the stem and its max pool leave
LONE_PIXELS = 2**16


def frames_at_once(camera: ImageInput, steps: int) -> int:
    """A large frame hides the reading of the weights, so it goes through on its own, and can do so ahead of a chunk."""
    return 1 if math.prod(camera.cropped_size) >= LONE_PIXELS else steps


class FrameAhead:
    """Remembers the frame that was encoded ahead of a chunk. Its result is used only if the pixels are the same."""

    def __init__(self) -> None:
        self._pixels = bytearray()

    def encode(self, frame: np.ndarray, encode: Callable[[np.ndarray], object]) -> None:
        """From a copy, since another thread may be writing the next frame over it."""
        self._pixels, pixels = bytearray(), bytearray(frame.data)
        encode(np.frombuffer(pixels, np.uint8).reshape(frame.shape))
        self._pixels = pixels

    def take(self, frame: np.ndarray) -> bool:
        """Whether it was this one. The answer is yes only once."""
        pixels, self._pixels = self._pixels, bytearray()
        return pixels == frame.data


class ResizeTable(NamedTuple):
    """Along one axis, output pixel i is `weights[i] @ input[first[i] : first[i] + taps]`."""

    first: Tensor  # int32 (outputs,)
    weights: Tensor  # float32 (outputs, taps)


def resize_table(camera: ImageInput, axis: int) -> ResizeTable:
    """The region, the resize and the crop. Resizing is linear, so its weights show in what it does to an identity."""
    inputs = camera.region_size[axis]
    identity = torch.eye(inputs, dtype=torch.float32)[None, :, None]
    resized = F.interpolate(identity, (1, camera.resized_size[axis]), mode="bilinear", antialias=camera.antialias)
    matrix = resized[0, :, 0].T.narrow(0, camera.crop_origin[axis], camera.cropped_size[axis])
    used = (matrix != 0).int()
    first, end = used.argmax(dim=1), inputs - used.flip(1).argmax(dim=1)
    taps = int((end - first).max())
    first = first.clamp(max=inputs - taps)
    weights = matrix.gather(1, first[:, None] + torch.arange(taps)).contiguous()
    return ResizeTable(first.int() + camera.region_origin[axis], weights)


def scale_and_shift(norm: nn.GroupNorm | nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """For each channel. BatchNorm's statistics are folded in; GroupNorm's must be taken from each image first."""
    scale, shift = norm.weight.detach(), norm.bias.detach()
    if isinstance(norm, nn.GroupNorm):
        return scale, shift
    assert norm.running_mean is not None and norm.running_var is not None
    scale = scale / (norm.running_var + norm.eps).sqrt()
    return scale, shift - norm.running_mean * scale


class ResNetLayer(NamedTuple):
    """`output = module(source) + residual`, and then ReLU if it has one. Tensors go by number."""

    module: ConvNorm
    source: int
    residual: int | None
    output: int
    relu: bool
    spent: tuple[int, ...]  # tensors that no later layer reads, whose memory is then free


def resnet_layers(encoder: Encoder) -> list[ResNetLayer]:
    """Everything between the max pool and the head, in order."""
    layers: list[ResNetLayer] = []

    def add(module: nn.Module, source: int, residual: int | None = None, relu: bool = True) -> int:
        layers.append(ResNetLayer(cast(ConvNorm, module), source, residual, len(layers) + 1, relu, ()))
        return layers[-1].output

    x = POOLED
    for block in encoder.modules():
        if isinstance(block, ResNetBlock):
            residual = x if block.shortcut is None else add(block.shortcut, x, relu=False)
            *inner, last = block.convs
            for module in inner:
                x = add(module, x)
            x = add(last, x, residual)

    last_reader = {read: layer for layer in layers for read in (layer.source, layer.residual) if read is not None}
    return [
        layer._replace(spent=tuple(tensor for tensor, reader in last_reader.items() if reader is layer))
        for layer in layers
    ]
