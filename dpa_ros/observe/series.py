"""The recent messages of one camera, joint or vector, by stamp, and what is wrong with them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any

from dpa_ros.observe.wraps import may_wrap
from dpa_ros.util.clock import SECOND

# A simulator's `/clock` can arrive well after the messages that it stamps.
_SIMULATED_LEAD = 60 * SECOND
_SYNC = "synchronise the hosts' clocks, and give use_sim_time the same value on every node"


@dataclass(frozen=True)
class StampRules:
    timeout: int
    max_skew: int
    simulated: bool
    span: int  # of history to keep

    @property
    def max_lead(self) -> int:
        return _SIMULATED_LEAD if self.simulated else self.max_skew


class Series:
    def __init__(
        self,
        label: str,
        rules: StampRules,
        *,
        setting: str = "",
        by_arrival: bool = False,
        continuous: bool = False,
        delay: int = 0,
        spacing: int = 0,
    ) -> None:
        """`delay` is taken off each stamp. Of messages closer than `spacing`, only some are kept.

        `setting` is where the config describes it, such as `inputs.top`.
        """
        self.label, self.by_arrival = label, by_arrival
        self._rules, self._continuous, self._delay, self._spacing = rules, continuous, delay, spacing
        self._or_arrival = f", or set {setting}.stamp to arrival" if setting else ""
        self.stamps: list[int] = []
        self.values: list[Any] = []
        self.received = self.bad_stamps = 0
        self.lag = 0  # of the newest stamp, when it arrived
        self._excess_lead = 0  # of a stamp that only `delay` brought back from the future
        self.clear()

    def clear(self) -> None:
        del self.stamps[:], self.values[:]
        self._heard_at: int | None = None
        self._trouble = ""

    def add(self, stamp: int, value: Any, now: int) -> bool:
        """Returns whether the stamp was of use."""
        rules, stamps = self._rules, self.stamps
        if self.by_arrival:
            stamp = now
        if stamp == 0 and now > rules.timeout:
            return self._refuse("has zero stamps; make its driver fill in header.stamp", now)
        if stamp - self._delay - now > rules.max_lead:
            return self._refuse(_skew(now - stamp), now)
        stamp -= self._delay
        if stamps and stamp == stamps[-1]:
            if not self.by_arrival:
                return self._refuse("repeats one stamp; restart its driver if that has frozen", now)
            del stamps[-1], self.values[-1]  # a simulator's clock may tick more slowly than messages come
        if stamps and stamp < stamps[-1] <= now + rules.max_skew:
            return self._refuse("has stamps that go backwards; look for a second publisher", now)
        if stamps and not 0 < stamp - stamps[-1] <= rules.timeout:
            self.clear()  # nothing is interpolated across an outage or a rewind
        if len(stamps) > 1 and stamps[-1] - stamps[-2] < self._spacing:
            del stamps[-1], self.values[-1]
        stamps.append(stamp)
        self.values.append(value)
        if (old := bisect_right(stamps, stamp - rules.span) - 1) > 0:
            del stamps[:old], self.values[:old]
        self.received += 1
        lag = now - self._delay - stamp
        self._heard_at, self.lag = now, max(lag, -rules.max_lead)
        self._excess_lead = self.lag - lag
        self._trouble = self.lateness if self.lag > rules.timeout / 2 else ""
        return True

    def is_new(self, stamp: int) -> bool:
        """Whether `add` could take a message of that stamp as the newest."""
        return self.by_arrival or not self.stamps or stamp - self._delay > self.stamps[-1]

    @property
    def lateness(self) -> str:
        return _skew(self.lag) + self._or_arrival

    @property
    def interval(self) -> int:
        """Between its recent stamps, on average."""
        return (self.stamps[-1] - self.stamps[0]) // max(len(self.stamps) - 1, 1)

    @property
    def was_heard(self) -> bool:
        return self._heard_at is not None

    def complain(self, trouble: str, now: int) -> None:
        """Notes a message that could not be used, in case nothing better follows."""
        self._heard_at, self._trouble = now, trouble

    def remove(self, value: Any, trouble: str, now: int) -> None:
        """Drops a message that proved unusable after it was added."""
        if value in self.values:
            index = self.values.index(value)
            del self.stamps[index], self.values[index]
        self.complain(trouble, now)

    def age(self, now: int) -> int | None:
        """Of the newest stamp, as it was sent."""
        return now - self._delay - self.stamps[-1] + self._excess_lead if self.stamps else None

    def problem(self, now: int) -> str:
        """Why this series cannot be relied on now, or nothing."""
        age = self.age(now)
        if age is not None and age <= self._rules.timeout:
            return ""
        if self._heard_at is None:
            return f"no message from {self.label}"
        if self._trouble and now - self._heard_at <= self._rules.timeout:
            return f"{self.label} {self._trouble}"
        return f"{self.label} has been silent for {(age or now - self._heard_at) / SECOND:.2f} s"

    def newest_until(self, time: int) -> int | None:
        index = bisect_right(self.stamps, time)
        return self.stamps[index - 1] if index else None

    def nearest(self, time: int) -> Any:
        before, after, share = self._around(time)
        return before if share < 0.5 else after

    def interpolated(self, time: int) -> Any:
        """Across a wrap it is the nearer reading, and all of it: the angles of one rotation wrap together."""
        before, after, share = self._around(time)
        if share == 1 or may_wrap(before, after, self._continuous):
            return before if share < 0.5 else after
        return before + share * (after - before)

    def _refuse(self, trouble: str, now: int) -> bool:
        self.bad_stamps += 1
        self.complain(trouble + self._or_arrival, now)
        return False

    def _around(self, time: int) -> tuple[Any, Any, float]:
        right = min(bisect_left(self.stamps, time), len(self.stamps) - 1)
        if right == 0 or time >= self.stamps[right]:
            return self.values[right], self.values[right], 1
        start, end = self.stamps[right - 1 : right + 1]
        return self.values[right - 1], self.values[right], (time - start) / (end - start)


def _skew(lag: int) -> str:
    if lag < 0:
        return f"is stamped {-lag / SECOND:.2f} s ahead of this node's clock; {_SYNC}"
    return f"is stamped {lag / SECOND:.2f} s behind this node's clock; if it is not that slow, {_SYNC}"
