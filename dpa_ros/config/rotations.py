"""Rotations as unit quaternions (x, y, z, w), and poses as a position and a quaternion. Leading axes broadcast."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

IDENTITY = np.array([0.0, 0.0, 0.0, 1.0])
ORIGIN = np.array([0.0, 0.0, 0.0, *IDENTITY])

# The Hamilton product as a table: a[i] * b[j] adds to the value _PLACE[i][j], with the sign _SIGN[i][j].
_PLACE = [[3, 2, 1, 0], [2, 3, 0, 1], [1, 0, 3, 2], [0, 1, 2, 3]]
_SIGN = [[-1, 1, -1, 1], [-1, -1, 1, 1], [1, -1, -1, 1], [1, 1, 1, 1]]
_PRODUCT = np.eye(4)[np.array(_PLACE)] * np.array(_SIGN)[..., None]


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """As their matrices multiply: `b` turns about the axes that `a` leads to."""
    return np.einsum("...i,...j,ijk->...k", a, b, _PRODUCT)


def inverse(quaternion: np.ndarray) -> np.ndarray:
    return quaternion * np.array([-1.0, -1.0, -1.0, 1.0])


def rotate(quaternion: np.ndarray, vector: np.ndarray) -> np.ndarray:
    pure = np.concatenate([vector, np.zeros_like(vector[..., :1])], axis=-1)
    return multiply(multiply(quaternion, pure), inverse(quaternion))[..., :3]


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
    half = length(vector) / 2
    return np.concatenate([vector * np.sinc(half / np.pi) / 2, np.cos(half)], axis=-1)


def to_vector(quaternion: np.ndarray) -> np.ndarray:
    """The one that is no longer than pi."""
    axis, real = quaternion[..., :3], quaternion[..., 3:]
    half = np.arctan2(length(axis), np.abs(real))
    return axis * np.where(real < 0, -2, 2) / np.sinc(half / np.pi)


def angle_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    step = multiply(inverse(a), b)
    return 2 * np.arctan2(length(step[..., :3])[..., 0], np.abs(step[..., 3]))


def slerp(a: np.ndarray, b: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    """The short way from `a` to `b`, at a steady rate. It keeps the sign of `a`."""
    return multiply(a, from_vector(share * to_vector(multiply(inverse(a), b))))


def to_matrix(quaternion: np.ndarray) -> np.ndarray:
    return rotate(quaternion[..., None, :], np.eye(3)).swapaxes(-1, -2)


def from_matrix(matrix: np.ndarray) -> np.ndarray:
    """Each row of `outer` is the quaternion times one of its values. The longest is exact, near pi too."""
    trace = np.trace(matrix, axis1=-2, axis2=-1)
    outer = np.empty((*matrix.shape[:-2], 4, 4))
    outer[..., :3, :3] = matrix + matrix.swapaxes(-1, -2) + (1 - trace)[..., None, None] * np.eye(3)
    outer[..., 3, :3] = outer[..., :3, 3] = matrix[..., [2, 0, 1], [1, 2, 0]] - matrix[..., [1, 2, 0], [2, 0, 1]]
    outer[..., 3, 3] = 1 + trace
    longest = np.diagonal(outer, axis1=-2, axis2=-1).argmax(axis=-1)
    return normalised(np.take_along_axis(outer, np.asarray(longest)[..., None, None], axis=-2)[..., 0, :])


def from_euler(angles: np.ndarray, axes: str) -> np.ndarray:
    """Turns about the fixed `axes`, one after another. `xyz` is ROS's roll, pitch and yaw."""
    first, second, third = (
        from_vector(angles[..., [index]] * np.eye(3)["xyz".index(axis)]) for index, axis in enumerate(axes)
    )
    return multiply(third, multiply(second, first))


def to_euler(quaternion: np.ndarray, axes: str) -> np.ndarray:
    """By the method of Bernardes and Viollet (2022), which serves every order of axes."""
    i, j, last = ("xyz".index(axis) for axis in axes)
    k = 3 - i - j
    parity = (i - j) * (j - k) * (k - i) / 2
    a, b, c, d = quaternion[..., 3], quaternion[..., i], quaternion[..., j], quaternion[..., k] * parity
    if last != i:
        a, b, c, d = a - c, b + d, c + a, d - b
    middle = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b))
    half_sum, half_difference = np.arctan2(b, a), np.arctan2(d, c)
    first, third = half_sum - half_difference, half_sum + half_difference
    if last != i:
        middle, third = middle - np.pi / 2, third * parity
    first, third = (angle - 2 * np.pi * np.round(angle / (2 * np.pi)) for angle in (first, third))
    return np.stack([first, middle, third], axis=-1)


def pose(position: ArrayLike, quaternion: ArrayLike) -> np.ndarray:
    return np.concatenate([np.asarray(position, float), np.asarray(quaternion, float)], axis=-1)


def compose(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The pose `b`, which is given in the frame of the pose `a`, in the frame that `a` is given in."""
    return pose(a[..., :3] + rotate(a[..., 3:], b[..., :3]), multiply(a[..., 3:], b[..., 3:]))


def inverse_pose(a: np.ndarray) -> np.ndarray:
    back = inverse(a[..., 3:])
    return pose(-rotate(back, a[..., :3]), back)
