"""The `eager` engine: the PyTorch model as it is written."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from dpa_ros.engine.devices import device_error, setting_up_on_gpu
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.guide import Guide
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
        with setting_up_on_gpu():
            self._model = model if device.type == "cpu" else copy.deepcopy(model).to(device)
        self._schedule = schedule
        self._device = device

    def run(
        self,
        observation: Mapping[str, np.ndarray],
        noise: np.ndarray,
        committed: np.ndarray,
        guide: Guide | None = None,
    ) -> np.ndarray:
        batch = {name: values[None] for name, values in observation.items()}
        try:
            return self.run_batch(batch, noise[None], committed[None] if len(committed) else None, guide)[0]
        except RuntimeError as error:
            if self._device.type == "cuda":
                raise device_error(error, self._device) from error
            raise

    def run_batch(
        self,
        observations: Mapping[str, np.ndarray],
        noise: np.ndarray,
        committed: np.ndarray | None = None,
        guide: Guide | None = None,
    ) -> np.ndarray:
        """`run` with a leading batch axis on every array but the guide's. It leaves torch's errors as they are."""

        def on_device(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=self._device)

        with torch.inference_mode(), full_float32():
            inputs = {name: on_device(values) for name, values in observations.items()}
            leading = None if committed is None else on_device(committed)
            pull = None if guide is None else (on_device(guide.actions), on_device(guide.weights))
            return self._model(inputs, on_device(noise), self._schedule, leading, pull).contiguous().cpu().numpy()
