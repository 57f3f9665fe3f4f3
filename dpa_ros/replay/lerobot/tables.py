"""The list of a data set's episodes, and their rows in its Parquet files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dpa_ros.errors import InputError
from dpa_ros.replay.lerobot.info import DatasetFeature, DatasetInfo
from dpa_ros.util.text import one_line

_EPISODE = "episode_index"
_TABLES = "*/[!.]*.parquet"
_PICTURES_A_BATCH = 16
_MAX_NUMBER = 10**9


@dataclass(frozen=True)
class ListedEpisode:
    number: int
    frames: int  # as listed. Its rows have the last word
    videos: Mapping[str, tuple[Path, float]]  # by camera: the file, and the second at which the episode starts in it
    task: str | None

    def __post_init__(self) -> None:
        numbers = self.number, self.frames, *(start for _, start in self.videos.values())
        if not all(0 <= number < _MAX_NUMBER for number in numbers):
            raise ValueError(f"episode {self.number} has a number, length or start that is not from 0 to {_MAX_NUMBER}")


def list_episodes(info: DatasetInfo, cameras: Sequence[str] = ()) -> list[ListedEpisode]:
    """With the videos of these `cameras`."""
    listed = _of_version_3(info, cameras) if info.version.startswith("v3") else _of_version_2(info, cameras)
    episodes = {each.number: each for each in listed if each.frames > 0}
    if not episodes:
        raise InputError("meta/ lists no episodes; record some, or copy the whole folder again")
    return [episodes[number] for number in sorted(episodes)]


def _of_version_2(info: DatasetInfo, cameras: Sequence[str]) -> Iterator[ListedEpisode]:
    with _whole(info.root / "meta/episodes.jsonl") as path, path.open(encoding="utf-8-sig") as lines:
        for entry in map(json.loads, filter(str.strip, lines)):
            number = int(entry[_EPISODE])
            place = {_EPISODE: number, "episode_chunk": number // info.episodes_a_chunk}
            videos = {key: (info.video_file(video_key=key, **place), 0.0) for key in cameras}
            yield ListedEpisode(number, int(entry["length"]), videos, _task(entry))


def _of_version_3(info: DatasetInfo, cameras: Sequence[str]) -> Iterator[ListedEpisode]:
    video_file = cache(info.video_file)  # many episodes share one

    def video(entry: Mapping[str, Any], key: str) -> tuple[Path, float]:
        place = {name: int(entry[f"videos/{key}/{name}"]) for name in ("chunk_index", "file_index")}
        return video_file(video_key=key, **place), float(entry[f"videos/{key}/from_timestamp"])

    for path in sorted(info.root.glob(f"meta/episodes/{_TABLES}")):
        with _whole(path), pq.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for entry in file.read(columns, use_threads=False).to_pylist():
                videos = {key: video(entry, key) for key in cameras}
                yield ListedEpisode(int(entry[_EPISODE]), int(entry["length"]), videos, _task(entry))


def _task(entry: Mapping[str, Any]) -> str | None:
    return next(map(str, entry.get("tasks") or ()), None)


class Rows:
    """Like LeRobot, it takes all of data/ as one table. What meta/ says of an episode's file may be stale."""

    def __init__(self, root: Path, features: Sequence[DatasetFeature]) -> None:
        self._sizes = {feature.key: feature.size for feature in features}
        self._groups: list[tuple[Path, int]] = []
        self._damage: InputError | None = None
        spans = []  # the first and last episode that each row group may hold
        for path in sorted(root.glob(f"data/{_TABLES}")):
            try:
                with _whole(path), pq.ParquetFile(path) as file:
                    column = [file.schema.column(index).path for index in range(len(file.schema))].index(_EPISODE)
                    for group in range(file.num_row_groups):
                        known = file.metadata.row_group(group).column(column).statistics
                        spans.append((known.min, known.max) if known and known.has_min_max else (0, np.inf))
                        self._groups.append((path, group))
            except InputError as error:  # told when one of its episodes is asked for
                self._damage = self._damage or error
        self._spans = np.reshape(spans, (-1, 2))
        # Many episodes share a row group, and many groups a file.
        self._file = lru_cache(1)(pq.ParquetFile)
        self._group = lru_cache(2)(self._read_group)

    def vectors(self, episode: ListedEpisode) -> dict[str, np.ndarray]:
        """Each feature as float32 (frames, size)."""
        groups = [self._group(*group) for group in self._groups_of(episode)]
        own = [np.flatnonzero(group[_EPISODE] == episode.number) for group in groups]
        frames = sum(map(len, own))
        if frames < episode.frames and self._damage:
            raise self._damage
        if not frames:
            raise InputError(f"no file in data/ has episode {episode.number}; copy the whole data set")
        return {
            key: np.vstack([group[key][rows] for group, rows in zip(groups, own, strict=True)]) for key in self._sizes
        }

    def pictures(self, episode: ListedEpisode, key: str) -> Iterator[Mapping[str, Any]]:
        """A camera's `bytes` and `path` for each frame, where the data set has no videos."""
        for path, group in self._groups_of(episode):
            with _whole(path), pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                for batch in file.iter_batches(_PICTURES_A_BATCH, [group], [_EPISODE, key], use_threads=False):
                    yield from batch[key].filter(pa.array(batch[_EPISODE].to_numpy() == episode.number)).to_pylist()

    def _groups_of(self, episode: ListedEpisode) -> list[tuple[Path, int]]:
        holds = (self._spans[:, 0] <= episode.number) & (episode.number <= self._spans[:, 1])
        return [self._groups[index] for index in np.flatnonzero(holds)]

    def _read_group(self, path: Path, group: int) -> dict[str, np.ndarray]:
        with _whole(path):
            table = self._file(path).read_row_group(group, [_EPISODE, *self._sizes], use_threads=False)
            vectors = {key: _floats(table[key]).reshape(len(table), size) for key, size in self._sizes.items()}
            return vectors | {_EPISODE: table[_EPISODE].to_numpy()}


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
