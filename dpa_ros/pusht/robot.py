"""PushT as a robot: the joints that the simulator reports, and the settings with which a policy drives it."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping

import numpy as np

from dpa_ros.config.fields import parse
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import JOINT_POSITION, NodeSettings
from dpa_ros.pusht.sim.geometry import FIELD_SIZE
from dpa_ros.pusht.sim.inputs import Quantity, is_pusht, match_inputs, measure
from dpa_ros.pusht.sim.score import CONTROL_PERIOD
from dpa_ros.spec import PolicySpec

logger = logging.getLogger(__name__)

PUSHER_JOINTS = ("pusher_x", "pusher_y")
# The block is reported as joints too, since a JointState has the stamp that a Float64MultiArray lacks.
BLOCK_TOPIC = "block_states"
_POSE = ("block_x", "block_y", "block_angle")
_CORNERS = tuple(f"corner_{index}_{axis}" for index in range(8) for axis in "xy")
_KEYPOINTS = tuple(f"keypoint_{index}_{axis}" for index in range(9) for axis in "xy")
BLOCK_JOINTS = _POSE + _CORNERS + _KEYPOINTS
_JOINTS_OF = {
    Quantity.PUSHER: PUSHER_JOINTS,
    Quantity.STATE: PUSHER_JOINTS + _POSE,
    Quantity.CORNERS: _CORNERS,
    Quantity.KEYPOINTS: _KEYPOINTS + PUSHER_JOINTS,
}
_PUSHER_TOPIC = "action_chunk"
# The pusher is pulled by a spring, so its target may leap.
_NO_LIMITS = {"max_speed": math.inf, "max_first_move": math.inf}


def block_positions(state: np.ndarray) -> list[float]:
    """The values of `BLOCK_JOINTS`."""
    corners, keypoints = measure(Quantity.CORNERS, state), measure(Quantity.KEYPOINTS, state)
    return np.concatenate([state[2:], corners, keypoints[: len(_KEYPOINTS)]]).tolist()


def make_robot_config(values: Mapping[str, object], spec: PolicySpec) -> RobotConfig:
    """From flat parameters. PushT's defaults lie under them if the shapes are PushT's and no other robot is named."""
    if not is_pusht(spec) or _names_another_robot(parse(NodeSettings, values)):
        return RobotConfig(parse(NodeSettings, values), spec)
    robot = RobotConfig(parse(NodeSettings, {**pusht_wiring(spec), **_NO_LIMITS, **values}), spec)
    topics = sorted({controller.topic for controller in robot.controllers} - {_PUSHER_TOPIC})
    if topics and robot.limits and np.isinf(robot.limits.speed).any():
        logger.warning(
            "The joints are PushT's, so commands on %s have no speed limit; for a real robot, name its own joints",
            ", ".join(topics),
        )
    return robot


def _names_another_robot(settings: NodeSettings) -> bool:
    if settings.poses:
        return True
    if settings.joints:
        return settings.joints != PUSHER_JOINTS
    joints = set(settings.per_joint).union(
        *(source.joints for source in settings.inputs.values()),
        *(controller.joints for controller in settings.controllers.values()),
    )
    topics = {controller.topic for controller in settings.controllers.values()}
    return bool(settings.urdf or joints - {*PUSHER_JOINTS, *BLOCK_JOINTS} or topics - {_PUSHER_TOPIC})


def moves_in_pixels(spec: PolicySpec) -> bool:
    """Whether its actions spanned the simulator's field in training. A robot's two joints can have PushT's shapes."""
    centre, reach = np.array(spec.action.offset), np.array(spec.action.scale)
    return bool((np.abs(centre - FIELD_SIZE / 2) < FIELD_SIZE / 8).all() and (reach > FIELD_SIZE / 8).all())


def pusht_wiring(spec: PolicySpec) -> dict[str, object]:
    """The flat parameters that join a policy of PushT's shapes to the simulator."""
    vectors = {name: _JOINTS_OF[quantity] for name, quantity in match_inputs(spec).items() if quantity in _JOINTS_OF}
    sees_block = any(joints != PUSHER_JOINTS for joints in vectors.values())
    return {
        "rate": 1 / CONTROL_PERIOD,
        "action_space": JOINT_POSITION,
        "joints": PUSHER_JOINTS,
        "joint_state_topics": ("joint_states", BLOCK_TOPIC) if sees_block else ("joint_states",),
    } | {f"inputs.{name}.joints": joints for name, joints in vectors.items()}
