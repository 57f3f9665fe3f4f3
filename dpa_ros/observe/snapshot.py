"""The observation that the sources make at one time, with its steps as far apart in the plan's time as in training."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dpa_ros.config.parts import VELOCITY, Part
from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe.images import Frame, MalformedError, fit
from dpa_ros.observe.masks import paint, read_mask
from dpa_ros.observe.series import Series
from dpa_ros.observe.sources import SLOWEST_PACE, Sources
from dpa_ros.observe.vectors import assemble
from dpa_ros.spec import ImageInput

# For amounts of the plan's time before an observation, when the plan was there on the clock.
Rewind = Callable[[np.ndarray], np.ndarray]
Frames = Mapping[str, Sequence[Frame]]  # by camera
Decoding = dict[str, Future[list[int]]]  # for each camera, the steps whose pictures change

_HAND_OVER_SECONDS = 0.001


class DamagedFrameError(MalformedError):
    def __init__(self, message: str, camera: str, frame: Frame) -> None:
        super().__init__(message)
        self.camera, self.frame = camera, frame


class _Pictures:
    """One camera's steps, fitted and masked. They are kept: fresh megabytes would cost a page fault for every 4 KiB."""

    def __init__(self, robot: RobotConfig, camera: ImageInput, mask: np.ndarray | None) -> None:
        self._camera, self._fit, self._mask = camera, robot.inputs[camera.name].fit, mask
        self.values = np.empty(robot.spec.input_shape(camera), np.uint8)
        self._frames: list[Frame | None] = [None] * len(self.values)  # that each step shows

    def show(self, frames: Sequence[Frame]) -> list[int]:
        """Returns the steps that changed. A frame that some step shows already is not decoded again."""
        changed = [step for step, frame in enumerate(frames) if frame is not self._frames[step]]
        for step in changed:
            frame = frames[step]
            picture = self.values[self._frames.index(frame)] if frame in self._frames else self._decoded(frame)
            self.values[step], self._frames[step] = picture, frame
        return changed

    def _decoded(self, frame: Frame) -> np.ndarray:
        try:
            picture = fit(frame.rgb(), self._camera.size, self._fit)
        except MalformedError as error:
            raise DamagedFrameError(str(error), self._camera.name, frame) from None
        return picture if self._mask is None else paint(picture, self._mask)


class Decoder:
    """Turns each camera's frames into its pictures, on a thread for that camera, in the order that they are given."""

    def __init__(self, robot: RobotConfig, masks: Mapping[str, np.ndarray]) -> None:
        self._cameras = {item.name: _Pictures(robot, item, masks.get(item.name)) for item in robot.spec.cameras}
        self._threads = {name: ThreadPoolExecutor(1, thread_name_prefix="Decoder") for name in self._cameras}
        self.masks, self.pictures = masks, {name: camera.values for name, camera in self._cameras.items()}
        self._last: tuple[Frames, Decoding] = {}, {}

    def start(self, frames: Frames) -> Decoding:
        """`frames` are each camera's first steps, or all. Given the same ones again, it starts nothing."""
        if frames is not self._last[0]:
            begun = threading.Semaphore(0)

            def show(name: str) -> list[int]:
                begun.release()
                return self._cameras[name].show(frames[name])

            self._last = frames, {name: self._threads[name].submit(show, name) for name in frames}
            # A thread needs the interpreter's lock to get as far as OpenCV, and gets it only when this one waits.
            all(begun.acquire(timeout=_HAND_OVER_SECONDS) for _ in frames)
        return self._last[1]


@dataclass(frozen=True)
class Snapshot:
    """An observation whose frames may still be undecoded, since that work is for other threads."""

    robot: RobotConfig
    frames: dict[str, list[Frame]]
    vectors: dict[str, np.ndarray]
    decoder: Decoder
    observed: np.ndarray  # as `Sources.positions`, at the observation's stamp
    frame_times: dict[str, list[int]]  # of each camera's steps

    def decode(self) -> dict[str, np.ndarray]:
        """The decoder's next frames overwrite the pictures."""
        for camera in self.decoder.start(self.frames).values():
            camera.result()
        return self.vectors | self.decoder.pictures

    def decode_aside(self) -> dict[str, np.ndarray]:
        """On this thread alone, into pictures that are the caller's to keep."""
        observation = dict(self.vectors)
        for item in self.robot.spec.cameras:
            pictures = _Pictures(self.robot, item, self.decoder.masks.get(item.name))
            pictures.show(self.frames[item.name])
            observation[item.name] = pictures.values
        return observation


class Snapshots:
    def __init__(self, robot: RobotConfig, sources: Sources) -> None:
        self._sources = sources
        self._starts: dict[str, np.ndarray] = {}  # each tool's pose when the episode began
        masked = (item for item in robot.spec.cameras if robot.inputs[item.name].mask)
        self.decoder = Decoder(robot, {item.name: read_mask(item, robot.inputs[item.name]) for item in masked})

    def older_frames(self, stamp: int, rewind: Rewind) -> dict[str, list[Frame]]:
        """Of an observation that is still to come, those that are here already."""
        times = self._times(stamp, rewind)
        return {
            name: [own.nearest(time) for time in times[name][:-1] if time < own.stamps[-1] + own.interval // 2]
            for name, own in self._sources.cameras.items()
        }

    def take(
        self, robot: RobotConfig, stamp: int, rewind: Rewind, *, starts_episode: bool, is_awaited: bool
    ) -> Snapshot:
        sources, times, pace = self._sources, self._times(stamp, rewind), 1.0
        frames = {name: [series.nearest(time) for time in times[name]] for name, series in sources.cameras.items()}
        if is_awaited:
            self.decoder.start(frames)
        if sources.rates:
            pace = max(robot.period / max(stamp - int(rewind(np.array(robot.period))), robot.period), SLOWEST_PACE)
        vectors = {name: _rows(series, times[name]) for name, series in sources.arrays.items()}

        def tools(at: tuple[int, ...]) -> dict[str, np.ndarray]:
            return {name: robot.frames[name].to_tool(_rows(series, at)) for name, series in sources.poses.items()}

        def read(at: tuple[int, ...], part: Part) -> list[Any]:
            readings = list(map(sources.of_part(part).interpolated, at))
            return [reading / pace for reading in readings] if part.quantity == VELOCITY else readings

        if starts_episode or not self._starts:
            self._starts = {name: rows[-1] for name, rows in tools((stamp,)).items()}
        assembled = [item for item in robot.spec.vectors if robot.input_parts[item.name]]
        poses = {at: tools(at) for at in {times[item.name] for item in assembled}}  # most inputs share their times
        for item in assembled:
            own = times[item.name]
            vectors[item.name] = assemble(robot, item, partial(read, own), poses[own], self._starts)
        frame_times = {name: list(times[name]) for name in frames}
        return Snapshot(robot, frames, vectors, self.decoder, sources.positions_at(stamp), frame_times)

    def _times(self, stamp: int, rewind: Rewind) -> dict[str, tuple[int, ...]]:
        """Of each input's steps. Most inputs share a window."""
        first, windows, times = self._sources.first_stamp(), self._sources.windows, {}
        for steps, stride in set(windows.values()):
            older = rewind(stride * np.arange(steps - 1, 0, -1)).tolist()
            times[steps, stride] = (*(min(max(time, first), stamp) for time in older), stamp)
        return {name: times[window] for name, window in windows.items()}


def _rows(series: Series, times: Sequence[int]) -> np.ndarray:
    return np.array([series.interpolated(time) for time in times])
