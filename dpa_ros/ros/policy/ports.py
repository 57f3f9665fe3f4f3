"""The publishers that carry commands to the robot."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from geometry_msgs.msg import PoseStamped
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.serialization import serialize_message
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.config.robot import RAW_CHUNK, RAW_CHUNK_STAMPED, RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.port import Command, Peer, Report
from dpa_ros.ros.messages import (
    joint_state_message,
    matrix_message,
    pose_message,
    serialised_trajectory,
    stamped_rows_message,
)
from dpa_ros.ros.policy.controller import Controller
from dpa_ros.ros.policy.eavesdropper import Eavesdropper, read_command
from dpa_ros.ros.topics import MATCH_SECONDS, node_name, resolved

MESSAGE_TYPES = {
    "trajectory": JointTrajectory,
    "stream": Float64MultiArray,
    "rows": Float64MultiArray,
    "joint_state": JointState,
    "pose": PoseStamped,
}


class RosPort:
    """One of `robot.outputs`. In shadow mode those hold no command topic, so nothing can reach the robot."""

    def __init__(
        self, node: Node, robot: RobotConfig, output: ControllerSettings, frame_id: Callable[[str], str]
    ) -> None:
        """`frame_id` gives the frame that a pose is measured in."""
        self._frame_id = frame_id
        self._node, self._output, self._names = node, output, partial(robot.joint_names.at, output)
        self._topic = resolved(node, output.topic)
        self._is_watched = robot.is_limited and not robot.settings.shadow
        # A command must not be delivered late, when a broken link comes back. PushT's rows may wait for a slow machine.
        expires = self._is_watched or output.type == "rows"
        qos = QoSProfile(depth=1, lifespan=Duration(seconds=0.5 * expires))
        self._publisher = node.create_publisher(MESSAGE_TYPES[output.type], output.topic, qos)
        self._controller = Controller(node, output.topic) if self._is_watched and output.type == "trajectory" else None
        is_raw = output.type == "rows" and output.topic == RAW_CHUNK
        self._stamped = node.create_publisher(JointTrajectory, RAW_CHUNK_STAMPED, qos) if is_raw else None
        self._expects_others = robot.settings.allow_idle_publishers
        self._eavesdropper = Eavesdropper(node, MESSAGE_TYPES[output.type], output.topic)
        self._matched_at: float | None = None
        self.peer = Peer()

    def poll(self) -> None:
        """Renews `peer` from the ROS graph."""
        if not self._is_watched:
            return
        wall, controller = time.monotonic(), self._controller
        is_matched = self._publisher.get_subscription_count() > self._eavesdropper.is_listening
        self._matched_at = (self._matched_at or wall) if is_matched else None
        listens = self._matched_at is not None and wall >= self._matched_at + MATCH_SECONDS
        self.overhear()
        self.peer = replace(self.peer, listens=listens, other_publisher=self._other_publisher())
        self._eavesdropper.listen(self._expects_others or bool(self.peer.other_publisher))
        if controller is not None:
            controller.poll()
            listens &= controller.is_known
            self.peer = replace(self.peer, listens=listens, reports=controller.reports, joining=controller.joining)

    def overhear(self) -> None:
        """Renews `peer` with another node's command, if one has come."""
        if (message := self._eavesdropper.take()) is not None:
            frame_id = self._frame_id(self._output.pose) if self._output.pose else ""
            self.peer = replace(self.peer, overheard=read_command(message, self._names(), frame_id))

    def take_report(self) -> Report | None:
        return None if self._controller is None else self._controller.take_report(self._names())

    def send(self, command: Command) -> None:
        if self._output.type == "rows":
            self._publisher.publish(matrix_message(command.positions))
            if self._stamped is not None:
                self._stamped.publish(stamped_rows_message(command))
        else:
            self._publish(serialised_trajectory(command, self._names()))

    def send_point(self, position: np.ndarray) -> None:
        now = self._node.get_clock().now().nanoseconds
        if self._output.type == "pose":
            message = pose_message(position, self._frame_id(self._output.pose), now)
        elif self._output.type == "joint_state":
            message = joint_state_message(self._names(), position, now)
        else:
            message = Float64MultiArray(data=position.tolist())
        self._publish(serialize_message(message))

    def close(self) -> None:
        self._eavesdropper.listen(False)
        if self._controller is not None:
            self._controller.close()
        if self._stamped is not None:
            self._node.destroy_publisher(self._stamped)
        self._node.destroy_publisher(self._publisher)

    def _publish(self, message: bytes) -> None:
        self._publisher.publish(message)
        self._eavesdropper.own.append(message)

    def _other_publisher(self) -> str:
        names = [node_name(info) for info in self._node.get_publishers_info_by_topic(self._topic)]
        if (own := self._node.get_fully_qualified_name()) in names:
            names.remove(own)
        return " and ".join(f"another {name}" if name == own else name for name in names[:3])
