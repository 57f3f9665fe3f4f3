"""The supervisor's time, its jumps, and how long the node has stood still."""

from __future__ import annotations

from collections.abc import Callable

from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND

_SLOWEST_TICK = 250 * MILLISECOND
_SMALLEST_JUMP = 20 * MILLISECOND
_SMALLEST_STALL = 200 * MILLISECOND


class RobotClock:
    def __init__(
        self, read: Callable[[], int], steady: Callable[[], int] | None, buffer: ObservationBuffer, *, simulated: bool
    ) -> None:
        """`steady` is a clock that never jumps. Without it, only a jump back is noticed."""
        self._read, self._steady, self._simulated = read, None if simulated else steady, simulated
        self._joints = [*buffer.joints.values(), *buffer.poses.values()]
        self._last = self._compared() or (read(), 0)
        self._latest = 0  # so that time does not go back when the joint states are dropped
        self._ticked_at: int | None = None
        self._stall = 0, 0  # the length of the last, and when it ended

    def now(self) -> int:
        now = self._read()
        if not self._simulated:
            return now
        # A simulator's /clock may tick ten times a second, and its joint states tell the time in between.
        stamps = (series.stamps[-1] for series in self._joints if series.stamps)
        self._latest = max([now, *(stamp for stamp in (self._latest, *stamps) if stamp <= now + _SLOWEST_TICK)])
        return self._latest

    def tick(self) -> None:
        """Call it every few tens of milliseconds."""
        if self._steady is not None:
            self._stall, self._ticked_at = self._last_stall(self._steady()), self._steady()

    @property
    def stall(self) -> int:
        """For how long `tick` was not called, if that was just now. Otherwise 0."""
        if self._steady is None:
            return 0
        length, end = self._last_stall(now := self._steady())
        return length if now - end < _SMALLEST_STALL else 0

    def _last_stall(self, now: int) -> tuple[int, int]:
        gap = 0 if self._ticked_at is None else now - self._ticked_at
        return (gap, now) if gap > _SMALLEST_STALL else self._stall

    def take_jump(self) -> int:
        """By how much the clock has jumped since the last call, or 0."""
        if (compared := self._compared()) is None:
            return 0
        (then, steady_then), (now, steady_now), self._last = self._last, compared, compared
        if now < then:
            self._latest = 0
        if self._steady is None or not steady_then:
            return now - then if now < then - (0 if self._simulated else _SMALLEST_JUMP) else 0
        jump = (now - then) - (steady_now - steady_then)
        return jump if abs(jump) > _SMALLEST_JUMP else 0

    def _compared(self) -> tuple[int, int] | None:
        """Both clocks at one moment, or None if the thread was held up between them."""
        if self._steady is None:
            return self._read(), 0
        before, now, after = self._steady(), self._read(), self._steady()
        return (now, after) if after - before < _SMALLEST_JUMP // 4 else None
