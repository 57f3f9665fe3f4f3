"""A pose's limits as those of seven columns, so that one gate, one stream and one witness serve joints and poses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpa_ros.config import rotations
from dpa_ros.config.limits import Limits
from dpa_ros.config.pose_limits import PoseLimits, apart

POSITION, ROTATION = slice(0, 3), slice(3, 7)
_OF_PAIR = np.array([0, 0, 0, 1, 1, 1, 1])
_FRICTION = np.array([2.5, 2])  # a compliant arm stays put until its target is further off than noise and sag


@dataclass(frozen=True)
class PoseColumns(Limits):
    """The position's three columns share a length, and the quaternion's four an angle. Only the box goes by axis."""

    pose: PoseLimits

    @classmethod
    def of(cls, pose: PoseLimits, ramp_time: float) -> PoseColumns:
        names = tuple(f"{pose.name}.{part}" for part in ("x", "y", "z", *["rotation"] * 4))
        free, never = np.full(7, np.inf), np.zeros(7, bool)
        low, high = np.append(pose.low, -free[ROTATION]), np.append(pose.high, free[ROTATION])
        rates = pose.speed[_OF_PAIR], pose.acceleration[_OF_PAIR], free
        distances = pose.first_move[_OF_PAIR], pose.tracking_error[_OF_PAIR]
        return cls(names, ramp_time, low, high, *rates, *distances, never, never, pose)

    @property
    def subject(self) -> str:
        return self.pose.name

    @cached_property
    def noticeable(self) -> np.ndarray:
        return (_FRICTION * self.pose.noticeable)[_OF_PAIR]

    def distance(self, position: np.ndarray, other: np.ndarray) -> np.ndarray:
        return apart(position, other)[..., _OF_PAIR]

    def rates(self, position: np.ndarray, velocity: np.ndarray, acceleration: np.ndarray) -> np.ndarray:
        """The quaternion turns as it does when it is normalised at every moment."""
        changes, quaternion = np.array([velocity, acceleration]), position[..., ROTATION]
        inverse = rotations.inverse(quaternion) / rotations.length(quaternion) ** 2
        first, second = rotations.multiply(changes[..., ROTATION], inverse)
        angular = 2 * np.array([first, second - 2 * first[..., 3:] * first])[..., :3]
        return np.concatenate([rotations.length(changes[..., POSITION]), rotations.length(angular)], -1)[..., _OF_PAIR]

    def normalised(self, position: np.ndarray) -> np.ndarray:
        return rotations.pose(position[..., POSITION], rotations.normalised(position[..., ROTATION]))

    def nearest_turn(self, position: np.ndarray, near: np.ndarray) -> np.ndarray:
        quaternion = rotations.same_sign(position[..., ROTATION], near[..., ROTATION])
        return rotations.pose(position[..., POSITION], quaternion)

    def leashed(self, rows: np.ndarray, first: np.ndarray) -> np.ndarray:
        share = self.noticeable / np.maximum(self.distance(rows, first), self.noticeable)
        quaternions = rotations.slerp(first[ROTATION], rows[:, ROTATION], share[:, -1:])
        return rotations.pose((first + share * (rows - first))[:, POSITION], quaternions)
