"""From raw inputs to the feature vector. Each camera, or each large frame, is a piece of work, and they overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from torch import Tensor, nn

from dpa_ros.engine.backends import PYTORCH, backends_of
from dpa_ros.engine.cuda.half import InHalf
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.vision.encoder import FusedEncoder, Preprocessor
from dpa_ros.engine.vision import frames_at_once
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.encoder import preprocess
from dpa_ros.spec import ImageInput, VectorInput


class Camera:
    """`enqueue` turns `frames`, which are a camera's `steps`, into their part of the features."""

    def __init__(self, camera: ImageInput, steps: slice, encoder: FusedEncoder | nn.Module, features: Tensor) -> None:
        self.name, self.steps, features = camera.name, steps, features[steps]
        self.frames = features.new_zeros((len(features), *camera.shape), dtype=torch.uint8)
        self._encoder, self._features = encoder, features
        self._preprocess: Callable[[Tensor], Tensor]
        if isinstance(encoder, FusedEncoder):
            self.backend, self._preprocess = encoder.backend, Preprocessor(camera, encoder.kernels)
        else:
            scale, offset = _statistics(camera, features.device)
            self.backend, self._preprocess = PYTORCH, partial(preprocess, camera=camera, scale=scale, offset=offset)

    def enqueue(self) -> None:
        images = self._preprocess(self.frames)
        if isinstance(self._encoder, FusedEncoder):
            self._encoder(images, self._features)
        else:
            self._features.copy_(self._encoder(images))


class Features:
    def __init__(self, model: DiffusionPolicy, device: torch.device, kernels: Kernels | None) -> None:
        spec = model.spec
        rows, size = spec.feature_shape[0], math.prod(spec.feature_shape)
        self.values = torch.zeros(size + -size % 8, dtype=torch.float32, device=device)  # padded for the FiLM kernel
        self.by_step = self.values[:size].view(rows, -1)
        parts = self.by_step.split([spec.steps_of(item) // rows * spec.feature_size(item) for item in spec.inputs], 1)
        self._columns = {
            item.name: part.view(spec.steps_of(item), -1) for item, part in zip(spec.inputs, parts, strict=True)
        }

        @cache  # cameras that share an encoder and a size share its weights
        def encoder_for(index: int, size: tuple[int, int, int]) -> FusedEncoder | nn.Module:
            encoder = model.encoders[index]
            backends = backends_of(encoder)
            if kernels and backends.cuda:
                return backends.cuda(encoder, size, kernels)
            return (backends.pytorch or InHalf)(encoder, device)

        self.cameras: list[Camera] = []
        for item in spec.cameras:
            count = frames_at_once(item, spec.steps_of(item))
            encoder = encoder_for(item.encoder, (spec.steps_of(item), *item.cropped_size))
            for first in range(0, spec.steps_of(item), count):
                self.cameras.append(Camera(item, slice(first, first + count), encoder, self._columns[item.name]))
        self.cameras.sort(key=lambda camera: -camera.steps.start)  # the newest frames cannot have been encoded ahead
        self._statistics = {item.name: _statistics(item, device) for item in spec.vectors}

    def normalise(self, vectors: Mapping[str, Tensor]) -> None:
        for name, (scale, offset) in self._statistics.items():
            torch.addcmul(offset, vectors[name], scale, out=self._columns[name])


def _statistics(item: ImageInput | VectorInput, device: torch.device) -> Tensor:
    return torch.tensor([item.scale, item.offset], dtype=torch.float32, device=device)
