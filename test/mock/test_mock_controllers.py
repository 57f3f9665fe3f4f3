"""The mock controllers' rules, against figures worked out by hand."""

import math

import numpy as np
import pytest
from pytest import approx

from dpa_ros.mock.controllers import CYCLE, ForwardController, GoalOutcome, GripperController, RejectedError
from dpa_ros.mock.hardware import Arm
from dpa_ros.mock.trajectory_controller import Rules, TrajectoryController, TrajectoryMessage
from dpa_ros.util.clock import MILLISECOND, SECOND

START = 100 * SECOND
FIRST = START + CYCLE  # the cycle that takes a message received at the start


def active(start=0.0, lag=0.0, wraps=(), **options):
    controller = TrajectoryController(Arm(["a"], [start], lag, wraps), START, wraps=wraps, **options)
    controller.activate()
    return controller


def send(controller, stamp, *points):
    """Each point is its milliseconds from the stamp, a position, and perhaps a velocity and an acceleration."""
    offsets, *fields = zip(*points, strict=True)
    message = TrajectoryMessage(
        ["a"], stamp, np.array(offsets) * MILLISECOND, *(np.array(field)[:, None] for field in fields)
    )
    controller.receive(message, controller.time)


def after(controller, milliseconds):
    """The reference's position, velocity and acceleration."""
    controller.run_until(controller.time + milliseconds * MILLISECOND)
    return controller.reference[:, 0].tolist()


def ramping(**options):
    """Its reference has just reached 0.5, on a line of 1 rad/s that ends at 2."""
    controller = active(**options)
    send(controller, FIRST, (0, 0), (1000, 1), (2000, 2))
    assert after(controller, 502)[:2] == approx([0.5, 1])
    return controller


@pytest.mark.parametrize(
    ("point", "expected"),
    [
        ((2000, 1), [0.25, 0.5, 0]),
        ((2000, 1, 0), [5 / 32, 9 / 16, 3 / 4]),  # 3u^2 - 2u^3
        ((2000, 1, 0, 0), [53 / 512, 135 / 256, 45 / 32]),  # 10u^3 - 15u^4 + 6u^5
    ],
)
def test_points_are_joined_by_a_line_a_cubic_or_a_quintic_and_the_last_is_held(point, expected):
    controller = active()
    send(controller, 0, point)
    assert after(controller, 502) == approx(expected)
    assert after(controller, 2000) == [1, 0, 0]


def test_a_quintic_meets_both_of_its_ends():
    controller = active()
    send(controller, FIRST, (0, 0.1, -0.4, 3), (300, 0.5, 0.7, -2), (900, 0, 0, 0))
    assert after(controller, 2) == approx([0.1, -0.4, 3])
    controller.cycle(FIRST + 300 * MILLISECOND - 1)
    assert controller.reference[:, 0] == approx([0.5, 0.7, -2], abs=1e-5)


@pytest.mark.parametrize(("rules", "command"), [(Rules.HUMBLE, 0.5), (Rules.JAZZY, 0.502), (Rules.NEWEST, 0.502)])
def test_the_command_is_a_cycle_ahead_of_the_reference_from_jazzy_on(rules, command):
    assert ramping(rules=rules).command == approx([command])


def test_joints_are_matched_by_name():
    controller = TrajectoryController(Arm(["a", "b"], [0, 0], 0), START)
    controller.activate()
    controller.receive(TrajectoryMessage(["b", "a"], 0, [CYCLE], [[1, 2]]), START)
    assert controller.run_until(FIRST)[-1].tolist() == [2, 1]


def test_the_arm_lags_and_can_be_blocked():
    controller = active(lag=0.1)
    send(controller, 0, (0, 1))
    after(controller, 102)
    assert controller.arm.positions == approx([1 - 1 / math.e])
    assert controller.arm.velocity == approx([10 / math.e], rel=0.02)
    controller.arm.blocked = True
    after(controller, 100)
    assert controller.arm.positions == approx([1 - 1 / math.e]) and controller.arm.velocity == 0


def test_an_inactive_controller_drops_messages_and_holds_the_measured_pose_once_activated():
    controller = TrajectoryController(Arm(["a"], [0.3], 0.1), START)
    send(controller, 0, (0, 1))
    controller.arm.positions, controller.arm.blocked = np.array([0.2]), True
    controller.activate()
    assert after(controller, 100) == [0.2, 0, 0] and controller.command == 0.2


def test_deactivation_ends_the_trajectory():
    controller = ramping()
    controller.deactivate()
    after(controller, 100)
    controller.activate()
    assert after(controller, 100) == approx([0.502, 0, 0])


@pytest.mark.parametrize("rules", [Rules.HUMBLE, Rules.JAZZY, Rules.NEWEST])
def test_the_past_part_of_a_first_message_is_skipped_with_a_leap(rules):
    controller = active(rules=rules)
    send(controller, FIRST - 400 * MILLISECOND, (100, 0.1), (1000, 1))
    assert after(controller, 2)[0] == approx(0.4) and controller.time_from_start == 400 * MILLISECOND


@pytest.mark.parametrize(("rules", "expected"), [(Rules.JAZZY, [0.9, 1.0]), (Rules.NEWEST, [0.5, 0.6])])
def test_a_replacement_with_a_past_stamp_is_skipped_into_or_played_from_its_start(rules, expected):
    controller = ramping(rules=rules)
    send(controller, controller.time - 398 * MILLISECOND, (200, 0.7), (1000, 1.5))
    assert [after(controller, 2)[0], after(controller, 100)[0]] == approx(expected)


def test_the_newest_rules_bridge_from_the_reference_however_the_arm_lags():
    controller = ramping(rules=Rules.NEWEST, lag=0.2)
    send(controller, 0, (1000, 1, 0))
    assert after(controller, 2)[:2] == approx([0.5, 1])


@pytest.mark.parametrize(("rules", "expected"), [(Rules.JAZZY, 0.251), (Rules.NEWEST, 1.25)])
def test_the_newest_rules_keep_the_old_points_until_a_future_stamp(rules, expected):
    controller = ramping(rules=rules)
    send(controller, controller.time + 1002 * MILLISECOND, (500, 0))
    assert after(controller, 752)[0] == approx(expected)
    assert after(controller, 750)[0] == 0


def test_scaling_slows_the_cursor_and_each_message_puts_it_back_to_the_clock():
    controller = active(scaling=0.5)
    for expected in (0.25, 0.502 + 0.25):
        send(controller, FIRST, (0, 0), (2000, 2))
        assert after(controller, 502)[:2] == approx([expected, 1])  # the velocity is not scaled


def test_a_new_message_starts_from_the_measured_pose_and_velocity():
    controller = ramping(lag=0.1)
    send(controller, 0, (1000, 1, 0))
    position, velocity, _ = after(controller, 2)
    assert [position, velocity] == [controller.arm.positions[0], controller.arm.velocity[0]]
    assert [position, velocity] == approx([0.4, 1], abs=0.01)


@pytest.mark.parametrize(("rules", "expected"), [(Rules.HUMBLE, 0.5), (Rules.JAZZY, 0.502 + 0.002 / 1.002)])
def test_or_from_the_last_command_at_the_time_that_the_real_one_gives_it(rules, expected):
    controller = ramping(lag=0.1, rules=rules, from_desired_state=True)
    send(controller, 0, (1000, 1.502))
    assert after(controller, 2)[0] == approx(expected)


def test_past_its_path_tolerance_it_holds_the_measured_pose_until_the_next_message():
    controller = ramping(tolerance=0.101)
    controller.arm.blocked = True
    assert after(controller, 100)[0] == approx(0.6) and controller.aborts == 0
    assert after(controller, 4) == approx([0.5, 0, 0]) and controller.aborts == 1
    controller.arm.blocked = False
    send(controller, 0, (1000, 1))
    assert after(controller, 1002)[0] == 1 and controller.aborts == 1


@pytest.mark.parametrize(("wraps", "halfway"), [((), 0), (("a",), -math.pi)])
def test_a_wrapping_joint_takes_the_short_way_to_the_first_point(wraps, halfway):
    controller = active(3, wraps=wraps, tolerance=0.05)
    send(controller, 0, (1000, -3))
    assert after(controller, 502)[0] == approx(halfway)
    after(controller, 600)
    assert controller.arm.positions == approx([-3]) and controller.aborts == 0


def test_a_wrapping_joint_reads_within_half_a_turn():
    controller = active(3, wraps=["a"])
    send(controller, 0, (100, 3.1), (1000, 4))
    assert after(controller, 1100)[0] == 4 and controller.arm.positions == approx([4 - 2 * math.pi])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"names": ["a"]}, "names the joints"),
        ({"names": ["a", "c"]}, "names the joints"),
        ({"offsets": [], "positions": []}, "no points"),
        ({"offsets": [SECOND, SECOND]}, "strictly increase"),
        ({"stamp": START - 2 * SECOND - 1}, "in the past"),
        ({"velocities": [[0, 0], [0, 0.1]]}, "not at rest"),
        ({"velocities": [[0], [0]]}, "lacks"),
        ({"positions": [[], []]}, "lacks"),
        ({"accelerations": [[0, 0], [0, 0]]}, "lacks"),
        ({"positions": [[0, 0], [0, np.nan]]}, "NaN"),
    ],
)
def test_a_rejected_message_says_why_and_leaves_the_last_one_running(changes, reason):
    legal = {"names": ["b", "a"], "stamp": 0, "offsets": [SECOND, 2 * SECOND], "positions": [[0, 0], [1, 2]]}
    controller = TrajectoryController(Arm(["a", "b"], [0, 0], 0.1), START)
    controller.activate()
    controller.receive(TrajectoryMessage(**legal), START)
    with pytest.raises(RejectedError, match=reason):
        controller.receive(TrajectoryMessage(**legal | changes), START)
    assert controller.run_until(FIRST + 2 * SECOND)[-1].tolist() == [2, 1]


def test_a_forward_controller_steps_to_what_it_receives_while_active():
    controller = ForwardController(Arm(["a", "b"], [0.1, 0.2], 0.1), START)
    controller.receive([1, 2])
    controller.activate()
    assert controller.run_until(FIRST)[-1].tolist() == [0.1, 0.2]
    controller.receive([3, 4])
    assert controller.run_until(FIRST + CYCLE)[-1].tolist() == [3, 4]
    for wrong in ([1], [1, math.inf]):
        with pytest.raises(RejectedError, match="2 finite values"):
            controller.receive(wrong)


def test_a_joint_rests_a_dead_band_short_of_its_command_and_one_joint_can_be_blocked():
    controller = ForwardController(Arm("abc", [0, 0, 0], 0.01, dead_band=0.1), START)
    controller.arm.blocked = [False, False, True]
    controller.activate()
    for command, expected in (([1, 0.09, 1], [0.9, 0, 0]), ([-1, -0.09, -1], [-0.9, 0, 0])):
        controller.receive(command)
        controller.run_until(controller.time + SECOND)
        assert controller.arm.positions == approx(expected)


def test_a_manager_that_enforces_limits_clamps_to_its_last_output_and_its_nominal_period():
    controller = active()
    controller.top_speed, controller.arm.blocked = 2, True
    send(controller, 0, (0, 1))
    after(controller, 100)
    assert (controller.command, controller.output) == approx((1, 0.2))
    controller.cycle(controller.time + SECOND)
    assert controller.output == approx(0.204)


@pytest.mark.parametrize(
    ("rules", "reports", "factor", "milliseconds"),
    [(Rules.JAZZY, True, 0.5, 50), (Rules.JAZZY, False, 1, 50), (Rules.HUMBLE, False, None, 0)],
)
def test_universal_robots_controller_is_scaled_without_saying_so(rules, reports, factor, milliseconds):
    controller = active(rules=rules, scaling=0.5, reports_scaling=reports)
    send(controller, FIRST, (0, 0), (1000, 1))
    assert after(controller, 102)[0] == approx(0.05) and controller.elapsed == 100 * MILLISECOND
    assert (controller.reported_scaling, controller.time_from_start) == (factor, milliseconds * MILLISECOND)


def test_with_no_interpolation_it_steps_from_point_to_point():
    controller = active(interpolates=False)
    send(controller, FIRST, (0, 0), (100, 0.1), (200, 0.3))
    assert [after(controller, 60)[0] for _ in range(4)] == [0.1, 0.3, 0.3, 0.3]


def test_a_message_replaces_a_goal_which_then_ends_with_it():
    controller = active()
    controller.receive(TrajectoryMessage(["a"], 0, [SECOND], [[1]]), START, as_goal=True)
    after(controller, 500)
    send(controller, 0, (100, 0.5))
    assert controller.has_goal and controller.goals_replaced == 1
    assert after(controller, 110)[0] == 0.5 and not controller.has_goal


@pytest.mark.parametrize(
    ("preempts", "first", "lowest"), [(True, GoalOutcome.REPLACED, 0.9), (False, GoalOutcome.STALLED, 0.3)]
)
def test_a_grippers_goal_replaces_the_last_or_waits_for_it_and_one_too_wide_moves_nothing(preempts, first, lowest):
    gripper = GripperController(Arm(["a"], [1], 0), START, speed=1, preempts=preempts)
    gripper.held, gripper.widest = 0.3, 1
    gripper.activate()
    goals = [gripper.receive([0])]
    gripper.run_until(START + 100 * MILLISECOND)
    goals += [gripper.receive([0.95]), gripper.receive([1.5])]
    commands = gripper.run_until(START + 2 * SECOND)
    assert [goal.outcome for goal in goals] == [first, GoalOutcome.REACHED, GoalOutcome.TOO_WIDE]
    assert (np.min(commands), commands[-1][0]) == approx((lowest, 0.95), abs=0.003)
