"""Configs with poses and parts, and what `dpa init` proposes."""

import numpy as np
import pytest
from pose_robots import NO_FINGER, PARTS, make_hand, pose_spec
from robots import ROOT, arm_spec, make_arm

from dpa_ros.config.config_file import read_config
from dpa_ros.config.fields import parse
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput

STROKE = {"per_joint.finger.min": 0, "per_joint.finger.max": 0.04}


def test_only_the_joints_that_an_action_moves_are_commanded():
    robot = make_hand(
        pose_spec(state=2), joints=["elbow", "finger"], **{"inputs.state.parts": ["elbow.effort", "finger"]}
    )
    assert robot.settings.joints == ("finger",) and set(robot.read_joints) == {"elbow", "finger"}
    assert robot.pose_columns("hand") == list(range(1, 8)) and robot.limits.grips.all()
    assert [(item.pose, item.joints) for item in robot.controllers] == [("hand", ()), ("", ("finger",))]


def test_no_joints_are_needed_where_none_is_used():
    robot = make_hand(pose_spec(9, state=9), **NO_FINGER, action_parts=PARTS[:2], **{"inputs.state.parts": PARTS[:2]})
    assert robot.read_joints == () and robot.limits is None and robot.is_limited
    assert make_arm(joints=[], action_space="other", **{"inputs.state.topic": "state"}).action_parts == ()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"action_reference": None}, "on a guess; state action_reference"),
        ({"action_parts": None}, "needs action_parts"),
        ({"action_space": "end_effector_delta"}, "are not absolute"),
        ({"action_space": "joint_position"}, "names a pose, but action_space is joint_position"),
        ({"action_space": "other"}, "never sent"),
        (
            {"action_parts": ["hand.position", "hand.rotation_vector", "finger"]},
            r"7 values \(hand.position 3, .*has 10",
        ),
        ({"action_parts": ["hand.position", "hand.rotation6d", "finger"]}, "did you mean 'rotation_6d'"),
        ({"action_parts": ["hand.position", "hand.quaternion", "finger"]}, "quaternion_xyzw, quaternion_wxyz"),
        ({"action_parts": ["hand", "finger"]}, "after `hand.` write position"),
        ({"action_parts": ["hnd.position"]}, "did you mean 'hand'"),
        ({"action_parts": [*PARTS[:2], "finger.effort"]}, "only poses and joints' positions"),
        ({"action_parts": ["hand.position", "hand.euler_fixed_xyz", "hand.rotation_vector", "finger"]}, "twice"),
        ({"action_scale": 0.05}, "not absolute"),
        ({"action_reference": "delta", "action_scale": [0.05, 0.5]}, "each of the 3 parts"),
        ({"action_reference": "delta", "action_scale": [0.05, 0.5, 1]}, "must be 1 for hand.rotation_6d"),
        ({"poses.hand.topic": ""}, "poses.hand needs a topic"),
        ({"poses.hand.tool_xyz": [0, 0.1]}, "a list of 3 numbers"),
        ({"poses.hand.tool_xyz": [0, 0, "inf"]}, "finite"),
        ({"poses.hand.min": [0, 0, 1], "poses.hand.max": [1, 1, 0]}, "no room"),
        ({"wrenches.finger.topic": "wrench"}, "shares its name"),
        ({"inputs.state.topic": "state"}, "both parts and a topic"),
        ({"inputs.state.delay": 0.1}, "give it to the pose"),
        ({"inputs.state.relative_to": "hand"}, "set its reference"),
        ({"inputs.state.relative_to": "left", "inputs.state.reference": "relative"}, "the poses are hand"),
        ({"controllers.arm.type": None, "controllers.arm.topic": None}, "'hand' goes to 0 controllers"),
        ({"controllers.arm.pose": "left"}, "the poses in action_parts are hand"),
        ({"controllers.arm.effort": 5}, "for `type: gripper_action`"),
        ({"controllers.arm.type": None}, "give exactly one `type: pose` and `pose: hand`"),
        ({"controllers.gripper.threshold": 0.02}, "per_joint.finger.min and max; set both"),
        (STROKE | {"controllers.gripper.threshold": 0.5}, "is 0.5, but finger moves from 0 to 0.04"),
        (STROKE | {"controllers.gripper.threshold": "-inf"}, "put it between them"),
        ({"poses.hand.tool_xyz": [0, 0, 103.4]}, "tool_xyz is in metres, and 103.4 is too many"),
        ({"poses.hand.base_xyz": [0, -800, 0]}, "base_xyz is in metres, and -800"),
        ({"poses.hand.tool_rpy": [0, 0, -45]}, "tool_rpy is in radians"),
        ({"poses.hand.base_rpy": [0, 0, 180]}, "base_rpy is in radians"),
        ({"poses.hand.topic": "target"}, "poses.hand and controllers.arm both have the topic target"),
        ({"per_joint.finger.input_offset": 1}, "goes with an input_scale"),
        ({"max_speed": 0.05}, "does not limit hand; set poses.hand.max_speed"),
        ({"max_acceleration": 0.5}, "set poses.hand.max_acceleration"),
        ({"max_first_move": 0.02}, "set poses.hand.max_first_move"),
        ({"max_tracking_error": 0.05}, "set poses.hand.max_tracking_error"),
    ],
)
def test_mistakes_are_named(changes, reason):
    with pytest.raises(InputError, match=reason):
        make_hand(**changes)


def test_a_common_limit_beside_a_pose_is_refused_only_if_it_binds_nothing_and_the_pose_is_freer(caplog):
    make_hand(max_speed=0.3, max_first_move=0.05, **{"poses.hand.max_first_move": 0.05})
    make_hand(**{"poses.hand.max_speed": 2})
    assert not caplog.text
    make_hand(max_speed=0.05, **{"controllers.gripper.type": "stream"})
    assert "max_speed (0.05) is for joints, and does not limit hand" in caplog.text


@pytest.mark.parametrize("copied", ["poses.other", "controllers.second", "controllers.thumb"])
def test_a_topic_that_was_copied_from_the_first_arm_is_refused(copied):
    first = {"poses.other": "pose", "controllers.second": "target", "controllers.thumb": "gripper_cmd"}
    changes = {f"{where}.topic": topic if where == copied else f"other/{topic}" for where, topic in first.items()}
    changes |= {"controllers.second.type": "pose", "controllers.second.pose": "other", "controllers.arm.pose": "hand"}
    changes |= {"controllers.thumb.type": "gripper_action", "controllers.thumb.joints": ["thumb"]}
    parts = [*PARTS, "other.position", "thumb"]
    with pytest.raises(InputError, match=f"and {copied} both have the topic {first[copied]}"):
        make_hand(pose_spec(14), action_parts=parts, joints=["finger", "thumb"], **changes)


def test_a_urdf_that_leaves_a_gripper_unbounded_gives_a_threshold_nothing_to_choose(tmp_path):
    (tmp_path / "a.urdf").write_text('<robot name="a"><joint name="finger" type="continuous"/></robot>')
    with pytest.raises(InputError, match="min and max; set both"):
        make_hand(urdf=str(tmp_path / "a.urdf"), **{"controllers.gripper.threshold": 0.02})


def test_a_scale_for_a_gripper_that_stays_absolute_among_deltas_is_not_ignored():
    wiring = {"controllers.arm.topic": "arm", "controllers.hand.topic": "hand"}
    wiring |= {"controllers.hand.type": "gripper_action", "controllers.hand.joints": ["gripper"]}
    with pytest.raises(InputError, match="must be 1 for gripper"):
        make_arm(action_space="joint_delta", action_reference="delta", action_scale=[0.1, 0.1, 0.04], **wiring)


def test_the_example_fits_its_checkpoint():
    sizes = pose_spec(**{"observation.state": 10})
    spec = arm_spec(inputs=(*sizes.inputs, ImageInput("observation.images.wrist", (32, 32))), action=sizes.action)
    robot = RobotConfig(parse(NodeSettings, read_config(ROOT / "config" / "example_hand.yaml")), spec)
    assert [item.type for item in robot.controllers] == ["pose", "gripper_action"]
    assert np.isfinite([robot.pose_limits["hand"].low, robot.pose_limits["hand"].high]).all()


def test_a_box_may_be_open_on_some_sides(tmp_path):
    (tmp_path / "a.yaml").write_text("poses: {hand: {min: [-.inf, -.INF, 0.05], max: [1, .inf, inf]}}")
    hand = parse(NodeSettings, read_config(tmp_path / "a.yaml")).poses["hand"]
    assert (hand.min, hand.max) == ((-np.inf, -np.inf, 0.05), (1, np.inf, np.inf))
