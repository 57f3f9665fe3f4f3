"""The GPU engines. Each records its pipeline as CUDA graphs, so that a chunk is a few calls to the driver."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch

from dpa_ros.engine.backends import backends_of, denoiser_kernels, describe_placement
from dpa_ros.engine.cuda.base_pipeline import BasePipeline
from dpa_ros.engine.cuda.driver import DriverStream
from dpa_ros.engine.cuda.graphs import record, rehearse
from dpa_ros.engine.cuda.library import Kernels, architecture_of
from dpa_ros.engine.cuda.pipeline import LoopType, Pipeline
from dpa_ros.engine.cuda.small_gpu import new_stream
from dpa_ros.engine.cuda.torch_pipeline import TorchPipeline
from dpa_ros.engine.cuda.vision.features import Camera
from dpa_ros.engine.devices import device_error, setting_up_on_gpu
from dpa_ros.engine.vision import FrameAhead
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.guide import Guide
from dpa_ros.model.schedule import Schedule
from dpa_ros.model.unet import Unet

AnyPipeline = TypeVar("AnyPipeline", bound=BasePipeline)

TIMING_ROUNDS = 6

logger = logging.getLogger(__name__)


class _RecordedCamera:
    def __init__(self, camera: Camera, encode: Callable[[], None], stream: torch.cuda.Stream) -> None:
        self._camera, self._encode, self._stream = camera, encode, stream
        self._upload = DriverStream(stream).upload
        self._ahead, self.encoded = FrameAhead(), torch.cuda.Event()

    def start(self, observation: Mapping[str, np.ndarray]) -> None:
        frames = np.ascontiguousarray(observation[self._camera.name][self._camera.steps])
        if not self._ahead.take(frames):
            self._start(frames)

    def start_ahead(self, name: str, step: int, frame: np.ndarray) -> None:
        if (name, slice(step, step + 1)) == (self._camera.name, self._camera.steps):
            self._ahead.encode(frame, self._start)

    def _start(self, frames: np.ndarray) -> None:
        self._upload(self._camera.frames, frames)
        self._encode()
        self.encoded.record(self._stream)


class GraphEngine(Generic[AnyPipeline]):
    """Each camera, or each large frame, has a graph and a stream. So one is encoded while the next is uploaded."""

    def __init__(self, make_pipeline: Callable[[], AnyPipeline], device: torch.device) -> None:
        self._device = device
        with setting_up_on_gpu():
            self._stream = new_stream(device)
            with torch.cuda.device(device), torch.cuda.stream(self._stream), torch.no_grad():
                self.pipeline = pipeline = make_pipeline()
                streams = [new_stream(device) for _ in pipeline.cameras]
                pieces = [(camera.enqueue, stream) for camera, stream in zip(pipeline.cameras, streams, strict=True)]
                pieces += [(pipeline.enqueue_inputs, self._stream), (pipeline.enqueue_denoiser, self._stream)]
                for piece in pieces:
                    rehearse(*piece)
                pipeline.read_actions()
                torch.cuda.empty_cache()  # of what packing and rehearsing used
                *encoders, self._take_inputs, self._denoise = replays = [record(*piece) for piece in pieces]
                for replay, (_, stream) in zip(replays, pieces, strict=True):
                    replay()  # the first replay uploads the graph
                    stream.synchronize()
                pipeline.read_actions()
                self._cameras = list(map(_RecordedCamera, pipeline.cameras, encoders, streams))
        backends = {camera.name: camera.backend for camera in pipeline.cameras}
        logger.info("Running %s", describe_placement(backends, pipeline.backend))

    def encode_ahead(self, camera: str, step: int, picture: np.ndarray) -> None:
        for recorded in self._cameras:
            recorded.start_ahead(camera, step, picture)

    def run(
        self,
        observation: Mapping[str, np.ndarray],
        noise: np.ndarray,
        committed: np.ndarray,
        guide: Guide | None = None,
    ) -> np.ndarray:
        try:
            for camera in self._cameras:
                camera.start(observation)
            self.pipeline.write_inputs(observation, noise, committed, guide)
            self._take_inputs()
            for camera in self._cameras:
                camera.encoded.wait(self._stream)
            self._denoise()
            self._stream.synchronize()
        except RuntimeError as error:
            raise device_error(error, self._device) from error
        return self.pipeline.read_actions()


class CudaEngine(GraphEngine[Pipeline]):
    def __init__(
        self,
        loop: LoopType,
        model: DiffusionPolicy,
        schedule: Schedule,
        device: torch.device,
        *,
        kernels: Kernels | None = None,
        timed: bool = False,
        precision: str = "fp16",
    ) -> None:
        self.name = loop.name
        architecture_of(device)  # refuses the CPU
        pipeline, kernels = denoiser_kernels(model, "cuda"), kernels or Kernels.for_device(device)
        super().__init__(partial(pipeline, model, schedule, kernels, loop, timed=timed, precision=precision), device)

    def time_loops(self, *loops: LoopType) -> list[float]:
        """Each one's seconds for a few steps. They take turns, since a GPU's clock rises as it works."""

        def seconds(replay: Callable[[], None]) -> float:
            start = time.perf_counter()
            replay()
            self._stream.synchronize()
            return time.perf_counter() - start

        with setting_up_on_gpu(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            trials = [self.pipeline.trial(loop) for loop in loops]
            for trial in trials:
                rehearse(trial, self._stream)
            replays = [record(trial, self._stream) for trial in trials]
            rounds = [[seconds(replay) for replay in replays] for _ in range(TIMING_ROUNDS)]
        return [min(times) for times in zip(*rounds, strict=True)]


class TorchGraphEngine(GraphEngine[TorchPipeline]):
    name = "torch-graph"

    def __init__(self, model: DiffusionPolicy, schedule: Schedule, device: torch.device) -> None:
        architecture_of(device)  # refuses the CPU
        super().__init__(partial(TorchPipeline, model, schedule, device, _encoder_kernels(model, device)), device)


def _encoder_kernels(model: DiffusionPolicy, device: torch.device) -> Kernels | None:
    """A UNet comes here only to do without our kernels. Any other denoiser may just have a shape that they lack."""
    if isinstance(model.denoiser, Unet) or not any(backends_of(encoder).cuda for encoder in model.encoders):
        return None
    try:
        return Kernels.for_device(device)
    except EngineUnavailableError as error:
        logger.warning("The encoders run in PyTorch: %s", error)
        return None
