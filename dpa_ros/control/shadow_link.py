"""What a pose would be commanded to do, in shadow mode. It has no port, so only the planned path shows it."""

from __future__ import annotations

import numpy as np

from dpa_ros.config.pose_columns import PoseColumns
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.curve import Curve
from dpa_ros.control.link import Link
from dpa_ros.control.pose_limiter import PoseLimiter
from dpa_ros.control.targets import Targets


class ShadowLink(Link):
    def __init__(self, robot: RobotConfig, pose: str) -> None:
        self.columns, self._limits = robot.pose_columns(pose), PoseColumns.of(robot.pose_limits[pose], ramp_time=0)
        self._limiter = PoseLimiter(self._limits, memory=0)
        self._curve: Curve | None = None

    def follow(self, targets: Targets, now: int) -> None:
        """Nothing follows, so each chunk sets out from the reading, which is its first row."""
        resting = Curve.resting(targets.positions[0], now, self._limiter.spacing)
        self._curve = self._limiter.follow(resting, now, targets, since=0)

    def brake(self, now: int) -> None:
        self.forget()

    def commanded(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._curve is None:
            return None
        position, velocity, _ = self._curve.at(times)
        return self._limits.normalised(position), velocity

    def forget(self) -> None:
        self._curve = None
