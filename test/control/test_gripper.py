"""Which goals a gripper's action server is sent."""

from dataclasses import replace

import numpy as np
import pytest
from pose_world import OPEN, PoseWorld, Reaching
from pytest import approx
from robots import Scripted
from world import World

from dpa_ros.control.outputs.publisher import ControllerInfo, Goal
from dpa_ros.control.status import State
from dpa_ros.spec import ActionSpec
from dpa_ros.util.clock import MILLISECOND

STRICT_HAND = {"poses.hand.max_tracking_error": 0.005, "poses.hand.max_first_move": 0.005}
STEPS = {"per_joint.finger.action_reference": "delta"}


def goals(world):
    return [goal for _, goal in world.gripper.goals]


def asked(world, *fingers):
    for world.policy.finger in fingers:
        world.run(0.5)
    return world


@pytest.mark.parametrize("limits", [{}, {"per_joint.finger.min": -np.inf}], ids=["limits", "training range"])
def test_a_goal_is_sent_only_for_a_real_change_and_never_for_a_place_in_between(limits):
    world = asked(PoseWorld(replan_steps=3, **limits), 0.04, 0.0405, 0.0395, 0.01, 0.011, 0.2)
    assert goals(world) == approx([0.04, 0.01, OPEN])


@pytest.mark.parametrize("bounds", [(), ((-1.0,) * 7 + (0.0,), (1.0,) * 7 + (OPEN,))], ids=["no range", "range"])
def test_a_gripper_with_no_limits_closes_though_its_actions_are_not_normalised(bounds):
    policy = Reaching()
    policy.spec = replace(policy.spec, action=ActionSpec((1.0,) * 8, (0.0,) * 8, *bounds))
    world = PoseWorld(policy, replan_steps=3, **{"per_joint.finger.min": -np.inf})
    assert goals(asked(world, 0.04, 0.01)) == approx([0.04, 0.01])


def test_a_real_change_is_measured_in_scaled_steps():
    policy = Reaching()
    policy.spec = replace(policy.spec, action=ActionSpec((1.0,) * 8, (0.0,) * 8, (-1.0,) * 8, (1.0,) * 8))
    world = PoseWorld(policy, action_scale=0.002, **STEPS, **{"per_joint.finger.min": -np.inf})
    assert goals(asked(world, -1, -1))[-1] == approx(0.02, abs=0.003)


def test_a_threshold_chooses_between_the_limits():
    world = asked(PoseWorld(replan_steps=3, **{"controllers.gripper.threshold": 0.03}), 0.031, 0.07, 0.029, 0.01)
    assert goals(world) == [OPEN, 0] and not world.supervisor.status.clamps


def test_goals_are_spaced_but_none_waits_for_the_answer_to_the_last():
    policy = Reaching((0, 0, 0), (0, 0, 0))
    policy.tamper = lambda rows: rows + np.outer(policy.random.uniform(-0.04, 0.04, len(rows)), np.eye(8)[7])
    world = PoseWorld(policy, rate=30, seam="drop").run(1)
    assert np.diff([time for time, _ in world.gripper.goals]).min() == 100 * MILLISECOND
    world.gripper.answer, count = Goal.AWAITED, len(goals(world))
    assert len(goals(world.run(1))) >= count + 7 and world.supervisor.state is State.RUNNING


def test_steps_go_on_from_the_grip_after_a_change_of_limits():
    world = PoseWorld(replan_steps=3, **STEPS)
    world.gripper.controller.held = 0.03
    count = len(goals(asked(world, -0.01, -0.01, 0, 0)))
    assert goals(world.change(**{"poses.hand.max_speed": 0.1}).run(2))[count:] == approx([0], abs=1e-6)


def test_a_gripper_that_stalls_on_its_load_runs_on_and_keeps_its_grip_through_a_stop():
    world = PoseWorld(Reaching((0, 0, 0), (0, 0, 0)), max_tracking_error=0.005, max_first_move=0.005, **STRICT_HAND)
    world.gripper.controller.held = 0.03
    assert asked(world, 0, 0, 0).supervisor.state is State.RUNNING
    world.supervisor.deactivate()
    assert goals(world.run(1)) == [0] and world.gripper.controller.arm.positions == approx(0.03)
    world.supervisor.activate()
    assert goals(world.run(0.5)) == [0, 0]  # someone else may have moved it meanwhile


@pytest.mark.parametrize("threshold", [np.inf, 0.02])
@pytest.mark.parametrize("was_opened", [False, True])
def test_steps_go_on_from_the_grip_after_a_stop_unless_someone_has_opened_it(was_opened, threshold):
    world = PoseWorld(replan_steps=3, **STEPS, **{"controllers.gripper.threshold": threshold})
    gripper = world.gripper.controller
    gripper.held = 0.03
    assert goals(asked(world, -0.01, -0.01, 0, 0))[-1] == approx(0, abs=1e-6)
    world.joints(names=["finger"], positions=[np.nan])
    assert "NaN" in world.run(0.1).cause
    if was_opened:
        gripper.receive([OPEN])
    count = len(goals(world.run(1.5)))
    assert not world.supervisor.resume()
    assert goals(world.run(1))[count:] == approx([OPEN if was_opened else 0], abs=1e-6)


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_steps_go_on_from_the_grip_of_a_joint_controller_too(kind):
    policy = Scripted()
    policy.tamper = lambda rows: 0 * rows + np.float32([0.01, 0.01, policy.speed])
    own = {"per_joint.gripper.grips": True, "per_joint.gripper.min": 0, "per_joint.gripper.action_reference": "delta"}
    world = World(policy, kind=kind, start=(0, 0, 0.9), action_reference="delta", **own)
    move = world.arm.move

    def hold_an_object(*arguments):
        move(*arguments)
        world.arm.positions[2] = max(world.arm.positions[2], 0.8)

    world.arm.move, policy.speed = hold_an_object, -0.08
    world.run(2).supervisor.deactivate()
    policy.speed = 0
    world.run(1).supervisor.activate()
    assert world.run(1).supervisor.state is State.RUNNING and world.controller.command[2] == approx(0, abs=1e-6)


def test_nothing_moves_until_the_server_is_there():
    world = PoseWorld()
    world.gripper.info = ControllerInfo()
    assert "no gripper's action server is at gripper/gripper_cmd" in world.run(0.5).supervisor.status.waiting_for
    assert not world.sent_poses and not goals(world)
    world.gripper.info = ControllerInfo(listens=True)
    assert goals(world.run(0.5)) and world.sent_poses


@pytest.mark.parametrize(
    ("info", "words"),
    [
        (ControllerInfo(), "has gone"),
        (ControllerInfo(listens=True, goal=Goal.REJECTED), "rejected a goal (the last was 0.04)"),
        (ControllerInfo(listens=True, goal=Goal.OVERDUE), "does not answer"),
    ],
)
def test_trouble_with_the_server_brakes_the_arm_and_can_be_resumed_from(info, words):
    world = PoseWorld().run(1)
    world.gripper.info = info
    assert f"gripper/gripper_cmd {words}" in world.run(0.7).cause and world.is_resting
    world.gripper.info = ControllerInfo(listens=True, goal=info.goal)
    assert not world.supervisor.resume() and world.run(0.5).supervisor.state is State.RUNNING


@pytest.mark.parametrize("shadow", [False, True])
def test_a_gripper_that_is_sent_to_its_limit_at_once_is_not_said_to_be_held_back(shadow):
    world = PoseWorld(Reaching((0, 0, 0), (0, 0, 0)), shadow=shadow, **{"per_joint.finger.max": 0.8})
    assert not asked(world, *[0.8] * 6).supervisor.status.clamps
    assert asked(world, *[0.9] * 4).events[-1].clamped == "finger" and world.supervisor.status.clamps


@pytest.mark.parametrize("preempts", [True, False])
def test_a_server_that_does_not_preempt_gets_one_goal_at_a_time(preempts):
    world, counts = PoseWorld(replan_steps=1), []
    gripper = world.gripper.controller
    gripper.preempts, gripper.speed = preempts, OPEN

    def tell():
        world.policy.finger = OPEN * (world.now // (150 * MILLISECOND) % 2)
        counts.append(len(gripper.goals))
        world.gripper.info = replace(world.gripper.info, open_goals=counts[-1])

    world.run(6, tell)
    assert max(counts) <= 2 and max(counts[300:]) == 1 and (len(goals(world)) > 20) == preempts


@pytest.mark.parametrize("has_moved", [True, False])
def test_an_aborted_goal_that_moved_nothing_is_told(has_moved, caplog):
    world = PoseWorld(replan_steps=3)
    world.gripper.controller.held = 0.03 if has_moved else OPEN / 2
    asked(world, 0, 0).gripper.info = ControllerInfo(listens=True, goal=Goal.ABORTED)
    assert world.run(0.5).supervisor.state is State.RUNNING
    assert caplog.text.count("aborted the goal 0 and did not move") == (not has_moved)
