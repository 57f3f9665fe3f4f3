"""The image encoder in channels-last fp16: cuDNN's convolutions, and our kernels for all between them."""

from __future__ import annotations

import copy
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.packing import to_half
from dpa_ros.model.encoder import CHANNELS_PER_GROUP, ConvNorm, Encoder, ResNetBlock
from dpa_ros.spec import ImageInput

PIXELS_PER_SLICE = 2048  # up to twice this, a second launch costs more than it saves
MAX_SLICES = 64


class Preprocessor:
    """uint8 (N, H, W, 3) to fp16 (N, 4, h, w), of which the last channel is zero."""

    def __init__(self, camera: ImageInput, kernels: Kernels) -> None:
        self._camera, self._kernels = camera, kernels
        self._rows, self._columns = (_filter(camera, axis, kernels.device) for axis in (0, 1))

    def __call__(self, frames: Tensor) -> Tensor:
        images = frames.new_empty((len(frames), *self._camera.cropped_size, 4), dtype=torch.half)
        launch = abi.PreprocessLaunch(
            frames=frames,
            images=images,
            rows=self._rows,
            columns=self._columns,
            scale=tuple(scale / 255 for scale in self._camera.scale),
            offset=self._camera.offset,
            count=len(frames),
        )
        self._kernels.launch("preprocess", launch)
        return images.permute(0, 3, 1, 2)


def _filter(camera: ImageInput, axis: int, device: torch.device) -> abi.Filter:
    """Resizing is linear, so resizing an identity matrix gives exactly PyTorch's weights."""
    inputs, resized = camera.size[axis], camera.resized_size[axis]
    matrix = F.interpolate(
        torch.eye(inputs, dtype=torch.float32)[None, None],
        (resized, inputs),
        mode="bilinear",
        antialias=camera.antialias,
    )
    matrix = matrix[0, 0].narrow(0, camera.crop_origin[axis], camera.cropped_size[axis])
    used = (matrix != 0).int()
    first = used.argmax(dim=1)
    taps = int((inputs - used.flip(1).argmax(dim=1) - first).max())
    first = first.clamp(max=inputs - taps)
    weights = matrix.gather(1, first[:, None] + torch.arange(taps))
    return abi.Filter(
        first=first.int().to(device), weights=weights.to(device), inputs=inputs, outputs=len(matrix), taps=taps
    )


class FusedConvNorm:
    def __init__(self, layer: ConvNorm, kernels: Kernels) -> None:
        self._kernels, conv, norm = kernels, layer.conv, layer.norm
        self._stride, self._padding = conv.stride, conv.padding
        self._standardise = isinstance(norm, nn.GroupNorm)
        weight, scale, shift = conv.weight.detach(), norm.weight.detach(), norm.bias.detach()
        if isinstance(norm, nn.BatchNorm2d):
            assert norm.running_mean is not None and norm.running_var is not None
            folded = scale * torch.rsqrt(norm.running_var + norm.eps)
            weight, shift = weight * folded[:, None, None, None], shift - norm.running_mean * folded
            scale = torch.ones_like(scale)
        weight = F.pad(to_half(weight, kernels.device), (0, 0, 0, 0, 0, -weight.shape[1] % 4))
        self._weight = weight.contiguous(memory_format=torch.channels_last)
        self._scale, self._shift = scale.to(kernels.device, copy=True), shift.to(kernels.device, copy=True)

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = True) -> Tensor:
        return self.finish(F.conv2d(x, self._weight, None, self._stride, self._padding), residual, relu=relu)

    def finish(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = True) -> Tensor:
        """The norm, the residual and ReLU, in place."""
        x = x.contiguous(memory_format=torch.channels_last)
        images, channels, height, width = x.shape
        groups, slices = channels // CHANNELS_PER_GROUP, min(max(height * width // PIXELS_PER_SLICE, 1), MAX_SLICES)
        launch = abi.NormLaunch(
            values=x,
            residual=None if residual is None else residual.contiguous(memory_format=torch.channels_last),
            weight=self._scale,
            bias=self._shift,
            moments=x.new_empty((images, groups, slices, 2), dtype=torch.float32),
            images=images,
            pixels=height * width,
            groups=groups,
            slices=slices,
            standardise=self._standardise,
            relu=relu,
        )
        self._kernels.launch("norm", launch)
        return x


def max_pool(x: Tensor, kernels: Kernels) -> Tensor:
    """3x3 with stride 2, of a channels-last tensor."""
    images, channels, rows, columns = x.shape
    pooled = x.new_empty((images, (rows + 1) // 2, (columns + 1) // 2, channels))
    launch = abi.PoolLaunch(values=x, pooled=pooled, images=images, rows=rows, columns=columns, octets=channels // 8)
    kernels.launch("pool", launch)
    return pooled.permute(0, 3, 1, 2)


class FusedBlock:
    def __init__(self, block: ResNetBlock, kernels: Kernels) -> None:
        *self._inner, self._last = (FusedConvNorm(cast(ConvNorm, conv), kernels) for conv in block.convs)
        self._shortcut = block.shortcut and FusedConvNorm(block.shortcut, kernels)

    def __call__(self, x: Tensor) -> Tensor:
        residual = self._shortcut(x, relu=False) if self._shortcut else x
        for conv in self._inner:
            x = conv(x)
        return self._last(x, residual)


class FusedEncoder:
    """Preprocessed images to fp32 features. The head is small and its softmax is sharp, so it stays in fp32."""

    def __init__(self, encoder: Encoder, kernels: Kernels) -> None:
        self._kernels, self._stem = kernels, FusedConvNorm(encoder.stem, kernels)
        self._blocks = [FusedBlock(block, kernels) for block in encoder.modules() if isinstance(block, ResNetBlock)]
        self._head = encoder.head and copy.deepcopy(encoder.head).to(kernels.device)

    def __call__(self, images: Tensor) -> Tensor:
        x = max_pool(self._stem(images), self._kernels)
        for block in self._blocks:
            x = block(x)
        return self._head(x.float()) if self._head else x.mean((2, 3), dtype=torch.float32)
