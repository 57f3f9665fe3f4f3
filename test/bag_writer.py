"""Bags as `ros2 bag record` would leave them, of an arm whose joints move at steady speeds."""

import cv2
import numpy as np
import yaml
import zstandard
from robots import JOINTS, START
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

TYPES = get_typestore(Stores.ROS2_JAZZY)
SPEEDS = np.array([0.01, -0.02, 0.03])
LEAD = 0.005  # of each command over the joints
NONE = np.empty(0)


def new(kind, *fields):
    return TYPES.types[kind.replace("/", "/msg/")](*fields)


def time_of(seconds, start=START, kind="Time"):
    return new(f"builtin_interfaces/{kind}", *divmod(start + round(seconds * 1e9), 10**9))


def header(seconds):
    return new("std_msgs/Header", time_of(seconds), "base")


def image(seconds, size=(48, 64)):
    """Its blue counts the frames."""
    pixels = np.full((*size, 3), (round(seconds * 20) % 256, 0, 200), np.uint8)
    return new("sensor_msgs/Image", header(seconds), *size, "bgr8", 0, 3 * size[1], pixels.ravel())


def compressed(seconds):
    _, data = cv2.imencode(".png", image(seconds).data.reshape(48, 64, 3))
    return new("sensor_msgs/CompressedImage", header(seconds), "png", data.ravel())


def joint_state(seconds, lead=0.0):
    return new("sensor_msgs/JointState", header(seconds), JOINTS[::-1], SPEEDS[::-1] * seconds + lead, NONE, NONE)


def array(seconds):
    return new("std_msgs/Float64MultiArray", new("std_msgs/MultiArrayLayout", [], 0), SPEEDS * seconds + LEAD)


def trajectory(seconds, skew=0.0):
    """Its last point, which the next message replaces, is far off."""
    points = [
        new(
            "trajectory_msgs/JointTrajectoryPoint", positions[::-1].copy(), NONE, NONE, NONE, time_of(at, 0, "Duration")
        )
        for at, positions in [(at, SPEEDS * (seconds + at) + LEAD + (at > 1)) for at in (0, 0.3, 0.7, 1.2)]
    ]
    return new("trajectory_msgs/JointTrajectory", header(seconds + skew), JOINTS[::-1], points)


def pose(seconds, lead=0.0):
    point = new("geometry_msgs/Point", 0.4 + 0.01 * seconds + lead, 0.0, 0.3)
    turn = new("geometry_msgs/Quaternion", 1.0, 0.0, 0.0, 0.0)
    return new("geometry_msgs/PoseStamped", header(seconds), new("geometry_msgs/Pose", point, turn))


def clock(seconds):
    return new("rosgraph_msgs/Clock", time_of(seconds))


INPUTS = {"/image": (20, image), "/joint_states": (50, joint_state)}


def messages_of(topics=INPUTS, seconds=4, logged=lambda seconds: seconds):
    """`topics` has each one's rate, and what makes its message for a time. That may make None."""
    times = sorted((step / rate, topic) for topic, (rate, _) in topics.items() for step in range(round(seconds * rate)))
    return [
        (topic, kind, START + round(logged(at) * 1e9) + index, bytes(TYPES.serialize_cdr(message, kind)))
        for index, (at, topic) in enumerate(times)
        if (message := topics[topic][1](at)) is not None and (kind := message.__msgtype__)
    ]


def write_bag(path, topics=INPUTS, seconds=4, logged=lambda seconds: seconds, **layout):
    return store(path, messages_of(topics, seconds, logged), **layout)


def store(path, messages, storage="mcap", compression="none", files=1):
    """Another library writes each file. They are named and listed as rosbag2 splits a bag."""
    path.mkdir()
    names = []
    for number in range(files):
        part = path.with_name(f"{path.name}_{number}")
        writer, connections = Writer(part, version=8, storage_plugin=StoragePlugin[storage.upper()]), {}
        if compression not in ("none", "file"):
            writer.set_compression(CompressionMode[compression.upper()], CompressionFormat.ZSTD)
        with writer:
            for topic, kind, time, data in messages[
                len(messages) * number // files : len(messages) * (number + 1) // files
            ]:
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, kind, typestore=TYPES)
                writer.write(connections[topic], time, data)
        (file,) = part.glob(f"{part.name}.*")
        names.append(file.name + ".zstd" * (compression == "file"))
        (path / names[-1]).write_bytes(
            zstandard.compress(file.read_bytes()) if compression == "file" else file.read_bytes()
        )
    listing = {"rosbag2_bagfile_information": {"relative_file_paths": names}}
    (path / "metadata.yaml").write_text(yaml.safe_dump(listing))
    return path
