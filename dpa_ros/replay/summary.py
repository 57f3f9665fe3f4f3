"""What a recording says of its run, beside the samples."""

from __future__ import annotations

from dataclasses import dataclass, field

from dpa_ros.spec import Provenance


@dataclass
class Run:
    """A checkpoint, as it was run."""

    checkpoint: str
    provenance: Provenance | None
    sampler: str  # as the config gave these two: empty and 0 keep the checkpoint's
    steps: int
    chunks: int = 0
    shadow_chunks: int = 0  # of those, the ones that commanded nothing
    is_replayed: bool = False
    longest_predict: float = 0.0  # in seconds
    longest_latency: float = 0.0  # from stamp to command


@dataclass(frozen=True)
class Stopped:
    cause: str
    sentence: str
    episode: int
    # Both are None if no chunk of the episode came before it.
    after_chunk: int | None
    time: float | None  # in seconds from the episode's first chunk


@dataclass
class Moved:
    """A joint, or a pose's position or rotation, over the rows that came due. All is in the robot's units."""

    name: str
    rows: int = 0
    changed: int = 0  # rows whose command was off the path by more than noise
    largest_change: float = 0.0
    largest_change_chunk: int | None = None
    asked_speed: float = 0.0  # the highest, from row to row
    sent_speed: float | None = None  # likewise. None where no speed is sent, as to a gripper's server
    arm_error: float | None = None  # the arm's largest distance from what was sent


@dataclass
class Slowed:
    """The time for which one reason kept the pace below 1."""

    reason: str
    seconds: float = 0.0
    mean_pace: float = 0.0


@dataclass
class RecordingSummary:
    runs: list[Run] = field(default_factory=list)
    stops: list[Stopped] = field(default_factory=list)
    motion: list[Moved] = field(default_factory=list)
    running_seconds: float = 0.0
    slowed: list[Slowed] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what it lacks, and why
