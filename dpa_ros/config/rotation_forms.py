"""The ways in which policies write a rotation, each by its name in a config."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from dpa_ros.config import rotations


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
        outside = rotations.length(choices - np.clip(choices, low, high))
        return np.take_along_axis(choices, outside.argmin(axis=0)[None], axis=0)[0]


def _long_way(vector: np.ndarray) -> list[np.ndarray]:
    return [vector * (1 - 2 * np.pi / np.maximum(rotations.length(vector), 1e-9))]


def _other_turns(angles: np.ndarray) -> list[np.ndarray]:
    turn = np.copysign(2 * np.pi, angles)
    return [angles - turn * np.array(which) for which in ((1, 0, 0), (0, 0, 1), (1, 0, 1))]


def _other_angles(angles: np.ndarray, *, repeats_axis: bool) -> list[np.ndarray]:
    """Half a turn more about the outer axes, with the middle angle mirrored, is the same rotation. Eigen writes it."""
    half = np.copysign(np.pi, angles) * (1, not repeats_axis, 1)
    mirrored = (angles - half) * (1, -1, 1)
    return [*_other_turns(angles), mirrored, *_other_turns(mirrored)]


def _write_rows(quaternion: np.ndarray) -> np.ndarray:
    return rotations.to_matrix(quaternion)[..., :2, :].reshape(*quaternion.shape[:-1], 6)


def _read_rows(values: np.ndarray) -> np.ndarray:
    """A network's rows are not orthonormal. The first keeps its direction, as in UMI, Stanford's code and robomimic."""
    first, second = rotations.normalised(values[..., :3]), values[..., 3:]
    second = rotations.normalised(second - first * (first * second).sum(axis=-1, keepdims=True))
    return rotations.from_matrix(np.stack([first, second, np.cross(first, second)], axis=-2))


def _rows_flaw(values: np.ndarray) -> np.ndarray:
    first, second = values[..., :3], values[..., 3:]
    return np.maximum.reduce([_length_flaw(first), _length_flaw(second), np.abs((first * second).sum(axis=-1))])


def _length_flaw(values: np.ndarray) -> np.ndarray:
    return np.abs(rotations.length(values)[..., 0] - 1)


def _quaternion(shift: int) -> RotationForm:
    return RotationForm(
        4,
        lambda quaternion: np.roll(rotations.same_sign(quaternion, rotations.IDENTITY), shift, axis=-1),
        lambda values: rotations.normalised(np.roll(values, -shift, axis=-1)),
        lambda values: [-values],
        1.0,
        _length_flaw,
    )


def _euler(axes: str) -> RotationForm:
    write, read = partial(rotations.to_euler, axes=axes), partial(rotations.from_euler, axes=axes)
    return RotationForm(3, write, read, partial(_other_angles, repeats_axis=axes[0] == axes[2]), np.pi)


_AXES = ["".join(axes) for axes in product("xyz", repeat=3) if axes[0] != axes[1] != axes[2]]
ROTATION_FORMS = {
    "rotation_6d": RotationForm(6, _write_rows, _read_rows, lambda _: [], np.inf, _rows_flaw),
    "rotation_vector": RotationForm(3, rotations.to_vector, rotations.from_vector, _long_way, np.pi),
    "quaternion_xyzw": _quaternion(0),
    "quaternion_wxyz": _quaternion(1),
    **{f"euler_fixed_{axes}": _euler(axes) for axes in _AXES},
    **{f"euler_moving_{axes}": _euler(axes.upper()) for axes in _AXES},
}
