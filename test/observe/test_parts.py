"""Vectors made of poses, wrenches, arrays and joints."""

import math

import numpy as np
import pytest
from pose_robots import (
    PARTS,
    TOOL,
    TOOL_MATRIX,
    as_matrix,
    as_nine,
    as_pose,
    make_hand,
    matrix,
    pose_spec,
    random_matrix,
    step_to,
)
from robots import PERIOD, START
from scipy.spatial.transform import Rotation

from dpa_ros.control.actions import ActionSpace, Origin
from dpa_ros.mock.start import Start
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, SECOND

TICK = 10 * MILLISECOND
STILL = [0.4, 0.0, 0.3, 1.0, 0.0, 0.0, 0.0]
FREE = {"poses.hand.max_first_move": math.inf, "poses.hand.max_first_turn": math.inf}


def receive(buffer, now, pose=STILL, frame_id="base"):
    buffer.add_pose("hand", now, frame_id, list(pose), now)
    buffer.add_joints("joint_states", now, ["finger"], [0.04], now)


def test_a_rotation_is_interpolated_as_one_through_pi_whatever_its_sign():
    buffer = ObservationBuffer(make_hand(pose_spec(state=10), **FREE))

    def truth(time):
        seconds = (time - START) / SECOND
        return matrix([seconds, 0, 0.3], Rotation.from_rotvec(np.array([0.6, 0, 0.8]) * (2.2 + 4 * seconds)))

    for step in range(5):
        now = START + step * 70 * MILLISECOND
        receive(buffer, now, as_pose(truth(now)) * np.repeat([1, (-1.01) ** (step % 2)], [3, 4]))
    stamp = START + 255 * MILLISECOND
    expected = [[*as_nine(truth(time)), 0.04] for time in (stamp - PERIOD, stamp)]
    snapshot = buffer.snapshot(stamp)
    np.testing.assert_allclose(snapshot.vectors["state"], expected, atol=1e-9)
    np.testing.assert_allclose(as_matrix(snapshot.observed[1:]), truth(stamp), atol=1e-9)


def test_each_source_goes_by_its_own_stamps_and_delay():
    parts = ["wrist.torque", "finger.velocity", "skin", "hand.position", "finger.effort", "wrist.force", "finger"]
    changes = {
        "inputs.state.parts": parts,
        "wrenches.wrist.topic": "wrench",
        "wrenches.wrist.delay": 0.03,
        "arrays.skin.topic": "skin",
        "arrays.skin.size": 2,
        "arrays.skin.delay": 0.05,
        "poses.hand.delay": 0.02,
        "poses.hand.scale": 1000,
        "per_joint.finger.scale": -2,
        "per_joint.finger.offset": 1,
    }
    buffer = ObservationBuffer(make_hand(pose_spec(state=14), **changes))
    for tick in range(31):
        now, time = START + tick * TICK, tick / 100
        buffer.add_pose("hand", now, "base", [0.1 * (time - 0.02), *STILL[1:]], now)
        buffer.add_wrench("wrist", now, (time - 0.03) * np.arange(1, 7), now)
        buffer.add_part_array("skin", [time - 0.05, 7], now)
        buffer.add_joints("joint_states", now, ["other", "finger"], [9, time], now)
        buffer.add_rates("joint_states", now, ["other", "finger"], {"velocity": [9, 0.5], "effort": [9, 3 * time]}, now)
    assert buffer.problems(now) == [] and buffer.newest_stamp() == START + 250 * MILLISECOND
    newest = buffer.snapshot(buffer.newest_stamp()).vectors["state"][-1]
    np.testing.assert_allclose(newest, [1, 1.25, 1.5, -1, 0.25, 7, 25, 0, 300, 0.75, 0.25, 0.5, 0.75, 0.5], atol=1e-9)

    later = now + SECOND
    receive(buffer, later, [0.028, *STILL[1:]])
    buffer.add_rates("joint_states", later, ["finger"], {"velocity": [0], "effort": []}, later)
    assert buffer.problems(later) == [
        "wrench (wrench wrist) has been silent for 1.00 s",
        "skin (array skin) has been silent for 1.00 s",
        "joint_states (joint finger.effort) has 1 names and 0 values of effort",
    ]


@pytest.mark.parametrize("reference", ["absolute", "relative", "relative_base", "start"])
def test_the_tool_is_measured_from_its_reference(reference):
    random = np.random.default_rng(0)
    buffer = ObservationBuffer(make_hand(**TOOL, **FREE, **{"inputs.state.reference": reference}))
    links = [random_matrix(random) for _ in range(6)]
    tools = [link @ TOOL_MATRIX for link in links]
    for step, link in enumerate(links):
        buffer.poses["hand"].jumps = ()  # the readings are far apart
        receive(buffer, START + step * PERIOD, as_pose(link))
        seen = buffer.snapshot(START + step * PERIOD, starts_episode=step == 2).vectors["state"]
    origin = {"absolute": np.eye(4), "start": tools[2]}.get(reference, tools[-1])
    expected = [as_nine(step_to(origin, tool, reference != "relative_base")) for tool in tools[-2:]]
    np.testing.assert_allclose(seen[:, :9], expected, atol=1e-9)


def test_an_arm_is_seen_from_another_arms_newest_pose():
    random = np.random.default_rng(1)
    bases = {name: random_matrix(random) for name in ("hand", "other")}
    changes = {"inputs.state.reference": "relative", "inputs.state.relative_to": "other", "poses.other.topic": "other"}
    for name, base in bases.items():
        changes[f"poses.{name}.base_xyz"] = base[:3, 3].tolist()
        changes[f"poses.{name}.base_rpy"] = Rotation.from_matrix(base[:3, :3]).as_euler("xyz").tolist()
    buffer = ObservationBuffer(make_hand(**TOOL, **changes))
    own, other = [random_matrix(random) for _ in range(2)], [random_matrix(random) for _ in range(2)]
    buffer.poses["hand"].jumps = buffer.poses["other"].jumps = ()  # the readings are far apart
    for step in range(2):
        now = START + step * PERIOD
        receive(buffer, now, as_pose(own[step]))
        buffer.add_pose("other", now, "other_base", as_pose(other[step]), now)
    expected = [as_nine(np.linalg.inv(bases["other"] @ other[1]) @ bases["hand"] @ link @ TOOL_MATRIX) for link in own]
    np.testing.assert_allclose(buffer.snapshot(now).vectors["state"][:, :9], expected, atol=1e-9)


def test_a_quaternion_takes_the_sign_that_it_had_in_training():
    spec = pose_spec(state=([-0.1, -1, -0.1, -0.1], [0.1, -0.9, 0.1, 0.1]))
    buffer = ObservationBuffer(make_hand(spec, **{"inputs.state.parts": ["hand.quaternion_wxyz"]}))
    receive(buffer, START)
    np.testing.assert_allclose(buffer.snapshot(START).vectors["state"], [[0, -1, 0, 0]] * 2)


@pytest.mark.parametrize(
    ("pose", "frame_id", "words"),
    [
        ([0.4, 0, 0.3, 0, 0, 0, 0], "base", "a quaternion of length 0;"),
        ([0.4, 0, 0.3, 1, 0, 0, 1], "base", "a quaternion of length 1.41;"),
        (STILL, "world", "changed its frame_id from 'base' to 'world'"),
    ],
)
def test_one_unsound_reading_is_a_problem_for_a_second(pose, frame_id, words):
    buffer = ObservationBuffer(make_hand())
    receive(buffer, START)
    receive(buffer, START + TICK, pose, frame_id)
    assert words in buffer.problems(START + TICK)[0]
    for tick in range(2, 110):
        receive(buffer, START + tick * TICK)
        assert tick > 100 or buffer.problems(START + tick * TICK)
    assert buffer.problems(START + tick * TICK) == [] and buffer.poses["hand"].frame_id == "base"


def test_a_new_frame_is_taken_only_by_a_new_episode():
    buffer = ObservationBuffer(make_hand())
    receive(buffer, START)
    receive(buffer, START + TICK, frame_id="/base")
    assert buffer.problems(START + TICK) == []
    receive(buffer, START + 9 * SECOND, frame_id="world")
    assert "changed its frame_id" in buffer.problems(START + 9 * SECOND)[0]
    buffer.clear()
    receive(buffer, START + 9 * SECOND + TICK, frame_id="world")
    assert buffer.problems(START + 9 * SECOND + TICK) == [] and buffer.poses["hand"].frame_id == "world"


@pytest.mark.parametrize("column", [0, 6])
def test_a_pose_that_is_not_finite_is_never_observed(column):
    buffer = ObservationBuffer(make_hand(action_parts=PARTS))
    receive(buffer, START)
    receive(buffer, START + TICK, np.where(np.arange(7) == column, math.nan, STILL))
    assert buffer.take_not_finite() == "pose (pose hand) sent NaN or infinity"
    assert buffer.newest_stamp() is None and np.isnan(buffer.positions()[1:]).all()


def test_efforts_may_come_alone_on_a_topic_of_their_own():
    changes = {"joints": ["elbow", "finger"], "inputs.state.parts": ["elbow.effort", "finger.effort"]}
    buffer = ObservationBuffer(make_hand(pose_spec(state=2), **changes))
    receive(buffer, START)
    buffer.add_joints("torques", START, ["elbow", "finger"], [], START)
    buffer.add_rates("torques", START, ["elbow", "finger"], {"effort": [2, 3]}, START)
    assert buffer.problems(START) == [] and buffer.drops == 0
    assert buffer.snapshot(START).vectors["state"][-1].tolist() == [2, 3]


def test_a_gripper_may_be_read_in_other_units_than_it_is_commanded_in():
    """As crisp_gym's is: 1 commands it open, and it then reads 0."""
    changes = {"per_joint.finger.scale": 20, "per_joint.finger.input_scale": -20, "per_joint.finger.input_offset": 1}
    changes |= {"inputs.state.parts": ["finger", "finger.velocity"]}
    robot = make_hand(pose_spec(state=([0, -1], [0.4, 1])), **changes)
    buffer = ObservationBuffer(robot)
    receive(buffer, START)
    buffer.add_rates("joint_states", START, ["finger"], {"velocity": [0.01]}, START)
    snapshot = buffer.snapshot(START)
    assert snapshot.vectors["state"][-1] == pytest.approx([0.2, -0.2])
    origin, action = Origin(snapshot.observed, snapshot.observed), np.array([[*as_nine(as_matrix(STILL)), 0.8]])
    assert ActionSpace(robot).decode(action, origin)[0, 0] == pytest.approx(0.04)
    stepping = make_hand(robot.spec, **changes, **{"per_joint.finger.action_reference": "delta"})
    assert Start(stepping).joints["finger"] == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("pose", "size"), [([0.4, 0.05, 0.3, 1, 0, 0, 0], "0.05"), ([0.4, 0, 0.3, 0.8, 0.6, 0, 0], "1.29")]
)
def test_a_pose_that_jumps_is_not_used_and_is_a_problem_if_it_keeps_on(pose, size):
    buffer = ObservationBuffer(make_hand())
    for tick in range(30):
        receive(buffer, now := START + tick * TICK, pose if tick % 10 == 5 else STILL)
        assert buffer.positions()[1:].tolist() == list(STILL) and bool(buffer.problems(now)) == (tick > 25)
    assert f"jumps by {size}; look for a second publisher" in buffer.problems(now)[0]
