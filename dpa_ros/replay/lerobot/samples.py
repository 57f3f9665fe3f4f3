"""A data set as a source: the observations that training saw, and the actions that were demonstrated after each."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from dpa_ros.config.settings import ABSOLUTE
from dpa_ros.errors import InputError
from dpa_ros.observe.images import fit
from dpa_ros.observe.windows import observation_window
from dpa_ros.replay.lerobot.cameras import table_pictures, video_pictures
from dpa_ros.replay.lerobot.info import DatasetFeature, DatasetInfo, need_readers, reading
from dpa_ros.replay.lerobot.tables import StoredEpisode, Vectors, list_episodes
from dpa_ros.replay.source import Sample, SampleSource, SourceEpisode
from dpa_ros.spec import ImageInput, PolicySpec
from dpa_ros.util.text import printable

_TIME = DatasetFeature("timestamp", "float32", 1, ())

logger = logging.getLogger(__name__)


def as_source(info: DatasetInfo, spec: PolicySpec) -> SampleSource:
    reader = _Reader(info, spec)
    episodes = [
        SourceEpisode(each.number, partial(reader.samples, each), len(range(0, each.frames, spec.action_steps)))
        for each in list_episodes(info)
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
        self._vectors = Vectors([_TIME, self.action, *(self._features[item.name] for item in spec.vectors)])
        self._refitted: set[str] = set()
        if any(feature.dtype == "video" for feature in self._features.values()):
            need_readers("av")

    def samples(self, episode: StoredEpisode) -> Iterator[Sample]:
        spec = self._spec
        with reading(self._info.root):
            rows = self._vectors.read(episode)
            times, newest = rows[_TIME.key][:, 0].astype(float), np.arange(0, episode.frames, spec.action_steps)
            if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
                raise InputError(f"the timestamps of episode {episode.number} do not rise; leave it out")
            inputs: dict[str, Iterator[np.ndarray]] = {}
            for item in spec.inputs:
                windows = observation_window(newest, spec.steps_of(item), stride=int(item.spacing))
                if isinstance(item, ImageInput):
                    inputs[item.name] = self._pictures(episode, item, windows, times)
                else:
                    inputs[item.name] = iter(rows[self._features[item.name].key][windows])
            for frame in newest:
                observation = {name: next(steps) for name, steps in inputs.items()}
                yield Sample(float(times[frame]), observation, rows[self.action.key][frame : frame + spec.future_steps])

    def _pictures(
        self, episode: StoredEpisode, camera: ImageInput, windows: np.ndarray, times: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Each window's pictures. A frame that several windows share is decoded once."""
        key, frames = self._features[camera.name].key, np.unique(windows)
        if key in episode.videos:
            path, start = episode.videos[key]
            pictures = video_pictures(path, start + times[frames], self._info.rate)
        else:
            pictures = table_pictures(episode, key, frames)
        coming = zip(frames, pictures, strict=True)
        kept: dict[int, np.ndarray] = {}
        for window in windows:
            kept = {frame: picture for frame, picture in kept.items() if frame >= window[0]}
            while window[-1] not in kept:
                frame, picture = next(coming)
                kept[frame] = self._fitted(picture, camera)
            yield np.stack([kept[frame] for frame in window])

    def _fitted(self, picture: np.ndarray, camera: ImageInput) -> np.ndarray:
        if picture.shape[:2] != camera.size and camera.name not in self._refitted:
            self._refitted.add(camera.name)
            logger.warning(
                "%s is %dx%d in the data set and %dx%d in the checkpoint, so it is cut to its centre and resized",
                *(printable(camera.name), *picture.shape[1::-1], *camera.size[::-1]),
            )
        return fit(picture, camera.size, "crop")
