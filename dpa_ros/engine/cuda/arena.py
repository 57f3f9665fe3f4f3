"""Many arrays in one allocation, so that one copy moves them all and one fill clears them all."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

Layout = Mapping[Hashable, tuple[torch.dtype, tuple[int, ...]]]

_ALIGNMENT = 128  # a cache line


class Arena:
    def __init__(self, layout: Layout, device: torch.device, *, pinned: bool = False) -> None:
        self.layout = layout
        spans, size = {}, 0
        for key, (dtype, shape) in layout.items():
            spans[key] = slice(size, size + math.prod(shape) * dtype.itemsize)
            size = spans[key].stop + -spans[key].stop % _ALIGNMENT
        self.bytes = torch.zeros(size, dtype=torch.uint8, device=device, pin_memory=pinned)
        self._arrays = {key: self.bytes[spans[key]].view(dtype).view(shape) for key, (dtype, shape) in layout.items()}

    def __getitem__(self, key: Hashable) -> Tensor:
        return self._arrays[key]

    def get(self, key: Hashable) -> Tensor | None:
        return self._arrays.get(key)
