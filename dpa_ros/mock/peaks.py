"""The largest step, speed and acceleration among a controller's commands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dpa_ros.util.clock import MILLISECOND, SECOND

# A stream is a staircase, so its speed has a meaning only over several of its steps.
WINDOW = 50 * MILLISECOND


class Peaks:
    """For each joint: the step in one cycle, and the speed and acceleration over `WINDOW`."""

    def __init__(self, joints: Sequence[str], pose: np.ndarray, period: int, wraps: Sequence[bool]) -> None:
        self._joints, self._wraps = joints, wraps
        self._cycles = WINDOW // period
        self._recent = np.tile(pose, (2 * self._cycles, 1))
        self.step, self.speed, self.acceleration = np.zeros((3, len(joints)))

    def add(self, commands: Sequence[np.ndarray]) -> None:
        """One for each cycle."""
        if not commands:
            return
        cycles, seconds = self._cycles, WINDOW / SECOND
        path = np.vstack([self._recent, *commands])
        self._recent = path[-2 * cycles :]
        speeds = self._changes(path, cycles) / seconds
        accelerations = (speeds[cycles:] - speeds[:-cycles]) / seconds
        self.step = np.maximum(self.step, self._sizes(self._changes(path, 1)).max(axis=0))
        self.speed = np.maximum(self.speed, self._sizes(speeds).max(axis=0))
        self.acceleration = np.maximum(self.acceleration, self._sizes(accelerations).max(axis=0))

    def _changes(self, path: np.ndarray, cycles: int) -> np.ndarray:
        if any(self._wraps):
            path = np.where(self._wraps, np.unwrap(path, axis=0), path)
        return path[cycles:] - path[:-cycles]

    def _sizes(self, changes: np.ndarray) -> np.ndarray:
        return np.abs(changes)

    def __str__(self) -> str:
        peaks = {"step": self.step, "speed": self.speed, "acceleration": self.acceleration}
        return ", ".join(
            f"{name} {peak.max():.3g} ({self._joints[int(peak.argmax())]})" for name, peak in peaks.items()
        )


class PosePeaks(Peaks):
    """The same for a pose, as lengths of vectors: linear, then angular."""

    def __init__(self, pose: np.ndarray, period: int) -> None:
        super().__init__(("linear", "angular"), pose, period, ())

    def _changes(self, path: np.ndarray, cycles: int) -> np.ndarray:
        before, after = path[:-cycles], path[cycles:]
        (u, a), (v, b) = ((rows[:, 3:6], rows[:, 6:]) for rows in (before, after))
        axis, cosine = a * v - b * u + np.cross(u, v), a * b + (u * v).sum(axis=1, keepdims=True)
        sine = np.linalg.norm(axis, axis=1, keepdims=True)
        angle = np.copysign(2 * np.arctan2(sine, np.abs(cosine)), cosine)
        return np.stack([(after - before)[:, :3], axis * angle / np.maximum(sine, 1e-300)], axis=1)

    def _sizes(self, changes: np.ndarray) -> np.ndarray:
        return np.linalg.norm(changes, axis=-1)

    def __str__(self) -> str:
        peaks = (("step", self.step, ""), ("speed", self.speed, "/s"), ("acceleration", self.acceleration, "/s^2"))
        return ", ".join(f"{name} {peak[0]:.3g} m{per} and {peak[1]:.3g} rad{per}" for name, peak, per in peaks)
