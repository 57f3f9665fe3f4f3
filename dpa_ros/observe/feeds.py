"""The topics that fill an observation buffer, and how their messages are read, from rclpy or from a bag."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.images import CompressedFrame, Frame, RawFrame, RotatedFrame
from dpa_ros.util.clock import SECOND

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
JOINT_STATE = "sensor_msgs/msg/JointState"
ARRAY = "std_msgs/msg/Float64MultiArray"
POSE = "geometry_msgs/msg/PoseStamped"
WRENCH = "geometry_msgs/msg/WrenchStamped"


@dataclass(frozen=True)
class Feed:
    topic: str
    type: str
    add: Callable[[Any, int], None]  # takes a message and its time of arrival


def feeds_of(robot: RobotConfig, buffer: ObservationBuffer) -> list[Feed]:
    settings, inputs, feeds = robot.settings, robot.inputs, []
    for name in buffer.cameras:
        kind = COMPRESSED_IMAGE if inputs[name].transport == "compressed" else IMAGE
        feeds.append(Feed(inputs[name].topic, kind, partial(_add_frame, buffer, name, inputs[name].rotate)))
    for name in buffer.arrays:
        feeds.append(Feed(inputs[name].topic, ARRAY, partial(_add_array, buffer.add_array, name)))
    for name in buffer.part_arrays:
        feeds.append(Feed(settings.arrays[name].topic, ARRAY, partial(_add_array, buffer.add_part_array, name)))
    for name in buffer.poses:
        feeds.append(Feed(settings.poses[name].topic, POSE, partial(_add_pose, buffer, name)))
    for name in buffer.wrenches:
        feeds.append(Feed(settings.wrenches[name].topic, WRENCH, partial(_add_wrench, buffer, name)))
    for topic in dict.fromkeys(settings.joint_state_topics) if robot.read_joints else ():
        feeds.append(Feed(topic, JOINT_STATE, partial(_add_joints, buffer, topic)))
    return feeds


def read_time(time: Any) -> int:
    """Of a Time or a Duration."""
    return time.sec * SECOND + time.nanosec


def read_frame(message: Any) -> Frame:
    """Of an Image or a CompressedImage."""
    if hasattr(message, "format"):
        return CompressedFrame(memoryview(message.data), message.format)
    return RawFrame(memoryview(message.data), message.encoding, message.height, message.width, message.step)


def read_array(message: Any) -> list[float]:
    return message.data[message.layout.data_offset :].tolist()


def read_pose(message: Any) -> tuple[float, ...]:
    point, turn = message.pose.position, message.pose.orientation
    return point.x, point.y, point.z, turn.x, turn.y, turn.z, turn.w


def _add_frame(buffer: ObservationBuffer, camera: str, rotate: int, message: Any, now: int) -> None:
    def make_frame() -> Frame:
        return RotatedFrame(read_frame(message), rotate) if rotate else read_frame(message)

    buffer.add_frame(camera, read_time(message.header.stamp), make_frame, now)


def _add_array(add: Callable[[str, list[float], int], None], name: str, message: Any, now: int) -> None:
    add(name, read_array(message), now)


def _add_pose(buffer: ObservationBuffer, name: str, message: Any, now: int) -> None:
    buffer.add_pose(name, read_time(message.header.stamp), message.header.frame_id, read_pose(message), now)


def _add_wrench(buffer: ObservationBuffer, name: str, message: Any, now: int) -> None:
    force, torque = message.wrench.force, message.wrench.torque
    values = (force.x, force.y, force.z, torque.x, torque.y, torque.z)
    buffer.add_wrench(name, read_time(message.header.stamp), values, now)


def _add_joints(buffer: ObservationBuffer, topic: str, message: Any, now: int) -> None:
    stamp = read_time(message.header.stamp)
    buffer.add_joints(topic, stamp, message.name, message.position.tolist(), now)
    buffer.add_rates(topic, stamp, message.name, {"velocity": message.velocity, "effort": message.effort}, now)
