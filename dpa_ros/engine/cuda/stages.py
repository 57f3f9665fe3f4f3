"""A plan on the GPU: its packed weights, its tensors, and each stage as the kernels want it described."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.arena import Arena
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.packing import pack_film, pack_weights, pad_channels
from dpa_ros.engine.cuda.tiling import Segments, ceil_div, choose_tiling, multiplies_shortcut, octets
from dpa_ros.engine.plan import SAMPLE, Plan, Shape, Source


class DeviceStages:
    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        self._shapes, self._device = plan.shapes, kernels.device
        self.names = [stage.name for stage in plan.stages]
        self.tilings = [choose_tiling(plan, stage, kernels.limits.multiprocessors) for stage in plan.stages]
        sizes = [tiling.tiles * tiling.tile_slabs * abi.SLAB_BYTES // 2 for tiling in self.tilings]
        self.weights = Arena({index: (torch.half, (size,)) for index, size in enumerate(sizes)}, self._device)
        self.tensors = Arena(_tensor_layout(plan), self._device)
        self.film_table, self.film_weight, self._films = pack_film(plan, self._device)
        self.structs = [self._stage(plan, index) for index in range(len(plan.stages))]

    def _stage(self, plan: Plan, index: int) -> abi.Stage:
        stage, tiling = plan.stages[index], self.tilings[index]
        packed = pack_weights(plan, stage, tiling, self._device)
        self.weights[index].view(packed.shape).copy_(packed)

        shape, is_last = plan.shapes[stage.output], stage is plan.stages[-1]
        padded = 8 * tiling.tiles * tiling.tile_octets
        shortcut_bias = None
        if stage.shortcut and multiplies_shortcut(plan, stage):
            bias = torch.zeros(shape.channels) if stage.shortcut.bias is None else stage.shortcut.bias
            shortcut_bias = self._channels(bias, shape, padded)
        return abi.Stage(
            sources=tuple(map(self._source, stage.sources, tiling.segments)),
            source_count=len(stage.sources),
            weights=self.weights[index],
            bias=self._channels(stage.bias, shape, padded),
            shortcut_bias=shortcut_bias,
            output=self.tensors[SAMPLE if is_last else stage.output],
            moments=self.tensors.get(("moments", stage.output)),
            shortcut=stage.shortcut and self.tensors[stage.shortcut.output],
            input_rows=plan.shapes[stage.sources[0].tensor].length,
            output_rows=shape.length,
            output_octets=octets(shape),
            taps=tiling.taps,
            sweeps=tiling.sweeps,
            slabs=tiling.slabs,
            takes=tiling.takes,
            shortcut_tap=stage.padding % tiling.taps,
            stride=stage.stride,
            spread_shift=stage.spread - 1,
            padding=stage.padding,
            tile_octets=tiling.tile_octets,
            tiles=tiling.tiles,
            window_rows=tiling.window_rows,
            windows=tiling.windows,
            window_outputs=tiling.window_outputs,
            window_step=tiling.window_outputs * stage.stride // stage.spread,
            window_origin=tiling.window_origin,
            is_last=is_last,
        )

    def _source(self, source: Source, segments: Segments) -> abi.Source:
        shape, film = self._shapes[source.tensor], source.film and self._films[source.film]
        return abi.Source(
            values=self.tensors[source.tensor],
            moments=self.tensors.get(("moments", source.tensor)),
            residual=self.tensors.get(source.residual),
            norm_weight=source.norm and self._channels(source.norm.weight, shape),
            norm_bias=source.norm and self._channels(source.norm.bias, shape),
            film_scale=film.scale if film and film.scale is not None else -1,
            film_shift=film.shift if film else -1,
            octets=segments.octets,
            group_octets=segments.group_octets,
            segment_octets=segments.segment_octets,
            split_shift=segments.split_shift,
            passes=segments.passes,
            rounds=segments.rounds,
            inverse_group_size=shape.groups / (shape.channels * shape.length),
        )

    def _channels(self, values: Tensor, shape: Shape, size: int = 0) -> Tensor:
        return pad_channels(values, shape, size).to(self._device)


def _tensor_layout(plan: Plan) -> dict[Hashable, tuple[torch.dtype, tuple[int, ...]]]:
    normalised = {source.tensor for stage in plan.stages for source in stage.sources if source.norm}
    layout: dict[Hashable, tuple[torch.dtype, tuple[int, ...]]] = {}
    for tensor, shape in enumerate(plan.shapes):
        quads = ceil_div(shape.length, 4)
        layout[tensor] = (torch.half, (octets(shape), 4 * quads, 8))
        if tensor in normalised:
            layout["moments", tensor] = (torch.float32, (octets(shape), quads, 2))
    return layout
