"""Any ROS 2 bag as a source: its messages go through the node's own buffer, as if they had just arrived."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.rosbag2 import Reader

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.action_space import ActionSpace, Origin
from dpa_ros.errors import InputError
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.feeds import feeds_of, read_time
from dpa_ros.observe.snapshot import DamagedFrameError, Snapshot
from dpa_ros.record.messages import TYPES, action_names
from dpa_ros.replay.bag_commands import MESSAGE_TYPES, Commands
from dpa_ros.replay.bag_topics import BagTopics
from dpa_ros.replay.source import Sample, SampleSource, SourceEpisode
from dpa_ros.util.clock import SECOND, nanoseconds
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

_CLOCK = "/clock", "rosgraph_msgs/msg/Clock"


def open_bag(path: Path, robot: RobotConfig) -> SampleSource:
    """A rosbag2 folder, or one .mcap or .db3 file. It is one episode."""
    if not robot.action_parts:
        raise InputError(
            f"the config's {robot.settings.action_space} actions go to raw_chunk, so a bag does not show them; "
            "give it `controllers`, or replay the node's own recording or the training data set"
        )
    with _opened(path) as reader:
        types = {item.topic: item.msgtype for item in reader.connections if item.msgcount}
    feeds = feeds_of(robot, ObservationBuffer(robot))
    topics = BagTopics(types, feeds)
    inputs = {feed.topic: topics.of_input(feed) for feed in feeds}
    commands = {}
    for controller in robot.controllers:
        if topic := topics.of_type(controller.topic, MESSAGE_TYPES.get(controller.type, "")):
            commands[controller.topic] = topic
        else:
            moved = controller.pose or ", ".join(controller.joints)
            logger.warning("The bag has no commands on %s, so later readings stand in for %s", controller.topic, moved)
    clock = topics.of_type(*_CLOCK) if robot.settings.use_sim_time else None

    def samples() -> Iterator[Sample]:
        return _Playing(robot, inputs, commands, clock).samples(path)

    return SampleSource("ROS 2 bag", tuple(action_names(robot)), robot.settings.rate, [SourceEpisode(0, samples)])


@contextmanager
def _opened(path: Path) -> Iterator[Reader]:
    with _reading(path):
        reader = Reader(path)
        reader.open()
    try:
        yield reader
    finally:
        reader.close()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises all kinds for bytes that are missing or wrong
        cure = "if its recording was cut short, mend it with `ros2 bag reindex`, and an MCAP file with `mcap recover`"
        if set(str(path)) & set("#?"):  # the library opens a .db3 file as a URI
            cure = f"take # and ? out of its path, or {cure}"
        raise InputError(printable(f"cannot read the bag {path}: {str(error).rstrip('.')}; {cure}")) from None


@dataclass
class _Waiting:
    """An observation whose actions are still to come."""

    stamp: int
    snapshot: Snapshot
    rows: list[np.ndarray] = field(default_factory=list)  # of targets, from the one before its first action
    is_over: bool = False


class _Playing:
    def __init__(self, robot: RobotConfig, inputs: dict[str, str], commands: dict[str, str], clock: str | None) -> None:
        """`inputs` and `commands` have the bag's name for each of the config's topics."""
        self._robot, self._buffer, self._space = robot, ObservationBuffer(robot), ActionSpace(robot)
        self._lead, self._clock_topic = nanoseconds(robot.settings.actuator_delay), clock
        span = nanoseconds(robot.settings.input_timeout) + self._lead + 2 * robot.period + SECOND
        self._commands = [Commands(robot, item, span) for item in robot.controllers if item.topic in commands]
        self._takers: dict[str, list[Callable[[Any, int], None]]] = {}
        for feed in feeds_of(robot, self._buffer):
            self._takers.setdefault(inputs[feed.topic], []).append(feed.add)
        for own in self._commands:
            self._takers.setdefault(commands[own.topic], []).append(own.add)
        joints = robot.settings.joints if robot.commands_joints else ()
        self._measured = [self._buffer.joints[name] for name in joints]
        self._measured += [self._buffer.poses[name] for name in robot.commanded_poses]
        self._waiting: deque[_Waiting] = deque()
        self._first: int | None = None
        self._last = self._made = 0
        self._problem = ""

    def samples(self, path: Path) -> Iterator[Sample]:
        simulated = None
        for topic, message, logged in self._messages(path):
            if topic == self._clock_topic:
                if simulated is not None and read_time(message.clock) < simulated:
                    self._buffer.clear()
                simulated = read_time(message.clock)
            elif (now := simulated if self._clock_topic else logged) is not None:
                for take in self._takers[topic]:
                    take(message, now)
                self._observe(now)
                self._collect_rows(now)
                while self._waiting and self._waiting[0].is_over:
                    yield from self._finish(self._waiting.popleft())
        while self._waiting:
            yield from self._finish(self._waiting.popleft())
        self._sum_up(path)

    def _messages(self, path: Path) -> Iterator[tuple[str, Any, int]]:
        with _opened(path) as reader, _reading(path):
            wanted = [item for item in reader.connections if item.topic in (*self._takers, self._clock_topic)]
            for connection, logged, data in reader.messages(wanted):
                yield connection.topic, TYPES.deserialize_cdr(data, connection.msgtype), logged

    def _observe(self, now: int) -> None:
        buffer, period = self._buffer, self._robot.period
        stamp, stride = buffer.newest_stamp(), self._robot.spec.action_steps * period - period // 10
        if self._first is not None and (stamp is None or 0 <= stamp - self._last < stride):
            return
        if problems := buffer.problems(now):
            self._problem = "; ".join(problems)
        elif stamp is not None:
            self._waiting.append(_Waiting(stamp, buffer.snapshot(stamp, starts_episode=self._first is None)))
            self._first, self._last = (stamp if self._first is None else self._first), stamp

    def _collect_rows(self, now: int) -> None:
        """Rows are timed as the node times a chunk's."""
        if not self._waiting or not all(stream.stamps for stream in self._measured):
            return
        since = max(stream.stamps[0] for stream in self._measured)
        until = min(now, *(stream.stamps[-1] for stream in self._measured))
        for waiting in self._waiting:
            while not waiting.is_over:
                time = waiting.stamp + len(waiting.rows) * self._robot.period
                # The readings broke off, or a simulator began again.
                waiting.is_over = (bool(waiting.rows) and time < since) or self._last < waiting.stamp
                if waiting.is_over or time > until:
                    break
                row = np.hstack([stream.interpolated(time) for stream in self._measured])
                for commands in self._commands:
                    commands.fill(row, time - self._lead)
                waiting.rows.append(row)
                waiting.is_over = len(waiting.rows) > self._robot.spec.future_steps

    def _finish(self, waiting: _Waiting) -> Iterator[Sample]:
        if len(waiting.rows) < 2:
            return
        try:
            observation = waiting.snapshot.decode_aside()
        except DamagedFrameError as error:
            self._problem = f"{error.camera}: {error}"
            self._buffer.malformed[error.camera] += 1
            return
        rows, action = np.array(waiting.rows), self._robot.spec.action
        middle = np.tile(action.offset, (len(rows) - 1, 1))
        actions = self._space.encode(rows[1:], Origin(waiting.snapshot.observed, rows[0]), like=middle)
        self._made += 1
        yield Sample((waiting.stamp - (self._first or 0)) / SECOND, observation, actions)

    def _sum_up(self, path: Path) -> None:
        if not self._made:
            reason = self._problem or "it is shorter than one control period"
            raise InputError(printable(f"{path} has no sample with every input and a later action: {reason}"))
        if count := self._buffer.drops + sum(commands.refused for commands in self._commands):
            logger.warning("%d of the bag's messages were malformed or badly stamped, and were left out", count)
