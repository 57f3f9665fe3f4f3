"""PushT's preset: the shapes of its policies, the joints that its simulator reports, and its default settings."""

from __future__ import annotations

import math
from enum import Enum

import numpy as np

from dpa_ros.config.settings import JOINT_POSITION, NodeSettings
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput, PolicySpec, VectorInput

FIELD_SIZE = 512
RATE = 10.0
PUSHER_JOINTS = ("pusher_x", "pusher_y")
PUSHER_TOPIC = "action_chunk"
# The block is reported as joints too, since a JointState has the stamp that a Float64MultiArray lacks.
BLOCK_TOPIC = "block_states"
_POSE = ("block_x", "block_y", "block_angle")
_CORNERS = tuple(f"corner_{index}_{axis}" for index in range(8) for axis in "xy")
_KEYPOINTS = tuple(f"keypoint_{index}_{axis}" for index in range(9) for axis in "xy")
BLOCK_JOINTS = _POSE + _CORNERS + _KEYPOINTS


class Quantity(Enum):
    """What the simulator offers a policy, and the joints that carry it."""

    IMAGE = ()
    PUSHER = PUSHER_JOINTS
    STATE = PUSHER_JOINTS + _POSE
    CORNERS = _CORNERS  # of the block's two rectangles: LeRobot's environment state
    KEYPOINTS = _KEYPOINTS + PUSHER_JOINTS


def pusht_defaults(settings: NodeSettings, spec: PolicySpec) -> dict[str, object]:
    """Flat parameters to lie under `settings`. Empty if the shapes are not PushT's, or another robot is named."""
    controllers = settings.controllers.values()
    is_real = bool(settings.urdf or {controller.topic for controller in controllers} - {PUSHER_TOPIC})
    named = set(settings.per_joint).union(*(item.joints for item in settings.inputs.values()))
    named.update(*(controller.joints for controller in controllers))
    if settings.joints:
        is_other = settings.joints != PUSHER_JOINTS
    else:
        is_other = is_real or not named <= {*PUSHER_JOINTS, *BLOCK_JOINTS}
    if is_other or settings.poses or not is_pusht(spec):
        return {}
    # The simulator's pusher is pulled by a spring, so its target may leap. A robot's joints of that name may not.
    is_real = is_real or bool(settings.joints and not moves_in_pixels(spec))
    lifted = () if is_real else ("max_speed", "max_first_move", "max_tracking_error")
    return pusht_wiring(spec) | dict.fromkeys(lifted, math.inf)


def pusht_wiring(spec: PolicySpec) -> dict[str, object]:
    """The flat parameters that join a policy of PushT's shapes to the simulator."""
    vectors = {name: quantity.value for name, quantity in match_inputs(spec).items() if quantity.value}
    sees_block = any(joints != PUSHER_JOINTS for joints in vectors.values())
    return {
        "rate": RATE,
        "action_space": JOINT_POSITION,
        "joints": PUSHER_JOINTS,
        "joint_state_topics": ("joint_states", BLOCK_TOPIC) if sees_block else ("joint_states",),
    } | {f"inputs.{name}.joints": joints for name, joints in vectors.items()}


def moves_in_pixels(spec: PolicySpec) -> bool:
    """Whether its actions spanned the simulator's field in training. A robot's two joints can have PushT's shapes."""
    centre, reach = np.array(spec.action.offset), np.array(spec.action.scale)
    return bool((np.abs(centre - FIELD_SIZE / 2) < FIELD_SIZE / 8).all() and (reach > FIELD_SIZE / 8).all())


def match_inputs(spec: PolicySpec) -> dict[str, Quantity]:
    """What feeds each input, by its shape, since names differ. Raises `InputError` if this is no PushT policy."""
    if spec.action_dim != 2:
        raise _not_pusht(f"its action has {spec.action_dim} values")
    matched: dict[str, Quantity] = {}
    for item in spec.inputs:
        quantity = _quantity(item)
        if quantity is None:
            raise _not_pusht(f"its input {item.name!r} has shape {item.shape}")
        if quantity in matched.values():
            raise _not_pusht(f"its input {item.name!r} would be a second {quantity.name.lower()}")
        matched[item.name] = quantity
    return matched


def is_pusht(spec: PolicySpec) -> bool:
    try:
        match_inputs(spec)
    except InputError:
        return False
    return True


def _quantity(item: ImageInput | VectorInput) -> Quantity | None:
    if isinstance(item, VectorInput):
        return next((quantity for quantity in Quantity if len(quantity.value) == item.size), None)
    height, width = item.size
    return Quantity.IMAGE if height == width <= FIELD_SIZE else None


def _not_pusht(reason: str) -> InputError:
    return InputError(
        f"this is not a PushT policy: {reason}. The simulator takes an (x, y) target, and offers one square image, "
        "the pusher (2 values), the state (5), the block's corners (16) and the keypoints (20); "
        "use a checkpoint trained on PushT"
    )
