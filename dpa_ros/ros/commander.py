"""The publishers that carry a plan to the robot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.control.plan import Plan
from dpa_ros.control.robot import Robot
from dpa_ros.ros.messages import matrix_message, trajectory_message
from dpa_ros.ros.topics import RAW_CHUNK, SHADOW_CHUNK, resolved

_NEWEST_ONLY = QoSProfile(depth=1)
# A command with no stamp must not be delivered late, when a broken link comes back.
_UNSTAMPED = QoSProfile(depth=1, lifespan=Duration(seconds=0.5))


class _Target(NamedTuple):
    publisher: Any
    joints: tuple[str, ...]
    columns: list[int]


class Commander:
    """In shadow mode it has no publisher on any command topic, so nothing can reach the robot."""

    def __init__(self, node: Node, robot: Robot) -> None:
        self._node, self._robot = node, robot
        settings = robot.settings
        for controller in robot.controllers:
            resolved(node, controller.topic)
        self._trajectories: list[_Target] = []
        self._streams: list[_Target] = []
        self._raw = None
        if not robot.commands_joints:
            topic = SHADOW_CHUNK if settings.shadow else RAW_CHUNK
            self._raw = node.create_publisher(Float64MultiArray, topic, _UNSTAMPED)
        elif settings.shadow:
            self._trajectories.append(self._target(JointTrajectory, SHADOW_CHUNK, _NEWEST_ONLY, settings.joints))
        for controller in () if settings.shadow else robot.controllers:
            if controller.type == "stream":
                self._streams.append(self._target(Float64MultiArray, controller.topic, _UNSTAMPED, controller.joints))
            else:
                target = self._target(JointTrajectory, controller.topic, _NEWEST_ONLY, controller.joints)
                self._trajectories.append(target)

    @property
    def streams(self) -> bool:
        return bool(self._streams)

    def send(self, plan: Plan) -> None:
        if self._raw is not None:
            self._raw.publish(matrix_message(plan.positions[1:]))
        for publisher, joints, columns in self._trajectories:
            publisher.publish(trajectory_message(plan, joints, columns))

    def hold(self, plan: Plan | None) -> None:
        if plan is not None:
            self.send(plan)
            self.stream(plan.positions[-1])
        elif self._raw is not None:
            self._raw.publish(matrix_message(np.empty((0, self._robot.spec.action_dim))))

    def stream(self, position: np.ndarray) -> None:
        for publisher, _, columns in self._streams:
            publisher.publish(Float64MultiArray(data=position[columns].tolist()))

    def close(self) -> None:
        for publisher in [target.publisher for target in self._trajectories + self._streams] + [self._raw]:
            if publisher is not None:
                self._node.destroy_publisher(publisher)

    def _target(self, kind: Callable[[], Any], topic: str, qos: QoSProfile, joints: tuple[str, ...]) -> _Target:
        columns = [self._robot.settings.joints.index(joint) for joint in joints]
        return _Target(self._node.create_publisher(kind, topic, qos), joints, columns)
