"""Lowers either transformer to a chain of linear layers, with the channels padded and ordered as the kernel has them.

Whatever does not depend on the sample is a table with a row for each step, and is filled before the loop.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.abi import PANEL_CHANNELS, TILE
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.packing import to_half
from dpa_ros.model import dit
from dpa_ros.model.transformer import Transformer
from dpa_ros.spec import NORM_EPSILON


class Attention(NamedTuple):
    keys: int
    head_size: int
    reach: int  # row i sees the keys before i + reach
    memory: Tensor | None = None  # by step, the keys and values in panels. Without it they follow the queries


@dataclass
class Layer:
    """The norm or the attention comes before the product, and at most one of GELU, rotation and residual after it."""

    weight: Tensor
    bias: Tensor
    norm: Tensor | None = None  # (steps, shift and weight, channels)
    attention: Attention | None = None
    has_gelu: bool = False
    rotation: Tensor | None = None  # (rows, channels): a cosine and a sine for each two
    residual: Tensor | None = None  # (steps, rows, channels). The sum becomes the plan's `stream`
    gate: Tensor | None = None  # (steps, channels)


def padded(x: Tensor, *multiples: int) -> Tensor:
    """With zeros, so that the last axes are whole multiples of these."""
    ends = [-size % multiple for size, multiple in zip(x.shape[::-1], multiples[::-1], strict=False)]
    return F.pad(x.detach(), [amount for end in ends for amount in (0, end)])


def as_panels(x: Tensor) -> Tensor:
    """Up to `TILE` rows, (..., rows, channels), in the order in which they lie in memory."""
    return x.unflatten(-1, (-1, PANEL_CHANNELS // 2)).transpose(-3, -2)


class TransformerPlan:
    """The first layer reads the sample, and the last gives the denoiser's output. `begin` fills the chunk's tables."""

    def __init__(self, network: Any, horizon: int, timesteps: Sequence[float], features: Tensor, kernels: Kernels):
        spec, self._device, self._steps = network.spec, kernels.device, len(timesteps)
        self.first_row = int(isinstance(network, Transformer) and not spec.has_memory)
        self.width, self._tokens, self._heads = spec.width, self.first_row + horizon, spec.heads
        self._head_size = (size := spec.width // spec.heads) + -size % PANEL_CHANNELS
        self.stream = padded(features.new_zeros(self._tokens, spec.width), TILE, PANEL_CHANNELS)
        self.layers: list[Layer] = []
        self.begin: Callable[[], None] = lambda: None
        if isinstance(network, Transformer):
            self.epsilon = NORM_EPSILON
            self._lower_stanfords(network, torch.tensor(timesteps), features)
        else:
            self.epsilon = dit.NORM_EPSILON
            self._lower_dit(network, torch.tensor(timesteps), features, kernels)

    def _lower_stanfords(self, network: Transformer, timesteps: Tensor, features: Tensor) -> None:
        def norm(layer: nn.LayerNorm) -> Tensor:
            return self._table(padded(torch.stack([layer.bias, layer.weight]), PANEL_CHANNELS)[None])

        spec, start = network.spec, network.positions.detach()
        if not spec.has_memory:  # the timestep's token gets zeros for its sample, and so only the bias
            time = network.time_tokens(timesteps) - network.embed.bias
            start = start + F.pad(time, (0, 0, 0, self._tokens - 1))
        self._embed(network.embed, start)
        memories = self._memories(network, timesteps, features) if spec.has_memory else []
        layer: Any
        for index, layer in enumerate(network.layers):
            own = layer.self_attn
            attention = Attention(self._tokens, self._head_size, 1 if spec.causal else self._tokens)
            self._add(*self._by_head(own.in_proj_weight, own.in_proj_bias), norm=norm(layer.norm1))
            self._join(own.out_proj, attention)
            if spec.has_memory:
                other, keys = layer.multihead_attn, network.memory_positions.shape[1]
                weight, bias = self._by_head(other.in_proj_weight, other.in_proj_bias)
                self._add(weight.chunk(3)[0], bias.chunk(3)[0], norm=norm(layer.norm2))
                self._join(
                    other.out_proj, Attention(keys, self._head_size, 2 if spec.causal else keys, memories[index])
                )
            self._mlp(layer.linear1, layer.linear2, norm(layer.norm3 if spec.has_memory else layer.norm2))
        self._add(network.output.weight, network.output.bias, norm=norm(network.norm))

    def _memories(self, network: Transformer, timesteps: Tensor, features: Tensor) -> Sequence[Tensor]:
        """The memory does not depend on the sample, so PyTorch takes its keys and values for all steps at once."""
        device, steps, inner = self._device, self._steps, self._heads * self._head_size
        own, timesteps = copy.deepcopy(network, {id(network.layers): nn.ModuleList()}).to(device), timesteps.to(device)
        attentions: list[Any] = [layer.multihead_attn for layer in network.layers]
        projections = [self._by_head(each.in_proj_weight, each.in_proj_bias) for each in attentions]
        weight, bias = (torch.cat([x[inner:] for x in part]).to(device) for part in zip(*projections, strict=True))
        tokens = network.memory_positions.shape[1]
        shape = (steps, len(attentions), -(-tokens // TILE), TILE, 2 * inner)
        table = as_panels(torch.zeros(shape, dtype=torch.half, device=device)).contiguous()
        conditioning = features[None, : (tokens - 1) * (own.embed_features.in_features if own.embed_features else 0)]

        def begin() -> None:
            projected = F.linear(own.memory(timesteps, conditioning.expand(steps, -1)), weight, bias)
            for tile, rows in enumerate(projected.view(steps, tokens, -1, 2 * inner).transpose(1, 2).split(TILE, 2)):
                table[:, :, tile, :, : rows.shape[2]] = as_panels(rows)

        self.begin = begin
        return table.unbind(1)

    def _lower_dit(self, network: dit.Dit, timesteps: Tensor, features: Tensor, kernels: Kernels) -> None:
        """The modulations split as FiLM does, so FiLM's kernel takes them."""
        body, device = network.body, self._device
        by_time = padded(network.by_time(timesteps).permute(2, 0, 1, 3, 4)[:, :, :, 0], PANEL_CHANNELS).to(device)
        weights = (each.weight[:, network.spec.time_size :].unflatten(0, (6, -1)) for each in network.modulate)
        weight = torch.stack([to_half(padded(each, PANEL_CHANNELS, 8), device) for each in weights])
        table = by_time.new_empty(by_time.shape)
        film = abi.FilmLaunch(
            weight=weight,
            conditioning=features,
            table=by_time.contiguous(),
            film=table,
            size=table[0].numel(),
            steps=self._steps,
            conditioning_octets=weight.shape[-1] // 8,
            has_silu=True,
        )
        self.begin = partial(kernels.launch, "film", film)

        rotation, size = None, self.width // self._heads
        order = torch.arange(size)
        if body.rotation is not None:  # RoPE turns channels half a head apart, which are put side by side
            order = order.view(2, -1).T.flatten()
            turns = padded(body.rotation[:, :, size // 2 :].permute(1, 2, 0).flatten(1), TILE, PANEL_CHANNELS)
            still = turns.new_tensor([1, 0]).repeat(len(turns), self._heads * self._head_size // 2)
            rotation = torch.cat([turns.repeat(1, 2 * self._heads), still], dim=1).to(device)
        self._embed(body.embed, self.stream[None].clone() if body.positions is None else body.positions)
        layer: Any
        for layer, modulation in zip(body.layers, table.unbind(1), strict=True):
            projection = self._by_head(layer.qkv.weight, layer.qkv.bias, order)
            self._add(*projection, norm=modulation[:, :2], rotation=rotation)
            self._join(layer.join, Attention(self._tokens, self._head_size, self._tokens), modulation[:, 2])
            self._mlp(layer.expand, layer.reduce, modulation[:, 3:5], modulation[:, 5])
        self._add(body.output.weight, body.output.bias)

    def _table(self, rows: Tensor) -> Tensor:
        return rows.contiguous().to(self._device).expand(self._steps, -1, -1)

    def _add(self, weight: Tensor, bias: Tensor, **parts: Any) -> None:
        self.layers.append(Layer(padded(weight, PANEL_CHANNELS, PANEL_CHANNELS), padded(bias, PANEL_CHANNELS), **parts))

    def _embed(self, linear: nn.Linear, start: Tensor) -> None:
        self._add(linear.weight, linear.bias, residual=self._table(padded(start, TILE, PANEL_CHANNELS)))

    def _by_head(self, weight: Tensor, bias: Tensor, order: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """For queries, keys and values, with each head padded to whole panels. The queries take the scores' scale."""
        both = torch.cat([weight, bias[:, None]], dim=1).detach().unflatten(0, (3, self._heads, -1))
        both = torch.stack([both[0, :, order] * both.shape[2] ** -0.5, both[1, :, order], both[2]])
        both = padded(both, PANEL_CHANNELS, 1).flatten(0, 2)
        return both[:, :-1], both[:, -1]

    def _join(self, linear: nn.Linear, attention: Attention, gate: Tensor | None = None) -> None:
        weight = padded(linear.weight.unflatten(1, (self._heads, -1)), PANEL_CHANNELS).flatten(1)
        self._add(weight, linear.bias, attention=attention, residual=self._table(self.stream[None]), gate=gate)

    def _mlp(self, expand: nn.Linear, reduce: nn.Linear, norm: Tensor, gate: Tensor | None = None) -> None:
        self._add(expand.weight, expand.bias, norm=norm, has_gelu=True)
        self._add(reduce.weight, reduce.bias, residual=self._table(self.stream[None]), gate=gate)
