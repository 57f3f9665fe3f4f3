"""The messages in a ROS 2 bag's files, however rosbag2 left them: split, compressed, converted, unindexed or cut.

The files say all that is needed. metadata.yaml is only asked which of them belong, since a kill leaves none, and
`ros2 bag reindex` writes one that has forgotten the compression.
"""

from __future__ import annotations

import re
import shutil
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import yaml
import zstandard
from mcap import records
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader
from mcap.writer import MCAP0_MAGIC

from dpa_ros.errors import InputError
from dpa_ros.record.messages import TYPES
from dpa_ros.replay.source import BAG_METADATA, is_bag_file
from dpa_ros.util.text import one_line

_SQLITE_MAGIC = b"SQLite format 3\0"
_MAX_RECORD_BYTES = 2**31


class BagMessage(NamedTuple):
    topic: str
    type: str
    time: int  # by the recorder's clock
    data: bytes

    def decoded(self) -> Any:
        """Raises all kinds of error for bytes that are wrong."""
        is_compressed = self.data.startswith(zstandard.FRAME_HEADER)  # CDR begins with a zero
        return TYPES.deserialize_cdr(zstandard.decompress(self.data) if is_compressed else self.data, self.type)


class Gap(NamedTuple):
    """Something that a bag lacks, with its cure if it has one."""

    sentence: str


class Bag:
    def __init__(self, path: Path) -> None:
        """Of a folder, or of one of its files."""
        self.path, self._listed = path, _listed_files(path / BAG_METADATA)
        found = [file for file in path.iterdir() if is_bag_file(file)] if path.is_dir() else [path]
        # Playing or compressing a file leaves it twice, and then the listed one is whole.
        found.sort(key=lambda file: (file.name in self._listed, file.suffix != ".zstd"))
        files = {file.name.removesuffix(".zstd"): file for file in found}.values()
        series = {_place(name)[0] for name in self._listed}
        own = [file for file in files if _place(file.name)[0] in series] or files
        self.files = sorted(own, key=lambda file: _place(file.name))

    def missing_files(self) -> Iterator[Gap]:
        present = {_place(file.name) for file in self.files}
        for name in self._listed:
            if _place(name) not in present:
                yield Gap(f"{name} is missing; copy the whole folder")
        listed = set(map(_place, self._listed))
        for file, after in zip(self.files, self.files[1:], strict=False):
            (series, number), next_place = _place(file.name), _place(after.name)
            if next_place[0] == series and next_place[1] > number + 1 and (series, number + 1) not in listed:
                yield Gap(f"what came between {file.name} and {after.name} is missing; copy the whole folder")

    @property
    def lacks_start(self) -> bool:
        return self.path.is_dir() and _place(self.files[0].name)[1] > 0

    @cached_property
    def topics(self) -> dict[str, str]:
        """The type of each topic that has a message. It is `messages` that tells of damage."""
        types: dict[str, str] = {}
        for file in self.files:
            with suppress(_DamagedError), _opened(file) as storage:
                types.update(storage.topics())  # which keeps those before an error
        return types

    def messages(self, topics: Collection[str] | None = None) -> Iterator[BagMessage | Gap]:
        for file in self.files:
            try:
                with _opened(file) as storage:
                    yield from storage.messages(topics)
            except _DamagedError as error:
                yield Gap(f"{file.name} {error}")


class _DamagedError(Exception):
    """The rest of a sentence about a file."""


class _Mcap:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._indexed = stream, None
        stream.seek(-len(MCAP0_MAGIC), 2)
        self.is_cut = stream.tell() == 0 or stream.read() != MCAP0_MAGIC
        stream.seek(0)
        with suppress(Exception):  # a file that is cut or was written with `fastwrite` has no index
            reader = SeekingReader(stream, validate_crcs=True, record_size_limit=_MAX_RECORD_BYTES)
            summary = None if self.is_cut else reader.get_summary()
            if summary and summary.chunk_indexes and summary.channels and summary.schemas and summary.statistics:
                self._indexed = reader, summary, summary.statistics.channel_message_counts

    def topics(self) -> Iterator[tuple[str, str]]:
        if self._indexed is None:
            yield from (message[:2] for message in self.messages(None))
            return
        _, summary, counts = self._indexed
        for channel in summary.channels.values():
            if counts.get(channel.id) and channel.schema_id:
                yield channel.topic, summary.schemas[channel.schema_id].name

    def messages(self, topics: Collection[str] | None) -> Iterator[BagMessage]:
        for schema, channel, message in self._indexed[0].iter_messages(topics) if self._indexed else self._in_order():
            if schema and (topics is None or channel.topic in topics):
                yield BagMessage(channel.topic, schema.name, message.log_time, message.data)

    def _in_order(self) -> Iterator[tuple[records.Schema | None, records.Channel, records.Message]]:
        """The library's own reader of such a file would hold all of it in memory."""
        schemas, channels = {}, {}
        self._stream.seek(0)
        for record in StreamReader(self._stream, validate_crcs=True, record_size_limit=_MAX_RECORD_BYTES).records:
            if isinstance(record, records.Schema):
                schemas[record.id] = record
            elif isinstance(record, records.Channel):
                channels[record.id] = record
            elif isinstance(record, records.Message):
                yield schemas.get(channels[record.channel_id].schema_id), channels[record.channel_id], record


class _Sqlite:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("PRAGMA writable_schema = ON")  # which only lets a read-only file be shorter than it says

    def topics(self) -> Iterator[tuple[str, str]]:
        for number, topic, kind in self._database.execute("SELECT id, name, type FROM topics").fetchall():
            with suppress(sqlite3.DatabaseError):  # the search for an empty topic runs into any damage
                if self._database.execute("SELECT 1 FROM messages WHERE topic_id = ? LIMIT 1", [number]).fetchone():
                    yield topic, kind

    def messages(self, topics: Collection[str] | None) -> Iterator[BagMessage]:
        known = self._database.execute("SELECT id, name, type FROM topics")
        wanted = {number: (topic, kind) for number, topic, kind in known if topics is None or topic in topics}
        query = f"SELECT topic_id, timestamp, data FROM messages WHERE topic_id IN ({','.join('?' * len(wanted))})"
        for number, time, data in self._database.execute(f"{query} ORDER BY timestamp, id", list(wanted)):
            yield BagMessage(*wanted[number], time, data)


@contextmanager
def _opened(file: Path) -> Iterator[_Mcap | _Sqlite]:
    is_cut, cure = False, "copy it again"
    try:
        with _decompressed(file) as path, path.open("rb") as stream:
            magic = stream.read(len(_SQLITE_MAGIC))
            if magic == _SQLITE_MAGIC:
                # After a kill, the `resilient` preset has its last messages in a write-ahead log.
                mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
                cure += ", or save more of it with sqlite3's `.recover`"
                with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as database:
                    yield _Sqlite(database)
            elif magic.startswith(MCAP0_MAGIC):
                storage = _Mcap(stream)
                is_cut, cure = storage.is_cut, f"{cure}, or save more of it with `mcap recover`"
                yield storage
            else:
                raise _DamagedError(f"is neither MCAP nor SQLite; {cure}" if magic else "is empty, as a kill leaves it")
    except (_DamagedError, InputError):
        raise
    except PermissionError as error:
        raise InputError(f"cannot read {file}: {error.strerror}; ask its owner, or use chmod") from None
    except Exception as error:  # the libraries raise all kinds for bytes that are missing or wrong
        if is_cut:
            fault = "is cut short, as a kill or a full disk leaves it, or is still being written"
            raise _DamagedError(f"{fault}; all before the cut is used") from None
        raise _DamagedError(f"is damaged ({one_line(error)[:100]}), and its rest is left out; {cure}") from None


@contextmanager
def _decompressed(file: Path) -> Iterator[Path]:
    if file.suffix != ".zstd":
        yield file
        return
    with TemporaryDirectory() as folder, zstandard.open(file, "rb") as packed:
        try:
            with (path := Path(folder, "file")).open("wb") as stream:
                shutil.copyfileobj(packed, stream)
        except OSError as error:
            cure = "set TMPDIR to a folder with room for it"
            raise InputError(f"cannot decompress {file} into {folder}: {error.strerror}; {cure}") from None
        yield path


def _listed_files(metadata: Path) -> list[str]:
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        information = yaml.safe_load(metadata.read_bytes())["rosbag2_bagfile_information"]
        return [Path(name).name for name in information["relative_file_paths"]]
    return []


def _place(name: str) -> tuple[str, int]:
    """A file's series, and its number in that."""
    found = re.fullmatch(r"(.*)_([0-9]+)\.[.\w]+", name)
    return (found[1], int(found[2])) if found else (name.removesuffix(".zstd"), 0)
