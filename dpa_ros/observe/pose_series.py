"""The recent readings of one pose, and why they may not be believed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dpa_ros.config import rotations
from dpa_ros.config.pose_limits import PoseLimits
from dpa_ros.config.settings import PoseSettings
from dpa_ros.observe.jumps import JumpFilter
from dpa_ros.observe.series import Series, StampRules
from dpa_ros.util.clock import SECOND, nanoseconds

_UNIT_SLACK = 0.02  # a quaternion typed with two decimals is within it
_DISTRUST = SECOND  # outlasts the gaps between a second publisher's messages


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
        self.jumps = JumpFilter(_distance, 0, 0), JumpFilter(_angle, 0, 0)
        self.set_limits(PoseLimits.from_settings(name, own))
        self.frame_id = ""
        self.forget()

    def set_limits(self, limits: PoseLimits) -> None:
        for jumps, speed, tolerance in zip(self.jumps, limits.speed.tolist(), limits.tolerance.tolist(), strict=True):
            jumps.speed, jumps.tolerance = speed, tolerance

    def forget(self) -> None:
        """More than `clear`, which an outage calls too: the next reading may be anywhere, in any frame."""
        self.clear()
        self._last: np.ndarray | None = None
        for jumps in self.jumps:
            jumps.clear()
        self._doubt, self._until = "", 0

    def add_reading(self, stamp: int, frame_id: str, values: Sequence[float], now: int) -> None:
        reading = np.array(values, np.float64)
        if abs((length := float(np.linalg.norm(reading[3:]))) - 1) > _UNIT_SLACK:
            return self._distrust(f"has a quaternion of length {length:.3g}; make its driver send unit ones", now)
        if self._last is not None and frame_id.lstrip("/") != self.frame_id.lstrip("/"):
            return self._distrust(
                f"changed its frame_id from {self.frame_id!r} to {frame_id!r}; look for a second publisher, "
                "or call reset to take the new frame",
                now,
            )
        near = (reading if self._last is None else self._last)[3:]
        reading[3:] = rotations.same_sign(reading[3:] / length, near)
        time, floats = now if self.by_arrival else stamp, reading.tolist()
        if self.is_new(stamp) and (doubters := [own for own in self.jumps if not own.believes(time, floats, now)]):
            self.complain(doubters[0].describe("").strip(), now)
        elif self.add(stamp, reading, now):
            self._last, self.frame_id = reading, frame_id

    def doubt(self, now: int) -> str:
        """Why the pose cannot be believed for now, or nothing."""
        jumping = (jumps.describe(self.label) for jumps in self.jumps if jumps.keeps_jumping(now))
        return self._doubt if now < self._until else next(jumping, "")

    def interpolated(self, time: int) -> np.ndarray:
        before, after, share = self._around(time)
        if share == 1:
            return after
        position = before[:3] + share * (after[:3] - before[:3])
        return rotations.pose(position, rotations.slerp(before[3:], after[3:], share))

    def _distrust(self, trouble: str, now: int) -> None:
        self.complain(trouble, now)
        self._doubt, self._until = f"{self.label} {trouble}", now + _DISTRUST


def _distance(one: list[float], other: list[float]) -> float:
    return math.dist(one[:3], other[:3])


def _angle(one: list[float], other: list[float]) -> float:
    return 4 * math.asin(min(math.dist(one[3:], other[3:]) / 2, 1))
