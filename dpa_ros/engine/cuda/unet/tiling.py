"""Cuts each stage into jobs that suit the GPU. The glossary in docs/kernels.md explains the words used here."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.abi import MAX_TAPS, TAP_PASS_ROWS, WARPS, DeviceLimits
from dpa_ros.engine.plan import Shape, Source, Stage, UnetPlan

PADDING = -1  # as an index, it picks the zero that is appended to each axis
REACH = MAX_TAPS // 2  # rows to either side, in one tap pass


class TileShape(NamedTuple):
    window_rows: int
    octets: int
    unroll: int
    plain: bool = False  # for inputs that need no prologue
    shortcut: bool = True  # it has the registers for one

    @property
    def columns(self) -> int:
        return 4 if self.window_rows == 4 or self.octets == 1 else 8

    @property
    def bands(self) -> int:
        return self.window_rows // self.columns

    @property
    def step_octets(self) -> int:
        return 16 // self.columns

    @property
    def width(self) -> int:
        """The weight tiles in a k-step."""
        return self.octets * 4 // self.columns


# `FOR_EACH_TILE_SHAPE` in csrc/cuda/unet/convolution.cuh compiles the same shapes, in the same order.
TILE_SHAPES = (
    TileShape(4, 1, 2),
    TileShape(4, 2, 2),
    TileShape(8, 1, 2),
    TileShape(8, 2, 1),
    TileShape(8, 2, 2),
    TileShape(16, 1, 1),
    TileShape(16, 2, 1),
    TileShape(16, 2, 2),
    TileShape(32, 2, 1),
    TileShape(4, 1, 4, plain=True),
    TileShape(4, 2, 4, plain=True),
    TileShape(8, 2, 4, plain=True),
    TileShape(8, 4, 2, plain=True),
    TileShape(16, 2, 4, plain=True),
    TileShape(16, 4, 2, plain=True),
    TileShape(16, 8, 1, plain=True, shortcut=False),
    TileShape(32, 2, 2, plain=True),
    TileShape(32, 4, 2, plain=True, shortcut=False),
    TileShape(64, 2, 2, plain=True, shortcut=False),
)
_LAST_SHAPE = TILE_SHAPES[0]
_PROLOGUE_SHAPE = TileShape(8, 1, 1)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def group_octets(shape: Shape) -> int:
    return ceil_div(shape.channels // shape.groups, 8)


def octets(shape: Shape) -> int:
    return shape.groups * group_octets(shape)


def ring_begin(stages: int) -> int:
    """The bytes of shared memory that the barriers and this many stages take."""
    return 128 * ceil_div(16 * (abi.RING_BARRIERS + 1) + stages * ctypes.sizeof(abi.Stage), 128)


@dataclass(frozen=True)
class KSlices:
    """How a source's channels are dealt out to the warps."""

    shape: Shape
    is_plain: bool
    groups: int
    split_shift: int
    slice_octets: int
    slice_passes: int
    k_steps: int

    @classmethod
    def of(cls, shape: Shape, tile: TileShape, *, is_plain: bool) -> KSlices:
        groups = 1 if is_plain else shape.groups
        split_shift = max(WARPS // groups, 1).bit_length() - 1
        slice_octets = ceil_div(octets(shape) // groups, 1 << split_shift)
        k_steps = ceil_div(slice_octets, tile.step_octets * tile.unroll) * tile.unroll
        slice_passes = ceil_div(groups << split_shift, WARPS)
        return cls(shape, is_plain, groups, split_shift, slice_octets, slice_passes, k_steps)

    @property
    def group_octets(self) -> int:
        return octets(self.shape) // self.groups

    def span(self, index: int) -> range:
        """The octets of one k-slice; `KSlice` in csrc/cuda/unet/prologue.cuh is its twin."""
        group, part = divmod(index, 1 << self.split_shift)
        first = group * self.group_octets + part * self.slice_octets
        return range(first, min(first + self.slice_octets, (group + 1) * self.group_octets, octets(self.shape)))


class Taps:
    """Lays a stage's filter over the mainloop's, which has `MAX_TAPS` taps centred on the output's row."""

    def __init__(self, stage: Stage) -> None:
        reach = ceil_div(stage.padding, stage.spread)
        self.passes = max(ceil_div(reach, REACH), 1)
        self.shortcut_pass = self.passes // 2
        if self.passes == 1:
            self.first, self.count = REACH - reach, 2 * reach + 1
        else:
            self.first, self.count = reach % 2, MAX_TAPS - reach % 2

        def filter_tap(phase: int, tap_pass: int, tap: int) -> int:
            index = (self.shift(tap_pass) + tap - REACH) * stage.spread + stage.padding - phase
            done_before = tap_pass > 0 and tap + TAP_PASS_ROWS < MAX_TAPS
            return index if 0 <= index < stage.weight.shape[2] and not done_before else PADDING

        # A transposed convolution has two phases: one makes the even rows, and one the odd.
        taps = range(self.first, self.first + self.count)
        self.table = [
            [[filter_tap(phase, tap_pass, tap) for tap in taps] for tap_pass in range(self.passes)]
            for phase in range(stage.spread)
        ]

    def shift(self, tap_pass: int) -> int:
        """Of that pass's window, in rows."""
        return TAP_PASS_ROWS * tap_pass - REACH * (self.passes - 1)


@dataclass(frozen=True)
class SharedPrologue:
    source: Source
    k_slices: KSlices
    n_tiles: int
    m_tiles: int
    tile_rows: int

    @classmethod
    def of(cls, source: Source, shape: Shape, blocks: int) -> SharedPrologue:
        k_slices, rows = KSlices.of(shape, _PROLOGUE_SHAPE, is_plain=False), _PROLOGUE_SHAPE.window_rows
        n_tiles = k_slices.slice_passes * k_slices.k_steps
        tile_rows = rows * ceil_div(shape.length, rows * max(blocks // n_tiles, 1))
        return cls(source, k_slices, n_tiles, ceil_div(shape.length, tile_rows), tile_rows)


@dataclass(frozen=True)
class Tiling:
    stage: Stage
    tile: TileShape
    taps: Taps
    multiplies_shortcut: bool
    shared_prologues: tuple[SharedPrologue, ...]  # which run before the stage
    k_slices: tuple[KSlices, ...]  # one for each source
    n_tiles: int
    m_tiles: int
    tile_rows: int
    margin: int  # rows of the window before the tile's first

    @property
    def jobs(self) -> int:
        return self.n_tiles * self.m_tiles

    @property
    def tile_octets(self) -> int:
        return self.tile.octets // self.stage.spread

    @property
    def k_steps(self) -> int:
        return self.taps.passes * sum(source.slice_passes * source.k_steps for source in self.k_slices)

    @property
    def weight_tiles(self) -> int:
        return self.k_steps * self.tile.width

    @property
    def packets(self) -> int:
        """In int8 a packet holds two weight tiles of one iteration, if that has two."""
        return self.weight_tiles // (2 if self.stage.is_int8 and self.tile.unroll * self.tile.width > 1 else 1)

    @property
    def packet_bytes(self) -> int:
        return WARPS * (self.taps.count + self.multiplies_shortcut) * 512

    @property
    def product_bytes(self) -> int:
        """See `product_index` in csrc/cuda/unet/epilogue.cuh."""
        return 4 * (self.tile.octets << self.multiplies_shortcut) * (self.tile.window_rows * abi.PRODUCT_PITCH + 32)

    def nanoseconds(self, blocks: int, handover_ns: int) -> float:
        """A guess at the stage's time, good enough to rank tilings. The figures are fitted to an H100."""
        tile, rounds = self.tile, ceil_div(self.jobs, blocks)
        multiplying = 200 * self.k_steps // tile.unroll + (10 + 28 * tile.bands) * self.weight_tiles
        for source in self.k_slices:
            slice_pass = 700
            if not source.is_plain:
                moments = source.group_octets * ceil_div(source.shape.length, 4)
                more_trips = (moments - 1) // (128 if tile.window_rows >= 16 else 32)  # see `GroupMoments`
                slice_pass += (60 + 87 * tile.bands) * source.k_steps + 500 * more_trips
            multiplying += self.taps.passes * source.slice_passes * slice_pass
        summing = 100 * ceil_div((self.tile_octets << self.multiplies_shortcut) * self.tile_rows, 32)
        working = multiplying + (rounds - 1) * max(multiplying, 1000 + summing)  # a job's epilogue overlaps the next

        input_rows = min(tile.window_rows, self.k_slices[0].shape.length)
        job_bytes = self.packets * self.packet_bytes + 16 * WARPS * self.k_steps * tile.step_octets * input_rows
        loading = rounds * job_bytes / 90
        # Loading overlaps the work, and starts ahead of it, but it still slows every trip to L2 a little.
        return handover_ns * len(self.shared_prologues) + max(working, loading - 500) + loading / 6 + summing


def choose_tilings(plan: UnetPlan, limits: DeviceLimits, handover_ns: int) -> list[Tiling]:
    """The quickest for each stage. `handover_ns` is what a shared prologue costs the engine."""
    tilings: list[Tiling] = []
    for stage in plan.stages:
        activated = {each.source.tensor for tiling in tilings for each in tiling.shared_prologues}
        options = possible_tilings(plan, stage, limits, activated)
        tilings.append(min(options, key=lambda tiling: tiling.nanoseconds(limits.multiprocessors, handover_ns)))
    return tilings


def possible_tilings(plan: UnetPlan, stage: Stage, limits: DeviceLimits, activated: set[int]) -> Iterator[Tiling]:
    """`activated` are the tensors whose prologue an earlier stage has shared. A plain tile shares all the others."""
    output, inputs, taps = plan.shapes[stage.output], [plan.shapes[each.tensor] for each in stage.sources], Taps(stage)
    # An identity shortcut is a copy, unless its input and output are padded differently.
    multiplies_shortcut = stage.shortcut is not None and (stage.shortcut.weight is not None or inputs[0] != output)
    pending = {each.tensor: each for each in stage.sources if each.norm and each.tensor not in activated}
    # A skip connection's comes first, since it need not wait.
    prologues = tuple(
        SharedPrologue.of(pending[tensor], plan.shapes[tensor], limits.multiprocessors) for tensor in reversed(pending)
    )
    for tile in (_LAST_SHAPE,) if stage is plan.stages[-1] else TILE_SHAPES:
        if taps.passes == 1 and inputs[0].length <= tile.window_rows:
            margin, tile_rows = 0, 4 * ceil_div(output.length, 4)
        else:  # as many patches as have all their taps inside the window
            margin = REACH if taps.count > 1 else 0
            tile_rows = (tile.window_rows - 2 * margin) * stage.spread // stage.stride // 4 * 4
        if not tile_rows or tile.octets < stage.spread or multiplies_shortcut > tile.shortcut:
            continue
        tiling = Tiling(
            stage=stage,
            tile=tile,
            taps=taps,
            multiplies_shortcut=multiplies_shortcut,
            shared_prologues=prologues if tile.plain else (),
            k_slices=tuple(
                KSlices.of(shape, tile, is_plain=tile.plain or source.tensor not in pending)
                for source, shape in zip(stage.sources, inputs, strict=True)
            ),
            n_tiles=ceil_div(octets(output) * stage.spread, tile.octets),
            m_tiles=ceil_div(output.length, tile_rows),
            tile_rows=tile_rows,
            margin=margin,
        )
        # The ring must hold the products, even if every stage turns out to share its prologue.
        if tiling.product_bytes <= limits.shared_bytes - ring_begin(2 * len(plan.stages)):
            yield tiling
