"""From entries to standard ROS messages in CDR, with no ROS."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import cv2
import numpy as np
from rosbags.typesys import Stores, get_typestore

import dpa_ros
from dpa_ros.config.fields import flatten
from dpa_ros.config.parts import value_names
from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe.images import CompressedFrame, Frame
from dpa_ros.observe.snapshot import DamagedFrameError, Snapshot
from dpa_ros.record import format as names
from dpa_ros.record.format import ChunkEntry, Entry, Message, PointEntry, StatusEntry, TrajectoryEntry
from dpa_ros.spec import Provenance
from dpa_ros.util.clock import MILLISECOND, SECOND

# These types are the same in every distribution.
TYPES = get_typestore(Stores.ROS2_HUMBLE)
_WRITTEN = (
    "std_msgs/msg/String",
    "std_msgs/msg/Float32MultiArray",
    "std_msgs/msg/Float64MultiArray",
    "std_msgs/msg/Int64MultiArray",
    "sensor_msgs/msg/CompressedImage",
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
        yield _trajectory(entry)
    elif isinstance(entry, PointEntry):
        point = entry.position.astype(np.float64)
        fields = (_NONE, point) if entry.is_velocity else (point, _NONE)
        state = _new("sensor_msgs/JointState", _header(entry.stamp), list(entry.names), *fields, _NONE)
        yield _message(entry.topic, state)
    elif isinstance(entry, StatusEntry):
        values = {name: getattr(entry, name) for name in ("state", "cause", "episode", "pace", "pace_reason")}
        yield _status(names.STATE, entry.stamp, _ERROR if entry.cause else _OK, entry.sentence or entry.state, values)
    else:
        yield _status(names.LOST, entry.stamp, _WARN, entry.reason, {"entries": entry.entries})


def setup_message(robot: RobotConfig, provenance: Provenance | None) -> Message:
    limits = {} if robot.limits is None else asdict(robot.limits)
    poses = {name: asdict(own) for name, own in robot.pose_limits.items()}
    setup = {
        "format_version": names.FORMAT_VERSION,  # `ros2 bag convert` drops the file's own
        "dpa_ros": dpa_ros.__version__,
        "provenance": provenance and asdict(provenance),
        "inputs": input_topics(robot),
        "actions": action_names(robot),
        "config": {name: value for name, value, _ in flatten(robot.settings)},
        "limits": limits,
        "pose_limits": poses,
    }
    # JSON has no infinity. A config takes it as text.
    plain = json.loads(json.dumps(setup, default=np.ndarray.tolist), parse_constant=lambda name: str(float(name)))
    return _message(names.SETUP, _new("std_msgs/String", json.dumps(plain, indent=1)))


def input_topics(robot: RobotConfig) -> dict[str, str]:
    topics: dict[str, str] = {}
    for index, item in enumerate(robot.spec.inputs):
        topic = names.topic_under(names.CAMERA if item in robot.spec.cameras else names.VECTOR, item.name)
        while topic in topics.values():
            topic += f"_{index}"
        topics[item.name] = topic
    return topics


def action_names(robot: RobotConfig) -> list[str]:
    return value_names(robot.action_parts) or list(names.waypoint_names(robot))


def _chunk(chunk: ChunkEntry) -> Iterator[Message]:
    result, request, asked = chunk.result, chunk.result.request, chunk.asked
    robot, failure = request.snapshot.robot, result.actions if isinstance(result.actions, Exception) else None
    if not isinstance(failure, DamagedFrameError):
        yield from _observation(request.snapshot)
    for topic, values, kind in (
        (names.COMMITTED, request.committed, np.float64),
        (names.GUIDE, request.guide, np.float64),
        (names.NOISE, result.noise, np.float32),
        (names.ACTIONS, result.actions, np.float32),
    ):
        if isinstance(values, np.ndarray):
            yield _array(topic, values.astype(kind))
    if asked is not None:
        start, columns = int(asked.times[0]), names.waypoint_names(robot)
        yield _array(names.ROW_TIMES, asked.times[1:].astype(np.int64))  # as planned, for each row of the actions
        yield _trajectory(TrajectoryEntry(names.WAYPOINTS, columns, start, asked.times - start, asked.positions))
    facts = {
        "number": chunk.number,
        "episode": chunk.episode,
        "episode_start_ns": chunk.episode_start,
        "skill": robot.settings.skill,
        "checkpoint": robot.settings.checkpoint,
        "used": str(asked is not None).lower(),
        "predict_ms": f"{1e3 * result.predict_seconds:.3f}",
        "stamp_to_command_ms": f"{(chunk.finished - request.stamp) / MILLISECOND:.3f}",
    }
    text = "" if failure is None else f"{type(failure).__name__}: {failure}"
    yield _status(names.CHUNK, request.stamp, _OK if failure is None else _ERROR, text, facts)


def _observation(snapshot: Snapshot) -> Iterator[Message]:
    """Frames are decoded again. The node's own pictures are overwritten, and a copy would hold up its command."""
    observation, topics = snapshot.decode_aside(), input_topics(snapshot.robot)
    for vector in snapshot.robot.spec.vectors:
        yield _array(topics[vector.name], observation[vector.name].astype(np.float64))
    for name, frames in snapshot.frames.items():
        for time, frame, picture in zip(snapshot.frame_times[name], frames, observation[name], strict=True):
            data = _compressed(frame, picture)
            label = "jpeg" if data[0] == 0xFF else "png"
            yield _message(topics[name], _new("sensor_msgs/CompressedImage", _header(time), label, data))


def _compressed(frame: Frame, picture: np.ndarray) -> np.ndarray:
    """A file that decodes to `picture` exactly: the camera's own if that does, which is the smallest, or a PNG."""
    own = frame.data if isinstance(frame, CompressedFrame) and frame.size == picture.shape[:2] else None
    if own is not None and np.array_equal(CompressedFrame(own).rgb(), picture):
        return np.frombuffer(own, np.uint8)
    return cv2.imencode(".png", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))[1].ravel()


def _array(topic: str, values: np.ndarray) -> Message:
    labels = ("draw", "step", "value")[-values.ndim :]
    sizes = [
        _new("std_msgs/MultiArrayDimension", label, values.shape[axis], math.prod(values.shape[axis:]))
        for axis, label in enumerate(labels)
    ]
    name = f"std_msgs/{values.dtype.name.title()}MultiArray"
    return _message(topic, _new(name, _new("std_msgs/MultiArrayLayout", sizes, 0), values.ravel()))


def _trajectory(entry: TrajectoryEntry) -> Message:
    fields = (
        np.empty((len(entry.offsets), 0)) if rows is None else np.ascontiguousarray(rows, np.float64)
        for rows in (entry.positions, entry.velocities, entry.accelerations)
    )
    points = [
        _new("trajectory_msgs/JointTrajectoryPoint", *row, _NONE, _time("Duration", offset))
        for offset, *row in zip(entry.offsets.tolist(), *fields, strict=True)
    ]
    trajectory = _new("trajectory_msgs/JointTrajectory", _header(entry.stamp), list(entry.names), points)
    return _message(entry.topic, trajectory)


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
    return topic, message.__msgtype__, bytes(TYPES.serialize_cdr(message, message.__msgtype__))
