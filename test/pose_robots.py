"""Configs for policies of poses, and poses as SciPy's 4x4 matrices, which share no code with the package's."""

import numpy as np
from robots import arm_spec
from scipy.spatial.transform import Rotation

from dpa_ros.config.fields import parse
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import NodeSettings
from dpa_ros.spec import ActionSpec, VectorInput

PARTS = ["hand.position", "hand.rotation_6d", "finger"]
HAND = {
    "rate": 10,
    "action_space": "end_effector_pose",
    "joints": ["finger"],
    "poses.hand.topic": "pose",
    "inputs.state.parts": PARTS,
    "action_parts": PARTS,
    "action_reference": "absolute",
    "controllers.arm.type": "pose",
    "controllers.arm.topic": "target",
    "controllers.gripper.type": "gripper_action",
    "controllers.gripper.topic": "gripper_cmd",
}
NO_FINGER = {"joints": [], "controllers.gripper.type": None, "controllers.gripper.topic": None}
TOOL = {"poses.hand.tool_xyz": [0.02, -0.01, 0.15], "poses.hand.tool_rpy": [0.3, -0.2, 1.1]}


def pose_spec(action=10, **inputs):
    """Each is a size, or a training range as (low, high)."""

    def statistics(given):
        size, bounds = (given, ()) if isinstance(given, int) else (len(given[0]), map(tuple, given))
        return (1.0,) * size, (0.0,) * size, *bounds

    vectors = tuple(VectorInput(name, *statistics(given)) for name, given in (inputs or {"state": 10}).items())
    return arm_spec(inputs=vectors, action=ActionSpec(*statistics(action)), encoders=())


def make_hand(spec=None, **changes):
    """A change to None removes a setting."""
    values = {name: value for name, value in (HAND | changes).items() if value is not None}
    return RobotConfig(parse(NodeSettings, values), spec or pose_spec())


def matrix(position, rotation):
    result = np.eye(4)
    result[:3, :3], result[:3, 3] = rotation.as_matrix(), position
    return result


def as_matrix(pose):
    return matrix(pose[:3], Rotation.from_quat(pose[3:7]))


def as_pose(matrix):
    return np.append(matrix[:3, 3], Rotation.from_matrix(matrix[:3, :3]).as_quat())


def as_nine(matrix):
    """The position, and the rotation's first two rows."""
    return np.append(matrix[:3, 3], matrix[:2, :3])


def from_nine(values):
    return matrix(values[:3], Rotation.from_matrix([values[3:6], values[6:9], np.cross(values[3:6], values[6:9])]))


def random_matrix(random, reach=0.5, turn=2.0):
    return matrix(random.uniform(-reach, reach, 3), Rotation.from_rotvec(random.uniform(-turn, turn, 3)))


def stepped(start, step, along_tool):
    if along_tool:
        return start @ step
    return matrix(start[:3, 3] + step[:3, 3], Rotation.from_matrix(step[:3, :3] @ start[:3, :3]))


def step_to(start, end, along_tool):
    if along_tool:
        return np.linalg.inv(start) @ end
    return matrix(end[:3, 3] - start[:3, 3], Rotation.from_matrix(end[:3, :3] @ start[:3, :3].T))


TOOL_MATRIX = matrix(TOOL["poses.hand.tool_xyz"], Rotation.from_euler("xyz", TOOL["poses.hand.tool_rpy"]))
