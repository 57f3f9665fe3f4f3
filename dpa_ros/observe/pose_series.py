"""The recent readings of one pose, and why they may not be believed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dpa_ros.config import rotations
from dpa_ros.config.pose_limits import PoseLimits, apart
from dpa_ros.config.settings import PoseSettings
from dpa_ros.observe.leaps import DISTRUST, STAMP_JITTER
from dpa_ros.observe.series import Series, StampRules
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

_UNIT_SLACK = 0.02  # a quaternion typed with two decimals is within it


class PoseSeries(Series):
    """Its values are x, y, z and a unit quaternion, whose sign is the nearer to the last reading's."""

    def __init__(self, name: str, own: PoseSettings, rules: StampRules) -> None:
        super().__init__(
            f"{own.topic} (pose {name})",
            rules,
            setting=f"poses.{name}",
            by_arrival=own.stamp == "arrival",
            delay=nanoseconds(own.delay),
        )
        self.set_limits(PoseLimits.from_settings(name, own))
        self.frame_id = ""
        self.forget()

    def set_limits(self, limits: PoseLimits) -> None:
        self._name, self._speed = limits.name, 2 * limits.speed / SECOND
        self._distance = np.minimum(limits.first_move, limits.tracking_error) + self._speed * STAMP_JITTER

    def forget(self) -> None:
        """More than `clear`, which an outage calls too: the next reading may be anywhere, in any frame."""
        self.clear()
        self._last: tuple[int, np.ndarray] | None = None
        self._doubt, self._until = "", 0

    def hear(self, stamp: int, frame_id: str, values: Sequence[float], now: int) -> None:
        reading = np.array(values, np.float64)
        if abs((length := float(np.linalg.norm(reading[3:]))) - 1) > _UNIT_SLACK:
            return self._distrust(f"has a quaternion of length {length:.3g}; make its driver send unit ones", now)
        if self._last and frame_id.lstrip("/") != self.frame_id.lstrip("/"):
            return self._distrust(
                f"changed its frame_id from {self.frame_id!r} to {frame_id!r}; look for a second publisher, "
                "or call reset to take the new frame",
                now,
            )
        near = self._last[1][3:] if self._last else reading[3:]
        reading[3:] = rotations.same_sign(reading[3:] / length, near)
        if self.add(stamp, reading, now):
            last, self._last, self.frame_id = self._last, (self.stamps[-1], reading), frame_id
            if last:
                self._check_leap(last[1], reading, self.stamps[-1] - last[0], now)

    def doubt(self, now: int) -> str:
        """Why the pose cannot be believed for now, or nothing."""
        return self._doubt if now < self._until else ""

    def interpolated(self, time: int) -> np.ndarray:
        before, after, share = self._around(time)
        if share == 1:
            return after
        position = before[:3] + share * (after[:3] - before[:3])
        return rotations.pose(position, rotations.slerp(before[3:], after[3:], share))

    def _check_leap(self, before: np.ndarray, after: np.ndarray, gap: int, now: int) -> None:
        if gap < 0 and self._rules.simulated:
            return  # a rewound simulator puts the arm back too
        step, gap = apart(before, after), max(gap, 0)
        if (step > self._distance + self._speed * gap).any():
            self._distrust(
                f"leapt by {step[0]:.3g} m and {step[1]:.3g} rad in {gap / MILLISECOND:.0f} ms; look for a second "
                f"publisher, or if it moves that fast raise poses.{self._name}.max_speed or max_angular_speed",
                now,
            )

    def _distrust(self, trouble: str, now: int) -> None:
        self.complain(trouble, now)
        self._doubt, self._until = f"{self.label} {trouble}", now + DISTRUST
