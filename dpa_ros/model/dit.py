"""The diffusion transformer (DiT): one token for each row, with every norm and residual modulated by the conditioning.

A layer has the shape of `Transformer`'s without a memory: norm, attention, norm, MLP. What differs is data that is
known before the loop: each norm's weight and bias, a gate on each residual, and a rotation of the queries and keys.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.model.unet import sinusoids
from dpa_ros.spec import DitSpec

NORM_EPSILON = 1e-6


class DitLayer(nn.Module):
    def __init__(self, spec: DitSpec) -> None:
        super().__init__()
        self.heads, width = spec.heads, spec.width
        self.qkv, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.reduce = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, modulation: Tensor, rotation: Tensor | None) -> Tensor:
        """`modulation` is (6, B, 1, width): a shift, a weight and a gate for the attention, then for the MLP."""
        shift, weight, gate, mlp_shift, mlp_weight, mlp_gate = modulation.unbind()
        heads = self.qkv(_normed(x, shift, weight)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        pair, values = heads[:2], heads[2]
        if rotation is not None:
            pair = torch.addcmul(pair * rotation[0], pair.roll(pair.shape[-1] // 2, -1), rotation[1])
        attended = F.scaled_dot_product_attention(pair[0], pair[1], values).transpose(1, 2).flatten(2)
        x = torch.addcmul(x, gate, self.join(attended))
        hidden = F.gelu(self.expand(_normed(x, mlp_shift, mlp_weight)), approximate="tanh")
        return torch.addcmul(x, mlp_gate, self.reduce(hidden))


def _normed(x: Tensor, shift: Tensor, weight: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, (x.shape[-1],), eps=NORM_EPSILON), weight)


class DitBody(nn.Module):
    """All that runs in the loop."""

    rotation: Tensor | None

    def __init__(self, spec: DitSpec, horizon: int, channels: int) -> None:
        super().__init__()
        self.embed = nn.Linear(channels, spec.width)
        self.positions = nn.Parameter(0.02 * torch.randn(1, horizon, spec.width)) if spec.has_positions else None
        self.layers = nn.ModuleList(DitLayer(spec) for _ in range(spec.layers))
        self.output = nn.Linear(spec.width, channels)
        self.register_buffer("rotation", _rotation(spec, horizon), persistent=False)

    def forward(self, sample: Tensor, modulations: Tensor) -> Tensor:
        x = self.embed(sample).to(modulations.dtype)
        x = x if self.positions is None else x + self.positions
        for layer, modulation in zip(self.layers, modulations.unbind(), strict=True):
            x = layer(x, modulation, self.rotation)
        return self.output(x)


def _rotation(spec: DitSpec, horizon: int) -> Tensor | None:
    """RoPE, (2, horizon, head size): what multiplies each channel of a head, and what its partner half a head away."""
    if spec.rope_base is None:
        return None
    size = spec.width // spec.heads
    # An explicit device keeps it real when the weights are first built on "meta".
    rows, channels = torch.arange(horizon, device="cpu"), torch.arange(0, size, 2, device="cpu")
    angles = rows[:, None] / spec.rope_base ** (channels / size)
    return torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)])


class Dit(nn.Module):
    """Each modulation is a part that depends only on the time plus a part that depends only on the conditioning.

    Both are (layers, 6, N, 1, width). They hold most of the weights, and a sampler takes them before its loop.
    """

    modulate: Any  # a linear layer for each of the body's

    def __init__(self, spec: DitSpec, horizon: int, channels: int, conditioning_size: int) -> None:
        super().__init__()
        self.spec, size = spec, spec.time_size
        self.time = nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size), nn.GELU())
        self.modulate = nn.ModuleList(nn.Linear(size + conditioning_size, 6 * spec.width) for _ in range(spec.layers))
        self.body = DitBody(spec, horizon, channels)

    def by_time(self, timesteps: Tensor) -> Tensor:
        size = self.spec.time_size
        time = F.silu(self.time(sinusoids(timesteps, size, self.modulate[0].weight.dtype)))
        parts = _stacked([F.linear(time, linear.weight[:, :size], linear.bias) for linear in self.modulate])
        parts[:, 1::3] += 1  # the network gives each norm's weight less 1
        return parts

    def by_conditioning(self, conditioning: Tensor) -> Tensor:
        active = F.silu(conditioning)
        return _stacked([F.linear(active, linear.weight[:, self.spec.time_size :]) for linear in self.modulate])

    def begin(self, timesteps: Sequence[float], conditioning: Tensor) -> Callable[[Tensor, int], Tensor]:
        """What gives the output for a sample at the timestep of that index."""
        # Filled and not copied from the host, which a CUDA graph could not record.
        times = self.by_time(torch.stack([conditioning.new_full((), each) for each in timesteps])).split(1, dim=2)
        rest = self.by_conditioning(conditioning)
        return lambda sample, index: self.body(sample, times[index] + rest)

    def forward(self, sample: Tensor, timesteps: Tensor, conditioning: Tensor) -> Tensor:
        """sample (B, horizon, channels), timesteps (B,), conditioning (B, n) to the sample's shape."""
        return self.body(sample, self.by_time(timesteps) + self.by_conditioning(conditioning))


def _stacked(layers: list[Tensor]) -> Tensor:
    return torch.stack(layers).unflatten(2, (6, 1, -1)).transpose(1, 2)
