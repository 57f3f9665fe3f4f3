"""Between the pose that a robot reports and the pose that a policy knows. Each function has its opposite beside it."""

from __future__ import annotations

import numpy as np

from dpa_ros.config.rotations import compose, from_euler, inverse, inverse_pose, multiply, pose
from dpa_ros.config.settings import PoseSettings


class Frames:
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
