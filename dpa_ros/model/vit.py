"""A vision transformer, whose class token is the image's features."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.spec import TextSpec, VitSpec


class QuickGelu(nn.Module):
    SCALE = 1.702

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.SCALE * x)


class VitBlock(nn.Module):
    def __init__(self, spec: VitSpec | TextSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.attention_norm = nn.LayerNorm(spec.width, spec.epsilon)
        self.qkv = nn.Linear(spec.width, 3 * spec.width)
        self.join = nn.Linear(spec.width, spec.width)
        self.mlp_norm = nn.LayerNorm(spec.width, spec.epsilon)
        self.expand = nn.Linear(spec.width, spec.mlp_width)
        self.activation = QuickGelu() if spec.quick_gelu else nn.GELU()
        self.reduce = nn.Linear(spec.mlp_width, spec.width)

    def forward(self, x: Tensor, kept: int | None = None, causal: bool = False) -> Tensor:
        """(N, tokens, width) to the same, or to only the first `kept` tokens."""
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=causal).transpose(1, 2)
        return self.feed_forward(x[:, :kept] + self.join(attended[:, :kept].flatten(2).contiguous()))

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.reduce(self.activation(self.expand(self.mlp_norm(x))))


class Vit(nn.Module):
    def __init__(self, spec: VitSpec) -> None:
        super().__init__()
        self.patch = spec.patch
        self.embed = nn.Linear(3 * spec.patch**2, spec.width, bias=spec.patch_bias)
        self.class_token = nn.Parameter(torch.zeros(1, 1, spec.width))
        self.positions = nn.Parameter(torch.zeros(1, 1 + spec.patches, spec.width))
        self.first_norm = nn.LayerNorm(spec.width, spec.epsilon) if spec.first_norm else nn.Identity()
        self.blocks = nn.ModuleList(VitBlock(spec) for _ in range(spec.depth))
        self.norm = nn.LayerNorm(spec.width, spec.epsilon) if spec.last_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        """Preprocessed (N, 3, h, w) to (N, width)."""
        squares = images.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        patches = self.embed(squares.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
        x = self.first_norm(torch.cat([self.class_token.expand(len(images), -1, -1), patches], dim=1) + self.positions)
        *inner, last = self.blocks
        for block in inner:
            x = block(x)
        return self.norm(last(x, kept=1))[:, 0]
