"""The way to an episode's start position. It is only waypoints, which are paced, limited and checked as any are."""

from __future__ import annotations

import numpy as np

from dpa_ros.config import rotations
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.status import Cause, Stop
from dpa_ros.control.waypoints import Waypoints
from dpa_ros.util.clock import nanoseconds

_SPEED_SHARE = 0.5
_SHARES = np.linspace(0, 1, 17)


class StartMove:
    def __init__(self, robot: RobotConfig, measured: np.ndarray, command: np.ndarray, now: int) -> None:
        """A straight line from `command`. A gripper's server is sent to its goal at once."""
        assert robot.start_positions is not None
        if problem := robot.first_move_problem(measured, measured):  # far outside its limits, as wrong units would be
            raise Stop(Cause.FIRST_MOVE, problem)
        limits, self.is_moved = robot.row_limits, ~np.isnan(robot.start_positions)
        goal = np.clip(np.where(self.is_moved, robot.start_positions, command), limits.low, limits.high)
        self._goal = goal = limits.nearest_turn(goal, command)
        rows = np.where(robot.is_paced, command + _SHARES[:, None] * (goal - command), goal)
        for first in limits.poses:
            turn = slice(first + 3, first + 7)
            rows[:, turn] = rotations.slerp(command[turn], goal[turn], _SHARES[:, None])
        seconds = (robot.is_paced * limits.distance(command, goal) / limits.speed).max() / _SPEED_SHARE
        self.waypoints = Waypoints(
            now + np.rint(_SHARES * max(nanoseconds(seconds), robot.period)).astype(np.int64), rows
        )
        self._served, self._tolerance = self.is_moved & ~robot.is_paced, limits.tolerance
        self._patience = nanoseconds(robot.settings.stall_timeout)
        self._nearest, self._nearest_at = np.abs(measured - goal), now

    def have_grippers_ended(self, measured: np.ndarray, now: int) -> bool:
        """Whether each gripper's server has arrived, or has stalled on what it holds."""
        gaps = np.abs(measured - self._goal)
        if (self._served & (gaps < self._nearest - self._tolerance)).any():
            self._nearest, self._nearest_at = gaps, now
        return not (self._served & (gaps > self._tolerance)).any() or now > self._nearest_at + self._patience
