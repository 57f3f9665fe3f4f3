"""What a policy observes of the simulator."""

from __future__ import annotations

import numpy as np

from dpa_ros.config.pusht import Quantity, match_inputs
from dpa_ros.pusht.sim.drawing import draw_image
from dpa_ros.pusht.sim.geometry import BLOCK_KEYPOINTS, BLOCK_RECTANGLES, to_field
from dpa_ros.spec import PolicySpec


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


def block_positions(state: np.ndarray) -> list[float]:
    """The values of `BLOCK_JOINTS`."""
    corners, keypoints = measure(Quantity.CORNERS, state), measure(Quantity.KEYPOINTS, state)
    return np.concatenate([state[2:], corners, keypoints[:-2]]).tolist()
