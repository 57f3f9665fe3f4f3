"""The shapes of PushT, and what follows from a state alone.

A state is (pusher x, pusher y, block x, block y, block angle) on a 512 x 512 field with y down.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dpa_ros.config.pusht import FIELD_SIZE, Quantity

Point = tuple[float, float]

WALL_CORNERS = ((5, 506), (5, 5), (506, 5), (506, 506))
WALL_RADIUS = 2
PUSHER_RADIUS = 15
GOAL_POSE = (256.0, 256.0, math.pi / 4)

# The bar and the stem of the T in body coordinates, each as (left, top, right, bottom).
_BOXES = ((-60, 0, 60, 30), (-15, 30, 15, 120))
_BLOCK_AREA = sum((right - left) * (bottom - top) for left, top, right, bottom in _BOXES)
# Corners are in gym-pusht's order, which its 16-value observation exposes.
BLOCK_RECTANGLES = np.array(
    [[(-60, 0), (60, 0), (60, 30), (-60, 30)], [(-15, 30), (15, 30), (15, 120), (-15, 120)]], np.float64
)
# Fitted from the keypoints recorded with the demonstrations.
BLOCK_KEYPOINTS = np.array(
    [
        (9.270, 90.041),
        (-60.983, -1.187),
        (60.913, -1.393),
        (-0.270, 25.544),
        (-14.065, 122.816),
        (39.003, 32.858),
        (-39.966, 32.730),
        (-16.824, 62.863),
        (23.542, -1.700),
    ]
)


def to_field(points: np.ndarray, pose: Sequence[float] | np.ndarray) -> np.ndarray:
    """Body coordinates (..., 2) to the field, for a block at (x, y, angle)."""
    x, y, angle = pose
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([[cos, sin], [-sin, cos]]) + (x, y)


def measure(quantity: Quantity, state: np.ndarray) -> np.ndarray:
    """Any quantity of a state but the image, as flat float64."""
    if quantity is Quantity.CORNERS:
        return to_field(BLOCK_RECTANGLES, state[2:]).ravel()
    if quantity is Quantity.KEYPOINTS:
        return np.append(to_field(BLOCK_KEYPOINTS, state[2:]), state[:2])
    return np.array(state[:2] if quantity is Quantity.PUSHER else state, np.float64)


def block_positions(state: np.ndarray) -> list[float]:
    """The values of `BLOCK_JOINTS`."""
    corners, keypoints = measure(Quantity.CORNERS, state), measure(Quantity.KEYPOINTS, state)
    return np.concatenate([state[2:], corners, keypoints[:-2]]).tolist()


def mirror_points(points: np.ndarray) -> np.ndarray:
    """Reflects (..., 2) in the goal's axis of symmetry."""
    return FIELD_SIZE - points[..., ::-1]


def mirror_states(states: np.ndarray) -> np.ndarray:
    """Reflects (..., 5) in the goal's axis of symmetry, which leaves the task as it is."""
    angles = (math.pi / 2 - states[..., 4:]) % math.tau
    return np.concatenate([mirror_points(states[..., :2]), mirror_points(states[..., 2:4]), angles], axis=-1)


def coverage(pose: Sequence[float] | np.ndarray) -> float:
    """The share of the goal that a block at (x, y, angle) covers."""
    # In the goal's own coordinates its two rectangles are upright, so clipping is a comparison.
    goal_x, goal_y, goal_angle = GOAL_POSE
    x, y, angle = pose
    offset = to_field(np.array([x - goal_x, y - goal_y]), (0, 0, -goal_angle))
    rectangles = to_field(BLOCK_RECTANGLES, (*offset, angle - goal_angle)).tolist()
    return sum(_area_inside(rectangle, box) for rectangle in rectangles for box in _BOXES) / _BLOCK_AREA


def _area_inside(polygon: list[Point], box: tuple[int, int, int, int]) -> float:
    """Sutherland-Hodgman clipping of a convex polygon to an upright box, then the shoelace formula."""
    left, top, right, bottom = box
    for axis, sign, bound in ((0, 1, left), (0, -1, right), (1, 1, top), (1, -1, bottom)):
        kept: list[Point] = []
        start = polygon[-1]
        start_depth = sign * (start[axis] - bound)
        for end in polygon:
            end_depth = sign * (end[axis] - bound)
            if (start_depth < 0) != (end_depth < 0):
                share = start_depth / (start_depth - end_depth)
                kept.append((start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])))
            if end_depth >= 0:
                kept.append(end)
            start, start_depth = end, end_depth
        if not kept:
            return 0.0
        polygon = kept
    return abs(sum(a[0] * b[1] - a[1] * b[0] for a, b in zip(polygon, [*polygon[1:], polygon[0]], strict=True))) / 2
