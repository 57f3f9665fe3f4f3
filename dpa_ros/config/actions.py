"""What the config says that an action is made of."""

from __future__ import annotations

import math
from collections import Counter

from dpa_ros.config.parts import POSITION, VELOCITY, Kind, Part, joint_parts, read_parts
from dpa_ros.config.settings import ABSOLUTE, ACTION_REFERENCES, JOINT_POSITION, JOINT_VELOCITY, NodeSettings
from dpa_ros.errors import InputError

_JOINT_SPACES = (JOINT_POSITION, "joint_delta", JOINT_VELOCITY)
_POSE_SPACES = ("end_effector_pose", "end_effector_delta")


def action_parts(settings: NodeSettings, size: int) -> tuple[Part, ...]:
    """Empty if the config does not say what the actions mean, so that they go to `raw_chunk` as they are."""
    space, reference = settings.action_space, settings.action_reference
    if space != JOINT_POSITION and not (settings.action_parts or settings.controllers):
        return ()
    if space not in (*_JOINT_SPACES, *_POSE_SPACES):
        raise InputError(
            f"{space} actions are never sent as joint commands; remove `controllers` and `action_parts`, "
            "and read the chunks from raw_chunk"
        )
    if space not in (JOINT_POSITION, JOINT_VELOCITY) and not reference:
        raise InputError(
            f"{space} actions are never sent as joint commands or poses on a guess; state action_reference, one of "
            f"{', '.join(ACTION_REFERENCES)}; or remove `controllers` and `action_parts`, and read raw_chunk"
        )
    if space.endswith("_delta") and reference == ABSOLUTE:
        raise InputError(f"{space} actions are not absolute; mend action_space or action_reference")
    if settings.action_parts:
        parts = read_parts("action_parts", settings.action_parts, settings, size)
    elif space in _POSE_SPACES:
        raise InputError(f"{space} needs action_parts, such as [hand.position, hand.rotation_6d, finger]")
    elif len(settings.joints) != size:
        raise InputError(f"joints names {len(settings.joints)}, but an action has {size} values")
    else:
        parts = joint_parts(settings.joints, VELOCITY if space == JOINT_VELOCITY else POSITION)
    _check_parts(parts, space)
    return parts


def _check_parts(parts: tuple[Part, ...], space: str) -> None:
    for part in parts:
        if part.kind is not Kind.POSE and part.quantity not in (POSITION, VELOCITY):
            raise InputError(
                f"action_parts names {part}, but only poses and joints' positions and velocities can be commanded"
            )
    if space == JOINT_VELOCITY and not any(part.quantity == VELOCITY for part in parts):
        raise InputError(f"action_space is {space}, but action_parts names no velocity; write `<joint>.velocity`")
    for (source, is_rotation), count in Counter((part.source, bool(part.form)) for part in parts).items():
        if count > 1:
            raise InputError(f"action_parts names the {'rotation' if is_rotation else 'position'} of {source} twice")
    if (has_pose := any(part.kind is Kind.POSE for part in parts)) != (space in _POSE_SPACES):
        raise InputError(f"action_parts names {'a' if has_pose else 'no'} pose, but action_space is {space}")


def check_scale(settings: NodeSettings, parts: tuple[Part, ...]) -> None:
    scales = settings.action_scale
    if len(scales) not in (1, len(parts)) or not all(scale and math.isfinite(scale) for scale in scales):
        raise InputError(f"action_scale needs one number, or one for each of the {len(parts)} parts, and none is 0")
    fixed = [not _is_scaled(settings, part) for part in parts]
    if len(scales) == 1 and scales[0] != 1 and all(fixed):
        raise InputError("action_scale is for actions that are not absolute; set a pose's or a joint's own `scale`")
    for part, scale, is_fixed in zip(parts, scales, fixed, strict=False):
        if len(scales) > 1 and is_fixed and scale != 1:
            raise InputError(f"action_scale must be 1 for {part}: only distances and angles that are steps are scaled")


def reference_of(settings: NodeSettings, part: Part) -> str:
    """What a part of the action is measured from. A velocity is a step of one period."""
    if part.quantity == VELOCITY:
        return "delta"
    common = settings.action_reference or ABSOLUTE
    if part.kind is Kind.POSE:
        return common
    own = settings.joint(part.source)
    if own.action_reference:
        return own.action_reference
    return ABSOLUTE if settings.action_space in _POSE_SPACES or own.grips else common


def scale_of(settings: NodeSettings, parts: tuple[Part, ...], part: Part) -> float:
    scales = settings.action_scale
    return scales[parts.index(part) % len(scales)] if _is_scaled(settings, part) else 1.0


def _is_scaled(settings: NodeSettings, part: Part) -> bool:
    return reference_of(settings, part) != ABSOLUTE and (part.form is None or part.form.flaw is None)
