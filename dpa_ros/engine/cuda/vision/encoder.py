"""The image encoder on our kernels. Its tensors are fp16, laid out (N, H, W, C)."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from dpa_ros.engine.backends import resnet_placement
from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.tiling import ceil_div
from dpa_ros.engine.cuda.vision.conv2d import Conv2d, CudnnConv2d, PooledStem, suits_cudnn
from dpa_ros.engine.vision import POOLED, resize_table, resnet_layers, scale_and_shift
from dpa_ros.model.encoder import ConvNorm, Encoder, KeypointHead
from dpa_ros.spec import ImageInput


class Preprocessor:
    """uint8 (N, H, W, 3) to (N, h, w, 4), padded with zeros as `to_channels_last` does it."""

    def __init__(self, camera: ImageInput, kernels: Kernels) -> None:
        self._camera, self._kernels = camera, kernels
        self._rows, self._columns = (_filter(camera, axis, kernels.device) for axis in (0, 1))

    def __call__(self, frames: Tensor) -> Tensor:
        rows, columns = self._camera.cropped_size
        images = frames.new_empty((len(frames), rows, columns + columns % 2, 4), dtype=torch.half)
        launch = abi.PreprocessLaunch(
            frames=frames,
            images=images,
            rows=self._rows,
            columns=self._columns,
            scale=tuple(scale / 255 for scale in self._camera.scale),
            offset=self._camera.offset,
            count=len(frames),
            pitch=images.shape[2],
        )
        self._kernels.launch("preprocess", launch)
        return images


def _filter(camera: ImageInput, axis: int, device: torch.device) -> abi.Filter:
    first, weights = (table.to(device) for table in resize_table(camera, axis))
    outputs, taps = weights.shape
    return abi.Filter(first=first, weights=weights, inputs=camera.size[axis], outputs=outputs, taps=taps)


class _NormFromMoments:
    """In place, from the partial sums that the convolution left, which cover `summed_pixels` of each image."""

    def __init__(self, scale: Tensor, shift: Tensor, kernels: Kernels) -> None:
        self._kernels, (self._scale, self._shift) = kernels, torch.stack([scale, shift]).to(kernels.device)

    def __call__(self, x: Tensor, moments: Tensor, summed_pixels: int, residual: Tensor | None, relu: bool) -> Tensor:
        images, groups, partials, _ = moments.shape
        launch = abi.NormLaunch(
            values=x,
            residual=residual,
            weight=self._scale,
            bias=self._shift,
            moments=moments,
            images=images,
            groups=groups,
            pixels=x.shape[1] * x.shape[2],
            partials=partials,
            relu=relu,
            summed_pixels=summed_pixels,
        )
        self._kernels.launch("norm", launch)
        return x


class FusedConvNorm:
    """BatchNorm is folded into the convolution, and GroupNorm follows it. `output_pixels` counts all images'."""

    def __init__(self, layer: ConvNorm, output_pixels: int, kernels: Kernels) -> None:
        weight, stride, (scale, shift) = layer.conv.weight.detach(), layer.conv.stride[0], scale_and_shift(layer.norm)
        kind = CudnnConv2d if suits_cudnn(weight, output_pixels, kernels.device) else Conv2d
        self._norm = _NormFromMoments(scale, shift, kernels) if isinstance(layer.norm, nn.GroupNorm) else None
        if self._norm:
            self._convolve = kind(weight, None, stride, kernels)
        else:
            self._convolve = kind(weight * scale[:, None, None, None], shift, stride, kernels)

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = True) -> Tensor:
        if not self._norm:
            return self._convolve(x, residual, relu=relu)
        x, moments = self._convolve.with_moments(x)
        return self._norm(x, moments, x.shape[1] * x.shape[2], residual, relu)


class FusedStem:
    """The first convolution, its norm, ReLU and the max pool."""

    def __init__(self, layer: ConvNorm, kernels: Kernels) -> None:
        weight, (scale, shift) = layer.conv.weight.detach(), scale_and_shift(layer.norm)
        self._norm = _NormFromMoments(scale, shift, kernels) if isinstance(layer.norm, nn.GroupNorm) else None
        if self._norm:
            self._stem = PooledStem(weight, torch.zeros_like(shift), scale, kernels)
        else:
            self._stem = PooledStem(weight * scale[:, None, None, None], shift, torch.ones_like(scale), kernels)

    def __call__(self, images: Tensor) -> Tensor:
        x, moments = self._stem(images, with_moments=self._norm is not None)
        if self._norm is None or moments is None:
            return x
        return self._norm(x, moments, ceil_div(images.shape[1], 2) * (images.shape[2] // 2), None, True)


class FusedKeypointHead:
    def __init__(self, head: KeypointHead, kernels: Kernels) -> None:
        self._kernels, self._heatmaps = kernels, Conv2d(head.heatmaps.weight, head.heatmaps.bias, 1, kernels)
        self._weight, self._bias = (p.detach().to(kernels.device).contiguous() for p in head.linear.parameters())

    def __call__(self, x: Tensor, features: Tensor) -> None:
        heatmaps = self._heatmaps(x)
        images, rows, columns, channels = heatmaps.shape
        launch = abi.KeypointLaunch(
            heatmaps=heatmaps,
            weight=self._weight,
            bias=self._bias,
            features=features,
            images=images,
            rows=rows,
            columns=columns,
            channels=channels,
            keypoints=self._weight.shape[1] // 2,
            outputs=len(self._bias),
            feature_stride=features.stride(0),
        )
        self._kernels.launch("keypoint", launch)


def _average(x: Tensor, features: Tensor) -> None:
    torch.mean(x, (1, 2), dtype=torch.float32, out=features)


def _pool_in_pytorch(head: nn.Module, x: Tensor, features: Tensor) -> None:
    features.copy_(head(x.float().permute(0, 3, 1, 2)))


def _head(head: nn.Module | None, kernels: Kernels) -> Callable[[Tensor, Tensor], None]:
    if isinstance(head, KeypointHead):
        return FusedKeypointHead(head, kernels)
    return _average if head is None else partial(_pool_in_pytorch, copy.deepcopy(head).to(kernels.device))


class FusedEncoder:
    """From preprocessed images to their features. `size` is a chunk's (images, rows, columns), which overlap."""

    def __init__(self, encoder: Encoder, size: tuple[int, int, int], kernels: Kernels) -> None:
        self.kernels, self._stem = kernels, FusedStem(encoder.stem, kernels)
        self._layers = []
        shrinks = {POOLED: 4}  # how many times shorter each tensor's sides are than the images'
        for layer in resnet_layers(encoder):
            shrink = shrinks[layer.output] = shrinks[layer.source] * layer.module.conv.stride[0]
            pixels = size[0] * ceil_div(size[1], shrink) * ceil_div(size[2], shrink)
            self._layers.append((layer, FusedConvNorm(layer.module, pixels, kernels)))
        self._head, self.backend = _head(encoder.head, kernels), resnet_placement(encoder)

    def __call__(self, images: Tensor, features: Tensor) -> None:
        x = self._stem(images)
        tensors = {POOLED: x}
        for layer, fused in self._layers:
            residual = None if layer.residual is None else tensors[layer.residual]
            x = tensors[layer.output] = fused(tensors[layer.source], residual, relu=layer.relu)
            for spent in layer.spent:
                del tensors[spent]
        self._head(x, features)
