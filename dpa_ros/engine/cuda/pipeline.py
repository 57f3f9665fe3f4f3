"""The pipeline of `cuda-persistent` and `cuda-graph`: the denoiser and the sampler on our kernels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from dpa_ros.engine.backends import KERNELS
from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.base_pipeline import BasePipeline
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.loops import PersistentLoop, StagedLoop
from dpa_ros.engine.cuda.unet.stages import DeviceStages
from dpa_ros.engine.plan import SAMPLE, make_plan
from dpa_ros.errors import DeviceError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule

LoopType = type[StagedLoop] | type[PersistentLoop]

SPIN_LIMIT = 1 << 21  # trips to L2 in one wait for another block, where a healthy one makes a few
TRIAL_STEPS = 4


class KernelPipeline(BasePipeline):
    """What any denoiser on our kernels has: the sampler's state, tagged tensors, and a flag for a wait given up."""

    backend = KERNELS
    fallback: str  # an engine in which no block waits for another
    tensors: torch.Tensor

    def __init__(self, model: DiffusionPolicy, schedule: Schedule, kernels: Kernels) -> None:
        spec, device, steps = model.spec, kernels.device, len(schedule.steps)
        super().__init__(model, schedule, device, kernels)
        self._kernels = kernels
        self._sampler = abi.Sampler(
            steps=torch.from_numpy(schedule.table()).to(device),
            noise=self._inputs["noise"],
            features=self._features.values,
            committed=self._inputs["committed"],
            committed_count=self._inputs["committed_count"],
            guide=self._inputs["guide"],
            guide_weights=self._inputs["guide_weights"],
            action_scale=torch.tensor(spec.action.scale, dtype=torch.float32, device=device),
            action_offset=torch.tensor(spec.action.offset, dtype=torch.float32, device=device),
            sample=torch.empty(spec.horizon, spec.channels, dtype=torch.float32, device=device),
            clean=torch.empty(spec.horizon, spec.channels, dtype=torch.float32, device=device),
            actions=self._outputs["actions"],
            step_count=steps,
            noise_count=1 + schedule.draws,
            horizon=spec.horizon,
            channels=spec.channels,
            action_dim=spec.action_dim,
            first_action=spec.first_action,
            inpainted_rows=spec.obs_steps if spec.inpaint else 0,
        )

    def _make_chunk(self, stage_count: int, timed: bool) -> abi.Chunk:
        marks = (self._sampler.step_count, stage_count, len(abi.MARKS))
        self.timeline = torch.zeros(marks, dtype=torch.int64, device=self._kernels.device) if timed else None
        return abi.Chunk(
            sampler=self._sampler,
            failure=self._outputs["failure"],
            timeline=self.timeline,
            stage_count=stage_count,
            spin_limit=SPIN_LIMIT,
        )

    def enqueue_inputs(self) -> None:
        super().enqueue_inputs()
        self.tensors.zero_()  # clears the tags
        self._outputs["failure"].zero_()

    def read_actions(self) -> np.ndarray:
        if self._arrays["failure"][0]:
            raise DeviceError(
                "the persistent kernel gave up waiting for one of its blocks, and the chunk was thrown away; "
                f"if this happens again, use engine={self.fallback}",
                needs_restart=False,
            )
        return super().read_actions()


class Pipeline(KernelPipeline):
    """The UNet's."""

    fallback = StagedLoop.name

    def __init__(
        self,
        model: DiffusionPolicy,
        schedule: Schedule,
        kernels: Kernels,
        loop: LoopType,
        *,
        timed: bool = False,
        precision: str = "fp16",
    ) -> None:
        spec, steps = model.spec, len(schedule.steps)
        super().__init__(model, schedule, kernels)
        plan = make_plan(model, schedule.timesteps, precision)
        self.stages = stages = DeviceStages(plan, kernels, handover_ns=loop.handover_ns)
        self._film = abi.FilmLaunch(
            weight=stages.film_weight,
            conditioning=self._features.values,
            table=stages.film_table,
            film=stages.film,
            size=stages.film_table.shape[1],
            steps=steps,
            conditioning_octets=(spec.conditioning_size + 7) // 8,
        )
        self._begin = abi.BeginLaunch(sampler=self._sampler, input=stages.tensors[SAMPLE])
        self.tensors, self._chunk = stages.tensors.bytes, self._make_chunk(len(plan.stages), timed)
        self.loop = loop(stages, self._chunk, kernels)

    def trial(self, loop: LoopType) -> Callable[[], None]:
        """Gives what enqueues a few steps of these same stages in any loop, so that loops can be timed."""
        chunk = abi.Chunk.from_buffer_copy(self._chunk)
        chunk.sampler.step_count = min(chunk.sampler.step_count, TRIAL_STEPS)
        short_loop = loop(self.stages, chunk, self._kernels)

        def enqueue() -> None:
            self.tensors.zero_()
            self._kernels.launch("begin", self._begin)
            short_loop.enqueue()

        return enqueue

    def _denoise(self) -> None:
        self._kernels.launch("film", self._film)
        self._kernels.launch("begin", self._begin)
        self.loop.enqueue()
