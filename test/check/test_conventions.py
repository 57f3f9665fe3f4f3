"""What `dpa check` says of a pose policy's conventions."""

import numpy as np
import pytest
from pose_robots import make_hand, pose_spec
from robots import START

from dpa_ros.check import inputs, motion
from dpa_ros.check.motion import pace
from dpa_ros.observe.buffer import ObservationBuffer

MEASURED = np.array([0.04, 0.4, 0, 0.3, 1, 0, 0, 0])
STILL = {"absolute": [0.4, 0, 0.3, 1, 0, 0, 0, -1, 0, 0.04], "relative": [0, 0, 0, 1, 0, 0, 0, 1, 0, 0.04]}


def report(found):
    return "\n".join(map(str, found))


def trained(reference):
    still = np.array(STILL[reference])
    return pose_spec((still - 0.1, still + 0.1), state=(still - 0.1, still + 0.1)), [np.tile(still, (15, 1))]


@pytest.mark.parametrize("stated", ["absolute", "relative", "delta"])
@pytest.mark.parametrize("truth", STILL)
def test_absolute_actions_are_told_from_steps(truth, stated):
    spec, chunks = trained(truth)
    text = report(motion.actions(make_hand(spec, action_reference=stated), MEASURED, chunks))
    is_right = (truth == "absolute") == (stated == "absolute")
    assert text.startswith("ok" if is_right else "warn actions: to stay where it is, hand.position[0] is")


def test_parts_in_the_wrong_order_give_no_rotation():
    robot = make_hand(action_parts=["hand.rotation_6d", "hand.position", "finger"])
    text = report(motion.actions(robot, MEASURED, trained("absolute")[1]))
    assert text.startswith("FAIL actions: the values taken for hand.rotation_6d are no rotation")


def test_a_live_value_outside_training_is_named_by_its_part():
    text = report(inputs.training_ranges(make_hand(trained("relative")[0]), {"state": [STILL["absolute"]]}))
    assert "hand.rotation_6d[4] is -1, where training saw 0.9 to 1.1; check its parts" in text


def test_millimetres_and_arms_with_no_calibration_are_named():
    changes = {"poses.other.topic": "other", "inputs.state.relative_to": "other", "inputs.state.reference": "relative"}
    for more, count in (({}, 2), ({"poses.other.base_xyz": [0, 1, 0]}, 1)):
        buffer = ObservationBuffer(robot := make_hand(**changes, **more))
        buffer.add_pose("hand", START, "left", [400, 0, 300, 1, 0, 0, 0], START)
        buffer.add_pose("other", START, "right", MEASURED[1:], START)
        found = list(inputs.live_poses(robot, buffer))
        assert len(found) == count and "it is 500 from its base" in found[0].text
        assert count == 1 or "set poses.other.base_xyz" in found[1].text


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ([0.04, 0.43, 0, 0.3, -1, 0, 0, 0], "ok   first move: at most 0, and 0.03 m and 0 rad for hand"),
        ([0.04, 0.6, 0, 0.3, 1, 0, 0, 0], "FAIL first move: the first action would move hand"),
        ([0.04, 0.4, 0, 0.3, 0, 0, 0, 1], "FAIL first move: the first action would turn hand by 3.14"),
    ],
)
def test_the_first_move_is_a_distance_and_an_angle(target, expected):
    assert str(motion.first_move(make_hand(), MEASURED, np.array(target))).startswith(expected)


def test_a_pose_with_no_box_or_too_fast_a_policy_is_named():
    assert "hand has no closed workspace box" in report(motion.limits(make_hand()))
    rows, halves = np.tile(MEASURED, (15, 1)), 0.1 * np.arange(15)
    assert report(pace(make_hand(), [rows])).startswith("ok")
    rows[:, 4], rows[:, 5] = np.cos(halves), np.sin(halves)
    (finding,) = pace(make_hand(), [rows])
    assert "asks hand for 2," in finding.text and finding.text.endswith("poses.hand.max_angular_speed to 2.5")


@pytest.mark.parametrize(("kind", "level"), [("gripper_action", "ok"), ("stream", "warn")])
def test_a_gripper_that_snaps_shut_is_slowed_only_if_its_speed_is_ours_to_limit(kind, level):
    rows = np.tile(MEASURED, (15, 1))
    rows[7:, 0] = 0.8
    assert report(pace(make_hand(**{"controllers.gripper.type": kind}), [rows])).startswith(level)
