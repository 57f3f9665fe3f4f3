"""The two engines' denoising loops. They run the same jobs, in one launch or in many."""

from __future__ import annotations

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.stages import DeviceStages
from dpa_ros.engine.cuda.unet.tiling import ring_begin

BYTES_IN_FLIGHT = 6 << 20  # of all blocks together. That keeps any GPU's memory busy, and more only delays the inputs
SHORT_JOB_PACKETS = 4  # such a job's weights have time to spare, and get half of that
# How much of the next launch's weights one fetches to L2, at most. It cannot end before it has asked for them all.
PREFETCH_SHARE_OF_L2, PREFETCH_BYTES_A_JOB = 0.1, 16 << 10


class PersistentLoop:
    name = "cuda-persistent"
    handover_ns = 550

    def __init__(self, stages: DeviceStages, chunk: abi.Chunk, kernels: Kernels) -> None:
        self._kernels, blocks, dealt = kernels, kernels.limits.multiprocessors, 0
        for stage in stages.structs:
            # A stage's jobs go on where the last one's ended: a block that sits one out gets ready for the next.
            stage.first_block, dealt = dealt % blocks, dealt + stage.n_tiles * stage.m_tiles
            if stage.packets:
                allowed = BYTES_IN_FLIGHT / blocks / (2 if stage.packets <= SHORT_JOB_PACKETS else 1)
                stage.packets_in_flight = max(round(allowed / stage.packet_bytes), 1)
        self.launch = abi.PersistentLaunch(
            chunk=chunk,
            stages=abi.on_device(stages.structs, kernels.device),
            stage_count=len(stages.structs),
            blocks=blocks,
            ring_begin=ring_begin(len(stages.structs)),
            shared_bytes=kernels.limits.shared_bytes,
        )

    def enqueue(self) -> None:
        self._kernels.launch("persistent", self.launch)


class StagedLoop:
    name = "cuda-graph"
    handover_ns = 2000

    def __init__(self, stages: DeviceStages, chunk: abi.Chunk, kernels: Kernels) -> None:
        self._kernels, self._steps = kernels, chunk.sampler.step_count
        self._launches: list[abi.StageLaunch] = []
        for stage in stages.structs:
            jobs = stage.n_tiles * stage.m_tiles
            size = min(int(PREFETCH_SHARE_OF_L2 * kernels.limits.l2_bytes), PREFETCH_BYTES_A_JOB * jobs)
            if stage.tile_shape == abi.SHARED_PROLOGUE:  # the launch before it has fetched the start
                upcoming = stages.weights[stage.index].flatten()[size : 2 * size]
            else:
                upcoming = stages.weights[(stage.index + 1) % len(stages.tilings)].flatten()[:size]
            self._launches.append(
                abi.StageLaunch(chunk=chunk, stage=stage, upcoming=upcoming, upcoming_bytes=len(upcoming))
            )

    def enqueue(self) -> None:
        for step in range(self._steps):
            for launch in self._launches:
                launch.step = step
                self._kernels.launch("stage", launch)
