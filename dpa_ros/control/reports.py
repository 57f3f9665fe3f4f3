"""What a controller's own reports say: which of the curves sent it follows, and how far along it is."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.control.curve import Curve
from dpa_ros.control.port import Report
from dpa_ros.util.clock import MILLISECOND, SECOND

_USUAL_AGE = 50 * MILLISECOND
_CLOCK_NOISE = 20 * MILLISECOND  # between a controller's stamps and the periods that it adds up
_SEARCH_POINTS = 48
_EXACT, _ROUGH = 0.01, 0.5  # of a noticeable distance


@dataclass(eq=False)
class Sent:
    """A curve that the controller may be following, on the controller's clock."""

    curve: Curve
    stamp: int  # when `slip` was last known
    takeover: int  # before which it is the same as the curve before
    blind_until: int = 0  # before which the controller is on a spline of its own
    slip: int = 0  # by which the controller is behind on it
    rate: float = 1.0  # at which the controller was last seen to advance on it
    drift: int = 0  # the part of `slip` that no reported scaling explains
    slipped_at: int = 0
    misfit: float = 0.0  # lately, in noticeable distances

    def slip_at(self, time: int, scaling: float) -> int:
        return self.slip + round((1 - scaling) * max(time - self.stamp, 0))


class Reports:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # A controller that joins a message by a spline of its own cuts the curve's corners.
        self._near = np.maximum(limits.noticeable / 5, np.minimum(limits.acceleration / 1000, limits.noticeable))
        self._recent: deque[tuple[Report, int]] = deque(maxlen=64)  # each with its stamp less its arrival
        self.lead = 0  # of the controller's clock over this node's

    def add(self, report: Report, now: int) -> None:
        if self._recent and abs(report.stamp - now - self.lead) > SECOND:
            self._recent.clear()
        self._recent.append((report, report.stamp - now))
        self.lead = max(lead for _, lead in self._recent)

    def clear(self) -> None:
        self._recent.clear()

    @property
    def is_empty(self) -> bool:
        return not self._recent

    @property
    def newest(self) -> Report:
        return self._recent[-1][0]

    @property
    def scaling(self) -> float:
        return 1.0 if not self._recent or self.newest.scaling is None else self.newest.scaling

    def age(self, now: int) -> int:
        return now + self.lead - self.newest.stamp

    def is_fresh(self, now: int) -> bool:
        if len(self._recent) < 2:
            return False
        interval = (self.newest.stamp - self._recent[0][0].stamp) // (len(self._recent) - 1)
        return self.age(now) <= min(max(_USUAL_AGE, 2 * interval), 5 * _USUAL_AGE)

    def is_still(self) -> bool:
        return len(self._recent) < 2 or bool(
            np.abs(self.newest.reference - self._recent[-2][0].reference).max() <= 1e-7
        )

    def follows(self, candidates: Sequence[Sent], believed: Sent, *, is_exact: bool) -> Sent | None:
        """The candidate that the newest report lies on, with its slip renewed. None if it lies on none.

        `is_exact` says that the controller follows a message to the letter, and on time.
        """
        report, scaling = self.newest, self.scaling
        for sent in candidates:
            sent.slip, sent.stamp = sent.slip_at(report.stamp, scaling), max(report.stamp, sent.stamp)
        if report.stamp - believed.slip < believed.blind_until:
            return believed
        errors, tolerance = [], _EXACT if is_exact else _ROUGH
        for sent in candidates:
            position = sent.curve.position(report.stamp - sent.slip)
            errors.append(max(map(abs, (self._misses(position) / self._limits.noticeable).tolist())))
            # Remembered, since a curve that is not followed may still cross the one that is.
            sent.misfit = max(errors[-1], 0.8 * sent.misfit)
        least = min(sent.misfit for sent in candidates)
        best = next(sent for sent in reversed(candidates) if sent.misfit <= max(tolerance / 5, _EXACT, 4 * least))
        if errors[candidates.index(best)] <= tolerance:
            best.rate = 1.0 if best.slipped_at < report.stamp - _USUAL_AGE else best.rate
            return best
        near = self._near if is_exact else self._limits.noticeable
        return next((sent for sent in (best, *reversed(candidates)) if self._find_slip(sent, near)), None)

    def _find_slip(self, sent: Sent, near: np.ndarray) -> bool:
        """Looks for the reference between where it last was on the curve and where the clock would have it."""
        stamp, before = self.newest.stamp, self._recent[max(len(self._recent) - 2, 0)][0].stamp
        expected = stamp - sent.slip
        was = expected - round(self.scaling * (stamp - before))
        first, last = min(was, sent.curve.end) - _CLOCK_NOISE, min(stamp + _CLOCK_NOISE, sent.curve.end)
        for _ in range(2):
            times = first + (last - first) * np.arange(_SEARCH_POINTS + 1) // _SEARCH_POINTS
            misses = np.max(np.abs(self._misses(sent.curve.position(times))) / near, axis=1)
            # Of two places that fit alike, the one nearer to the expected.
            best = int(np.argmin(misses + np.abs(times - expected) / SECOND))
            first, last = int(times[max(best - 1, 0)]), int(times[min(best + 1, _SEARCH_POINTS)])
        if misses[best] > 1:
            return False
        cursor = int(times[best])
        sent.rate = float(np.clip((cursor - was) / max(stamp - before, 1), 0, 1))
        sent.drift = sent.drift + expected - cursor if self.scaling == 1 else 0
        sent.slip, sent.slipped_at = stamp - cursor, stamp
        return True

    def _misses(self, positions: np.ndarray) -> np.ndarray:
        return self._limits.nearest_turn(self.newest.reference, positions) - positions
