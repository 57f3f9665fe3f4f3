"""One chunk's work, which runs off the thread that hears the robot."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from dpa_ros.control.history import Snapshot


class Predictor(Protocol):
    """The part of `Policy` that the control loop uses."""

    def reset(self) -> None: ...

    def predict(
        self, observation: Mapping[str, np.ndarray], *, committed: np.ndarray | None, whole_horizon: bool
    ) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Job:
    stamp: int
    snapshot: Snapshot
    committed: np.ndarray | None  # in the checkpoint's units
    starts_episode: bool

    def run(self, policy: Predictor) -> Outcome:
        """Never raises: whatever goes wrong must reach the loop, which stops the robot."""
        try:
            observation = self.snapshot.decode()
            if self.starts_episode:
                policy.reset()
            start = time.perf_counter()
            actions = policy.predict(observation, committed=self.committed, whole_horizon=True)
            return Outcome(self, actions, observation, time.perf_counter() - start)
        except Exception as error:
            return Outcome(self, error)


@dataclass(frozen=True)
class Outcome:
    job: Job
    result: np.ndarray | Exception
    observation: dict[str, np.ndarray] = field(default_factory=dict)
    predict_seconds: float = 0.0
