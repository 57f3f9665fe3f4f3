"""A setting either binds or is refused. Here are those that would do nothing for a robot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from dpa_ros.config.fields import flatten
from dpa_ros.config.limits import twist_joints
from dpa_ros.config.parts import POSITION, Kind, sources_of
from dpa_ros.config.settings import ABSOLUTE, NodeSettings
from dpa_ros.errors import InputError

if TYPE_CHECKING:
    from dpa_ros.config.robot import RobotConfig

_RATES = "max_speed max_acceleration max_jerk"
_DISTANCES = "max_first_move max_tracking_error"
_POSE_LIMITS = (
    f"min max max_speed max_acceleration {_DISTANCES} "
    "max_angular_speed max_angular_acceleration max_first_turn max_angular_tracking_error"
)
_RAW = "the actions go to raw_chunk as the policy gives them"

Unused = tuple[str, str, str]  # a prefix, the settings under it (all of them if empty), and why they do nothing


def check_all_bind(stated: NodeSettings, robot: RobotConfig) -> None:
    """A default, or a limit of infinity, states nothing: `dpa init` and `ros2 param dump` write those for any robot."""
    names = [name for name, value, declared in flatten(stated) if value not in (declared.default, math.inf)]
    for prefix, fields, reason in (*_of_outputs(robot), *_of_joints(robot), *_of_inputs(robot)):
        own = [name for name in names if name.rpartition(".")[0] == prefix]
        if unused := [name for name in own if not fields or name.rpartition(".")[2] in fields.split()]:
            raise InputError(f"{', '.join(unused)} would do nothing, since {reason}; remove that, or mend the rest")


def _of_outputs(robot: RobotConfig) -> Iterator[Unused]:
    settings, types = robot.settings, {controller.type for controller in robot.controllers}
    if settings.engine not in ("", "eager"):
        yield "", "accelerated", f"`engine` insists on {settings.engine}"
    if not robot.action_parts:
        yield "", f"{_RATES} {_DISTANCES} action_scale speed", _RAW
        if settings.action_reference != ABSOLUTE:  # which lets a seam hold the rows
            yield "", "action_reference", _RAW
    if not robot.is_limited:
        fields = "max_command_delay stall_timeout" + " ramp_time" * bool(settings.ramp_time)
        yield "", fields, "no speed is limited" if robot.action_parts else _RAW
    if types <= {"trajectory", "gripper_action"}:
        yield "", "stream_rate", "no controller takes a stream"
    for name, controller in settings.controllers.items():
        if controller.type != "trajectory":
            yield f"controllers.{name}", "lead_in", "it takes no trajectories"
    for name in _without(settings.poses, robot.commanded_poses):
        yield f"poses.{name}", _POSE_LIMITS, "that pose is not commanded"


def _of_joints(robot: RobotConfig) -> Iterator[Unused]:
    settings = robot.settings
    commanded = settings.joints if robot.commands_joints else ()
    served = [item.joints[0] for item in robot.controllers if item.type == "gripper_action"]
    observed = sources_of((part for parts in robot.input_parts.values() for part in parts), Kind.JOINT)
    placed = {part.source for parts in robot.input_parts.values() for part in parts if part.quantity == POSITION}
    idle = "that joint is not commanded" if robot.action_parts else _RAW
    if not _without(commanded, served):  # beside a pose, `check_common_limits` refuses those that it could exceed
        fields = "max_jerk" if robot.commanded_poses else _RATES
        yield "", fields, "it is for joints, and none is commanded but through a gripper's action server"
    if not robot.commanded_poses and all(settings.joint(name).grips for name in commanded):
        yield "", _DISTANCES, "it is for joints that do not grip, and none is commanded"
    if not commanded and not _without(robot.continuous_joints, settings.per_joint):
        yield "", "urdf", "no joint is commanded" if robot.action_parts else _RAW
    for name in settings.per_joint:
        if name in served:
            yield f"per_joint.{name}", _RATES, "a gripper's action server sets its own speed"
        if name in twist_joints(settings):
            yield f"per_joint.{name}", "min max", "a twist has no position; `max_speed` bounds each velocity"
        if name in robot.open_loop_joints:
            yield f"per_joint.{name}", f"{_DISTANCES} start", "it is sent velocities, and has no position limits"
        if name in robot.velocity_actions:
            fields = "action_reference" + " offset" * (name not in placed)
            yield f"per_joint.{name}", fields, "its action is a velocity"
        if name not in commanded:
            yield f"per_joint.{name}", f"min max {_RATES} {_DISTANCES} grips action_reference", idle
        if name not in observed:
            fields = "input_scale input_offset" if name in commanded else ""
            yield f"per_joint.{name}", fields, "no input takes that joint" if name in commanded else idle
        elif name not in commanded and settings.joint(name).input_scale:
            yield f"per_joint.{name}", "scale offset", idle


def _of_inputs(robot: RobotConfig) -> Iterator[Unused]:
    settings = robot.settings
    used = {part.source for parts in robot.input_parts.values() for part in parts} | set(robot.read_poses)
    for camera in robot.spec.cameras:
        yield f"inputs.{camera.name}", "reference relative_to", "that input is a camera"
    for name, parts in robot.input_parts.items():
        yield f"inputs.{name}", "transport fit rotate mask", "that input is no camera"
        if parts and not sources_of(parts, Kind.JOINT):
            yield f"inputs.{name}", "stamp", "each pose and wrench has a `stamp` of its own"
    for group in ("poses", "wrenches", "arrays"):
        for name in _without(getattr(settings, group), used):
            yield f"{group}.{name}", "", f"neither an input's parts nor action_parts name {name}"
    if not any(source.relative_to for source in robot.inputs.values()):
        for name in settings.poses:
            yield f"poses.{name}", "base_xyz base_rpy", "no input has relative_to"


def _without(names: Iterable[str], others: Iterable[str]) -> set[str]:
    return set(names) - set(others)
