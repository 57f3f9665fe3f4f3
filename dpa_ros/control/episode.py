"""One attempt at a task, from its start to its end. Pauses, stops and switches of skill happen within it."""

from __future__ import annotations

from enum import Enum

from dpa_ros.control.stops import Cause
from dpa_ros.util.clock import SECOND


class Ending(Enum):
    DURATION = "duration"
    REQUEST = "request"


class Episode:
    def __init__(self, number: int = 0) -> None:
        """Number 0 stands for the time before the first."""
        self.number = number
        self.ending: Ending | Cause | None = None  # a cause if the robot was stopped when it was ended
        self.is_open = number > 0
        self.owes_start_move = True
        self.seconds = 0.0  # for which the policy has run
        self._counted_until: int | None = None

    def count(self, now: int, *, is_running: bool) -> None:
        if is_running and self._counted_until is not None:
            self.seconds += max(now - self._counted_until, 0) / SECOND
        self._counted_until = now if is_running else None
        self.owes_start_move &= not is_running

    def end(self, ending: Ending | Cause) -> None:
        if self.is_open:
            self.is_open, self.ending = False, ending
