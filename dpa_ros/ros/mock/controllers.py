"""A mock controller as ROS sees it: its node, its parameters, its command topic and its state."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from dpa_ros.mock.controllers import CartesianController, Controller, ForwardController, RejectedError
from dpa_ros.mock.hardware import Arm
from dpa_ros.mock.peaks import Peaks, PosePeaks
from dpa_ros.mock.trajectory_controller import Rules, Trajectory, TrajectoryController
from dpa_ros.observe.feeds import read_time
from dpa_ros.ros.messages import time_message
from dpa_ros.util.clock import SECOND

logger = logging.getLogger(__name__)

_BEST_EFFORT = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_MESSAGES = {"trajectory": JointTrajectory, "stream": Float64MultiArray, "joint_state": JointState, "pose": PoseStamped}
_OWN_TOPICS = {"trajectory": "joint_trajectory", "stream": "commands", "pose": "target_frame"}


@dataclass(frozen=True)
class Behaviour:
    """How the mock robot's controllers are set up, and what goes wrong with them."""

    rules: Rules = Rules.JAZZY
    from_desired_state: bool = False
    tolerance: float = 0.0
    scaling: float = 1.0
    inactive: float = 0.0  # seconds before they are activated
    loss: float = 0.0  # the share of commands that never arrive
    gripper: str = "GripperCommand"  # the action of a gripper's server


class Interface(ABC):
    def __init__(self, topic: str, controller: Controller, wraps: Sequence[bool]) -> None:
        self.topic, self.controller = topic, controller
        self.node: Node | None = None
        self.peaks: Peaks = (
            PosePeaks(controller.command, controller.period)
            if isinstance(controller, CartesianController)
            else Peaks(controller.arm.joints, controller.command, controller.period, wraps)
        )

    def advance(self, now: int) -> None:
        """Runs the cycles that are due. A simulated clock may have been started or wound back."""
        if not 0 <= now - self.controller.time <= SECOND:
            self.controller.cycle(now)
        self.peaks.add(self.controller.run_until(now))

    @abstractmethod
    def receive(self, message: Any, now: int) -> None:
        """Raises `RejectedError`."""

    def publish_state(self) -> None:  # noqa: B027
        """If it has one."""

    def close(self) -> None:
        if self.node is not None:
            if executor := self.node.executor:
                executor.remove_node(self.node)
            self.node.destroy_node()


class TopicInterface(Interface):
    """On a topic such as `NAME/joint_trajectory` it has a node `NAME`, as in ros2_control. Otherwise it uses `host`."""

    def __init__(
        self,
        host: Node,
        topic: str,
        kind: str,
        controller: Controller,
        wraps: Sequence[bool],
        on_command: Callable[[Any], None],
    ) -> None:
        super().__init__(topic, controller, wraps)
        self._state: tuple[Any, Any] | None = None
        owner, _, last = topic.rpartition("/")
        if last == _OWN_TOPICS.get(kind) and owner not in ("", host.get_namespace()):
            namespace, _, name = owner.rpartition("/")
            self.node = Node(name, namespace=namespace, context=host.context, use_global_arguments=False)
            for parameter, value in _parameters(controller).items():
                self.node.declare_parameter(parameter, value, ParameterDescriptor(read_only=True))
            if kind == "trajectory":
                self._state = _state_publisher(self.node)
        (self.node or host).create_subscription(_MESSAGES[kind], topic, on_command, _BEST_EFFORT)

    def receive(self, message: Any, now: int) -> None:
        self.advance(now)
        if isinstance(self.controller, CartesianController):
            place, turn = message.pose.position, message.pose.orientation
            pose = place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w
            self.controller.receive_pose(pose, message.header.frame_id)
        elif isinstance(self.controller, ForwardController):
            # Some that take a JointState go by its order and ignore its names, so both must be right.
            if isinstance(message, JointState) and tuple(message.name) != self.controller.arm.joints:
                raise RejectedError(f"it must name the joints {list(self.controller.arm.joints)}, in that order")
            self.controller.receive(message.position if isinstance(message, JointState) else message.data)
        elif isinstance(self.controller, TrajectoryController):
            points = message.points
            trajectory = Trajectory(
                message.joint_names,
                read_time(message.header.stamp),
                [read_time(point.time_from_start) for point in points],
                [point.positions for point in points],
                [point.velocities for point in points],
                [point.accelerations for point in points],
            )
            self.controller.receive(trajectory, now)

    def publish_state(self) -> None:
        controller = self.controller
        if self._state is None or not controller.active or not isinstance(controller, TrajectoryController):
            return
        publisher, message = self._state
        message.header.stamp = time_message(controller.time)
        message.joint_names = list(controller.arm.joints)
        _fill(message.reference, *controller.reference)
        _fill(message.feedback, controller.arm.positions, controller.arm.velocity)
        _fill(message.output, controller.command)
        elapsed = message.reference.time_from_start
        elapsed.sec, elapsed.nanosec = divmod(controller.time_from_start, SECOND)
        if hasattr(message, "speed_scaling_factor"):  # not on Humble
            message.speed_scaling_factor = float(controller.scaling)
        publisher.publish(message)


def make_controller(kind: str, arm: Arm, wraps: Sequence[str], behaviour: Behaviour, now: int) -> Controller:
    if kind != "trajectory":
        return ForwardController(arm, now)
    return TrajectoryController(
        arm,
        now,
        rules=behaviour.rules,
        from_desired_state=behaviour.from_desired_state,
        tolerance=behaviour.tolerance,
        wraps=wraps,
        scaling=behaviour.scaling,
    )


def _parameters(controller: Controller) -> dict[str, Any]:
    """Those of the real one that the mock robot plays, under the names that its release has."""
    if isinstance(controller, CartesianController):
        return {"robot_base_link": controller.frame}
    values: dict[str, Any] = {"joints": list(controller.arm.joints)}
    if isinstance(controller, TrajectoryController):
        origin = "open_loop_control" if controller.rules is Rules.HUMBLE else "interpolate_from_desired_state"
        values[origin] = controller.from_desired_state
        if controller.rules is Rules.NEWEST:
            values["allow_trajectory_replacement"] = True
        values |= {f"constraints.{joint}.trajectory": float(controller.tolerance) for joint in controller.arm.joints}
    return values


def _state_publisher(node: Node) -> tuple[Any, Any] | None:
    """With a message to fill."""
    try:
        from control_msgs.msg import JointTrajectoryControllerState
    except ImportError:
        logger.warning("%s publishes no controller_state, since control_msgs is not installed", node.get_name())
        return None
    publisher = node.create_publisher(JointTrajectoryControllerState, "~/controller_state", 1)
    return publisher, JointTrajectoryControllerState()


def _fill(point: JointTrajectoryPoint, *rows: np.ndarray) -> None:
    for field, row in zip(("positions", "velocities", "accelerations"), rows, strict=False):
        setattr(point, field, row.tolist())
