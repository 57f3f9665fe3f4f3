"""Each kind of controller's contract, and what becomes of one that is late, deaf, blocked, aborted or shared."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from robots import JOINTS, Scripted
from world import Wandering, World

from dpa_ros.control.outputs.publisher import Replacement
from dpa_ros.control.status import Cause, Slowdown, State
from dpa_ros.control.validator import Validator
from dpa_ros.mock.trajectory_controller import Rules, TrajectoryMessage
from dpa_ros.util.clock import MILLISECOND, SECOND

with_and_without_state = pytest.mark.parametrize("has_state", [True, False], ids=["state", "no state"])
KINDS = {
    "state": {},
    "from its command": {"has_state": False},
    "any listener": {"has_state": False, "tells": False},
    "replays": {"rules": Rules.NEWEST},
    "stream": {"kind": "stream"},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


@pytest.mark.parametrize(
    ("options", "declared", "line"),
    [
        ({"has_state": False, "from_desired_state": False}, {}, "`interpolate_from_desired_state: true`"),
        ({"controllers.arm.lead_in": False}, {}, "remove `lead_in: false`"),
        ({}, {"interpolates": False}, "`interpolation_method: none`"),
        ({}, {"enforces_limits": False}, "`enforce_command_limits: true`"),
        ({"kind": "stream"}, {"enforces_limits": False}, "`enforce_command_limits: true`"),
        ({"kind": "stream"}, {"is_active": False}, "is not active"),
    ],
)
def test_a_controller_with_no_contract_is_waited_for_and_the_line_is_named(options, declared, line):
    world = World(**options)
    met, world.info = world.info, replace(world.info, **declared)
    assert not world.run(1).messages and line in world.supervisor.status.waiting_for
    world.controller.from_desired_state = True
    world.info = replace(met, replacement=Replacement.FROM_COMMAND)
    assert world.run(1.2).arm.positions.min() > 0.1


def test_a_driver_that_limits_its_commands_needs_no_manager_to():
    world = World(**{"controllers.arm.limited_by_driver": True})
    world.info = replace(world.info, enforces_limits=False)
    assert world.run(1).arm.positions.min() > 0.1


@pytest.mark.parametrize("options", [KINDS["from its command"], KINDS["any listener"], KINDS["replays"]])
def test_with_no_lead_in_the_first_point_is_in_the_future(options):
    world, leads = World(Wandering(0), replan_steps=2, **options), []
    send = world.send
    world.send = lambda own: (leads.append((own.stamp or world.now) + own.offsets[0] - world.now), send(own))
    assert world.run(3).supervisor.state is State.RUNNING and min(leads) >= 10 * MILLISECOND and len(leads) > 15


@each_kind
@pytest.mark.parametrize("blocked", [[False, True, False], True], ids=["one joint", "inactive hardware"])
@pytest.mark.parametrize(("speed", "at"), [(0.3, 0), (0.9, 1.3), (4, 1)])
def test_a_blocked_arm_keeps_its_command_near_and_is_a_stop(options, blocked, speed, at):
    world = World(Scripted(speed=speed), max_speed=max(speed, 1), **options).run(at)
    world.arm.blocked = blocked
    world.until(lambda: world.cause, 4)
    assert world.supervisor.status.stop.cause is Cause.TRACKING and "is not following" in world.cause
    assert 0.25 < world.run(1).tracking_error() <= 0.3 and world.is_resting
    world.arm.blocked, rest = False, world.commands[-1]
    assert not world.run(0.5).supervisor.resume() and (world.run(2).commands[-1] > rest + 0.3).all()
    world.assert_smooth()


@each_kind
@pytest.mark.parametrize(("speed", "at"), [(0.3, 0.9), (0.5, 1.2), (0.9, 1.5)])
def test_a_blocked_arm_keeps_its_command_near_though_the_node_has_died(options, speed, at):
    world = World(Scripted(speed=speed), **options).run(at)
    world.arm.blocked, world.think = True, lambda: None
    assert world.run(2).tracking_error() <= 0.3 and world.is_resting


@each_kind
def test_an_arm_that_sticks_for_a_moment_is_waited_for(options):
    world = World(Scripted(speed=0.8), **options).run(1)
    world.arm.blocked = True
    assert world.run(0.9).pace.slowdown is Slowdown.TRACKING and world.pace.value < 0.5
    world.arm.blocked = False
    assert world.run(2).pace.value > 0.85 and world.assert_smooth().tracking_error() <= 0.3


@each_kind
@pytest.mark.parametrize(("dead_band", "speed"), [(0.04, 0.05), (0.1, 0.05), (0.1, 1)])
def test_a_servo_with_a_dead_band_sag_and_noise_runs(options, dead_band, speed):
    world = World(Wandering(1, speed=speed), lag=0.1, dead_band=dead_band, **options).with_noise(0.0015)
    assert world.run(6).supervisor.state is State.RUNNING and len(world.sent) >= 4, world.cause
    world.supervisor.pause()
    assert not world.run(1).supervisor.resume() and world.run(1).supervisor.state is State.RUNNING
    world.assert_smooth(since=100)  # the first point is a noisy reading


@pytest.mark.parametrize("grips", [True, False])
def test_a_joint_may_stand_on_what_it_holds_only_if_it_grips(grips):
    policy = Scripted(speed=0)
    policy.tamper = lambda rows: rows * [1, 1, 0] + [0, 0, 1]
    world = World(policy, kind="stream", max_first_move=2, **{"per_joint.gripper.grips": grips}).run(0.7)
    world.arm.blocked = [False, False, True]
    assert (world.run(3).supervisor.state is State.RUNNING) == grips == (world.commands[-1][2] == approx(1))
    assert grips or "per_joint.gripper.grips" in world.cause


def test_an_arm_that_is_pushed_beyond_its_tracking_error_is_a_stop_at_once():
    world = World(Scripted(speed=0.1)).run(1)
    world.arm.blocked = True
    world.run(0.4, lambda: world.arm.positions.__isub__([0, 0.01, 0]))
    assert "elbow is not following" in world.cause and "elbow is not following" in world.supervisor.resume()


@each_kind
def test_a_resume_after_frozen_readings_sets_out_from_the_command(options):
    world = World(Scripted(speed=0.5), **options).run(1)
    joints, frozen = world.joints, world.arm.positions.tolist()
    world.joints = lambda stamp, positions: joints(stamp, positions=frozen)
    world.until(lambda: world.cause).run(1).policy.speed = -0.2
    assert not world.supervisor.resume() and world.run(1.5).commands[-1][0] < frozen[0]
    world.assert_smooth()


@pytest.mark.parametrize("options", [KINDS["from its command"], KINDS["stream"]])
def test_a_controller_that_its_manager_deactivates_is_named_and_starts_again_from_the_arm(options):
    world = World(Scripted(speed=0.8), **options).run(1)
    world.controller.deactivate()
    world.run(0.2).info = replace(world.info, is_active=False)
    assert "is not active" in world.run(0.1).cause and "is not active" in world.run(1).supervisor.resume()
    world.controller.activate()
    world.info, since = replace(world.info, is_active=True), len(world.commands)
    assert not world.supervisor.resume() and world.run(1.5).assert_smooth(since).pace.value > 0.7


@pytest.mark.parametrize("after", [0.2, 0.4, 0.9])
def test_a_listener_that_wakes_late_catches_up_by_a_spline_and_not_a_step(after):
    world = World(Scripted(speed=0.5), has_state=False, tells=False, active=False, replan_steps=2).run(after)
    world.controller.activate()
    assert world.run(2).largest_step() <= 0.01 and world.tracking_error() <= 0.3


@pytest.mark.parametrize("seed", range(3))
def test_a_chunk_whose_every_copy_is_lost_makes_it_set_out_again(seed, caplog):
    world = World(Wandering(seed, speed=0.5, reach=2)).run(0.7)
    world.down.is_cut = True
    world.until(lambda: len(world.sent) == 2).run(0.02).down.is_cut = False
    assert world.run(2.5).supervisor.state is State.RUNNING and "missed a trajectory" in caplog.text
    assert world.peaks()[0] <= 1.001 and world.pace.value > 0.5


def test_a_first_message_that_is_lost_is_sent_again():
    world = World(Scripted(speed=0.5))
    world.down.is_cut = True
    world.run(0.3).down.is_cut = False
    assert world.run(1).assert_smooth().commands[-1][0] > 0.2


def test_a_brake_whose_every_copy_is_lost_is_sent_again_from_the_reference():
    world = World(Scripted(speed=0.8)).run(0.9)
    world.down.is_cut = True
    world.supervisor.deactivate()
    world.run(0.1).down.is_cut = False
    assert world.run(0.5).is_resting and not world.supervisor.status.is_commanding  # the chunk had 1.4 s to run
    world.assert_smooth()


@pytest.mark.parametrize("at", [0.7, 0.8, 0.9])
def test_late_trajectories_are_no_stop_and_the_managers_limit_holds_the_step(at):
    world = World(Wandering(0, speed=0.8)).run(at)
    world.controller.top_speed, world.down.delay, outputs = 1.2, 250 * MILLISECOND, []
    world.run(0.6, lambda: outputs.append(world.controller.output)).down.delay = 0
    assert world.run(3, lambda: outputs.append(world.controller.output)).supervisor.state is State.RUNNING
    assert np.abs(np.diff(outputs, axis=0)).max() <= 0.012 + 1e-9 and np.ptp(outputs[-100:], axis=0).max() > 0.1


@pytest.mark.parametrize("trouble", ["deaf", "slider at zero"])
def test_a_controller_that_stands_still_is_braked_and_named(trouble):
    world = World(Scripted(speed=0.8)).run(trouble != "deaf")
    world.down.is_cut, world.controller.scaling, at = trouble == "deaf", trouble == "deaf", world.commands[-1]
    assert "stands still; raise its speed scaling" in world.run(1.5).cause and world.commands[-1] == approx(
        at, abs=0.005
    )
    world.down.is_cut, world.controller.scaling, rest = False, 1, world.commands[-1]
    assert world.run(2).commands[-1] == approx(rest, abs=0.003)
    assert not world.supervisor.resume() and world.run(1).commands[-1][0] > rest[0] + 0.3


@each_kind
@pytest.mark.parametrize("scaling", [0.2, 0.5])
def test_a_stop_brakes_a_scaled_controller_too(options, scaling):
    world = World(Scripted(speed=0.8), **options)
    world.controller.scaling = scaling
    world.run(2).supervisor.pause()
    at = world.commands[-1]
    assert world.run(3).is_resting and np.abs(world.commands[-1] - at).max() < 0.3
    assert not world.supervisor.status.is_commanding


@with_and_without_state
def test_a_goal_on_the_action_server_is_another_commander_and_gets_no_brake(has_state):
    world, rest = World(Scripted(speed=0.5), has_state=has_state).run(1), np.zeros((1, 3))
    world.controller.receive(TrajectoryMessage(JOINTS, 0, [SECOND], [[-0.5] * 3], rest, rest), world.now, as_goal=True)

    def tell():
        world.info = replace(world.info, open_goals=int(world.controller.has_goal))

    assert world.run(0.5, tell).supervisor.status.stop.cause is Cause.OTHER_PUBLISHER and "action server" in world.cause
    assert not world.supervisor.resume() and "action server" in world.run(0.2, tell).supervisor.status.waiting_for
    world.until(lambda: tell() or world.supervisor.state is State.RUNNING)
    assert world.commands[-1] == approx([-0.5] * 3) and not world.controller.goals_replaced


def test_no_message_goes_out_if_the_node_stalled_while_it_made_it(monkeypatch):
    world, check = World(Wandering(0, speed=0.8)).run(0.7), Validator.check

    def stall(*arguments):
        monkeypatch.undo()
        think, world.think, count = world.think, lambda: None, len(world.messages)
        world.run(0.15).think = think
        stalls.append(count)
        return check(*arguments)

    stalls = []
    monkeypatch.setattr(Validator, "check", stall)
    assert len(world.until(lambda: stalls).messages) == stalls[0]
    assert world.run(2).assert_smooth().supervisor.state is State.RUNNING


def test_a_node_that_is_always_too_slow_to_send_says_so(monkeypatch):
    world, check = World(Scripted(speed=0.5)).run(1), Validator.check

    def slowly(*arguments):
        world.now += 40 * MILLISECOND
        return check(*arguments)

    monkeypatch.setattr(Validator, "check", slowly)
    assert "too slow to make a trajectory" in world.run(1).cause and not world.run(1).supervisor.status.is_commanding


def test_a_stop_does_not_jerk_a_controller_with_no_state_that_missed_a_message():
    world = World(Scripted(speed=0.2), has_state=False, max_speed=0.2)
    world.down.is_cut = True
    world.until(lambda: world.pace.slowdown is Slowdown.TRACKING).run(0.2).down.is_cut = False
    assert "is not following" in world.run(4).assert_smooth().cause


@each_kind
@pytest.mark.parametrize("seconds", [0.3, 0.48, 2])
def test_a_node_that_was_frozen_blames_itself_or_goes_on(options, seconds):
    world = World(Scripted(speed=0.5), **options).run(1)
    world.think, world.camera_on, world.joints_on = lambda: None, False, False
    del world.run(seconds).think
    world.supervisor.update()  # before it has read what came meanwhile
    world.camera_on = world.joints_on = True
    assert world.run(1).peaks(5)[0] <= 1.001
    if seconds == 0.3:
        assert world.supervisor.state is State.RUNNING
    else:
        assert world.supervisor.status.stop.cause is Cause.LATE and "the node itself stood still for" in world.cause


def test_a_stream_does_not_run_far_while_the_network_is_down():
    world = World(Scripted(speed=0.8), kind="stream").run(1.2)
    world.down.is_cut = world.up.is_cut = True
    world.run(0.45)
    world.down.is_cut = world.up.is_cut = False
    assert world.run(2).supervisor.state is State.RUNNING and world.tracking_error() <= 0.3


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_nothing_is_sent_until_the_controller_listens(kind):
    world = World(kind=kind)
    world.info = replace(world.info, listens=False)
    assert not world.run(1).messages and world.supervisor.status.waiting_for == "no controller listens to arm"
    world.info = replace(world.info, listens=True)
    assert world.run(1).arm.positions.min() > 0.1


def test_an_inactive_controller_is_waited_for():
    world = World(Wandering(0), active=False).run(1)
    assert not world.messages and "activate it" in world.supervisor.status.waiting_for
    world.controller.activate()
    assert world.run(2).supervisor.state is State.RUNNING and np.abs(world.arm.positions).max() > 0.1
    world.assert_smooth()


def test_a_controller_that_falls_silent_is_named():
    world = World(Wandering(0)).run(1)
    world.controller.deactivate()
    assert "silent for 0.5" in world.run(0.6).cause and "activate it" in world.supervisor.resume()


def test_an_abort_is_named_and_the_controller_is_left_where_it_holds():
    world = World(Scripted(speed=0.8))
    world.controller.tolerance = 0.2
    world.run(1.2).arm.blocked = True
    assert "aborted" in world.run(0.3).cause and world.controller.aborts == 1
    aborted, world.arm.blocked = len(world.commands), False
    assert (
        world.run(1).is_resting and world.supervisor.resume() == "" and world.run(1).supervisor.state is State.RUNNING
    )
    world.assert_smooth(since=aborted)


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("jump", [-SECOND, SECOND // 5, 60 * SECOND])
def test_a_clock_that_jumps_is_a_brake(kind, jump):
    world = World(Scripted(speed=0.8), kind=kind).run(1.2)
    world.jump_clock(jump)
    assert (
        world.run(0.5).supervisor.status.stop.cause is Cause.CLOCK and world.is_resting and world.peaks(5)[0] <= 1.001
    )


class Gazebo(World):
    def clock(self):
        return self.now - self.now % (100 * MILLISECOND)


@with_and_without_state
@pytest.mark.parametrize("at", [1.09, 1.19])
def test_nan_between_two_ticks_of_a_slow_clock_does_not_turn_time_back(at, has_state):
    world = Gazebo(Scripted(speed=0.8), has_state=has_state, use_sim_time=True).run(at)
    before = world.supervisor.now()
    world.joints(positions=[np.nan] * 3)
    world.think()
    after = world.supervisor.now()
    world.run(0.5).assert_smooth()
    assert after == before and "NaN" in world.cause


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_simulated_clock_that_ticks_ten_times_a_second(kind):
    world = Gazebo(Wandering(0), kind=kind, use_sim_time=True).run(3)
    assert world.supervisor.state is State.RUNNING and np.ptp(world.commands, axis=0).max() > 0.3
    assert world.peaks(5)[0] <= 1.41  # a tick is 4 ms after the joint state before it


@pytest.mark.parametrize("when", [0, 1])
def test_another_publisher_is_a_stop_that_names_it(when):
    world = World(Wandering(0)).run(when)
    world.info = replace(world.info, other_publisher="/teleop")
    assert world.run(1).supervisor.status.stop.cause is Cause.OTHER_PUBLISHER and "/teleop" in world.supervisor.resume()
    assert world.is_resting and bool(world.messages) == bool(when)


def test_an_arm_that_something_else_moves_is_waited_for():
    world = World(has_state=False, active=False)
    world.camera_on, world.arm.blocked = False, True
    world.run(0.1, lambda: world.arm.positions.__iadd__(0.003)).camera_on = True
    world.run(0.5, lambda: world.arm.positions.__iadd__(0.003))
    assert not world.messages and world.supervisor.status.waiting_for == "the arm is still moving"


@with_and_without_state
@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_continuous_joint_turns_through_the_wrap(kind, has_state):
    policy = Scripted(speed=0.8)
    policy.tamper = lambda rows: (rows + np.pi) % (2 * np.pi) - np.pi
    marks = {f"per_joint.{joint}.continuous": True for joint in JOINTS}
    world = World(
        policy, kind=kind, has_state=has_state, start=(2.9, 2.0, 0), wraps=JOINTS, max_tracking_error=0.3, **marks
    )
    assert world.run(3).supervisor.state is State.RUNNING and -2 < world.arm.positions[0] < 0
    assert np.diff(np.unwrap(world.commands, axis=0), axis=0).min() >= -1e-9
    world.assert_smooth()
    world.supervisor.deactivate(), world.run(1), world.supervisor.activate(), world.run(1)
    world.assert_smooth()


@with_and_without_state
@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("was_opened", [False, True])
def test_a_gripper_keeps_its_grip_through_a_stop_and_its_limits_too(kind, has_state, was_opened):
    policy = Scripted(speed=0.1)
    policy.tamper = lambda rows: rows * [1, 1, 0] - [0, 0, 5]
    own = {"per_joint.gripper.grips": True, "per_joint.gripper.min": 0.0}
    world = World(policy, kind=kind, has_state=has_state, start=(0, 0, 0.9), max_tracking_error=0.3, **own)

    def hold_an_object():
        world.arm.positions[2] = max(world.arm.positions[2], 0.8)

    move = world.arm.move
    world.arm.move = lambda *arguments: (move(*arguments), hold_an_object())
    world.run(2).camera_on = False
    assert "silent" in world.run(1.5).cause and world.controller.command[2] == pytest.approx(0, abs=1e-9)
    stopped, world.camera_on = len(world.commands), True
    if was_opened:
        world.arm.positions = np.add(world.arm.positions, [0, 0, 0.3])
        world.controller.activate()
        stopped += 1
    assert world.run(1.2).supervisor.resume() == "" and world.run(1).supervisor.state is State.RUNNING
    assert np.min(world.commands, axis=0)[2] >= -1e-9
    world.assert_smooth(since=stopped)
    assert np.max(world.commands[stopped:], axis=0)[2] == pytest.approx(1.1 * was_opened, abs=1e-3)


def test_a_stream_that_stalls_goes_on_from_where_it_was():
    world = World(Scripted(speed=0.8), kind="stream").run(1)
    stream, world.supervisor.stream = world.supervisor.stream, lambda: None
    world.run(0.1).supervisor.stream = stream
    assert np.abs(np.diff(world.run(0.5).messages, axis=0)).max() <= 0.02 + 1e-9


@with_and_without_state
def test_a_clock_that_jumps_again_before_the_next_reading(has_state):
    world = World(Scripted(speed=0.8), has_state=has_state).run(1.2)
    world.joints_on = False
    for _ in range(2):
        world.jump_clock(SECOND)
        world.run(0.02)
    assert (
        world.run(0.5).supervisor.status.stop.cause is Cause.CLOCK
        and world.is_resting
        and world.largest_step() <= 0.004
    )


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_noise_does_not_pass_for_an_arm_that_is_still_moving(kind):
    world = World(Scripted(speed=0.5), kind=kind, has_state=False, max_first_move=0.1).with_noise(0.001)
    world.camera_on = False
    world.run(0.3).camera_on = True
    assert world.run(1.5).supervisor.state is State.RUNNING and world.arm.positions.min() > 0.3
    assert world.supervisor.reset() == "" and world.run(2).supervisor.state is State.RUNNING


def test_a_forward_controller_that_is_unloaded_is_a_stop_even_for_grippers():
    world = World(Scripted(speed=0.5), kind="stream", **{f"per_joint.{joint}.grips": True for joint in JOINTS}).run(1)
    world.info = replace(world.info, listens=False)
    world.controller.deactivate()
    assert "no controller listens" in world.run(1).cause and "no controller listens" in world.supervisor.resume()
    world.controller.activate()
    assert world.run(0.5).peaks(5)[0] <= 1.001


@pytest.mark.parametrize("pause_ms", [150, 300])
def test_a_stream_keeps_its_pace_on_joint_states_that_come_in_bursts(pause_ms):
    world, pause = World(Scripted(speed=0.5), kind="stream"), pause_ms * MILLISECOND
    put = world.up.put
    world.up.put = lambda message, now: put(message, now - now % pause + pause)
    assert world.run(4).supervisor.state is State.RUNNING and world.arm.positions.min() > 1.2
    world.assert_smooth()


@pytest.mark.parametrize("call", ["pause", "end", "deactivate", "start", "reset", "change"])
@pytest.mark.parametrize("jump", [-5 * SECOND, 5 * SECOND])
def test_a_call_just_after_the_clock_has_jumped_brakes_from_where_the_command_is(call, jump):
    world = World(Scripted(speed=0.8), kind="stream").run(1)
    world.jump_clock(jump)
    world.change(max_speed=0.9) if call == "change" else getattr(world.supervisor, call)()
    assert not world.run(0.5).supervisor.status.is_commanding
    world.assert_smooth()


def test_a_chunk_is_not_sent_if_the_clock_has_jumped_since_the_robot_was_checked():
    world = World(Scripted(speed=0.8), kind="stream").run(1)
    supervisor, finish = world.supervisor, world.supervisor.finish

    def finish_after_a_jump(result):
        supervisor.check()
        world.jump_clock(SECOND)
        return finish(result, is_checked=True)

    supervisor.finish = finish_after_a_jump
    world.until(lambda: world.cause)
    assert supervisor.status.stop.cause is Cause.CLOCK and world.events[-1].plan is None


@pytest.mark.parametrize("options", [KINDS["from its command"], KINDS["stream"]])
def test_a_controller_that_is_restarted_after_a_stop_starts_again_from_the_arm(options):
    world = World(Scripted(speed=0.5), **options).run(1)
    world.arm.blocked = True
    world.until(lambda: world.cause).run(1).controller.deactivate()
    world.info = replace(world.info, is_active=False)
    world.run(0.2).controller.activate()
    world.info, world.arm.blocked = replace(world.info, is_active=True), False
    since = len(world.run(0.2).commands)
    assert not world.supervisor.resume() and world.run(1).assert_smooth(since).supervisor.state is State.RUNNING
