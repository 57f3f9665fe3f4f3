"""The parts of an input or an action, such as `hand.position`, `hand.rotation_6d` or `finger`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from dpa_ros.config.fields import suggestion
from dpa_ros.config.rotations import ROTATION_FORMS, RotationForm
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import InputError

POSITION = "position"
VELOCITY = "velocity"
JOINT_QUANTITIES = (POSITION, VELOCITY, "effort")
WRENCH_QUANTITIES = ("force", "torque")
_POSE_SIZES = {POSITION: 3} | {name: form.size for name, form in ROTATION_FORMS.items()}
_POSE_CHOICES = (
    "position, rotation_6d, rotation_vector, quaternion_xyzw, quaternion_wxyz, "
    "or euler_fixed_xyz or euler_moving_xyz with any order of axes"
)


class Kind(Enum):
    JOINT = "joint"
    POSE = "pose"
    WRENCH = "wrench"
    ARRAY = "array"


@dataclass(frozen=True)
class Part:
    kind: Kind
    source: str  # the name of the joint, pose, wrench or array
    quantity: str
    columns: slice = field(hash=False)  # of the vector

    @property
    def form(self) -> RotationForm | None:
        return ROTATION_FORMS.get(self.quantity)

    def __str__(self) -> str:
        is_bare = self.kind is Kind.ARRAY or (self.kind is Kind.JOINT and self.quantity == POSITION)
        return self.source if is_bare else f"{self.source}.{self.quantity}"


def write_pose_part(
    part: Part, poses: np.ndarray, scale: float, low: ArrayLike | None, high: ArrayLike | None
) -> np.ndarray:
    """Of the ways to write one rotation, it takes the nearest to the whole vector's range, `low` to `high`."""
    if (form := part.form) is None:
        return poses[..., :3] * scale
    values = form.write(poses[..., 3:])
    if low is None or high is None:
        return values
    return form.within(values, np.asarray(low)[..., part.columns], np.asarray(high)[..., part.columns])


def joint_parts(joints: Sequence[str], quantity: str = POSITION) -> tuple[Part, ...]:
    return tuple(Part(Kind.JOINT, joint, quantity, slice(index, index + 1)) for index, joint in enumerate(joints))


def sources_of(parts: Iterable[Part], kind: Kind) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.source for part in parts if part.kind is kind))


def value_names(parts: Sequence[Part]) -> list[str]:
    """A name for each value of the vector."""
    names = []
    for part in parts:
        size = part.columns.stop - part.columns.start
        names += [str(part)] if size == 1 else [f"{part}[{index}]" for index in range(size)]
    return names


def read_parts(where: str, texts: Sequence[str], settings: NodeSettings, size: int) -> tuple[Part, ...]:
    """Raises `InputError` unless they make up `size` values."""
    parts, end = [], 0
    for text in texts:
        kind, source, quantity, count = _read_part(where, text, settings)
        parts.append(Part(kind, source, quantity, slice(end, end + count)))
        end += count
    if end != size:
        counts = ", ".join(f"{part} {part.columns.stop - part.columns.start}" for part in parts)
        raise InputError(f"{where} makes {end} values ({counts}), but the checkpoint has {size}")
    return tuple(parts)


def _read_part(where: str, text: str, settings: NodeSettings) -> tuple[Kind, str, str, int]:
    if text in settings.arrays:
        return Kind.ARRAY, text, "", settings.arrays[text].size
    source, _, quantity = text.rpartition(".")
    if text in settings.poses or text in settings.wrenches:
        source, quantity = text, ""
    if source in settings.poses:
        if quantity not in _POSE_SIZES:
            hint = suggestion(quantity, _POSE_SIZES)
            raise InputError(f"{where} names {text!r}; after `{source}.` write {_POSE_CHOICES}{hint}")
        return Kind.POSE, source, quantity, _POSE_SIZES[quantity]
    if source in settings.wrenches:
        if quantity not in WRENCH_QUANTITIES:
            raise InputError(f"{where} names {text!r}; after `{source}.` write force or torque")
        return Kind.WRENCH, source, quantity, 3
    if text in settings.joints:
        return Kind.JOINT, text, POSITION, 1
    if source in settings.joints and quantity in JOINT_QUANTITIES:
        return Kind.JOINT, source, quantity, 1
    known = [*settings.joints, *settings.poses, *settings.wrenches, *settings.arrays]
    if source in settings.joints:
        raise InputError(f"{where} names {text!r}; after `{source}.` write position, velocity or effort")
    hint = suggestion(source or text, known)
    raise InputError(f"{where} names {text!r}; list its source under joints, poses, wrenches or arrays{hint}")
