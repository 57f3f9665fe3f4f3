"""Settings held against a checkpoint's spec: what feeds each input, and where each action goes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from dpa_ros.config.actions import action_parts, check_scale, scale_of
from dpa_ros.config.controllers import check_threshold, sent_as_velocities, wire_controllers
from dpa_ros.config.fields import check_known, parse
from dpa_ros.config.inputs import input_parts, wire_inputs
from dpa_ros.config.joint_names import JointNames
from dpa_ros.config.limits import POSE_SIZE, Limits, start_positions
from dpa_ros.config.parts import VELOCITY, Kind, Part, sources_of
from dpa_ros.config.pose_limits import PoseLimits, check_common_limits
from dpa_ros.config.pusht import pusht_defaults
from dpa_ros.config.rotations import Frames
from dpa_ros.config.settings import ACTION_SPACES, JOINT_POSITION, ControllerSettings, NodeSettings
from dpa_ros.config.unused import check_all_bind
from dpa_ros.config.urdf import continuous_joints
from dpa_ros.errors import InputError
from dpa_ros.spec import PolicySpec
from dpa_ros.util.clock import nanoseconds

RAW_CHUNK = "raw_chunk"
RAW_CHUNK_STAMPED = "raw_chunk_stamped"
SHADOW_CHUNK = "~/shadow_chunk"
_MIN_RATE = 0.1


@dataclass(frozen=True)
class Units:
    """Between the joints' units and the checkpoint's."""

    scale: np.ndarray
    offset: np.ndarray

    def to_checkpoint(self, values: np.ndarray) -> np.ndarray:
        return values * self.scale + self.offset

    def to_joints(self, values: np.ndarray) -> np.ndarray:
        return (values - self.offset) / self.scale


class RobotConfig:
    """Raises `InputError` for settings that do not fit the checkpoint."""

    def __init__(self, settings: NodeSettings, spec: PolicySpec) -> None:
        _check_stated(stated := settings)
        self.spec = spec
        self.period = nanoseconds(1 / settings.rate)
        self.replan_steps = settings.replan_steps or spec.action_steps
        self.inputs = wire_inputs(settings, spec)
        self.input_parts = {item.name: input_parts(item, self.inputs[item.name], settings) for item in spec.vectors}
        self.action_parts = action_parts(settings, spec.action_dim)  # empty if the actions go to `raw_chunk`
        self.commanded_poses = sources_of(self.action_parts, Kind.POSE)
        observed_parts = [part for parts in self.input_parts.values() for part in parts]
        observed = sources_of(observed_parts, Kind.JOINT)
        check_known("per_joint", settings.per_joint, [*settings.joints, *observed], "the joints")

        self.settings = settings = _as_commanded(settings, self.action_parts)
        self.commands_joints = bool(self.action_parts and settings.joints)
        self.controllers = wire_controllers(settings, self.commanded_poses) if self.action_parts else ()
        self.velocity_actions = {part.source for part in self.action_parts if part.quantity == VELOCITY}
        self._velocity_commands = sent_as_velocities(self.controllers, self.velocity_actions)
        self.limits = Limits.from_settings(settings, self._velocity_commands) if self.commands_joints else None
        self.pose_limits = {name: PoseLimits.from_settings(name, settings.poses[name]) for name in self.commanded_poses}
        if self.action_parts:
            check_scale(settings, self.action_parts)
        for name in self.commanded_poses:
            check_common_limits(name, settings, self.controllers)
        for controller in self.controllers:
            if controller.threshold != math.inf:
                check_threshold(controller, self.row_limits.select(self.columns_of(controller)))
        self.start_positions = start_positions(settings, self.limits, self.pose_limits)

        self.frames = {name: Frames(own) for name, own in settings.poses.items()}
        others = [source.relative_to for source in self.inputs.values() if source.relative_to]
        self.read_poses = tuple(dict.fromkeys([*self.commanded_poses, *sources_of(observed_parts, Kind.POSE), *others]))
        self.read_joints = tuple(dict.fromkeys([*(settings.joints if self.commands_joints else ()), *observed]))
        self.joint_names = JointNames(self.read_joints)
        self.continuous_joints = {name for name, joint in settings.per_joint.items() if joint.continuous}
        if settings.urdf:
            self.continuous_joints |= continuous_joints(settings.urdf, self.read_joints)
        _check_units(settings)
        if self.read_joints and not settings.joint_state_topics:
            raise InputError("joint_state_topics is empty; name the topics that carry the joints")
        if self.replan_steps > spec.future_steps:
            raise InputError(f"replan_steps is {self.replan_steps}, but a chunk holds only {spec.future_steps} steps")
        if nanoseconds(settings.actuator_delay) >= spec.future_steps * self.period:
            raise InputError(f"actuator_delay is in seconds, and {settings.actuator_delay:g} is longer than a chunk")
        check_all_bind(stated, self)

    @cached_property
    def is_limited(self) -> bool:
        """Whether commands are splines within limits. If not, they are the policy's rows."""
        if (limits := self.limits) is None:
            return bool(self.commanded_poses)
        return bool(self.settings.controllers or np.isfinite([limits.speed, limits.acceleration, limits.jerk]).any())

    @cached_property
    def is_paced(self) -> np.ndarray:
        """For each column of positions, whether its speed is ours to limit. A gripper's action server has its own."""
        served = {item.joints[0] for item in self.controllers if item.type == "gripper_action"}
        return np.array([joint not in served for joint in self.row_limits.joints], bool)

    @property
    def outputs(self) -> tuple[ControllerSettings, ...]:
        """Where commands really go."""
        if self.action_parts and not self.settings.shadow:
            return self.controllers
        if self.commanded_poses and not self.commands_joints:
            return ()  # a pose's shadow is its planned path
        topic = SHADOW_CHUNK if self.settings.shadow else RAW_CHUNK
        kind = "trajectory" if self.commands_joints else "rows"
        return (ControllerSettings(topic, kind, self.settings.joints, lead_in=False),)

    @cached_property
    def open_loop_joints(self) -> set[str]:
        """Commanded, though no position of theirs is read: a base's axes, or wheels."""
        return set(compress(self.limits.joints, self.limits.open_loop)) if self.limits else set()

    def takes_velocities(self, output: ControllerSettings) -> bool:
        return output.type != "trajectory" and not self._velocity_commands.isdisjoint(output.joints)

    def units(self, joints: Sequence[str]) -> Units:
        own = [self.settings.joint(name) for name in joints]
        return Units(np.array([joint.scale for joint in own]), np.array([joint.offset for joint in own]))

    def input_units(self, joint: str) -> tuple[float, float]:
        """The scale and the offset. Training may have read a gripper as a width, and commanded it from -1 to 1."""
        own = self.settings.joint(joint)
        return (own.input_scale, own.input_offset) if own.input_scale else (own.scale, own.offset)

    def first_move_problem(self, measured: np.ndarray, target: np.ndarray) -> str:
        """Why the robot must not start towards a row of positions, or nothing."""
        for name, limits in self.pose_limits.items():
            columns = self.pose_columns(name)
            if problem := limits.first_move_problem(measured[columns], target[columns]):
                return problem
        joints = slice(len(self.settings.joints))
        return "" if self.limits is None else self.limits.first_move_problem(measured[joints], target[joints])

    def pose_columns(self, name: str) -> list[int]:
        """Where a commanded pose is in a row of positions: after the joints, as x, y, z and a quaternion."""
        first = len(self.settings.joints) + POSE_SIZE * self.commanded_poses.index(name)
        return list(range(first, first + POSE_SIZE))

    @cached_property
    def row_limits(self) -> Limits:
        """For a robot with `action_parts`."""
        return Limits.of_row(self.limits, self.pose_limits.values(), self.settings.ramp_time)

    def columns_of(self, controller: ControllerSettings) -> list[int]:
        """In a row of positions, or in a row of actions that are not decoded."""
        if not self.action_parts:
            return list(range(self.spec.action_dim))
        if controller.pose:
            return self.pose_columns(controller.pose)
        return [self.settings.joints.index(joint) for joint in controller.joints]

    def stroke(self, joint: str) -> float:
        """A gripper's way from open to closed, by its limits or else by the training data. 0 if neither tells."""
        limits = self.row_limits.select([self.settings.joints.index(joint)])
        if math.isfinite(room := float(limits.high[0] - limits.low[0])):
            return room
        (part,) = (part for part in self.action_parts if part.source == joint)
        action, column = self.spec.action, part.columns.start
        if action.low is not None and action.high is not None:
            room = action.high[column] - action.low[column]
        else:  # values that are not normalised have a scale of 1, whatever their size
            room = 0 if (action.scale[column], action.offset[column]) == (1, 0) else 2 * action.scale[column]
        return abs(room * scale_of(self.settings, self.action_parts, part) / float(self.units([joint]).scale[0]))


def make_robot_config(values: Mapping[str, object], spec: PolicySpec) -> RobotConfig:
    """From flat parameters, over PushT's preset where that applies."""
    preset = pusht_defaults(parse(NodeSettings, values), spec)
    return RobotConfig(parse(NodeSettings, {**preset, **values}), spec)


def _as_commanded(settings: NodeSettings, parts: Sequence[Part]) -> NodeSettings:
    """With only the joints that the actions move, and with `grips` for each joint of a gripper's action server."""
    if not parts:
        return settings
    moved, per_joint = sources_of(parts, Kind.JOINT), dict(settings.per_joint)
    settings = replace(settings, joints=tuple(joint for joint in settings.joints if joint in moved))
    for controller in wire_controllers(settings, sources_of(parts, Kind.POSE)):
        for joint in controller.joints if controller.type == "gripper_action" else ():
            per_joint[joint] = replace(settings.joint(joint), grips=True)
    return replace(settings, per_joint=per_joint)


def _check_units(settings: NodeSettings) -> None:
    for name, joint in settings.per_joint.items():
        if not (joint.scale and math.isfinite(joint.scale) and math.isfinite(joint.offset)):
            raise InputError(f"per_joint.{name} needs a finite scale other than 0, and a finite offset")
        if not math.isfinite(joint.input_scale + joint.input_offset) or (joint.input_offset and not joint.input_scale):
            raise InputError(f"per_joint.{name}.input_offset goes with an input_scale, and both must be finite")


def _check_stated(settings: NodeSettings) -> None:
    cures = {
        "rate": "the frame rate of the training data, in Hz",
        "joints": "the robot's joint names, in the checkpoint's order",
        "action_space": f"one of {', '.join(ACTION_SPACES)}",
    }
    if settings.action_space not in ("", JOINT_POSITION) or settings.action_parts:
        del cures["joints"]
    if missing := [f"{name} ({cure})" for name, cure in cures.items() if not getattr(settings, name)]:
        raise InputError(
            f"a checkpoint does not store how it drives a robot, so the config must state {'; '.join(missing)}. "
            "`dpa init CHECKPOINT` writes a config to fill in"
        )
    if settings.rate < _MIN_RATE:
        raise InputError(f"rate is in Hz and must be at least {_MIN_RATE}, not {settings.rate:g}")
    for name, count in Counter(settings.joints).items():
        if count > 1:
            raise InputError(f"joints names {name!r} {count} times; name each once")
