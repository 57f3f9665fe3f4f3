"""What an evaluation is asked to do, and what it records. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpa_ros.errors import InputError
from dpa_ros.pusht.sim.score import MAX_STEPS, EpisodeResult

MAX_EPISODES = 100_000
MAX_EPISODE_STEPS = 10_000
MAX_SLOTS = 4096
MAX_WORKERS = 256


@dataclass(frozen=True)
class Experiment:
    """Every combination of engine, precision, sampler and steps plays the same seeds. None is the checkpoint's."""

    episodes: int = 200
    seed: int = 0  # the first episode's
    noise_seed: int = 0
    max_steps: int = MAX_STEPS
    engines: Sequence[str] = ("auto",)
    samplers: Sequence[str | None] = (None,)
    steps: Sequence[int | None] = (None,)
    device: str = "auto"
    batch_size: int | None = None  # episodes at once
    workers: int | None = None
    precisions: Sequence[str] = ("fp16",)
    task: str | None = None

    def __post_init__(self) -> None:
        for name, value, low, high in (
            ("the number of episodes", self.episodes, 1, MAX_EPISODES),
            ("the seed", self.seed, 0, 2**62),
            ("the noise's seed", self.noise_seed, 0, 2**62),
            ("the number of steps in an episode", self.max_steps, 1, MAX_EPISODE_STEPS),
            ("the batch size", self.batch_size, 1, MAX_SLOTS),
            ("the number of workers", self.workers, 0, MAX_WORKERS),
        ):
            if value is not None and not low <= value <= high:
                raise InputError(f"{name} must be from {low} to {high}, not {value}")

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)


@dataclass(frozen=True)
class Variant:
    engine: str
    sampler: str
    steps: int
    precision: str = "fp16"

    def __str__(self) -> str:
        return f"{self.engine}{' int8' if self.precision == 'int8' else ''}, {self.sampler} {self.steps}"


@dataclass(frozen=True, eq=False)
class Played:
    result: EpisodeResult
    chunks: np.ndarray  # float32 (chunks, action_steps, 2): with the seed, enough to replay the episode
