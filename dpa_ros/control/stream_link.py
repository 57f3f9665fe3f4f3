"""A curve as single points, for a forward or Cartesian controller, which goes at once to whatever it is sent."""

from __future__ import annotations

import logging
from collections import deque

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.curve import Curve
from dpa_ros.control.gate import SHORTEST_SEGMENT
from dpa_ros.control.link import LimitedLink
from dpa_ros.control.port import Command, Port
from dpa_ros.control.readings import Reading
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.targets import Targets
from dpa_ros.control.witness import Verdict, Witness
from dpa_ros.util.clock import MILLISECOND, nanoseconds

logger = logging.getLogger(__name__)

_SIMULATED_TICK = 35 * MILLISECOND  # a simulator may step no faster than its cameras
_LAST_POINT_COPIES = 5
_RETOLD_TIMES = 10 * MILLISECOND * np.arange(-200, 10)  # from now, as far back as a witness looks


class StreamLink(LimitedLink):
    def __init__(self, robot: RobotConfig, controller: ControllerSettings, port: Port) -> None:
        super().__init__(robot, controller, port)
        self._period = nanoseconds(1 / robot.settings.stream_rate)
        self._longest_gap = max(2 * self._period, _SIMULATED_TICK * robot.settings.use_sim_time)
        self._source = "measured poses" if controller.pose else "joint states"
        self._curve: Curve | None = None
        self._witness: Witness  # of the motion that `_curve` is
        self._began = self._cursor = 0  # the cursor is when the last point was sent
        self._pauses: deque[tuple[int, int]] = deque()  # when each recent one began, and its length
        self._is_braking = self._is_leashed = False
        self._copies_left = 0

    @property
    def _is_sending(self) -> bool:
        return self._curve is not None and self._copies_left > 0

    @property
    def is_at_rest(self) -> bool:
        return self._curve is None and self._readings.is_still()

    def obstacle(self, now: int) -> str:
        if not self._port.peer.listens:
            return f"no controller listens to {self._topic}"
        if not self._readings.is_arriving:
            return f"the {self._source} for {self._topic} have paused"
        return ""

    def hear(self, reading: Reading, now: int) -> None:
        readings = self._readings
        readings.add(reading, now)
        if self._curve is not None and not self._is_sending and readings.is_arriving and readings.is_still():
            self._left = self._curve.rest, self._limits.nearest_turn(readings.pose, self._curve.rest)
            self._curve = None

    def watch(self, now: int) -> None:
        if self._curve is None or self._is_braking:
            return self._start(now)
        if not self._port.peer.listens:  # whichever listens next would leap to where the points had got to
            raise Stop(Cause.CONTROLLER, f"the controller of {self._topic} has gone; see its manager's log")
        if not self._readings.is_arriving:
            # Across a broken link the points would run on unheard, and the first to arrive would be a leap.
            return self._plan_brake()
        self._allow_for_pause(now)
        witness, was_warned = self._witness, self._witness.should_have_moved
        witness.judge([self._as_sent(now)], now)
        if witness.verdict is Verdict.STALLED and not self._is_gripper:
            witness.check(self._topic)
        if witness.should_have_moved and not was_warned:
            logger.warning("Nothing moves on %s, so its command stays near the reading", self._topic)
        if self._is_leashed and witness.has_moved:
            self._plan()

    def follow(self, targets: Targets, now: int) -> None:
        self._targets = targets
        if self._curve is None:
            self._start(now)
        elif not self._is_braking:
            self._plan()

    def brake(self, now: int) -> None:
        self._targets = None
        if self._curve is not None and not self._is_braking:
            self._plan_brake()

    def stream(self, now: int) -> None:
        """Call it at the stream's rate."""
        if self._curve is None or not self._is_sending or now - self._cursor < self._period // 2:
            return
        self._allow_for_pause(now)
        elapsed, self._cursor = now - self._cursor, now
        last, point = self._curve.position(np.array([now - elapsed, now]))
        if self._is_braking and now >= self._curve.end:
            # A controller that is not listening now may be soon, and would leap to a repeat.
            is_heard = self._readings.is_arriving and self._witness.verdict is not Verdict.STALLED
            self._copies_left = self._copies_left - 1 if is_heard else 0
        self._gate.send_point(point, last, elapsed)

    def commanded(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._curve is None:
            return None
        position, velocity, _ = self._curve.at(self._on_curve(times))
        return self._limits.normalised(position), velocity

    def sent(self, times: np.ndarray, now: int) -> np.ndarray | None:
        """Through a pause the last point stood, though the curve may not have been delayed for it yet."""
        return super().sent(times - np.clip(times - self._cursor, 0, self._pause(now)), now)

    def clock_jumped(self, jump: int, now: int) -> None:
        self._readings.clear()
        self._pauses.clear()
        if self._curve is not None:
            self._curve, self._cursor = self._curve.delayed(jump), self._cursor + jump

    def forget(self) -> None:
        self._curve = self._targets = self._left = None
        self._readings.clear()

    def let_go(self, point: np.ndarray | None) -> None:
        self._curve = self._targets = self._left = None
        if point is not None and self._readings.is_arriving:
            self._left = point, self._limits.nearest_turn(self._readings.pose, point)

    @property
    def is_commanding(self) -> bool:
        return self._curve is not None

    def _pause(self, now: int) -> int:
        """By how much the next point is overdue."""
        return max(now - self._cursor - self._longest_gap, 0)

    def _allow_for_pause(self, now: int) -> None:
        """After a pause the curve goes on from where it was, late, and no point is a long step."""
        assert self._curve is not None
        if pause := self._pause(now):
            self._pauses.append((self._cursor, pause))
            self._curve, self._cursor = self._curve.delayed(pause), self._cursor + pause
        while self._pauses and sum(self._pauses[0]) < now + _RETOLD_TIMES[0]:
            self._pauses.popleft()

    def _on_curve(self, times: int | np.ndarray) -> int | np.ndarray:
        """Where the curve now has what was sent at `times`. A pause delays all of it, its past too."""
        if not self._pauses:
            return times
        starts, lengths = np.array(self._pauses).T
        return times + np.clip(starts + lengths - np.asarray(times)[..., None], 0, lengths).sum(axis=-1)

    def _as_sent(self, now: int) -> Curve:
        assert self._curve is not None
        if not self._pauses:
            return self._curve
        first, second = (now + _RETOLD_TIMES[:2]).tolist()
        return Curve(first, second - first, self._curve.position(self._on_curve(now + _RETOLD_TIMES)))

    def _start(self, now: int) -> None:
        if self._targets is not None and now < self._targets.end and not self.obstacle(now) and self.is_at_rest:
            place, _ = self._resting_place()
            self._witness = Witness(
                self._limits, self._readings, place, self._robot_lead(), is_gripper=self._is_gripper
            )
            self._curve, self._began, self._cursor = Curve.resting(place, now, self._limiter.spacing), now, now
            self._is_braking, self._copies_left = False, _LAST_POINT_COPIES
            self._pauses.clear()
            self._plan()

    def _plan(self) -> None:
        assert self._curve is not None and self._targets is not None
        targets = self._targets
        # Nothing else tells that a forward controller is active, and one that wakes later goes to the newest point.
        self._is_leashed = not self._witness.has_moved
        if self._is_leashed:
            positions = self._limits.leashed(targets.positions, self._witness.place)
            targets = Targets.through(targets.stamp, targets.times, positions, targets.velocities[0])
        self._adopt(self._limiter.follow(self._curve, self._cursor, targets, self._began))

    def _plan_brake(self) -> None:
        assert self._curve is not None
        self._is_braking = True
        self._adopt(self._limiter.brake(self._curve, self._cursor))

    def _adopt(self, curve: Curve) -> None:
        assert self._curve is not None
        times = curve.knots(self._cursor - curve.spacing + 1, max(curve.end, self._cursor + SHORTEST_SEGMENT))
        # The stamp of 1 only keeps it from meaning "on arrival".
        self._gate.check(Command(1, times - 1, *curve.at(times)), self._cursor, self._curve.at(self._cursor))
        self._curve = curve
