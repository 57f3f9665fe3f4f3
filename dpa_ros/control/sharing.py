"""Makes way for another node that commands the same controller, such as a teleoperator."""

from __future__ import annotations

from dpa_ros.control.link import Link
from dpa_ros.control.port import Overheard, Port
from dpa_ros.util.clock import MILLISECOND, SECOND

_QUIET_TIME = 500 * MILLISECOND  # after which the other node is taken to have finished
_LONGEST_COMMAND = 60 * SECOND


class Sharing:
    """After another's command the controller is on no curve of ours, so even a brake would be a leap."""

    def __init__(self, port: Port, topic: str) -> None:
        self._port, self._topic = port, topic
        self._last: Overheard | None = port.peer.overheard
        self._heard_at: int | None = None

    def make_way(self, link: Link, now: int) -> str:
        """Returns who is commanding, or nothing."""
        if (overheard := self._port.peer.overheard) is not self._last:
            self._last, self._heard_at = overheard, now
        if self._last is None or self._heard_at is None:
            return ""
        link.let_go(self._last.point)  # each time, since the arm is still settling
        is_over = now > self._heard_at + min(self._last.duration, _LONGEST_COMMAND) + _QUIET_TIME
        self._heard_at = None if is_over else min(self._heard_at, now)  # the clock may have jumped back
        return f"{self._port.peer.other_publisher or 'another node'} is commanding {self._topic}"
