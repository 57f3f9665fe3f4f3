"""The mock controllers and their manager as ROS sees them: nodes, parameters, topics, services and actions."""

from __future__ import annotations

import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from action_msgs.msg import GoalStatus, GoalStatusArray
from geometry_msgs.msg import PoseStamped, TwistStamped
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.action import ActionServer, GoalResponse
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy, qos_profile_action_status_default
from rclpy.time import Time
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from dpa_ros.errors import InputError
from dpa_ros.mock.controllers import (
    CartesianController,
    Controller,
    ForwardController,
    GoalOutcome,
    GripperController,
    GripperGoal,
    RejectedError,
)
from dpa_ros.mock.peaks import Peaks, PosePeaks
from dpa_ros.mock.trajectory_controller import Rules, TrajectoryController, TrajectoryMessage
from dpa_ros.util.clock import SECOND

logger = logging.getLogger(__name__)

_BEST_EFFORT = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_MESSAGES = {
    "trajectory": JointTrajectory,
    "stream": Float64MultiArray,
    "joint_state": JointState,
    "pose": PoseStamped,
    "twist": TwistStamped,
}
_OWN_TOPICS = {"trajectory": "joint_trajectory", "stream": "commands", "pose": "target_frame"}
_RESULT_SECONDS = 10


class Interface(ABC):
    """How commands reach one controller."""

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

    def close(self) -> None:  # noqa: B027
        """Ends what its node does not."""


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
        self._states: Any = None
        self._goals: Any = None
        self._goal = GoalStatus(status=GoalStatus.STATUS_SUCCEEDED)
        owner, _, last = topic.rpartition("/")
        if last == _OWN_TOPICS.get(kind) and owner not in ("", host.get_namespace()):
            namespace, _, name = owner.rpartition("/")
            self.node = _node(host, namespace, name, _parameters(controller))
            if isinstance(controller, TrajectoryController):
                self._advertise(self.node)
        (self.node or host).create_subscription(_MESSAGES[kind], topic, on_command, _BEST_EFFORT)

    def receive(self, message: Any, now: int) -> None:
        self.advance(now)
        if isinstance(self.controller, CartesianController):
            place, turn = message.pose.position, message.pose.orientation
            pose = place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w
            self.controller.receive_pose(pose, message.header.frame_id)
        elif isinstance(self.controller, ForwardController) and isinstance(message, TwistStamped):
            linear, is_holonomic = message.twist.linear, len(self.controller.arm.joints) == 3
            self.controller.receive([linear.x, *[linear.y] * is_holonomic, message.twist.angular.z])
        elif isinstance(self.controller, ForwardController):
            # Some that take a JointState go by its order and ignore its names, so both must be right.
            if isinstance(message, JointState) and tuple(message.name) != self.controller.arm.joints:
                raise RejectedError(f"it must name the joints {list(self.controller.arm.joints)}, in that order")
            self.controller.receive(message.position if isinstance(message, JointState) else message.data)
        elif isinstance(self.controller, TrajectoryController):
            points = message.points
            trajectory = TrajectoryMessage(
                message.joint_names,
                Time.from_msg(message.header.stamp).nanoseconds,
                [Duration.from_msg(point.time_from_start).nanoseconds for point in points],
                [point.positions for point in points],
                [point.velocities for point in points],
                [point.accelerations for point in points],
            )
            self.controller.receive(trajectory, now)

    def publish_state(self) -> None:
        controller = self.controller
        if self.node is None or not isinstance(controller, TrajectoryController):
            return
        if controller.has_goal != (self._goal.status == GoalStatus.STATUS_EXECUTING):
            if controller.has_goal:
                self._goal.goal_info.goal_id.uuid = list(uuid.uuid4().bytes)
            self._goal.status = GoalStatus.STATUS_EXECUTING if controller.has_goal else GoalStatus.STATUS_SUCCEEDED
            self._goals.publish(GoalStatusArray(status_list=[self._goal]))
        if self._states is not None and controller.active:
            message = self._states.msg_type(joint_names=list(controller.arm.joints))
            message.header.stamp = Time(nanoseconds=controller.time).to_msg()
            _fill(message.reference, controller.time_from_start, *controller.reference)
            _fill(message.feedback, controller.elapsed, controller.arm.positions, controller.arm.velocity)
            _fill(message.output, 0, controller.output)
            if hasattr(message, "speed_scaling_factor"):  # not on Humble
                message.speed_scaling_factor = float(controller.reported_scaling or 0)
            self._states.publish(message)

    def _advertise(self, node: Node) -> None:
        status = "~/follow_joint_trajectory/_action/status"
        self._goals = node.create_publisher(GoalStatusArray, status, qos_profile_action_status_default)
        try:
            from control_msgs.msg import JointTrajectoryControllerState
        except ImportError:
            logger.warning("%s publishes no controller_state, since control_msgs is not installed", node.get_name())
        else:
            self._states = node.create_publisher(JointTrajectoryControllerState, "~/controller_state", 1)


class GripperInterface(Interface):
    """A gripper's action server. Like the real one, it appears when its controller is activated."""

    controller: GripperController

    def __init__(
        self, host: Node, action: str, controller: GripperController, kind: str, on_goal: Callable[[Any], bool]
    ) -> None:
        """`on_goal` says whether it is accepted."""
        super().__init__(action, controller, [False])
        try:
            from control_msgs import action as actions

            self._kind = getattr(actions, kind)
        except (ImportError, AttributeError):
            cure = "run on a ROS install, with `apt install ros-$ROS_DISTRO-control-msgs`"
            raise InputError(f"a gripper's action server needs control_msgs, with its {kind}; {cure}") from None
        self._host, self._on_goal = host, on_goal
        self._server: ActionServer | None = None
        self._newest: GripperGoal | None = None
        self._handles: dict[Any, Any] = {}  # by goal, until it ends
        self._outcomes: dict[bytes, GoalOutcome] = {}  # by goal id, until the result is made

    def advance(self, now: int) -> None:
        super().advance(now)
        if self._server is None and self.controller.active:
            self._server = ActionServer(
                self._host,
                self._kind,
                self.topic,
                self._result,
                goal_callback=lambda goal: GoalResponse.ACCEPT if self._on_goal(goal) else GoalResponse.REJECT,
                handle_accepted_callback=lambda handle: self._handles.update({self._newest: handle}),
                result_timeout=_RESULT_SECONDS,
            )
        # A handle is executed only when its goal is over, so that nothing blocks the executor.
        for goal in [goal for goal in self._handles if goal.outcome]:
            handle = self._handles.pop(goal)
            self._outcomes[bytes(handle.goal_id.uuid)] = goal.outcome
            handle.execute()

    def receive(self, message: Any, now: int) -> None:
        super().advance(now)
        if hasattr(command := message.command, "name"):  # a JointState
            self._newest = self.controller.receive(command.position, *command.effort[:1])
        else:
            self._newest = self.controller.receive([command.position], command.max_effort)

    def close(self) -> None:
        if self._server is not None:
            self._server.destroy()
            self._server, self._handles = None, {}

    def _result(self, handle: Any) -> Any:
        outcome = self._outcomes.pop(bytes(handle.goal_id.uuid))
        result = self._kind.Result(stalled=outcome is GoalOutcome.STALLED, reached_goal=outcome is GoalOutcome.REACHED)
        if hasattr(result, "state"):
            result.state.position = self.controller.arm.positions.tolist()
        else:
            result.position = float(self.controller.arm.positions[0])
        (handle.succeed if result.reached_goal else handle.abort)()
        return result


def controller_manager(
    host: Node, namespace: str, controllers: Mapping[str, Controller], enforces: bool | None
) -> Node:
    """`enforces` is its `enforce_command_limits`, or None for Humble's, which has no such parameter."""
    parameters = {} if enforces is None else {"enforce_command_limits": enforces}
    node = _node(host, namespace, "controller_manager", parameters)
    with suppress(ImportError):  # there is no wheel of it, and then nobody could ask
        from controller_manager_msgs.msg import ControllerState
        from controller_manager_msgs.srv import ListControllers

        def answer(_: Any, response: Any) -> Any:
            for name, controller in controllers.items():
                claimed = [f"{joint}/position" for joint in controller.arm.joints if controller.active]
                state = "active" if controller.active else "inactive"
                response.controller.append(ControllerState(name=name, state=state, claimed_interfaces=claimed))
            return response

        node.create_service(ListControllers, "~/list_controllers", answer)
    return node


def _node(host: Node, namespace: str, name: str, parameters: Mapping[str, Any]) -> Node:
    node = Node(name, namespace=namespace, context=host.context, use_global_arguments=False)
    for parameter, value in parameters.items():
        node.declare_parameter(parameter, value, ParameterDescriptor(read_only=True))
    return node


def _parameters(controller: Controller) -> dict[str, Any]:
    """Those of the real one that the mock plays, under the names that its release has."""
    if isinstance(controller, CartesianController):
        return {"robot_base_link": controller.frame}
    values: dict[str, Any] = {"joints": list(controller.arm.joints)}
    if isinstance(controller, TrajectoryController):
        values["interpolation_method"] = "splines" if controller.interpolates else "none"
        if controller.rules is Rules.HUMBLE:
            values |= {"open_loop_control": controller.from_desired_state, "state_publish_rate": 50.0}
        else:
            values["interpolate_from_desired_state"] = controller.from_desired_state
        if controller.rules is Rules.NEWEST:
            values["allow_trajectory_replacement"] = True
        values |= {f"constraints.{joint}.trajectory": float(controller.tolerance) for joint in controller.arm.joints}
    return values


def _fill(point: JointTrajectoryPoint, time_from_start: int, *rows: np.ndarray) -> None:
    point.time_from_start = Duration(nanoseconds=time_from_start).to_msg()
    for field, row in zip(("positions", "velocities", "accelerations"), rows, strict=False):
        setattr(point, field, row.tolist())
