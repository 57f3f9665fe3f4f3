"""Where the robot should be, and when: on the clock, or in the plan's own time. Both are in nanoseconds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpa_ros.util.clock import SECOND

_REMEMBERED_TIME = 5 * SECOND


@dataclass(frozen=True, eq=False)
class Waypoints:
    """Before the first and after the last, they stand still."""

    times: np.ndarray  # (count,), never falling; two or more
    positions: np.ndarray  # (count, columns): the joints, then x, y, z and a quaternion for each pose

    @property
    def end(self) -> int:
        return int(self.times[-1])

    @cached_property
    def velocities(self) -> np.ndarray:
        """The harmonic mean of the slopes, and zero at a turn, keep a cubic between its waypoints. It ends at rest."""
        spans = np.maximum(self.times[1:] - self.times[:-1], 1)
        slopes = (self.positions[1:] - self.positions[:-1]) * (SECOND / spans)[:, None]
        before, after = slopes[:-1], slopes[1:]
        velocities = np.zeros(self.positions.shape)
        velocities[0] = slopes[0]
        np.divide(2 * before * after, before + after, out=velocities[1:-1], where=before * after > 0)
        return velocities

    def linear(self, times: int | np.ndarray) -> np.ndarray:
        left, share, _ = self._locate(times)
        before, after = self.positions.take(np.array([left, left + 1]), axis=0)
        return before + share * (after - before)

    def cubic(self, times: np.ndarray) -> np.ndarray:
        left, share, span = self._locate(times)
        before, after = self.positions.take(ends := np.array([left, left + 1]), axis=0)
        rise, (first, last) = after - before, self.velocities.take(ends, axis=0) * (span / SECOND)
        square, cube = 3 * rise - 2 * first - last, first + last - 2 * rise
        return before + share * (first + share * (square + share * cube))

    def approached(self, times: int | np.ndarray) -> np.ndarray:
        """Each waypoint is the target from the time of the one before. Of several at the end, only the first is."""
        last = self.times.searchsorted(self.times[-1])
        return self.positions[np.maximum(np.minimum(self.times.searchsorted(times, side="right"), last), 1)]

    def _locate(self, times: int | np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each time its segment, how far along that it is, and the segment's length."""
        times = np.minimum(np.maximum(times, self.times[0]), self.times[-1])
        left = np.maximum(self.times.searchsorted(times), 1) - 1
        span = np.maximum(self.times[left + 1] - self.times[left], 1)
        return left, np.asarray((times - self.times[left]) / span)[..., None], np.asarray(span)[..., None]


@dataclass(frozen=True, eq=False)
class Plan:
    """A chunk on the clock, at a pace that the limits allow."""

    stamp: int  # of its observation
    rows: Waypoints  # the policy's, after the one that they set out from. Those that the plan ends before share its end
    path: Waypoints  # finely sampled, from where the command is

    def select(self, columns: list[int]) -> Plan:
        return Plan(self.stamp, *(Waypoints(own.times, own.positions[:, columns]) for own in (self.rows, self.path)))

    def retimed(self, delay: int, rate: float = 1.0, about: int = 0) -> Plan:
        """`delay` later, and then at `rate` times the speed around the time `about`."""
        if not delay and rate == 1:
            return self
        parts = [(own.times + delay, own.positions) for own in (self.rows, self.path)]
        return Plan(self.stamp, *(Waypoints(stretched(times, rate, about), positions) for times, positions in parts))


class Timeline:
    """The plan's time, or *phase*, against the clock: what it has been, and what is planned.

    It runs with the clock until `start`, and stands still after whatever is planned.
    """

    def __init__(self, start: int) -> None:
        self._times, self._phases = np.array([start]), np.array([start])

    def phase(self, time: int) -> int:
        """In plain numbers, since it is asked several times on the way to each command."""
        after = int(self._times.searchsorted(time, side="right"))
        if after == 0:
            return int(self._phases[0] + time - self._times[0])
        if after == len(self._times):
            return int(self._phases[-1])
        (start, end), (first, last) = (own[after - 1 : after + 1].tolist() for own in (self._times, self._phases))
        return first + round((last - first) * ((time - start) / (end - start)))

    def time(self, phases: np.ndarray) -> np.ndarray:
        """When each was or will be reached. For one beyond what is planned, the plan's end."""
        offsets, first = phases - self._phases[0], self._times[0]  # since a float cannot hold a stamp
        found = np.interp(offsets, self._phases - self._phases[0], self._times - first)
        return first + np.rint(found).astype(np.int64) + np.minimum(offsets, 0)

    def rewind(self, time: int) -> Callable[[np.ndarray], np.ndarray]:
        """From amounts of the plan's time before `time`, to when the plan was there."""
        phase = self.phase(time)
        return lambda back: self.time(phase - back)

    def plan(self, times: np.ndarray, phases: np.ndarray) -> None:
        """In place of what was planned from the first of `times` on."""
        first, last = self._times.searchsorted([times[0] - _REMEMBERED_TIME, times[0]])
        kept = slice(max(first - 1, 0), last)
        self._times = np.concatenate([self._times[kept], times])
        self._phases = np.concatenate([self._phases[kept], phases])

    def pause(self, start: int, end: int) -> None:
        """The plan stood still between those times, so the rest of it is that much later."""
        phase, later = self.phase(start), self._times > start
        self.plan(
            np.append([start, end], self._times[later] + end - start), np.append([phase] * 2, self._phases[later])
        )


def stretched(times: np.ndarray, rate: float, about: int) -> np.ndarray:
    """When each of `times` comes, if from `about` on time passes at `rate`."""
    return times if rate == 1 else about + np.rint((times - about) / rate).astype(np.int64)
