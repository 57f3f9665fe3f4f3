"""The pipeline of `cuda-persistent` for a transformer: deals the plan's layers out to the GPU's blocks."""

from __future__ import annotations

import ctypes
from itertools import accumulate

import torch
from torch import Tensor

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.abi import PANEL_CHANNELS, TILE, WARPS
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.pipeline import KernelPipeline, LoopType
from dpa_ros.engine.cuda.transformer.plan import Attention, TransformerPlan, as_panels, padded
from dpa_ros.engine.cuda.unet.loops import PersistentLoop
from dpa_ros.engine.cuda.unet.packing import to_half
from dpa_ros.engine.cuda.unet.tiling import ceil_div
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule

PANEL_BYTES = 2 * TILE * PANEL_CHANNELS
PASS_CHANNELS = WARPS * PANEL_CHANNELS  # of the input, at one panel a warp
PASSES, WIDE_PASSES = (1, 4), (2, 6)  # that the kernel's two forms hold in registers: of tokens, and of a hidden layer
HEADER_BYTES = 34 << 10  # at most, of the kernel's shared memory
MAX_JOBS = 64  # of a stage. Each reads the whole input, and more slow L2 by more than their smaller products save
PACKETS_IN_FLIGHT = 96  # of all blocks together. More only delay the inputs


class TransformerPipeline(KernelPipeline):
    fallback = "torch-graph"

    def __init__(
        self,
        model: DiffusionPolicy,
        schedule: Schedule,
        kernels: Kernels,
        loop: LoopType = PersistentLoop,
        *,
        timed: bool = False,
        precision: str = "fp16",
    ) -> None:
        if loop is not PersistentLoop:
            raise EngineUnavailableError(f"a transformer's only kernel is {PersistentLoop.name}'s")
        if precision != "fp16":
            raise EngineUnavailableError(f"a transformer has no {precision}; use fp16")
        super().__init__(model, schedule, kernels)
        spec, device, blocks = model.spec, kernels.device, kernels.limits.multiprocessors
        self.plan = plan = TransformerPlan(
            model.denoiser, spec.horizon, schedule.timesteps, self._features.values, kernels
        )
        is_wide, rows = _is_wide(plan), len(plan.stream)
        stage_bytes = len(plan.layers) * ctypes.sizeof(abi.Linear)
        if HEADER_BYTES + stage_bytes + 2 * WARPS * PANEL_BYTES > kernels.limits.shared_bytes:
            raise EngineUnavailableError("the transformer has too many layers for this GPU's shared memory")

        starts = [0, *accumulate(rows * len(layer.weight) // 4 for layer in plan.layers)]
        self.tensors = torch.zeros(2, starts[-1], dtype=torch.int64, device=device)
        self.stages = [_stage(plan, index, starts[:-1], blocks) for index in range(len(plan.layers))]
        deferred = schedule.deferred or (0.0,)
        self.launch = abi.TransformerLaunch(
            chunk=self._make_chunk(len(plan.layers), timed),
            stages=abi.on_device(self.stages, device),
            tensors=self.tensors,
            deferred_sums=torch.zeros(spec.horizon, spec.channels, dtype=torch.float32, device=device),
            deferred=deferred,
            inverse_width=1 / plan.width,
            epsilon=plan.epsilon,
            deferred_count=len(deferred),
            tensor_words=starts[-1],
            m_tiles=rows // TILE,
            first_row=plan.first_row,
            blocks=blocks,
            shared_bytes=kernels.limits.shared_bytes,
            packets_in_flight=ceil_div(PACKETS_IN_FLIGHT, blocks),
            is_wide=is_wide,
        )

    def _denoise(self) -> None:
        self.plan.begin()
        self._kernels.launch("transformer", self.launch)


def _is_wide(plan: TransformerPlan) -> bool:
    """Refuses an input that a block's registers cannot hold."""
    is_wide = False
    for layer in plan.layers:
        is_hidden = layer.norm is None and layer.attention is None and layer is not plan.layers[-1]
        inputs, limit = layer.weight.shape[1], WIDE_PASSES[is_hidden] * PASS_CHANNELS
        if inputs > limit:
            raise EngineUnavailableError(
                f"the transformer's kernel takes a width of up to {WIDE_PASSES[1] * PASS_CHANNELS // 4} and up to "
                f"{WIDE_PASSES[0] * WARPS} heads of {PANEL_CHANNELS}, and a layer's {inputs} inputs are over {limit}"
            )
        is_wide |= inputs > PASSES[is_hidden] * PASS_CHANNELS
    return is_wide


def _stage(plan: TransformerPlan, index: int, starts: list[int], blocks: int) -> abi.Linear:
    layer, device, m_tiles = plan.layers[index], plan.stream.device, len(plan.stream) // TILE
    n_tiles, across = len(layer.weight) // TILE, max(min(blocks, MAX_JOBS) // m_tiles, 1)
    job_tiles = 1 if layer is plan.layers[-1] else ceil_div(n_tiles, across)
    # The residual stream stays with the first blocks. The others take the stages between, if there are enough of them.
    first_block = 0 if layer.residual is not None else m_tiles * min(across, plan.stream.shape[1] // TILE) % blocks
    panels = layer.weight.shape[1] // PANEL_CHANNELS
    packet_panels = min(panels + panels % 2, WARPS)  # a copy is a multiple of 4 KB
    attention = layer.attention or Attention(0, 0, 0)
    return abi.Linear(
        weights=_packed(padded(to_half(layer.weight, device), packet_panels * PANEL_CHANNELS)),
        bias=layer.bias.to(device),
        rotation=layer.rotation,
        stream=None if layer.residual is None else plan.stream,
        norm=_table(layer.norm),
        memory=_table(attention.memory),
        residual=_table(layer.residual),
        gate=_table(layer.gate),
        index=index,
        input=starts[index - 1],
        output=starts[index],
        panels=panels,
        packet_bytes=packet_panels * PANEL_BYTES,
        n_tiles=n_tiles,
        job_tiles=job_tiles,
        jobs=m_tiles * ceil_div(n_tiles, job_tiles),
        first_block=first_block,
        keys=attention.keys,
        head_panels=attention.head_size // PANEL_CHANNELS,
        reach=attention.reach,
        has_gelu=layer.has_gelu,
    )


def _packed(weight: Tensor) -> Tensor:
    """A lane's sums are columns 2q and 2q + 1 of each half of a tile. This makes them channels 4q to 4q + 3."""
    return as_panels(weight.unflatten(0, (-1, 4, 2, 2)).transpose(1, 2).flatten(1, 3)).contiguous()


def _table(rows: Tensor | None) -> abi.Table:
    return abi.Table() if rows is None else abi.Table(values=rows, step_stride=rows.stride(0) * rows.itemsize // 16)
