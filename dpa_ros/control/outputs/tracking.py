"""Where a trajectory controller is along the spline that it was sent, by the reference that it reports."""

from __future__ import annotations

from collections import deque

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.control.outputs.publisher import ControllerState
from dpa_ros.control.spline import Kinematics, Spline
from dpa_ros.util.clock import MILLISECOND, SECOND

_USUAL_AGE = 50 * MILLISECOND
_RATE_WINDOW = 150 * MILLISECOND
_FULL_RATE = 0.98
_SEARCH = np.linspace(0, 1, 49)
_VELOCITY_SECONDS = 0.05  # a difference of velocity counts as the distance that it makes in this time


class TrackingMonitor:
    """Speed scaling makes a controller's *cursor*, its time along the spline, pass more slowly than its clock."""

    def __init__(self) -> None:
        self.state: ControllerState | None = None
        self._before: ControllerState | None = None
        self._leads: deque[int] = deque(maxlen=64)  # of each state's stamp over its arrival
        self.lead = 0  # of the controller's clock over this node's
        self.slip = 0  # the stamp less the cursor
        self._slips: deque[tuple[int, int]] = deque()  # each with its stamp
        self.rate = 1.0
        self.is_on_spline = True

    def add(self, state: ControllerState, now: int) -> None:
        if abs(state.stamp - now - self.lead) > SECOND:
            self._leads.clear()
        self._before, self.state = self.state, state
        self._leads.append(state.stamp - now)
        self.lead = max(self._leads)

    def age(self, now: int) -> int:
        return now + self.lead - self.state.stamp if self.state else now

    def is_fresh(self, now: int) -> bool:
        """Whether the next state is not overdue."""
        interval = self.state.stamp - self._before.stamp if self.state and self._before else 0
        return self.state is not None and self.age(now) <= min(max(_USUAL_AGE, 2 * interval), 5 * _USUAL_AGE)

    def cursor(self, now: int) -> int:
        return now + self.lead - self.slip - round((1 - self.rate) * self.age(now))

    def restart(self) -> None:
        """The controller is given a spline that is made from its reference."""
        self.rate, self.is_on_spline = 1.0, True
        self._slips.clear()

    @property
    def reference(self) -> Kinematics:
        assert self.state is not None
        _, position, *rates = self.state
        return Kinematics(position, *(0 * position if rate is None else rate for rate in rates))

    def step(self, limits: Limits) -> tuple[np.ndarray, float]:
        """How far the reference went between the last two states, and in how many seconds."""
        assert self.state is not None
        before = self._before or self.state
        return limits.distance(self.state.position, before.position), (self.state.stamp - before.stamp) / SECOND

    def locate(self, spline: Spline, limits: Limits, tolerance: np.ndarray) -> None:
        """Finds the newest reference on `spline`. Where that stands still, the cursor is taken to keep time."""
        state = self.state
        assert state is not None

        def misses(cursors: np.ndarray) -> np.ndarray:
            position, velocity, _ = spline.at(cursors)
            errors = limits.distance(position, state.position)
            if state.velocity is not None:
                errors += _VELOCITY_SECONDS * np.abs(velocity - state.velocity)
            return (errors / tolerance).max(axis=-1)

        cursor = state.stamp - self.slip
        self.is_on_spline = bool(misses(np.array([cursor]))[0] <= 0.1)
        if not self.is_on_spline:
            since = self._slips[-1][0] if self._slips else (self._before or state).stamp
            first, last = since - self.slip - spline.spacing, cursor + spline.spacing // 2
            for _ in range(2):
                cursors = first + np.rint((last - first) * _SEARCH).astype(np.int64)
                # Of the places that fit alike, the nearest to where the clock would have it.
                best = int(np.argmin((found := misses(cursors)) + np.abs(cursors - cursor) / SECOND))
                first, last = cursors[max(best - 1, 0)], cursors[min(best + 1, len(cursors) - 1)]
            self.is_on_spline = bool(found[best] <= 1)
            if not self.is_on_spline:
                return
            self.slip = state.stamp - int(cursors[best])
        self._slips.append((state.stamp, self.slip))
        while len(self._slips) > 2 and self._slips[1][0] <= state.stamp - _RATE_WINDOW:
            self._slips.popleft()
        then, slip = self._slips[0]
        rate = 1 - (self.slip - slip) / max(state.stamp - then, 1)
        self.rate = 1.0 if rate > _FULL_RATE else max(rate, 0.0)
