"""Two sources that disagree about a joint.

A message does not say who sent it, so this goes by the readings alone. Those of two such sources jump to and fro
over a band of positions in which none ever lands. A relay that is merely late jumps back too, but then follows the
joint through the band.
"""

from __future__ import annotations

from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe.wraps import short_way
from dpa_ros.util.clock import MILLISECOND, SECOND

_LATEST_RELAY = 250 * MILLISECOND
_MEMORY = 1500 * MILLISECOND  # outlasts the gaps of a source at 1 Hz
_JUMPS = 4  # one stray reading makes two
_STRIDES = 3  # two readings in a row may be lost
_FASTEST = 250  # tolerances a second, for a joint with no speed limit
_TOLERANCES = 2  # noise may take a reading a tolerance either way


class _Band:
    def __init__(self, low: float, high: float, now: int) -> None:
        self.low, self.high = self._below, self._above = low, high
        self.first_jump = self.last_jump = now
        self.jumps = 0

    def narrow(self, position: float) -> float:
        """Returns the width that is left, less what a joint that moves so far between readings could step over."""
        if position < (self.low + self.high) / 2:
            stride, self._below, self.low = position - self._below, position, max(self.low, position)
        else:
            stride, self._above, self.high = position - self._above, position, min(self.high, position)
        return self.high - self.low - _STRIDES * abs(stride)


class Disagreement:
    """Watches one joint."""

    def __init__(self, robot: RobotConfig, joint: str) -> None:
        self._joint, self._continuous = joint, joint in robot.continuous_joints
        self.set_limits(robot)
        self.clear()

    def set_limits(self, robot: RobotConfig) -> None:
        own, settings = robot.settings.joint(self._joint), robot.settings
        self._tolerance = _TOLERANCES * (own.position_tolerance or settings.position_tolerance)
        self._speed = min(own.max_speed or settings.max_speed, _FASTEST * self._tolerance) / SECOND

    def clear(self) -> None:
        self._last: tuple[str, float, float] | None = None  # topic, reading, and that reading unwrapped
        self._stamp = 0
        self._band: _Band | None = None
        self._trouble, self._until = "", 0

    def check(self, topic: str, stamp: int | None, reading: float, now: int, *, one_source: bool) -> None:
        """Call it with every reading, and with no `stamp` if that was refused. `one_source` vouches for the topic."""
        last_topic, last_reading, before = self._last or (topic, reading, reading)
        after = before + short_way(reading - last_reading, self._continuous)
        gap = 0 if stamp is None else abs(stamp - self._stamp)
        self._last, self._stamp = (topic, reading, after), stamp or self._stamp
        if self._band and (self._band.narrow(after) <= self._tolerance or now - self._band.last_jump > _MEMORY):
            self._band = None
        if abs(after - before) <= self._tolerance + self._speed * gap or (one_source and topic == last_topic):
            return
        band, (low, high) = self._band, sorted((before, after))
        if band is None or not low < (band.low + band.high) / 2 < high:
            band = self._band = _Band(low, high, now)
        band.jumps, band.last_jump = band.jumps + 1, now
        if band.jumps >= _JUMPS and now - band.first_jump > _LATEST_RELAY:
            sources = f"two publishers on {topic}" if topic == last_topic else f"{last_topic} and {topic}"
            self._until = now + _MEMORY
            self._trouble = (
                f"{sources} disagree about the joint {self._joint}, with {last_reading:.3g} and {reading:.3g}; stop "
                f"the second publisher, such as joint_state_publisher, or name two arms' joints NAMESPACE/{self._joint}"
            )

    def problem(self, now: int) -> str:
        return self._trouble if now < self._until else ""
