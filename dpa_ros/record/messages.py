"""From entries to standard ROS messages in CDR, with no ROS."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_typestore

import dpa_ros
from dpa_ros.config.fields import flatten
from dpa_ros.config.parts import value_names
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.port import Command
from dpa_ros.observe.snapshot import DamagedFrameError
from dpa_ros.record import format as names
from dpa_ros.record.entries import ChunkEntry, Entry, LossEntry, PointEntry, StatusEntry, TrajectoryEntry
from dpa_ros.record.format import Message, topic_under
from dpa_ros.util.clock import MILLISECOND, SECOND

# These types are the same in every distribution.
TYPES = get_typestore(Stores.ROS2_HUMBLE)
_WRITTEN = (
    "std_msgs/msg/String",
    "std_msgs/msg/Float32MultiArray",
    "std_msgs/msg/Float64MultiArray",
    "sensor_msgs/msg/Image",
    "sensor_msgs/msg/JointState",
    "trajectory_msgs/msg/JointTrajectory",
    "diagnostic_msgs/msg/DiagnosticArray",
)
_NONE = np.empty(0)
_OK, _WARN, _ERROR = range(3)


def prepare_types() -> dict[str, str]:
    """The definition of each type that is written. Its serialiser is compiled too, before any robot waits."""
    for name in _WRITTEN:
        TYPES.get_msgdef(name)
    return {name: TYPES.generate_msgdef(name, ros_version=2)[0] for name in _WRITTEN}


def encode(entry: Entry) -> Iterator[Message]:
    if isinstance(entry, ChunkEntry):
        yield from _chunk(entry)
    elif isinstance(entry, TrajectoryEntry):
        yield _trajectory(entry.topic, entry.names, entry.command)
    elif isinstance(entry, PointEntry):
        position = entry.position.astype(np.float64)
        state = _new("sensor_msgs/JointState", _header(entry.stamp), list(entry.names), position, _NONE, _NONE)
        yield _message(entry.topic, state)
    elif isinstance(entry, StatusEntry):
        values = {"state": entry.state, "cause": entry.stop.cause.value if entry.stop else "", "episode": entry.episode}
        yield _status(names.STATE, entry.stamp, _ERROR if entry.stop else _OK, str(entry.stop or entry.state), values)
    elif isinstance(entry, LossEntry):
        yield _status(names.LOST, entry.stamp, _WARN, "the disk was too slow", {"entries": entry.entries})


def setup_message(chunk: ChunkEntry) -> Message:
    robot, provenance = chunk.robot, chunk.result.provenance
    limits = {} if robot.limits is None else asdict(robot.limits) | {"noticeable": robot.limits.noticeable}
    poses = {name: asdict(own) | {"noticeable": own.noticeable} for name, own in robot.pose_limits.items()}
    setup = {
        "dpa_ros": dpa_ros.__version__,
        "provenance": provenance and asdict(provenance),
        "inputs": input_topics(robot),
        "actions": action_names(robot),
        "config": {name: value for name, value, _ in flatten(robot.settings)},
        "limits": limits,
        "pose_limits": poses,
    }
    return _message(names.SETUP, _new("std_msgs/String", json.dumps(_plain(setup), indent=1)))


def input_topics(robot: RobotConfig) -> dict[str, str]:
    topics: dict[str, str] = {}
    for index, item in enumerate(robot.spec.inputs):
        topic = topic_under(names.CAMERA if item in robot.spec.cameras else names.VECTOR, item.name)
        while topic in topics.values():
            topic += f"_{index}"
        topics[item.name] = topic
    return topics


def action_names(robot: RobotConfig) -> list[str]:
    return value_names(robot.action_parts) or list(names.target_names(robot))


def _chunk(chunk: ChunkEntry) -> Iterator[Message]:
    result, request, targets = chunk.result, chunk.result.request, chunk.targets
    failure = result.actions if isinstance(result.actions, Exception) else None
    if not isinstance(failure, DamagedFrameError):
        yield from _observation(chunk)
    for topic, rows in ((names.COMMITTED, request.committed), (names.GUIDE, request.guide)):
        if rows is not None:
            yield _array(topic, rows, np.float64)
    for topic, values in ((names.NOISE, result.noise), (names.ACTIONS, result.actions)):
        if isinstance(values, np.ndarray):
            yield _array(topic, values, np.float32)
    if targets is not None:
        start = int(targets.times[0])
        plan = Command(start, targets.times - start, targets.positions, targets.velocities, None)
        yield _trajectory(names.TARGETS, names.target_names(chunk.robot), plan)
    facts = {
        "number": chunk.number,
        "episode": chunk.episode,
        "episode_start_ns": chunk.episode_start,
        "skill": chunk.robot.settings.skill,
        "checkpoint": chunk.robot.settings.checkpoint,
        "used": str(targets is not None).lower(),
        "predict_ms": f"{1e3 * result.predict_seconds:.3f}",
        "stamp_to_command_ms": f"{(chunk.finished - request.stamp) / MILLISECOND:.3f}",
    }
    text = "" if failure is None else f"{type(failure).__name__}: {failure}"
    yield _status(names.CHUNK, request.stamp, _OK if failure is None else _ERROR, text, facts)


def _observation(chunk: ChunkEntry) -> Iterator[Message]:
    """Frames are decoded again. The node's own pictures are overwritten, and a copy would hold up its command."""
    request = chunk.result.request
    robot = request.snapshot.robot
    observation, topics = request.snapshot.decode_aside(), input_topics(robot)
    for vector in robot.spec.vectors:
        yield _array(topics[vector.name], observation[vector.name], np.float64)
    for camera in robot.spec.cameras:
        (height, width), frames = camera.size, observation[camera.name]
        for step, frame in enumerate(frames, 1 - len(frames)):
            header = _header(request.stamp + step * round(camera.spacing * robot.period))
            image = _new("sensor_msgs/Image", header, height, width, "rgb8", 0, 3 * width, frame.ravel())
            yield _message(topics[camera.name], image)


def _array(topic: str, values: np.ndarray, kind: type[np.floating]) -> Message:
    labels = ("draw", "step", "value")[-values.ndim :]
    sizes = [
        _new("std_msgs/MultiArrayDimension", label, values.shape[axis], math.prod(values.shape[axis:]))
        for axis, label in enumerate(labels)
    ]
    name = f"std_msgs/{np.dtype(kind).name.title()}MultiArray"
    return _message(topic, _new(name, _new("std_msgs/MultiArrayLayout", sizes, 0), values.astype(kind).ravel()))


def _trajectory(topic: str, columns: Sequence[str], command: Command) -> Message:
    accelerations = np.empty((len(command.offsets), 0)) if command.accelerations is None else command.accelerations
    fields = (np.ascontiguousarray(rows, np.float64) for rows in (command.positions, command.velocities, accelerations))
    points = [
        _new("trajectory_msgs/JointTrajectoryPoint", *row, _NONE, _time("Duration", offset))
        for offset, *row in zip(command.offsets.tolist(), *fields, strict=True)
    ]
    return _message(topic, _new("trajectory_msgs/JointTrajectory", _header(command.stamp), list(columns), points))


def _status(topic: str, stamp: int, level: int, text: str, values: Mapping[str, object]) -> Message:
    pairs = [_new("diagnostic_msgs/KeyValue", key, _text(value)) for key, value in values.items()]
    status = _new("diagnostic_msgs/DiagnosticStatus", level, topic.rpartition("/")[2], _text(text), "", pairs)
    return _message(topic, _new("diagnostic_msgs/DiagnosticArray", _header(stamp), [status]))


def _text(value: object) -> str:
    """A file's name may be no UTF-8."""
    return str(value).encode(errors="replace").decode()


def _header(stamp: int) -> Any:
    return _new("std_msgs/Header", _time("Time", stamp), "")


def _time(kind: str, time: int) -> Any:
    return _new(f"builtin_interfaces/{kind}", *divmod(int(time), SECOND))


def _new(name: str, *fields: Any) -> Any:
    return TYPES.types[name.replace("/", "/msg/")](*fields)


def _message(topic: str, message: Any) -> Message:
    return topic, message.__msgtype__, TYPES.serialize_cdr(message, message.__msgtype__)


def _plain(value: object) -> object:
    """JSON has no infinity. A config takes it as text."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (tuple, np.ndarray)):
        return [_plain(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
