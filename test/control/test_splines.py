"""The limiter's splines, judged by differences of their positions, and the validator that must refuse any other."""

from dataclasses import replace

import numpy as np
import pytest
from robots import JOINTS, PERIOD, START, make_arm

from dpa_ros.control.limiter import Limiter, knot_spacing
from dpa_ros.control.outputs.publisher import Trajectory
from dpa_ros.control.spline import Kinematics, Spline
from dpa_ros.control.status import Cause, Stop
from dpa_ros.control.validator import Validator
from dpa_ros.control.waypoints import Timeline, Waypoints
from dpa_ros.util.clock import MILLISECOND, SECOND

BOX = {f"per_joint.{joint}.{end}": value for joint in JOINTS for end, value in (("min", -0.4), ("max", 0.5))}


def waypoints_of(rows, now=START, start=(0.0, 0.0, 0.0)):
    return Waypoints(now + PERIOD * np.arange(len(rows) + 1), np.vstack([start, rows]))


def limited(rows, **changes):
    limits = make_arm(ramp_time=0, **changes).limits
    limiter = Limiter(limits, knot_spacing(limits), 10 * SECOND)
    return limiter.follow(Spline.resting(np.zeros(3), START, limiter.spacing), START, waypoints_of(rows)), limiter


def sampled(spline):
    return spline.position(np.arange(START - 10 * MILLISECOND, spline.end + 10 * MILLISECOND, MILLISECOND))


@pytest.mark.parametrize("seed", range(40))
def test_any_waypoints_give_a_spline_within_the_limits(seed):
    random = np.random.default_rng(seed)
    speed, acceleration, jerk = 10 ** random.uniform([-1, 0, 0.5], [1, 2, 4])
    limits = make_arm(max_speed=speed, max_acceleration=acceleration, max_jerk=jerk, **BOX).limits
    limiter, now = Limiter(limits, knot_spacing(limits), 100 * SECOND), START
    spline = Spline.resting(np.zeros(3), START, limiter.spacing)
    for _ in range(12):
        rows = random.normal(0, 1, (1, 3)) + random.normal(0, random.choice([0, 0.02, 1]), (15, 3))
        waypoints, old = waypoints_of(rows, now, spline.position(now)), spline
        spline = limiter.brake(old, now) if random.random() < 0.2 else limiter.follow(old, now, waypoints)
        before = np.arange(START, now + 1, 10 * MILLISECOND)
        np.testing.assert_allclose(spline.position(before), old.position(before), atol=1e-12)
        now += int(random.integers(SECOND))
    path = sampled(spline)
    assert path.min() >= -0.4 - 1e-9 and path.max() <= 0.5 + 1e-9 and np.ptp(path) > 0
    for order, limit in enumerate((speed, acceleration, jerk), 1):
        assert np.abs(np.diff(path, order, axis=0)).max() * 1000**order <= limit * 1.0001
    assert not np.ptp(path[-5:], axis=0).any()


def test_waypoints_within_the_limits_are_followed_with_no_lag():
    times = np.arange(1, 16)[:, None] / 10
    rows = (1 - np.cos(times * [2, 3, 1.5])) * 0.2
    spline, _ = limited(rows)
    np.testing.assert_allclose(spline.position(START + PERIOD * np.arange(2, 14)), rows[1:13], atol=2e-3)
    np.testing.assert_allclose(spline.rest, rows[-1], atol=1e-12)


def test_waypoints_that_stop_dead_are_not_overshot():
    rows = np.minimum(np.arange(1, 16)[:, None] * [0.09, 0.3, -0.09], 0.54).clip(-0.54)
    path = sampled(limited(rows)[0])
    assert np.abs(path).max() == pytest.approx(0.54, abs=1e-9) and np.abs(path[-1]).min() == pytest.approx(0.54)


def test_a_brake_never_turns_back_and_is_as_short_as_the_limits_allow():
    spline, limiter = limited(np.full((15, 3), 9.0))
    at = spline.start + 20 * spline.spacing
    path = sampled(limiter.brake(spline, at))
    assert np.diff(path, axis=0).min() >= 0
    assert path[-1, 0] - spline.position(at)[0] == pytest.approx(
        1 / (2 * 6.4) + 0.02, abs=0.003
    )  # v^2 / 2a, and a ramp


def test_a_joint_that_starts_outside_its_limits_only_comes_back():
    limits = make_arm(**BOX).limits
    limiter, start = Limiter(limits, knot_spacing(limits), 10 * SECOND), np.array([0.7, -0.6, 0.0])
    waypoints = waypoints_of(np.repeat([[2.0, -2.0, 0.0], [0.5, -0.4, 0.0]], [5, 10], axis=0), start=start)
    path = sampled(limiter.follow(Spline.resting(start, START, limiter.spacing), START, waypoints))
    assert np.diff(path[:, 0]).max() <= 0 <= np.diff(path[:, 1]).min()
    np.testing.assert_allclose(path[-1], [0.5, -0.4, 0])


def test_the_velocities_and_accelerations_are_the_positions_derivatives():
    spline = Spline(START, 40 * MILLISECOND, np.random.default_rng(0).normal(size=(9, 2)))
    times, step = START + 7 * MILLISECOND + 20 * MILLISECOND * np.arange(-4, 24), MILLISECOND // 10
    before, at, after = (spline.position(times + offset) for offset in (-step, 0, step))
    _, velocity, acceleration = spline.at(times)
    np.testing.assert_allclose(velocity, (after - before) / 2e-4, atol=1e-3)
    np.testing.assert_allclose(acceleration, (after - 2 * at + before) / 1e-8, atol=1e-3)


def test_the_limits_follow_from_max_speed_in_any_units():
    own = {"per_joint.elbow.max_speed": 3, "per_joint.gripper.max_acceleration": 2, "per_joint.gripper.max_jerk": 7}
    limits = make_arm(max_speed=60, **own).limits
    assert (limits.acceleration.tolist(), limits.jerk.tolist()) == ([480, 24, 2], [48000, 2400, 7])


def message_of(spline, now):
    times = spline.knots(now - spline.spacing + 1, spline.end)
    return Trajectory(int(times[0]), times - times[0], *spline.at(times))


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
def test_the_validator_refuses_a_spoilt_command(spoil, what):
    spline, _ = limited(np.arange(1, 16)[:, None] * np.full(3, 0.05))
    validator, now = Validator(make_arm().limits), START + 500 * MILLISECOND
    with pytest.raises(Stop, match=what) as refusal:
        validator.check(spoil(message_of(spline, now)), now, spline.at(now))
    assert refusal.value.cause is Cause.VALIDATOR
    validator.check(message_of(spline, now), now, spline.at(now))


def test_the_validator_keeps_the_position_limits():
    spline, _ = limited(np.full((15, 3), 0.6))
    validator, rest = Validator(make_arm(**BOX).limits), np.zeros(3)
    with pytest.raises(Stop, match="position limit"):
        validator.check(message_of(spline, START), START, Kinematics(rest, rest, rest))


def test_a_spline_can_be_made_through_a_controllers_state():
    state = Kinematics(*np.random.default_rng(0).normal(size=(3, 2)))
    np.testing.assert_allclose(Spline.through(state, START, 40 * MILLISECOND, START + PERIOD).at(START), state)


def test_a_cubic_meets_its_waypoints_and_stays_between_them():
    times, positions = np.array([0, 1, 3, 4]) * SECOND, np.array([[0.0], [1.0], [2.0], [1.5]])
    waypoints = Waypoints(times, positions)
    np.testing.assert_allclose([waypoints.cubic(times), waypoints.velocities], (positions, [[1], [2 / 3], [0], [0]]))
    assert waypoints.cubic(np.arange(0, 4 * SECOND, PERIOD)).max() == 2
    assert waypoints.approached(np.array([0, SECOND - 1, SECOND, 9 * SECOND])).ravel().tolist() == [1, 1, 2, 1.5]


def test_a_timeline_is_exact_to_the_nanosecond_at_todays_stamps():
    start = 1_800_000_000 * SECOND + 1
    timeline = Timeline(start)
    timeline.plan(start + np.array([0, 2]) * SECOND, start + np.array([0, 1]) * SECOND)
    timeline.pause(start + SECOND, start + 2 * SECOND)
    phases = [timeline.phase(start + time) - start for time in (-7, 14, 3 * SECOND // 2, 9 * SECOND)]
    assert (
        phases == [-7, 7, SECOND // 2, SECOND] and timeline.time(np.array(start + SECOND - 1)) == start + 3 * SECOND - 2
    )
