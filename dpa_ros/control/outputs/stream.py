"""A spline as single points, for a controller that takes each at once: a forward or Cartesian one, or a base's."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.base import SplineOutput
from dpa_ros.control.outputs.contracts import unmet_contract
from dpa_ros.control.outputs.publisher import Publisher, Trajectory
from dpa_ros.control.spline import Spline
from dpa_ros.control.status import Cause, Stop
from dpa_ros.control.validator import SHORTEST_SEGMENT
from dpa_ros.control.waypoints import Plan
from dpa_ros.util.clock import MILLISECOND, nanoseconds

_SIMULATED_TICK = 35 * MILLISECOND  # a simulator may step no faster than its cameras
_LAST_POINT_COPIES = 5
_DELIVERY_TIME = 500 * MILLISECOND  # nothing confirms a point, and a busy listener may have dozens queued


class StreamOutput(SplineOutput):
    _sent_at = 0  # the last point's time on the spline
    _copies_left = 0
    delivered_at = 0  # by when its last point has been taken

    def configure(self, robot: RobotConfig, controller: ControllerSettings, publisher: Publisher) -> None:
        super().configure(robot, controller, publisher)
        self._period = nanoseconds(1 / robot.settings.stream_rate)
        self._longest_gap = max(2 * self._period, _SIMULATED_TICK * robot.settings.use_sim_time)

    def obstacle(self, now: int) -> str:
        return unmet_contract(self.controller, self.publisher.info)

    def read(self, now: int) -> None:
        if self._spline is not None:  # after a pause it goes on from where it was, so no point is a long step
            self.slip += max(now - self.slip - self._sent_at - self._longest_gap, 0)

    def update(self, now: int) -> None:
        info = self.publisher.info
        if info.is_active is False or (self._spline is not None and not info.listens):
            # It will start again from where the arm then is, and would leap to any further point.
            was_following = self._spline is not None and not self._is_braking
            self.yield_control()
            if was_following:
                raise Stop(Cause.CONTROLLER, self.obstacle(now))

    def follow(self, plan: Plan, now: int) -> None:
        time = self._time(now)
        if self._spline is None:
            self._sent_at = time
        self._adopt(self._limiter.follow(self._continued(time), time, plan.retimed(time - now).path), time)

    def brake(self, now: int) -> None:
        if self._spline is not None and not self._is_braking:
            self._is_braking, self._copies_left = True, _LAST_POINT_COPIES
            self._adopt(self._limiter.brake(self._spline, self._time(now)), self._time(now))

    def stream(self, now: int) -> None:
        """Call it at the stream's rate."""
        self.read(now)
        spline, time = self._spline, self._time(now)
        if spline is None or time - self._sent_at < self._period // 2:
            return
        self._sent_at, self.delivered_at = time, now + _DELIVERY_TIME
        self._send(spline, time)
        if self._is_braking and time >= spline.end:
            self._copies_left -= 1
            if self._copies_left <= 0:
                self.yield_control(self._limits.normalised(spline.rest))

    def clock_jumped(self, jump: int, now: int) -> None:
        self.delivered_at += jump
        if self._spline is not None:
            self._spline, self._sent_at = self._spline.delayed(jump), self._sent_at + jump

    def _time(self, now: int) -> int:
        return now - self.slip

    def _send(self, spline: Spline, time: int) -> None:
        self.publisher.send_point(self._limits.normalised(spline.position(time)))

    def _adopt(self, spline: Spline, time: int) -> None:
        assert self._spline is not None
        times = spline.knots(time - spline.spacing + 1, max(spline.end, time + SHORTEST_SEGMENT))
        # The stamp of 1 only keeps it from meaning "on arrival".
        self._validator.check(Trajectory(1, times - 1, *spline.at(times)), time, self._spline.at(time))
        self._spline = spline


class VelocityOutput(StreamOutput):
    """Streams the spline's velocity. Its controller goes on with the last one, so that one must be zero."""

    def read(self, now: int) -> None:
        """No time is lost in a pause of the stream, since the robot has driven on."""

    def follow(self, plan: Plan, now: int) -> None:
        """A base that is out of step with the plan is taken to be on it, since to make that up would be a lurch."""
        if (spline := self._spline) is not None:
            last_kept = spline.points.take(spline.index_from(now) + 1, axis=0, mode="clip")
            gap = plan.path.linear(self.fixed_until(now)) - last_kept
            self._spline = replace(spline, points=spline.points + self._limits.open_loop * gap)
        super().follow(plan, now)

    def resting(self, reading: np.ndarray) -> np.ndarray:
        return reading

    def yield_control(self, point: np.ndarray | None = None) -> None:
        if self._spline is not None:
            self.publisher.send_point(np.zeros(len(self.columns)))
        super().yield_control()

    def _send(self, spline: Spline, time: int) -> None:
        self.publisher.send_point(spline.at(time).velocity)
