"""Rotations as unit quaternions (x, y, z, w), poses as a position and a quaternion, and the forms that policies write.

Leading axes broadcast.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from dpa_ros.config.settings import PoseSettings

warnings.filterwarnings("ignore", "Gimbal lock detected")  # the angles are then one of many right answers

IDENTITY = np.array([0.0, 0.0, 0.0, 1.0])
ORIGIN = np.array([0.0, 0.0, 0.0, *IDENTITY])
_SOUND = {3: np.zeros(3), 4: IDENTITY, 9: np.eye(3).ravel()}  # by their size

# The Hamilton product as a table: a[i] * b[j] adds to the value _PLACE[i][j], with the sign _SIGN[i][j].
_PLACE = [[3, 2, 1, 0], [2, 3, 0, 1], [1, 0, 3, 2], [0, 1, 2, 3]]
_SIGN = [[-1, 1, -1, 1], [-1, -1, 1, 1], [1, -1, -1, 1], [1, 1, 1, 1]]
_PRODUCT = np.eye(4)[np.array(_PLACE)] * np.array(_SIGN)[..., None]


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """As their matrices multiply: `b` turns about the axes that `a` leads to. Unlike SciPy's, it keeps lengths."""
    return np.einsum("...i,...j,ijk->...k", a, b, _PRODUCT)


def inverse(quaternion: np.ndarray) -> np.ndarray:
    return quaternion * np.array([-1.0, -1.0, -1.0, 1.0])


def rotate(quaternion: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return (to_matrix(quaternion) @ vector[..., None])[..., 0]


def length(vector: np.ndarray) -> np.ndarray:
    return np.sqrt((vector * vector).sum(axis=-1, keepdims=True))


def normalised(vector: np.ndarray) -> np.ndarray:
    return vector / length(vector)


def same_sign(quaternion: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Of the two quaternions for a rotation, the one nearer to `near`."""
    return np.where((quaternion * near).sum(axis=-1, keepdims=True) < 0, -quaternion, quaternion)


def continuous(rows: np.ndarray) -> np.ndarray:
    """Each row with the sign that is nearer to the row before."""
    flips = np.where((rows[1:] * rows[:-1]).sum(axis=-1) < 0, -1.0, 1.0)
    return rows * np.cumprod(np.append(1.0, flips))[:, None]


def from_vector(vector: np.ndarray) -> np.ndarray:
    """From the axis times the angle, in radians."""
    return _each(lambda rows: Rotation.from_rotvec(rows).as_quat(), vector)


def to_vector(quaternion: np.ndarray) -> np.ndarray:
    """The one that is no longer than pi."""
    return _each(lambda rows: Rotation.from_quat(rows).as_rotvec(), quaternion)


def angle_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    step = multiply(inverse(a), b)
    return 2 * np.arctan2(length(step[..., :3])[..., 0], np.abs(step[..., 3]))


def slerp(a: np.ndarray, b: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    """The short way from `a` to `b`, at a steady rate. It keeps the sign of `a`."""
    return multiply(a, from_vector(share * to_vector(multiply(inverse(a), b))))


def to_matrix(quaternion: np.ndarray) -> np.ndarray:
    return _each(lambda rows: Rotation.from_quat(rows).as_matrix(), quaternion)


def from_matrix(matrix: np.ndarray) -> np.ndarray:
    values = matrix.reshape(*matrix.shape[:-2], 9)
    return _each(lambda rows: Rotation.from_matrix(rows.reshape(-1, 3, 3)).as_quat(), values)


def from_euler(angles: np.ndarray, axes: str) -> np.ndarray:
    """Turns about fixed `axes`, or moving ones if in capitals. `xyz` is ROS's roll, pitch and yaw."""
    return _each(lambda rows: Rotation.from_euler(axes, rows).as_quat(), angles)


def to_euler(quaternion: np.ndarray, axes: str) -> np.ndarray:
    return _each(lambda rows: Rotation.from_quat(rows).as_euler(axes), quaternion)


def pose(position: ArrayLike, quaternion: ArrayLike) -> np.ndarray:
    return np.concatenate([np.asarray(position, float), np.asarray(quaternion, float)], axis=-1)


def compose(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The pose `b`, which is given in the frame of the pose `a`, in the frame that `a` is given in."""
    return pose(a[..., :3] + rotate(a[..., 3:], b[..., :3]), multiply(a[..., 3:], b[..., 3:]))


def inverse_pose(a: np.ndarray) -> np.ndarray:
    back = inverse(a[..., 3:])
    return pose(-rotate(back, a[..., :3]), back)


def _each(convert: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """SciPy takes one leading axis, and raises for a row that is no rotation. Here that gives NaN."""
    rows = np.array(values, float).reshape(-1, values.shape[-1])
    try:
        converted = convert(rows) if len(rows) else convert(_SOUND[rows.shape[1]][None])[:0]
    except ValueError:
        converted = np.repeat(convert(_SOUND[rows.shape[1]][None]) * np.nan, len(rows), axis=0)
    return converted.reshape(*values.shape[:-1], *converted.shape[1:])


class Frames:
    """Between the pose that a robot reports and the pose that a policy knows."""

    def __init__(self, own: PoseSettings) -> None:
        self._tool = pose(own.tool_xyz, from_euler(np.array(own.tool_rpy), "xyz"))
        self._link = inverse_pose(self._tool)
        self._base = pose(own.base_xyz, from_euler(np.array(own.base_rpy), "xyz"))

    def to_tool(self, link: np.ndarray) -> np.ndarray:
        return compose(link, self._tool)

    def to_link(self, tool: np.ndarray) -> np.ndarray:
        return compose(tool, self._link)

    def from_arm(self, other: Frames, there: np.ndarray) -> np.ndarray:
        """A pose in the other arm's base frame, in this one's."""
        return compose(inverse_pose(self._base), compose(other._base, there))


def step_between(start: np.ndarray, end: np.ndarray, *, along_tool: bool) -> np.ndarray:
    """Along the axes of `start`, or else the base's. Either way the turn is about the tool's point."""
    if along_tool:
        return compose(inverse_pose(start), end)
    return pose(end[..., :3] - start[..., :3], multiply(end[..., 3:], inverse(start[..., 3:])))


def after_step(start: np.ndarray, step: np.ndarray, *, along_tool: bool) -> np.ndarray:
    if along_tool:
        return compose(start, step)
    return pose(start[..., :3] + step[..., :3], multiply(step[..., 3:], start[..., 3:]))


@dataclass(frozen=True)
class RotationForm:
    size: int
    write: Callable[[np.ndarray], np.ndarray]  # from quaternions
    read: Callable[[np.ndarray], np.ndarray]  # to quaternions
    aliases: Callable[[np.ndarray], list[np.ndarray]]  # other values for the same rotations
    flip: float  # the least by which a value changes, in going over to an alias
    # How far values are from any rotation's: 0 to about 1. None for angles, of which any three are a rotation.
    flaw: Callable[[np.ndarray], np.ndarray] | None = None

    def within(self, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The alias that is least outside a range. A tool that points down is near pi, where drivers differ."""
        choices = np.array([values, *self.aliases(values)])
        outside = length(choices - np.clip(choices, low, high))
        return np.take_along_axis(choices, outside.argmin(axis=0)[None], axis=0)[0]


def _long_way(vector: np.ndarray) -> list[np.ndarray]:
    return [vector * (1 - 2 * np.pi / np.maximum(length(vector), 1e-9))]


def _other_turns(angles: np.ndarray) -> list[np.ndarray]:
    turn = np.copysign(2 * np.pi, angles)
    return [angles - turn * np.array(which) for which in ((1, 0, 0), (0, 0, 1), (1, 0, 1))]


def _other_angles(angles: np.ndarray, *, repeats_axis: bool) -> list[np.ndarray]:
    """Half a turn more about the outer axes, with the middle angle mirrored, is the same rotation. Eigen writes it."""
    half = np.copysign(np.pi, angles) * (1, not repeats_axis, 1)
    mirrored = (angles - half) * (1, -1, 1)
    return [*_other_turns(angles), mirrored, *_other_turns(mirrored)]


def _write_rows(quaternion: np.ndarray) -> np.ndarray:
    return to_matrix(quaternion)[..., :2, :].reshape(*quaternion.shape[:-1], 6)


def _read_rows(values: np.ndarray) -> np.ndarray:
    """A network's rows are not orthonormal. The first keeps its direction, as in UMI, Stanford's code and robomimic."""
    first, second = normalised(values[..., :3]), values[..., 3:]
    second = normalised(second - first * (first * second).sum(axis=-1, keepdims=True))
    return from_matrix(np.stack([first, second, np.cross(first, second)], axis=-2))


def _rows_flaw(values: np.ndarray) -> np.ndarray:
    first, second = values[..., :3], values[..., 3:]
    return np.maximum.reduce([_length_flaw(first), _length_flaw(second), np.abs((first * second).sum(axis=-1))])


def _length_flaw(values: np.ndarray) -> np.ndarray:
    return np.abs(length(values)[..., 0] - 1)


def _quaternion(shift: int) -> RotationForm:
    return RotationForm(
        4,
        lambda quaternion: np.roll(same_sign(quaternion, IDENTITY), shift, axis=-1),
        lambda values: normalised(np.roll(values, -shift, axis=-1)),
        lambda values: [-values],
        1.0,
        _length_flaw,
    )


def _euler(axes: str) -> RotationForm:
    write, read = partial(to_euler, axes=axes), partial(from_euler, axes=axes)
    return RotationForm(3, write, read, partial(_other_angles, repeats_axis=axes[0] == axes[2]), np.pi)


_AXES = ["".join(axes) for axes in product("xyz", repeat=3) if axes[0] != axes[1] != axes[2]]
ROTATION_FORMS = {
    "rotation_6d": RotationForm(6, _write_rows, _read_rows, lambda _: [], np.inf, _rows_flaw),
    "rotation_vector": RotationForm(3, to_vector, from_vector, _long_way, np.pi),
    "quaternion_xyzw": _quaternion(0),
    "quaternion_wxyz": _quaternion(1),
    **{f"euler_fixed_{axes}": _euler(axes) for axes in _AXES},
    **{f"euler_moving_{axes}": _euler(axes.upper()) for axes in _AXES},
}
