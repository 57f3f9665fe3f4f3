"""Pictures of a PushT state, as uint8 RGB: the small one that a policy sees, and a larger one for people."""

from __future__ import annotations

from functools import cache

import cv2
import numpy as np

from dpa_ros.sim.geometry import BLOCK_RECTANGLES, FIELD_SIZE, GOAL_POSE, PUSHER_RADIUS, WALL_CORNERS, to_field

IMAGE_SIZE = 96

_WALL = (211, 211, 211)
_GOAL = (144, 238, 144)
_BLOCK_EDGE, _BLOCK_FILL = (119, 136, 153), (142, 163, 183)
_PUSHER_RIM, _PUSHER_FILL = (65, 105, 225), (78, 126, 255)
_CHUNK_START, _CHUNK_END = (220, 40, 40), (255, 190, 60)
_TEXT = (60, 60, 60)
_RIM_WIDTH = 4
_EDGE_WIDTH = 3


def draw_image(state: np.ndarray, size: int = IMAGE_SIZE) -> np.ndarray:
    """What a policy sees, (size, size, 3). The resize does not smooth, since the recorded frames were not smoothed."""
    return cv2.resize(_draw_field(state), (size, size), interpolation=cv2.INTER_LINEAR)


def draw_picture(
    state: np.ndarray, chunk: np.ndarray | None = None, caption: str = "", size: int = FIELD_SIZE
) -> np.ndarray:
    """For people, (size, size, 3): the field, the targets (n, 2) still to come from red to yellow, and a caption."""
    picture = _draw_field(state)
    if chunk is not None and len(chunk):
        points = _pixels(np.nan_to_num(chunk))
        colours = np.linspace(_CHUNK_START, _CHUNK_END, len(points))
        cv2.polylines(picture, [points], False, _CHUNK_END, 1, cv2.LINE_AA)
        for point, colour in zip(points[::-1].tolist(), colours[::-1].tolist(), strict=True):
            cv2.circle(picture, point, 4, colour, cv2.FILLED, cv2.LINE_AA)
    if caption:
        cv2.putText(picture, caption, (18, 36), cv2.FONT_HERSHEY_SIMPLEX, 0.7, _TEXT, 1, cv2.LINE_AA)
    return cv2.resize(picture, (size, size), interpolation=cv2.INTER_AREA)


def _draw_field(state: np.ndarray) -> np.ndarray:
    field = _background().copy()
    centre = _pixels(state[:2]).tolist()
    cv2.circle(field, centre, PUSHER_RADIUS, _PUSHER_RIM, cv2.FILLED)
    cv2.circle(field, centre, PUSHER_RADIUS - _RIM_WIDTH, _PUSHER_FILL, cv2.FILLED)
    for corners in _pixels(to_field(BLOCK_RECTANGLES, state[2:])):
        cv2.fillConvexPoly(field, corners, _BLOCK_FILL)
        cv2.polylines(field, [corners], True, _BLOCK_EDGE, _EDGE_WIDTH)
    return field


@cache
def _background() -> np.ndarray:
    field = np.full((FIELD_SIZE, FIELD_SIZE, 3), 255, np.uint8)
    for corners in _pixels(to_field(BLOCK_RECTANGLES, GOAL_POSE)):
        cv2.fillConvexPoly(field, corners, _GOAL)
    cv2.polylines(field, [np.array(WALL_CORNERS, np.int32)], True, _WALL, _EDGE_WIDTH)
    return field


def _pixels(points: np.ndarray) -> np.ndarray:
    # A poor policy can aim far outside the field, and OpenCV's coordinates would overflow.
    return np.rint(np.minimum(np.maximum(points, -8 * FIELD_SIZE), 8 * FIELD_SIZE)).astype(np.int32)
