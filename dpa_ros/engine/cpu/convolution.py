"""Packs a layer's weights and geometry into what csrc/cpu/convolution.h and winograd.h read."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_void_p

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dpa_ros.engine.cpu.library import Memory
from dpa_ros.engine.quantise import quantise
from dpa_ros.errors import EngineUnavailableError

PANEL = 32
BAND = 64
ROW_GAP = 16  # see csrc/cpu/multiply.h
PADDING = -1  # in place of an input row

PATCH = 4
# Winograd's G, for the points 0, 1, -1, 2, -2 and infinity.
_TO_POINTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


class Epilogue(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("values", "scale", "shift", "residual")),
        *((name, c_int) for name in ("channels", "relu")),
    )


class Convolution(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "links", "link_starts", "input", "input_scale")),
        ("output", Epilogue),
        *((name, c_int) for name in ("inputs", "taps", "rows")),
    )


class Winograd(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "input")),
        ("output", Epilogue),
        *((name, c_int) for name in ("inputs", "images", "height", "width")),
    )


def rows_read(inputs: int, outputs: int, taps: int, padding: int = 0, stride: int = 1, spread: int = 1) -> np.ndarray:
    """(outputs, taps): the input row that each tap reads for each output row, or `PADDING`. See `plan.Stage`."""
    rows, fraction = np.divmod(np.arange(outputs)[:, None] * stride + np.arange(taps) - padding, spread)
    return np.where((fraction == 0) & (rows >= 0) & (rows < inputs), rows, PADDING)


def pack_output(
    memory: Memory, target: np.ndarray, scale: Tensor | None = None, shift: Tensor | None = None
) -> Epilogue:
    """`target = sums * scale + shift`, for each channel."""
    channels = target.shape[-1]
    return Epilogue(
        values=target.ctypes.data,
        scale=memory.store(np.ones(channels) if scale is None else scale),
        shift=memory.store(np.zeros(channels) if shift is None else shift),
        channels=channels,
    )


def pack_convolution(
    memory: Memory, weight: Tensor, reads: np.ndarray, source: np.ndarray, output: Epilogue
) -> Convolution:
    """An fp16 layer that reads the rows of `source`. `weight` is (outputs, inputs, taps)."""
    if weight.numel() and (largest := max(map(abs, torch.aminmax(weight.detach())))) > torch.finfo(torch.float16).max:
        raise EngineUnavailableError(f"a weight of size {largest:.3g} does not fit fp16; use the eager engine")
    return _link(memory, _pack_panels(memory, weight, Tensor.half), reads, source, output)


def pack_int8_convolution(
    memory: Memory, weight: Tensor, reads: np.ndarray, source: np.ndarray, output: Epilogue, together: int
) -> Convolution:
    """The same in int8, with `together` input channels side by side. It sets the output's scale."""
    scales = []

    def to_int8(rows: Tensor) -> Tensor:
        values, scale = quantise(rows)
        scales.append(scale)
        values = F.pad(values, (0, 0, 0, -values.shape[1] % together))
        return values.unflatten(1, (-1, together)).transpose(2, 3)

    layer = _link(memory, _pack_panels(memory, weight, to_int8), reads, source, output)
    layer.output.scale = memory.store(torch.cat(scales))
    return layer


def pack_winograd(memory: Memory, weight: Tensor, source: np.ndarray, output: Epilogue) -> Winograd:
    """A layer of stride 1 that reads `source` (images, height, width, inputs). `weight` is (outputs, inputs, 3, 3)."""
    # In float64, so that how PyTorch orders the sums on its threads does not show in float32.
    to_points = torch.from_numpy(np.kron(_TO_POINTS, _TO_POINTS).T)
    weights = _pack_panels(memory, weight.flatten(2), lambda rows: (rows.double() @ to_points).float())
    images, height, width, inputs = source.shape
    return Winograd(weights.ctypes.data, source.ctypes.data, output, inputs, images, height, width)


def _pack_panels(memory: Memory, weight: Tensor, convert: Callable[[Tensor], Tensor]) -> np.ndarray:
    """(panels, taps, inputs, PANEL, ...). Converting a panel at a time never holds a second copy of the layer."""
    parts = weight.detach().split(PANEL)
    for panel, rows in enumerate(part.numpy().swapaxes(0, 2) for part in map(convert, parts)):
        if panel == 0:
            packed = memory.zeros(len(parts), *rows.shape[:2], PANEL, *rows.shape[3:], dtype=rows.dtype)
        torch.from_numpy(packed)[panel, :, :, : rows.shape[2]] = torch.from_numpy(rows)  # quicker than numpy's copy
    return packed


def _link(memory: Memory, weights: np.ndarray, reads: np.ndarray, source: np.ndarray, output: Epilogue) -> Convolution:
    links, starts = _list_links(reads, source.shape[-1])
    return Convolution(
        weights=weights.ctypes.data,
        links=memory.store(links, np.int32),
        link_starts=memory.store(starts, np.int32),
        input=source.ctypes.data,
        output=output,
        inputs=weights.shape[2],
        taps=weights.shape[1],
        rows=len(reads),
    )


def _list_links(reads: np.ndarray, row_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The links, ordered by band and then by tap, and where each tap of each band starts among them."""
    filled = np.pad(reads, ((0, -len(reads) % BAND), (0, 0)), constant_values=PADDING)
    lists = filled.reshape(-1, BAND, reads.shape[1]).transpose(0, 2, 1).reshape(-1, BAND)
    linked = lists != PADDING
    links = np.stack([lists[linked] * row_size, np.nonzero(linked)[1]], axis=1)
    return links, np.concatenate([[0], np.cumsum(linked.sum(axis=1))])
