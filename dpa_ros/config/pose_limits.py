"""The limits on a pose's motion, and the check of a first move. In metres and radians."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpa_ros.config.rotations import angle_between
from dpa_ros.config.settings import ACCELERATION_PER_SPEED, ControllerSettings, NodeSettings, PoseSettings
from dpa_ros.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoseLimits:
    """For the link that the measured pose is of. Each pair is linear, then angular, and limits a vector's length."""

    name: str
    low: np.ndarray  # the box's corners
    high: np.ndarray
    speed: np.ndarray
    acceleration: np.ndarray
    first_move: np.ndarray
    tracking_error: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def from_settings(cls, name: str, own: PoseSettings) -> PoseLimits:
        low, high = np.array(own.min), np.array(own.max)
        if not (low < high).all():
            raise InputError(f"the box of poses.{name} leaves no room: {_point(low)} to {_point(high)}; mend it")
        speed = np.array([own.max_speed, own.max_angular_speed])
        acceleration = np.array([own.max_acceleration, own.max_angular_acceleration])
        acceleration = np.where(acceleration > 0, acceleration, ACCELERATION_PER_SPEED * speed)
        first_move = np.array([own.max_first_move, own.max_first_turn])
        tracking_error = np.array([own.max_tracking_error, own.max_angular_tracking_error])
        tolerance = np.array([own.position_tolerance, own.angular_tolerance])
        return cls(name, low, high, speed, acceleration, first_move, tracking_error, tolerance)

    def first_move_problem(self, measured: np.ndarray, target: np.ndarray) -> str:
        """Why the robot must not start towards `target`, or nothing."""
        name, (distance, angle) = self.name, apart(measured, target)
        if np.linalg.norm(np.clip(measured[:3], self.low, self.high) - measured[:3]) > self.first_move[0]:
            return (
                f"{name} is at {_point(measured)}, far outside its box of {_point(self.low)} to {_point(self.high)}; "
                f"bring it inside, or mend poses.{name}.min and max"
            )
        if distance > self.first_move[0]:
            fault = f"move {name} from {_point(measured)} to {_point(target)}, further than poses.{name}.max_first_move"
            limit = self.first_move[0]
        elif angle > self.first_move[1]:
            fault, limit = f"turn {name} by {angle:.3g} rad, more than poses.{name}.max_first_turn", self.first_move[1]
        else:
            return ""
        return (
            f"the first action would {fault} ({limit:g}); check action_parts, action_reference and the tool offset, "
            "or else bring the robot to a starting pose of the training data"
        )


def check_common_limits(name: str, settings: NodeSettings, controllers: Sequence[ControllerSettings]) -> None:
    """The common limits bind joints only. Whoever starts with `max_speed:=0.05` must not get a hand at full speed."""
    own = PoseLimits.from_settings(name, settings.poses[name])
    linear = {
        "max_speed": own.speed[0],
        "max_acceleration": own.acceleration[0],
        "max_first_move": own.first_move[0],
        "max_tracking_error": own.tracking_error[0],
    }
    for setting, limit in linear.items():
        common = getattr(settings, setting)
        if common != getattr(NodeSettings, setting) and 0 < common < limit:
            problem = f"{setting} ({common:g}) is for joints, and does not limit {name}; set poses.{name}.{setting}"
            if all(controller.type in ("pose", "gripper_action") for controller in controllers):
                raise InputError(problem)
            logger.warning("%s", problem)


def apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The distance and the angle between poses, on the last axis."""
    return np.stack([np.linalg.norm(a[..., :3] - b[..., :3], axis=-1), angle_between(a[..., 3:], b[..., 3:])], axis=-1)


def _point(values: np.ndarray) -> str:
    return f"({', '.join(f'{value:.3g}' for value in values[:3])})"
