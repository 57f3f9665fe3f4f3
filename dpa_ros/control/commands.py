"""The ways to put a curve into a trajectory message. Each offers its choices in order, for the gate to pick from.

A controller joins points that have accelerations by quintics, which between neighbouring knots are the curve itself.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dpa_ros.control.curve import Curve
from dpa_ros.control.gate import SHORTEST_SEGMENT
from dpa_ros.control.port import Command
from dpa_ros.util.clock import MILLISECOND

_SHORTEST_MESSAGE = 100 * MILLISECOND  # so that it is not wholly past when it arrives


def with_lead_in(curve: Curve, now: int, reach: int, stamp: int) -> Iterator[Command]:
    """From `reach` before now, for a controller whose clock may be that far behind. With none, it is stamped now."""
    end = max(curve.end, now + _SHORTEST_MESSAGE)
    if reach:
        times = curve.knots(max(now - reach - curve.spacing + 1, 1), end)
        yield _at(curve, times, stamp)
    else:
        # A knot that is too near is moved off a little. Over so short a segment the quintic barely differs.
        times = curve.knots(now + 1, end)
        times[0] = max(times[0], now + SHORTEST_SEGMENT)
        yield _at(curve, np.append(now, times), now)


def from_ahead(curve: Curve, now: int, ahead: int, stamp: int) -> Iterator[Command]:
    """The controller reaches the first point, about `ahead` from now, by a spline from its own state."""
    for lead in (ahead, ahead + curve.spacing, max(ahead - curve.spacing, SHORTEST_SEGMENT), SHORTEST_SEGMENT):
        yield _at(curve, curve.knots(now + lead, curve.end), stamp)


def at_rows(curve: Curve, now: int, rows: np.ndarray, period: int, stamp: int) -> Iterator[Command]:
    """A point for each of the policy's rows, as a listener to `action_chunk` expects, where the limits allow it."""
    rows = rows[rows >= now + SHORTEST_SEGMENT]
    if len(rows):
        extra = np.arange(rows[-1] + period, curve.end + period, period)
        yield _at(curve, rows, stamp)
        yield _at(curve, np.append(rows, extra), stamp)
    yield _at(curve, curve.knots(now + SHORTEST_SEGMENT, curve.end), stamp)


def _at(curve: Curve, times: np.ndarray, stamp: int) -> Command:
    """The last point is where the curve rests, whenever that point is due."""
    stamp = max(min(stamp, int(times[0])), 1)
    positions, velocities, accelerations = curve.at(times)
    positions[-1], velocities[-1], accelerations[-1] = curve.rest, 0, 0
    return Command(stamp, times - stamp, positions, velocities, accelerations)
