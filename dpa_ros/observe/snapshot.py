"""The observation that the sources make at one time, with its steps as far apart in the plan's time as in training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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

# For amounts of the plan's time before an observation, when the plan was there on the clock.
Rewind = Callable[[np.ndarray], np.ndarray]


class DamagedFrameError(MalformedError):
    def __init__(self, message: str, camera: str, frame: Frame) -> None:
        super().__init__(message)
        self.camera, self.frame = camera, frame


@dataclass(frozen=True)
class Snapshot:
    """An observation whose frames are still undecoded, so that the inference thread does that work."""

    robot: RobotConfig
    frames: dict[str, list[Frame]]
    vectors: dict[str, np.ndarray]
    pictures: dict[str, np.ndarray]
    observed: np.ndarray  # as `Sources.positions`, at the observation's stamp
    masks: dict[str, np.ndarray]
    frame_times: dict[str, list[int]]  # of each camera's steps

    def decode(self) -> dict[str, np.ndarray]:
        """The next call overwrites the pictures: fresh megabytes would cost a page fault for every 4 KiB."""
        for camera in self.robot.spec.cameras:
            frames, pictures = self.frames[camera.name], self.pictures[camera.name]
            for step, frame in enumerate(frames):
                if step and frame is frames[step - 1]:
                    pictures[step] = pictures[step - 1]
                    continue
                try:
                    pictures[step] = fit(frame.rgb(), camera.size, self.robot.inputs[camera.name].fit)
                except MalformedError as error:
                    raise DamagedFrameError(str(error), camera.name, frame) from None
                if camera.name in self.masks:
                    pictures[step] = paint(pictures[step], self.masks[camera.name])
        return self.vectors | self.pictures

    def decode_aside(self) -> dict[str, np.ndarray]:
        """Into pictures of its own, which are the caller's to keep."""
        return replace(self, pictures={name: np.empty_like(own) for name, own in self.pictures.items()}).decode()


class Snapshots:
    def __init__(self, robot: RobotConfig, sources: Sources) -> None:
        cameras = robot.spec.cameras
        self._sources = sources
        self._starts: dict[str, np.ndarray] = {}  # each tool's pose when the episode began
        self._pictures = {item.name: np.zeros(robot.spec.input_shape(item), np.uint8) for item in cameras}
        masked = (item for item in cameras if robot.inputs[item.name].mask)
        self._masks = {item.name: read_mask(item, robot.inputs[item.name]) for item in masked}

    def take(self, robot: RobotConfig, stamp: int, rewind: Rewind, *, starts_episode: bool) -> Snapshot:
        sources, first = self._sources, self._sources.first_stamp()
        pace = max(robot.period / max(stamp - int(rewind(np.array(robot.period))), robot.period), SLOWEST_PACE)
        times = {
            name: (*np.clip(rewind(stride * np.arange(steps - 1, 0, -1)), first, stamp).tolist(), stamp)
            for name, (steps, stride) in sources.windows.items()
        }
        frames = {name: [series.nearest(time) for time in times[name]] for name, series in sources.cameras.items()}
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
        return Snapshot(robot, frames, vectors, self._pictures, sources.positions_at(stamp), self._masks, frame_times)


def _rows(series: Series, times: Sequence[int]) -> np.ndarray:
    return np.array([series.interpolated(time) for time in times])
