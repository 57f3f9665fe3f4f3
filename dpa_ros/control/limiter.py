"""Makes the splines: as near to the plan as the limits allow, and always ending at rest.

A new spline keeps the old one's control points up to its takeover, and each next point is chosen so that braking from
it would still stay inside the position limits. So a spline within the limits always exists, and so does a brake.
"""

from __future__ import annotations

import math

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.control.spline import Spline
from dpa_ros.control.waypoints import Waypoints
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

# The rest is left to the controller, whose own spline joins a message that has no lead-in.
_ACCELERATION_SHARE = 0.8
_JERK_SHARE = 0.5
_SHORTEST_SPACING = 40 * MILLISECOND
_LONGEST_SPACING = 160 * MILLISECOND
_UNLIMITED = 1e12
_ARRIVAL_KNOTS = 4  # after the last target, for a joint that is behind


def knot_spacing(limits: Limits) -> int:
    """Acceleration is linear between knots, so knots this far apart keep the jerk limit whatever it does at them."""
    acceleration = np.minimum(_ACCELERATION_SHARE * limits.acceleration, _UNLIMITED)
    needed = nanoseconds(min(float(np.max(2 * acceleration / (_JERK_SHARE * limits.jerk))), 1))
    return min(max(needed, _SHORTEST_SPACING), _LONGEST_SPACING)


def usable_acceleration(limits: Limits, spacing: int) -> np.ndarray:
    by_jerk = _JERK_SHARE * limits.jerk * spacing / SECOND / 2
    return np.minimum(np.minimum(_ACCELERATION_SHARE * limits.acceleration, by_jerk), _UNLIMITED)


class Limiter:
    def __init__(self, limits: Limits, spacing: int, memory: int) -> None:
        """A spline remembers the `memory` nanoseconds before its takeover."""
        self._limits, self.spacing, self._memory = limits, spacing, memory
        self._speed, self._acceleration = np.minimum(limits.speed, _UNLIMITED), usable_acceleration(limits, spacing)

    def follow(self, old: Spline, takeover: int, path: Waypoints, share: float = 1.0) -> Spline:
        """`old`, then from its first knot at or after `takeover` the nearest that it can come to `path`.

        It rests soon after that ends, and uses `share` of the speed limit.
        """
        kept, limits, seconds = self._kept(old, takeover), self._limits, old.spacing / SECOND
        last_kept = kept.end - kept.spacing
        times = kept.knots(last_kept, max(path.end, last_kept) + _ARRIVAL_KNOTS * kept.spacing)
        wanted = path.linear(times)
        # A joint that is outside its limits comes back as the path does.
        low, high = np.minimum(limits.low, kept.rest), np.maximum(limits.high, kept.rest)
        wanted = np.clip(wanted + limits.turns_towards(wanted[0], kept.rest), low, high)
        braking_knots = min(math.ceil((self._speed / self._acceleration).max() / seconds), len(times))
        return _joined(kept, self._tracks(kept, wanted, share * self._speed * seconds, braking_knots))

    def brake(self, old: Spline, takeover: int) -> Spline:
        kept = self._kept(old, takeover)
        return _joined(kept, self._brakes(kept))

    def _tracks(self, kept: Spline, wanted: np.ndarray, longest: np.ndarray, look_ahead: int) -> list[list[float]]:
        """Each column's control points after `kept`."""
        columns = (wanted, *reach(wanted, look_ahead), longest)
        starts, turns = kept.points[-2:].T.tolist(), self._turns(kept).tolist()
        return [_track(*joint) for joint in zip(starts, turns, *(item.T.tolist() for item in columns), strict=True)]

    def _brakes(self, kept: Spline) -> list[list[float]]:
        lists = zip(kept.points[-2:].T.tolist(), self._turns(kept).tolist(), strict=True)
        return [_braking(place, place - before, turn) for (before, place), turn in lists]

    def _turns(self, spline: Spline) -> np.ndarray:
        return self._acceleration * (spline.spacing / SECOND) ** 2

    def _kept(self, old: Spline, takeover: int) -> Spline:
        """The control points that shape `old` up to the takeover."""
        last = old.index_from(takeover) + 1
        first = min(max(last - self._memory // old.spacing - 4, 0), last - 1)
        points = old.points.take(np.arange(first, last + 1), axis=0, mode="clip")
        return Spline(old.start + first * old.spacing, old.spacing, points)


def reach(targets: np.ndarray, look_ahead: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most of the targets that follow each. Heading past those would overshoot them."""
    ahead = targets.take(np.arange(1, len(targets)) + np.arange(look_ahead + 1)[:, None], axis=0, mode="clip")
    return ahead.min(axis=0), ahead.max(axis=0)


def _track(
    last_two: list[float],
    turn: float,
    targets: list[float],
    lowest: list[float],
    highest: list[float],
    longest: float,
) -> list[float]:
    """One joint's control points. A step is the difference of two of them, and `turn` the most that it may change.

    Plain floats, since each point depends on the last, and numpy is slower on so few numbers.
    """
    place, step, points = last_two[1], last_two[1] - last_two[0], []
    for was, due, low, high in zip(targets, targets[1:], lowest, highest, strict=False):
        gap = was - place
        if gap > turn:
            gap = longest_step(gap, turn)
        elif gap < -turn:
            gap = -longest_step(-gap, turn)
        wanted = due - was + gap
        size, room = (wanted, high - place) if wanted > 0 else (-wanted, place - low)
        if size > longest:
            size = longest
        if size * (size / turn + 1) > room:  # only then can braking need that much room
            size = min(size, longest_step(room, turn))
        wanted = size if wanted > 0 else -size
        step = step + turn if wanted > step + turn else step - turn if wanted < step - turn else wanted
        place += step
        points.append(place)
    return points + _braking(place, step, turn)


def longest_step(room: float, turn: float) -> float:
    """That, with the ever shorter steps which brake after it, adds up to `room`."""
    if room <= turn:
        return room if room > 0 else 0.0
    later_steps = (math.sqrt(1 + 8 * room / turn) - 1) // 2
    return room / (later_steps + 1) + later_steps * turn / 2


def _braking(place: float, step: float, turn: float) -> list[float]:
    points = []
    while abs(step) > turn:
        step -= math.copysign(turn, step)
        place += step
        points.append(place)
    return points


def _joined(kept: Spline, joints: list[list[float]]) -> Spline:
    count = max(map(len, joints))
    padded = [
        own + (own[-1:] or [last]) * (count - len(own)) for own, last in zip(joints, kept.rest.tolist(), strict=True)
    ]
    points = np.concatenate([kept.points, np.array(padded).T])
    moves = np.flatnonzero((points != points[-1]).any(axis=1))
    return Spline(kept.start, kept.spacing, points[: moves[-1] + 2 if len(moves) else 1])
