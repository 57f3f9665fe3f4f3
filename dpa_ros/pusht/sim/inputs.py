"""Which of the simulator's quantities feeds each input of a policy. Shapes decide, since names differ by checkpoint."""

from __future__ import annotations

from enum import Enum

import numpy as np

from dpa_ros.errors import InputError
from dpa_ros.pusht.sim.drawing import draw_image
from dpa_ros.pusht.sim.geometry import BLOCK_KEYPOINTS, BLOCK_RECTANGLES, FIELD_SIZE, to_field
from dpa_ros.spec import ImageInput, PolicySpec, VectorInput


class Quantity(Enum):
    IMAGE = "image"
    PUSHER = "pusher"  # x, y
    STATE = "state"  # the pusher, then the block's x, y and angle
    CORNERS = "corners"  # of the block's two rectangles: LeRobot's environment state
    KEYPOINTS = "keypoints"  # nine points of the block, then the pusher


_VECTORS = {2: Quantity.PUSHER, 5: Quantity.STATE, 16: Quantity.CORNERS, 20: Quantity.KEYPOINTS}


def match_inputs(spec: PolicySpec) -> dict[str, Quantity]:
    """Each input's name with the quantity that feeds it. Raises `InputError` if this is no PushT policy."""
    if spec.action_dim != 2:
        raise _not_pusht(f"its action has {spec.action_dim} values")
    matched: dict[str, Quantity] = {}
    for item in spec.inputs:
        quantity = _quantity(item)
        if quantity is None:
            raise _not_pusht(f"its input {item.name!r} has shape {item.shape}")
        if quantity in matched.values():
            raise _not_pusht(f"its input {item.name!r} would be a second {quantity.value}")
        matched[item.name] = quantity
    return matched


def is_pusht(spec: PolicySpec) -> bool:
    try:
        match_inputs(spec)
    except InputError:
        return False
    return True


def measure(quantity: Quantity, state: np.ndarray) -> np.ndarray:
    """Any quantity of a state but the image, as flat float64."""
    if quantity is Quantity.CORNERS:
        return to_field(BLOCK_RECTANGLES, state[2:]).ravel()
    if quantity is Quantity.KEYPOINTS:
        return np.append(to_field(BLOCK_KEYPOINTS, state[2:]), state[:2])
    return np.array(state[:2] if quantity is Quantity.PUSHER else state, np.float64)


def observe(spec: PolicySpec, state: np.ndarray) -> dict[str, np.ndarray]:
    """One step of a PushT policy's observation, under its own input names and at its own image size."""
    sides = {camera.name: camera.size[0] for camera in spec.cameras}
    return {
        name: draw_image(state, sides[name]) if name in sides else measure(quantity, state)
        for name, quantity in match_inputs(spec).items()
    }


def _quantity(item: ImageInput | VectorInput) -> Quantity | None:
    if isinstance(item, VectorInput):
        return _VECTORS.get(item.size)
    height, width = item.size
    return Quantity.IMAGE if height == width <= FIELD_SIZE else None


def _not_pusht(reason: str) -> InputError:
    return InputError(
        f"this is not a PushT policy: {reason}. The simulator takes an (x, y) target, and offers one square image, "
        "the pusher (2 values), the state (5), the block's corners (16) and the keypoints (20); "
        "use a checkpoint trained on PushT"
    )
