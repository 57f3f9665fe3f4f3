"""Seeded episodes with one policy in this process: what lockstep over ROS reproduces."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dpa_ros.control.windows import observation_window
from dpa_ros.policy import Policy
from dpa_ros.sim.inputs import observe
from dpa_ros.sim.pusht import PushT
from dpa_ros.sim.score import MAX_STEPS, EpisodeResult


@dataclass(frozen=True)
class TimedEpisode:
    result: EpisodeResult
    chunk_seconds: tuple[float, ...]  # each call of `predict`


def run_episodes(policy: Policy, seeds: Iterable[int], max_steps: int = MAX_STEPS) -> Iterator[TimedEpisode]:
    """Yields each episode as it ends. The noise restarts from the policy's seed before each, as on `~/reset`."""
    spec = policy.spec
    for seed in seeds:
        policy.reset()
        world = PushT(seed, max_steps)
        states, chunk_seconds = [world.state], []
        while not world.done:
            steps = [observe(spec, states[index]) for index in observation_window(world.steps, spec.obs_steps)]
            observation = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
            start = time.perf_counter()
            chunk = policy.predict(observation)
            chunk_seconds.append(time.perf_counter() - start)
            for target in chunk:
                world.step(target)
                states.append(world.state)
                if world.done:
                    break
        yield TimedEpisode(world.result, tuple(chunk_seconds))
