"""Our serialised trajectories against rclpy's own reading of them."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.serialization import deserialize_message
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.control.outputs.publisher import Trajectory
from dpa_ros.ros.messages import read_time, read_trajectory, serialised_trajectory


@pytest.mark.parametrize("seed", range(40))
def test_rclpy_reads_back_what_was_planned(seed):
    random = np.random.default_rng(seed)
    joints, points = random.integers(1, 9, 2).tolist()
    names = [f"{column}{'jé'[seed % 3 == 0] * random.integers(9)}" for column in range(joints)]
    stamp, offsets = int(random.integers(1, 2 * 10**18)), np.cumsum(random.integers(1, 10**9, points))
    positions, velocities, accelerations = random.normal(size=(3, points, joints))
    command = Trajectory(stamp, offsets, positions, velocities, accelerations if seed % 2 else None)

    message = deserialize_message(serialised_trajectory(command, tuple(names)), JointTrajectory)
    assert (read_time(message.header.stamp), message.header.frame_id, message.joint_names) == (stamp, "", names)
    np.testing.assert_equal(read_trajectory(message, names, 0), (stamp + offsets, positions))
    np.testing.assert_array_equal([point.velocities for point in message.points], velocities)
    assert [list(point.accelerations) for point in message.points] == accelerations[:, : seed % 2 * joints].tolist()
    assert not any(point.effort for point in message.points)
