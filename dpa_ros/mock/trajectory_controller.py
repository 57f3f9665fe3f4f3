"""A mock of joint_trajectory_controller, written from its rules.

It is stricter than the real one only where that would follow a command into harm: NaN, accelerations without
velocities, and (on Humble) a last point that is not at rest.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dpa_ros.mock.controllers import CYCLE, Controller, RejectedError
from dpa_ros.mock.hardware import Arm, wrapped
from dpa_ros.util.clock import SECOND

_AT_REST = float(np.finfo(np.float32).eps)

Rows = Sequence[Sequence[float]] | np.ndarray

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


class Rules(Enum):
    """Which joint_trajectory_controller is played."""

    HUMBLE = "humble"  # skips a message's past part, and commands its reference
    JAZZY = "jazzy"  # likewise, but commands the point one cycle after its reference; up to release 6.9
    NEWEST = "newest"  # `allow_trajectory_replacement`: a replacement plays from its start, joined to the reference


@dataclass(frozen=True)
class TrajectoryMessage:
    """A JointTrajectory. Point i is due `offsets[i]` after `stamp`, and a stamp of zero means now."""

    names: Sequence[str]
    stamp: int
    offsets: Sequence[int] | np.ndarray
    positions: Rows
    velocities: Rows = ()  # empty, or a row for each point; a row may be empty
    accelerations: Rows = ()


class Point(NamedTuple):
    time: int
    state: np.ndarray  # a column for each joint; rows of positions, then velocities and accelerations where given


class _Spline:
    """Lines, cubics or quintics, by what both ends of each segment give. From its last point on, it stays there."""

    def __init__(self, points: Sequence[Point], interpolates: bool = True) -> None:
        self.points, self._interpolates = points, interpolates
        self.end = points[-1].time
        self._times = [point.time for point in points]
        self._segments: dict[int, np.ndarray] = {}
        self._last = _padded(points[-1].state)

    def at(self, time: int) -> np.ndarray:
        """Rows of positions, velocities and accelerations."""
        if time >= self.end:
            return self._last
        index = max(bisect_right(self._times, time) - 1, 0)
        if not self._interpolates:
            return _padded(self.points[index + 1].state)
        if index not in self._segments:
            self._segments[index] = _coefficients(self.points[index], self.points[index + 1])
        start, end = self._times[index], self._times[index + 1]
        u = max(time - start, 0) / (end - start)
        return np.dot((1.0, u, u * u, u**3, u**4, u**5), self._segments[index]).reshape(3, -1)


class TrajectoryController(Controller):
    """joint_trajectory_controller. Set `scaling` at any time, as a teach pendant's slider would.

    `from_desired_state` is its `interpolate_from_desired_state` (on Humble, `open_loop_control`), `tolerance` its
    `constraints.<joint>.trajectory` (0 for none), and `wraps` the joints that its URDF calls continuous. With
    `interpolates` off it has `interpolation_method: none`, and with `reports_scaling` off it is Universal Robots'.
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
        reports_scaling: bool = True,
        interpolates: bool = True,
    ) -> None:
        super().__init__(arm, now, period)
        self.rules, self.from_desired_state, self.tolerance = rules, from_desired_state, tolerance
        self.scaling, self.reports_scaling, self.interpolates = scaling, reports_scaling, interpolates
        self.aborts = 0
        self.has_goal = False  # of its action server
        self.goals_replaced = 0  # by a message on its topic
        self._waiting: tuple[int, list[Point]] | None  # a stamp and its points, for the next cycle
        self._wraps = [index for index, joint in enumerate(arm.joints) if joint in wraps]
        self._hold()

    @property
    def reference(self) -> np.ndarray:
        """Rows of positions, velocities and accelerations, as `controller_state` gives them for the last cycle."""
        return self._spline.at(self._cursor)

    @property
    def time_from_start(self) -> int:
        """That of `reference`. Universal Robots' controller on Humble leaves it out."""
        return 0 if self.rules is Rules.HUMBLE and not self.reports_scaling else self._cursor - self._start

    @property
    def elapsed(self) -> int:
        """The `time_from_start` of its feedback: by the clock, since the stamp of the trajectory that it plays."""
        return self.time - self._start

    @property
    def reported_scaling(self) -> float | None:
        """Its `speed_scaling_factor`, which Humble's message lacks."""
        return None if self.rules is Rules.HUMBLE else self.scaling if self.reports_scaling else 1.0

    def activate(self) -> None:
        super().activate()
        self._hold()

    def receive(self, message: TrajectoryMessage, now: int, as_goal: bool = False) -> None:
        """The next cycle takes the newest. One that comes while the controller is inactive is dropped.

        A goal lasts until a trajectory has been played to its end: its own, or the one that replaced it.
        """
        points = _checked_points(message, self.arm.joints, now)
        if self.active:
            self._waiting, self._holding = (message.stamp, points), False
            self.goals_replaced += self.has_goal and not as_goal
            self.has_goal |= as_goal

    def _hold(self) -> None:
        self._points = [Point(self.time, self.arm.positions[None])]
        self._spline = _Spline(self._points)
        self._start = self._cursor = self.time  # the cursor is the time in the spline that it has reached
        self._commanded = Point(self.time, self.reference)
        self._waiting = None
        self._holding, self.has_goal = True, False

    def _update(self, elapsed: int) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            self._take(*waiting)
        else:
            self._cursor += round(elapsed * self.scaling)
        due = self._cursor + (0 if self.rules is Rules.HUMBLE else self.period)
        if self.tolerance and not self._holding and (waiting or due < self._spline.end) and self._has_strayed():
            self.aborts, self.has_goal = self.aborts + 1, False
            self._waiting, self._holding = (0, [Point(0, self.arm.positions[None])]), True
            return
        self._commanded = Point(self.time, self._spline.at(due))
        self.command = self._commanded.state[0]
        self.has_goal &= due < self._spline.end

    def _has_strayed(self) -> bool:
        return bool(np.abs(wrapped(self.reference[0] - self.arm.positions, self._wraps)).max() > self.tolerance)

    def _take(self, stamp: int, points: list[Point]) -> None:
        if self.rules is Rules.NEWEST and len(self._points) > 1 and not self._holding:
            stamp, points = 0, self._blended(stamp, points)
        # The cursor goes back to the clock, whatever speed scaling had done to it.
        self._start, self._cursor = stamp or self.time, self.time
        self._points = [Point(self._start + offset, state) for offset, state in points]
        origin, first = self._origin(), self._points[0]
        # A first point that is not in the future gets no lead-in: the command steps onto the message's spline.
        points = [origin, *self._points] if first.time > origin.time else self._points
        self._spline = _Spline(points, self.interpolates)

    def _origin(self) -> Point:
        """Where the spline to the first point begins."""
        if not self.from_desired_state:
            time, state = self.time, _padded(np.array([self.arm.positions, self.arm.velocity]))
        else:
            # The last command keeps the time of its own cycle from Jazzy on, though it was meant for this one.
            time, state = self.time if self.rules is Rules.HUMBLE else self._commanded.time, self._commanded.state
        if self._wraps:
            first = self._points[0].state[0]
            state = np.vstack([first - wrapped(first - state[0], self._wraps), state[1:]])
        return Point(time, state)

    def _blended(self, stamp: int, points: list[Point]) -> list[Point]:
        """The old points until a future stamp, a bridge on the old spline, and the new points. Times count from now."""
        wait = round(max(stamp - self.time, 0) * self.scaling)
        kept = [Point(time - self._cursor, state) for time, state in self._points if 0 < time - self._cursor < wait]
        bridge = [Point(wait, self._spline.at(self._cursor + wait))] if points[0].time > 0 else []
        return [*kept, *bridge, *(Point(wait + offset, state) for offset, state in points)]


def _checked_points(message: TrajectoryMessage, joints: Sequence[str], now: int) -> list[Point]:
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


def _padded(state: np.ndarray) -> np.ndarray:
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
