"""The stand-in's hand: a Cartesian controller, and a gripper's action server. Like the arm, it shares no code."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dpa_ros.mock.arm import Arm, Controller, ForwardController, RejectedError
from dpa_ros.util.clock import SECOND

_UNIT = 1e-6


class Hand(Arm):
    """A pose, x y z and a quaternion xyzw, that lags its command. As with many drivers, its w is never negative."""

    def __init__(self, name: str, pose: Sequence[float] | np.ndarray, lag: float) -> None:
        super().__init__([name] * 7, pose, lag)

    def move(self, command: np.ndarray, seconds: float) -> None:
        super().move(command if command[3:] @ self.pose[3:] >= 0 else command * (1, 1, 1, -1, -1, -1, -1), seconds)
        self.pose[3:] /= math.copysign(math.hypot(*self.pose[3:]), self.pose[6])


class CartesianController(ForwardController):
    """Goes for the newest pose that it has heard, however far away. It transforms nothing, so it takes one frame."""

    def __init__(self, hand: Hand, now: int, frame: str) -> None:
        super().__init__(hand, now)
        self.frame = frame

    def receive_pose(self, pose: Sequence[float] | np.ndarray, frame: str) -> None:
        if frame != self.frame:
            raise RejectedError(f"it is in the frame {frame!r}, and the controller takes {self.frame!r}")
        if not abs(math.hypot(*pose[3:]) - 1) < _UNIT:
            raise RejectedError("its quaternion is not of unit length")
        self.receive(pose)


class GripperController(Controller):
    """Moves its one joint to the newest goal at `speed`, but stalls on what it holds, which is at `held`."""

    def __init__(self, arm: Arm, now: int, speed: float) -> None:
        super().__init__(arm, now)
        self.speed, self.held = speed, -math.inf
        self.goal, self.effort = float(arm.pose[0]), 0.0

    def receive(self, positions: Sequence[float] | np.ndarray, effort: float = 0.0) -> None:
        if len(positions) != 1 or not np.isfinite([*positions, effort]).all():
            raise RejectedError("it must hold one finite position")
        self.goal, self.effort = float(positions[0]), effort

    @property
    def is_moving(self) -> bool:
        return bool(self.command[0] != max(self.goal, self.held))

    def _update(self, elapsed: int) -> None:
        stride = self.speed * elapsed / SECOND
        self.command = np.clip(max(self.goal, self.held), self.command - stride, self.command + stride)
