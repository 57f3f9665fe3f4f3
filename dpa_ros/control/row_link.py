"""Chunks that go out as the policy gave them: to a simulator with no limits on speed, or on `raw_chunk`."""

from __future__ import annotations

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.gate import Gate
from dpa_ros.control.link import Link
from dpa_ros.control.port import Command, Port
from dpa_ros.control.targets import Targets
from dpa_ros.util.clock import MILLISECOND

_STOP_TIME = 200 * MILLISECOND  # so that the point is not past when it arrives
_STOP_COPIES = 2


class RowLink(Link):
    def __init__(self, robot: RobotConfig, port: Port) -> None:
        self.columns = list(range(robot.spec.action_dim))
        self._limits = robot.limits
        self._send = port.send if robot.limits is None else Gate(robot.limits, port).send_rows
        self._targets: Targets | None = None

    def follow(self, targets: Targets, now: int) -> None:
        if self._limits is not None:
            inside = np.clip(targets.positions, self._limits.low, self._limits.high)
            if (inside != targets.positions).any():
                targets = Targets.through(targets.stamp, targets.times, inside, targets.velocities[0])
        self._targets = targets
        offsets = np.maximum(targets.times[1:] - targets.stamp, 0)
        self._send(Command(targets.stamp, offsets, targets.positions[1:], targets.velocities[1:], None))

    def brake(self, now: int) -> None:
        """One row where the command is. Other actions than positions have no such row, and no rows means stop."""
        targets, self._targets = self._targets, None
        if targets is not None:
            rows = np.empty((0, len(self.columns)))
            if self._limits is not None:
                rows = np.clip(targets.at(np.array([now]))[0], self._limits.low, self._limits.high)
            for _ in range(_STOP_COPIES):
                self._send(Command(now, np.full(len(rows), _STOP_TIME), rows, 0 * rows, None))

    def commanded(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        return None if self._targets is None else self._targets.at(times)

    def forget(self) -> None:
        self._targets = None
