"""The mock robot's control cycle, and its forward, Cartesian and gripper controllers.

Times are integer nanoseconds, on the robot's clock.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dpa_ros.mock.hardware import Arm, Hand
from dpa_ros.util.clock import MILLISECOND, SECOND

CYCLE = 2 * MILLISECOND
_UNIT = 1e-6


class RejectedError(ValueError):
    """A command that a real controller would refuse, or would follow into harm."""


class Controller:
    """Inactive at first. `command` is what it gave the arm in its last cycle, which ran at `time`."""

    def __init__(self, arm: Arm, now: int, period: int = CYCLE) -> None:
        self.arm, self.time, self.period = arm, now, period
        self.active = False
        self.command = arm.positions

    def activate(self) -> None:
        self.active, self.command = True, self.arm.positions

    def deactivate(self) -> None:
        self.active = False

    def cycle(self, now: int) -> None:
        """The arm moves towards the last command, and then the controller gives the next one."""
        elapsed, self.time = now - self.time, now
        if elapsed > 0:
            self.arm.move(self.command, elapsed / SECOND)
        if self.active:
            self._update(max(elapsed, 0))

    def run_until(self, now: int) -> list[np.ndarray]:
        """Runs every cycle that is due by `now`, and returns their commands."""
        commands = []
        while self.time + self.period <= now:
            self.cycle(self.time + self.period)
            commands.append(self.command)
        return commands

    def _update(self, elapsed: int) -> None:
        raise NotImplementedError


class ForwardController(Controller):
    """Passes on the newest positions that it has heard, however far away they are."""

    _heard: np.ndarray | None = None

    def activate(self) -> None:
        super().activate()
        self._heard = None

    def receive(self, positions: Sequence[float] | np.ndarray) -> None:
        if len(positions) != len(self.arm.joints) or not np.isfinite(positions).all():
            raise RejectedError(f"it must hold {len(self.arm.joints)} finite values")
        self._heard = np.array(positions, np.float64)

    def _update(self, elapsed: int) -> None:
        if self._heard is not None:
            self.command = self._heard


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
        self.goal, self.effort = float(arm.positions[0]), 0.0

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
