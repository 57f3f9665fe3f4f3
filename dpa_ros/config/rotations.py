"""Rotations as unit quaternions (x, y, z, w), and poses as a position and a quaternion. Leading axes broadcast."""

from __future__ import annotations

import warnings
from collections.abc import Callable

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
