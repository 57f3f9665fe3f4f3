"""The `cpu` engine: the plan on our own C++ kernels, with fp16 weights and fp32 arithmetic."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from dpa_ros.engine.cpu_denoiser import Denoiser
from dpa_ros.engine.cpu_library import Pool, load_cpu_library
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule


class CpuEngine:
    name = "cpu"

    def __init__(
        self, model: DiffusionPolicy, schedule: Schedule, device: torch.device, threads: int | None = None
    ) -> None:
        if device.type != "cpu":
            raise EngineUnavailableError(f"the device is {device}; pass device='cpu' to use the cpu kernels")
        library = load_cpu_library()
        pool = Pool(library, threads or torch.get_num_threads())
        self._model = model
        self._denoise = Denoiser(library, pool, model, schedule)
        self._scale, self._offset = np.array([model.spec.action.scale, model.spec.action.offset], np.float32)

    def run(self, observation: Mapping[str, np.ndarray], noise: np.ndarray, committed: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            features = self._model.features({name: torch.tensor(values)[None] for name, values in observation.items()})
        return self._denoise(features.numpy(), noise, committed) * self._scale + self._offset
