"""Playing seeded episodes, many at once, so that an episode's result depends on its seed and on nothing else."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from dpa_ros.engine.eager import EagerEngine
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import make_schedule
from dpa_ros.policy import Policy
from dpa_ros.pusht.evaluate.experiment import Played
from dpa_ros.pusht.evaluate.rollout import Observation, Workers
from dpa_ros.pusht.sim.score import MAX_STEPS, EpisodeResult
from dpa_ros.spec import ImageInput, PolicySpec


class Request(NamedTuple):
    observation: Observation
    noise: np.ndarray


# Gives each slot's chunk, which does not depend on what the other slots hold.
Actor = Callable[[Mapping[int, Request]], dict[int, np.ndarray]]


def one_by_one(policy: Policy) -> Actor:
    """For the engines that are built for one observation."""
    return lambda requests: {slot: policy.predict(*request) for slot, request in requests.items()}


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

    def __call__(self, requests: Mapping[int, Request]) -> dict[int, np.ndarray]:
        for slot, (observation, noise) in requests.items():
            self._noise[slot] = noise
            for name, values in observation.items():
                self._inputs[name][slot] = values
        chunks = self._engine.run_batch(self._inputs, self._noise)[:, self._executed]
        return {slot: chunks[slot] + self._action.origin(observation) for slot, (observation, _) in requests.items()}


def chunk_noise(spec: PolicySpec, noise_seed: int, seed: int, chunk: int) -> np.ndarray:
    """The starting sample is drawn first, so it is the same for every sampler and step count."""
    return np.random.default_rng([noise_seed, seed, chunk]).standard_normal(spec.noise_shape, np.float32)


def play(
    actor: Actor, workers: Workers, spec: PolicySpec, seeds: Iterable[int], slots: int, noise_seed: int
) -> Iterator[Played]:
    """Yields episodes as they end. A seed always plays in slot `seed % slots`, after the earlier ones there."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for seed in seeds:
        waiting[seed % slots].append(seed)
    chunks: dict[int, list[np.ndarray]] = defaultdict(list)
    orders: dict[int, int | np.ndarray] = {slot: queue[0] for slot, queue in waiting.items()}
    while orders:
        replies, orders, requests = workers.advance(orders), {}, {}
        for slot, reply in replies.items():
            queue = waiting[slot]
            if isinstance(reply, EpisodeResult):
                yield Played(reply, np.stack(chunks.pop(slot)))
                queue.popleft()
                if queue:
                    orders[slot] = queue[0]
            else:
                requests[slot] = Request(reply, chunk_noise(spec, noise_seed, queue[0], len(chunks[slot])))
        for slot, chunk in (actor(requests) if requests else {}).items():
            if not np.isfinite(chunk).all():
                raise InputError(f"the policy gave NaN or infinity on seed {waiting[slot][0]}; try `dpa verify` on it")
            chunks[slot].append(chunk)
            orders[slot] = chunk


class TimedEpisode(NamedTuple):
    result: EpisodeResult
    chunk_seconds: list[float]  # each call of `predict`


def run_episodes(policy: Policy, seeds: Iterable[int], max_steps: int = MAX_STEPS) -> Iterator[TimedEpisode]:
    """As lockstep over ROS plays: one by one, with the policy's own noise, which restarts as on `~/reset`."""

    def act(requests: Mapping[int, Request]) -> dict[int, np.ndarray]:
        start = time.perf_counter()
        chunk = policy.predict(requests[0].observation)
        seconds.append(time.perf_counter() - start)
        return {0: chunk}

    for seed in seeds:
        policy.reset()
        seconds: list[float] = []
        (played,) = play(act, Workers(policy.spec, max_steps, 0), policy.spec, [seed], 1, 0)
        yield TimedEpisode(played.result, seconds)
