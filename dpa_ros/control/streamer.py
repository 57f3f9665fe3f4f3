"""A plan as single points, for forward controllers, which leap to whatever they are sent."""

from __future__ import annotations

import numpy as np

from dpa_ros.control.clock import MILLISECOND, SECOND, nanoseconds
from dpa_ros.control.plan import Plan
from dpa_ros.control.robot import Robot

_CATCH_UP = 2  # times the speed limit, which is the most that a plan's cubic reaches
_ORDINARY_GAP = 50 * MILLISECOND


class Streamer:
    def __init__(self, robot: Robot) -> None:
        self._limits = robot.limits
        self._longest_gap = max(nanoseconds(2 / robot.settings.stream_rate), _ORDINARY_GAP)
        streamed = {joint for item in robot.controllers if item.type == "stream" for joint in item.joints}
        self._is_streamed = np.array([joint in streamed for joint in robot.settings.joints])
        self._last: tuple[int, np.ndarray] | None = None

    def clear(self) -> None:
        self._last = None

    def advance(self, plan: Plan, now: int) -> np.ndarray:
        """The plan's point, or a step towards it after a pause or a leap of the clock."""
        assert self._limits is not None
        then, last = self._last or (int(plan.times[0]), plan.positions[0])
        step = _CATCH_UP * self._limits.speed * min(max(now - then, 1), self._longest_gap) / SECOND
        self._last = now, np.clip(plan.at(now)[0], last - step, last + step)
        return self._last[1]

    def commanded(self, plan: Plan, planned: np.ndarray) -> np.ndarray:
        """Where each joint is being sent: a trajectory runs on as `planned`, and a stream stays at its last point."""
        return np.where(self._is_streamed, self._last[1] if self._last else plan.positions[0], planned)
