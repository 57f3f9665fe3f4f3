"""A rosbag2 folder of bounded size: MCAP files that each stand alone, and the metadata.yaml that lists them."""

from __future__ import annotations

import json
import logging
import os
import shutil
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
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
# What MCAP adds to each message, block and file.
_MESSAGE_OVERHEAD, _BLOCK_OVERHEAD, _FILE_OVERHEAD = 47, 400, 12_000
_MAX_RESERVE = 1_000_000_000  # a twentieth of the disk is never taken, up to this
_SPARE_BYTES = 32_768


@dataclass
class _Contents:
    path: Path
    start: int = 0
    end: int = 0
    size: int = _FILE_OVERHEAD  # an estimate, until the file is closed
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by topic and type
    is_whole: bool = False


class _File:
    def __init__(self, path: Path, definitions: Mapping[str, str]) -> None:
        self.contents, self._definitions = _Contents(path), definitions
        self.setup: Message | None = None
        self.stream = path.open("xb")
        # Nearly all of it is frames, which are compressed already.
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
        self.writer.add_message(self._channels[topic, kind], time, data, time)
        self.contents.start, self.contents.end = self.contents.start or time, time
        self.contents.counts[topic, kind] += 1
        self.contents.size += _size(message)

    def finish(self) -> None:
        with self.stream:
            self.writer.finish()
            self.stream.flush()
            os.fsync(self.stream.fileno())
            self.contents.size, self.contents.is_whole = self.stream.tell(), True


class BagFolder:
    """It takes at most half of the room that its disk has, so that other programs and the next run have some.

    metadata.yaml lists only the finished files, so it is true however the run ends.
    """

    def __init__(self, parent: Path, max_bytes: int, definitions: Mapping[str, str]) -> None:
        self.path = _new_folder(parent)
        self._max_bytes, self._definitions = max_bytes, definitions
        self._closed: deque[_Contents] = deque()
        self._file: _File | None = None
        self._opened = self._time = self._flushed_time = self._peak = 0
        self._has_rotated = False
        self._spare = self.path / ".room_for_a_stop"  # in case another program fills the disk

    def start(self) -> None:
        self._file = self._open()
        self.flush()
        self._list_files()
        self._spare.write_bytes(os.urandom(_SPARE_BYTES))  # random, so that no file system compresses it

    def limit(self) -> int:
        """The size that the bag may have now. If others fill the disk, it goes on in the room that it already has."""
        disk, own = shutil.disk_usage(self.path), self._size()
        self._peak = max(self._peak, own)
        share = (own + disk.free - min(disk.total // 20, _MAX_RESERVE)) // 2
        return max(min(self._max_bytes, max(share, self._peak), own + disk.free - _SPARE_BYTES), 0)

    def write(self, time: int, setup: Message | None, messages: Sequence[Message]) -> bool:
        """Writes the messages into one file, after `setup` unless that is in force there. False if they do not fit."""
        size = sum(map(_size, filter(None, (setup, *messages)))) + 2 * _FILE_OVERHEAD
        if 3 * size > self._max_bytes:
            self._max_bytes = 4 * size
            logger.warning("To keep two chunks the recording may take %.1f MB; raise record_max_size", 4 * size / 1e6)
        limit, current = self.limit(), self._file.contents if self._file else _Contents(self.path)
        is_full = current.size >= min(limit // _FILES, _MAX_FILE_BYTES) or time > current.start + _MAX_FILE_TIME
        rotates = is_full and bool(current.counts)
        old = list(self._closed)[: None if rotates else -1]  # the newest closed file always stays
        if self._size() - sum(file.size for file in old) + size > limit:
            return False
        if rotates or self._size() + size > limit:
            with giving_way():  # a file's index and the list of files take 10 ms and more
                while self._size() + size > limit:
                    self._delete_oldest(limit)
                if rotates:
                    self._replace_file(self._open())  # first, so that a bag which is cut ends in an unfinished file
                self._list_files()
        self._append(time, setup, messages)
        return True

    def write_stop(self, time: int, messages: Sequence[Message]) -> None:
        """Whatever the limit, and through to the disk."""
        if shutil.disk_usage(self.path).free < _SPARE_BYTES:
            self._spare.unlink(missing_ok=True)
        self._append(time, None, messages)
        self.flush(to_disk=True)

    def flush(self, *, to_disk: bool = False) -> None:
        """What is flushed outlives the process, and `to_disk` a loss of power."""
        (self._file.contents.path if self._file else self.path).stat()  # writes to a deleted file would not fail
        if self._file:
            self._file.contents.size += _BLOCK_OVERHEAD * (self._time > self._flushed_time)
            self._flushed_time = self._time
            self._file.writer.flush()
            if to_disk:
                os.fsync(self._file.stream.fileno())

    def close(self) -> None:
        self._spare.unlink(missing_ok=True)
        self._replace_file(None)
        self._list_files()

    def abandon_file(self) -> None:
        """After a write has failed. What reached the disk can be read, and the next write starts a new file."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.stream.close()
            with suppress(OSError):
                file.contents.size = file.contents.path.stat().st_size
                if file.contents.size:
                    self._closed.append(file.contents)
                else:
                    file.contents.path.unlink()
                    self._opened -= 1

    def _append(self, time: int, setup: Message | None, messages: Sequence[Message]) -> None:
        file = self._file = self._file or self._open()
        if setup is not None and setup is not file.setup:
            file.setup, messages = setup, (setup, *messages)
        for message in messages:
            self._time = max(time, self._time + 1)  # so that a tool which sorts by time keeps the order
            file.write(message, self._time)

    def _size(self) -> int:
        return sum(file.size for file in self._closed) + (self._file.contents.size if self._file else 0)

    def _open(self) -> _File:
        file = _File(self.path / f"{self.path.name}_{self._opened}.mcap", self._definitions)
        self._opened += 1
        return file

    def _replace_file(self, new: _File | None) -> None:
        old, self._file = self._file, new
        if old:
            self._closed.append(old.contents)
            old.finish()

    def _delete_oldest(self, limit: int) -> None:
        self._closed.popleft().path.unlink(missing_ok=True)
        if not self._has_rotated:
            self._has_rotated = True
            bound = "record_max_size" if limit == self._max_bytes else f"the {limit / 1e6:.1f} MB that its disk spares"
            logger.warning("The recording has reached %s, so its oldest files go from now on", bound)

    def _list_files(self) -> None:
        whole = [file for file in self._closed if file.is_whole]
        files = [file for file in whole if file.counts] or whole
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
        bag = _Contents(self.path, files[0].start, files[-1].end, counts=counts) if files else _Contents(self.path)
        information = {
            "version": _METADATA_VERSION,
            "storage_identifier": "mcap",
            **_extent(bag),
            "topics_with_message_count": topics,
            "compression_format": "",
            "compression_mode": "",
            "relative_file_paths": [file.path.name for file in files],
            "files": [{"path": file.path.name, **_extent(file)} for file in files],
        }
        # JSON is YAML. PyYAML would hold the interpreter's lock a hundred times as long.
        with written_aside(self.path / "metadata.yaml") as aside:
            aside.write_text(json.dumps({"rosbag2_bagfile_information": information}) + "\n")


def _size(message: Message) -> int:
    size = len(message[2])
    return size + _MESSAGE_OVERHEAD + size * _BLOCK_OVERHEAD // _BLOCK_BYTES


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
