"""The limiter for a pose. Its speed and acceleration are lengths of vectors, so its axes cannot be limited one by one.

The spline's last four columns are a quaternion, normalised wherever it is read. Each of its control points is the one
before, turned by a rotation vector along the base's axes. Those vectors are limited just as the position's steps are,
so no orientation is special. Plain floats, since each point depends on the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dpa_ros.control.limiter import Limiter, longest_step, reach
from dpa_ros.control.spline import Spline

Vector = Sequence[float]
POSITION, ROTATION = slice(0, 3), slice(3, 7)

# With steps no longer than this, normalising adds under 1 % to the spline's speed, which the share leaves room for.
_LONGEST_TURN, _TURNING_SHARE = 0.3, 0.99
_ROUNDING = 1e-12


def _shift(start: Vector, end: Vector) -> Vector:
    return end[0] - start[0], end[1] - start[1], end[2] - start[2]


def _shifted(start: Vector, step: Vector) -> Vector:
    return start[0] + step[0], start[1] + step[1], start[2] + step[2]


def _scaled(vector: Vector, factor: float) -> Vector:
    return vector[0] * factor, vector[1] * factor, vector[2] * factor


def _product(left: Vector, right: Vector) -> Vector:
    (a, b, c, d), (x, y, z, w) = left, right
    return (
        d * x + a * w + b * z - c * y,
        d * y - a * z + b * w + c * x,
        d * z + a * y - b * x + c * w,
        d * w - a * x - b * y - c * z,
    )


def _turn(start: Vector, end: Vector) -> Vector:
    """The rotation vector of the short way, whatever the quaternions' signs and lengths."""
    *axis, cosine = _product(end, (-start[0], -start[1], -start[2], start[3]))
    sine = math.hypot(*axis)
    return _scaled(axis, math.copysign(2 * math.atan2(sine, abs(cosine)) / sine, cosine) if sine else 0.0)


def _turned(start: Vector, step: Vector) -> Vector:
    angle = math.hypot(*step)
    return _product((*_scaled(step, math.sin(angle / 2) / angle), math.cos(angle / 2)), start) if angle else start


class _Space(NamedTuple):
    columns: slice
    between: Callable[[Vector, Vector], Vector]
    moved: Callable[[Vector, Vector], Vector]


_POSITIONS, _ROTATIONS = _Space(POSITION, _shift, _shifted), _Space(ROTATION, _turn, _turned)


class PoseLimiter(Limiter):
    def _tracks(self, kept: Spline, wanted: np.ndarray, longest: np.ndarray, look_ahead: int) -> list[list[float]]:
        position, rotation = self._runners(kept)
        position.track(wanted[:, POSITION].tolist(), float(longest[0]), look_ahead)
        rotation.track(
            wanted[:, ROTATION].tolist(), min(_TURNING_SHARE * float(longest[-1]), _LONGEST_TURN), look_ahead
        )
        return [*position.braked(), *rotation.braked()]

    def _brakes(self, kept: Spline) -> list[list[float]]:
        return [column for runner in self._runners(kept) for column in runner.braked()]

    def _runners(self, kept: Spline) -> tuple[_Runner, _Runner]:
        turns, limits = self._turns(kept).tolist(), self._limits
        box = limits.low[POSITION].tolist(), limits.high[POSITION].tolist()
        return _Runner(_POSITIONS, kept, turns[0], box), _Runner(_ROTATIONS, kept, turns[-1], None)


class _Runner:
    """Lays the control points of a position or a rotation. `turn` is the most by which a step may change."""

    def __init__(self, space: _Space, kept: Spline, turn: float, box: tuple[Vector, Vector] | None) -> None:
        before, self._place = kept.points[-2:, space.columns].tolist()
        self._space, self._turn, self._box = space, turn, box
        self._step = space.between(before, self._place)
        self._points: list[Vector] = []

    def track(self, targets: Sequence[Vector], longest: float, look_ahead: int) -> None:
        between, turn = self._space.between, self._turn
        strides = list(map(between, targets, targets[1:]))
        path = np.cumsum([(0.0, 0.0, 0.0), *strides], axis=0)
        bounds = [(bound - path[:-1]).tolist() for bound in reach(path, look_ahead)]
        for was, stride, lows, highs in zip(targets, strides, *bounds, strict=False):
            gap = between(self._place, was)
            heading = self._heading(_shortened(_shifted(stride, self._step_for(gap)), longest))
            heading = [
                min(max(own, min(off + low, 0)), max(off + high, 0))
                for own, off, low, high in zip(heading, gap, lows, highs, strict=True)
            ]
            step = _shifted(self._step, _shortened(_shift(self._step, self._step_for(heading)), turn))
            self._take(step if self._can_brake_after(step) else self._slower())

    def braked(self) -> list[list[float]]:
        """Each column's points, with a straight brake after them."""
        while math.hypot(*self._step) > self._turn:
            self._take(self._slower())
        return np.reshape(self._points, (-1, len(self._place))).T.tolist()

    def _take(self, step: Vector) -> None:
        # Rounding must not keep a spline from coming to rest.
        self._step = step if math.hypot(*step) > _ROUNDING else (0.0, 0.0, 0.0)
        self._place = self._space.moved(self._place, self._step)
        self._points.append(self._place)

    def _slower(self) -> Vector:
        return _shortened(self._step, max(math.hypot(*self._step) - self._turn, 0))

    def _heading(self, step: Vector) -> Vector:
        """`step` and the ever shorter ones that brake after it, added up."""
        length = math.hypot(*step)
        later = length // self._turn
        return _scaled(step, (later + 1) * (1 - later * self._turn / 2 / length)) if later else step

    def _step_for(self, heading: Vector) -> Vector:
        return _shortened(heading, longest_step(math.hypot(*heading), self._turn))

    def _can_brake_after(self, step: Vector) -> bool:
        """Inside the box, or no further outside than it is already bound to go."""
        if self._box is None:
            return True
        place = self._place
        rests = _shifted(place, self._heading(step)), _shifted(place, self._heading(self._slower()))
        return all(
            min(low, braked, own) - _ROUNDING <= rest <= max(high, braked, own) + _ROUNDING
            for low, high, rest, braked, own in zip(*self._box, *rests, place, strict=True)
        )


def _shortened(vector: Vector, longest: float) -> Vector:
    length = math.hypot(*vector)
    return _scaled(vector, longest / length) if length > longest else vector
