"""Checks each message before it goes out. It knows only the limits and where the command now is.

It works out for itself what the controller will make of a message, so a bug upstream gives a stop and not a leap.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from numpy.polynomial import Polynomial

from dpa_ros.config.limits import Limits
from dpa_ros.control.outputs.publisher import Trajectory
from dpa_ros.control.spline import Kinematics
from dpa_ros.control.status import Cause, Stop
from dpa_ros.util.clock import MILLISECOND, SECOND

SHORTEST_SEGMENT = 10 * MILLISECOND
_ROUNDING = 1.001
_QUANTITIES = ("speed", "acceleration", "jerk")


def _derivatives_of_powers(times: np.ndarray, orders: int) -> np.ndarray:
    return np.array([[Polynomial.basis(power).deriv(order)(times) for power in range(6)] for order in range(orders)])


# From the position and two derivatives at both ends of a segment, to a quintic and three derivatives along it.
_ENDS = _derivatives_of_powers(np.array([0.0, 1.0]), 3).transpose(2, 0, 1).reshape(6, 6)
_COEFFICIENTS = np.linalg.inv(_ENDS)
_QUINTIC = (_derivatives_of_powers(np.linspace(0, 1, 9), 4).transpose(0, 2, 1) @ _COEFFICIENTS).reshape(-1, 6)


class Validator:
    """Each check raises `Stop` rather than pass a limit."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._rates = _ROUNDING * np.array([limits.speed, limits.acceleration, limits.jerk])
        self._slack = limits.tolerance / 100

    def check(self, command: Trajectory, now: int, current: Kinematics) -> None:
        """`current` is the controller's command at `now`, on its clock."""
        times = (command.stamp or now) + command.offsets
        accelerations = 0 * command.positions if command.accelerations is None else command.accelerations
        knots = np.array([command.positions, command.velocities, accelerations])
        self._require((knots[1:, -1] == 0).all(axis=0), "end at rest")
        if times[0] > now:  # the controller sets out for the first point from where it is
            times, knots = np.append(now, times), np.concatenate([np.array(current)[:, None], knots], axis=1)
        spans = times[1:] - times[:-1]
        self._require(np.array([times[-1] > now and spans.min() >= SHORTEST_SEGMENT]), "timing")

        scales = (spans / SECOND)[:, None] ** np.arange(4)[:, None, None]
        ends = np.concatenate([knots[:, :-1] * scales[:3], knots[:, 1:] * scales[:3]])
        ends[::3] -= knots[0, :-1]  # or a large position would round away a short segment's jerk
        along = (_QUINTIC @ ends.reshape(6, -1)).reshape(4, -1, *ends.shape[1:])
        positions, (velocity, acceleration, jerk) = along[0] + knots[0, :-1], along[1:] / scales[1:, None]
        rates = np.array([*self._limits.rates(positions, velocity, acceleration), np.abs(jerk)])
        rates = rates.max(axis=1).max(axis=1)  # far quicker than both axes at once

        segment = int(times.searchsorted(now, side="right")) - 1
        powers = ((now - times[segment]) / spans[segment]) ** np.arange(6)
        joined = knots[0, segment] + powers @ _COEFFICIENTS @ ends[:, segment]
        self._require(np.abs(joined - current.position) <= self._slack, "place")
        for rate, limit, quantity in zip(rates, self._rates, _QUANTITIES, strict=True):
            self._require(rate <= limit, f"{quantity} limit")
        ahead = positions[:, segment:]
        self.check_inside(np.array([ahead.min(axis=0), ahead.max(axis=0)]), knots[0, segment], current.position)

    def check_inside(self, positions: np.ndarray, *were: np.ndarray) -> None:
        """A joint that is outside its limits already may stay there, but go no further."""
        low, high = reduce(np.minimum, were, self._limits.low), reduce(np.maximum, were, self._limits.high)
        inside = (low - self._slack / 100 <= positions) & (positions <= high + self._slack / 100)
        self._require(inside.reshape(-1, len(low)).all(axis=0), "position limit")

    def _require(self, holds: np.ndarray | np.bool_, what: str) -> None:
        """NaN fails every comparison, and so does not hold."""
        if not holds.all():
            joint = self._limits.joints[int(np.argmin(holds))]
            raise Stop(
                Cause.VALIDATOR,
                f"a command for {joint} would not keep its {what}, and was not sent; please report this",
            )
