"""What the mock robot's Cartesian controller is sent keeps the limits, whatever the policy and the inputs do."""

import numpy as np
import pytest
from faults import FAULTS, operations, play, switch
from pose_world import HOME, OPEN, Flailing, PoseWorld, Reaching
from pytest import approx

from dpa_ros.config import rotations
from dpa_ros.config.pose_limits import apart
from dpa_ros.control.pose_limiter import PoseLimiter
from dpa_ros.control.status import Cause, State
from dpa_ros.control.validator import Validator
from dpa_ros.util.clock import MILLISECOND

LOW, HIGH = [0.3, -0.1, 0.25], [0.5, 0.1, 0.35]
BOX = {"poses.hand.min": LOW, "poses.hand.max": HIGH}
POSE_FAULTS = {name: fault for name, fault in FAULTS.items() if name not in ("nan", "bad reading")} | {
    "poses": lambda world, on: switch(world, "poses_on", not on),
    "nan": lambda world, on: on and world.read_pose([np.nan] * 7),
    "bad reading": lambda world, on: on and world.read_pose([45, 0, 0, 0, 0, 0, 1]),
    "no rotation": lambda world, on: on and world.read_pose([*world.hand.positions[:3], 0, 0, 0, 0]),
    "gripper gone": lambda world, on: switch(world.gripper, "info", type(world.info)(listens=not on)),
}


def random_world(seed, **fixed):
    random = np.random.default_rng(seed)
    pick = lambda *choices: choices[random.integers(len(choices))]  # noqa: E731
    limits = {
        "max_speed": pick(0.05, 0.25, 1.5),
        "max_angular_speed": pick(0.3, 1, 6),
        "max_acceleration": pick(0, 0, 0.5, 30),
        "max_angular_acceleration": pick(0, 0, 2, 100),
        "max_first_move": 5,
        "max_first_turn": 4,
    }
    options = {
        "pose": [*random.uniform(LOW, HIGH), *rotations.normalised(random.normal(size=4))],
        "lag": pick(0, 0.03, 0.1),
        "replan_steps": pick(2, 3, 8, 15),
        "seam": pick("guide", "hold", "drop", "replace"),
        "ramp_time": pick(0, 0.5),
    } | {f"poses.hand.{name}": value for name, value in limits.items()}
    policy = Flailing(seed, speed=pick(0.05, 0.3, 2))
    return PoseWorld(policy, pick(0, 30, 200) * MILLISECOND, seed=seed, **options | BOX | fixed), random


def assert_promise(world):
    positions = np.array(world.commands)[:, :3]
    assert np.abs(positions - np.clip(positions, LOW, HIGH)).max() < 1e-9
    assert world.peaks().max() <= 1.001, world.peaks()
    assert all(0 <= goal <= OPEN for _, goal in world.gripper.goals)


@pytest.mark.parametrize("seed", range(8))
def test_a_pose_keeps_its_limits_and_its_box_through_any_faults(seed):
    world, random = random_world(seed)
    play(world, random, POSE_FAULTS, rounds=3)
    assert_promise(world)
    assert world.is_resting and len(world.sent_poses) > 20


@pytest.mark.parametrize("seed", range(50, 54))
def test_a_pose_keeps_them_through_whatever_an_operator_does(seed):
    world, random = random_world(seed, **{"poses.hand.start_xyz": HOME[:3], "poses.hand.start_rpy": [3, 0, 1]})
    world.skills["other"], fastest = Flailing(seed + 1, speed=1), world.values["poses.hand.max_speed"]
    acts = operations(random, lambda: {"poses.hand.max_speed": fastest * random.choice([0.3, 1])}, lambda _: None)
    play(world, random, acts, rounds=6, longest=2)
    assert_promise(world.change(**{"poses.hand.max_speed": fastest}).run(0.2))
    assert world.is_resting and len(world.sent_poses) > 20


@pytest.mark.parametrize("seed", range(100, 103))
def test_a_healthy_hand_with_loss_and_jitter_is_never_stopped(seed):
    world, _ = random_world(seed, loss=0.1, jitter=20 * MILLISECOND)
    world.run(4, lambda: world.supervisor.state is not State.STOPPED or pytest.fail(world.cause))
    assert apart(np.array(world.commands), world.commands[0]).max(axis=0).min() > 0.01


def test_within_the_limits_it_is_where_the_policy_wants_through_several_turns():
    spin = np.array([2.0, -1.0, 2.0])
    fast = {
        "poses.hand.max_angular_speed": 4,
        "poses.hand.max_first_turn": 1,
        "poses.hand.max_angular_tracking_error": 1,
    }
    world = PoseWorld(Reaching((0.03, 0.04, 0), spin), 100 * MILLISECOND, **fast).run(2)
    before = world.sent_poses[-1]
    after = world.run(5).sent_poses[-1]
    wanted = rotations.pose(
        np.add(before[:3], (0.15, 0.2, 0)), rotations.multiply(rotations.from_vector(5 * spin), before[3:])
    )
    assert world.supervisor.state is State.RUNNING and (apart(after, wanted) < (0.002, 0.05)).all()
    assert world.pace.value > 0.98


def test_speeds_are_lengths_so_a_diagonal_is_no_faster_and_keeps_its_direction():
    world = PoseWorld(Reaching((0.3, 0.3, 0.3), (1, 1, 1)), replan_steps=4).run(3)
    assert world.peaks()[:2] == approx([1, 5 / 6], abs=0.025) and world.peaks().max() <= 1.001
    assert np.ptp(world.commands[-1][:3] - HOME[:3]) < 1e-4 and "poses.hand.max_" in world.pace.explanation


def test_it_slides_along_a_wall_of_its_box():
    world = PoseWorld(Reaching((0, 0.04, -0.2), (0, 0, 0)), **BOX).run(2)
    before = world.commands[-1]
    assert world.run(0.4).commands[-1][:3] - before[:3] == approx((0, 0.016, 0), abs=0.002)
    assert before[2] == approx(LOW[2])


def test_from_just_outside_its_box_it_comes_in_and_goes_no_further_out():
    world = PoseWorld(Reaching((0, 0.02, -0.1)), pose=(0.4, 0, 0.22, *HOME[3:]), **BOX).run(2)
    heights = np.array(world.commands)[:, 2]
    assert heights.min() >= 0.22 - 1e-9 and heights[-1] == approx(LOW[2]) and world.peaks().max() <= 1.001


@pytest.mark.parametrize("policy", [{"spin": (0, 0, 0)}, {"velocity": (0, 0, 0), "spin": (0, 1, 1)}])
@pytest.mark.parametrize("at", [0, 1.5])
def test_a_hand_that_does_not_follow_is_sent_nothing_far_away_and_is_named(policy, at):
    world = PoseWorld(Reaching(**{"velocity": (0.1, 0.1, 0)} | policy)).run(at)
    world.hand.blocked = True
    assert "hand is not following" in world.run(3).cause and world.is_resting
    assert 0.9 < (apart(np.array(world.sent_poses[-50:]), world.hand.positions) / (0.1, 0.5)).max() <= 1


@pytest.mark.parametrize(("setting", "limit"), [("max_tracking_error", 0.02), ("max_angular_tracking_error", 0.04)])
def test_a_hand_that_lags_is_slowed(setting, limit):
    world = PoseWorld(Reaching((0.2, 0, 0), (0.4, 0, 0)), lag=0.15, **{f"poses.hand.{setting}": limit}).run(3)
    assert world.supervisor.state is State.RUNNING and setting in world.pace.explanation and world.pace.value > 0.2


def test_shadow_mode_plans_a_limited_path_from_the_reading_and_sends_no_pose():
    world = PoseWorld(Reaching((0.9, 0, 0)), shadow=True).run(3)
    rows = world.sent[-1].rows
    assert world.supervisor.state is State.RUNNING and not world.sent_poses and not world.gripper.goals
    assert rows.positions[0, 1:4] == approx(HOME[:3]) and 0.09 * 1e9 / np.diff(rows.times)[2] == approx(0.25, rel=0.03)


@pytest.mark.parametrize("column", [0, 4], ids=["position", "rotation"])
@pytest.mark.parametrize("validates", [True, False])
def test_a_bug_upstream_gives_a_stop_and_without_the_validator_a_leap(monkeypatch, column, validates):
    world, follow = PoseWorld(replan_steps=12).run(0.7), PoseLimiter.follow

    def buggy(*arguments):
        spline = follow(*arguments)
        spline.points[-20:, column] += 0.02
        return spline

    monkeypatch.setattr(PoseLimiter, "follow", buggy)
    if not validates:
        monkeypatch.setattr(Validator, "check", lambda *_: None)
    world.run(2.5)
    assert (world.peaks().max() <= 1.001) == validates
    assert not validates or (world.supervisor.status.stop.cause is Cause.VALIDATOR and world.is_resting)


@pytest.mark.parametrize("seed", range(2))
def test_a_node_that_streams_in_fits_and_starts_does_not_blame_the_arm(seed):
    world = PoseWorld(Flailing(seed, speed=0.3), lag=0.1).run(1)
    stream, random = world.supervisor.stream, np.random.default_rng(seed)
    world.supervisor.stream = lambda: random.random() < 0.15 and stream()
    assert world.run(3).supervisor.state is State.RUNNING, world.cause
