"""What the node tells a recording. Each call is quick, and leaves the encoding and the writing to a thread."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.inference import ChunkResult
from dpa_ros.control.loop import MOVING, ControlLoop, State
from dpa_ros.control.port import Command, Peer, Port, Report
from dpa_ros.control.stops import Stop
from dpa_ros.control.targets import Targets
from dpa_ros.errors import InputError
from dpa_ros.record.entries import ChunkEntry, Entry, PointEntry, StatusEntry, TrajectoryEntry
from dpa_ros.record.format import ASKED, COMMANDED, MEASURED, SENT, require_bag_libraries, target_names, topic_under
from dpa_ros.util.files import user_path

if TYPE_CHECKING:
    from dpa_ros.record.writer import Writer

logger = logging.getLogger(__name__)

_MEGABYTE = 1_000_000


class Recorder:
    """With no `folder` it does nothing. Use it from the control loop's thread."""

    def __init__(self, folder: str, megabytes: float, before_stop: float, clock: Callable[[], int]) -> None:
        self._writer = _start(folder, megabytes, before_stop, clock) if folder else None
        self._clock = clock
        self._state: tuple[State, Stop | None] | None = None
        self._targets: Targets | None = None  # of the newest chunk that was used
        self._chunks = self._episode = self._episode_start = self._next_row = self._measured_at = 0

    def tapped(self, ports: Sequence[Port], robot: RobotConfig) -> Sequence[Port]:
        """`ports` has one for each of `robot.outputs`. What is sent through those returned is recorded."""
        if (writer := self._writer) is None:
            return ports
        return [_Tap(port, robot, own, writer.put, self._clock) for port, own in zip(ports, robot.outputs, strict=True)]

    def add_due_rows(self, loop: ControlLoop) -> None:
        """Before `loop.finish`, while the links still have the old chunk. Only a past row's command is known."""
        writer, targets = self._writer, self._targets
        if writer is None or targets is None or targets is not loop.planner.targets or not loop.robot.action_parts:
            return
        now = loop.now()
        # For the last row the curve is already braking.
        end = min(int(targets.times.searchsorted(now, side="right")), len(targets.times) - 1)
        if end <= self._next_row:
            return
        due, names, self._next_row = slice(self._next_row, end), target_names(loop.robot), end
        if (sent := loop.links.sent(targets.times[due], now)) is not None:
            for time, asked, commanded in zip(targets.times[due].tolist(), targets.positions[due], sent, strict=True):
                writer.put(PointEntry(ASKED, names, time, asked))
                writer.put(PointEntry(COMMANDED, names, time, commanded))

    def add_chunk(self, result: ChunkResult, loop: ControlLoop) -> None:
        """After `loop.finish(result)`."""
        if self._writer is None:
            return
        now, targets = self._clock(), loop.planner.targets
        if targets is not None and targets.stamp == result.request.stamp:
            self._targets, self._next_row = targets, 1
        else:
            targets = None
        self._chunks += 1
        if result.request.starts_episode and loop.episode.number != self._episode:
            self._episode, self._episode_start = loop.episode.number, result.request.stamp
        self._writer.put(ChunkEntry(self._chunks, self._episode, self._episode_start, result, now, targets))
        self.watch(loop)

    def watch(self, loop: ControlLoop) -> None:
        """After each `loop.watch()`, and whatever else may change its state."""
        if self._writer is None:
            return
        self.add_due_rows(loop)
        if (state := (loop.state, loop.stop)) != self._state:
            was_moving = self._state is not None and self._state[0] in MOVING
            is_end = loop.stop is not None or (was_moving and loop.state not in MOVING)
            self._writer.put(StatusEntry(self._clock(), loop.state.value, loop.episode.number, loop.stop, is_end))
            self._state = state
        if loop.robot.action_parts and (loop.state in MOVING or not loop.links.are_at_rest):
            pose = loop.buffer.pose()
            if np.isfinite(pose).all() and (stamp := min(loop.buffer.pose_stamps())) != self._measured_at:
                self._writer.put(PointEntry(MEASURED, target_names(loop.robot), stamp, pose))
                self._measured_at = stamp

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class _Tap:
    def __init__(
        self,
        port: Port,
        robot: RobotConfig,
        output: ControllerSettings,
        put: Callable[[Entry], None],
        clock: Callable[[], int],
    ) -> None:
        self._port, self._put, self._clock = port, put, clock
        self._topic, self._names = topic_under(SENT, output.topic), target_names(robot)
        if output.type != "rows":
            self._names = tuple(self._names[column] for column in robot.moved_by(output)[0])

    @property
    def peer(self) -> Peer:
        return self._port.peer

    def take_report(self) -> Report | None:
        return self._port.take_report()

    def send(self, command: Command) -> None:
        self._port.send(command)
        self._put(TrajectoryEntry(self._topic, self._names, command))

    def send_point(self, position: np.ndarray) -> None:
        self._port.send_point(position)
        self._put(PointEntry(self._topic, self._names, self._clock(), position.copy()))


def _start(folder: str, megabytes: float, before_stop: float, clock: Callable[[], int]) -> Writer:
    require_bag_libraries()
    from dpa_ros.record.writer import Writer

    try:
        writer = Writer(user_path(folder).absolute(), round(megabytes * _MEGABYTE), before_stop, clock)
    except OSError as error:
        raise InputError(
            f"cannot record in {folder}: {error.strerror}; set record to a folder that you can write to"
        ) from None
    logger.info("Recording %sin %s", f"the {before_stop:g} s before each stop " if before_stop else "", writer.path)
    if (free := shutil.disk_usage(writer.path).free / _MEGABYTE) < megabytes:
        logger.warning("The recording may fill its disk, which has %.0f MB free; lower record_max_size", free)
    return writer
