"""Any ROS 2 bag as a source: its messages go through the node's own buffer, as if they had just arrived."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.actions import ActionSpace, Origin
from dpa_ros.errors import InputError
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.feeds import COMPRESSED_IMAGE, IMAGE, Feed, feeds_of, read_time
from dpa_ros.observe.snapshot import DamagedFrameError, Snapshot
from dpa_ros.record.messages import action_names
from dpa_ros.replay.bag_commands import MESSAGE_TYPES, Commands
from dpa_ros.replay.bag_files import Bag, Gap
from dpa_ros.replay.source import Sample, SampleSource, SourceEpisode
from dpa_ros.util.clock import SECOND, nanoseconds
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

_CLOCK = "/clock", "rosgraph_msgs/msg/Clock"
_LISTED_TOPICS = 20


def open_bag(bag: Bag, robot: RobotConfig) -> SampleSource:
    """It is one episode."""
    if not robot.action_parts:
        raise InputError(
            f"the config's {robot.settings.action_space} actions go to raw_chunk, so a bag does not show them; "
            "give it `controllers`, or replay the node's own recording or the training data set"
        )
    feeds = feeds_of(robot, ObservationBuffer(robot))
    topics = _Topics(bag.topics, feeds)
    try:
        inputs = {feed.topic: topics.of_input(feed) for feed in feeds}
    except InputError as error:  # the topic may have been in what is lost
        lost = next((gap for gap in chain(bag.missing_files(), bag.messages(())) if isinstance(gap, Gap)), None)
        if lost and not bag.topics:
            raise InputError(printable(f"no message of {bag.path} can be read: {lost.sentence}")) from None
        raise InputError(f"{error}{printable(f'. But note that {lost.sentence}') if lost else ''}") from None
    commands = {}
    for controller in robot.controllers:
        if topic := topics.of_type(controller.topic, *MESSAGE_TYPES.get(controller.type, ())):
            commands[controller.topic] = topic
        elif robot.open_loop_joints.intersection(controller.joints):
            cure = "record that topic too, or correct it in the config"
            raise InputError(printable(f"the bag has no commands on {controller.topic} to show the velocities; {cure}"))
        else:
            moved = controller.pose or ", ".join(controller.joints)
            logger.warning("The bag has no commands on %s, so later readings stand in for %s", controller.topic, moved)
    clock = topics.of_type(*_CLOCK) if robot.settings.use_sim_time else None

    gaps: dict[str, int] = {}

    def samples() -> Iterator[Sample]:
        gaps.clear()
        return _Playing(robot, inputs, commands, clock, gaps).samples(bag)

    columns = tuple(action_names(robot))
    return SampleSource("ROS 2 bag", columns, robot.settings.rate, [SourceEpisode(0, samples)], gaps=gaps)


class _Topics:
    """Finds a config's topics in a bag, whose names are absolute."""

    def __init__(self, types: Mapping[str, str], feeds: Sequence[Feed]) -> None:
        """`types` has each topic with a message. The node's namespace is taken to be the one that has the inputs."""
        self._types = types
        spaces = {"/".join(topic.split("/")[:depth]) for topic in types for depth in range(1, topic.count("/") + 1)}
        found = {space: {self._input(feed, space) for feed in feeds} - {None} for space in sorted(spaces | {""})}
        best = [space for space, topics in found.items() if len(topics) == max(map(len, found.values()))]
        self._namespace = best[0]
        if self._namespace and len(best) > 1:
            raise InputError(
                printable(f"the bag has the config's topics under both {best[0]} and {best[1]}; ")
                + "write them in full in the config, starting with /"
            )

    def of_input(self, feed: Feed) -> str:
        if (topic := self._input(feed, self._namespace)) is None:
            wanted = _resolved(feed.topic, self._namespace)
            if wanted in self._types:
                raise InputError(
                    printable(f"{wanted} in the bag is a {self._types[wanted]}, and must be a {feed.type}")
                )
            kinds = (IMAGE, COMPRESSED_IMAGE) if feed.type in (IMAGE, COMPRESSED_IMAGE) else (feed.type,)
            alike = ", ".join([name for name, kind in self._types.items() if kind in kinds][:_LISTED_TOPICS])
            cure = (
                f"in the config, name one of {alike}" if alike else f"it has no {feed.type} at all, so record it again"
            )
            raise InputError(printable(f"the bag has no message on {wanted}; {cure}"))
        if topic != _resolved(feed.topic, self._namespace):
            logger.warning("The bag has no %s, so %s is read in its place", feed.topic, printable(topic))
        return topic

    def of_type(self, topic: str, *kinds: str) -> str | None:
        topic = _resolved(topic, self._namespace)
        return topic if self._types.get(topic) in kinds else None

    def _input(self, feed: Feed, namespace: str) -> str | None:
        """People often record only the compressed version of a camera's topic."""
        topic = _resolved(feed.topic, namespace)
        choices = [(topic, feed.type)] + [(f"{topic}/compressed", COMPRESSED_IMAGE)] * (feed.type == IMAGE)
        return next((name for name, kind in choices if self._types.get(name) == kind), None)


def _resolved(topic: str, namespace: str) -> str:
    if topic.startswith("/"):
        return topic
    return f"{namespace}/policy_node{topic[1:]}" if topic.startswith("~") else f"{namespace}/{topic}"


@dataclass
class _Waiting:
    """An observation whose actions are still to come."""

    stamp: int
    arrival: int
    snapshot: Snapshot
    rows: list[np.ndarray] = field(default_factory=list)  # of waypoints, from the one before its first action
    is_over: bool = False
    problem: str = ""


@dataclass
class _LeftOut:
    """A stretch of the bag, by its clock."""

    start: int
    end: int
    chunks: int
    reason: str


class _Playing:
    def __init__(
        self,
        robot: RobotConfig,
        inputs: dict[str, str],
        commands: dict[str, str],
        clock: str | None,
        gaps: dict[str, int],
    ) -> None:
        """`inputs` and `commands` have the bag's name for each of the config's topics. `gaps` is filled in."""
        self._robot, self._buffer, self._space = robot, ObservationBuffer(robot), ActionSpace(robot)
        self._lead, self._clock_topic, self._gaps = nanoseconds(robot.settings.actuator_delay), clock, gaps
        self._stride = robot.spec.action_steps * robot.period
        joints = robot.settings.joints if robot.commands_joints else ()
        self._measured = [self._buffer.joints[name] for name in joints if name not in robot.open_loop_joints]
        self._measured += [self._buffer.poses[name] for name in robot.commanded_poses]
        self._measured = self._measured or self._buffer.series[-1:]  # a base alone goes by an input's clock
        span = 2 * nanoseconds(robot.settings.input_timeout) + self._lead + 2 * robot.period + SECOND
        self._commands: list[Commands] = []
        self._takers: defaultdict[str, list[Callable[[Any, int], None]]] = defaultdict(list)
        for feed in feeds_of(robot, self._buffer):
            self._takers[inputs[feed.topic]].append(feed.add)
        for item in (item for item in robot.controllers if item.topic in commands):
            readings = self._buffer.poses[item.pose] if item.pose else self._buffer.joints.get(item.joints[0])
            self._commands.append(own := Commands(robot, item, readings or self._measured[0], span))
            self._takers[commands[item.topic]].append(own.add)
            for topic in () if item.pose else robot.settings.joint_state_topics:
                self._takers[inputs[topic]].append(own.add_reading)
        self._waiting: deque[_Waiting] = deque()
        self._left_out: list[_LeftOut] = []
        self._first: int | None = None  # this and the last are stamps of observations
        self._start: int | None = None
        self._last = self._covered = self._made = self._undecodable = 0
        self._problem = ""

    def samples(self, bag: Bag) -> Iterator[Sample]:
        simulated = None
        for topic, message, logged in self._messages(bag):
            if topic == self._clock_topic:
                if simulated is not None and read_time(message.clock) < simulated:
                    self._buffer.clear()
                simulated = read_time(message.clock)
            elif (now := simulated if self._clock_topic else logged) is not None:
                self._count_missed(now)
                for take in self._takers[topic]:
                    take(message, now)
                self._observe(now)
                self._collect_rows()
                while self._waiting and self._waiting[0].is_over:
                    yield from self._finish(self._waiting.popleft())
        while self._waiting:
            yield from self._finish(self._waiting.popleft())
        self._sum_up(bag)

    def _messages(self, bag: Bag) -> Iterator[tuple[str, Any, int]]:
        for found in chain(bag.missing_files(), bag.messages({*self._takers, self._clock_topic or ""})):
            if isinstance(found, Gap):
                self._gaps[found.sentence] = 0
                continue
            try:
                message = found.decoded()
            except Exception:
                self._undecodable += 1
            else:
                yield found.topic, message, found.time

    def _count_missed(self, now: int) -> None:
        """The chunks that were due since the last observation, once a whole one is overdue."""
        if self._start is None:
            self._start, self._covered = now, now - self._stride // 2
        self._covered = min(self._covered, now)
        if (missed := (now - self._covered) // self._stride - 1) > 0 and (problems := self._buffer.problems(now)):
            self._leave_out(self._covered + self._stride, missed, "; ".join(problems))
            self._covered += missed * self._stride

    def _leave_out(self, start: int, chunks: int, reason: str) -> None:
        self._problem, end = reason, start + chunks * self._stride
        if self._left_out and abs(start - (last := self._left_out[-1]).end) < self._stride // 2:
            last.end, last.chunks, last.reason = end, last.chunks + chunks, reason
        else:
            self._left_out.append(_LeftOut(start, end, chunks, reason))

    def _observe(self, now: int) -> None:
        buffer, stride = self._buffer, self._stride - self._robot.period // 10
        stamp = buffer.newest_stamp()
        if self._first is not None and (stamp is None or 0 <= stamp - self._last < stride):
            return
        if problems := buffer.problems(now):
            self._problem = "; ".join(problems)
        elif stamp is not None:
            self._waiting.append(_Waiting(stamp, now, buffer.snapshot(stamp, starts_episode=self._first is None)))
            self._first, self._last, self._covered = (stamp if self._first is None else self._first), stamp, now

    def _collect_rows(self) -> None:
        """Rows are timed as the node times a chunk's at full pace."""
        if not self._waiting or not all(series.stamps for series in self._measured):
            return
        since = max(series.stamps[0] for series in self._measured)
        until = min(series.stamps[-1] for series in self._measured)
        for waiting in self._waiting:
            while not waiting.is_over:
                time = waiting.stamp + len(waiting.rows) * self._robot.period
                # The readings broke off, or a simulator began again.
                waiting.is_over = (bool(waiting.rows) and time < since) or self._last < waiting.stamp
                if waiting.is_over or time > until:
                    break
                row = self._buffer.positions_at(time)
                for commands in self._commands:
                    commands.fill(row, time - self._lead)
                    waiting.problem = waiting.problem or commands.problem
                waiting.rows.append(row)
                waiting.is_over = len(waiting.rows) > self._robot.spec.future_steps

    def _finish(self, waiting: _Waiting) -> Iterator[Sample]:
        if len(waiting.rows) < 2:
            return
        try:
            observation = waiting.snapshot.decode_aside()
        except DamagedFrameError as error:
            waiting.problem = f"{error.camera}: {error}"
        if waiting.problem:
            self._leave_out(waiting.arrival, 1, waiting.problem)
            return
        rows, action = np.array(waiting.rows), self._robot.spec.action
        for commands in self._commands:
            velocities = rows[:, commands.velocity_columns]
            rows[:, commands.velocity_columns] = velocities.cumsum(axis=0) * self._robot.period / SECOND
        middle = np.tile(action.offset, (len(rows) - 1, 1))
        actions = self._space.encode(rows[1:], Origin(waiting.snapshot.observed, rows[0]), like=middle)
        self._made += 1
        yield Sample(
            (waiting.stamp - (self._first or 0)) / SECOND, observation, actions, task=self._robot.settings.task or None
        )

    def _sum_up(self, bag: Bag) -> None:
        if not self._made:
            unread = f"{self._undecodable} of its messages cannot be decoded" * bool(self._undecodable)
            reasons = ". ".join(filter(None, [*self._gaps, unread, self._problem])) or "it is shorter than one period"
            raise InputError(printable(f"{bag.path} never has every input and a later action: {reasons}"))
        for each in self._left_out:
            start, end = ((time - (self._start or 0)) / SECOND for time in (each.start, each.end))
            self._gaps[f"from {start:.1f} to {end:.1f} s of the bag, {each.reason}"] = each.chunks
        if count := self._buffer.drops + self._undecodable + sum(commands.refused for commands in self._commands):
            logger.warning("%d of the bag's messages were malformed or badly stamped, and were left out", count)
