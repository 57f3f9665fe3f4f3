"""Chunks that go out as the policy gave them: to a simulator with no limits on speed, or on `raw_chunk`."""

from __future__ import annotations

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.base import Output
from dpa_ros.control.outputs.publisher import Publisher, Trajectory
from dpa_ros.control.validator import Validator
from dpa_ros.control.waypoints import Plan, Waypoints
from dpa_ros.util.clock import MILLISECOND

_STOP_TIME = 200 * MILLISECOND  # so that the point is not past when it arrives
_STOP_COPIES = 2


class RowOutput(Output):
    _rows: Waypoints | None = None

    def configure(self, robot: RobotConfig, controller: ControllerSettings, publisher: Publisher) -> None:
        super().configure(robot, controller, publisher)
        self._limits = robot.limits

    def follow(self, plan: Plan, now: int) -> None:
        self._rows = rows = plan.rows
        live = rows.times > max(now, plan.stamp)
        live[0], live[-1] = False, True
        if self._limits is not None:
            Validator(self._limits).check_inside(rows.positions[live])
        offsets = np.maximum(rows.times[live] - plan.stamp, 0)
        self.publisher.send(Trajectory(plan.stamp, offsets, rows.positions[live], rows.velocities[live], None))

    def brake(self, now: int) -> None:
        """One row where the command is. Other actions than positions have no such row, and no rows means stop."""
        rows, self._rows = self._rows, None
        if rows is not None:
            rest = rows.cubic(np.array([now]))[: self._limits is not None]
            for _ in range(_STOP_COPIES):
                self.publisher.send(Trajectory(now, np.full(len(rest), _STOP_TIME), rest, 0 * rest, None))

    def commanded(self, times: int | np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray] | None:
        return None if self._rows is None else (rows := self._rows.linear(times), np.zeros_like(rows))

    def yield_control(self, point: np.ndarray | None = None) -> None:
        self._rows = None
