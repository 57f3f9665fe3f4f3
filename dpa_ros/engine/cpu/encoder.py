"""Lays a camera's encoder out in memory as the structs of csrc/cpu/encode.cpp, and runs it."""

from __future__ import annotations

import copy
import ctypes
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dpa_ros.engine.backends import resnet_placement
from dpa_ros.engine.cpu.convolution import (
    PADDING,
    PATCH,
    Convolution,
    Epilogue,
    Winograd,
    pack_convolution,
    pack_output,
    pack_winograd,
    rows_read,
)
from dpa_ros.engine.cpu.library import Memory, ThreadPool
from dpa_ros.engine.vision import POOLED, FrameAhead, frames_at_once, resize_table, resnet_layers, scale_and_shift
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.encoder import ConvNorm, Encoder, KeypointHead
from dpa_ros.spec import ImageInput

MAX_PIXELS = 2**23  # over a camera's frames, after the crop: four of 1920x1080. It bounds the tables of links.
# Winograd's weights are eight times the bytes. With fewer patches to use them on, reading them costs what it saves.
FEWEST_PATCHES = 16

Norm = nn.GroupNorm | nn.BatchNorm2d


class _Resampling(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("first", "weights")),
        *((name, c_int) for name in ("size", "taps", "frame_size")),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        ("direct", ctypes.POINTER(Convolution)),
        ("winograd", ctypes.POINTER(Winograd)),
        ("output", Epilogue),
        *((name, c_int) for name in ("group_norm", "pixels")),
    )


class _MaxPool(ctypes.Structure):
    _fields_ = (("windows", c_void_p), ("output", c_void_p), ("rows", c_int))


class _Encoder(ctypes.Structure):
    _fields_ = (
        *((name, _Resampling) for name in ("down", "across")),
        *((name, c_float * 3) for name in ("scale", "offset")),
        ("pixels", c_void_p),
        ("stem", _Layer),
        ("max_pool", _MaxPool),
        ("layers", ctypes.POINTER(_Layer)),
        ("scratch", c_void_p),
        *((name, c_int) for name in ("layer_count", "images", "border")),
    )


class CameraEncoder:
    """`preprocess` and `Encoder` for one camera's frames. Its tensors are (images, height, width, channels)."""

    def __init__(
        self, library: ctypes.CDLL, pool: ThreadPool, encoder: Encoder, camera: ImageInput, images: int
    ) -> None:
        height, width = camera.cropped_size
        if images * height * width > MAX_PIXELS:
            raise EngineUnavailableError(
                f"camera {camera.name!r} gives {images} frames of {width}x{height}, and the cpu kernels take "
                f"{MAX_PIXELS:,} pixels at most; use the eager engine"
            )
        self._library, self._pool, self.backend = library, pool, resnet_placement(encoder)
        self._memory = memory = Memory()
        self._steps, images = images, frames_at_once(camera, images)
        self._ahead = [FrameAhead() for _ in range(self._steps // images)]
        self._spare: defaultdict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)

        border = int(encoder.stem.conv.padding[0])
        pixels = memory.zeros(images, height + 2 * border, width + 2 * border, 3)
        stem, x = self._pack_stem(encoder.stem, pixels)
        max_pool, x = self._pack_max_pool(x)
        self._layers: list[_Layer] = []
        x = self._add_resnet(encoder, x)
        self._head: Callable[[np.ndarray], np.ndarray] = lambda result: result.mean(axis=(1, 2))
        if isinstance(encoder.head, KeypointHead):
            self._head = _Keypoints(encoder.head, *x.shape[1:3])
            x = self._add_layer(encoder.head.heatmaps, None, x)
        elif encoder.head is not None:
            self._head = partial(_pool_in_pytorch, copy.deepcopy(encoder.head))
        self._result, self._results = x, np.empty((len(self._ahead), *x.shape), x.dtype)

        widest = max((layer.winograd.contents.inputs for layer in self._layers if layer.winograd), default=0)
        self._struct = _Encoder(
            *(_pack_resampling(memory, camera, axis) for axis in (0, 1)),
            scale=tuple(scale / 255 for scale in camera.scale),
            offset=tuple(camera.offset),
            pixels=pixels.ctypes.data,
            stem=stem,
            max_pool=max_pool,
            layers=(_Layer * len(self._layers))(*self._layers),
            scratch=memory.zeros(pool.threads, library.dpa_cpu_winograd_scratch_size(widest)).ctypes.data,
            layer_count=len(self._layers),
            images=images,
            border=border,
        )

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """uint8 (images, H, W, 3) to (images, features)."""
        for index, group in enumerate(np.split(np.ascontiguousarray(frames), len(self._ahead))):
            if not self._ahead[index].take(group):
                self._encode(index, group)
        return self._head(self._results.reshape(-1, *self._result.shape[1:]))

    def encode_ahead(self, step: int, frame: np.ndarray) -> None:
        if len(self._result) == 1:
            self._ahead[step].encode(frame, partial(self._encode, step))

    def _encode(self, index: int, frames: np.ndarray) -> None:
        self._library.dpa_cpu_encode(self._pool.address, ctypes.byref(self._struct), frames.ctypes.data)
        self._results[index] = self._result

    def _pack_stem(self, stem: ConvNorm, pixels: np.ndarray) -> tuple[_Layer, np.ndarray]:
        """Three inputs a tap would be all overhead, so a tap is a whole line of the window: 7 pixels, 21 inputs."""
        side = stem.conv.kernel_size[0]
        windows = _windows(pixels, side, stem.conv.stride[0], padding=0)
        weight = stem.conv.weight.permute(0, 3, 1, 2).flatten(1, 2)
        y = self._tensor(*windows.shape[:3], len(weight))
        layer, output = self._pack_norm(stem.norm, None, y, relu=True)
        reads = windows[..., ::side].reshape(-1, side)
        layer.direct = ctypes.pointer(pack_convolution(self._memory, weight, reads, pixels, output))
        return layer, y

    def _pack_max_pool(self, x: np.ndarray) -> tuple[_MaxPool, np.ndarray]:
        windows = _windows(x, side=3, stride=2, padding=1)
        windows = np.where(windows == PADDING, windows[..., 4:5], windows)  # the centre again changes no maximum
        output = self._tensor(*windows.shape[:3], x.shape[3])
        return _MaxPool(self._memory.store(windows, np.int32), output.ctypes.data, windows[..., 0].size), output

    def _add_resnet(self, encoder: Encoder, x: np.ndarray) -> np.ndarray:
        tensors = {POOLED: x}
        for layer in resnet_layers(encoder):
            conv, norm = layer.module.conv, layer.module.norm
            residual = None if layer.residual is None else tensors[layer.residual]
            x = tensors[layer.output] = self._add_layer(conv, norm, tensors[layer.source], layer.relu, residual)
            for spent in map(tensors.pop, layer.spent):
                self._spare[spent.shape].append(spent)
        return x

    def _add_layer(
        self, conv: nn.Conv2d, norm: Norm | None, x: np.ndarray, relu: bool = False, residual: np.ndarray | None = None
    ) -> np.ndarray:
        side, stride = conv.kernel_size[0], conv.stride[0]
        images, height, width, _ = x.shape
        y = self._tensor(images, -(-height // stride), -(-width // stride), conv.out_channels)
        layer, output = self._pack_norm(norm, conv.bias, y, relu, residual)
        if (side, stride) == (3, 1) and self._steps * height * width >= FEWEST_PATCHES * PATCH**2:
            layer.winograd = ctypes.pointer(pack_winograd(self._memory, conv.weight, x, output))
        else:
            reads = _windows(x, side, stride, int(conv.padding[0])).reshape(-1, side * side)
            layer.direct = ctypes.pointer(pack_convolution(self._memory, conv.weight.flatten(2), reads, x, output))
        self._layers.append(layer)
        return y

    def _pack_norm(
        self, norm: Norm | None, bias: Tensor | None, y: np.ndarray, relu: bool, residual: np.ndarray | None = None
    ) -> tuple[_Layer, Epilogue]:
        """A layer that lacks only its convolution, and the output to give that."""
        output = pack_output(self._memory, y, *(scale_and_shift(norm) if norm else (None, bias)))
        output.relu, output.residual = relu, None if residual is None else residual.ctypes.data
        layer = _Layer(output=output, group_norm=isinstance(norm, nn.GroupNorm), pixels=y.shape[1] * y.shape[2])
        return layer, pack_output(self._memory, y) if layer.group_norm else output

    def _tensor(self, *shape: int) -> np.ndarray:
        """One that an earlier layer has done with, if there is any: it is still in the cache."""
        return self._spare[shape].pop() if self._spare[shape] else self._memory.zeros(*shape)


class _Keypoints:
    """`KeypointHead` after its convolution. In numpy, since PyTorch would leave its own threads spinning."""

    def __init__(self, head: KeypointHead, height: int, width: int) -> None:
        self._positions = np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), axis=-1)
        self._weight, self._bias = head.linear.weight.detach().numpy(), head.linear.bias.detach().numpy()

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        attention = np.exp(logits - logits.max(axis=(1, 2), keepdims=True))
        attention /= attention.sum(axis=(1, 2), keepdims=True)
        points = np.einsum("nhwk,hwa->nka", attention, self._positions).reshape(len(logits), -1)
        return np.maximum(np.einsum("ni,oi->no", points, self._weight) + self._bias, 0)


@torch.inference_mode()
def _pool_in_pytorch(head: nn.Module, x: np.ndarray) -> np.ndarray:
    return head(torch.from_numpy(x).permute(0, 3, 1, 2)).numpy()


def _windows(x: np.ndarray, side: int, stride: int, padding: int) -> np.ndarray:
    """(images, output height, output width, side * side): the pixel of x that each tap reads, or `PADDING`."""
    images, height, width, _ = x.shape
    ys, xs = (rows_read(n, (n + 2 * padding - side) // stride + 1, side, padding, stride) for n in (height, width))
    ys, xs = ys[:, None, :, None], xs[None, :, None, :]
    pixels = (np.arange(images).reshape(-1, 1, 1, 1, 1) * height + ys) * width + xs
    return np.where((ys == PADDING) | (xs == PADDING), PADDING, pixels).reshape(*pixels.shape[:3], -1)


def _pack_resampling(memory: Memory, camera: ImageInput, axis: int) -> _Resampling:
    first, weights = resize_table(camera, axis)
    return _Resampling(memory.store(first, np.int32), memory.store(weights), *weights.shape, camera.size[axis])
