"""Lays a plan out in memory as the structs of csrc/cpu/denoise.cpp, and runs the sampling loop on it."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_void_p
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dpa_ros.engine.cpu.convolution import (
    ROW_GAP,
    Convolution,
    pack_convolution,
    pack_int8_convolution,
    pack_output,
    rows_read,
)
from dpa_ros.engine.cpu.library import Memory, ThreadPool
from dpa_ros.engine.plan import SAMPLE, Source, Stage, UnetPlan, make_plan
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.guide import Guide
from dpa_ros.model.schedule import Schedule


class _Source(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("tensor", "norm_weight", "norm_bias", "film_scale", "film_shift", "residual")),
        *((name, c_int) for name in ("channels", "groups")),
    )


class _Stage(ctypes.Structure):
    _fields_ = (
        ("sources", _Source * 2),
        ("layers", Convolution * 2),
        *((name, c_void_p) for name in ("joined", "input", "input_scale")),
        *((name, c_int) for name in ("source_count", "layer_count", "rows", "channels", "stride")),
    )


class _Denoiser(ctypes.Structure):
    _fields_ = (
        ("stages", ctypes.POINTER(_Stage)),
        *((name, c_void_p) for name in ("steps", "film_table")),
        ("film_projection", Convolution),
        *((name, c_void_p) for name in ("conditioning", "film", "mean", "gain", "sample", "clean", "unet_output")),
        *((name, c_int) for name in ("stage_count", "step_count", "film_size")),
        *((name, c_int) for name in ("horizon", "channels", "action_dim", "obs_steps", "first_action")),
    )


def _plan_on_one_thread(model: DiffusionPolicy, schedule: Schedule, precision: str) -> UnetPlan:
    """PyTorch rounds the FiLM table by its thread count, which would tie an episode's end to the number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return make_plan(model, schedule.timesteps, precision)
    finally:
        torch.set_num_threads(threads)


class Denoiser:
    """`DiffusionPolicy.denoise` for one observation."""

    def __init__(
        self, library: ctypes.CDLL, pool: ThreadPool, model: DiffusionPolicy, schedule: Schedule, precision: str
    ) -> None:
        spec, plan = model.spec, _plan_on_one_thread(model, schedule, precision)
        self._library, self._pool = library, pool
        self._memory = memory = Memory()
        self._tensors = [memory.zeros(shape.length, shape.channels) for shape in plan.shapes]
        self._film = memory.zeros(len(plan.film_weight))
        self._actions = self._tensors[SAMPLE][:, : spec.action_dim]

        stages = [self._pack_stage(plan, stage) for stage in plan.stages]
        conditioning, chunk_film = memory.zeros(1, spec.conditioning_size), memory.zeros(1, len(self._film))
        assert spec.unet is not None
        widest = max(spec.unet.widths)
        self._struct = _Denoiser(
            stages=(_Stage * len(stages))(*stages),
            steps=memory.store(schedule.table()),
            film_table=memory.store(plan.film_table),
            film_projection=pack_convolution(
                memory, plan.film_weight[:, :, None], rows_read(1, 1, 1), conditioning, pack_output(memory, chunk_film)
            ),
            conditioning=conditioning.ctypes.data,
            film=self._film.ctypes.data,
            mean=memory.zeros(widest).ctypes.data,
            gain=memory.zeros(widest).ctypes.data,
            sample=self._tensors[SAMPLE].ctypes.data,
            clean=memory.zeros(spec.horizon, spec.channels).ctypes.data,
            unet_output=self._tensors[plan.stages[-1].output].ctypes.data,
            stage_count=len(stages),
            step_count=len(schedule.steps),
            film_size=len(self._film),
            horizon=spec.horizon,
            channels=spec.channels,
            action_dim=spec.action_dim,
            obs_steps=spec.obs_steps,
            first_action=spec.first_action,
        )

    def __call__(
        self, features: np.ndarray, noise: np.ndarray, committed: np.ndarray, guide: Guide | None
    ) -> np.ndarray:
        """Normalised actions (horizon, action_dim), as a view that the next call overwrites."""
        arrays = [np.ascontiguousarray(array, np.float32) for array in (features, noise, committed)]
        addresses = [array.ctypes.data for array in arrays]
        addresses += [array.ctypes.data for array in guide] if guide else [0, 0]
        self._library.dpa_cpu_denoise(self._pool.address, ctypes.byref(self._struct), *addresses, len(committed))
        return self._actions

    def _pack_stage(self, plan: UnetPlan, stage: Stage) -> _Stage:
        rows, (_, channels, taps) = plan.shapes[stage.sources[0].tensor].length, stage.weight.shape
        memory, shortcut, output = self._memory, stage.shortcut, self._tensors[stage.output]
        # A shortcut with no weight is the stage's input, so the input is prepared straight into that tensor.
        is_kept = shortcut is not None and shortcut.weight is None
        joined = self._tensors[shortcut.output] if shortcut and is_kept else memory.zeros(rows, channels)

        together = self._library.dpa_cpu_int8_channels() if stage.is_int8 else 1
        source = memory.zeros(rows, -(-channels // together) + ROW_GAP)
        input_scale = memory.zeros(1).ctypes.data if stage.is_int8 else None
        pack = partial(pack_int8_convolution, together=together) if stage.is_int8 else pack_convolution

        def pack_layer(weight: Tensor, bias: Tensor | None, reads: np.ndarray, target: np.ndarray) -> Convolution:
            layer = pack(memory, weight, reads, source, pack_output(memory, target, shift=bias))
            layer.input_scale = input_scale
            return layer

        reads = rows_read(rows, len(output), taps, stage.padding, stage.stride, stage.spread)
        layers = [pack_layer(stage.weight, stage.bias, reads, output)]
        if shortcut and shortcut.weight is not None:
            reads, output = rows_read(rows, rows, 1), self._tensors[shortcut.output]
            layers.append(pack_layer(shortcut.weight, shortcut.bias, reads, output))
        return _Stage(
            sources=tuple(self._pack_source(plan, each) for each in stage.sources),
            layers=tuple(layers),
            joined=joined.ctypes.data,
            input=source.ctypes.data,
            input_scale=input_scale,
            source_count=len(stage.sources),
            layer_count=len(layers),
            rows=rows,
            channels=channels,
            stride=source.shape[1],
        )

    def _pack_source(self, plan: UnetPlan, source: Source) -> _Source:
        shape = plan.shapes[source.tensor]
        packed = _Source(self._tensors[source.tensor].ctypes.data, channels=shape.channels, groups=shape.groups)
        if source.norm:
            packed.norm_weight = self._memory.store(source.norm.weight)
            packed.norm_bias = self._memory.store(source.norm.bias)
        if source.film:
            packed.film_shift = self._film[source.film.shift :].ctypes.data
            if source.film.scale is not None:
                packed.film_scale = self._film[source.film.scale :].ctypes.data
        if source.residual is not None:
            packed.residual = self._tensors[source.residual].ctypes.data
        return packed
