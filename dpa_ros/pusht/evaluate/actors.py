"""A policy acting in many slots: all in one batch on the eager engine, one after another on the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch

from dpa_ros.engine.eager import EagerEngine
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import make_schedule
from dpa_ros.policy import Policy
from dpa_ros.pusht.evaluate.rollout import Observation
from dpa_ros.spec import ImageInput, PolicySpec


class Request(NamedTuple):
    observation: Observation
    noise: np.ndarray


class Actor(Protocol):
    def act(self, requests: Mapping[int, Request]) -> dict[int, np.ndarray]:
        """Each slot's chunk, which does not depend on what the other slots hold."""
        ...


class OneByOne:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def act(self, requests: Mapping[int, Request]) -> dict[int, np.ndarray]:
        return {slot: self._policy.predict(*request) for slot, request in requests.items()}


class Batched:
    """PyTorch picks kernels by shape, and they round differently. So the batch keeps its size when slots fall idle."""

    def __init__(
        self, model: DiffusionPolicy, spec: PolicySpec, slots: int, device: torch.device, task: str | None = None
    ) -> None:
        self._engine = EagerEngine(model.without_text(), make_schedule(spec.sampler), device)
        self._action = spec.action
        self._executed = slice(spec.first_action, spec.first_action + spec.action_steps)
        self._noise = np.zeros((slots, *spec.noise_shape), np.float32)
        self._inputs = {
            item.name: np.zeros(
                (slots, spec.obs_steps, *item.shape), np.uint8 if isinstance(item, ImageInput) else np.float32
            )
            for item in spec.inputs
        }
        if model.text and task is not None:
            encoded = model.text.as_input(task, spec.obs_steps)
            self._inputs |= {name: np.stack([values] * slots) for name, values in encoded.items()}

    def act(self, requests: Mapping[int, Request]) -> dict[int, np.ndarray]:
        for slot, (observation, noise) in requests.items():
            self._noise[slot] = noise
            for name, values in observation.items():
                self._inputs[name][slot] = values
        chunks = self._engine.run_batch(self._inputs, self._noise)[:, self._executed]
        return {slot: chunks[slot] + self._action.origin(observation) for slot, (observation, _) in requests.items()}
