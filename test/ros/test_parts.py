"""Poses, wrenches, arrays and joints' rates, from their messages to the policy."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import Point, Pose, PoseStamped, Quaternion, Vector3, Wrench, WrenchStamped
from pose_robots import pose_spec
from robots import PERIOD, Scripted
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray, Header

from dpa_ros.ros.messages import time_message

PARTS = [
    "hand.position",
    "hand.quaternion_wxyz",
    "wrist.torque",
    "wrist.force",
    "skin",
    "finger.effort",
    "finger.velocity",
]
CONFIG = {
    "rate": 10,
    "action_space": "other",
    "joints": ["finger"],
    "inputs.state.parts": PARTS,
    "poses.hand.topic": "pose",
    "poses.hand.tool_xyz": [0, 0, 0],
    "wrenches.wrist.topic": "wrench",
    "arrays.skin.topic": "skin",
    "arrays.skin.size": 2,
}


def test_every_kind_of_part_reaches_the_policy_and_a_changed_frame_stops_it(rig):
    assert rig.start(Scripted(pose_spec(17, state=17)), CONFIG)
    buffer = rig.node.runner.supervisor.buffer
    rig.set_clock(rig.now + PERIOD)
    header = Header(stamp=time_message(rig.now), frame_id="base")
    pose = Pose(position=Point(x=0.1, y=0.2, z=0.3), orientation=Quaternion(x=0.1, y=0.3, z=0.9, w=0.3))
    wrench = Wrench(force=Vector3(x=1.0, y=2.0, z=3.0), torque=Vector3(x=4.0, y=5.0, z=6.0))
    joints = JointState(header=header, name=["finger"], position=[0.0], velocity=[9.0], effort=[10.0])
    rig.deliver("pose", PoseStamped(header=header, pose=pose), buffer.poses["hand"])
    rig.deliver("wrench", WrenchStamped(header=header, wrench=wrench), buffer.wrenches["wrist"])
    rig.deliver("skin", Float64MultiArray(data=[7.0, 8.0]), buffer.part_arrays["skin"])
    rig.deliver("joint_states", joints, buffer.series[-1])
    rig.until(lambda: rig.node.runner.supervisor.status.chunks)
    expected = [0.1, 0.2, 0.3, 0.3, 0.1, 0.3, 0.9, 4, 5, 6, 1, 2, 3, 7, 8, 10, 9]
    np.testing.assert_allclose(rig.policy.calls[-1][0]["state"][-1], expected)
    assert list(rig.node.get_parameter("poses.hand.tool_xyz").value) == [0, 0, 0]

    rig.publish("pose", PoseStamped(header=Header(stamp=time_message(rig.now + 1), frame_id="world"), pose=pose))
    rig.until_status("stopped: pose (pose hand) changed its frame_id from 'base' to 'world'")
