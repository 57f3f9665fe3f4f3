"""The list of a data set's episodes, and their rows in its Parquet files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpa_ros.errors import InputError
from dpa_ros.replay.lerobot.info import DatasetFeature, DatasetInfo
from dpa_ros.util.text import one_line

_EPISODE = "episode_index"
_PICTURES_A_BATCH = 16
_MAX_NUMBER = 10**9


@dataclass(frozen=True)
class StoredEpisode:
    number: int
    frames: int
    table: Path
    videos: Mapping[str, tuple[Path, float]]  # by camera: the file, and the second at which the episode starts in it

    def __post_init__(self) -> None:
        numbers = self.number, self.frames, *(start for _, start in self.videos.values())
        if not all(0 <= number < _MAX_NUMBER for number in numbers):
            raise ValueError(f"episode {self.number} has a number, length or start that is not from 0 to {_MAX_NUMBER}")


def list_episodes(info: DatasetInfo) -> list[StoredEpisode]:
    cameras = [key for key, feature in info.features.items() if feature.dtype == "video"]
    listed = _of_version_3(info, cameras) if info.version == "v3.0" else _of_version_2(info, cameras)
    if not (episodes := sorted((each for each in listed if each.frames > 0), key=lambda each: each.number)):
        raise InputError("meta/ lists no episodes; record some, or copy the whole folder again")
    return episodes


def _of_version_2(info: DatasetInfo, cameras: Sequence[str]) -> Iterator[StoredEpisode]:
    with _whole(info.root / "meta/episodes.jsonl") as path, path.open(encoding="utf-8-sig") as lines:
        for entry in map(json.loads, filter(str.strip, lines)):
            number = int(entry[_EPISODE])
            place = {_EPISODE: number, "episode_chunk": number // info.episodes_a_chunk}
            videos = {key: (info.file(info.video_path, video_key=key, **place), 0.0) for key in cameras}
            yield StoredEpisode(number, int(entry["length"]), info.file(info.data_path, **place), videos)


def _of_version_3(info: DatasetInfo, cameras: Sequence[str]) -> Iterator[StoredEpisode]:
    def place(entry: Mapping[str, Any], prefix: str) -> dict[str, int]:
        return {name: int(entry[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}

    for path in info.root.glob("meta/episodes/*/[!.]*.parquet"):
        with _whole(path), pq.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for entry in file.read(columns, use_threads=False).to_pylist():
                videos = {
                    key: (
                        info.file(info.video_path, video_key=key, **place(entry, f"videos/{key}")),
                        float(entry[f"videos/{key}/from_timestamp"]),
                    )
                    for key in cameras
                }
                table = info.file(info.data_path, **place(entry, "data"))
                yield StoredEpisode(int(entry[_EPISODE]), int(entry["length"]), table, videos)


class Vectors:
    """Reads these features, an episode at a time. Many episodes may share a row group, so the last one is kept."""

    def __init__(self, features: Sequence[DatasetFeature]) -> None:
        self._sizes = {feature.key: feature.size for feature in features}
        self._path: Path | None = None
        self._spans: np.ndarray
        self._groups: list[int] | None = None
        self._table: pa.Table

    def read(self, episode: StoredEpisode) -> dict[str, np.ndarray]:
        """Each as float32 (frames, size)."""
        with _whole(episode.table):
            if episode.table != self._path:
                self._file = pq.ParquetFile(episode.table)
                self._path, self._spans, self._groups = episode.table, _episode_spans(self._file), None
            if (groups := _groups_of(episode, self._spans)) != self._groups:
                self._table = self._file.read_row_groups(groups, [_EPISODE, *self._sizes], use_threads=False)
                self._groups = groups
            rows = self._table.filter(self._table[_EPISODE].to_numpy() == episode.number)
            if len(rows) != episode.frames:
                raise ValueError(f"it has {len(rows)} rows of episode {episode.number}, not {episode.frames}")
            return {key: _floats(rows[key]).reshape(len(rows), size) for key, size in self._sizes.items()}


def stored_pictures(episode: StoredEpisode, key: str) -> Iterator[bytes]:
    """A camera's PNG or JPEG for each frame, where the data set has no videos."""
    with _whole(episode.table), pq.ParquetFile(episode.table, buffer_size=2**20, pre_buffer=False) as file:
        for group in _groups_of(episode, _episode_spans(file)):
            for batch in file.iter_batches(_PICTURES_A_BATCH, [group], [_EPISODE, key], use_threads=False):
                own = batch[key].filter(pa.array(batch[_EPISODE].to_numpy() == episode.number))
                yield from (bytes(picture["bytes"]) for picture in own.to_pylist())


def _episode_spans(file: pq.ParquetFile) -> np.ndarray:
    """The first and last episode that each row group may hold."""
    column = [file.schema.column(index).path for index in range(len(file.schema))].index(_EPISODE)
    known = (file.metadata.row_group(group).column(column).statistics for group in range(file.num_row_groups))
    return np.reshape([(own.min, own.max) if own and own.has_min_max else (0, np.inf) for own in known], (-1, 2))


def _groups_of(episode: StoredEpisode, spans: np.ndarray) -> list[int]:
    return np.flatnonzero((spans[:, 0] <= episode.number) & (episode.number <= spans[:, 1])).tolist()


def _floats(column: pa.ChunkedArray) -> np.ndarray:
    values = column.combine_chunks()
    while hasattr(values.type, "value_type"):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).astype(np.float32)


@contextmanager
def _whole(path: Path) -> Iterator[Path]:
    if not path.is_file():
        raise InputError(f"{path} is missing; copy the whole data set")
    try:
        yield path
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)[:200]
        raise InputError(
            f"{path} is damaged ({reason}), as when a recording is cut short or Git LFS has not fetched it; "
            "copy it again"
        ) from None
