"""Who made a recording's motion: the policy's waypoints, against what the limits let out, against the arm."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dpa_ros.config.limits import POSE_SIZE
from dpa_ros.config.pose_limits import apart
from dpa_ros.record.format import MEASURED, POSE_VALUES, SENT, PointEntry, StatusEntry, TrajectoryEntry, topic_under
from dpa_ros.replay.recording_entries import DueRow, RecordedChunk, Setup
from dpa_ros.replay.source import Moved
from dpa_ros.util.clock import MILLISECOND, SECOND

_SAME_TIME = 25 * MILLISECOND
_STREAM_POINTS = 32  # between any two of which a speed is taken
_MAX_UNMEASURED_ROWS = 1024


def _tolerances(limits: dict[str, Any]) -> list[float]:
    """Version 1 of the recording has five times each, under another name."""
    return limits.get("tolerance") or [distance / 5 for distance in limits.get("noticeable", [])]


class _Measures:
    """What is judged: each joint, and each pose's position and rotation."""

    def __init__(self, setup: Setup) -> None:
        joints, poses = setup.limits.get("joints", []), setup.pose_limits
        self.names = [*joints, *(f"{pose}.{part}" for pose in poses for part in ("position", "rotation"))]
        pairs = (tolerance for own in poses.values() for tolerance in _tolerances(own))
        self.tolerances = np.array([*_tolerances(setup.limits), *pairs], float)
        self._columns = [*joints, *(f"{pose}.{value}" for pose in poses for value in POSE_VALUES)]
        self._at_origin = np.array([0.0] * len(joints) + [0, 0, 0, 0, 0, 0, 1] * len(poses))
        self._wraps = np.array(setup.limits.get("continuous", []), bool)
        self._first_columns = [*joints, *(f"{pose}.{value}" for pose in poses for value in ("x", "qx"))]

    def among(self, columns: Sequence[str]) -> list[int]:
        return [index for index, name in enumerate(self._first_columns) if name in columns]

    def distances(self, columns: Sequence[str], first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """(rows, measures), between rows that have these columns."""
        first, second, joints = self._whole(columns, first), self._whole(columns, second), len(self._wraps)
        gaps = (first - second)[:, :joints]
        of_joints = np.abs(np.where(self._wraps, (gaps + np.pi) % (2 * np.pi) - np.pi, gaps))
        poses = (slice(start, start + POSE_SIZE) for start in range(joints, len(self._columns), POSE_SIZE))
        return np.hstack([of_joints, *(apart(first[:, pose], second[:, pose]) for pose in poses)])

    def _whole(self, columns: Sequence[str], rows: np.ndarray) -> np.ndarray:
        rows = np.atleast_2d(rows)
        whole = np.tile(self._at_origin, (len(rows), 1))
        known = [index for index, name in enumerate(columns) if name in self._columns]
        whole[:, [self._columns.index(columns[index]) for index in known]] = rows[:, known]
        return whole


class MotionTally:
    """Give it a recording's entries in order."""

    def __init__(self) -> None:
        self._moved: dict[str, Moved] = {}
        self._setup: Setup | None = None
        self._measures: _Measures | None = None
        self._chunk: int | None = None  # the number of the one in force
        self._state = ""
        self._trained_speeds: dict[str, float] = {}  # the highest of the chunk in force
        self._row: DueRow | None = None
        self._fastest_sent: dict[str, float] = {}
        self._reading: PointEntry | None = None
        self._unmeasured: deque[DueRow] = deque(maxlen=_MAX_UNMEASURED_ROWS)
        self._streams: defaultdict[str, deque[PointEntry]] = defaultdict(deque)
        self._early: deque[TrajectoryEntry] = deque(maxlen=16)  # a chunk's commands are recorded before it
        self._grippers: set[str] = set()

    @property
    def moved(self) -> list[Moved]:
        """Commands read off at the rows' times can seem faster than any that was sent, as across a seam."""
        sent = self._fastest_sent
        return [
            replace(moved, sent_speed=min(moved.sent_speed or 0.0, sent[name]) if name in sent else None)
            for name, moved in self._moved.items()
            if moved.rows
        ]

    def add(self, entry: object) -> None:
        if isinstance(entry, StatusEntry):
            self._add_status(entry)
        elif isinstance(entry, RecordedChunk):
            self._add_chunk(entry)
        elif self._measures is None:
            self._early.extend([entry] if isinstance(entry, TrajectoryEntry) else [])
        elif isinstance(entry, DueRow):
            self._add_row(self._measures, entry)
        elif isinstance(entry, TrajectoryEntry):
            rows = entry.positions
            self._add_sent(self._measures, entry.names, rows[:-1], rows[1:], np.diff(entry.offsets))
        elif isinstance(entry, PointEntry) and entry.topic == MEASURED:
            self._add_reading(self._measures, entry)
        elif isinstance(entry, PointEntry) and entry.is_velocity:
            way = entry.position[None]  # in one second
            self._add_sent(self._measures, entry.names, 0 * way, way, np.array([SECOND]))
        elif isinstance(entry, PointEntry) and entry.topic not in self._grippers:  # a goal has no speed
            self._add_streamed(self._measures, entry)

    def _add_status(self, status: StatusEntry) -> None:
        if status.pace < 1:  # then what is asked at each time is slowed too
            for name, speed in self._trained_speeds.items():
                self._moved[name].asked_speed = max(self._moved[name].asked_speed, speed)
        if status.state != self._state:
            self._streams.clear()
        if status.state != "running":
            self._chunk = self._row = None
            self._unmeasured.clear()
        self._state = status.state

    def _add_chunk(self, chunk: RecordedChunk) -> None:
        if chunk.setup is not self._setup:
            self._setup, measures, config = chunk.setup, _Measures(chunk.setup), chunk.setup.config
            self._measures = measures if measures.names else None
            self._moved |= {name: Moved(name) for name in measures.names if name not in self._moved}
            topics = (key.removesuffix("type") + "topic" for key, kind in config.items() if kind == "gripper_action")
            self._grippers = {topic_under(SENT, config.get(key, "")) for key in topics}
        if self._measures is None or (waypoints := chunk.waypoints()) is None:
            return
        while self._early:
            self.add(self._early.popleft())
        self._chunk = chunk.number
        steps = self._measures.distances(waypoints.names, waypoints.positions[2:], waypoints.positions[1:-1])
        speeds = steps.max(axis=0, initial=0) * chunk.setup.config["rate"]
        self._trained_speeds = dict(zip(self._measures.names, speeds.tolist(), strict=True))
        if chunk.setup.config["shadow"]:  # it sets out from the arm, not from the last chunk
            self._row = None

    def _add_row(self, measures: _Measures, row: DueRow) -> None:
        """What is asked goes by the plan's time, so a command that is only slowed has not been changed."""
        if self._chunk is None or self._setup is None:
            return
        number, before, self._row = self._chunk, self._row, row
        changes = measures.distances(row.names, row.asked, row.commanded)[0].tolist()
        for name, change, tolerance in zip(measures.names, changes, measures.tolerances.tolist(), strict=True):
            moved = self._moved[name]
            moved.rows += 1
            moved.changed += change > tolerance
            if change > moved.largest_change:
                moved.largest_change, moved.largest_change_chunk = change, number
        # Over the short time between two chunks' rows, a small step at the seam would pass for a high speed.
        if before and (seconds := (row.stamp - before.stamp) / SECOND) * self._setup.config["rate"] > 0.5:
            now, then = (np.stack([each.asked, each.commanded]) for each in (row, before))
            speeds = measures.distances(row.names, now, then).T / seconds
            for name, (asked, sent) in zip(measures.names, speeds.tolist(), strict=True):
                moved = self._moved[name]
                moved.asked_speed, moved.sent_speed = max(moved.asked_speed, asked), max(moved.sent_speed or 0.0, sent)
        if not self._setup.config["shadow"]:
            self._unmeasured.append(row)

    def _add_streamed(self, measures: _Measures, point: PointEntry) -> None:
        """A point is stamped a little after it was made, so the time counts from the stamp before the first."""
        points = self._streams[point.topic]
        if points and point.stamp < points[-1].stamp:
            points.clear()
        points.append(point)
        if len(points) >= _STREAM_POINTS:
            stamps, rows = np.array([each.stamp for each in points]), np.array([each.position for each in points])
            before, last = np.triu_indices(len(points), 2)
            self._add_sent(measures, point.names, rows[before + 1], rows[last], stamps[last] - stamps[before])
            for _ in range(len(points) // 2):
                points.popleft()

    def _add_sent(
        self, measures: _Measures, columns: Sequence[str], starts: np.ndarray, ends: np.ndarray, spans: np.ndarray
    ) -> None:
        if (spans > 0).any():
            distances = measures.distances(columns, ends, starts)[spans > 0]
            speeds = (distances * SECOND / spans[spans > 0, None]).max(0)
            for index in measures.among(columns):
                name = measures.names[index]
                self._fastest_sent[name] = max(self._fastest_sent.get(name, 0.0), float(speeds[index]))

    def _add_reading(self, measures: _Measures, reading: PointEntry) -> None:
        before, self._reading = self._reading or reading, reading
        while self._unmeasured and self._unmeasured[0].stamp <= reading.stamp:
            row = self._unmeasured.popleft()
            nearest = before if abs(before.stamp - row.stamp) < reading.stamp - row.stamp else reading
            if abs(nearest.stamp - row.stamp) <= _SAME_TIME and nearest.names == row.names:
                errors = measures.distances(row.names, row.commanded, nearest.position)[0].tolist()
                for name, error in zip(measures.names, errors, strict=True):
                    if not np.isnan(error):  # a base has no reading
                        self._moved[name].arm_error = max(self._moved[name].arm_error or 0.0, error)
