"""What passes between an output and its controller, with ROS left out."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np


class Replacement(Enum):
    """How a trajectory controller goes over to a new message. Its parameters tell."""

    UNKNOWN = auto()  # it has none of joint_trajectory_controller's parameters
    FROM_MEASURED = auto()  # skips what is past; or sets out for a first point ahead from the measured state
    FROM_COMMAND = auto()  # the same, but sets out from its last command
    REPLAYS = auto()  # sets out from its reference, and plays the message from its start, whatever its stamp


class Goal(Enum):
    """What a gripper's server has made of the newest goal."""

    ACCEPTED = auto()
    AWAITED = auto()
    OVERDUE = auto()
    REJECTED = auto()
    ABORTED = auto()


@dataclass(frozen=True, eq=False)
class OtherCommand:
    """One that another node sent."""

    point: np.ndarray | None = None  # where it put a controller that takes single points
    duration: int = 0  # of a trajectory


@dataclass(frozen=True)
class ControllerInfo:
    """What the ROS graph, a controller and its manager say. None is for what nobody tells."""

    listens: bool = False
    has_silent_manager: bool = False  # there is one, and it has yet to answer
    is_active: bool | None = None
    enforces_limits: bool | None = None  # the manager's `enforce_command_limits`
    has_state: bool = False  # it has a controller_state that can be read
    replacement: Replacement = Replacement.UNKNOWN
    interpolates: bool = True
    other_publisher: str = ""
    other_command: OtherCommand | None = None  # the newest
    open_goals: int = 0  # on its action server
    goal: Goal = Goal.ACCEPTED


class ControllerState(NamedTuple):
    """A trajectory controller's reference. Its velocity and acceleration leave speed scaling out."""

    stamp: int
    position: np.ndarray
    velocity: np.ndarray | None = None
    acceleration: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Trajectory:
    stamp: int  # zero starts it on arrival
    offsets: np.ndarray  # (points,), from the stamp
    positions: np.ndarray  # (points, joints)
    velocities: np.ndarray
    accelerations: np.ndarray | None


class Publisher(Protocol):
    @property
    def info(self) -> ControllerInfo: ...

    def take_state(self) -> ControllerState | None:
        """The newest, once."""

    def send(self, trajectory: Trajectory) -> None: ...

    def send_point(self, position: np.ndarray) -> None: ...
