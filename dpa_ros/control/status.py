"""What the supervisor tells: its state, why it stopped the robot, and how fast the plan runs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class State(Enum):
    INACTIVE = "inactive"
    IDLE = "idle"  # between episodes
    WAITING = "waiting"
    MOVING_TO_START = "moving_to_start"
    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"

    @property
    def is_moving(self) -> bool:
        return self in (State.RUNNING, State.MOVING_TO_START)

    @property
    def is_in_charge(self) -> bool:
        """Whether the node moves the robot, or will as soon as it can."""
        return self.is_moving or self is State.WAITING


class Cause(Enum):
    INPUT = "input"  # silent, unusable, or not to be believed
    POLICY = "policy"  # it failed, or gave NaN
    DEVICE = "device"
    LATE = "late"  # inference hangs, or the node itself stood still
    FIRST_MOVE = "first_move"
    TRACKING = "tracking"  # the arm does not follow its command
    CONTROLLER = "controller"  # inactive, aborted, or at a standstill
    OTHER_PUBLISHER = "other_publisher"
    CLOCK = "clock"
    VALIDATOR = "gate"


class Ending(Enum):
    DURATION = "duration"
    REQUEST = "request"


class Stop(Exception):
    """Raised wherever the trouble is found. The supervisor catches it, and brakes."""

    def __init__(self, cause: Cause, sentence: str) -> None:
        super().__init__(sentence)
        self.cause = cause


class FatalStop(Stop):
    """Only a restart clears it."""


class Restart(Exception):
    """The plan cannot be continued, though nothing is broken. The supervisor brakes, and sets out again from rest."""


class Slowdown(Enum):
    """What keeps the pace below 1."""

    SPEED = "speed"
    LIMITS = "limits"
    INFERENCE = "inference"
    INPUTS = "inputs"
    CONTROLLER = "controller"
    TRACKING = "tracking"


@dataclass(frozen=True)
class Pace:
    """How fast the plan's time has lately passed: 1 as trained, 0 at rest."""

    value: float = 0.0
    slowdown: Slowdown | None = None
    explanation: str = ""


@dataclass(frozen=True)
class Status:
    state: State
    stop: Stop | None  # why, while the state is STOPPED
    waiting_for: str  # while the state is WAITING
    episode: int  # 0 before the first
    ending: Ending | Cause | None  # of that episode; a cause if the robot was stopped when it was ended
    is_commanding: bool  # the node is moving the robot, or still braking it
    shadow: bool
    skill: str
    pace: Pace
    chunks: int
    clamps: int  # rows that a position limit changed

    @property
    def cause(self) -> str:
        cause = self.stop.cause if self.stop else self.ending
        return cause.value if cause else ""
