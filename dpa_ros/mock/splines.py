"""The curve that joint_trajectory_controller draws through a message's points.

It is written from the controller's rules and shares nothing with `dpa_ros.control`, which it is used to check.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpa_ros.util.clock import SECOND

# For ends that give positions, velocities too, or accelerations too: from those values (the start's, then the end's)
# to the coefficients of 1, u, u^2 and so on, where u runs from 0 to 1 along the segment.
_HERMITE = {
    1: np.array([[1.0, 0], [-1, 1]]),
    2: np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [-3, -2, 3, -1], [2, 1, -2, 1]]),
    3: np.array(
        [
            [1, 0, 0, 0, 0, 0],
            [0, 1, 0, 0, 0, 0],
            [0, 0, 0.5, 0, 0, 0],
            [-10, -6, -1.5, 10, -4, 0.5],
            [15, 8, 1.5, -15, 7, -1],
            [-6, -3, -0.5, 6, -3, 0.5],
        ]
    ),
}
_DERIVATIVE = np.diag(np.arange(1.0, 6), k=1)


class Point(NamedTuple):
    time: int
    state: np.ndarray  # a column for each joint; rows of positions, then velocities and accelerations where given


class Spline:
    """Lines, cubics or quintics, by what both ends of each segment give. From its last point on, it stays there."""

    def __init__(self, points: Sequence[Point]) -> None:
        self.points = points
        self.end = points[-1].time
        self._times = [point.time for point in points]
        self._segments: dict[int, np.ndarray] = {}
        self._last = padded(points[-1].state)

    def at(self, time: int) -> np.ndarray:
        """Rows of positions, velocities and accelerations."""
        if time >= self.end:
            return self._last
        index = max(bisect_right(self._times, time) - 1, 0)
        if index not in self._segments:
            self._segments[index] = _coefficients(self.points[index], self.points[index + 1])
        start, end = self._times[index], self._times[index + 1]
        u = max(time - start, 0) / (end - start)
        return np.dot((1.0, u, u * u, u**3, u**4, u**5), self._segments[index]).reshape(3, -1)


def padded(state: np.ndarray) -> np.ndarray:
    """With zeros for the velocities and accelerations that it does not give."""
    return np.vstack([state, np.zeros((3 - len(state), state.shape[1]))])


def _coefficients(start: Point, end: Point) -> np.ndarray:
    """A row for each power of u; columns for each joint's position, then velocity, then acceleration."""
    given = min(len(start.state), len(end.state))
    seconds = (end.time - start.time) / SECOND
    per_u = seconds ** np.arange(given)[:, None]
    position = np.zeros((6, start.state.shape[1]))
    position[: 2 * given] = _HERMITE[given] @ np.vstack([start.state[:given] * per_u, end.state[:given] * per_u])
    velocity = _DERIVATIVE @ position / seconds
    return np.hstack([position, velocity, _DERIVATIVE @ velocity / seconds])
