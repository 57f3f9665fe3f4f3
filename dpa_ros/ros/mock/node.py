"""A node that plays the robot of a config: its cameras, its joints, poses and sensors, and its controllers."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

import cv2
import numpy as np
from geometry_msgs.msg import PoseStamped, Vector3, WrenchStamped
from rclpy.context import Context
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray

from dpa_ros.config.joint_names import JointNames, spellings
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.mock.controllers import (
    CartesianController,
    Controller,
    ForwardController,
    GripperController,
    RejectedError,
    VelocityController,
)
from dpa_ros.mock.hardware import Arm, Hand
from dpa_ros.mock.start import Start, middle
from dpa_ros.mock.trajectory_controller import Rules, TrajectoryController
from dpa_ros.ros.messages import compressed_message, image_message, joint_state_message, pose_message, time_message
from dpa_ros.ros.mock.controllers import GripperInterface, Interface, TopicInterface, controller_manager
from dpa_ros.ros.process import Spinner, logging_to, ros_session, steady_timer
from dpa_ros.ros.topics import DISCOVERY_SECONDS, check_no_other_robot, other_robot, resolved
from dpa_ros.util.clock import SECOND

logger = logging.getLogger(__name__)

FRAME = "base_link"
_PICTURES = 8
_CHECK_SECONDS = 0.1
_TOP_SPEED = np.pi  # what its URDF would give the manager, or twice the config's limit where that is more
_TRAJECTORY_OPTIONS = ("rules", "from_desired_state", "tolerance", "interpolates", "scaling", "reports_scaling")
_TWIST_TIMEOUT = SECOND // 2  # diff_drive_controller's `cmd_vel_timeout`
_STATE_RATE = 100  # each time, the controllers run the 2 ms cycles that are due


@dataclass(frozen=True)
class Behaviour:
    """How the mock robot is set up, and what goes wrong with it."""

    rules: Rules = Rules.JAZZY
    from_desired_state: bool = False
    tolerance: float = 0.0
    interpolates: bool = True
    scaling: float = 1.0
    reports_scaling: bool = True
    enforces_limits: bool = True  # Humble's manager cannot
    inactive: float = 0.0  # seconds before the controllers are activated
    loss: float = 0.0  # the share of commands that never arrive
    dead_band: float = 0.0  # of each joint that is no gripper
    blocked: Collection[str] = ()  # joints and poses, by the config's names
    gripper: str = "GripperCommand"  # the action of a gripper's server, or "franka"


class MockRobotNode(Node):
    def __init__(
        self,
        robot: RobotConfig,
        *,
        lag: float = 0.1,
        camera_size: tuple[int, int] = (480, 640),
        camera_rate: float = 30,
        joint_rate: float = 100,
        behaviour: Behaviour | None = None,
        cameras_apart: bool = False,
        **options: Any,
    ) -> None:
        """`cameras_apart` gives the cameras a participant of their own, as a real driver's process has.

        Under Fast DDS a participant's messages share 512 KiB, so a raw frame crowds out poses and a gripper's answers.
        """
        self.interfaces: list[Interface] = []  # rclpy destroys even a node that could not be built
        self._nodes: list[Node] = []  # the controllers' and their managers'
        self._camera_node: Node | None = None
        super().__init__("mock_robot", **options)
        self.accepted = 0
        self.rejected = 0
        self._behaviour = behaviour or Behaviour()
        self._luck = random.Random(0)
        start = Start(robot)
        self._positions, self._poses = start.joints, start.poses
        names = JointNames(robot.read_joints)
        self._joint_states = []
        for topic, spelt in _joints_by_topic(robot, list(self._positions)).items():
            self._joint_states.append((self._publisher(JointState, topic), spelt))
            for name in spelt.values():
                names.read(topic, name)
        self.interfaces = [self._interface(robot, wiring, names.at(wiring), lag) for wiring in robot.controllers]
        self.controllers = [interface.controller for interface in self.interfaces]
        self._wirings = robot.controllers
        self._manage(robot)
        self._activation: float | None = time.monotonic() + self._behaviour.inactive
        self._activate_when_due()

        self._frames = 0
        self._cameras = []
        if cameras_apart:
            context = Context()
            context.init([], initialize_logging=False, domain_id=self.context.get_domain_id())
            self._camera_node = Node(
                "mock_robot_cameras", context=context, enable_rosout=False, start_parameter_services=False
            )
        for index, camera in enumerate(robot.spec.cameras):
            source = robot.inputs[camera.name]
            messages = _camera_messages(index, camera_size, source.transport == "compressed")
            self._cameras.append((self._publisher(type(messages[0]), source.topic, self._camera_node), messages))
        self._arrays = [
            (self._publisher(Float64MultiArray, topic), Float64MultiArray(data=middle(item).tolist()))
            for item in robot.spec.vectors
            if (topic := robot.inputs[item.name].topic)
        ]
        settings = robot.settings
        for name, values in start.arrays.items():
            publisher = self._publisher(Float64MultiArray, settings.arrays[name].topic)
            self._arrays.append((publisher, Float64MultiArray(data=values.tolist())))
        self._wrenches = [
            (self._publisher(WrenchStamped, settings.wrenches[name].topic), _wrench_message(values))
            for name, values in start.wrenches.items()
        ]
        self._pose_publishers = {name: self._publisher(PoseStamped, settings.poses[name].topic) for name in start.poses}
        self.create_timer(1 / camera_rate, self._publish_frames)
        self.create_timer(1 / joint_rate, lambda: self._publish_state(self._time()))
        self.create_timer(1 / _STATE_RATE, self._control)
        self.create_guard_condition(self._share_executor).trigger()

    def destroy_node(self) -> None:
        for interface in self.interfaces:
            interface.close()
        while self._nodes:
            node = self._nodes.pop()
            if executor := node.executor:
                executor.remove_node(node)
            node.destroy_node()
        if (cameras := self._camera_node) is not None:
            self._camera_node = None
            cameras.destroy_node()
            cameras.context.try_shutdown()
        super().destroy_node()

    def check_alone(self) -> None:
        """Raises `DpaError` at a sign of another robot: its topics' publishers, or its controllers."""
        for node in filter(None, [self, self._camera_node, *self._nodes]):
            check_no_other_robot(node)
        names = self.get_node_names_and_namespaces()
        for node in self._nodes:
            if names.count((node.get_name(), node.get_namespace())) > 1:
                raise other_robot(f"there is already a node {node.get_fully_qualified_name()}")

    def _interface(self, robot: RobotConfig, wiring: ControllerSettings, names: Sequence[str], lag: float) -> Interface:
        topic, now, behaviour = resolved(self, wiring.topic), self._time(), self._behaviour
        is_continuous = [joint in robot.continuous_joints for joint in wiring.joints]
        wraps = list(compress(names, is_continuous))
        if wiring.pose:
            arm: Arm = Hand(wiring.pose, self._poses[wiring.pose], lag)
        else:
            dead_band = [0 if robot.settings.joint(joint).grips else behaviour.dead_band for joint in wiring.joints]
            arm = Arm(names, [self._positions[joint] for joint in wiring.joints], lag, wraps, dead_band)
        arm.blocked = [name in behaviour.blocked for name in wiring.joints or arm.joints]
        interface: Interface
        controller: Controller
        if wiring.type == "gripper_action":
            is_franka, stroke = behaviour.gripper == "franka", robot.stroke(wiring.joints[0]) or 1
            controller = GripperController(arm, now, stroke * (1 if is_franka else 2), preempts=not is_franka)
            kind = "GripperCommand" if is_franka else behaviour.gripper
            interface = GripperInterface(self, topic, controller, kind, lambda goal: self._take(interface, goal))
            return interface
        if isinstance(arm, Hand):
            controller = CartesianController(arm, now, FRAME)
        elif wiring.type == "trajectory":
            options = {name: getattr(behaviour, name) for name in _TRAJECTORY_OPTIONS}
            controller = TrajectoryController(arm, now, wraps=wraps, **options)
        elif robot.takes_velocities(wiring):
            controller = VelocityController(arm, now, _TWIST_TIMEOUT if wiring.type == "twist" else np.inf)
        else:
            controller = ForwardController(arm, now)
        interface = TopicInterface(
            self, topic, wiring.type, controller, is_continuous, lambda message: self._on_command(interface, message)
        )
        return interface

    def _manage(self, robot: RobotConfig) -> None:
        """Gives the controllers of each namespace a manager."""
        enforces = None if self._behaviour.rules is Rules.HUMBLE else self._behaviour.enforces_limits
        namespaces: dict[str, dict[str, Controller]] = {}
        for interface, wiring in zip(self.interfaces, robot.controllers, strict=True):
            if (node := interface.node) is not None:
                self._nodes.append(node)
                namespaces.setdefault(node.get_namespace(), {})[node.get_name()] = interface.controller
                if enforces and wiring.joints and (limits := robot.limits):
                    speeds = limits.speed[[limits.joints.index(joint) for joint in wiring.joints]]
                    interface.controller.top_speed = np.maximum(2 * speeds, _TOP_SPEED)
        self._nodes += [controller_manager(self, *entry, enforces) for entry in namespaces.items()]

    def _share_executor(self) -> None:
        """Whatever spins this node spins its controllers' nodes too."""
        if self.executor is not None:
            for node in self._nodes:
                self.executor.add_node(node)

    def _activate_when_due(self) -> None:
        if self._activation is not None and time.monotonic() >= self._activation:
            self._activation = None
            for controller in self.controllers:
                controller.activate()

    def _control(self) -> None:
        for interface in self.interfaces:
            interface.advance(self._time())
            interface.publish_state()
        self._activate_when_due()

    def _time(self) -> int:
        return self.get_clock().now().nanoseconds

    def _publisher(self, message_type: Any, topic: str, host: Node | None = None) -> Any:
        return (host or self).create_publisher(message_type, resolved(self, topic), 5)

    def _publish_frames(self) -> None:
        now = self._time()
        self._frames += 1
        for publisher, messages in self._cameras:
            message = messages[self._frames % _PICTURES]
            message.header.stamp = time_message(now)
            publisher.publish(message)

    def _publish_state(self, now: int) -> None:
        velocities: dict[str, float] = {}
        for interface, wiring in zip(self.interfaces, self._wirings, strict=True):
            interface.advance(self._time())
            if wiring.pose:
                self._poses[wiring.pose] = interface.controller.arm.positions
            else:
                self._positions.update(zip(wiring.joints, interface.controller.arm.positions.tolist(), strict=True))
                velocities.update(zip(wiring.joints, interface.controller.arm.velocity.tolist(), strict=True))
        for publisher, spelt in self._joint_states:
            state = joint_state_message(list(spelt.values()), [self._positions[joint] for joint in spelt], now)
            state.velocity, state.effort = [velocities.get(joint, 0.0) for joint in spelt], [0.0] * len(spelt)
            publisher.publish(state)
        for name, publisher in self._pose_publishers.items():
            publisher.publish(pose_message(self._poses[name], FRAME, now))
        for publisher, wrench in self._wrenches:
            wrench.header.stamp = time_message(now)
            publisher.publish(wrench)
        for publisher, message in self._arrays:
            publisher.publish(message)

    def _on_command(self, interface: Interface, message: Any) -> None:
        if self._luck.random() >= self._behaviour.loss:
            self._take(interface, message)

    def _take(self, interface: Interface, message: Any) -> bool:
        try:
            interface.receive(message, self._time())
            self.accepted += interface.controller.active
        except RejectedError as error:
            self.rejected += 1
            logger.error("Rejected a command on %s: %s", interface.topic, error)
            return False
        return True


def _joints_by_topic(robot: RobotConfig, joints: Sequence[str]) -> dict[str, dict[str, str]]:
    """With the name that each has there: `left/waist` is `waist` on a topic in `left`. Others go to the first topic."""
    topics = robot.settings.joint_state_topics or ("joint_states",)
    found: dict[str, dict[str, str]] = {}
    for joint in joints:
        topic, name = min(
            ((topic, name) for topic in topics for name in spellings(joint, topic)), key=lambda pair: len(pair[1])
        )
        found.setdefault(topic, {})[joint] = name
    return found


def _wrench_message(values: np.ndarray) -> WrenchStamped:
    message = WrenchStamped()
    message.wrench.force, message.wrench.torque = (Vector3(x=x, y=y, z=z) for x, y, z in values.tolist())
    return message


def _camera_messages(seed: int, size: tuple[int, int], compressed: bool) -> list[Image | CompressedImage]:
    """Made once, so that publishing costs little. Blobs with grain compress about as a real scene does."""
    noise = np.random.default_rng(seed)
    scene = cv2.resize(noise.integers(0, 240, (12, 16, 3), np.uint8), size[::-1], interpolation=cv2.INTER_LINEAR)
    pictures = [np.roll(scene, 4 * step, 1) + noise.integers(0, 16, scene.shape, np.uint8) for step in range(_PICTURES)]
    if not compressed:
        return [image_message(picture, 0) for picture in pictures]
    quality = [cv2.IMWRITE_JPEG_QUALITY, 85]
    return [compressed_message(cv2.imencode(".jpg", picture, quality)[1].tobytes(), 0) for picture in pictures]


def run(make_node: Callable[[], MockRobotNode]) -> int:
    """Until a signal, or a sign of another robot. Fails if any command was rejected."""
    with ros_session(), ExitStack() as stack:
        node = make_node()
        stack.callback(node.destroy_node)
        with suppress(KeyboardInterrupt), logging_to(node), Spinner(node) as spinner:
            time.sleep(DISCOVERY_SECONDS)  # it publishes nothing until it spins
            node.check_alone()
            steady_timer(node, _CHECK_SECONDS, node.check_alone)
            logger.info("The mock robot is running; Ctrl-C ends it")
            while True:
                spinner.spin_once()
        for interface in node.interfaces:
            print(f"{interface.topic}: largest commanded {interface.peaks}")
        print(f"commands accepted {node.accepted}, rejected {node.rejected}", flush=True)
    return 1 if node.rejected else 0
