"""The last second of one controller's measured joints."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.util.clock import MILLISECOND, SECOND

WINDOW = SECOND
_STILL_TIME = 120 * MILLISECOND
_NOISE_REACH = 7  # deviations
_ENOUGH_FOR_NOISE = 20  # readings


class Reading(NamedTuple):
    stamp: int
    pose: np.ndarray  # NaN where there is none, or none to be believed
    is_arriving: bool


class Readings:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._recent: deque[tuple[int, np.ndarray, int]] = deque()  # stamp, pose, and the stamp less its arrival
        self.is_arriving = False

    def add(self, reading: Reading, now: int) -> None:
        recent = self._recent
        self.is_arriving = reading.is_arriving and not np.isnan(reading.pose).any()
        if not self.is_arriving or (recent and reading.stamp == recent[-1][0]):
            return
        if recent and reading.stamp < recent[-1][0]:
            recent.clear()
        recent.append((reading.stamp, reading.pose, reading.stamp - now))
        while recent[0][0] < reading.stamp - WINDOW:
            recent.popleft()

    def clear(self) -> None:
        self._recent.clear()
        self.is_arriving = False

    @property
    def stamp(self) -> int:
        return self._recent[-1][0]

    @property
    def pose(self) -> np.ndarray:
        return self._recent[-1][1]

    @property
    def lead(self) -> int:
        """The least by which the robot's clock is ahead of this node's. Late stamps make it less than it is."""
        return max((lead for _, _, lead in self._recent), default=0)

    def is_still(self) -> bool:
        if not self._recent:
            return True
        limits, pose, since = self._limits, self.pose, self.stamp - _STILL_TIME
        near = np.clip(_NOISE_REACH * self._noise(), limits.noticeable / 10, limits.noticeable)
        for stamp, earlier, _ in reversed(self._recent):
            if (limits.distance(limits.nearest_turn(earlier, pose), pose) > near).any():
                return False
            if stamp <= since:
                break
        return True

    def has_left(self, place: np.ndarray) -> bool:
        """Whether the newest reading is further from `place` than noise explains."""
        limits = self._limits
        # Every step counts as noise here, since too small a figure would let a stream off its leash.
        noise = self._steps().std(axis=0) / np.sqrt(2) if len(self._recent) >= _ENOUGH_FOR_NOISE else np.inf
        near = np.clip(_NOISE_REACH * noise, limits.noticeable / 20, limits.noticeable / 5)
        return bool((limits.distance(limits.nearest_turn(self.pose, place), place) > near).any())

    def thinned(self, count: int) -> list[tuple[int, np.ndarray]]:
        """About `count` stamps and poses, newest first."""
        return [(stamp, pose) for stamp, pose, _ in list(self._recent)[:: -max(len(self._recent) // count, 1)]]

    def _noise(self) -> np.ndarray:
        """Each column's deviation. Noise takes back half of each of its steps with the next, and motion does not."""
        steps = self._steps()
        return np.sqrt(np.maximum(-(steps[1:] * steps[:-1]).sum(axis=0), 0) / len(self._recent))

    def _steps(self) -> np.ndarray:
        poses = np.array([pose for _, pose, _ in self._recent])
        return np.diff(self._limits.nearest_turn(poses, self.pose), axis=0)
