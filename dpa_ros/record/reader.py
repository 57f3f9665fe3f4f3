"""Reads a recording from its start, one entry at a time. It needs no index, so a file that was cut is read too."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mcap import records
from mcap.stream_reader import StreamReader

from dpa_ros.errors import InputError
from dpa_ros.observe.feeds import read_time
from dpa_ros.record import format as names
from dpa_ros.record.messages import TYPES
from dpa_ros.spec import Provenance

_PARTS = (names.COMMITTED, names.GUIDE, names.NOISE, names.ACTIONS)


@dataclass(frozen=True)
class Setup:
    checkpoint: str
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
    is_used: bool
    predict_seconds: float
    latency: float  # seconds from the stamp to the command
    messages: dict[str, list[Any]]  # by topic

    def array(self, topic: str) -> np.ndarray | None:
        """A camera's frames, or the one array of any other topic."""
        if not (found := self.messages.get(topic)):
            return None
        if topic.startswith(names.CAMERA):
            return np.stack([image.data.reshape(image.height, image.width, 3) for image in found])
        return found[0].data.reshape([size.size for size in found[0].layout.dim]).copy()


class RecordedState(NamedTuple):
    stamp: int
    state: str
    episode: int
    cause: str  # empty unless it is a stop
    sentence: str


class Measured(NamedTuple):
    stamp: int
    pose: np.ndarray


class DueRow(NamedTuple):
    """A row of targets whose time has come."""

    stamp: int
    asked: np.ndarray
    commanded: np.ndarray


class Gap(NamedTuple):
    """Something that the recording lacks."""

    sentence: str


Recorded = RecordedChunk | RecordedState | Measured | DueRow | Gap


def recording_files(path: Path) -> list[Path]:
    """In order, and with any that metadata.yaml does not list yet. Empty if `path` is no recording."""
    # macOS leaves a hidden "._name" beside each file that it copies.
    files = [file for file in path.glob("*.mcap") if file.name[0] != "."] if path.is_dir() else [path]
    files.sort(key=lambda file: [int(number) for number in re.findall(r"[0-9]+", file.stem)])
    version = next(filter(None, map(_version, files)), None)
    if version not in (None, str(names.FORMAT_VERSION)):
        raise InputError(
            f"{path} is a recording of version {version!r:.20}, and this dpa_ros reads version "
            f"{names.FORMAT_VERSION}; upgrade dpa_ros"
        )
    return files if version else []


def missing_files(files: Sequence[Path]) -> Iterator[str]:
    """A sentence for each hole in the files' numbers. One file alone was asked for as it is."""
    expected = 0
    for file in files if len(files) > 1 else ():
        if found := re.search(r"_([0-9]+)$", file.stem):
            if (count := int(found[1]) - expected) > 0:
                cause = "copy the whole folder" if expected else "record_max_size deletes the oldest"
                yield f"{'a file is' if count == 1 else f'{count} files are'} missing before {file.name}; {cause}"
            expected = int(found[1]) + 1


def read_files(files: Sequence[Path]) -> Iterator[tuple[int, Recorded]]:
    """Each entry, with the index of its file."""
    for index, file in enumerate(files):
        try:
            with file.open("rb") as stream:
                for entry in _entries(StreamReader(stream, validate_crcs=True, record_size_limit=2**31)):
                    yield index, entry
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None
        except Exception:  # the libraries raise all kinds for bytes that are missing or wrong
            if file.stat().st_size < 8 or not _ends_whole(file):
                fault = "is cut short, as a kill or a full disk leaves it, or is still being written"
                yield index, Gap(f"{file.name} {fault}; all before the cut is used")
            else:
                yield index, Gap(f"{file.name} is damaged; what it holds after the damage is left out")


def _ends_whole(file: Path) -> bool:
    with file.open("rb") as stream:
        magic = stream.read(8)
        return stream.seek(-8, 2) > 0 and stream.read() == magic


def _version(file: Path) -> str | None:
    if file.suffix != ".mcap" or not file.is_file():
        return None
    with file.open("rb") as stream:
        try:
            found = StreamReader(stream, emit_chunks=True, record_size_limit=2**16).records
            _, first = next(found), next(found)
        except Exception:
            return None
    is_ours = isinstance(first, records.Metadata) and first.name == names.FORMAT_NAME
    return first.metadata.get("version") if is_ours else None  # type: ignore[attr-defined]


def _entries(reader: StreamReader) -> Iterator[Recorded]:
    setup: Setup | None = None
    parts: dict[str, list[Any]] = {}
    asked = None
    for topic, message in _messages(reader):
        if topic == names.SETUP:
            setup = _setup(json.loads(message.data))
        elif topic == names.MEASURED:
            yield Measured(read_time(message.header.stamp), message.position)
        elif topic == names.ASKED:
            asked = message
        elif topic == names.COMMANDED:
            if asked is not None and asked.header.stamp == message.header.stamp:
                yield DueRow(read_time(message.header.stamp), asked.position, message.position)
        elif topic in _PARTS or topic.startswith((names.CAMERA, names.VECTOR)):
            parts.setdefault(topic, []).append(message)
        elif topic == names.STATE:
            stamp, facts = read_time(message.header.stamp), _facts(message)
            yield RecordedState(stamp, facts["state"], int(facts["episode"]), facts["cause"], message.status[0].message)
        elif topic == names.LOST:
            count = int(_facts(message)["entries"])
            yield Gap(f"{count} chunks, commands or readings are missing: the disk was too slow")
        elif topic == names.CHUNK:
            assert setup is not None
            yield _chunk(message, setup, parts)
            parts = {}


def _chunk(closing: Any, setup: Setup, parts: dict[str, list[Any]]) -> RecordedChunk:
    facts = _facts(closing)
    return RecordedChunk(
        number=int(facts["number"]),
        stamp=read_time(closing.header.stamp),
        setup=setup,
        episode=int(facts["episode"]),
        episode_start=int(facts["episode_start_ns"]),
        is_used=facts["used"] == "true",
        predict_seconds=float(facts["predict_ms"]) / 1e3,
        latency=float(facts["stamp_to_command_ms"]) / 1e3,
        messages=parts,
    )


def _facts(message: Any) -> dict[str, str]:
    return {pair.key: pair.value for pair in message.status[0].values}


def _messages(reader: StreamReader) -> Iterator[tuple[str, Any]]:
    schemas, channels = {}, {}
    for record in reader.records:
        if isinstance(record, records.Schema):
            schemas[record.id] = record.name
        elif isinstance(record, records.Channel):
            channels[record.id] = record.topic, schemas[record.schema_id]
        elif isinstance(record, records.Message):
            topic, kind = channels[record.channel_id]
            if not topic.startswith((names.SENT, names.TARGETS)):
                yield topic, TYPES.deserialize_cdr(record.data, kind)


def _setup(fields: dict[str, Any]) -> Setup:
    provenance = fields["provenance"] and Provenance(**fields["provenance"])
    described = (fields[name] for name in ("config", "limits", "pose_limits"))
    return Setup(fields["config"]["checkpoint"], provenance, fields["inputs"], tuple(fields["actions"]), *described)
