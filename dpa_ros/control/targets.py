"""A chunk as the robot should follow it: absolute targets, each with its time, before any limit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dpa_ros.util.clock import SECOND


@dataclass(frozen=True, eq=False)
class Targets:
    """Row 0 is where the command was when the chunk came. The later rows are the policy's, less the expired."""

    stamp: int  # of the observation
    times: np.ndarray  # (1 + rows,), rising
    positions: np.ndarray  # (1 + rows, columns): the joints, then x, y, z and a quaternion for each pose
    velocities: np.ndarray  # the last row is at rest

    @classmethod
    def through(cls, stamp: int, times: np.ndarray, positions: np.ndarray, start_velocity: np.ndarray) -> Targets:
        slopes = np.diff(positions, axis=0) * (SECOND / np.diff(times))[:, None]
        before, after = slopes[:-1], slopes[1:]
        velocities = np.zeros_like(positions)
        velocities[0] = start_velocity
        # The harmonic mean, and zero at a turn, keep a cubic between its rows.
        np.divide(2 * before * after, before + after, out=velocities[1:-1], where=before * after > 0)
        return cls(stamp, times, positions, velocities)

    @classmethod
    def of_rows(cls, stamp: int, times: np.ndarray, positions: np.ndarray) -> Targets:
        return cls(stamp, times, positions, np.zeros_like(positions))

    @property
    def end(self) -> int:
        return int(self.times[-1])

    def select(self, columns: list[int]) -> Targets:
        return Targets(self.stamp, self.times, self.positions[:, columns], self.velocities[:, columns])

    def delayed(self, delay: int) -> Targets:
        return Targets(self.stamp + delay, self.times + delay, self.positions, self.velocities)

    def at(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions and velocities on a cubic through the rows; at rest after the end."""
        times = np.minimum(np.maximum(times, self.times[0]), self.times[-1])
        right = np.maximum(np.searchsorted(self.times, times), 1)
        left = right - 1
        span = np.asarray((self.times[right] - self.times[left]) / SECOND)[..., None]
        share = np.asarray((times - self.times[left]) / SECOND)[..., None] / span
        rise = self.positions[right] - self.positions[left]
        first, last = self.velocities[left] * span, self.velocities[right] * span
        square, cube = 3 * rise - 2 * first - last, first + last - 2 * rise
        position = self.positions[left] + share * (first + share * (square + share * cube))
        return position, (first + share * (2 * square + 3 * share * cube)) / span

    def on_lines(self, times: np.ndarray) -> np.ndarray:
        """Positions on straight lines between the rows, along which equal steps stay equal."""
        start = self.times[0]
        return np.column_stack([np.interp(times - start, self.times - start, column) for column in self.positions.T])

    def approached(self, times: int | np.ndarray) -> np.ndarray:
        """Each row is the target throughout the period that ends at its time."""
        return self.positions[np.clip(np.searchsorted(self.times, times, side="right"), 1, len(self.times) - 1)]
