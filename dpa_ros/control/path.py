"""A chunk's path, and the quickest way along it that the limits allow: time-optimal path parameterisation.

The path is sampled as it would be driven with no limit on acceleration: as trained, or as much slower as the speed
limits ask. That is its *nominal* timing. What is left to choose is a factor on the nominal speed at each sample, from 0
to 1. A bend caps the factor's square, and speeding up or braking changes that square by a bounded amount from one
sample to the next. So one pass forwards and one backwards find the largest factors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.control.waypoints import Waypoints
from dpa_ros.util.clock import SECOND

_SAMPLE_SECONDS = 0.01
_MAX_SAMPLES = 4000
# Over about a tenth of a second, so that a chunk's noise does not pass for bends, and a corner becomes one.
_SMOOTHING = np.bartlett(15)[1:-1] / 7
# Of the limiter's acceleration. A bend and a change of pace seldom ask for theirs at once.
_BEND_SHARE, _PACE_SHARE = 0.75, 0.85
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class Timing:
    """A way along a path, to rest. It begins between two samples, and then passes each."""

    times: np.ndarray
    indices: np.ndarray  # of the samples
    squares: np.ndarray  # of the factors on the nominal speed

    def at(self, time: int) -> tuple[float, float]:
        """The index, and the factor's square."""
        offset, offsets = time - self.times[0], self.times - self.times[0]
        return float(np.interp(offset, offsets, self.indices)), float(np.interp(offset, offsets, self.squares))


class Path:
    def __init__(self, waypoints: Waypoints, limits: Limits, speed: np.ndarray, acceleration: np.ndarray) -> None:
        """`waypoints` are in the plan's time. `speed` and `acceleration` are each column's usable limits."""
        self._limits, self._speed, self._acceleration = limits, speed, acceleration
        self.phases, positions, self._step = self._sampled(waypoints)
        self.positions = limits.normalised(_smoothed(positions))
        steps = _changes(self.positions)
        steps = np.concatenate([steps[:1], steps, steps[-1:]])  # each leads to its sample, and one goes beyond
        self._bends = limits.size(_changes(steps)) / (acceleration * self._step**2)
        sizes = limits.size(steps[:-1])
        self._loads = sizes / (speed * self._step)  # shares of the speed limits
        paces = np.minimum(_changes(self.phases) / (self._step * SECOND), 1)
        self._paces = np.concatenate([paces[:1], paces])
        self._caps = _BEND_SHARE / np.maximum(self._bends.max(axis=1), _BEND_SHARE)
        # Between two samples the square may change by the difference of their budgets. More than 1 is never needed.
        changes = 2 * _PACE_SHARE * self._step**2 / np.maximum((sizes / acceleration).max(axis=1), _TINY)
        self._budgets = np.minimum(changes, 2).cumsum()
        self._indices = np.arange(len(self.phases))
        self.last, self.start_velocity = len(self.phases) - 1, steps[0] / self._step

    def entry(self, velocity: np.ndarray) -> float:
        """The square of the factor with which a command that has `velocity` carries on along the path."""
        own, given = self.start_velocity / self._speed, velocity / self._speed
        return min(max((own @ given + _TINY) / (own @ own + _TINY), 0), 1) ** 2

    def timed(self, time: int, index: float, square: float, end: int, pace: float, ramped: float) -> Timing:
        """From `index` at `time`, to rest at the sample `end`.

        `pace` is the highest. `ramped` is for how many seconds the speed limits have been rising.
        """
        ahead = slice(min(math.floor(index), end), end + 1)
        indices, budgets = self._indices[ahead].astype(float), self._budgets[ahead].copy()
        indices[0], budgets[0] = index, self._budget(index)
        caps = np.minimum(self._caps[ahead], (pace / np.maximum(self._paces[ahead], _TINY)) ** 2)
        nominal = _changes(np.concatenate([indices[:1], indices])) * self._step
        if ramped < (ramp := self._limits.ramp_time):
            loads = np.maximum(self._loads[ahead].max(axis=1), _TINY)
            soonest = np.maximum(ramped + nominal.cumsum(), np.sqrt(ramped**2 + 2 * ramp * (loads * nominal).cumsum()))
            caps = np.minimum(caps, (soonest / ramp / loads) ** 2)
        # From rest to rest, with no sample between.
        lone_step = math.sqrt(min(caps[-1], (budgets[-1] - budgets[0]) / 2))
        caps[-1], caps[0] = 0, square
        forwards = np.minimum.accumulate(caps - budgets) + budgets
        backwards = np.minimum.accumulate((caps + budgets)[::-1])[::-1] - budgets
        hardest_brake = square - (budgets - budgets[0])
        squares = np.maximum(np.minimum(forwards, backwards), np.maximum(hardest_brake, 0))
        factors = np.sqrt(squares)
        means = np.maximum((factors[:-1] + factors[1:]) / 2, lone_step / 2 if len(factors) == 2 else _TINY)
        seconds = _totals(nominal[1:] / np.maximum(means, _TINY))
        return Timing(time + np.rint(seconds * SECOND).astype(np.int64), indices, squares)

    def soonest_rest(self, index: float, square: float) -> int:
        """The sample at which a brake from there would end."""
        rest = int(self._budgets.searchsorted(self._budget(index) + square - 1e-6))
        return min(max(rest, math.ceil(index - 1e-6)), self.last)

    def phases_at(self, indices: np.ndarray) -> np.ndarray:
        offsets = np.interp(indices, self._indices, self.phases - self.phases[0])
        return self.phases[0] + np.rint(offsets).astype(np.int64)

    def positions_at(self, indices: np.ndarray) -> np.ndarray:
        return _rows_at(self.positions, indices)

    def tightest_limit(self, index: int) -> tuple[int, str]:
        """The column that slows the path there, and by which of its limits."""
        if self._paces[index] ** 2 < self._caps[index]:
            return int(self._loads[index].argmax()), "speed"
        column = self._bends[index].argmax() if self._caps[index] < 1 else self._loads[index].argmax()
        return int(column), "acceleration"

    def _budget(self, index: float) -> float:
        return float(np.interp(index, self._indices, self._budgets))

    def _sampled(self, waypoints: Waypoints) -> tuple[np.ndarray, np.ndarray, float]:
        """The phases and positions at equal steps of nominal time, and that step in seconds."""
        start, offsets = waypoints.times[0], waypoints.times - waypoints.times[0]
        counts = np.ceil(np.minimum(self._seconds(offsets, waypoints.positions) / _SAMPLE_SECONDS, _MAX_SAMPLES / 10))
        ends = _totals(counts)
        fine = np.rint(np.interp(np.arange(ends[-1] + 1), ends, offsets)).astype(np.int64)
        positions = self._limits.normalised(waypoints.cubic(start + fine))
        times = _totals(self._seconds(fine, positions))
        count = min(math.ceil(times[-1] / _SAMPLE_SECONDS), _MAX_SAMPLES)
        step, numbers = times[-1] / count, np.arange(len(times))
        places = np.interp(step * np.arange(count + 1), times, numbers)
        places[-1] = numbers[-1]  # whatever the rounding
        phases = start + np.rint(np.interp(places, numbers, fine)).astype(np.int64)
        return phases, _rows_at(positions, places), step

    def _seconds(self, phases: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """For each step: as long as it was trained to take, or as its fastest column needs."""
        needed = (self._limits.size(_changes(positions)) / self._speed).max(axis=1)
        return np.maximum(_changes(phases) / SECOND, needed)


def _changes(values: np.ndarray) -> np.ndarray:
    """`np.diff` along the first axis, without the checks that take longer than the work."""
    return values[1:] - values[:-1]


def _totals(steps: np.ndarray) -> np.ndarray:
    """From 0, and after each step."""
    return np.concatenate([[0], steps]).cumsum()


def _rows_at(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Linear between two rows, for an index that is not whole."""
    left = indices.astype(np.int64)
    before, after = rows.take(left, axis=0), rows.take(left + 1, axis=0, mode="clip")
    return before + (indices - left)[:, None] * (after - before)


def _smoothed(positions: np.ndarray) -> np.ndarray:
    """Mirrored through both ends, so that those stay where they are."""
    count, width, padded = len(positions), len(_SMOOTHING), positions - positions[0]
    while reach := min((count + width - 1 - len(padded)) // 2, count - 1):  # a short path is mirrored again
        before, after = 2 * padded[0] - padded[reach:0:-1], 2 * padded[-1] - padded[-2 : -reach - 2 : -1]
        padded = np.concatenate([before, padded, after])
    return positions[0] + _SMOOTHING @ padded.take(np.arange(count)[:, None] + np.arange(width), axis=0)
