"""The mock robot's hardware: joints, or a Cartesian pose, that lag behind their command."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np


class Arm:
    """Joints that follow their command with a time constant of `lag` seconds, and rest `dead_band` short of it.

    Set `blocked` at any time: a flag for each joint, or True for all of them, which is also what inactive hardware
    does. The joints of `wraps` read from -pi to pi, and turn the short way to their command.
    """

    def __init__(
        self,
        joints: Sequence[str],
        positions: Sequence[float] | np.ndarray,
        lag: float,
        wraps: Collection[str] = (),
        dead_band: float | Sequence[float] = 0.0,
    ) -> None:
        self.joints, self.lag, self.dead_band = tuple(joints), lag, np.array(dead_band)
        self.blocked: bool | Sequence[bool] = False
        self._wraps = [index for index, joint in enumerate(joints) if joint in wraps]
        self.positions = wrapped(np.array(positions, np.float64), self._wraps)
        self.velocity = np.zeros_like(self.positions)

    def move(self, command: np.ndarray, seconds: float) -> None:
        error = wrapped(command - self.positions, self._wraps)
        error = error - np.copysign(np.minimum(np.abs(error), self.dead_band), error)
        step = np.where(self.blocked, 0.0, error * (-math.expm1(-seconds / self.lag) if self.lag else 1.0))
        self.positions, self.velocity = wrapped(self.positions + step, self._wraps), step / seconds


class Hand(Arm):
    """A pose, x y z and a quaternion xyzw, that lags its command. As with many drivers, its w is never negative."""

    def __init__(self, name: str, pose: Sequence[float] | np.ndarray, lag: float) -> None:
        super().__init__([name] * 7, pose, lag)

    def move(self, command: np.ndarray, seconds: float) -> None:
        super().move(command if command[3:] @ self.positions[3:] >= 0 else command * (1, 1, 1, -1, -1, -1, -1), seconds)
        self.positions[3:] /= math.copysign(math.hypot(*self.positions[3:]), self.positions[6])


def wrapped(angles: np.ndarray, columns: list[int]) -> np.ndarray:
    """With those columns brought to between -pi and pi."""
    if not columns:
        return angles
    angles = angles.copy()
    angles[columns] -= 2 * np.pi * np.round(angles[columns] / (2 * np.pi))
    return angles
