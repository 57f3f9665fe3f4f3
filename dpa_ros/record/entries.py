"""What the node hands to the writer. An entry only refers to what the node has made anyway, and never changes again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.inference import ChunkResult
from dpa_ros.control.port import Command
from dpa_ros.control.stops import Stop
from dpa_ros.control.targets import Targets


@dataclass(frozen=True, eq=False)
class ChunkEntry:
    number: int
    episode: int
    episode_start: int  # the stamp of its first chunk
    result: ChunkResult
    finished: int  # once its commands had gone
    targets: Targets | None  # None if it was not used

    @property
    def robot(self) -> RobotConfig:
        """As it was when the chunk was asked for, with that skill's checkpoint."""
        return self.result.request.snapshot.robot


@dataclass(frozen=True, eq=False)
class TrajectoryEntry:
    topic: str
    names: tuple[str, ...]
    command: Command


@dataclass(frozen=True, eq=False)
class PointEntry:
    topic: str
    names: tuple[str, ...]
    stamp: int
    position: np.ndarray


@dataclass(frozen=True, eq=False)
class StatusEntry:
    stamp: int
    state: str
    episode: int
    stop: Stop | None
    is_end: bool  # a stop, or any other end of a motion


@dataclass(frozen=True)
class LossEntry:
    stamp: int
    entries: int  # left out since the last one, for want of room in the queue


Entry = ChunkEntry | TrajectoryEntry | PointEntry | StatusEntry | LossEntry
