"""The spline that a controller is asked to follow: a uniform cubic B-spline.

A B-spline stays between its control points, and so do its derivatives between the points' differences. So bounding
a sequence of numbers and its first two differences bounds the position, speed, acceleration and jerk at every moment.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dpa_ros.util.clock import SECOND

# Row n is what the nth power of the time within a segment takes from the segment's four control points.
_BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_DERIVATIVE = np.diag([1.0, 2, 3], k=1)
# The same for the position, the velocity and the acceleration, side by side.
_BASES = np.hstack([_BASIS, _DERIVATIVE @ _BASIS, _DERIVATIVE @ _DERIVATIVE @ _BASIS])
_POWERS = np.arange(4)
_NEIGHBOURS = np.arange(-1, 3)


class Kinematics(NamedTuple):
    """At one time, (joints,) each, or at several, (times, joints)."""

    position: np.ndarray
    velocity: np.ndarray
    acceleration: np.ndarray


@dataclass(frozen=True, eq=False)
class Spline:
    """Control point i belongs to the knot at `start + i * spacing`. The first and the last repeat for ever."""

    start: int
    spacing: int
    points: np.ndarray  # (count, joints)

    @classmethod
    def resting(cls, position: np.ndarray, knot: int, spacing: int) -> Spline:
        return cls(knot - spacing, spacing, position[None])

    @classmethod
    def through(cls, state: Kinematics, time: int, spacing: int, until: int) -> Spline:
        """It has that `state` at `time`, and keeps the speed that this leads to for as long as `until` needs."""
        seconds, knots = spacing / SECOND, np.arange(-2, (until - time) // spacing + 4)[:, None]
        bend = state.acceleration * seconds**2
        points = state.position + knots * seconds * state.velocity + bend * (np.abs(knots) / 2 - 1 / 6)
        return cls(time - 2 * spacing, spacing, points)

    @property
    def end(self) -> int:
        """From when it is at rest."""
        return self.start + len(self.points) * self.spacing

    @property
    def rest(self) -> np.ndarray:
        return self.points[-1]

    def knots(self, first: int, last: int) -> np.ndarray:
        """The times of the knots from `first` to `last`, and of one more if that makes the list reach `last`."""
        begin = self.index_from(first)
        return self.start + self.spacing * np.arange(begin, max(self.index_from(last), begin) + 1)

    def index_from(self, time: int) -> int:
        """Of the first knot that is not before `time`."""
        return -((self.start - time) // self.spacing)

    def position(self, times: int | np.ndarray) -> np.ndarray:
        origin, changes = self._evaluate(times, _BASIS)
        return origin + changes[..., 0, :]

    def at(self, times: int | np.ndarray) -> Kinematics:
        (origin, changes), rate = self._evaluate(times, _BASES), SECOND / self.spacing
        return Kinematics(origin + changes[..., 0, :], changes[..., 1, :] * rate, changes[..., 2, :] * rate**2)

    def delayed(self, delay: int) -> Spline:
        return replace(self, start=self.start + delay) if delay else self

    def _evaluate(self, times: int | np.ndarray, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Counted from a control point, so that a joint at rest has exactly its position and exactly no speed."""
        index: Any
        remainder: Any
        index, remainder = divmod(times - self.start, self.spacing)
        if isinstance(index, np.ndarray):
            index, remainder = index[..., None], remainder[..., None]
        points = self.points.take(index + _NEIGHBOURS, axis=0, mode="clip")
        weights = (remainder / self.spacing) ** _POWERS @ bases
        return points[..., 1, :], weights.reshape(*weights.shape[:-1], -1, 4) @ (points - points[..., 1:2, :])
