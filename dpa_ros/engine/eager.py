"""The `eager` engine: the PyTorch model as it is written."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from dpa_ros.engine.gpu_faults import device_error, first_line
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule


@contextmanager
def full_float32() -> Iterator[None]:
    """Stops cuDNN from rounding to TF32, which would make the reference less exact than what it checks."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class EagerEngine:
    name = "eager"

    def __init__(self, model: DiffusionPolicy, schedule: Schedule, device: torch.device) -> None:
        # The caller's model stays on the CPU, where other engines may still read it.
        try:
            self._model = model if device.type == "cpu" else copy.deepcopy(model).to(device)
        except RuntimeError as error:
            raise EngineUnavailableError(
                f"the GPU did not take the model ({first_line(error)}); free its memory, or use device=cpu"
            ) from error
        self._schedule = schedule
        self._device = device

    def run(self, observation: Mapping[str, np.ndarray], noise: np.ndarray, committed: np.ndarray) -> np.ndarray:
        try:
            return self._run(observation, noise, committed)
        except RuntimeError as error:
            if self._device.type == "cuda":
                raise device_error(error, self._device) from error
            raise

    def _run(self, observation: Mapping[str, np.ndarray], noise: np.ndarray, committed: np.ndarray) -> np.ndarray:
        def batch_of_one(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=self._device)[None]

        with torch.inference_mode(), full_float32():
            inputs = {name: batch_of_one(values) for name, values in observation.items()}
            held = batch_of_one(committed) if len(committed) else None
            return self._model(inputs, batch_of_one(noise), self._schedule, held)[0].contiguous().cpu().numpy()
