"""The transformer in as few PyTorch kernels as it can be: 11 for a layer, in fp16.

With a dozen tokens, each kernel takes little longer than its launch, so their number is the cost. Three things cut it.

- A LayerNorm's weight and bias join the product that follows it, and its centring joins those that add to the tokens.
- A product adds itself to the tokens in place, which leaves no room for a bias. So its input gets a constant channel:
  from one more attention head, or a few more hidden units.
- The memory depends on the timestep but not on the sample. So before the loop, for all steps at once, its keys are
  multiplied into the query's weights, and its values into the output's. Attending to it is then two small products.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.engine.cuda.folded_sampler import FoldedSampler, Loop, Predictor
from dpa_ros.engine.cuda.unet.packing import to_half
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule
from dpa_ros.model.transformer import Transformer
from dpa_ros.spec import NORM_EPSILON

_ALIGNMENT = 8  # cuBLAS's fast kernels read rows of fp16 in 16 bytes
_GELU_FIXED_POINT = 8.0  # in fp16, GELU leaves it as it is
_HAS_RMS_KERNEL = torch.__version__ >= "2.9"  # which is quicker than LayerNorm's


def folded_loop(model: DiffusionPolicy, schedule: Schedule, device: torch.device) -> Loop:
    transformer = FoldedTransformer(cast(Transformer, model.denoiser), schedule.timesteps, device)
    sample = FoldedSampler(model.spec, schedule, device)
    return lambda features, *others: sample(transformer.begin(features), features, *others)


class FoldedTransformer:
    def __init__(self, network: Transformer, timesteps: Sequence[int], device: torch.device) -> None:
        spec, channels = network.spec, network.embed.in_features
        self._rows = slice(0 if spec.has_memory else 1, None)  # the tokens that are the sample's
        self._channels, spare = channels, -channels % _ALIGNMENT
        self._embed = to_half(F.pad(_centred(network.embed.weight, 0), (0, spare)), device)
        weight, bias = _after_norm(network.norm, network.output.weight, network.output.bias)
        self._output = to_half(F.pad(weight, (0, 0, 0, spare)), device), to_half(F.pad(bias, (0, spare)), device)
        self._layers = [
            (_SelfAttention(layer, spec.causal, device), _FeedForward(layer, device)) for layer in network.layers
        ]
        self._memory = _MemoryAttention(network, timesteps, device) if spec.has_memory else None

        starts = network.positions.detach().repeat(len(timesteps), 1, 1)
        starts[:, self._rows] += network.embed.bias.detach()
        if not spec.has_memory:
            starts[:, :1] += network.time_tokens(torch.tensor(timesteps))
        self._starts = to_half(_centred(starts, -1), device)
        self._sample = self._embed.new_zeros(len(starts[0, self._rows]), channels + spare)

    def begin(self, features: Tensor) -> Predictor:
        """Does the work that is outside the loop, with no batch axis. Each step may then be predicted once."""
        tokens = self._starts.clone()
        folded = self._memory.fold(features.view(1, -1)) if self._memory else None

        def predict(sample: Tensor, step: int) -> Tensor:
            x = tokens[step]
            self._sample[:, : self._channels].copy_(sample)
            x[self._rows].addmm_(self._sample, self._embed.T)
            for index, (attend, feed_forward) in enumerate(self._layers):
                attend(x)
                if folded:
                    _MemoryAttention.attend(x, *(part[step, index] for part in folded))
                feed_forward(x)
            return F.linear(_standardised(x[self._rows]), *self._output)[:, : self._channels]

        return predict


class _SelfAttention:
    def __init__(self, layer: Any, causal: bool, device: torch.device) -> None:
        attention: nn.MultiheadAttention = layer.self_attn
        self._causal, self._heads, size = causal, attention.num_heads + 1, attention.head_dim
        weight, bias = _after_norm(layer.norm1, attention.in_proj_weight, attention.in_proj_bias)
        weight, bias = F.pad(weight.unflatten(0, (3, -1)), (0, 0, 0, size)), F.pad(bias.view(3, -1), (0, size))
        bias[2, -size] = 1  # the last head's first value, whatever it attends to
        self._input = to_half(weight.flatten(0, 1), device), to_half(bias.flatten(), device)
        self._output = to_half(_with_bias_column(attention.out_proj, size, 1.0), device)

    def __call__(self, x: Tensor) -> None:
        projected = F.linear(_standardised(x), *self._input).view(1, len(x), 3, self._heads, -1)
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(queries, keys, values, is_causal=self._causal)
        x.addmm_(heads.transpose(1, 2).reshape(len(x), -1), self._output.T)


class _FeedForward:
    def __init__(self, layer: Any, device: torch.device) -> None:
        norm = layer.norm3 if isinstance(layer, nn.TransformerDecoderLayer) else layer.norm2
        weight, bias = _after_norm(norm, layer.linear1.weight, layer.linear1.bias)
        self._weight = to_half(F.pad(weight, (0, 0, 0, _ALIGNMENT)), device)
        self._bias = to_half(F.pad(bias, (0, _ALIGNMENT), value=_GELU_FIXED_POINT), device)
        self._output = to_half(_with_bias_column(layer.linear2, _ALIGNMENT, _GELU_FIXED_POINT), device)

    def __call__(self, x: Tensor) -> None:
        # cuBLAS applies GELU in the product's own kernel. Its tanh form differs by about as much as fp16 rounds.
        hidden = torch._addmm_activation(self._bias, _standardised(x), self._weight.T, use_gelu=True)
        x.addmm_(hidden, self._output.T)


class _MemoryAttention:
    """Every layer's. In the products: s step, l layer, h head, m memory token, d a head's channel, w any channel."""

    def __init__(self, network: Transformer, timesteps: Sequence[int], device: torch.device) -> None:
        self._network = copy.deepcopy(network, {id(network.layers): nn.ModuleList()}).to(device)
        self._timesteps = torch.tensor(timesteps, device=device)
        self._heads, width = network.spec.heads, network.spec.width
        queries, keys_and_values, biases, outputs = [], [], [], []
        layer: Any
        for layer in network.layers:
            weight, bias = layer.multihead_attn.in_proj_weight.detach(), layer.multihead_attn.in_proj_bias.detach()
            query, query_bias = _after_norm(layer.norm2, weight[:width], bias[:width])
            queries.append(torch.cat([query, query_bias[:, None]], dim=1) / math.sqrt(width // self._heads))
            keys_and_values.append(weight[width:])
            biases.append(bias[width:])
            outputs.append(layer.multihead_attn.out_proj)
        self._project = torch.cat(keys_and_values).to(device), torch.cat(biases).to(device)
        self._queries = torch.stack(queries).unflatten(1, (self._heads, -1)).to(device)
        self._outputs = torch.stack([_centred(each.weight, 0).T for each in outputs]).to(device)
        # Each head's attention sums to 1, so each carries a share of the bias.
        self._output_shares = torch.stack([_centred(each.bias, 0) / self._heads for each in outputs]).to(device)

        rows, tokens = network.positions.shape[1], network.memory_positions.shape[1]
        self._spare = -tokens % (_ALIGNMENT // math.gcd(_ALIGNMENT, self._heads))  # tokens that no row sees
        mask = torch.zeros(rows, tokens) if network.memory_mask is None else network.memory_mask
        self._mask = F.pad(mask, (0, self._spare), value=-math.inf).to(device)

    def fold(self, conditioning: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By step and layer: the scores' constant part (rows, h, m), and the weights (h * m, w) to and from them."""
        steps, (layers, heads, size, _) = len(self._timesteps), self._queries.shape
        memory = self._network.memory(self._timesteps, conditioning.expand(steps, -1))
        projected = F.linear(F.pad(memory, (0, 0, 0, self._spare)), *self._project)
        keys, values = projected.view(steps, -1, layers, 2, heads, size).unbind(3)
        into = torch.einsum("smlhd,lhdw->slhmw", keys, self._queries)
        out_of = torch.einsum("smlhd,lhdw->slhmw", values, self._outputs.unflatten(1, (heads, size)))
        scores = into[:, :, None, :, :, -1] + self._mask[:, None]
        out_of += self._output_shares[:, None, None]
        return _packed(scores), _packed(into[..., :-1]).flatten(2, 3), _packed(out_of).flatten(2, 3)

    @staticmethod
    def attend(x: Tensor, scores: Tensor, into: Tensor, out_of: Tensor) -> None:
        scores.view(len(x), -1).addmm_(_standardised(x), into.T)
        x.addmm_(scores.softmax(-1).view(len(x), -1), out_of)


def _standardised(x: Tensor) -> Tensor:
    """Of tokens whose mean is 0, the two norms give the same."""
    return (F.rms_norm if _HAS_RMS_KERNEL else F.layer_norm)(x, x.shape[1:], eps=NORM_EPSILON)


def _centred(x: Tensor, channel_axis: int) -> Tensor:
    return (x - x.mean(channel_axis, keepdim=True)).detach()


def _after_norm(norm: nn.LayerNorm, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The linear layer that gives of standardised tokens what this one gives of the norm's output."""
    return (weight * norm.weight).detach(), (bias + weight @ norm.bias).detach()


def _with_bias_column(linear: nn.Linear, columns: int, constant: float) -> Tensor:
    """The weight for an input with more `columns`, of which the first holds `constant`."""
    return F.pad(_centred(torch.cat([linear.weight, linear.bias[:, None] / constant], dim=1), 0), (0, columns - 1))


def _packed(x: Tensor) -> Tensor:
    return x.to(torch.half, memory_format=torch.contiguous_format)
