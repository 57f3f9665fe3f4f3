"""What every source of stored observations yields: episodes of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dpa_ros.replay.summary import RecordingSummary


@dataclass(frozen=True)
class Sample:
    """What a policy is given for one chunk, and what was done then. All is in the checkpoint's units."""

    time: float  # of the newest observation, in seconds from the episode's start
    observation: Mapping[str, np.ndarray]  # as `Policy.predict` takes it
    # (n, action_dim), a row for each control period, lined up with `predict`'s. n is from 1 to `spec.future_steps`.
    actions: np.ndarray
    # The rest of `predict`'s arguments, where the source has them and they fit this policy.
    noise: np.ndarray | None = None
    committed: np.ndarray | None = None
    guide: np.ndarray | None = None

    def has_finite_observation(self) -> bool:
        return all(values.dtype == np.uint8 or np.isfinite(values).all() for values in self.observation.values())


@dataclass(frozen=True)
class SourceEpisode:
    number: int  # as the source counts them, from 0 up
    # Reads them one by one, in order, each time it is called. Demonstrations have one for every `spec.action_steps`.
    samples: Callable[[], Iterator[Sample]]
    length: int | None = None  # how many samples, if that is known before they are read


@dataclass(frozen=True)
class SampleSource:
    kind: str  # as the report and its JSON name it, such as "LeRobot data set"
    columns: tuple[str, ...]  # a name for each of an action's values
    rate: float  # of the actions, in Hz
    episodes: Sequence[SourceEpisode]
    summary: RecordingSummary | None = None  # of a recording
