"""Reading PushT demonstrations: the published zarr set, or an .npz of states and actions."""

from __future__ import annotations

import hashlib
import math
import os
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dpa_ros.errors import InputError
from dpa_ros.pusht.pool import Pool, default_count
from dpa_ros.pusht.sim.drawing import IMAGE_SIZE, draw_image
from dpa_ros.pusht.sim.geometry import FIELD_SIZE, mirror_points, mirror_states

MAX_DEMO_STEPS = 250_000  # with their mirror images, 14 GB of frames
ARRAYS = ("state", "action", "episode_ends")
_FRAME_SHAPE = (IMAGE_SIZE, IMAGE_SIZE, 3)
_MOST_OUTSIDE = 0.1  # a target may lie off the field now and then
_LARGEST_ANGLE = 6 * math.pi  # an angle need not be wrapped
_FRAMES_AT_ONCE = 1024
_FRAMES_A_JOB = 128
_JOBS_WORTH_A_WORKER = 64  # they take about as long as its start
_ZARR_MARKER = "meta/episode_ends/.zarray"
_EXPECTED = "give the published pusht.zip or its .zarr folder, or an .npz with state, action and episode_ends"
# What numpy, zipfile and zarr's codecs raise on a damaged file.
_DAMAGE = (ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Demos:
    state: np.ndarray  # float32 (steps, 5)
    action: np.ndarray  # float32 (steps, 2)
    episode_ends: np.ndarray  # one past each episode's last step
    # uint8 pictures of the leading steps; the others are drawn
    recorded_frames: np.ndarray = field(default_factory=lambda: np.empty((0, *_FRAME_SHAPE), np.uint8))

    @classmethod
    def joined(cls, parts: Sequence[Demos]) -> Demos:
        """One after another. Only the first keeps its recorded pictures."""
        if not parts:
            return cls(np.empty((0, 5), np.float32), np.empty((0, 2), np.float32), np.empty(0, np.int64))
        return cls(
            np.concatenate([part.state for part in parts]),
            np.concatenate([part.action for part in parts]),
            np.concatenate([np.diff(part.episode_ends, prepend=0) for part in parts]).cumsum(),
            parts[0].recorded_frames,
        )

    def with_mirror_images(self) -> Demos:
        return Demos.joined([self, Demos(mirror_states(self.state), mirror_points(self.action), self.episode_ends)])

    def frames(self) -> np.ndarray:
        """Every step's picture, uint8 (steps, 96, 96, 3)."""
        frames = _blank_frames(len(self.state))
        frames[: len(self.recorded_frames)] = self.recorded_frames
        blocks = [slice(at, at + _FRAMES_A_JOB) for at in range(len(self.recorded_frames), len(frames), _FRAMES_A_JOB)]
        with closing(Pool(_draw_all, min(default_count(), len(blocks) // _JOBS_WORTH_A_WORKER))) as pool:
            for block, drawn in zip(blocks, pool.map([self.state[block] for block in blocks]), strict=True):
                frames[block] = drawn
        return frames

    def fingerprint(self) -> str:
        arrays = (self.state, self.action, self.episode_ends)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def _blank_frames(count: int) -> np.ndarray:
    """Linux may promise more memory than there is, and kill the process while it is filled."""
    size = count * math.prod(_FRAME_SHAPE)
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError(f"{count:,} pictures take {size / 1e9:.1f} GB")
    return np.empty((count, *_FRAME_SHAPE), np.uint8)


def _draw_all(states: np.ndarray) -> np.ndarray:
    return np.stack([draw_image(state) for state in states])


def load_demos(path: Path) -> Demos:
    if not path.exists():
        raise InputError(f"{path} does not exist; {_EXPECTED}")
    try:
        if path.is_dir():
            return _read_zarr(path, _zarr_root_in_folder(path))
        with zipfile.ZipFile(path) as archive:
            roots = [name.removesuffix(_ZARR_MARKER) for name in archive.namelist() if name.endswith(_ZARR_MARKER)]
            if not roots:
                return _checked(*(_read_npy(archive, name) for name in ARRAYS))
        return _read_zarr(path, _only(roots))
    except InputError as error:
        raise InputError(f"cannot train on {path}: {error}") from None
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} ({error}); {_EXPECTED}") from None


def _read_npy(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    if f"{name}.npy" not in archive.namelist():
        raise InputError(f"it has no array {name!r}; {_EXPECTED}")
    with archive.open(f"{name}.npy") as file:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        _check_size(name, read_header(file)[0])
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _zarr_root_in_folder(folder: Path) -> str:
    """The store itself, or a folder that the published archive was unpacked into."""
    markers = [marker for depth in range(3) for marker in folder.glob("*/" * depth + _ZARR_MARKER)]
    return _only([marker.relative_to(folder).as_posix().removesuffix(_ZARR_MARKER) for marker in markers])


def _only(roots: list[str]) -> str:
    if not roots:
        raise InputError(f"it holds no zarr (version 2) store with meta/episode_ends; {_EXPECTED}")
    if len(roots) > 1:
        raise InputError(f"it holds several stores ({', '.join(sorted(roots))}); name one of them")
    return roots[0]


def _read_zarr(path: Path, root: str) -> Demos:
    try:
        import zarr
    except ImportError:
        raise InputError("reading a zarr store needs zarr; run `pip install zarr`") from None

    def array(name: str) -> Any:
        opened = zarr.open_array(store, mode="r", path=str(PurePosixPath(root, name)))
        if opened.dtype.kind not in "fiu":  # an array of objects would be unpickled
            raise InputError(f"{name} holds {opened.dtype}, not numbers")
        return opened

    def whole(name: str) -> np.ndarray:
        _check_size(name, array(name).shape)
        return np.asarray(array(name)[...])

    store: Any = str(path) if path.is_dir() else zarr.storage.ZipStore(str(path), mode="r")
    try:
        demos = _checked(whole("data/state"), whole("data/action"), whole("meta/episode_ends"))
        return Demos(demos.state, demos.action, demos.episode_ends, _read_frames(array("data/img"), len(demos.state)))
    finally:
        if not path.is_dir():
            store.close()


def _read_frames(images: Any, steps: int) -> np.ndarray:
    if images.shape != (steps, *_FRAME_SHAPE):
        raise InputError(f"data/img has shape {images.shape}, and {(steps, *_FRAME_SHAPE)} is needed")
    frames = _blank_frames(steps)
    for start in range(0, steps, _FRAMES_AT_ONCE):  # the published images are float32: 2.8 GB all at once
        block = images[start : start + _FRAMES_AT_ONCE]
        if not (block.min() >= 0 and 1 < block.max() <= 255):
            raise InputError(f"data/img must run from 0 to 255, not from {block.min():g} to {block.max():g}")
        frames[start : start + _FRAMES_AT_ONCE] = np.rint(block)
    return frames


def _check_size(name: str, shape: tuple[int, ...]) -> None:
    if max(shape, default=0) > MAX_DEMO_STEPS or math.prod(shape) > 5 * MAX_DEMO_STEPS:
        raise InputError(f"{name} has shape {shape}, and at most {MAX_DEMO_STEPS:,} steps fit; use fewer episodes")


def _checked(state: np.ndarray, action: np.ndarray, ends: np.ndarray) -> Demos:
    for name, values, width, points in (("state", state, 5, 4), ("action", action, 2, 2)):
        if values.dtype.kind not in "fiu" or values.ndim != 2 or values.shape[1] != width or not len(values):
            raise InputError(f"{name} must be numbers with shape (steps, {width}), not {values.dtype} {values.shape}")
        if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
            raise InputError(f"{name} holds NaN or infinity at step {bad[0]}")
        if not 1 < (farthest := np.abs(values[:, :points]).max()) <= 2 * FIELD_SIZE:
            raise InputError(f"{name} reaches {farthest:g}, but positions must be pixels from 0 to {FIELD_SIZE}")
        if (outside := ((values[:, :points] < 0) | (values[:, :points] > FIELD_SIZE)).mean()) > _MOST_OUTSIDE:
            raise InputError(f"{outside:.0%} of {name} is off the field; give absolute pixels from 0 to {FIELD_SIZE}")
    if (angle := np.abs(state[:, 4]).max()) > _LARGEST_ANGLE:
        raise InputError(f"the block's angle, state[:, 4], reaches {angle:g}; give it in radians")
    if len(state) != len(action):
        raise InputError(f"it has {len(state)} states and {len(action)} actions, and needs one action a state")
    whole = ends.dtype.kind in "fiu" and ends.ndim == 1 and len(ends) and (ends == np.rint(ends)).all()
    if not whole or ends[-1] != len(state) or (np.diff(ends.astype(np.int64), prepend=0) <= 0).any():
        raise InputError(f"episode_ends must be rising whole numbers that end with the number of steps, {len(state)}")
    return Demos(state.astype(np.float32), action.astype(np.float32), ends.astype(np.int64))
