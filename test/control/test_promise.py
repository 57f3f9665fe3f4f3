"""Random robots and random faults: what the mock controller commands, cycle by cycle, keeps the limits."""

import numpy as np
import pytest
from faults import FAULTS, NETWORK_FAULTS, operations, play, switch
from robots import JOINTS, arm_spec
from world import Wandering, World

from dpa_ros.control.limiter import Limiter
from dpa_ros.control.status import Cause, State
from dpa_ros.control.validator import Validator
from dpa_ros.mock.trajectory_controller import Rules
from dpa_ros.util.clock import MILLISECOND

EDGE = 0.7
BOX = {f"per_joint.{joint}.{end}": value for joint in JOINTS for end, value in (("min", -EDGE), ("max", EDGE))}


def random_world(seed, **fixed):
    random = np.random.default_rng(seed)
    pick = lambda *choices: choices[random.integers(len(choices))]  # noqa: E731
    options = {
        "rules": pick(Rules.HUMBLE, Rules.JAZZY),
        "from_desired_state": pick(False, False, True),
        "has_state": pick(True, False),
        "lag": pick(0, 0.03, 0.1),
        "skew": pick(0, 0, -80, -30, 30, 80) * MILLISECOND,
        "loss": 0.1,
        "jitter": 20 * MILLISECOND,
        "start": random.uniform(-0.3, 0.3, 3),
        "replan_steps": pick(1, 3, 8, 15),
        "seam": pick("guide", "hold", "drop", "replace"),
        "max_speed": pick(0.3, 1, 2),
        "max_acceleration": pick(0, 0, 3, 15),
        "max_jerk": pick(0, 0, 100, 5000),
        "ramp_time": pick(0, 0.5),
        "max_first_move": 5,
    }
    options["from_desired_state"] |= not (options | fixed)["has_state"]
    policy = Wandering(seed, speed=pick(0.3, 1.5, 5), spec=arm_spec())
    return World(policy, pick(0, 30, 200) * MILLISECOND, seed=seed, **options | BOX | fixed), random


def assert_promise(world):
    assert np.abs(world.commands).max() <= EDGE + (1e-6 if world.has_state else 0.005)
    assert world.assert_smooth().tracking_error() <= 0.3


@pytest.mark.parametrize("seed", range(24))
def test_the_spline_keeps_the_limits_through_any_faults_and_the_policy_goes_on_after_each(seed):
    world, random = random_world(seed)
    assert_promise(play(world, random, FAULTS))
    assert world.is_resting


@pytest.mark.parametrize("seed", range(24, 40))
def test_lost_messages_cost_milliradians_at_most(seed):
    world, random = random_world(seed, has_state=True)
    play(world, random, NETWORK_FAULTS)
    assert world.largest_step() <= world.values["max_speed"] * 0.002 + 0.002 and world.is_resting


def operated(seed, **fixed):
    """A world with a second skill and perhaps a start pose, and what its operator may do."""
    start = {f"per_joint.{joint}.start": 0.2 for joint in JOINTS[: seed % 3]}
    world, random = random_world(seed, **start | fixed)
    world.skills["other"] = Wandering(seed + 1, speed=3, spec=arm_spec(horizon=32))

    def limits():
        edge = random.choice([0.25, EDGE])
        return {name: np.sign(value) * edge for name, value in BOX.items()} | {
            "max_speed": random.choice([0.2, 1, 2]),
            "max_acceleration": random.choice([0.0, 2, 15]),
            "max_jerk": random.choice([0.0, 100, 5000]),
            "ramp_time": random.choice([0, 0.5]),
        }

    def teleoperate(world):
        world.teleoperate(random.uniform(-0.4, 0.4, 3), random.choice([0.4, 1]))

    return world, random, operations(random, limits, teleoperate)


@pytest.mark.parametrize("seed", range(600, 608))
@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_the_limits_in_force_hold_through_whatever_an_operator_does(seed, kind):
    is_stream = kind == "stream"
    world, random, acts = operated(seed, **({"kind": kind, "loss": 0, "jitter": MILLISECOND} if is_stream else {}))
    faults = {name: FAULTS[name] for name in random.choice(list(FAULTS), 3)}
    play(world, random, acts | faults, rounds=6, longest=2)
    assert world.assert_smooth().strays() <= (1e-4 if world.has_state or is_stream else 0.005) and world.is_resting


@pytest.mark.parametrize("seed", range(700, 704))
def test_nothing_that_an_operator_does_stops_a_healthy_robot(seed):
    world, random, acts = operated(seed)
    for name in random.permutation(list(acts)):
        acts[name](world, True)
        acts[name](world.run(0.15), False)
        assert not world.run(0.3).cause
        world.until(lambda: not world.supervisor.resume())
        chunks = world.supervisor.status.chunks
        world.until(lambda: world.supervisor.status.chunks > chunks, 20).run(0.3)  # noqa: B023
    assert np.ptp(world.assert_smooth().commands, axis=0).max() > 0.1


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_healthy_robot_with_loss_and_jitter_is_never_stopped(seed):
    world, _ = random_world(seed)
    world.run(5, lambda: world.supervisor.state is not State.STOPPED or pytest.fail(world.cause))
    assert_promise(world)
    assert world.supervisor.state is State.RUNNING and np.ptp(world.commands, axis=0).max() > 0.1


@pytest.mark.parametrize("seed", range(200, 208))
def test_a_stream_keeps_the_limits_through_any_faults(seed):
    world, random = random_world(seed, kind="stream", loss=0, jitter=MILLISECOND)
    assert_promise(play(world, random, FAULTS))


@pytest.mark.parametrize("seed", range(300, 306))
def test_the_newest_controller_never_steps(seed):
    """It pauses for a cycle at each message, and plays it as late as it came, so only its speed can be held to."""
    world, random = random_world(seed, rules=Rules.NEWEST, jitter=3 * MILLISECOND)
    play(world, random, FAULTS)
    assert world.peaks()[0] <= 1.1 and np.abs(world.commands).max() <= EDGE + 0.005


@pytest.mark.parametrize("seed", range(400, 404))
@pytest.mark.parametrize("kind", ["newest", "stream"])
def test_no_other_healthy_controller_is_stopped_either(seed, kind):
    world, _ = random_world(seed, **({"kind": kind} if kind == "stream" else {"rules": Rules.NEWEST}))
    world.run(4, lambda: world.supervisor.state is not State.STOPPED or pytest.fail(world.cause))
    assert np.ptp(world.commands, axis=0).max() > 0.1


@pytest.mark.parametrize("seed", range(500, 508))
def test_a_controller_that_is_slowed_or_switched_off_is_never_made_to_step(seed):
    """Its own change of speed is a jolt that no node can prevent, so its speed is what is held to."""
    world, random = random_world(seed, has_state=True, from_desired_state=False, lag=0, jitter=2 * MILLISECOND)
    controller, rate = world.controller, random.choice([0, 0.2, 0.5, 0.9])
    faults = {
        "slider": lambda _, on: switch(controller, "scaling", rate if on else 1.0),
        "switched": lambda _, on: (controller.deactivate(), world.run(0.1)) if on else controller.activate(),
    }
    play(world, random, faults)
    assert world.peaks()[0] <= 3  # a message that is already on its way when the controller changes


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("validates", [True, False])
def test_a_bug_upstream_gives_a_stop_and_without_the_validator_a_leap(monkeypatch, kind, validates):
    world = World(Wandering(0), kind=kind, **BOX).run(0.5)
    follow = Limiter.follow

    def buggy(*arguments):
        spline = follow(*arguments)
        spline.points[-12:] += 0.2
        return spline

    monkeypatch.setattr(Limiter, "follow", buggy)
    if not validates:
        monkeypatch.setattr(Validator, "check", lambda *_: None)
    world.supervisor.robot.replan_steps = 14
    world.run(3)
    if validates:
        assert world.supervisor.status.stop.cause is Cause.VALIDATOR and world.is_resting
        assert_promise(world)
    else:
        with pytest.raises(AssertionError):
            assert_promise(world)
