"""Which of one motion's curves a trajectory controller is on, and how far along. There are two kinds of evidence."""

from __future__ import annotations

from abc import ABC, abstractmethod

from dpa_ros.control.curve import Curve
from dpa_ros.control.port import FULL_SPEED, STANDSTILL
from dpa_ros.control.readings import Readings
from dpa_ros.control.reports import Reports, Sent
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.witness import Verdict, Witness
from dpa_ros.util.clock import MILLISECOND, SECOND

_CANDIDATES = 6
_JUDGING_PERIOD = 15 * MILLISECOND  # at every watch, since the next lead-in rests on it
_EXACT_SLIP, _SLOWED_SLIP = 2 * MILLISECOND, 10 * MILLISECOND


class Belief(ABC):
    """`now` is on this node's clock. `time`, and every curve, is on the controller's, which is `offset` ahead."""

    offset = 0
    stamp_lead = 0  # of the readings' stamps over this node's clock, as far as it is known
    rate = 1.0  # at which the controller advances along its curve

    def __init__(self, curve: Curve, time: int, topic: str, lateness: int) -> None:
        """`lateness` is by how much the controller may be behind a curve with nothing wrong."""
        self._topic, self._lateness = topic, lateness
        self._current = Sent(curve, time, time)
        self._sent = [self._current]  # oldest first
        self.has_lost_track = False

    @property
    def has_sent(self) -> bool:
        return len(self._sent) > 1

    @property
    def curve(self) -> Curve:
        """As it was last seen to be played."""
        return self._current.curve.delayed(self._current.slip)

    @property
    def newest(self) -> Curve:
        return self._sent[-1].curve

    def is_on_time(self, time: int) -> bool:
        return self.rate == 1 and abs(self._current.slip_at(time, 1)) <= max(self._lateness, _EXACT_SLIP)

    def curve_at(self, time: int) -> Curve:
        """The curve that a new one must continue."""
        return self._current.curve.delayed(0 if self.is_on_time(time) else self._current.slip_at(time, self.rate))

    def add(self, sent: Sent) -> None:
        """A message is believed until there is evidence against it."""
        self._sent = [old for old in self._sent if old in self._sent[-_CANDIDATES:] or self._keeps(old)]
        self._sent.append(sent)
        self._current = sent

    def has_missed(self, now: int) -> bool:
        """Whether the newest message was lost."""
        return self._current is not self._sent[-1] and now + self.offset > self._sent[-1].takeover

    def hear(self, now: int) -> None:  # noqa: B027
        """Takes the newest evidence, if that is quick enough to do before each message."""

    def review(self, now: int) -> None:  # noqa: B027
        """Weighs the rest."""

    @abstractmethod
    def is_sure(self, now: int) -> bool:
        """Whether a new chunk may lead in."""

    @abstractmethod
    def is_over(self, now: int) -> bool:
        """Whether the controller has come to the end of its curve."""

    @abstractmethod
    def check(self, now: int) -> None:
        """Raises `Stop` if the controller cannot be followed."""

    def _keeps(self, old: Sent) -> bool:
        return old is self._current


class ReportedBelief(Belief):
    def __init__(
        self, curve: Curve, time: int, topic: str, lateness: int, reports: Reports, timeout: int, *, is_exact: bool
    ) -> None:
        super().__init__(curve, time, topic, lateness)
        self._reports, self._timeout, self._is_exact = reports, timeout, is_exact
        self._heard = reports.newest
        self._stuck_on: tuple[Sent, int] | None = None  # the curve that last ran on past a lost message, and since when
        self.offset = self.stamp_lead = reports.lead
        self.rate = reports.scaling

    def hear(self, now: int) -> None:
        reports = self._reports
        if reports.newest is self._heard or self.has_lost_track:
            return
        self._heard, self.offset, self.stamp_lead = reports.newest, reports.lead, reports.lead
        followed = reports.follows(self._sent, self._current, is_exact=self._is_exact)
        if followed is None:
            self.has_lost_track = True
            return
        self._current = followed
        is_behind = followed.drift > max(2 * self._lateness, _SLOWED_SLIP) and reports.scaling == 1
        self.rate = followed.rate if is_behind else reports.scaling
        if self.has_missed(now) and (self._stuck_on is None or self._stuck_on[0] is not followed):
            self._stuck_on = followed, now

    def is_sure(self, now: int) -> bool:
        return self._reports.is_fresh(now)

    def is_over(self, now: int) -> bool:
        time = now + self.offset
        slip = self._current.slip_at(time, self._reports.scaling) if self._reports.is_fresh(now) else 0
        return self.has_lost_track or time - slip >= self._current.curve.end

    def check(self, now: int) -> None:
        if self.has_lost_track:
            trouble = "left its trajectory: it has aborted, been restarted or been commanded by another; see its log"
        elif (age := self._reports.age(now)) > self._timeout:
            trouble = f"has been silent for {age / SECOND:.2f} s; is it active?"
        elif self.rate <= STANDSTILL:
            trouble = "is slowed or halted: its speed scaling is down, or it has aborted or been restarted; see its log"
        elif self.rate < FULL_SPEED and self._reports.scaling == 1:
            trouble = f"is slowed to {self.rate:.0%}; restore its speed scaling, and lower max_speed instead"
        elif self._stuck_on and self._stuck_on[0] is self._current and now - self._stuck_on[1] > self._timeout:
            trouble = "does not take its trajectories: they are lost or refused, or it is slowed; see its log"
        else:
            return
        raise Stop(Cause.CONTROLLER, f"the controller of {self._topic} {trouble}")

    def _keeps(self, old: Sent) -> bool:
        """However many messages are lost in a row, the controller is on the oldest curve that still fits."""
        return old is self._current or old is min(self._sent, key=lambda sent: sent.misfit)


class MeasuredBelief(Belief):
    def __init__(
        self, curve: Curve, time: int, topic: str, lateness: int, readings: Readings, witness: Witness
    ) -> None:
        super().__init__(curve, time, topic, lateness)
        self._readings, self.witness = readings, witness
        self.stamp_lead = witness.stamp_lead

    def review(self, now: int) -> None:
        if not self.has_lost_track:
            candidates = [*(sent for sent in self._sent if sent is not self._current), self._current]
            self._current = candidates[self.witness.judge([sent.curve for sent in candidates], now, _JUDGING_PERIOD)]
            self.has_lost_track = self.witness.verdict in (Verdict.STALLED, Verdict.SLOWED)

    def is_sure(self, now: int) -> bool:
        return self.witness.verdict is Verdict.FOLLOWS and self._readings.is_arriving

    def is_over(self, now: int) -> bool:
        return now >= self._current.curve.end and self._readings.is_arriving and self._readings.is_still()

    def check(self, now: int) -> None:
        self.witness.check(self._topic)
