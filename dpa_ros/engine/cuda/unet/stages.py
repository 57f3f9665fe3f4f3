"""A plan on the GPU: its packed weights, its tensors, and each stage as the kernels want it described."""

from __future__ import annotations

import logging
from collections.abc import Hashable

import torch

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.arena import Arena
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.packing import interleave, pack_affines, pack_film, pack_weights, pad_channels
from dpa_ros.engine.cuda.unet.tiling import (
    TILE_SHAPES,
    KSlices,
    SharedPrologue,
    Tiling,
    ceil_div,
    choose_tilings,
    octets,
)
from dpa_ros.engine.plan import SAMPLE, Source, UnetPlan

logger = logging.getLogger(__name__)


class DeviceStages:
    def __init__(self, plan: UnetPlan, kernels: Kernels, *, handover_ns: int) -> None:
        self._plan, self._device = plan, kernels.device
        _warn_of_tiny_groups(plan)
        self.tilings = choose_tilings(plan, kernels.limits, handover_ns)
        sizes = [(tiling.packets, tiling.n_tiles, tiling.packet_bytes) for tiling in self.tilings]
        self.weights = Arena({index: (torch.uint8, size) for index, size in enumerate(sizes)}, self._device)
        self.tensors = Arena(_tensor_layout(plan, self.tilings), self._device)
        # Each tensor's memory. A shortcut that is a plain input shares that input's.
        self.values = {tensor: self.tensors[tensor] for tensor in range(len(plan.shapes))}
        self.film_table, self.film_weight, self._film_starts = pack_film(plan, self._device)
        self.film = torch.zeros_like(self.film_table)
        channels = 8 * max(map(octets, plan.shapes))
        self._no_film = interleave(torch.ones(channels).float(), torch.zeros(channels).float()).to(self._device)
        self.structs: list[abi.Stage] = []
        for index, tiling in enumerate(self.tilings):
            self.structs += [self._shared_prologue(index, prologue) for prologue in tiling.shared_prologues]
            self.structs.append(self._convolution(index, tiling))

    def _shared_prologue(self, index: int, prologue: SharedPrologue) -> abi.Stage:
        return abi.Stage(
            sources=(self._source(prologue.source, prologue.k_slices),),
            output=self.tensors["activated", prologue.source.tensor],
            index=index,
            tile_shape=abi.SHARED_PROLOGUE,
            n_tiles=prologue.n_tiles,
            m_tiles=prologue.m_tiles,
            input_rows=self._plan.shapes[prologue.source.tensor].length,
            tile_rows=prologue.tile_rows,
        )

    def _convolution(self, index: int, tiling: Tiling) -> abi.Stage:
        plan, stage, taps = self._plan, self._plan.stages[index], tiling.taps
        scales = pack_weights(plan, stage, tiling, self.weights[index])
        shape, is_last = plan.shapes[stage.output], stage is plan.stages[-1]
        moments = self.tensors.get(("moments", stage.output))
        sources = tuple(map(self._source, stage.sources, tiling.k_slices))
        shortcut = self.tensors[stage.shortcut.output] if stage.shortcut else None
        if stage.shortcut and not tiling.multiplies_shortcut and tiling.k_slices[0].is_plain:
            self.values[stage.shortcut.output], shortcut = sources[0].referents["values"], None
        return abi.Stage(
            sources=sources,
            weights=self.weights[index],
            affines=pack_affines(stage, shape, scales, before_norm=moments is not None),
            output=self.tensors[SAMPLE if is_last else stage.output],
            moments=moments,
            shortcut=shortcut,
            index=index,
            tile_shape=TILE_SHAPES.index(tiling.tile),
            n_tiles=tiling.n_tiles,
            m_tiles=tiling.m_tiles,
            source_count=len(sources),
            input_rows=plan.shapes[stage.sources[0].tensor].length,
            output_rows=shape.length,
            output_octets=octets(shape),
            first_tap=taps.first,
            taps=taps.count,
            tap_passes=taps.passes,
            packets=tiling.packets,
            packet_bytes=tiling.packet_bytes,
            product_bytes=tiling.product_bytes,
            tile_rows=tiling.tile_rows,
            tile_octets=tiling.tile_octets,
            window_rows=tiling.tile.window_rows,
            product_octets=tiling.tile.octets,
            window_step=tiling.tile_rows * stage.stride // stage.spread,
            window_origin=taps.shift(0) - tiling.margin,
            margin=tiling.margin,
            shortcut_margin=tiling.margin - taps.shift(taps.shortcut_pass),
            stride=stage.stride,
            is_transposed=stage.spread > 1,
            multiplies_shortcut=tiling.multiplies_shortcut,
            is_last=is_last,
            is_int8=stage.is_int8,
        )

    def _source(self, source: Source, k_slices: KSlices) -> abi.Source:
        shape, values, norm = self._plan.shapes[source.tensor], self.values[source.tensor], None
        if source.norm and k_slices.is_plain:
            source, values = Source(source.tensor), self.tensors["activated", source.tensor]
        if source.norm:
            norm = interleave(pad_channels(source.norm.weight, shape), pad_channels(source.norm.bias, shape))
        return abi.Source(
            values=values,
            moments=self.tensors["moments", source.tensor] if source.norm else None,
            residual=None if source.residual is None else self.values[source.residual],
            norm=None if norm is None else norm.to(self._device),
            film=self.film[0, self._film_starts[source.film] :] if source.film else self._no_film,
            film_stride=self.film.shape[1] // 4 if source.film else 0,
            groups=k_slices.groups,
            octets=octets(shape),
            group_octets=k_slices.group_octets,
            slice_octets=k_slices.slice_octets,
            split_shift=k_slices.split_shift,
            slice_passes=k_slices.slice_passes,
            k_steps=k_slices.k_steps,
            inverse_group_size=shape.groups / (shape.channels * shape.length),
        )


def _warn_of_tiny_groups(plan: UnetPlan) -> None:
    """So few values may be nearly equal, and GroupNorm then blows their rounding up."""
    shapes = (plan.shapes[tensor] for tensor in plan.normalised)
    if any(channels == groups or length * channels < 16 * groups for length, channels, groups in shapes):
        logger.warning(
            "This UNet has GroupNorm groups of one channel or under 16 values, which magnify the rounding of fp16; "
            "check it with `dpa verify`"
        )


def _tensor_layout(plan: UnetPlan, tilings: list[Tiling]) -> dict[Hashable, tuple[torch.dtype, tuple[int, ...]]]:
    """See `word_index` in csrc/cuda/unet/stage.h."""
    layout: dict[Hashable, tuple[torch.dtype, tuple[int, ...]]] = {}
    for tensor, shape in enumerate(plan.shapes):
        layout[tensor] = (torch.half, (octets(shape), 2 * ceil_div(shape.length, 4), 2, 2, 4))
    for tensor in sorted(plan.normalised):
        shape = plan.shapes[tensor]
        layout["moments", tensor] = (torch.float32, (octets(shape), ceil_div(shape.length, 4), 2))
    for tiling in tilings:
        layout |= {("activated", each.source.tensor): layout[each.source.tensor] for each in tiling.shared_prologues}
    return layout
