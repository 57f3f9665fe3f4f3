"""A data set as a source: the observations that training saw, and the actions that were demonstrated after each."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from dpa_ros.config.settings import ABSOLUTE
from dpa_ros.errors import InputError
from dpa_ros.observe.images import CompressedFrame, checked_size, fit
from dpa_ros.observe.windows import observation_window
from dpa_ros.replay.lerobot.info import DatasetFeature, DatasetInfo, need_readers, reading
from dpa_ros.replay.lerobot.tables import ListedEpisode, Rows, list_episodes
from dpa_ros.replay.source import Sample, SampleSource, SourceEpisode
from dpa_ros.spec import ImageInput, PolicySpec
from dpa_ros.util.text import printable

_TIME = DatasetFeature("timestamp", "float32", 1, ())
_CONTAINERS = "mp4,matroska,avi"  # and no playlist, which could name any file or address

logger = logging.getLogger(__name__)


def as_source(info: DatasetInfo, spec: PolicySpec) -> SampleSource:
    reader = _Reader(info, spec)
    episodes = [
        SourceEpisode(each.number, partial(reader.samples, each), len(range(0, each.frames, spec.action_steps)))
        for each in list_episodes(info, reader.videos)
    ]
    columns = reader.action.names or tuple(f"[{index}]" for index in range(spec.action_dim))
    return SampleSource("LeRobot data set", columns, info.rate, episodes)


class _Reader:
    def __init__(self, info: DatasetInfo, spec: PolicySpec) -> None:
        references = {spec.action.reference, *(item.reference for item in spec.vectors)}
        if references - {"", ABSOLUTE} or any(item.spacing % 1 for item in spec.inputs):
            raise InputError(
                "the checkpoint takes relative poses, or steps that lie between frames; replay a bag with --config"
            )
        self._info, self._spec = info, spec
        self.action = info.action_for(spec)
        self._features = {item.name: info.feature_for(item) for item in spec.inputs}
        self._rows = Rows(info.root, [_TIME, self.action, *(self._features[item.name] for item in spec.vectors)])
        self._refitted: set[str] = set()
        self.videos = [feature.key for feature in self._features.values() if feature.dtype == "video"]
        if self.videos:
            need_readers("av")

    def samples(self, episode: ListedEpisode) -> Iterator[Sample]:
        spec = self._spec
        with reading(self._info.root), ThreadPoolExecutor() as pool:
            rows = self._rows.vectors(episode)
            times = rows[_TIME.key][:, 0].astype(float)
            if self.videos and not np.isfinite(times).all():
                raise InputError(f"episode {episode.number} has timestamps that are no numbers; leave it out")
            newest = np.arange(0, len(times), spec.action_steps)
            windows = {
                item.name: observation_window(newest, spec.steps_of(item), stride=int(item.spacing))
                for item in spec.inputs
            }
            vectors = {item.name: rows[self._features[item.name].key][windows[item.name]] for item in spec.vectors}
            cameras = {item.name: self._pictures(episode, item, windows[item.name], times) for item in spec.cameras}
            for index, frame in enumerate(newest):
                # Cameras are decoded side by side, but not beside the policy, which is being timed.
                observation = dict(zip(cameras, pool.map(next, cameras.values()), strict=True))
                observation |= {name: steps[index] for name, steps in vectors.items()}
                actions = rows[self.action.key][frame : frame + spec.future_steps]
                yield Sample(float(times[frame]), observation, actions, task=episode.task)

    def _pictures(
        self, episode: ListedEpisode, camera: ImageInput, windows: np.ndarray, times: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Each window's pictures. A frame that several windows share is decoded once."""
        key, frames = self._features[camera.name].key, np.unique(windows)
        if key in episode.videos:
            path, start = episode.videos[key]
            pictures = _video_pictures(path, start + times[frames], self._info.rate)
        else:
            pictures = self._table_pictures(episode, key, frames)
        coming = zip(frames, pictures, strict=True)
        kept: dict[int, np.ndarray] = {}
        for window in windows:
            kept = {frame: picture for frame, picture in kept.items() if frame >= window[0]}
            while window[-1] not in kept:
                frame, picture = next(coming)
                kept[frame] = self._fitted(picture, camera)
            yield np.stack([kept[frame] for frame in window])

    def _table_pictures(self, episode: ListedEpisode, key: str, frames: Iterable[int]) -> Iterator[np.ndarray]:
        """The picture of each of the rising `frames`."""
        stored = enumerate(self._rows.pictures(episode, key))
        for frame in frames:
            picture = next(picture for index, picture in stored if index == frame)
            yield CompressedFrame(picture["bytes"] or self._info.file(picture["path"]).read_bytes()).rgb()

    def _fitted(self, picture: np.ndarray, camera: ImageInput) -> np.ndarray:
        if picture.shape[:2] != camera.size and camera.name not in self._refitted:
            self._refitted.add(camera.name)
            logger.warning(
                "%s is %dx%d in the data set and %dx%d in the checkpoint, so it is cut to its centre and resized",
                *(printable(camera.name), *picture.shape[1::-1], *camera.size[::-1]),
            )
        return fit(picture, camera.size, "crop")


def _video_pictures(path: Path, times: Iterable[float], rate: float) -> Iterator[np.ndarray]:
    """The picture at each of the `times`."""
    import av

    if not path.is_file():
        raise InputError(f"{path} is missing; copy the whole data set")
    try:
        with av.open(str(path), container_options={"format_whitelist": _CONTAINERS}) as video:
            stream, reached = video.streams.video[0], -np.inf
            checked_size(stream.codec_context.height, stream.codec_context.width)
            seek_cost = 2  # in frames, the most so far. LeRobot makes every second one a key frame
            for time in times:
                if seeks := not 0.5 < (time - reached) * rate < seek_cost + 0.5:
                    video.seek(int((time - 0.5 / rate) / (stream.time_base or 1)), stream=stream)
                    frames = video.decode(stream)
                found = ((count, each) for count, each in enumerate(frames, 1) if (each.time - time) * rate > -0.5)
                count, frame = next(found, (0, None))
                if frame is None or (frame.time - time) * rate > 0.5:
                    raise InputError(f"{path} has no frame at {time:.3f} s; it may be cut short, so copy it again")
                reached, seek_cost = time, max(seek_cost, count * seeks)
                yield frame.to_ndarray(format="rgb24")
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"cannot decode {path} ({getattr(error, 'strerror', 'no video')}); copy it again") from None
