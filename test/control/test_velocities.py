"""A mobile base's velocities beside an arm's positions, and an arm that is driven by velocities."""

import numpy as np
import pytest
from pytest import approx
from robots import JOINTS, MOBILE, Mobile, Scripted, driving, make_arm
from world import World

from dpa_ros.control.status import Cause, State
from dpa_ros.errors import InputError
from dpa_ros.mock.controllers import VelocityController
from dpa_ros.util.clock import MILLISECOND, SECOND


@pytest.mark.parametrize(
    ("changes", "pace"),
    [({}, 1), ({"speed": 0.25}, 0.25), ({"per_joint.x.max_speed": 0.1}, 0.49), ({"max_speed": 0.2}, 0.49)],
)
def test_the_base_and_the_arm_share_one_pace(changes, pace):
    robot = Mobile(**changes).run(4)
    assert robot.supervisor.state is State.RUNNING, robot.cause
    assert np.array(robot.base[-200:]) == approx(np.tile([0.2 * pace, -0.4 * pace], (200, 1)), rel=0.05)
    assert np.sum(robot.base, axis=0) * 0.01 == approx(robot.arm[-1][0] * np.array([2, -4]), rel=0.03)
    robot.assert_within_limits()


def test_a_velocity_takes_its_joints_scale():
    robot = Mobile(driving((0.2, 45)), **{"per_joint.theta.scale": 57.29578}).run(1.5)
    assert robot.base[-1] == approx([0.2, np.pi / 4], rel=0.01)


@pytest.mark.parametrize("changes", [{"seam": "drop"}, {"seam": "replace"}, {"actuator_delay": 0.3}])
def test_velocities_that_are_past_are_not_made_up_for(changes):
    policy = driving()
    robot = Mobile(policy, 300 * MILLISECOND, **changes).run(4)
    assert np.array(robot.base[50:])[:, 0].min() > 0.1 and np.max(robot.base) < 0.22


def test_the_base_rests_while_it_waits_for_inference():
    robot = Mobile(delay=2 * SECOND).run(8)
    moving = np.array(robot.base)[:, 0]
    assert robot.cause == "" and (moving == 0).sum() > 200 and (moving > 0.19).sum() > 150 and moving.min() > -0.01
    robot.assert_within_limits()


def fail(robot):
    robot.policy.predict = lambda *_, **__: np.full((15, 3), np.nan)


ENDS = {
    "pause": lambda robot: robot.supervisor.pause(),
    "end": lambda robot: robot.supervisor.end(),
    "deactivate": lambda robot: robot.supervisor.deactivate(),
    "shadow": lambda robot: robot.change(shadow=True),
    "camera": lambda robot: setattr(robot, "camera_on", False),
    "policy": fail,
}


@pytest.mark.parametrize("end", ENDS.values(), ids=ENDS)
def test_every_stop_brakes_the_base_to_zero(end):
    robot = Mobile().run(1)
    assert robot.base[-1].all()
    end(robot)
    count = len(robot.run(1.5).base)
    assert not np.any(robot.base[-5:]) and len(robot.run(0.5).base) == count
    robot.assert_within_limits()


def test_a_resume_sets_out_from_rest():
    robot = Mobile().run(2)
    robot.supervisor.pause()
    assert robot.run(1).supervisor.resume() == ""
    assert robot.run(1.5).base[-1] == approx([0.2, -0.4], rel=0.01) and np.array(robot.base)[:, 0].min() >= 0
    robot.assert_within_limits()


def test_a_simulation_that_starts_again_gets_a_zero():
    robot = Mobile(use_sim_time=True).run(1)
    robot.now -= 100 * SECOND
    robot.supervisor.update()
    assert robot.base[-2].all() and not robot.base[-1].any()


def constant(velocity):
    policy = Scripted()
    policy.tamper = lambda rows: np.full_like(rows, velocity)
    return policy


def velocity_world(kind, **changes):
    world = World(constant(0.3), kind=kind, action_space="joint_velocity", **changes)
    if kind == "stream":
        world.controller = VelocityController(world.arm, world.now)
        world.controller.activate()
    return world


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_joint_velocity_policy_keeps_to_the_position_limits(kind):
    world = velocity_world(kind, start=(0, 0.2, 0), **{"per_joint.elbow.max": 0.5}).run(3)
    assert world.cause == "" and np.max(world.commands, axis=0) == approx([0.85, 0.5, 0.85], abs=0.03)
    assert max(world.peaks(5)[:2]) <= 1.001 and np.max(world.commands, axis=0)[1] == approx(0.5, abs=0.002)


def test_a_joint_that_is_sent_velocities_is_tracked_if_it_has_limits():
    world = velocity_world("stream", **{f"per_joint.{joint}.max": 3 for joint in JOINTS})
    world.arm.blocked = True
    assert world.run(3).supervisor.status.stop.cause is Cause.TRACKING and world.tracking_error() <= 0.3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"controllers.base.joints": ["theta"], "controllers.arm.type": "trajectory"}, r"\[x, theta\]"),
        ({"action_parts": ["elbow", "x", "theta.velocity"]}, r"\[x, theta\]"),
        ({"controllers.base.type": "stream", "controllers.base.joints": ["x"]}, "position of elbow among velocities"),
        ({"per_joint.x.max": 0.3}, "`max_speed` bounds each velocity"),
        ({"per_joint.x.start": 0.3}, "per_joint.x.start would do nothing"),
        ({"per_joint.x.offset": 0.3}, "its action is a velocity"),
        ({"action_space": "joint_velocity", "action_parts": ["elbow", "x", "theta"]}, "names no velocity"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        make_arm(driving().spec, **MOBILE | changes)


@pytest.mark.parametrize("at", [1.5, 1.62])
def test_a_base_that_drove_on_while_the_node_stalled_does_not_back_up(at):
    robot = Mobile(delay=50 * MILLISECOND).run(at)
    count, robot.now = len(robot.base), robot.now + 300 * MILLISECOND
    assert np.array(robot.run(2).base[count:])[:, 0] == approx(0.2, abs=0.04)
