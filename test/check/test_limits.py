"""What `dpa check` says of the limits, and of a policy that they will slow."""

import math

import numpy as np
import pytest
from robots import JOINTS, make_arm

from dpa_ros.check import motion
from dpa_ros.check.motion import pace

BOUNDED = {f"per_joint.{joint}.{end}": value for joint in JOINTS for end, value in (("min", -9), ("max", 9))}


def chunk(elbow, shoulder=0):
    return np.column_stack(np.broadcast_arrays(shoulder, elbow, 0))


def report(found):
    return "\n".join(map(str, found))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["ok   limits: every joint has position, speed, acceleration and jerk limits"]),
        ({"per_joint.elbow.max": math.inf}, ["no position limits for elbow;"]),
        ({"per_joint.elbow.max": math.inf, "per_joint.elbow.continuous": True}, ["but for the position"]),
        ({"max_speed": math.inf}, ["no speed limits for shoulder, elbow", "no acceleration limits", "no jerk limits"]),
        ({"per_joint.elbow.max_speed": math.inf, "max_acceleration": 5}, ["no speed limits for elbow;"]),
        ({"per_joint.gripper.max_jerk": math.inf}, ["no jerk limits for gripper;"]),
    ],
)
def test_an_infinite_limit_is_no_limit(changes, expected):
    for finding, words in zip(motion.limits(make_arm(**BOUNDED | changes)), expected, strict=True):
        assert words in str(finding)


def test_a_policy_that_is_too_fast_is_named_with_a_speed_that_fits():
    chunks = [chunk(0 * np.arange(15)), chunk(-0.15 * np.arange(15), 0.11 * np.arange(15))]
    (finding,) = pace(make_arm(), chunks)
    assert finding.level == "warn" and "asks elbow for 1.5, and its max_speed is 1," in finding.text
    assert finding.text.endswith("per_joint.elbow.max_speed to 1.9; also slowed: shoulder")
    assert report(pace(make_arm(max_speed=1.9), chunks)).startswith("ok   pace")


def test_a_policy_that_turns_too_sharply_is_named_with_an_acceleration_that_fits():
    (finding,) = pace(make_arm(), [chunk(0.08 * np.abs(np.arange(15) - 7))])
    assert "asks elbow for 16, and its max_acceleration is 8," in finding.text and finding.text.endswith("to 20")


def test_noise_and_a_wrap_are_not_taken_for_speed():
    noisy = chunk(0.005 * (-1) ** np.arange(15))
    assert report(pace(make_arm(rate=50), [noisy])).startswith("ok")
    wrapping = chunk((3 + 0.05 * np.arange(15) + np.pi) % (2 * np.pi) - np.pi)
    assert report(pace(make_arm(**{"per_joint.elbow.continuous": True}), [wrapping])).startswith("ok")
    assert report(pace(make_arm(), [wrapping])).startswith("warn")


@pytest.mark.parametrize(("rows", "count"), [(1, 0), (2, 1), (3, 1)])
def test_a_short_chunk_is_judged_as_far_as_it_goes(rows, count):
    assert report(pace(make_arm(), [chunk(np.arange(rows))])).count("max_speed is 1") == count
