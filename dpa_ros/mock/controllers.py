"""The mock robot's control cycle, and its forward, velocity, Cartesian and gripper controllers.

Times are integer nanoseconds, on the robot's clock.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from dpa_ros.mock.hardware import Arm, Hand
from dpa_ros.util.clock import MILLISECOND, SECOND

CYCLE = 2 * MILLISECOND
_UNIT = 1e-6


class RejectedError(ValueError):
    """A command that a real controller would refuse, or would follow into harm."""


class Controller:
    """Inactive at first. `command` is what it gave in its last cycle, which ran at `time`.

    The arm gets `output`. That is the command, unless a `top_speed` is set: then, as under the controller manager's
    `enforce_command_limits`, it is within one period at that speed of the last output, however long the cycle took.
    """

    def __init__(self, arm: Arm, now: int, period: int = CYCLE) -> None:
        self.arm, self.time, self.period = arm, now, period
        self.active = False
        self.command = self.output = arm.positions
        self.top_speed: float | np.ndarray | None = None

    def activate(self) -> None:
        self.active, self.command, self.output = True, self.arm.positions, self.arm.positions

    def deactivate(self) -> None:
        self.active = False

    def cycle(self, now: int) -> None:
        """The arm moves towards the last output, and then the controller gives the next one."""
        elapsed, self.time = now - self.time, now
        if elapsed > 0:
            self.arm.move(self.output, elapsed / SECOND)
        if self.active:
            self._update(max(elapsed, 0))
            if self.top_speed is None:
                self.output = self.command
            else:
                stride = self.top_speed * self.period / SECOND
                self.output = np.clip(self.command, self.output - stride, self.output + stride)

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
    """Passes on the newest positions that it has received, however far away they are."""

    _received: np.ndarray | None = None

    def activate(self) -> None:
        super().activate()
        self._received = None

    def receive(self, positions: Sequence[float] | np.ndarray) -> None:
        if len(positions) != len(self.arm.joints) or not np.isfinite(positions).all():
            raise RejectedError(f"it must hold {len(self.arm.joints)} finite values")
        self._received = np.array(positions, np.float64)

    def _update(self, elapsed: int) -> None:
        if self._received is not None:
            self.command = self._received


class VelocityController(ForwardController):
    """Drives at the newest velocities until they are `timeout` old: for ever, as a forward controller does."""

    def __init__(self, arm: Arm, now: int, timeout: float = math.inf) -> None:
        super().__init__(arm, now)
        self._timeout, self._received_at = timeout, now

    def receive(self, positions: Sequence[float] | np.ndarray) -> None:
        super().receive(positions)
        self._received_at = self.time

    def _update(self, elapsed: int) -> None:
        if self._received is not None and self.time - self._received_at <= self._timeout:
            self.command = self.command + self._received * elapsed / SECOND


class CartesianController(ForwardController):
    """Goes for the newest pose that it has received, however far away. It transforms nothing, so it takes one frame."""

    def __init__(self, hand: Hand, now: int, frame: str) -> None:
        super().__init__(hand, now)
        self.frame = frame

    def receive_pose(self, pose: Sequence[float] | np.ndarray, frame: str) -> None:
        if frame != self.frame:
            raise RejectedError(f"it is in the frame {frame!r}, and the controller takes {self.frame!r}")
        if not abs(math.hypot(*pose[3:]) - 1) < _UNIT:
            raise RejectedError("its quaternion is not of unit length")
        self.receive(pose)


class GoalOutcome(Enum):
    REACHED = auto()
    STALLED = auto()
    REPLACED = auto()
    TOO_WIDE = auto()


@dataclass(eq=False)
class GripperGoal:
    position: float
    effort: float
    outcome: GoalOutcome | None = None  # once it has ended


class GripperController(Controller):
    """Moves its one joint to a goal at `speed`, but stalls on what it holds, which is at `held`.

    A new goal replaces the old one. With `preempts` off, as on a Franka, it waits its turn in `goals`. A goal beyond
    `widest` is accepted and then aborted, as all are on a Franka that has not been homed.
    """

    def __init__(self, arm: Arm, now: int, speed: float, preempts: bool = True) -> None:
        super().__init__(arm, now)
        self.speed, self.preempts, self.held, self.widest = speed, preempts, -math.inf, math.inf
        self.goal, self.effort = float(arm.positions[0]), 0.0  # of the last that it began
        self.goals: list[GripperGoal] = []  # those that have not ended

    def receive(self, positions: Sequence[float] | np.ndarray, effort: float = 0.0) -> GripperGoal:
        if len(positions) != 1 or not np.isfinite([*positions, effort]).all():
            raise RejectedError("it must hold one finite position")
        goal = GripperGoal(float(positions[0]), effort)
        if goal.position > self.widest:
            goal.outcome = GoalOutcome.TOO_WIDE
            return goal
        if self.preempts and self.goals:
            self.goals.pop().outcome = GoalOutcome.REPLACED
        self.goals.append(goal)
        self.goal, self.effort = self.goals[0].position, self.goals[0].effort
        return goal

    def _update(self, elapsed: int) -> None:
        if not self.goals:
            return
        self.goal, self.effort = self.goals[0].position, self.goals[0].effort
        stride, end = self.speed * elapsed / SECOND, max(self.goal, self.held)
        self.command = np.clip(end, self.command - stride, self.command + stride)
        if self.command[0] == end:
            self.goals.pop(0).outcome = GoalOutcome.REACHED if end == self.goal else GoalOutcome.STALLED
