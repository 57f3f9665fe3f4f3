"""A node's ports, and the timers that pace its streams. Shadow mode has other ones, so they can be replaced."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from rclpy.node import Node

from dpa_ros.config.robot import RobotConfig
from dpa_ros.ros.policy.gripper_port import GripperPort, gripper_actions
from dpa_ros.ros.policy.ports import RosPort
from dpa_ros.ros.process import steady_timer
from dpa_ros.ros.topics import resolved

_STREAMED = ("stream", "joint_state", "pose")


class Outputs:
    def __init__(self, node: Node, frame_id: Callable[[str], str], stream: Callable[[], None]) -> None:
        """`frame_id` gives the frame that a pose is measured in. `stream` is called when a stream's point is due."""
        self._node, self._frame_id, self._stream = node, frame_id, stream
        self._stack = ExitStack()
        self.ports: list[RosPort | GripperPort] = []

    def check(self, robot: RobotConfig) -> None:
        """Raises `InputError` if `open` would."""
        for controller in robot.controllers:
            resolved(self._node, controller.topic)
        if any(output.type == "gripper_action" for output in robot.outputs):
            gripper_actions()

    def open(self, robot: RobotConfig) -> list[RosPort | GripperPort]:
        """One for each of `robot.outputs`, in place of those that were open."""
        self.close()
        node, stack = self._node, self._stack
        for output in robot.outputs:
            if output.type == "gripper_action":
                self.ports.append(GripperPort(node, robot, output))
            else:
                self.ports.append(RosPort(node, robot, output, self._frame_id))
            stack.callback(self.ports[-1].close)
        if any(output.type in _STREAMED for output in robot.outputs):
            period = 1 / robot.settings.stream_rate
            stack.callback(node.destroy_timer, steady_timer(node, period, self._stream))
            if robot.settings.use_sim_time:  # which may run faster than the steady timer, or tick more slowly
                stack.callback(node.destroy_timer, node.create_timer(period, self._stream))
        self.poll()
        return self.ports

    def poll(self) -> None:
        for port in self.ports:
            port.poll()

    def overhear(self) -> None:
        for port in self.ports:
            if isinstance(port, RosPort):
                port.overhear()

    def close(self) -> None:
        self._stack.close()
        self.ports = []
