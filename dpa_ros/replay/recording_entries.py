"""Reads the node's recording, of any version, one entry at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from mcap import records
from mcap.stream_reader import StreamReader

from dpa_ros.errors import InputError
from dpa_ros.observe.feeds import read_frame, read_time
from dpa_ros.record import format as names
from dpa_ros.record.format import LossEntry, PointEntry, StatusEntry, TrajectoryEntry
from dpa_ros.replay.bag_files import Bag, Gap
from dpa_ros.spec import Provenance

_PARTS = (names.COMMITTED, names.GUIDE, names.NOISE, names.ACTIONS, names.ROW_TIMES, names.WAYPOINTS)


@dataclass(frozen=True, eq=False)
class Setup:
    provenance: Provenance | None
    inputs: dict[str, str]  # each one's topic
    actions: tuple[str, ...]
    config: dict[str, Any]
    limits: dict[str, Any]
    pose_limits: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class RecordedChunk:
    number: int
    stamp: int
    setup: Setup
    episode: int  # as the node's status counts them
    episode_start: int
    predict_seconds: float
    latency: float  # seconds from the stamp to the command
    messages: dict[str, list[Any]]  # by topic

    def array(self, topic: str) -> np.ndarray | None:
        """A camera's frames, or the one array of any other topic."""
        if not (found := self.messages.get(topic)):
            return None
        if topic.startswith(names.CAMERA):
            return np.stack([read_frame(image).rgb() for image in found])
        return found[0].data.reshape([size.size for size in found[0].layout.dim]).copy()

    def observation(self) -> dict[str, np.ndarray]:
        return {name: found for name, topic in self.setup.inputs.items() if (found := self.array(topic)) is not None}

    def waypoints(self) -> TrajectoryEntry | None:
        """None if it was not used."""
        return _trajectory(names.WAYPOINTS, found[0]) if (found := self.messages.get(names.WAYPOINTS)) else None


class DueRow(NamedTuple):
    """A waypoint whose time has come, and the command of that time."""

    stamp: int
    names: tuple[str, ...]
    asked: np.ndarray
    commanded: np.ndarray


Recorded = RecordedChunk | DueRow | PointEntry | TrajectoryEntry | StatusEntry | LossEntry | Gap


def is_recording(bag: Bag) -> bool:
    for file in bag.files:
        with suppress(Exception), file.open("rb") as stream:
            _, first = islice(StreamReader(stream, emit_chunks=True, record_size_limit=2**16).records, 2)
            if isinstance(first, records.Metadata) and first.name == names.FORMAT_NAME:
                break
    else:
        return names.SETUP in bag.topics  # `ros2 bag convert` keeps only the messages
    _check_version(bag, first.metadata.get("version"))
    return True


def read_entries(bag: Bag, *, chunks_only: bool = False) -> Iterator[Recorded]:
    setup: Setup | None = None
    parts: dict[str, list[Any]] = {}
    asked = None
    for found in bag.messages():
        if isinstance(found, Gap):
            parts = {}
            yield found
            continue
        is_part = (topic := found.topic) in _PARTS or topic.startswith((names.CAMERA, names.VECTOR))
        if not is_part and topic not in (names.SETUP, names.CHUNK) and (chunks_only or not topic.startswith("/dpa/")):
            continue
        try:
            message = found.decoded()
        except Exception:  # only a converted file has no checksums to tell this sooner
            raise InputError(f"{bag.path} has a damaged message on {topic}; replay the node's own files") from None
        if is_part:
            parts.setdefault(topic, []).append(message)
        elif topic == names.SETUP:
            setup = _setup(bag, json.loads(message.data))
        elif topic == names.CHUNK:
            if setup is not None:
                yield _chunk(message, setup, parts)
            parts = {}
        elif topic in (names.STATE, names.LOST):
            yield _status(topic, message)
        elif hasattr(message, "points"):
            yield _trajectory(topic, message)
        elif topic == names.ASKED:
            asked = message
        elif topic != names.COMMANDED:
            values = message.velocity if (is_velocity := not len(message.position)) else message.position
            yield PointEntry(topic, tuple(message.name), read_time(message.header.stamp), values, is_velocity)
        elif asked is not None and asked.header.stamp == message.header.stamp:
            yield DueRow(read_time(message.header.stamp), tuple(message.name), asked.position, message.position)


def _check_version(bag: Bag, version: object) -> None:
    if str(version) not in map(str, range(1, names.FORMAT_VERSION + 1)):
        raise InputError(
            f"{bag.path} is a recording of version {version!r:.20}, and this dpa_ros reads up to version "
            f"{names.FORMAT_VERSION}; upgrade dpa_ros"
        )


def _setup(bag: Bag, fields: dict[str, Any]) -> Setup:
    _check_version(bag, fields.get("format_version", 1))
    provenance = fields["provenance"] and Provenance(**fields["provenance"])
    described = (fields[name] for name in ("config", "limits", "pose_limits"))
    return Setup(provenance, fields["inputs"], tuple(fields["actions"]), *described)


def _chunk(closing: Any, setup: Setup, parts: dict[str, list[Any]]) -> RecordedChunk:
    facts = _facts(closing)
    return RecordedChunk(
        number=int(facts["number"]),
        stamp=read_time(closing.header.stamp),
        setup=setup,
        episode=int(facts["episode"]),
        episode_start=int(facts["episode_start_ns"]),
        predict_seconds=float(facts["predict_ms"]) / 1e3,
        latency=float(facts["stamp_to_command_ms"]) / 1e3,
        messages=parts,
    )


def _status(topic: str, message: Any) -> StatusEntry | LossEntry:
    stamp, text, facts = read_time(message.header.stamp), message.status[0].message, _facts(message)
    if topic == names.LOST:
        return LossEntry(stamp, int(facts["entries"]), text)
    pace = float(facts.get("pace", 1)), facts.get("pace_reason", "")  # the node of version 1 never slowed
    return StatusEntry(stamp, int(facts["episode"]), facts["state"], facts["cause"], text, *pace)


def _facts(message: Any) -> dict[str, str]:
    return {pair.key: pair.value for pair in message.status[0].values}


def _trajectory(topic: str, message: Any) -> TrajectoryEntry:
    offsets = np.array([read_time(point.time_from_start) for point in message.points])
    positions = np.reshape([point.positions for point in message.points], (len(offsets), len(message.joint_names)))
    return TrajectoryEntry(topic, tuple(message.joint_names), read_time(message.header.stamp), offsets, positions)
