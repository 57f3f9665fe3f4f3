"""Goals for a gripper's action server, which moves at a speed of its own and stalls on what it holds."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.gate import Gate
from dpa_ros.control.link import Link
from dpa_ros.control.port import Answer, Port
from dpa_ros.control.readings import Reading
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.targets import Targets
from dpa_ros.util.clock import MILLISECOND

_GOAL_PERIOD = 100 * MILLISECOND  # each goal preempts the last, and some grippers halt for that
_REAL_CHANGE = 0.02  # of the stroke; a policy's noise is less
_REMEMBERED_ROWS = 256


class _Grip(NamedTuple):
    """What a stop left: the policy's target, and the stretch from the reading to the last goal."""

    target: np.ndarray
    low: float
    high: float


class GripperLink(Link):
    grips = True

    def __init__(self, robot: RobotConfig, controller: ControllerSettings, port: Port) -> None:
        self.columns, self._limits = robot.moved_by(controller)
        self._topic, self._threshold, self._port = controller.topic, controller.threshold, port
        self._gate = Gate(self._limits, port)
        self._least_change = _REAL_CHANGE * robot.stroke(controller.joints[0])
        self._targets: Targets | None = None
        self._goal: np.ndarray | None = None  # the newest of this motion
        self._sent_at = 0
        self._taken: deque[tuple[int, np.ndarray]] = deque(maxlen=_REMEMBERED_ROWS)  # that the goal stood for, and when
        self._reading = math.nan
        self._kept: _Grip | None = None

    def hear(self, reading: Reading, now: int) -> None:
        if not math.isnan(reading.pose[0]):
            self._reading = float(reading.pose[0])

    def obstacle(self, now: int) -> str:
        return "" if self._port.peer.listens else f"no gripper's action server is at {self._topic}"

    def follow(self, targets: Targets, now: int) -> None:
        self._targets = targets
        self.watch(now)

    def watch(self, now: int) -> None:
        if self._targets is None:
            return
        self._check_server()
        # The last goal's answer is not waited for: it may come seconds late, and the grasp would be as late.
        if self._goal is None:
            self._taken.clear()
        elif 0 <= now - self._sent_at < _GOAL_PERIOD:
            return
        # Row by row: a position between open and closed is one that the policy never asked for.
        goal = self._row(self._targets, now)
        self._taken.append((now, goal))
        if math.isfinite(self._threshold):
            goal = np.where(goal > self._threshold, self._limits.high, self._limits.low)
        if self._goal is None or abs(goal[0] - self._goal[0]) > self._least_change:
            self._gate.send_goal(goal)
            self._goal, self._sent_at = goal, now

    def brake(self, now: int) -> None:
        """The last goal stands. To cancel it would make the server hold where it is, and lose the grip."""
        if self._targets is not None and self._goal is not None:
            self._kept = _Grip(self._row(self._targets, now), *sorted([float(self._goal[0]), self._reading]))
        self._targets = self._goal = None

    def resting(self, reading: np.ndarray) -> np.ndarray:
        """Steps from the reading would let go of what it holds. If someone has moved it since, the reading counts."""
        kept, slack = self._kept, self._least_change
        return kept.target if kept and kept.low - slack <= reading[0] <= kept.high + slack else reading

    def commanded(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The policy's own rows, since it would not know a threshold's outcome as its action."""
        if self._targets is None:
            return None
        due = np.minimum(np.searchsorted(self._targets.times, times), len(self._targets.times) - 1)
        rows = np.clip(self._targets.positions[due], self._limits.low, self._limits.high)
        return rows, np.zeros_like(rows)

    def sent(self, times: np.ndarray, now: int) -> np.ndarray | None:
        """Its rows again, less those that came and went with no chance to become a goal."""
        if self._goal is None:
            return None
        taken_at, rows = zip(*self._taken, strict=True)
        return np.array(rows)[np.maximum(np.searchsorted(taken_at, times) - 1, 0)]

    def succeed(self, old: Link) -> None:
        self._kept = old._kept if isinstance(old, GripperLink) else None

    def forget(self) -> None:
        self._targets = self._goal = self._kept = None

    def _row(self, targets: Targets, now: int) -> np.ndarray:
        return np.clip(targets.approached(now), self._limits.low, self._limits.high)

    def _check_server(self) -> None:
        peer = self._port.peer
        if not peer.listens:
            trouble = "has gone; start its controller again"
        elif self._goal is not None and peer.answer is Answer.REJECTED:
            trouble = f"rejected a goal (the last was {self._goal[0]:.3g}); its log says why"
        elif self._goal is not None and peer.answer is Answer.OVERDUE:
            trouble = "does not answer; check that its controller is running"
        else:
            return
        raise Stop(Cause.CONTROLLER, f"the gripper's action server at {self._topic} {trouble}")
