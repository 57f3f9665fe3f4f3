"""Splines as messages to a trajectory controller, in the form that its contract asks for.

A message with a *lead-in*, a first point that is not in the future, puts the controller on its spline in one cycle.
That is seamless only if the controller is there already, so it is for one whose reported reference shows that. Any
other message has its first point in the future, and the controller's own spline joins it.

A controller joins points that have accelerations by quintics, which between neighbouring knots are the spline itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from dpa_ros.control.outputs.base import SplineOutput
from dpa_ros.control.outputs.contracts import leads_in, unmet_contract
from dpa_ros.control.outputs.publisher import Replacement, Trajectory
from dpa_ros.control.outputs.tracking import TrackingMonitor
from dpa_ros.control.spline import Spline
from dpa_ros.control.status import Cause, Restart, Stop
from dpa_ros.control.validator import SHORTEST_SEGMENT
from dpa_ros.control.waypoints import Plan
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

LIFESPAN = 500 * MILLISECOND  # after which a message is dropped on its way, so that it is lost and not late
_COPIES = 3  # controllers listen best-effort
_REPEAT_TIME = 150 * MILLISECOND  # for a message that the reference shows no sign of
_JOINING_TIME = 100 * MILLISECOND  # long enough to absorb a small error in where the controller is, or when
_FIRST_TAKEOVER = 250 * MILLISECOND  # of a start from the reading, which the command may be a little away from
_OWN_SPLINE_SPEED = 0.92  # of the limit, since a controller's own spline cuts corners and makes up for lateness
_STALLS = 10  # in a row, after which a late brake is better than none
_STANDSTILL = 0.05  # of speed scaling


class TrajectoryOutput(SplineOutput):
    def __init__(self, buffer: ObservationBuffer, clock: Callable[[], int]) -> None:
        super().__init__(buffer, clock)
        self._tracking = TrackingMonitor()
        self._plan: Plan | None = None
        self._is_owed = False  # the controller has not been sent the plan, or the brake
        self._by_arrival = False  # the clocks are in doubt
        self._lead = self._first_takeover = self._sent_at = self._stalls = 0
        self._progress = 0, 0  # when the cursor was last seen to advance, and to where
        self._on_spline_at = self._last_point = 0  # the latter is when the last message ends

    @property
    def slip(self) -> int:  # type: ignore[override]
        return self._tracking.slip

    @property
    def rate(self) -> float:  # type: ignore[override]
        return max(self._tracking.rate, _STANDSTILL) if self._spline is not None else 1.0

    @property
    def speed_share(self) -> float:  # type: ignore[override]
        return _OWN_SPLINE_SPEED if self.is_controller and not self._leads_in else 1.0

    @property
    def is_at_rest(self) -> bool:
        if self._spline is None and self._has_state:
            return not self._tracking.step(self._limits)[0].any()
        return super().is_at_rest

    def obstacle(self, now: int) -> str:
        info, topic = self.publisher.info, self.controller.topic
        if not self.is_controller:
            return ""
        if problem := unmet_contract(self.controller, info):
            return problem
        if info.has_state and not self._tracking.is_fresh(now):
            return f"the controller of {topic} publishes no controller_state; activate it"
        return ""

    def resting(self, reading: np.ndarray) -> np.ndarray:
        return self._tracking.reference.position if self._has_state else super().resting(reading)

    def commanded(self, times: int | np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray] | None:
        if self._has_state and not self._tracking.is_on_spline:
            position, velocity, _ = (np.tile(row, (*np.shape(times), 1)) for row in self._tracking.reference)
            return position, velocity
        return super().commanded(times, now)

    def read(self, now: int) -> None:
        tracking = self._tracking
        if (state := self.publisher.take_state()) is None:
            return
        tracking.add(state, now)
        if self._spline is not None and self._has_state:
            tracking.locate(self._spline, self._limits, self._limits.tolerance * (0.1 if self._leads_in else 4))
            if tracking.is_on_spline:
                self._on_spline_at = now
            if state.stamp - tracking.slip > self._progress[1] + self._spline.spacing // 2:
                self._progress = now, state.stamp - tracking.slip

    def update(self, now: int) -> None:
        if self._spline is None:
            if self.publisher.info.is_active is False:  # it will start again from the arm, not from our last command
                self._left_at = None
            return
        if not self._is_braking:
            self._check_controller(now)
        elif not self._is_owed and self._has_come_to_rest(self._spline, now):
            return self.yield_control(None if self.publisher.info.is_active is False else self._spline.rest)
        if self._is_owed or (self._is_unheeded and now - self._sent_at > _REPEAT_TIME):
            self._send(now)

    def follow(self, plan: Plan, now: int) -> None:
        if self._spline is None:
            self._begin(now)
        self._plan = plan.retimed(self._time(now) - now)
        self._send(now)

    def brake(self, now: int) -> None:
        if self._spline is not None and not self._is_braking:
            self._plan, self._is_braking = None, True
            self._send(now)

    def yield_control(self, point: np.ndarray | None = None) -> None:
        super().yield_control(point)
        self._plan, self._by_arrival, self._first_takeover = None, False, 0
        self._tracking.restart()

    def clock_jumped(self, jump: int, now: int) -> None:
        """Whether the controller's clock jumped too is unknown, so the brake goes by its arrival."""
        if self._spline is not None:
            self._spline = self._spline.delayed(now - self._time(now - jump))
            self._by_arrival, self._lead, self._first_takeover = True, 0, 0
        self._tracking = TrackingMonitor()

    def fixed_until(self, now: int) -> int:
        if self._spline is None and self._is_unplaced:
            return now + _FIRST_TAKEOVER + self._limiter.spacing
        return super().fixed_until(now)

    @property
    def is_controller(self) -> bool:
        """Anything may listen to `action_chunk` or to the shadow, or nothing, so they get plain chunks."""
        info = self.publisher.info
        is_named = bool(self._settings.controllers) and not self._settings.shadow
        return is_named or info.has_state or info.replacement is not Replacement.UNKNOWN

    @property
    def _has_state(self) -> bool:
        return self.publisher.info.has_state and self._tracking.state is not None and not self._by_arrival

    @property
    def _leads_in(self) -> bool:
        return leads_in(self.controller, self.publisher.info)

    @property
    def _is_unplaced(self) -> bool:
        """Whether only the controller knows where its command is."""
        return self.is_controller and not self._has_state and self._left_at is None

    @property
    def _is_unheeded(self) -> bool:
        """Whether the reference shows no sign of the last message: it is elsewhere, or it has not set out."""
        if not self._has_state:
            return False
        has_not_set_out = self.rate <= _STANDSTILL and not self._tracking.reference.velocity.any()
        return has_not_set_out or not self._tracking.is_on_spline

    @property
    def _timeout(self) -> int:
        return nanoseconds(self._settings.input_timeout)

    def _time(self, now: int) -> int:
        return self._tracking.cursor(now) if self._has_state else now + self._lead - self.slip

    def _takeover(self, time: int) -> int:
        """Until then a new spline is the old one, so that it does not matter when its message arrives."""
        return max(time + nanoseconds(self._settings.max_command_delay), self._first_takeover)

    def _begin(self, now: int) -> None:
        self._lead = self._buffer.clock_lead if self.is_controller else 0
        time = self._time(now)
        self._first_takeover = time + _FIRST_TAKEOVER if self._is_unplaced else 0
        self._continued(time)
        self._progress, self._on_spline_at = (now, time), now

    def _check_controller(self, now: int) -> None:
        tracking, info, topic = self._tracking, self.publisher.info, self.controller.topic
        if self.is_controller and (info.is_active is False or not info.listens):
            raise Stop(Cause.CONTROLLER, self.obstacle(now))
        if not self._has_state:
            return
        if (age := tracking.age(now)) > self._timeout:
            raise Stop(
                Cause.CONTROLLER,
                f"the controller of {topic} has been silent for {age / SECOND:.2f} s; check that it is still active",
            )
        if not tracking.is_on_spline:
            step, seconds = tracking.step(self._limits)
            has_jumped = (step > self._limits.speed * seconds + self._limits.tolerance).any()
            if has_jumped and not tracking.reference.velocity.any():
                raise Stop(Cause.CONTROLLER, f"the controller of {topic} has aborted, and holds the arm; see its log")
            if now - self._on_spline_at > LIFESPAN:
                raise Restart(f"the controller of {topic} has missed a trajectory")
        elif now - self._progress[0] > nanoseconds(self._settings.stall_timeout):
            raise Stop(
                Cause.CONTROLLER,
                f"the controller of {topic} stands still; raise its speed scaling, or see in its log why it takes no "
                "trajectory",
            )

    def _has_come_to_rest(self, spline: Spline, now: int) -> bool:
        if not self._has_state or self._tracking.age(now) > self._timeout:
            return self._time(now) >= self._last_point + nanoseconds(self._settings.max_clock_skew) * self.is_controller
        return self._tracking.is_on_spline and self._time(now) - self._tracking.age(now) >= spline.end

    def _send(self, now: int) -> None:
        """The plan or the brake. What is not sent now is owed."""
        tracking, old, time, self._is_owed = self._tracking, self._spline, self._time(now), True
        assert old is not None
        if self._plan is not None:
            if self._has_state and not (tracking.is_on_spline and tracking.is_fresh(now)):
                return  # a message may still be on its way, or it may have been restarted: a lead-in would be a step
            spline = self._limiter.follow(old, self._takeover(time), self._plan.path, self.speed_share)
        else:
            if self._has_state and self.rate <= _STANDSTILL:
                old = Spline.resting(tracking.reference.position, time, old.spacing)
            elif self._has_state and not tracking.is_on_spline:
                reported = time - round(tracking.rate * tracking.age(now))
                old = Spline.through(tracking.reference, reported, old.spacing, self._takeover(time))
            spline = self._limiter.brake(old, self._takeover(time))
        message = self._message(spline, old, time, now)
        delay = nanoseconds(self._settings.max_command_delay)
        for _ in range(_COPIES if self.is_controller or self._is_braking else 1):
            # If the node has stalled since `now`, the message would arrive after its takeover.
            if self._clock() - now <= delay * 3 // 5 or (self._is_braking and self._stalls >= _STALLS):
                self.publisher.send(message)
                self._spline, self._sent_at, self._is_owed = spline, now, False
        self._stalls = self._stalls + 1 if self._is_owed else 0
        if self._stalls >= _STALLS and not self._is_braking:
            cure = "give it more processor time, or raise max_command_delay"
            raise Stop(Cause.LATE, f"the node is too slow to make a trajectory in time; {cure}")

    def _message(self, spline: Spline, old: Spline, time: int, now: int) -> Trajectory:
        """The first that the validator passes."""
        refusal, current = None, old.at(time)
        delay = now + (self._tracking.lead if self._has_state else self._lead) - time  # from the spline to the clock
        for times in self._choices(spline, time):
            positions, velocities, accelerations = spline.at(times)
            positions[-1], velocities[-1], accelerations[-1] = spline.rest, 0, 0
            stamp = time + delay if self.is_controller or self._plan is None else self._plan.stamp
            stamp = max(min(stamp, int(times[0]) + delay), 1)
            message = Trajectory(stamp, times + delay - stamp, positions, velocities, accelerations)
            if self._by_arrival or self.publisher.info.replacement is Replacement.REPLAYS:
                message = replace(message, stamp=0, offsets=times - time)
            try:
                self._validator.check(message, time + delay, current)
            except Stop as error:
                refusal = error
            else:
                self._last_point = int(times[-1])
                return message
        assert refusal is not None
        raise refusal

    def _choices(self, spline: Spline, time: int) -> Iterator[np.ndarray]:
        """The times of a message's points, best first."""
        end = max(spline.end, time + _JOINING_TIME)  # so that it is not wholly past when it arrives
        if self._leads_in and self._by_arrival:
            times = spline.knots(time + 1, end)
            yield np.append([time, max(times[0], time + SHORTEST_SEGMENT)], times[1:])
        elif self._leads_in:
            yield spline.knots(time - spline.spacing, end)
        elif self.is_controller or self._plan is None:
            ahead = max(self._joining_time(spline, time), self._first_takeover - time)
            for lead in (ahead, ahead + spline.spacing, ahead // 2):
                yield spline.knots(time + lead, spline.end)
        elif len(rows := np.unique((due := self._plan.rows.times[1:])[due >= time + SHORTEST_SEGMENT])):
            yield rows  # as a listener to `action_chunk` expects, where the limits allow it
            yield np.append(rows, spline.knots(rows[-1] + SHORTEST_SEGMENT, spline.end))
        yield spline.knots(time + SHORTEST_SEGMENT, spline.end)

    def _joining_time(self, spline: Spline, time: int) -> int:
        """With no state the controller may be behind unseen, so it gets longer, but not so long as to overshoot."""
        usual = max(_JOINING_TIME, 2 * nanoseconds(self._settings.max_command_delay))
        if self._has_state:
            return usual
        if spline.end > time:
            return max(usual, min(2 * usual, spline.end - time))
        # At rest any time will do, so it gets enough to come from as far back as the arm.
        gaps = np.nan_to_num(self._limits.distance(spline.rest, self._reading)) * ~self._limits.grips
        return max(usual, nanoseconds(2 * float((gaps / self._limits.speed).max())))
