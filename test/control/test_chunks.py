"""What reaches a controller: legal chunks, continuous seams, and limits."""

import itertools

import numpy as np
import pytest
from factories import random_model, small_pusht_spec
from robots import JOINTS, PERIOD, START, Bench, Scripted, arm_spec, make_arm
from world import Wandering, World

from dpa_ros.check.motion import units_problem
from dpa_ros.control.status import State
from dpa_ros.policy import Policy
from dpa_ros.pusht.evaluate.delay_study import play_delayed
from dpa_ros.spec import ActionSpec
from dpa_ros.util.clock import MILLISECOND

UNLIMITED = {"max_speed": np.inf, "max_tracking_error": np.inf}


@pytest.mark.parametrize("changes", [{}, UNLIMITED], ids=["limited", "unlimited"])
def test_on_action_chunk_point_i_is_due_i_plus_one_periods_after_the_observation(changes):
    bench = Bench(Scripted(speed=0.05), ramp_time=0, **changes).run(1.2)
    first, second = bench.publisher.commands
    assert (first.stamp, second.stamp) == (START + 10 * MILLISECOND, bench.sent[1].stamp)
    np.testing.assert_allclose(second.offsets[:-1], PERIOD * np.arange(1, 15), atol=MILLISECOND)
    np.testing.assert_allclose(first.offsets, PERIOD * np.arange(1, 16), atol=0 if changes else PERIOD / 2)
    np.testing.assert_allclose(first.positions[1:, 0], 0.005 * np.arange(2, 16), atol=5e-4)


def test_expired_points_are_dropped_and_the_actuator_delay_is_taken_off():
    (command,) = Bench(delay=250 * MILLISECOND, actuator_delay=0.07, **UNLIMITED).run(0.3).publisher.commands
    assert command.offsets.tolist() == [step * PERIOD - 70 * MILLISECOND for step in range(4, 16)]


def test_with_no_speed_limit_the_position_limits_still_hold():
    bench = Bench(Scripted(speed=1), **UNLIMITED, **{"per_joint.elbow.max": 0.35}).run(0.5)
    bench.supervisor.deactivate()
    assert [command.positions[:, 1].max() for command in bench.publisher.commands] == [0.35] * 3
    assert bench.supervisor.status.clamps == 5


@pytest.mark.parametrize(
    "options",
    [{}, {"has_state": False, "tells": False}, {"controllers.arm.lead_in": False, "from_desired_state": True}],
)
def test_every_point_has_an_acceleration_and_no_segment_is_short(options):
    world = World(Wandering(0), 10 * MILLISECOND, replan_steps=1, **options).run(3)
    assert len(world.messages) > 20 and world.supervisor.state is State.RUNNING
    for command in world.messages:
        assert command.accelerations.shape == command.positions.shape
        assert np.diff(command.offsets).min() >= 10 * MILLISECOND and command.offsets[0] >= 0


def test_if_the_node_dies_the_arm_stops_at_the_chunks_end():
    world = World(Scripted(speed=0.1)).run(0.2)
    world.think = lambda: None
    assert world.run(2).is_resting
    np.testing.assert_allclose(world.controller.command, world.sent[0].rows.positions[-1])


@pytest.mark.parametrize(("delay_ms", "count"), [(10, 1), (100, 1), (110, 2), (400, 4)])
def test_the_actions_that_run_during_inference_are_committed_and_the_rest_guide(delay_ms, count):
    bench = Bench(delay=delay_ms * MILLISECOND, seam="guide", **UNLIMITED).run(3)
    assert bench.policy.calls[0][1] is None and len(bench.sent) >= 3
    calls = zip(bench.policy.calls[1:], bench.policy.guides[1:], strict=True)
    for (old, new), ((_, committed), guide) in zip(itertools.pairwise(bench.sent), calls, strict=True):
        times = np.arange(new.stamp + PERIOD, old.rows.end + 1, PERIOD)
        assert len(committed) == count and len(guide) > 0
        np.testing.assert_allclose(np.vstack([committed, guide]), old.rows.linear(times))


def test_what_is_committed_is_what_the_controller_does():
    world = World(Scripted(speed=0.5), 120 * MILLISECOND, **{"per_joint.elbow.scale": 2}).run(2)
    (_, committed), stamp = world.policy.calls[1], world.sent[1].stamp
    cycles = (stamp + PERIOD * np.arange(1, len(committed) + 1) - START) // (
        2 * MILLISECOND
    ) - 2  # it commands a cycle ahead
    np.testing.assert_allclose(committed, np.array(world.commands)[cycles] * [1, 2, 1], atol=1e-3)


@pytest.mark.parametrize("changes", [{"seam": "hold"}, {"action_space": "joint_velocity"}])
def test_rows_may_be_held_and_not_guided(changes):
    bench = Bench(delay=50 * MILLISECOND, **UNLIMITED | changes).run(2)
    assert bench.policy.guides == [None] * 3
    np.testing.assert_allclose(
        bench.policy.calls[1][1], bench.sent[0].rows.approached(bench.sent[1].stamp)[None], atol=0.03
    )


def test_an_angle_that_wraps_in_training_is_not_guided():
    spec = arm_spec(action=ActionSpec((3.14,) * 3, (0.0,) * 3, low=(-3.14,) * 3, high=(3.14,) * 3))
    assert (
        Bench(Scripted(spec), seam="guide", **{"per_joint.elbow.continuous": True}).run(1).policy.guides == [None] * 2
    )


def test_the_sampler_continues_from_what_is_committed():
    policy = Policy(random_model(arm_spec()), accelerated=False, device="cpu", seed=0)
    old, new = Bench(policy, 150 * MILLISECOND, seam="hold", **UNLIMITED).run(1.1).sent
    apart = np.abs(new.rows.positions - old.rows.linear(new.rows.times)).max(axis=1)
    assert apart[:3].max() < 1e-6 and apart[3] > 1e-3


def test_chunks_that_go_different_ways_are_not_averaged():
    policy, sides = Scripted(), itertools.cycle([0.4, -0.4])
    policy.tamper = lambda actions: np.full_like(actions, next(sides))
    for command in Bench(policy, **UNLIMITED).run(4).publisher.commands:
        assert np.allclose(np.abs(command.positions), 0.4) and np.ptp(command.positions) == 0


def test_an_arm_that_lags_by_100_ms_is_never_pulled_back():
    world = World(delay=50 * MILLISECOND, lag=0.1).run(5)
    assert world.commands[-1][0] > 0.7 and np.diff(world.commands, axis=0).min() >= -1e-12


def test_a_chunk_with_no_spare_steps_is_replanned_early():
    assert (
        World(Scripted(arm_spec(horizon=8, action_steps=7)), 150 * MILLISECOND).run(5).supervisor.state is State.RUNNING
    )


@pytest.mark.parametrize("lost_at", np.arange(0.2, 0.6, 0.03).round(2))
def test_a_checkpoint_that_executes_its_whole_horizon_rides_out_a_lost_frame(lost_at):
    world = World(Scripted(arm_spec(action_steps=15), speed=0.05), 20 * MILLISECOND, rate=30).run(lost_at)
    world.camera_on = False
    world.run(0.03).camera_on = True
    assert world.run(1).supervisor.state is State.RUNNING


def test_the_speed_limit_rises_over_the_ramp_time():
    path = np.array(World(Scripted(speed=3), ramp_time=1).run(1.3).commands)[:, 0]
    started = np.flatnonzero(path)[0]
    np.testing.assert_allclose(np.diff(path)[started + np.array([100, 300, 550])] * 500, [0.15, 0.55, 0.98], atol=0.03)


def test_degrees_for_radians_are_refused():
    policy = Scripted()
    policy.tamper = np.degrees
    bench = Bench(policy)
    bench.joint_positions = np.array([0.0, 0.6, 0.0])
    assert not bench.run(1).publisher.commands
    assert "elbow from 0.6 to 35.5" in bench.cause and "per_joint.elbow.scale" in bench.cause


def test_an_arm_far_outside_its_limits_is_not_driven_into_them():
    bench = Bench(**{"per_joint.elbow.min": 1.5}).run(1)
    assert not bench.publisher.commands and "elbow is at 0, far outside its limits" in bench.cause


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, True),
        ({f"per_joint.{joint}.scale": 57.3 for joint in JOINTS}, False),
        ({"max_speed": 60}, False),
        ({"max_speed": 60, "per_joint.elbow.min": -2, "per_joint.elbow.max": 2}, True),
    ],
)
def test_a_training_range_in_degrees_shows_wrong_units(changes, warns):
    spec = arm_spec(action=ActionSpec((90.0,) * 3, (0.0,) * 3, low=(-90.0,) * 3, high=(90.0,) * 3))
    assert ("elbow" in units_problem(make_arm(spec, **changes))) == warns


def test_other_action_spaces_pass_untouched_and_are_never_held_as_joints():
    bench = Bench(Scripted(speed=50), action_space="end_effector_pose", **{"per_joint.elbow.scale": 2}).run(0.01)
    assert bench.supervisor.robot.controllers == ()
    np.testing.assert_allclose(bench.publisher.commands[0].positions[:, 1], 5 * np.arange(1, 16))
    bench.supervisor.deactivate()
    assert [command.positions.shape for command in bench.publisher.commands[1:]] == [(0, 3)] * 2


@pytest.mark.parametrize("seam", ["guide", "hold", "drop", "replace"])
def test_the_delay_study_repeats_and_sees_every_seam(seam):
    policy = Policy(random_model(small_pusht_spec()), accelerated=False, device="cpu", seed=0)
    first, second = (play_delayed(policy, 0, 0.2, max_steps=26, seam=seam) for _ in range(2))
    assert first == second and (len(first.seam_jumps), len(first.other_jumps)) == (3, 22)
