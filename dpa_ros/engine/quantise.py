"""int8 weights for the UNet's large convolutions, with no data: symmetric, one scale an output channel, to nearest."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.unet import ResidualBlock, Unet

LARGE = 1 << 16  # weights. Smaller layers are a small share of the bytes, and rounding them costs the most accuracy
LARGEST_VALUE = 127

Convolution = nn.Conv1d | nn.ConvTranspose1d


class Quantised(NamedTuple):
    """`weight[output] = values[output] * scale[output]`, to within half a scale."""

    values: Tensor  # int8 (outputs, inputs, taps), from -127 to 127
    scale: Tensor  # float32 (outputs,), above 0


def int8_layers(unet: Unet, precision: str) -> set[Convolution]:
    """The convolutions that are stored as int8: the large ones."""
    if precision != "int8":
        return set()
    layers = {layer for layer in unet.modules() if isinstance(layer, Convolution) and layer.weight.numel() >= LARGE}
    # A block's shortcut is computed with its first convolution, as one more tap, so it is stored alike.
    for block in unet.modules():
        if isinstance(block, ResidualBlock) and block.shortcut is not None and block.first.conv in layers:
            layers.add(block.shortcut)
    return layers - {unet.output}  # its rounding would go straight into the actions


def quantise(weight: Tensor) -> Quantised:
    """Of a weight (outputs, inputs, taps)."""
    weight = weight.detach().float()
    scale = weight.abs().amax(dim=(1, 2)) * (1 / LARGEST_VALUE)  # as a GPU would divide, so the bits are the same
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)  # for a channel of zeros
    return Quantised((weight / scale[:, None, None]).round_().to(torch.int8), scale)


@torch.no_grad()
def dequantised(model: DiffusionPolicy, precision: str = "int8") -> DiffusionPolicy:
    """The PyTorch model that an engine of this precision stands for. `model` is left as it is."""
    if precision != "int8" or model.spec.unet is None:
        return model
    reference = copy.deepcopy(model)
    for layer in int8_layers(reference.unet, precision):
        weight = layer.weight.transpose(0, 1) if layer.transposed else layer.weight
        values, scale = quantise(weight)
        weight.copy_(values * scale[:, None, None])
    return reference
