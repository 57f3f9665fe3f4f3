"""Readings that no arm could have given are held back until later ones bear them out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from dpa_ros.util.clock import MILLISECOND, SECOND

_STAMP_JITTER = 20 * MILLISECOND
_LONGEST_GAP = 200 * MILLISECOND  # after a longer silence too, one reading alone moves nothing far
_DOUBT = 100 * MILLISECOND
_MEMORY = 1500 * MILLISECOND  # outlasts the gaps of a second publisher at 1 Hz
_REFUTED_OFTEN = 3


class JumpFilter:
    """Between readings, a joint may move twice as fast as its speed limit, or as it has just been moving."""

    def __init__(self, distance: Callable[[Any, Any], float], speed: float, tolerance: float) -> None:
        self._distance = distance
        self.speed, self.tolerance = speed, tolerance
        self.clear()

    def clear(self) -> None:
        self._last: tuple[int, Any] | None = None  # that was believed, with its stamp
        self._last_speed = self.jump = 0.0
        self._held_since: int | None = None
        self._refuted: deque[int] = deque(maxlen=_REFUTED_OFTEN)  # when readings came back from a jump

    def believes(self, stamp: int, reading: Any, now: int) -> bool:
        then, last = self._last or (stamp, reading)
        step, seconds = self._distance(reading, last), (min(abs(stamp - then), _LONGEST_GAP) + _STAMP_JITTER) / SECOND
        if step > self.tolerance + 2 * max(self.speed, self._last_speed) * seconds:
            if self._held_since is None:
                self._held_since, self.jump = now, step
            if now - self._held_since < _DOUBT:
                return False
        elif self._held_since is not None and step < self.jump / 2:
            self._refuted.append(now)
        self._last, self._last_speed, self._held_since = (stamp, reading), step / seconds, None
        return True

    def is_unsteady(self, now: int) -> bool:
        """A reading is in doubt, or has lately been refuted. Then it is not known which is the true one."""
        return self._held_since is not None or bool(self._refuted and now - self._refuted[-1] < _MEMORY)

    def keeps_jumping(self, now: int) -> bool:
        return len(self._refuted) == _REFUTED_OFTEN and now - self._refuted[0] < 2 * _MEMORY and self.is_unsteady(now)

    def describe(self, label: str) -> str:
        return (
            f"{label} jumps by {self.jump:.3g}; look for a second publisher, such as joint_state_publisher, "
            "or for noise raise position_tolerance, or for an angle that wraps set the joint's `continuous`"
        )
