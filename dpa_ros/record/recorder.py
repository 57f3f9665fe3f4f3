"""What the node tells a recording. Each call is quick, and leaves the encoding and the writing to a thread."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.publisher import ControllerInfo, ControllerState, Publisher, Trajectory
from dpa_ros.control.status import Status
from dpa_ros.control.supervisor import ChunkEvent, PositionSample
from dpa_ros.errors import InputError
from dpa_ros.record.format import (
    ASKED,
    COMMANDED,
    MEASURED,
    SENT,
    STATUS_PERIOD,
    ChunkEntry,
    Entry,
    PointEntry,
    StatusEntry,
    TrajectoryEntry,
    require_bag_libraries,
    topic_under,
    waypoint_names,
)
from dpa_ros.util.files import user_path

if TYPE_CHECKING:
    from dpa_ros.record.writer import Writer

logger = logging.getLogger(__name__)

_MEGABYTE = 1_000_000


class Recorder:
    """With no `folder` it does nothing. Use it from the supervisor's thread."""

    def __init__(self, folder: str, megabytes: float, before_stop: float, clock: Callable[[], int]) -> None:
        self._clock, self._refusal = clock, ""
        self._writer = self._start(folder, megabytes, before_stop) if folder else None
        self._status: tuple[object, ...] = ()
        self._status_at, self._was_moving = 0, False
        self._chunks = self._episode = self._episode_start = self._sampled_at = self._measured_at = 0

    @property
    def problem(self) -> str:
        """For the diagnostics: why the recording has ended or has gaps, or nothing."""
        return self._writer.problem if self._writer else self._refusal

    def tapped(self, publishers: Sequence[Publisher], robot: RobotConfig) -> Sequence[Publisher]:
        """`publishers` has one for each of `robot.outputs`. What is sent through those returned is recorded."""
        if (writer := self._writer) is None:
            return publishers
        return [
            _Tap(publisher, robot, own, writer.put, self._clock)
            for publisher, own in zip(publishers, robot.outputs, strict=True)
        ]

    def add_chunk(self, event: ChunkEvent, status: Status) -> None:
        if self._writer is None:
            return
        request = event.result.request
        self._chunks += 1
        if request.starts_episode and status.episode != self._episode:
            self._episode, self._episode_start = status.episode, request.stamp
        chunk = ChunkEntry(self._chunks, self._episode, self._episode_start, event.result, event.asked, event.time)
        self._writer.put(chunk)

    def update(self, status: Status, sample: Callable[[], PositionSample | None]) -> None:
        """After each update of the supervisor, and whatever else may change its status."""
        if (writer := self._writer) is None:
            return
        cause, sentence = (status.cause, str(status.stop)) if status.stop else ("", "")
        state, pace = status.state, status.pace
        slowed = (pace.value, pace.slowdown.value) if pace.slowdown else (1.0, "")
        self.add_status(state.value, status.episode, cause, sentence, state.is_moving, *slowed)
        if (now := sample()) is None:
            return
        names = waypoint_names(now.robot)
        if now.measured_at != self._measured_at:
            measured = np.where(now.robot.row_limits.open_loop, np.nan, now.measured)
            writer.put(PointEntry(MEASURED, names, now.measured_at, measured))
        if now.asked is not None and not 0 <= now.time - self._sampled_at < now.robot.period:
            writer.put(PointEntry(ASKED, names, now.time, now.asked))
            writer.put(PointEntry(COMMANDED, names, now.time, now.commanded))
            self._sampled_at = now.time
        self._measured_at = now.measured_at

    def add_status(
        self, state: str, episode: int, cause: str, sentence: str, is_moving: bool, pace: float, pace_reason: str
    ) -> None:
        """As often as you like. `cause` and `sentence` are a stop's, or empty."""
        now, pace = self._clock(), round(float(pace), 2) if is_moving else 1.0
        status = state, cause, sentence, pace, pace_reason if pace < 1 else ""
        is_due = is_moving and abs(now - self._status_at) >= STATUS_PERIOD
        if self._writer is not None and (status != self._status or is_due):
            is_end = bool(cause) or (self._was_moving and not is_moving)
            self._writer.put(StatusEntry(now, episode, *status, is_end))
            self._status, self._status_at, self._was_moving = status, now, is_moving

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _start(self, folder: str, megabytes: float, before_stop: float) -> Writer | None:
        require_bag_libraries()
        from dpa_ros.record.writer import NO_ROOM, Writer

        try:
            writer = Writer(user_path(folder).absolute(), round(megabytes * _MEGABYTE), before_stop, self._clock)
        except OSError as error:
            if error.errno not in NO_ROOM:
                cure = "set record to a folder that you can write to"
                raise InputError(f"cannot record in {folder}: {error.strerror}; {cure}") from None
            self._refusal = "has not begun: the disk has no room; delete old runs, and start the node again"
            logger.error("The robot will run, but the recording in %s %s", folder, self._refusal)
            return None
        part = f"the {before_stop:g} s before each stop " if before_stop else ""
        logger.info("Recording %sin %s, up to %.1f MB", part, writer.path, writer.room / _MEGABYTE)
        return writer


class _Tap:
    def __init__(
        self,
        publisher: Publisher,
        robot: RobotConfig,
        output: ControllerSettings,
        put: Callable[[Entry], None],
        clock: Callable[[], int],
    ) -> None:
        self._publisher, self._put, self._clock = publisher, put, clock
        self._topic, self._names = topic_under(SENT, output.topic), waypoint_names(robot)
        self._is_velocity = robot.takes_velocities(output)
        if output.type != "rows":
            self._names = tuple(self._names[column] for column in robot.columns_of(output))

    @property
    def info(self) -> ControllerInfo:
        return self._publisher.info

    def take_state(self) -> ControllerState | None:
        return self._publisher.take_state()

    def send(self, command: Trajectory) -> None:
        self._publisher.send(command)
        rows = command.positions, command.velocities, command.accelerations
        self._put(TrajectoryEntry(self._topic, self._names, command.stamp, command.offsets, *rows))

    def send_point(self, position: np.ndarray) -> None:
        self._publisher.send_point(position)
        self._put(PointEntry(self._topic, self._names, self._clock(), position.copy(), self._is_velocity))
