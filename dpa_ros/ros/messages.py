"""Between ROS messages and arrays. Floats go through `tolist`: rclpy serialises a numpy.float32 as garbage."""

from __future__ import annotations

import array
import struct
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import numpy as np
from builtin_interfaces.msg import Duration, Time
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from geometry_msgs.msg import Point, Pose, PoseArray, PoseStamped, Quaternion, Twist, TwistStamped, Vector3
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray, Header, MultiArrayDimension
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from dpa_ros.config.controllers import TWIST_AXES
from dpa_ros.control.outputs.publisher import Trajectory
from dpa_ros.observe.feeds import read_time
from dpa_ros.util.clock import SECOND

_CDR_LITTLE_ENDIAN = b"\x00\x01\x00\x00"


def time_message(time: int) -> Time:
    return Time(sec=time // SECOND, nanosec=time % SECOND)


def image_message(picture: np.ndarray, stamp: int) -> Image:
    height, width, _ = picture.shape
    message = Image(header=_header(stamp), height=height, width=width, encoding="rgb8", step=3 * width)
    message.data = array.array("B", picture.tobytes())  # bytes would be checked one by one
    return message


def compressed_message(jpeg: bytes, stamp: int) -> CompressedImage:
    message = CompressedImage(header=_header(stamp), format="jpeg")
    message.data = array.array("B", jpeg)
    return message


def joint_state_message(names: Sequence[str], positions: Sequence[float] | np.ndarray, stamp: int) -> JointState:
    return JointState(header=_header(stamp), name=list(names), position=np.asarray(positions, np.float64).tolist())


def pose_message(pose: np.ndarray, frame: str, stamp: int) -> PoseStamped:
    return PoseStamped(header=_header(stamp, frame), pose=_pose(pose))


def twist_message(velocities: np.ndarray, stamp: int | None) -> Twist | TwistStamped:
    """Of a base's joints, along its own axes."""
    values = np.zeros(6)
    values[TWIST_AXES[len(velocities)]] = velocities
    linear, angular = (Vector3(x=x, y=y, z=z) for x, y, z in values.reshape(2, 3).tolist())
    twist = Twist(linear=linear, angular=angular)
    return twist if stamp is None else TwistStamped(header=_header(stamp), twist=twist)


def path_message(poses: np.ndarray, frame: str, stamp: int) -> PoseArray:
    return PoseArray(header=_header(stamp, frame), poses=list(map(_pose, poses)))


@lru_cache(maxsize=1)  # a command is sent several times
def serialised_trajectory(command: Trajectory, names: tuple[str, ...]) -> bytes:
    """A JointTrajectory in CDR, which a publisher takes as it is.

    Building and converting rclpy's objects, two for each point, would be the largest part of the node's own latency.
    """
    size, count = len(names), len(command.offsets)
    body = bytearray(struct.pack("<iII4xI", *divmod(command.stamp, SECOND), 1, size))  # frame_id is empty
    for name in map(str.encode, names):
        body += struct.pack("<I", len(name) + 1) + name + bytes(4 - len(name) % 4)
    # Doubles start at a multiple of 8, so a length before them is padded, or follows an odd number of words.
    body += struct.pack(f"<II{len(body) % 8}x", count, size)
    points = np.zeros(count, _point_layout(size, has_accelerations=command.accelerations is not None))
    points["positions"], points["velocities"] = command.positions, command.velocities
    points["velocity_count"] = points["next_position_count"] = size
    if command.accelerations is not None:
        points["acceleration_count"], points["accelerations"] = size, command.accelerations
    points["sec"], points["nanosec"] = divmod(command.offsets, SECOND)
    return _CDR_LITTLE_ENDIAN + body + points.tobytes()[: -points["next_position_count"].itemsize]


@cache
def _point_layout(size: int, *, has_accelerations: bool) -> np.dtype:
    """A JointTrajectoryPoint in CDR, from its first position to the next point's. A `u8` is a padded `u4`."""
    return np.dtype(
        [
            ("positions", "<f8", (size,)),
            ("velocity_count", "<u8"),
            ("velocities", "<f8", (size,)),
            ("acceleration_count", "<u8" if has_accelerations else "<u4"),
            ("accelerations", "<f8", (size * has_accelerations,)),
            ("effort_count", "<u4"),
            ("sec", "<i4"),
            ("nanosec", "<u4"),
            ("next_position_count", "<u4" if has_accelerations else "<u8"),
        ]
    )


def read_trajectory(message: JointTrajectory, names: Sequence[str], now: int) -> tuple[np.ndarray, np.ndarray]:
    """When each point is due, and its positions in the order of `names`. Raises `ValueError` if it has no such."""
    if missing := [name for name in names if name not in message.joint_names]:
        raise ValueError(f"it lacks the joints {', '.join(missing)}")
    if not message.points or any(len(point.positions) != len(message.joint_names) for point in message.points):
        raise ValueError("it needs at least one point, and a position for each joint in every point")
    start = read_time(message.header.stamp) or now
    times = np.array([start + read_time(point.time_from_start) for point in message.points])
    columns = [message.joint_names.index(name) for name in names]
    positions = np.array([point.positions for point in message.points])[:, columns]
    if (np.diff(times) <= 0).any() or not np.isfinite(positions).all():
        raise ValueError("its times must rise, and its positions must be finite")
    return times, positions


def matrix_message(rows: np.ndarray) -> Float64MultiArray:
    steps, size = rows.shape
    message = Float64MultiArray(data=rows.ravel().tolist())
    message.layout.dim = [
        MultiArrayDimension(label="step", size=steps, stride=steps * size),
        MultiArrayDimension(label="action", size=size, stride=size),
    ]
    return message


def stamped_rows_message(command: Trajectory) -> JointTrajectory:
    """Rows that need not be joints' positions, in the one standard message that gives each row a time."""
    points = [
        JointTrajectoryPoint(positions=row, time_from_start=Duration(sec=offset // SECOND, nanosec=offset % SECOND))
        for offset, row in zip(command.offsets.tolist(), command.positions.tolist(), strict=True)
    ]
    names = [f"action_{column}" for column in range(command.positions.shape[1])]
    return JointTrajectory(header=_header(command.stamp), joint_names=names, points=points)


def diagnostics_message(name: str, level: bytes, text: str, values: Mapping[str, str], stamp: int) -> DiagnosticArray:
    pairs = [KeyValue(key=key, value=value) for key, value in values.items()]
    status = DiagnosticStatus(level=level, name=name, message=text, values=pairs)
    return DiagnosticArray(header=_header(stamp), status=[status])


def _pose(pose: np.ndarray) -> Pose:
    x, y, z, qx, qy, qz, qw = pose.tolist()
    return Pose(position=Point(x=x, y=y, z=z), orientation=Quaternion(x=qx, y=qy, z=qz, w=qw))


def _header(stamp: int, frame: str = "") -> Header:
    return Header(stamp=time_message(stamp), frame_id=frame)
