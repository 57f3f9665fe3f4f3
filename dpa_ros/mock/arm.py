"""A stand-in for an arm under ros2_control: joints that lag, and controllers that keep the real ones' rules.

It is written from those rules and shares nothing with `dpa_ros.control`, which it is used to check. It is stricter
than the real controllers only where they would follow a command into harm: NaN, accelerations without velocities,
and (on Humble) a last point that is not at rest. Times are integer nanoseconds, on the robot's clock.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise

import numpy as np

from dpa_ros.mock.splines import Point, Spline, padded
from dpa_ros.util.clock import MILLISECOND, SECOND

CYCLE = 2 * MILLISECOND
_AT_REST = float(np.finfo(np.float32).eps)

Rows = Sequence[Sequence[float]] | np.ndarray


class RejectedError(ValueError):
    """A command that a real controller would refuse, or would follow into harm."""


class Rules(Enum):
    """Which joint_trajectory_controller is played."""

    HUMBLE = "humble"  # skips a message's past part, and commands its reference
    JAZZY = "jazzy"  # likewise, but commands the point one cycle after its reference; up to release 6.9
    NEWEST = "newest"  # `allow_trajectory_replacement`: a replacement plays from its start, joined to the reference


@dataclass(frozen=True)
class Message:
    """A JointTrajectory. Point i is due `offsets[i]` after `stamp`, and a stamp of zero means now."""

    names: Sequence[str]
    stamp: int
    offsets: Sequence[int] | np.ndarray
    positions: Rows
    velocities: Rows = ()  # empty, or a row for each point; a row may be empty
    accelerations: Rows = ()


class Arm:
    """Joints that follow their command with a time constant of `lag` seconds, unless `blocked`.

    The joints of `wraps` read from -pi to pi, and turn the short way to their command.
    """

    def __init__(
        self, joints: Sequence[str], pose: Sequence[float] | np.ndarray, lag: float, wraps: Collection[str] = ()
    ) -> None:
        self.joints = tuple(joints)
        self.lag = lag
        self.blocked = False
        self._wraps = [index for index, joint in enumerate(joints) if joint in wraps]
        self.pose = _wrapped(np.array(pose, np.float64), self._wraps)
        self.velocity = np.zeros_like(self.pose)

    def move(self, command: np.ndarray, seconds: float) -> None:
        share = 0.0 if self.blocked else -math.expm1(-seconds / self.lag) if self.lag else 1.0
        step = _wrapped(command - self.pose, self._wraps) * share
        self.pose, self.velocity = _wrapped(self.pose + step, self._wraps), step / seconds


class Controller:
    """Inactive at first. `command` is what it gave the arm in its last cycle, which ran at `time`."""

    def __init__(self, arm: Arm, now: int, period: int = CYCLE) -> None:
        self.arm, self.time, self.period = arm, now, period
        self.active = False
        self.command = arm.pose

    def activate(self) -> None:
        self.active, self.command = True, self.arm.pose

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


class TrajectoryController(Controller):
    """joint_trajectory_controller. Set `scaling` at any time, as a teach pendant's slider would.

    `from_desired_state` is its `interpolate_from_desired_state` (on Humble, `open_loop_control`), `tolerance` its
    `constraints.<joint>.trajectory` (0 for none), and `wraps` the joints that its URDF calls continuous.
    """

    def __init__(
        self,
        arm: Arm,
        now: int,
        period: int = CYCLE,
        *,
        rules: Rules = Rules.JAZZY,
        from_desired_state: bool = False,
        tolerance: float = 0.0,
        wraps: Collection[str] = (),
        scaling: float = 1.0,
    ) -> None:
        super().__init__(arm, now, period)
        self.rules, self.from_desired_state, self.tolerance = rules, from_desired_state, tolerance
        self.scaling = scaling
        self.aborts = 0
        self._waiting: tuple[int, list[Point]] | None  # a stamp and its points, for the next cycle
        self._wraps = [index for index, joint in enumerate(arm.joints) if joint in wraps]
        self._hold_pose()

    @property
    def reference(self) -> np.ndarray:
        """Rows of positions, velocities and accelerations, as `controller_state` gives them for the last cycle."""
        return self._spline.at(self._cursor)

    @property
    def time_from_start(self) -> int:
        """That of `reference`."""
        return self._cursor - self._start

    def activate(self) -> None:
        super().activate()
        self._hold_pose()

    def receive(self, message: Message, now: int) -> None:
        """The next cycle takes the newest message. One that comes while the controller is inactive is dropped."""
        points = _checked_points(message, self.arm.joints, now)
        if self.active:
            self._waiting, self._holding = (message.stamp, points), False

    def _hold_pose(self) -> None:
        self._points = [Point(self.time, self.arm.pose[None])]
        self._spline = Spline(self._points)
        self._start = self._cursor = self.time  # the cursor is the moment of the spline that it has reached
        self._commanded = Point(self.time, self.reference)
        self._waiting = None
        self._holding = True

    def _update(self, elapsed: int) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            self._take(*waiting)
        else:
            self._cursor += round(elapsed * self.scaling)
        due = self._cursor + (0 if self.rules is Rules.HUMBLE else self.period)
        if self.tolerance and not self._holding and (waiting or due < self._spline.end) and self._has_strayed():
            self.aborts += 1
            self._waiting, self._holding = (0, [Point(0, self.arm.pose[None])]), True
            return
        self._commanded = Point(self.time, self._spline.at(due))
        self.command = self._commanded.state[0]

    def _has_strayed(self) -> bool:
        return bool(np.abs(_wrapped(self.reference[0] - self.arm.pose, self._wraps)).max() > self.tolerance)

    def _take(self, stamp: int, points: list[Point]) -> None:
        if self.rules is Rules.NEWEST and len(self._points) > 1 and not self._holding:
            stamp, points = 0, self._blended(stamp, points)
        # The cursor goes back to the clock, whatever speed scaling had done to it.
        self._start, self._cursor = stamp or self.time, self.time
        self._points = [Point(self._start + offset, state) for offset, state in points]
        origin, first = self._origin(), self._points[0]
        # A first point that is not in the future gets no lead-in: the command steps onto the message's curve.
        self._spline = Spline([origin, *self._points] if first.time > origin.time else self._points)

    def _origin(self) -> Point:
        """Where the spline to the first point begins."""
        if not self.from_desired_state:
            time, state = self.time, padded(np.array([self.arm.pose, self.arm.velocity]))
        else:
            # The last command keeps the time of its own cycle from Jazzy on, though it was meant for this one.
            time, state = self.time if self.rules is Rules.HUMBLE else self._commanded.time, self._commanded.state
        if self._wraps:
            first = self._points[0].state[0]
            state = np.vstack([first - _wrapped(first - state[0], self._wraps), state[1:]])
        return Point(time, state)

    def _blended(self, stamp: int, points: list[Point]) -> list[Point]:
        """The old points until a future stamp, a bridge on the old curve, and the new points. Times count from now."""
        wait = round(max(stamp - self.time, 0) * self.scaling)
        kept = [Point(time - self._cursor, state) for time, state in self._points if 0 < time - self._cursor < wait]
        bridge = [Point(wait, self._spline.at(self._cursor + wait))] if points[0].time > 0 else []
        return [*kept, *bridge, *(Point(wait + offset, state) for offset, state in points)]


def _checked_points(message: Message, joints: Sequence[str], now: int) -> list[Point]:
    """In the controller's order of joints, and timed from the stamp. Raises `RejectedError`."""
    names, offsets = list(message.names), [int(offset) for offset in message.offsets]
    if sorted(names) != sorted(joints):
        raise RejectedError(f"it names the joints {names}, but the controller has {list(joints)}")
    if not offsets:
        raise RejectedError("it has no points")
    if message.stamp and message.stamp + offsets[-1] < now:
        raise RejectedError("its last point is in the past")
    if any(later <= earlier for earlier, later in pairwise(offsets)):
        raise RejectedError("time_from_start does not strictly increase")
    columns = [names.index(joint) for joint in joints]
    fields = (message.positions, message.velocities, message.accelerations)
    points = []
    for index, offset in enumerate(offsets):
        rows = [field[index] if len(field) else () for field in fields]
        while len(rows) > 1 and not len(rows[-1]):
            rows.pop()
        if any(len(row) != len(names) for row in rows):
            raise RejectedError("a point lacks a position, a velocity or an acceleration for some joint")
        points.append(Point(offset, np.array(rows, np.float64)[:, columns]))
    if not np.isfinite(np.vstack([point.state for point in points])).all():
        raise RejectedError("it holds NaN or infinity")
    if (np.abs(points[-1].state[1:2]) > _AT_REST).any():
        raise RejectedError("its last point is not at rest")
    return points


def _wrapped(angles: np.ndarray, columns: list[int]) -> np.ndarray:
    """With those columns brought to between -pi and pi."""
    if not columns:
        return angles
    angles = angles.copy()
    angles[columns] -= 2 * np.pi * np.round(angles[columns] / (2 * np.pi))
    return angles
