"""What the control loop asks of its link to one controller, and what the links with limits share."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.gate import Gate
from dpa_ros.control.limiter import Limiter
from dpa_ros.control.port import Port
from dpa_ros.control.pose_limiter import PoseLimiter
from dpa_ros.control.readings import Reading, Readings
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.targets import Targets
from dpa_ros.util.clock import SECOND, nanoseconds

_REMEMBERED_TIME = 2 * SECOND
_SLIP = 0.2  # of the way from a gripper's reading to its command


class Link(ABC):
    """The loop says what it wants, with `follow` and `brake`. Getting the controller to do it is the link's job."""

    columns: list[int]  # of the actions
    grips: np.ndarray | bool = False  # for each of those

    @abstractmethod
    def follow(self, targets: Targets, now: int) -> None: ...

    @abstractmethod
    def brake(self, now: int) -> None:
        """Does nothing if the link is not moving the robot."""

    @abstractmethod
    def commanded(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Positions and velocities, past or planned. None if the link is commanding nothing."""

    def sent(self, times: np.ndarray, now: int) -> np.ndarray | None:
        """The positions that the controller had been told at past `times`. Ask before `follow` replaces them."""
        return None if (own := self.commanded(times)) is None else own[0]

    @abstractmethod
    def forget(self) -> None:
        """For a simulation that starts again: nothing that was sent holds any more."""

    def hear(self, reading: Reading, now: int) -> None:  # noqa: B027
        """Takes the newest evidence."""

    def watch(self, now: int) -> None:  # noqa: B027
        """Sends whatever is owed. Raises `Stop` if the controller does not do as it is told."""

    def clock_jumped(self, jump: int, now: int) -> None:  # noqa: B027
        """Before `brake`."""

    def let_go(self, point: np.ndarray | None) -> None:
        """Another node has commanded the controller, to `point` if that is known. Nothing more is sent."""
        self.forget()

    def succeed(self, old: Link) -> None:  # noqa: B027
        """Takes the place of an earlier link to the same controller, whose motion is over."""

    def resting(self, reading: np.ndarray) -> np.ndarray:
        """Where its next motion sets out from. For a grip, or an arm that sags, that is not the `reading`."""
        return reading

    @property
    def is_commanding(self) -> bool:
        """Whether a motion of its own is under way, be it only a brake."""
        return False

    def obstacle(self, now: int) -> str:
        """Why a motion cannot start now, or nothing."""
        return ""

    def check_publishers(self) -> None:  # noqa: B027
        """Raises `Stop` if another node publishes on its topic."""

    @property
    def stamp_lead(self) -> int:
        """What to take off a reading's stamp, to ask `commanded` about its moment."""
        return 0

    @property
    def is_at_rest(self) -> bool:
        """Whether its last motion is over, and nothing else moves the joints."""
        return True


class LimitedLink(Link):
    def __init__(self, robot: RobotConfig, controller: ControllerSettings, port: Port) -> None:
        self.columns, self._limits = robot.moved_by(controller)
        self.grips = self._limits.grips
        self._settings, self._topic, self._port = robot.settings, controller.topic, port
        memory = _REMEMBERED_TIME + nanoseconds(robot.settings.max_clock_skew)
        self._limiter = (PoseLimiter if controller.pose else Limiter)(self._limits, memory)
        self._gate = Gate(self._limits, port)
        self._readings = Readings(self._limits)
        self._is_gripper = len(self.columns) == 1 and len(robot.controllers) > 1  # most likely, beside an arm
        self._targets: Targets | None = None  # None is a wish to be at rest
        self._left: tuple[np.ndarray, np.ndarray] | None = None  # the last motion's last command, and its reading

    def check_publishers(self) -> None:
        if name := self._port.peer.other_publisher:
            cure = "close it, or for a teleoperator set allow_idle_publishers"
            raise Stop(Cause.OTHER_PUBLISHER, f"{name} publishes on {self._topic} too; {cure}")

    def succeed(self, old: Link) -> None:
        self._left = old._left if isinstance(old, LimitedLink) else None

    def resting(self, reading: np.ndarray) -> np.ndarray:
        return self._resting_place()[0] if self._readings.is_arriving else reading

    def _robot_lead(self) -> int:
        """Of the robot's clock, by its readings. Those further behind than any clock should be are late."""
        return max(self._readings.lead, -nanoseconds(self._settings.max_clock_skew))

    def _resting_place(self) -> tuple[np.ndarray, bool]:
        """Where the command is at rest, and whether that is more than the reading.

        It is where the last motion left it, unless the arm has been moved since, or never got there.
        """
        pose, limits = self._readings.pose, self._limits
        if self._left is None:
            return pose, False
        command, then = self._left
        pose = limits.nearest_turn(pose, then)
        gap, moved = limits.distance(command, then), limits.distance(pose, then)
        stays = np.where(limits.grips, moved <= _SLIP * gap, False)
        stays |= (gap <= limits.noticeable) & (moved <= limits.noticeable / 5)
        return np.where(stays, command, pose), bool(stays.all() or (stays & limits.grips).any())
