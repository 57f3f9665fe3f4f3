"""The publishers that carry commands to the robot, and the timers that pace its streams."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped, Twist, TwistStamped
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.serialization import serialize_message
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.config.robot import RAW_CHUNK, RAW_CHUNK_STAMPED, RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.publisher import ControllerInfo, ControllerState, Trajectory
from dpa_ros.control.outputs.trajectory import LIFESPAN
from dpa_ros.ros.messages import (
    joint_state_message,
    matrix_message,
    pose_message,
    serialised_trajectory,
    stamped_rows_message,
    twist_message,
)
from dpa_ros.ros.policy.command_monitor import CommandMonitor, read_command
from dpa_ros.ros.policy.controller import ControllerMonitor, GoalMonitor
from dpa_ros.ros.policy.gripper_client import GripperClient, gripper_actions
from dpa_ros.ros.process import steady_timer
from dpa_ros.ros.topics import MATCH_SECONDS, node_name, resolved

_MESSAGE_TYPES = {
    "trajectory": JointTrajectory,
    "stream": Float64MultiArray,
    "rows": Float64MultiArray,
    "joint_state": JointState,
    "pose": PoseStamped,
}
_STREAMED = ("stream", "joint_state", "pose", "twist")
_COUNTED = ("joint_state", "pose")  # crisp_controllers takes none of these while their topic has a second publisher


def message_type(node: Node, output: ControllerSettings) -> Any:
    """A base takes a Twist or a TwistStamped, as its subscriber shows. None while it has none."""
    if output.type != "twist":
        return _MESSAGE_TYPES[output.type]
    peers = node.get_subscriptions_info_by_topic(resolved(node, output.topic))
    taken = {peer.topic_type for peer in peers if node_name(peer) != node.get_fully_qualified_name()}
    return next((kind for kind in (TwistStamped, Twist) if f"geometry_msgs/msg/{kind.__name__}" in taken), None)


class TopicPublisher:
    """One of `robot.outputs`. In shadow mode those hold no command topic, so nothing can reach the robot."""

    def __init__(
        self, node: Node, robot: RobotConfig, output: ControllerSettings, frame_id: Callable[[str], str]
    ) -> None:
        """`frame_id` gives the frame that a pose is measured in."""
        self._frame_id = frame_id
        self._node, self._output, self._names = node, output, partial(robot.joint_names.at, output)
        self._topic = resolved(node, output.topic)
        is_monitored, takes_trajectories = robot.is_limited and not robot.settings.shadow, output.type == "trajectory"
        # A command must not be delivered late, when the network comes back. PushT's rows may wait for a slow machine.
        expires = is_monitored or output.type == "rows"
        self._qos = QoSProfile(depth=1, lifespan=Duration(nanoseconds=LIFESPAN * expires))
        self._publisher: Any = None
        self._matched_at: float | None = None
        self.info = ControllerInfo()
        self._type = message_type(node, output)
        self.advertise(False)
        is_raw = output.type == "rows" and output.topic == RAW_CHUNK
        self._stamped = node.create_publisher(JointTrajectory, RAW_CHUNK_STAMPED, self._qos) if is_raw else None
        self._expects_others = robot.settings.allow_idle_publishers
        self._commands = CommandMonitor(node, self._type, output.topic)
        self._controller = self._goals = None
        if is_monitored:
            self._controller = ControllerMonitor(node, output.topic, takes_trajectories=takes_trajectories)
            if takes_trajectories:
                self._goals = GoalMonitor(node, f"{self._controller.name}/follow_joint_trajectory")

    def advertise(self, is_needed: bool) -> None:
        """Where an idle publisher would shut a teleoperator out, there is one only while it is needed."""
        is_wanted = self._type is not None and (is_needed or self._output.type not in _COUNTED)
        if is_wanted and self._publisher is None:
            self._publisher = self._node.create_publisher(self._type, self._output.topic, self._qos)
            self._matched_at, self.info = None, replace(self.info, listens=False)
        elif self._publisher is not None and not is_wanted:
            self._node.destroy_publisher(self._publisher)
            self._publisher = None

    def poll(self) -> None:
        """Renews `info` from the ROS graph."""
        if self._controller is None:
            return
        if (kind := message_type(self._node, self._output)) not in (None, self._type):
            self._retype(kind)
        wall, publisher = time.monotonic(), self._publisher
        subscribers = publisher.get_subscription_count() if publisher else self._node.count_subscribers(self._topic)
        self._matched_at = (self._matched_at or wall) if subscribers > self._commands.is_listening else None
        is_matched = self._matched_at is not None and wall >= self._matched_at + MATCH_SECONDS
        declared = self._controller.poll()
        self.info = replace(
            declared,
            listens=declared.listens and is_matched,
            other_publisher=self._other_publisher(),
            other_command=self.info.other_command,
        )
        self.read()
        self._commands.listen(self._type is not None and (self._expects_others or bool(self.info.other_publisher)))

    def read(self) -> None:
        """Renews `info` with what other nodes have commanded."""
        if (message := self._commands.take()) is not None:
            frame_id = self._frame_id(self._output.pose) if self._output.pose else ""
            self.info = replace(self.info, other_command=read_command(message, self._names(), frame_id))
        if self._goals is not None and (count := self._goals.open_goals()) != self.info.open_goals:
            self.info = replace(self.info, open_goals=count)

    def take_state(self) -> ControllerState | None:
        """The goals come second, so that one which has moved the reference is known too."""
        state = None if self._controller is None else self._controller.take_state(self._names())
        self.read()
        return state

    def send(self, trajectory: Trajectory) -> None:
        if self._output.type == "rows":
            self._publisher.publish(matrix_message(trajectory.positions))
            if self._stamped is not None:
                self._stamped.publish(stamped_rows_message(trajectory))
        else:
            self._publish(serialised_trajectory(trajectory, self._names()))

    def send_point(self, position: np.ndarray) -> None:
        now = self._node.get_clock().now().nanoseconds
        if self._output.type == "pose":
            message = pose_message(position, self._frame_id(self._output.pose), now)
        elif self._output.type == "joint_state":
            message = joint_state_message(self._names(), position, now)
        elif self._output.type == "twist":
            message = twist_message(position, now if self._type is TwistStamped else None)
        else:
            message = Float64MultiArray(data=position.tolist())
        self._publish(serialize_message(message))

    def close(self) -> None:
        self._commands.listen(False)
        for monitor in (self._controller, self._goals):
            if monitor is not None:
                monitor.close()
        for publisher in filter(None, (self._stamped, self._publisher)):
            self._node.destroy_publisher(publisher)

    def _retype(self, kind: Any) -> None:
        """A node has a topic under one type at a time."""
        self._type = None
        self._commands.listen(False)
        self.advertise(False)
        self._type, self._commands = kind, CommandMonitor(self._node, kind, self._output.topic)
        self.advertise(False)

    def _publish(self, message: bytes) -> None:
        self._publisher.publish(message)
        self._commands.own.append(message)

    def _other_publisher(self) -> str:
        names = [node_name(info) for info in self._node.get_publishers_info_by_topic(self._topic)]
        if (own := self._node.get_fully_qualified_name()) in names and self._publisher is not None:
            names.remove(own)
        return " and ".join(f"another {name}" if name == own else name for name in names[:3])


class Publishers:
    """Shadow mode has other ones, so they can be replaced."""

    def __init__(self, node: Node, frame_id: Callable[[str], str], stream: Callable[[], None]) -> None:
        """`frame_id` gives the frame that a pose is measured in. `stream` is called when a stream's point is due."""
        self._node, self._frame_id, self._stream = node, frame_id, stream
        self._stack = ExitStack()
        self.all: list[TopicPublisher | GripperClient] = []
        self.has_stream = False

    def check(self, robot: RobotConfig) -> None:
        """Raises `InputError` if `open` would."""
        for controller in robot.controllers:
            resolved(self._node, controller.topic)
        if any(output.type == "gripper_action" for output in robot.outputs):
            gripper_actions()

    def open(self, robot: RobotConfig) -> list[TopicPublisher | GripperClient]:
        """One for each of `robot.outputs`, in place of those that were open."""
        self.close()
        node, stack = self._node, self._stack
        for output in robot.outputs:
            if output.type == "gripper_action":
                self.all.append(GripperClient(node, robot, output))
            else:
                self.all.append(TopicPublisher(node, robot, output, self._frame_id))
            stack.callback(self.all[-1].close)
        self.has_stream = any(output.type in _STREAMED for output in robot.outputs)
        if self.has_stream:
            period = 1 / robot.settings.stream_rate
            stack.callback(node.destroy_timer, steady_timer(node, period, self._stream))
            if robot.settings.use_sim_time:  # which may run faster than the steady timer, or tick more slowly
                stack.callback(node.destroy_timer, node.create_timer(period, self._stream))
        self.poll()
        return self.all

    def advertise(self, is_needed: bool) -> None:
        for publisher in self.all:
            if isinstance(publisher, TopicPublisher):
                publisher.advertise(is_needed)

    def poll(self) -> None:
        for publisher in self.all:
            publisher.poll()

    def read(self) -> None:
        for publisher in self.all:
            publisher.read()

    def close(self) -> None:
        self._stack.close()
        self.all = []
