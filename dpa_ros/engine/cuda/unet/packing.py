"""Rearranges weights, once, into the order in which the kernels read them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from dpa_ros.engine.cuda.abi import WARPS
from dpa_ros.engine.cuda.unet.tiling import PADDING, Tiling, ceil_div, group_octets
from dpa_ros.engine.plan import Film, Shape, Stage, UnetPlan
from dpa_ros.engine.quantise import quantise
from dpa_ros.errors import EngineUnavailableError

SLAB_WEIGHTS = 1 << 20  # packed at a time, so that loading needs little more memory than it keeps


def channel_order(shape: Shape, size: int = 0) -> Tensor:
    """The channel at each place of a padded tensor, which is at least `size` places long."""
    groups = torch.arange(shape.channels).view(shape.groups, -1)
    order = F.pad(groups, (0, 8 * group_octets(shape) - groups.shape[1]), value=PADDING).flatten()
    return F.pad(order, (0, max(size - len(order), 0)), value=PADDING)


def pad_channels(values: Tensor, shape: Shape, size: int = 0) -> Tensor:
    """Lays the last axis out as a tensor's channels are."""
    return F.pad(values, (0, 1))[..., channel_order(shape, size).to(values.device)]


def to_half(weight: Tensor, device: torch.device) -> Tensor:
    half = weight.to(device).half()
    if not half.isfinite().all():
        raise EngineUnavailableError("some weights are too large for fp16")
    return half


def pack_weights(plan: UnetPlan, stage: Stage, tiling: Tiling, packed: Tensor) -> Tensor:
    """Fills the bytes `packed` with [packet][n-tile][warp][fragment][lane][16 bytes].

    Returns the scales: [the output's, the shortcut's][channel].
    """
    device, (outputs, inputs, kernel_size), tile = packed.device, stage.weight.shape, tiling.tile
    shortcut = None
    if stage.shortcut and tiling.multiplies_shortcut:
        shortcut = torch.eye(outputs)[:, :, None] if stage.shortcut.weight is None else stage.shortcut.weight
    # [phase][tap pass][fragment]: an index among the taps, after which come the shortcut and a zero.
    taps = torch.tensor(tiling.taps.table)
    if shortcut is not None:
        taps = F.pad(taps, (0, 1), value=PADDING)
        taps[:, tiling.taps.shortcut_pass, -1] = kernel_size
    tap_passes, columns = _k_steps(plan, stage, tiling)
    taps, columns = taps[:, tap_passes, None, None].to(device), columns[..., None].to(device)

    width = 8 * tiling.tile_octets
    order = channel_order(plan.shapes[stage.output], tiling.n_tiles * width)
    scales = torch.ones(2, len(order), dtype=torch.float32, device=device)
    n_tiles = ceil_div(SLAB_WEIGHTS, width * inputs * kernel_size)
    slabs = order.split(n_tiles * width), packed.transpose(0, 1).split(n_tiles), scales.split(n_tiles * width, dim=1)
    for rows, slab, slab_scales in zip(*slabs, strict=True):
        weight, slab_scales[0] = _stored(stage.weight, rows, stage.is_int8, device)
        weight = F.pad(weight, (0, 2, 0, 1))
        if shortcut is not None:
            weight[:, :inputs, kernel_size:-1], slab_scales[1] = _stored(shortcut, rows, stage.is_int8, device)
        # To [octet][phase][output channel][k-step][warp][input channel][fragment].
        weight = weight.unflatten(0, (-1, 8))[:, :, columns, taps].transpose(1, 2)
        # Lane 4g + q holds word q of the left operand's row g, and of its row g + 8, a pair of channels at a time.
        # So to [n-tile][k-step][weight tile][warp][fragment][g][q][pair][row g or g + 8][channel].
        sizes = (len(slab), tile.width, *weight.shape[3:5])
        if tile.columns == 8:
            weight = weight.reshape(*sizes[:2], 8, 2, *sizes[2:4], 4, 2, 2, -1).permute(0, 4, 1, 5, 9, 2, 6, 7, 3, 8)
        else:
            weight = weight.reshape(*sizes[:2], 8, *sizes[2:4], 2, 4, 2, 2, -1).permute(0, 3, 1, 4, 9, 2, 6, 7, 5, 8)
        # Where a packet holds two weight tiles, a lane's shares of them lie side by side.
        weight = weight.reshape(len(slab), tiling.packets, -1, tiling.packet_bytes // 16, 8).transpose(2, 3)
        slab.view(weight.dtype).view(*weight.shape[:3], -1, 8).copy_(weight)
    if stage.is_int8:
        packed += 128  # wraps, which gives what `widen_int8` in csrc/cuda/unet/weights.cuh wants
    return scales


def _stored(weight: Tensor, rows: Tensor, is_int8: bool, device: torch.device) -> tuple[Tensor, Tensor | float]:
    """Some output channels of a weight, as int8 or fp16, and their scale."""
    weight = weight[rows].to(device).masked_fill_((rows == PADDING).to(device)[:, None, None], 0)
    return quantise(weight) if is_int8 else (to_half(weight, device), 1.0)


def _k_steps(plan: UnetPlan, stage: Stage, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """For each k-step of a job: its tap pass, and each warp's input channels.

    The loops are those of `Convolution` in csrc/cuda/unet/convolution.cuh.
    """
    tap_passes, channels, end = [], [], stage.weight.shape[1]
    for source, k_slices in reversed(list(zip(stage.sources, tiling.k_slices, strict=True))):
        shape = plan.shapes[source.tensor]
        end -= shape.channels
        order = channel_order(shape)
        order = torch.where(order == PADDING, PADDING, order + end)
        columns = torch.full((k_slices.slice_passes * WARPS, k_slices.k_steps * 8 * tiling.tile.step_octets), PADDING)
        for index, row in enumerate(columns):
            span = k_slices.span(index)
            row[: 8 * len(span)] = order[8 * span.start : 8 * (span.start + len(span))]
        k_steps = columns.view(k_slices.slice_passes, WARPS, k_slices.k_steps, -1).transpose(1, 2).flatten(0, 1)
        channels += [k_steps] * tiling.taps.passes
        tap_passes.append(torch.arange(tiling.taps.passes).repeat_interleave(len(k_steps)))
    return torch.cat(tap_passes), torch.cat(channels)


def pack_affines(stage: Stage, shape: Shape, scales: Tensor, *, before_norm: bool) -> Tensor:
    """[octet][the output's, the shortcut's][8 scales, 8 biases], with the `scales` of `pack_weights`."""
    bias, shortcut = stage.bias, stage.shortcut.bias if stage.shortcut else None
    if before_norm:
        # GroupNorm removes whatever a group's biases share. Left in, it would use up fp16's digits.
        groups = bias.view(shape.groups, -1)
        bias = (groups - groups.mean(dim=1, keepdim=True)).flatten()
    both = torch.stack([bias, torch.zeros_like(bias) if shortcut is None else shortcut])
    biases = pad_channels(both, shape, scales.shape[1]).to(scales.device)
    return interleave(scales, biases).view(2, -1, 16).transpose(0, 1).contiguous()


def interleave(scales: Tensor, shifts: Tensor) -> Tensor:
    """[octet][8 scales, 8 shifts]."""
    return torch.stack([scales.reshape(-1, 8), shifts.reshape(-1, 8)], dim=1).flatten()


def pack_film(plan: UnetPlan, device: torch.device) -> tuple[Tensor, Tensor, dict[Film, int]]:
    """The FiLM table and weight with padded, interleaved channels, and where each block's part now starts."""
    size, conditioning = plan.film_weight.shape
    zero, one = size, size + 1  # rows appended below
    rows: list[Tensor] = []
    starts = {}
    for source in (source for stage in plan.stages for source in stage.sources):
        if film := source.film:
            order = channel_order(plan.shapes[source.tensor])
            scales = torch.where(order == PADDING, zero, one if film.scale is None else order + film.scale)
            starts[film] = sum(map(len, rows))
            rows.append(interleave(scales, torch.where(order == PADDING, zero, order + film.shift)))
    order = torch.cat(rows)
    order = F.pad(order, (0, -len(order) % 32), value=zero)
    table = F.pad(F.pad(plan.film_table.to(device), (0, 1)), (0, 1), value=1)
    weight = torch.zeros(len(order), conditioning + -conditioning % 8, dtype=torch.half, device=device)
    slab_rows = ceil_div(SLAB_WEIGHTS, max(conditioning, 1))
    for slab, slab_order in zip(weight.split(slab_rows), order.split(slab_rows), strict=True):
        slab[:, :conditioning, None], _ = _stored(
            plan.film_weight[:, :, None], slab_order.masked_fill(slab_order >= size, PADDING), False, device
        )
    return table[:, order.to(device)].contiguous(), weight, starts
