"""Goals for a gripper's action server, which moves at a speed of its own and stalls on what it holds."""

from __future__ import annotations

import logging
import math
from typing import NamedTuple

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.base import Output
from dpa_ros.control.outputs.publisher import Goal, Publisher
from dpa_ros.control.status import Cause, Stop
from dpa_ros.control.validator import Validator
from dpa_ros.control.waypoints import Plan, Waypoints
from dpa_ros.util.clock import MILLISECOND

logger = logging.getLogger(__name__)

_GOAL_PERIOD = 100 * MILLISECOND  # each goal preempts the last, and some grippers halt for that
_PREEMPTION_TIME = 300 * MILLISECOND
_LONGEST_GOAL = 2000 * MILLISECOND  # one that squeezes may never end
_REAL_CHANGE = 0.02  # of the stroke; a policy's noise is less


class _Grip(NamedTuple):
    """What a stop left: the policy's target, and the stretch from the reading to the last goal."""

    target: np.ndarray
    low: float
    high: float


class GripperOutput(Output):
    _rows: Waypoints | None = None
    _goal: np.ndarray | None = None  # the newest of this motion
    _kept: _Grip | None = None
    _sent_at = 0
    _sent_from: float | None = None  # the reading then, until the goal has ended
    _preempts = True

    def configure(self, robot: RobotConfig, controller: ControllerSettings, publisher: Publisher) -> None:
        super().configure(robot, controller, publisher)
        self._limits = robot.row_limits.select(self.columns)
        self._least_change = _REAL_CHANGE * robot.stroke(controller.joints[0])

    def obstacle(self, now: int) -> str:
        return "" if self.publisher.info.listens else f"no gripper's action server is at {self.controller.topic}"

    def follow(self, plan: Plan, now: int) -> None:
        self._rows = plan.rows
        self.update(now)

    def update(self, now: int) -> None:
        if self._rows is None:
            return
        self._check_server()
        # The last goal's answer is not waited for: it may come seconds late, and the grasp would be as late.
        if self._is_busy(now) or (self._goal is not None and 0 <= now - self._sent_at < _GOAL_PERIOD):
            return
        # Row by row: a position between open and closed is one that the policy never asked for.
        goal = self._rows.approached(now)
        if math.isfinite(threshold := self.controller.threshold):
            goal = np.where(goal > threshold, self._limits.high, self._limits.low)
        if self._goal is None or abs(goal[0] - self._goal[0]) > self._least_change:
            Validator(self._limits).check_inside(goal)
            self.publisher.send_point(goal)
            self._goal, self._sent_at, self._sent_from = goal, now, self._reading

    def brake(self, now: int) -> None:
        """The last goal stands. To cancel it would make the server hold where it is, and lose the grip."""
        if self._rows is not None and self._goal is not None:
            self._kept = _Grip(self._rows.approached(now), *sorted([float(self._goal[0]), self._reading]))
        self._rows = self._goal = None

    def resting(self, reading: np.ndarray) -> np.ndarray:
        """Steps from the reading would let go of what it holds. If someone has moved it since, the reading counts."""
        kept, slack = self._kept, self._least_change
        return kept.target if kept and kept.low - slack <= reading[0] <= kept.high + slack else reading

    def commanded(self, times: int | np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The policy's own rows, since it would not know a threshold's outcome as its action."""
        return None if self._rows is None else (rows := self._rows.approached(times - 1), np.zeros_like(rows))

    def yield_control(self, point: np.ndarray | None = None) -> None:
        self._rows = self._goal = self._kept = None

    @property
    def _reading(self) -> float:
        reading = float(self._buffer.positions()[self.columns[0]])
        return self._sent_from or 0.0 if math.isnan(reading) else reading

    def _is_busy(self, now: int) -> bool:
        """A server that has been seen to work on two goals at once gets one at a time from then on."""
        info = self.publisher.info
        if info.open_goals > 1 and now - self._sent_at > _PREEMPTION_TIME:
            self._preempts = False
        is_busy = info.open_goals > 1 if self._preempts else info.open_goals > 0 or info.goal is Goal.AWAITED
        return is_busy and 0 <= now - self._sent_at < _LONGEST_GOAL

    def _check_server(self) -> None:
        info, server = self.publisher.info, f"the gripper's action server at {self.controller.topic}"
        if not info.listens:
            raise Stop(Cause.CONTROLLER, f"{server} has gone; start its controller again")
        if self._goal is None:
            return
        if info.goal is Goal.REJECTED:
            raise Stop(Cause.CONTROLLER, f"{server} rejected a goal (the last was {self._goal[0]:.3g}); see its log")
        if info.goal is Goal.OVERDUE:
            raise Stop(Cause.CONTROLLER, f"{server} does not answer; check that its controller is running")
        if info.goal is Goal.ABORTED and (start := self._sent_from) is not None:
            self._sent_from = None
            if abs(self._reading - start) <= self._least_change < abs(self._reading - self._goal[0]):
                logger.warning(
                    "%s aborted the goal %.3g and did not move; unless it holds something, home it and check its range",
                    self.controller.topic,
                    self._goal[0],
                )
