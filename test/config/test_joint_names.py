"""Two arms of one make, whose joints have the same names."""

import numpy as np
import pytest
from robots import START, make_arm

from dpa_ros.config.settings import ControllerSettings
from dpa_ros.observe.buffer import ObservationBuffer

JOINTS = ["left/waist", "right/waist", "waist"]


def two_arms(**changes):
    topics = ["left/joint_states", "/cell/right/joint_states", "joint_states"]
    return make_arm(joints=JOINTS, joint_state_topics=topics, **changes)


def test_a_reading_goes_to_the_joint_of_its_topics_namespace():
    buffer = ObservationBuffer(robot := two_arms())
    for topic, position in zip(robot.settings.joint_state_topics, (0.1, 0.2, 0.3), strict=True):
        buffer.add_joints(topic, START, ["waist"], [position], START)
    buffer.add_joints("cleft/joint_states", START, ["elbow"], [9.0], START)
    np.testing.assert_array_equal(buffer.positions(), [0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("readings", "topic", "expected"),
    [
        ([], "left/arm/joint_trajectory", "waist"),
        ([], "cleft/arm/joint_trajectory", "left/waist"),
        ([("left/joint_states", "waist")], "left_arm/joint_trajectory", "waist"),
        ([("left/joint_states", "left/waist")], "left/arm/joint_trajectory", "left/waist"),
        ([("joint_states", "left/waist"), ("left/joint_states", "waist")], "/left/arm/joint_trajectory", "waist"),
    ],
)
def test_a_command_spells_a_joint_as_its_driver_does(readings, topic, expected):
    buffer = ObservationBuffer(robot := two_arms())
    for read_on, name in readings:
        buffer.add_joints(read_on, START, [name], [0.0], START)
    assert robot.joint_names.at(ControllerSettings(topic, joints=("left/waist",))) == (expected,)


def test_one_topic_for_both_arms_keeps_the_full_names():
    buffer = ObservationBuffer(robot := two_arms())
    for topic in robot.settings.joint_state_topics:
        buffer.add_joints(topic, START, ["waist"], [0.0], START)
    assert robot.joint_names.at(robot.controllers[0]) == tuple(JOINTS)


def test_both_arms_share_a_urdf_and_keep_their_own_settings(tmp_path):
    joint = '<joint name="{}" type="revolute"><limit lower="-1" upper="{}" velocity="1"/></joint>'
    (urdf := tmp_path / "arm.urdf").write_text(
        f"<robot>{joint.format('waist', 2)}{joint.format('right/waist', 3)}</robot>"
    )
    limits = two_arms(urdf=str(urdf), **{"per_joint.left/waist.min": -0.5}).limits
    assert limits.low.tolist() == [-0.5, -1, -1] and limits.high.tolist() == [2, 3, 2]
