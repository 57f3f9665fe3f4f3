"""Gets a trajectory controller onto each new curve, and never assumes that it is on the last one.

A message with a lead-in, a first point that is not in the future, puts the controller on its curve in one cycle.
That is seamless if the controller is where the link believes, and a leap if not. So the link sends only on evidence:
the controller's reports where there are any, and otherwise the readings. Without it the link sends nothing, which is
always within the limits, since every curve ends at rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.belief import Belief, MeasuredBelief, ReportedBelief
from dpa_ros.control.curve import Curve
from dpa_ros.control.link import LimitedLink
from dpa_ros.control.messenger import FIRST_TAKEOVER, Messenger
from dpa_ros.control.port import FULL_SPEED, STANDSTILL, Joining, Port
from dpa_ros.control.readings import Reading
from dpa_ros.control.reports import Reports, Sent
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.targets import Targets
from dpa_ros.control.witness import Verdict, Witness
from dpa_ros.util.clock import MILLISECOND, nanoseconds

_COPIES_AT_ONCE = 3
_LATER_CHUNK_COPIES, _LATER_COPIES = 1, 3  # the latter of a motion's first message, and of a brake
_LATE_STAMPS = 15 * MILLISECOND
_OWN_SPLINE_SPEED = 0.92  # of the limit, since a controller's own spline cuts corners and makes up for lateness


@dataclass
class _Run:
    """One motion, from rest to rest."""

    belief: Belief
    messenger: Messenger
    began: int
    clock_lead: int  # by which the controller's clock may be ahead of the curves'
    copies_left: int = 0
    copies_until: int = 0

    @property
    def witness(self) -> Witness | None:
        return self.belief.witness if isinstance(self.belief, MeasuredBelief) else None


class TrajectoryLink(LimitedLink):
    def __init__(self, robot: RobotConfig, controller: ControllerSettings, port: Port) -> None:
        super().__init__(robot, controller, port)
        self._robot, self._may_lead_in = robot, controller.lead_in
        # Anything may listen to `action_chunk` or to the shadow, or nothing, so they get plain chunks and no demands.
        self._is_named = bool(robot.settings.controllers) and not robot.settings.shadow
        self._delay = nanoseconds(robot.settings.max_command_delay)
        self._reports = Reports(self._limits)
        self._run: _Run | None = None
        self._is_owed = False  # the controller has not been sent what the loop wants

    @property
    def is_at_rest(self) -> bool:
        if self._run is not None:
            return False
        return self._reports.is_still() if self._port.peer.reports else self._is_loose or self._readings.is_still()

    @property
    def stamp_lead(self) -> int:
        return self._run.belief.stamp_lead if self._run else 0

    def obstacle(self, now: int) -> str:
        peer, reports = self._port.peer, self._reports
        if self._is_named and not peer.listens:
            return f"no controller listens to {self._topic}"
        if not self._readings.is_arriving:
            return f"the joint states for {self._topic} have paused"
        if not peer.reports:
            return ""
        if not reports.is_fresh(now):
            return f"the controller of {self._topic} publishes no controller_state; activate it"
        return self._scaling_problem() or self._limits.tracking_problem(self._readings.pose, reports.newest.reference)

    def hear(self, reading: Reading, now: int) -> None:
        self._readings.add(reading, now)
        if (report := self._port.take_report()) is not None:
            self._reports.add(report, now)
        if self._run is not None:
            self._run.belief.hear(now)

    def watch(self, now: int) -> None:
        if self._run is not None:
            self._review(self._run, now)
        if self._targets is not None and self._run is not None and not self._is_loose:
            self._run.belief.check(now)
            if self._run.witness is None and (problem := self._scaling_problem()):
                raise Stop(Cause.CONTROLLER, problem)
        self._pursue(now)

    def follow(self, targets: Targets, now: int) -> None:
        if self._run is not None and self._is_loose and (self._settings.shadow or self._run.belief.has_lost_track):
            self._run = None
        self._targets, self._is_owed = targets, True
        self._pursue(now)

    def brake(self, now: int) -> None:
        if self._targets is not None:
            self._targets, self._is_owed = None, True
            self._pursue(now)

    def commanded(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._run is None or (belief := self._run.belief).has_lost_track:
            return None
        return belief.curve.at(times + belief.offset)[:2]

    def clock_jumped(self, jump: int, now: int) -> None:
        """Whether the controller's clock jumped too is unknown, so the brake goes by its arrival."""
        if (run := self._run) is not None:
            curve = run.belief.curve.delayed(jump - run.belief.offset)
            witness = Witness(self._limits, self._readings, curve.position(now), 0, self._delay)
            belief = MeasuredBelief(curve, now, self._topic, self._delay, self._readings, witness)
            belief.has_lost_track, witness.has_moved = run.belief.has_lost_track, True
            self._run = _Run(belief, replace(run.messenger, by_arrival=True, unplaced_until=0), now, 0)
        self._reports.clear()
        self._readings.clear()

    def forget(self) -> None:
        self._run = self._targets = self._left = None
        self._reports.clear()
        self._readings.clear()

    def let_go(self, point: np.ndarray | None) -> None:
        self._run = self._targets = self._left = None

    @property
    def is_commanding(self) -> bool:
        return self._run is not None

    @property
    def _is_controller(self) -> bool:
        peer = self._port.peer
        return self._is_named or peer.reports or peer.joining is not Joining.UNKNOWN

    @property
    def _is_loose(self) -> bool:
        """Whether a listener that does not follow is simply given the next chunk from the reading."""
        return self._settings.shadow or not (self._is_controller or np.isfinite(self._limits.tracking_error).any())

    def _resting_place(self) -> tuple[np.ndarray, bool]:
        is_reported = self._port.peer.reports and not self._reports.is_empty
        return (self._reports.newest.reference, True) if is_reported else super()._resting_place()

    def _scaling_problem(self) -> str:
        scaling, joining = self._reports.scaling, self._port.peer.joining
        if joining.can_be_followed(scaling):
            return ""
        text = f"the controller of {self._topic} is slowed to {scaling:.0%}; restore its speed scaling"
        cure = "or set its interpolate_from_desired_state, with which it can be followed"
        return text if joining.is_seamless_when_slowed else f"{text}, {cure}"

    def _review(self, run: _Run, now: int) -> None:
        if not self._settings.shadow:
            run.belief.review(now)
        if run.belief.has_missed(now):
            self._is_owed, run.copies_left = True, 0
        # Once it is over, others may move the arm. A curve that ran out in doubt is over too, whatever is wanted.
        is_in_doubt = run.witness is not None and run.witness.verdict is Verdict.DOUBTFUL
        if (self._targets is None or is_in_doubt) and self._is_over(run, now):
            rest, is_known = run.belief.curve.rest, self._readings.is_arriving and not run.belief.has_lost_track
            is_known &= run.witness is None or not run.witness.should_have_moved or run.witness.has_moved
            self._left = (rest, self._limits.nearest_turn(self._readings.pose, rest)) if is_known else None
            self._run = None

    def _is_over(self, run: _Run, now: int) -> bool:
        belief = run.belief
        if (run.copies_left and now + belief.offset <= run.copies_until) or (belief.has_lost_track and self._is_owed):
            return False
        if self._is_loose:
            return now >= belief.curve.end
        # A controller whose clock is behind ends its curve that much later, too gently for the readings to show.
        return belief.is_over(now if run.witness is None else now + min(self._robot_lead(), 0))

    def _pursue(self, now: int) -> None:
        targets = self._targets
        if self._run is None and targets is not None and self._is_owed and now < targets.end:
            self._start(now)
        if (run := self._run) is None:
            return
        if not self._is_owed:
            self._repeat(run, now)
        elif targets is None:
            self._send_brake(run, now)
        elif now < targets.end and self._may_continue(run, now):
            self._send_chunk(run, now, targets)

    def _start(self, now: int) -> None:
        if self.obstacle(now) or not self.is_at_rest:
            return
        peer, reports = self._port.peer, self._reports
        lead = 0 if peer.reports else self._robot_lead()
        # Late stamps may be a slow driver's or a slow clock's. Only a message that goes by its arrival suits both.
        is_unclear = peer.joining is Joining.UNKNOWN and self._is_named and lead < -_LATE_STAMPS
        by_arrival = peer.joining is Joining.REPLAYS or is_unclear
        lateness = self._delay if peer.joining in (Joining.REPLAYS, Joining.UNKNOWN) else 0
        place, is_known = self._resting_place()
        time = now + (reports.lead if peer.reports else 0)
        unplaced_until = 0 if is_known or not self._is_controller else time + FIRST_TAKEOVER
        may_lead_in = self._may_lead_in if self._is_named else self._is_controller
        messenger = Messenger(
            self._gate, self._robot, peer.joining, self._is_controller, may_lead_in, by_arrival, unplaced_until
        )
        curve = Curve.resting(place, max(time + self._delay + max(lead, 0), unplaced_until), self._limiter.spacing)
        belief: Belief
        if peer.reports:
            timeout, is_exact = nanoseconds(self._settings.input_timeout), may_lead_in and not lateness
            belief = ReportedBelief(curve, time, self._topic, lateness, reports, timeout, is_exact=is_exact)
        else:
            jitter = lateness if peer.joining is Joining.REPLAYS else lateness // 3
            stamp_lead = lead if by_arrival else 0
            witness = Witness(self._limits, self._readings, place, stamp_lead, jitter, is_gripper=self._is_gripper)
            belief = MeasuredBelief(curve, time, self._topic, lateness, self._readings, witness)
        self._run = _Run(belief, messenger, time, max(lead, 0))

    def _may_continue(self, run: _Run, now: int) -> bool:
        if run.belief.has_lost_track or (run.belief.has_sent and now < run.messenger.unplaced_until):
            return False
        return run.belief.is_sure(now) or not run.messenger.is_controller

    def _takeover(self, run: _Run, time: int) -> int:
        """Until then a new curve is the old one, so that it does not matter when its message arrives."""
        return max(time + self._delay + run.clock_lead, run.messenger.unplaced_until)

    def _send_chunk(self, run: _Run, now: int, targets: Targets) -> None:
        belief, time = run.belief, now + run.belief.offset
        old, is_slowed = belief.curve_at(time), belief.rate < FULL_SPEED
        share = _OWN_SPLINE_SPEED if run.messenger.joins_by_itself(is_slowed=is_slowed) else 1.0
        curve = self._limiter.follow(old, self._takeover(run, time), targets.delayed(belief.offset), run.began, share)
        later_copies = _LATER_CHUNK_COPIES if belief.has_sent else _LATER_COPIES
        if not run.messenger.is_controller:
            self._send(run, curve, old, time, 1, 0)
        elif run.messenger.by_arrival:  # each later copy would bring its own lateness
            self._send(run, curve, old, time, _COPIES_AT_ONCE + later_copies, 0)
        else:
            self._send(run, curve, old, time, _COPIES_AT_ONCE, later_copies)

    def _send_brake(self, run: _Run, now: int) -> None:
        belief, witness, time = run.belief, run.witness, now + run.belief.offset
        old = belief.curve_at(time)
        if belief.has_lost_track:
            if witness is None:
                self._is_owed = False  # the controller holds by itself, or obeys another
            elif self._readings.is_arriving and (witness.verdict is Verdict.STALLED or self._readings.is_still()):
                self._glide_to_the_arm(run, old, time)
        elif time >= old.end:
            self._is_owed = False
        # An arm in doubt barely moves, and will soon show whether it follows.
        elif witness is None or belief.is_sure(now) or not (self._readings.is_arriving and run.messenger.is_controller):
            if belief.rate <= STANDSTILL:
                old = Curve.resting(self._reports.newest.reference, time, old.spacing)
            elif belief.rate < FULL_SPEED and not run.messenger.joins_by_itself(is_slowed=True):
                old = old.slowed(belief.rate, time)  # so that the lead-in is right whenever it arrives
            curve = self._limiter.brake(old, self._takeover(run, time))
            self._send(run, curve, old, time, _COPIES_AT_ONCE, _LATER_COPIES)

    def _glide_to_the_arm(self, run: _Run, old: Curve, time: int) -> None:
        """The controller may have aborted and be at the arm, or be running on against an obstacle."""
        limits, current = self._limits, old.at(time)
        pose = limits.nearest_turn(self._readings.pose, current.position)
        place = np.where(limits.grips, current.position, np.clip(pose, limits.low, limits.high))
        self._is_owed = False
        if (end := run.messenger.glide(place, pose, current, time)) is not None:
            run.belief.add(Sent(Curve.resting(place, end, old.spacing), time, time))

    def _send(self, run: _Run, curve: Curve, old: Curve, time: int, copies: int, later_copies: int) -> None:
        takeover, is_slowed = self._takeover(run, time), run.belief.rate < FULL_SPEED
        self._is_owed = False
        run.belief.add(Sent(curve, time, takeover, self._publish(run, curve, old, time, copies)))
        # A later copy restarts a slowed controller. There, as when all are lost, the evidence asks for another.
        run.copies_left, run.copies_until = 0 if is_slowed else later_copies, time + (takeover - time) * 3 // 5

    def _repeat(self, run: _Run, now: int) -> None:
        belief, time = run.belief, now + run.belief.offset
        if not run.copies_left or time > run.copies_until or belief.has_lost_track or not belief.is_on_time(time):
            run.copies_left = 0
        else:
            run.copies_left -= 1
            self._publish(run, belief.newest, belief.newest, time, 1)

    def _publish(self, run: _Run, curve: Curve, old: Curve, time: int, copies: int) -> int:
        if run.witness is not None:
            run.witness.sent_times.append(time)
        return run.messenger.send(curve, old, time, self._targets, copies, is_slowed=run.belief.rate < FULL_SPEED)
