"""The structs of csrc/, field for field. Their meanings are given there, and test_structs.py compares the two."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from dpa_ros.model.schedule import Step

WARPS = 8
MAX_TAPS = 5
TAP_PASS_ROWS = 4
SHARED_PROLOGUE = -1
RING_BARRIERS = 32
PRODUCT_PITCH = 8 * WARPS + 8
TILE, PANEL_CHANNELS = 16, 64
MAX_CONV2D_WARPS = 16
MARKS = ("input ready", "multiplied", "published")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def _pointers(names: str) -> list[tuple[str, Any]]:
    return _fields(ctypes.c_void_p, names)


def _ints(names: str) -> list[tuple[str, Any]]:
    return _fields(ctypes.c_int, names)


class Struct(ctypes.Structure):
    """Takes tensors for its pointers, and keeps them alive."""

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - {field[0] for field in self._fields_}:
            raise TypeError(f"{type(self).__name__} has no field {unknown}")
        if wrong := [name for name, value in values.items() if getattr(value, "dtype", None) == torch.float64]:
            raise TypeError(f"the kernels read float32, but {wrong} of {type(self).__name__} hold float64")
        self.referents = values
        super().__init__(**{k: v.data_ptr() if isinstance(v, torch.Tensor) else v for k, v in values.items()})


def on_device(structs: Sequence[Struct], device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(map(bytes, structs)), dtype=torch.uint8).to(device)


class Source(Struct):
    _fields_ = (
        *_pointers("values moments residual norm film"),
        *_ints("film_stride octets groups group_octets slice_octets split_shift slice_passes k_steps"),
        ("inverse_group_size", ctypes.c_float),
    )


class Stage(Struct):
    _fields_ = (
        ("sources", Source * 2),
        *_pointers("weights affines output moments shortcut"),
        *_ints("index tile_shape n_tiles m_tiles source_count input_rows output_rows output_octets stride"),
        *_ints("first_tap taps tap_passes packets packet_bytes product_bytes tile_rows tile_octets"),
        *_ints("window_rows product_octets window_step window_origin margin shortcut_margin"),
        *_ints("first_block packets_in_flight"),
        *_fields(ctypes.c_bool, "is_transposed multiplies_shortcut is_last is_int8"),
    )


class Sampler(Struct):
    _fields_ = (
        *_pointers("steps noise features committed committed_count guide guide_weights"),
        *_pointers("action_scale action_offset sample clean actions"),
        *_ints("step_count noise_count horizon channels action_dim first_action inpainted_rows"),
    )


class Chunk(Struct):
    _fields_ = (("sampler", Sampler), *_pointers("failure timeline"), *_ints("stage_count spin_limit"))


class StageLaunch(Struct):
    _fields_ = (("chunk", Chunk), ("stage", Stage), *_pointers("upcoming"), *_ints("upcoming_bytes step"))


class PersistentLaunch(Struct):
    _fields_ = (("chunk", Chunk), *_pointers("stages"), *_ints("stage_count blocks ring_begin shared_bytes"))


class BeginLaunch(Struct):
    _fields_ = (("sampler", Sampler), *_pointers("input"))


class FilmLaunch(Struct):
    _fields_ = (
        *_pointers("weight conditioning table film"),
        *_ints("size steps conditioning_octets"),
        ("has_silu", ctypes.c_bool),
    )


class Table(Struct):
    _fields_ = (*_pointers("values"), *_ints("step_stride"))


class Linear(Struct):
    _fields_ = (
        *_pointers("weights bias rotation stream"),
        *_fields(Table, "norm memory residual gate"),
        *_ints("index input output panels packet_bytes n_tiles job_tiles jobs first_block keys head_panels reach"),
        ("has_gelu", ctypes.c_bool),
    )


class TransformerLaunch(Struct):
    _fields_ = (
        ("chunk", Chunk),
        *_pointers("stages tensors deferred_sums"),
        ("deferred", ctypes.c_float * 4),
        *_fields(ctypes.c_float, "inverse_width epsilon"),
        *_ints("deferred_count tensor_words m_tiles first_row blocks shared_bytes packets_in_flight"),
        ("is_wide", ctypes.c_bool),
    )


class StepCoefficients(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_float) for name in Step._fields)


class SchedulerLaunch(Struct):
    _fields_ = (
        *_pointers("sample prediction previous_clean noise next"),
        ("count", ctypes.c_int64),
        ("step", StepCoefficients),
    )


class Filter(Struct):
    _fields_ = (*_pointers("first weights"), *_ints("inputs outputs taps"))


class PreprocessLaunch(Struct):
    _fields_ = (
        *_pointers("frames images"),
        *_fields(Filter, "rows columns"),
        *_fields(ctypes.c_float * 3, "scale offset"),
        *_ints("count pitch"),
    )


class Conv2dLaunch(Struct):
    _fields_ = (
        *_pointers("input weights bias residual output moments"),
        *_ints("images rows row_octets pixels output_columns groups"),
        *_ints("filter_rows row_rounds stride octet_stride octet_padding relu"),
        *_ints("tile_strips tile_groups teams splits"),
    )


class NormLaunch(Struct):
    _fields_ = (
        *_pointers("values residual weight bias moments"),
        *_ints("images groups pixels partials relu summed_pixels"),
    )


class LayerNormLaunch(Struct):
    _fields_ = (*_pointers("values affine output"), *_ints("tokens width"), ("epsilon", ctypes.c_float))


class StemLaunch(Struct):
    _fields_ = (
        *_pointers("input weights bias signs output moments"),
        *_ints("images rows row_octets groups block_rows"),
    )


class KeypointLaunch(Struct):
    _fields_ = (
        *_pointers("heatmaps weight bias features"),
        *_ints("images rows columns channels keypoints outputs feature_stride"),
    )


class DeviceLimits(Struct):
    _fields_ = tuple(_ints("multiprocessors shared_bytes l2_bytes"))
