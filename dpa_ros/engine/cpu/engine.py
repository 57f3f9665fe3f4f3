"""The `cpu` engine: the encoders and the plan on our own C++ kernels, in fp32 arithmetic."""

from __future__ import annotations

import copy
import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from dpa_ros.engine.backends import KERNELS, PYTORCH, backends_of, denoiser_kernels, describe_placement
from dpa_ros.engine.cpu.library import ThreadPool, load_cpu_library
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.encoder import preprocess
from dpa_ros.model.guide import Guide
from dpa_ros.model.schedule import Schedule
from dpa_ros.spec import ImageInput

logger = logging.getLogger(__name__)


class CpuEngine:
    """A chunk calls PyTorch only for an encoder with no kernels: its threads then spin on the cores that ours need."""

    name = "cpu"

    def __init__(
        self,
        model: DiffusionPolicy,
        schedule: Schedule,
        device: torch.device,
        threads: int | None = None,
        precision: str = "fp16",
    ) -> None:
        spec, denoiser, library = model.spec, denoiser_kernels(model, "cpu"), load_cpu_library()
        pool = ThreadPool(library, threads or torch.get_num_threads())
        self._lock = threading.Lock()  # two callers at once would corrupt the pool, and take the process down
        self._feature_rows = spec.feature_shape[0]
        self._to_features: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
        backends = {}
        for item in spec.inputs:
            if not isinstance(item, ImageInput):
                self._to_features[item.name] = partial(_affine, np.array([item.scale, item.offset], np.float32))
            elif make := backends_of(encoder := model.encoders[item.encoder]).cpu:
                ours = make(library, pool, encoder, item, spec.steps_of(item))
                self._to_features[item.name], backends[item.name] = ours, ours.backend
            else:
                self._to_features[item.name] = partial(_encode_in_pytorch, copy.deepcopy(encoder), item)
                backends[item.name] = PYTORCH
        self._denoise = denoiser(library, pool, model, schedule, precision)
        self._unnormalise = partial(_affine, np.array([spec.action.scale, spec.action.offset], np.float32))
        logger.info("Running %s", describe_placement(backends, KERNELS))

    def encode_ahead(self, camera: str, step: int, picture: np.ndarray) -> None:
        if encode := getattr(self._to_features[camera], "encode_ahead", None):
            with self._lock:
                encode(step, picture)

    def features(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        """Of the spec's `feature_shape`."""
        parts = (encode(observation[name]) for name, encode in self._to_features.items())
        return np.concatenate([part.reshape(self._feature_rows, -1) for part in parts], axis=1)

    def run(
        self,
        observation: Mapping[str, np.ndarray],
        noise: np.ndarray,
        committed: np.ndarray,
        guide: Guide | None = None,
    ) -> np.ndarray:
        with self._lock:
            return self._unnormalise(self._denoise(self.features(observation), noise, committed, guide))


@torch.inference_mode()
def _encode_in_pytorch(encoder: torch.nn.Module, camera: ImageInput, frames: np.ndarray) -> np.ndarray:
    statistics = torch.tensor([camera.scale, camera.offset], dtype=torch.float32)
    return encoder(preprocess(torch.tensor(frames), camera, *statistics)).numpy()


def _affine(statistics: np.ndarray, values: np.ndarray) -> np.ndarray:
    scale, offset = statistics
    return values * scale + offset
