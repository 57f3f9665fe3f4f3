"""Who made a recording's motion: the policy's targets, against what the limits let out, against the arm."""

from __future__ import annotations

from collections import deque

import numpy as np

from dpa_ros.config.pose_limits import apart
from dpa_ros.config.robot import POSE_SIZE
from dpa_ros.control.clamps import CHANGED
from dpa_ros.record.reader import DueRow, Measured, RecordedChunk, Setup
from dpa_ros.replay.summary import Moved
from dpa_ros.util.clock import MILLISECOND, SECOND

_SAME_TIME = 25 * MILLISECOND
_MAX_UNMEASURED_ROWS = 1024


class MotionTally:
    """Give it a recording's entries in order."""

    def __init__(self) -> None:
        self.moved: dict[str, Moved] = {}
        self._chunk: tuple[int, Setup] | None = None
        self._row: DueRow | None = None
        self._reading: Measured | None = None
        self._unmeasured: deque[tuple[DueRow, Setup]] = deque(maxlen=_MAX_UNMEASURED_ROWS)

    def add_chunk(self, chunk: RecordedChunk) -> None:
        if chunk.is_used:
            self._chunk = chunk.number, chunk.setup
            if chunk.setup.config["shadow"]:  # it sets out from the arm, not from the last chunk
                self._row = None

    def add_row(self, row: DueRow) -> None:
        if self._chunk is None:
            return
        (number, setup), before, self._row = self._chunk, self._row, row
        changes = _distances(setup, row.asked, row.commanded)
        asked_speeds = sent_speeds = np.zeros(len(changes))
        # Over the short time between two chunks' rows, a small step at the seam would pass for a high speed.
        if before and (seconds := (row.stamp - before.stamp) / SECOND) * setup.config["rate"] > 0.5:
            asked_speeds = _distances(setup, row.asked, before.asked) / seconds
            sent_speeds = _distances(setup, row.commanded, before.commanded) / seconds
        for index, (name, noticeable) in enumerate(_measures(setup).items()):
            moved, change = self.moved.setdefault(name, Moved(name)), float(changes[index])
            moved.rows += 1
            moved.changed += change > CHANGED * noticeable
            if change > moved.largest_change:
                moved.largest_change, moved.largest_change_chunk = change, number
            moved.asked_speed = max(moved.asked_speed, float(asked_speeds[index]))
            moved.sent_speed = max(moved.sent_speed, float(sent_speeds[index]))
        if not setup.config["shadow"]:
            self._unmeasured.append((row, setup))

    def add_reading(self, reading: Measured) -> None:
        before, self._reading = self._reading or reading, reading
        while self._unmeasured and self._unmeasured[0][0].stamp <= reading.stamp:
            row, setup = self._unmeasured.popleft()
            nearest = before if abs(before.stamp - row.stamp) < reading.stamp - row.stamp else reading
            if abs(nearest.stamp - row.stamp) <= _SAME_TIME:
                for name, error in zip(_measures(setup), _distances(setup, row.commanded, nearest.pose), strict=True):
                    self.moved[name].arm_error = max(self.moved[name].arm_error or 0.0, float(error))

    def end(self) -> None:
        """Of a motion."""
        self._chunk = self._row = None
        self._unmeasured.clear()


def _measures(setup: Setup) -> dict[str, float]:
    """By name, the distance that is noticeable for each."""
    measures = dict(zip(setup.limits.get("joints", ()), setup.limits.get("noticeable", ()), strict=True))
    for name, limits in setup.pose_limits.items():
        measures[f"{name}.position"], measures[f"{name}.rotation"] = limits["noticeable"]
    return {name: float(distance) for name, distance in measures.items()}


def _distances(setup: Setup, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between two rows of targets, for each of the measures."""
    wraps = np.array(setup.limits.get("continuous", ()), bool)
    gaps = (first - second)[: len(wraps)]
    poses = (row[len(wraps) :].reshape(-1, POSE_SIZE) for row in (first, second))
    return np.append(np.abs(np.where(wraps, (gaps + np.pi) % (2 * np.pi) - np.pi, gaps)), apart(*poses))
