"""The limiter's curves, judged by differences of their positions, and the gate that must refuse any other."""

from dataclasses import replace

import numpy as np
import pytest
from robots import JOINTS, PERIOD, START, Recorder, make_arm

from dpa_ros.control import commands
from dpa_ros.control.curve import Curve, Motion
from dpa_ros.control.gate import Gate
from dpa_ros.control.limiter import Limiter
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.targets import Targets
from dpa_ros.util.clock import MILLISECOND, SECOND

BOX = {f"per_joint.{joint}.{end}": value for joint in JOINTS for end, value in (("min", -0.4), ("max", 0.5))}


def targets_of(rows, now=START, start=(0.0, 0.0, 0.0)):
    return Targets.through(now, now + PERIOD * np.arange(len(rows) + 1), np.vstack([start, rows]), np.zeros(3))


def limited(rows, **changes):
    limits = make_arm(ramp_time=0, **changes).limits
    limiter = Limiter(limits, 10 * SECOND)
    return limiter.follow(Curve.resting(np.zeros(3), START, limiter.spacing), START, targets_of(rows), START), limiter


def sampled(curve):
    return curve.position(np.arange(START - 10 * MILLISECOND, curve.end + 10 * MILLISECOND, MILLISECOND))


@pytest.mark.parametrize("seed", range(40))
def test_any_targets_give_a_curve_within_the_limits(seed):
    random = np.random.default_rng(seed)
    speed, acceleration, jerk = 10 ** random.uniform([-1, 0, 0.5], [1, 2, 4])
    limits = make_arm(max_speed=speed, max_acceleration=acceleration, max_jerk=jerk, **BOX).limits
    limiter, now = Limiter(limits, 100 * SECOND), START
    curve = Curve.resting(np.zeros(3), START, limiter.spacing)
    for _ in range(12):
        rows = random.normal(0, 1, (1, 3)) + random.normal(0, random.choice([0, 0.02, 1]), (15, 3))
        targets, old = targets_of(rows, now, curve.position(now)), curve
        curve = limiter.brake(old, now) if random.random() < 0.2 else limiter.follow(old, now, targets, START)
        before = np.arange(START, now + 1, 10 * MILLISECOND)
        np.testing.assert_allclose(curve.position(before), old.position(before), atol=1e-12)
        now += int(random.integers(SECOND))
    path = sampled(curve)
    assert path.min() >= -0.4 - 1e-9 and path.max() <= 0.5 + 1e-9 and np.ptp(path) > 0
    for order, limit in enumerate((speed, acceleration, jerk), 1):
        assert np.abs(np.diff(path, order, axis=0)).max() * 1000**order <= limit * 1.0001
    assert not np.ptp(path[-5:], axis=0).any()


def test_targets_within_the_limits_are_followed_with_no_lag():
    times = np.arange(1, 16)[:, None] / 10
    rows = (1 - np.cos(times * [2, 3, 1.5])) * 0.2
    curve, _ = limited(rows)
    np.testing.assert_allclose(curve.position(START + PERIOD * np.arange(2, 14)), rows[1:13], atol=1e-3)
    np.testing.assert_allclose(curve.rest, rows[-1], atol=1e-12)


def test_a_target_that_stops_dead_is_not_overshot():
    rows = np.minimum(np.arange(1, 16)[:, None] * [0.09, 0.3, -0.09], 0.54).clip(-0.54)
    path = sampled(limited(rows)[0])
    assert np.abs(path).max() == pytest.approx(0.54, abs=1e-9) and np.abs(path[-1]).min() == pytest.approx(0.54)


def test_a_brake_never_turns_back_and_is_as_short_as_the_limits_allow():
    curve, limiter = limited(np.full((15, 3), 9.0))
    at = curve.start + 20 * curve.spacing
    path = sampled(limiter.brake(curve, at))
    assert np.diff(path, axis=0).min() >= 0
    assert path[-1, 0] - curve.position(at)[0] == pytest.approx(1 / (2 * 6.4) + 0.02, abs=0.003)  # v^2 / 2a, and a ramp


def test_a_joint_that_starts_outside_its_limits_only_comes_back():
    limits = make_arm(**BOX).limits
    limiter, start = Limiter(limits, 10 * SECOND), np.array([0.7, -0.6, 0.0])
    targets = targets_of(np.tile([2.0, -2.0, 0.0], (15, 1)), start=start)
    path = sampled(limiter.follow(Curve.resting(start, START, limiter.spacing), START, targets, START))
    assert np.diff(path[:, 0]).max() <= 0 <= np.diff(path[:, 1]).min()
    np.testing.assert_allclose(path[-1], [0.5, -0.4, 0])


def test_the_velocities_and_accelerations_are_the_positions_derivatives():
    curve = Curve(START, 40 * MILLISECOND, np.random.default_rng(0).normal(size=(9, 2)))
    times, step = START + 7 * MILLISECOND + 20 * MILLISECOND * np.arange(-4, 24), MILLISECOND // 10
    before, at, after = (curve.position(times + offset) for offset in (-step, 0, step))
    _, velocity, acceleration = curve.at(times)
    np.testing.assert_allclose(velocity, (after - before) / 2e-4, atol=1e-3)
    np.testing.assert_allclose(acceleration, (after - 2 * at + before) / 1e-8, atol=1e-3)


def test_the_limits_follow_from_max_speed_in_any_units():
    own = {"per_joint.elbow.max_speed": 3, "per_joint.gripper.max_acceleration": 2, "per_joint.gripper.max_jerk": 7}
    limits = make_arm(max_speed=60, **own).limits
    assert (limits.acceleration.tolist(), limits.jerk.tolist()) == ([480, 24, 2], [48000, 2400, 7])


def with_row(command, field, row, value):
    values = getattr(command, field).copy()
    values[row] += value
    return replace(command, **{field: values})


@pytest.mark.parametrize(
    ("spoil", "what"),
    [
        (lambda command: replace(command, positions=command.positions + 0.001), "place"),
        (lambda command: replace(command, stamp=command.stamp - 5 * MILLISECOND), "place"),
        (lambda command: replace(command, offsets=command.offsets + 200 * MILLISECOND), "limit"),
        (lambda command: with_row(command, "positions", 5, 0.05), "speed limit"),
        (lambda command: with_row(command, "velocities", 5, -0.2), "acceleration limit"),
        (lambda command: with_row(command, "accelerations", 3, -6), "jerk limit"),
        (lambda command: with_row(command, "positions", 5, np.nan), "limit"),
        (lambda command: with_row(command, "velocities", -1, 0.01), "end at rest"),
        (lambda command: with_row(command, "offsets", 2, 39 * MILLISECOND), "timing"),
    ],
)
def test_the_gate_refuses_a_spoilt_command(spoil, what):
    curve, _ = limited(np.arange(1, 16)[:, None] * np.full(3, 0.05))
    port, now = Recorder(), START + 500 * MILLISECOND
    gate, command = Gate(make_arm().limits, port), next(commands.with_lead_in(curve, now, 0, now))
    with pytest.raises(Stop, match=what) as refusal:
        gate.send(spoil(command), now, curve.at(now))
    assert refusal.value.cause is Cause.GATE and not port.commands
    gate.send(command, now, curve.at(now))
    assert port.commands == [command]


def test_the_gate_keeps_the_position_limits_and_a_streams_steps():
    curve, _ = limited(np.full((15, 3), 0.6))
    port, rest = Recorder(), np.zeros(3)
    gate = Gate(make_arm(**BOX).limits, port)
    with pytest.raises(Stop, match="position limit"):
        gate.send(next(commands.with_lead_in(curve, START, 0, START)), START, Motion(rest, rest, rest))
    with pytest.raises(Stop, match="position limit"):
        gate.send_point(rest + 0.505, rest + 0.5, 10 * MILLISECOND)
    with pytest.raises(Stop, match="speed limit"):
        gate.send_point(rest + 0.011, rest, 10 * MILLISECOND)
    gate.send_point(rest + 0.01, rest, 10 * MILLISECOND)
    assert len(port.points) == 1 and not port.commands


def test_targets_meet_their_rows_and_stay_between_them():
    times, positions = np.array([0, 1, 3, 4]) * SECOND, np.array([[0.0], [1.0], [2.0], [1.5]])
    targets = Targets.through(0, times, positions, np.zeros(1))
    np.testing.assert_allclose(targets.at(times), (positions, [[0], [2 / 3], [0], [0]]), atol=1e-12)
    assert targets.at(np.arange(0, 4 * SECOND, PERIOD))[0].max() == 2
    assert targets.approached(np.array([0, SECOND - 1, SECOND, 9 * SECOND])).ravel().tolist() == [1, 1, 2, 1.5]
