"""What is asked of the output to one controller, and what the outputs that send splines share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.limiter import Limiter, knot_spacing
from dpa_ros.control.outputs.publisher import Publisher
from dpa_ros.control.pose_limiter import PoseLimiter
from dpa_ros.control.spline import Spline
from dpa_ros.control.validator import Validator
from dpa_ros.control.waypoints import Plan
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, SECOND

_REMEMBERED_TIME = 2 * SECOND
_STILL_TIME = 120 * MILLISECOND
_LONGEST_SETTLING = 500 * MILLISECOND


class Output(ABC):
    """It outlives changes of limits and of shadow mode, since it knows where it left its controller."""

    slip = 0  # by which its controller has fallen behind the clock, in all
    rate = 1.0  # at which its controller's time passes
    speed_share = 1.0  # of the speed limit that its splines use
    is_commanding = False  # a motion of its own is under way, be it only a brake

    def __init__(self, buffer: ObservationBuffer, clock: Callable[[], int]) -> None:
        self._buffer, self._clock = buffer, clock

    def configure(self, robot: RobotConfig, controller: ControllerSettings, publisher: Publisher) -> None:
        """Before any other call, and again only at rest."""
        self._settings, self.controller, self.publisher = robot.settings, controller, publisher
        self.columns = robot.columns_of(controller)  # of a row of positions

    @abstractmethod
    def follow(self, plan: Plan, now: int) -> None: ...

    @abstractmethod
    def brake(self, now: int) -> None:
        """Does nothing if it is not moving the robot."""

    @abstractmethod
    def commanded(self, times: int | np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Positions and velocities, past or planned. None if it is commanding nothing."""

    @abstractmethod
    def yield_control(self, point: np.ndarray | None = None) -> None:
        """Nothing that was sent holds any more, and no more is sent. Another node may have commanded `point`."""

    def watch_arm(self) -> None:  # noqa: B027
        """Also while the other mode's outputs are in use, so it must leave its publisher alone."""

    def read(self, now: int) -> None:  # noqa: B027
        """Takes what its controller has said."""

    def update(self, now: int) -> None:  # noqa: B027
        """Sends whatever is owed. Raises `Stop` or `Restart` if the controller does not do as it is told."""

    def clock_jumped(self, jump: int, now: int) -> None:  # noqa: B027
        """Before `brake`."""

    def fixed_until(self, now: int) -> int:
        """Until when its command can no longer be changed."""
        return now

    def resting(self, reading: np.ndarray) -> np.ndarray:
        """Where its next motion sets out from. For a grip, or an arm that sags, that is not the `reading`."""
        return reading

    def obstacle(self, now: int) -> str:
        """Why a motion cannot start now, or nothing."""
        return ""

    @property
    def is_at_rest(self) -> bool:
        """Whether its last motion is over, and nothing else moves the joints."""
        return True


class SplineOutput(Output):
    def __init__(self, buffer: ObservationBuffer, clock: Callable[[], int]) -> None:
        super().__init__(buffer, clock)
        self._spline: Spline | None = None  # in the controller's time
        self._is_braking = False
        self._left_at: np.ndarray | None = None  # the last command of the last motion
        self._nearest: np.ndarray | float = np.inf  # that each reading has come to it since the arm settled
        self._settles_by: int | None = None  # until it has

    def configure(self, robot: RobotConfig, controller: ControllerSettings, publisher: Publisher) -> None:
        super().configure(robot, controller, publisher)
        self._limits = robot.row_limits.select(self.columns)
        kind = PoseLimiter if controller.pose else Limiter
        self._limiter = kind(self._limits, knot_spacing(robot.row_limits), _REMEMBERED_TIME)
        self._validator = Validator(self._limits)

    @property
    def is_commanding(self) -> bool:  # type: ignore[override]
        return self._spline is not None

    @property
    def is_at_rest(self) -> bool:
        if self._spline is not None or self._settings.shadow:
            return self._spline is None
        return self._is_still

    def commanded(self, times: int | np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray] | None:
        if self._spline is None:
            return None
        position, velocity, _ = self._spline.at(times + self._time(now) - now)
        return self._limits.normalised(position), velocity

    def fixed_until(self, now: int) -> int:
        time, spacing = self._time(now), self._limiter.spacing
        takeover = self._takeover(time)
        if self._spline is not None:
            takeover = self._spline.start + self._spline.index_from(takeover) * spacing
        return takeover + spacing - (time - now)

    def watch_arm(self) -> None:
        if self._left_at is None:
            return
        if self._settles_by is not None and self._clock() < self._settles_by and not self._is_still:
            return  # an arm that sags passes its command on the way down
        self._settles_by = None
        self._nearest = np.fmin(self._nearest, self._limits.distance(self._reading, self._left_at))

    def resting(self, reading: np.ndarray) -> np.ndarray:
        """The last command, but for each joint that has since been moved away from it."""
        if self._left_at is None:
            return reading
        stays = self._limits.distance(reading, self._left_at) <= self._nearest + self._limits.tolerance
        return np.where(stays, self._left_at, self._limits.nearest_turn(reading, self._left_at))

    def yield_control(self, point: np.ndarray | None = None) -> None:
        self._spline, self._is_braking = None, False
        self._left_at, self._nearest, self._settles_by = point, np.inf, self._clock() + _LONGEST_SETTLING

    @property
    def _is_still(self) -> bool:
        earlier = self._buffer.positions(_STILL_TIME)[self.columns]
        return not (self._limits.distance(earlier, self._reading) > self._limits.tolerance).any()

    @property
    def _reading(self) -> np.ndarray:
        return self._buffer.positions()[self.columns]

    def _continued(self, time: int) -> Spline:
        """The spline that the controller is on."""
        if self._spline is None:
            self._spline = Spline.resting(self.resting(self._reading), self._takeover(time), self._limiter.spacing)
        return self._spline

    @abstractmethod
    def _time(self, now: int) -> int:
        """How far the controller is along the spline."""

    def _takeover(self, time: int) -> int:
        """Until then a new spline must be the old one."""
        return time
