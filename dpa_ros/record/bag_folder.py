"""A rosbag2 folder of bounded size: MCAP files that each stand alone, and the metadata.yaml that lists them."""

from __future__ import annotations

import json
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mcap.writer import CompressionType, Writer

from dpa_ros.record.format import FORMAT_NAME, FORMAT_VERSION, Message
from dpa_ros.util.clock import SECOND, giving_way
from dpa_ros.util.files import written_aside

logger = logging.getLogger(__name__)

_METADATA_VERSION = 5  # Humble's, which every later rosbag2 reads
_FILES = 8  # at least, in a full bag, so that little goes with the oldest
# A file's index is written in one go, and until then other tools cannot seek in it.
_MAX_FILE_BYTES = 256_000_000
_MAX_FILE_TIME = 300 * SECOND
_BLOCK_BYTES = 256_000  # each is copied twice, with the interpreter's lock held
_MESSAGE_BYTES = 47  # of MCAP's own, in its record and in the index


@dataclass
class _Contents:
    path: Path
    start: int = 0
    end: int = 0
    size: int = 0  # until the file is finished, of its messages alone
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by topic and type


class _File:
    def __init__(self, path: Path, definitions: Mapping[str, str]) -> None:
        self.contents, self._definitions = _Contents(path), definitions
        self.setup: Message | None = None
        self.stream = path.open("xb")
        # Camera noise does not compress, and the robot needs the processor.
        self.writer = Writer(self.stream, chunk_size=_BLOCK_BYTES, compression=CompressionType.NONE)
        self.writer.start("ros2")
        self.writer.add_metadata(FORMAT_NAME, {"version": str(FORMAT_VERSION)})
        self._schemas: dict[str, int] = {}
        self._channels: dict[tuple[str, str], int] = {}

    def write(self, message: Message, time: int) -> None:
        topic, kind, data = message
        if kind not in self._schemas:
            self._schemas[kind] = self.writer.register_schema(kind, "ros2msg", self._definitions[kind].encode())
        if (topic, kind) not in self._channels:
            qos = {"offered_qos_profiles": ""}
            self._channels[topic, kind] = self.writer.register_channel(topic, "cdr", self._schemas[kind], qos)
        self.writer.add_message(self._channels[topic, kind], time, data, time)  # type: ignore[arg-type]
        self.contents.start, self.contents.end = self.contents.start or time, time
        self.contents.counts[topic, kind] += 1
        self.contents.size += len(data) + _MESSAGE_BYTES

    def finish(self) -> _Contents:
        with self.stream:
            self.writer.finish()
            self.stream.flush()
            os.fsync(self.stream.fileno())
            self.contents.size = self.stream.tell()
        return self.contents


class BagFolder:
    """metadata.yaml lists only the finished files, so it is true however the run ends."""

    def __init__(self, parent: Path, max_bytes: int, definitions: Mapping[str, str]) -> None:
        self.path = _new_folder(parent)
        self._max_bytes, self._definitions = max_bytes, definitions
        self._file_bytes = min(max_bytes // _FILES, _MAX_FILE_BYTES)
        self._finished: deque[_Contents] = deque()
        self._opened = self._time = 0
        self._file = self._open()
        self.flush()
        self._list_files()

    def begin(self, time: int) -> None:
        """Before messages that must stay in one file."""
        file = self._file
        if file.contents.start and (
            file.contents.size >= self._file_bytes or time > file.contents.start + _MAX_FILE_TIME
        ):
            with giving_way():  # a file's index and the list of files take 10 ms and more
                self._file = self._open()  # first, so that a bag which is cut always ends in an unfinished file
                self._finished.append(file.finish())
                self._make_room()

    def write_setup(self, message: Message, time: int) -> None:
        """Unless it is the one in force in this file."""
        if message is not self._file.setup:
            self._file.setup = message
            self.write(message, time)

    def write(self, message: Message, time: int) -> None:
        self._time = max(time, self._time + 1)  # so that a tool which sorts by time keeps the order
        self._file.write(message, self._time)

    def flush(self, *, to_disk: bool = False) -> None:
        """What is flushed outlives the process, and `to_disk` a loss of power."""
        self._file.writer.flush()
        if to_disk:
            os.fsync(self._file.stream.fileno())

    def close(self) -> None:
        self._finished.append(self._file.finish())
        self._list_files()

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.stream.close()

    def _open(self) -> _File:
        self._opened += 1
        return _File(self.path / f"{self.path.name}_{self._opened - 1}.mcap", self._definitions)

    def _make_room(self) -> None:
        """For one more file. A file runs over its share by up to a chunk, so the largest so far is the measure."""
        room = self._max_bytes - max(self._file_bytes, *(file.size for file in self._finished)) * 5 // 4
        old = []
        while len(self._finished) > 1 and sum(file.size for file in self._finished) > room:
            old.append(self._finished.popleft().path)
        self._list_files()
        for path in old:
            path.unlink(missing_ok=True)
            if path.stem.endswith("_0"):
                logger.warning("The recording has reached record_max_size, so its oldest files go from now on")
                if (least := 2 * self._finished[0].size) > self._max_bytes:
                    logger.warning("Two chunks are kept though they take %.1f MB; raise record_max_size", least / 1e6)

    def _list_files(self) -> None:
        files = [file for file in self._finished if file.counts] or list(self._finished)
        counts = sum((file.counts for file in files), Counter[tuple[str, str]]())
        topics = [
            {
                "topic_metadata": {
                    "name": topic,
                    "type": kind,
                    "serialization_format": "cdr",
                    "offered_qos_profiles": "",
                },
                "message_count": count,
            }
            for (topic, kind), count in counts.items()
        ]
        whole = _Contents(self.path, files[0].start, files[-1].end, counts=counts) if files else _Contents(self.path)
        information = {
            "version": _METADATA_VERSION,
            "storage_identifier": "mcap",
            **_extent(whole),
            "topics_with_message_count": topics,
            "compression_format": "",
            "compression_mode": "",
            "relative_file_paths": [file.path.name for file in files],
            "files": [{"path": file.path.name, **_extent(file)} for file in files],
        }
        # JSON is YAML. PyYAML would hold the interpreter's lock a hundred times as long.
        with written_aside(self.path / "metadata.yaml") as aside:
            aside.write_text(json.dumps({"rosbag2_bagfile_information": information}) + "\n")


def _extent(contents: _Contents) -> dict[str, object]:
    return {
        "starting_time": {"nanoseconds_since_epoch": contents.start},
        "duration": {"nanoseconds": contents.end - contents.start},
        "message_count": contents.counts.total(),
    }


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    name, number = time.strftime("%Y-%m-%d_%H-%M-%S"), 1
    while True:
        path = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            return path
        number += 1
