"""What the node tells a recording. Each call is quick, and leaves the encoding and the writing to a thread."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.inference import ChunkResult
from dpa_ros.control.loop import MOVING, ControlLoop
from dpa_ros.control.port import Command, Peer, Port, Report
from dpa_ros.control.targets import Targets
from dpa_ros.errors import InputError
from dpa_ros.record.format import (
    ASKED,
    COMMANDED,
    MEASURED,
    SENT,
    STATUS_PERIOD,
    WAYPOINTS,
    ChunkEntry,
    Entry,
    PointEntry,
    StatusEntry,
    TrajectoryEntry,
    require_bag_libraries,
    target_names,
    topic_under,
)
from dpa_ros.util.files import user_path

if TYPE_CHECKING:
    from dpa_ros.record.writer import Writer

logger = logging.getLogger(__name__)

_MEGABYTE = 1_000_000


class Recorder:
    """With no `folder` it does nothing. Use it from the control loop's thread."""

    def __init__(self, folder: str, megabytes: float, before_stop: float, clock: Callable[[], int]) -> None:
        self._clock, self._refusal = clock, ""
        self._writer = self._start(folder, megabytes, before_stop) if folder else None
        self._status: tuple[object, ...] = ()
        self._status_at, self._was_moving = 0, False
        self._targets: Targets | None = None  # of the newest chunk that was used
        self._chunks = self._episode = self._episode_start = self._next_row = self._measured_at = 0

    @property
    def problem(self) -> str:
        """For the diagnostics: why the recording has ended or has gaps, or nothing."""
        return self._writer.problem if self._writer else self._refusal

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
        request, robot = result.request, result.request.snapshot.robot
        row_times = waypoints = None
        if targets is not None:
            start, names = int(targets.times[0]), target_names(robot)
            waypoints = TrajectoryEntry(WAYPOINTS, names, start, targets.times - start, targets.positions)
            row_times = targets.end - robot.period * np.arange(robot.spec.future_steps)[::-1]
        frame_times = {
            item.name: [request.stamp + step * round(item.spacing * robot.period) for step in range(1 - steps, 1)]
            for item in robot.spec.cameras
            for steps in [robot.spec.steps_of(item)]
        }
        chunk = ChunkEntry(
            number=self._chunks,
            episode=self._episode,
            episode_start=self._episode_start,
            stamp=request.stamp,
            finished=now,
            snapshot=request.snapshot,
            frame_times=frame_times,
            committed=request.committed,
            guide=request.guide,
            noise=result.noise,
            actions=result.actions,
            predict_seconds=result.predict_seconds,
            provenance=result.provenance,
            row_times=row_times,
            waypoints=waypoints,
        )
        self._writer.put(chunk)
        self.watch(loop)

    def watch(self, loop: ControlLoop) -> None:
        """After each `loop.watch()`, and whatever else may change its state."""
        if self._writer is None:
            return
        self.add_due_rows(loop)
        cause, sentence = (loop.stop.cause.value, str(loop.stop)) if loop.stop else ("", "")
        self.add_status(loop.state.value, loop.episode.number, cause, sentence, loop.state in MOVING, 1.0, "")
        if loop.robot.action_parts and (loop.state in MOVING or not loop.links.are_at_rest):
            pose = loop.buffer.pose()
            if np.isfinite(pose).all() and (stamp := min(loop.buffer.pose_stamps())) != self._measured_at:
                self._writer.put(PointEntry(MEASURED, target_names(loop.robot), stamp, pose))
                self._measured_at = stamp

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
        rows = command.positions, command.velocities, command.accelerations
        self._put(TrajectoryEntry(self._topic, self._names, command.stamp, command.offsets, *rows))

    def send_point(self, position: np.ndarray) -> None:
        self._port.send_point(position)
        self._put(PointEntry(self._topic, self._names, self._clock(), position.copy()))
