"""What the loop makes of controllers that are late, deaf, slowed, aborted or shared."""

from dataclasses import replace

import numpy as np
import pytest
from robots import JOINTS, Recorder, Scripted
from world import Wandering, World

from dpa_ros.control.loop import State
from dpa_ros.control.stops import Cause
from dpa_ros.mock.trajectory_controller import Rules
from dpa_ros.util.clock import MILLISECOND, SECOND

EVIDENCE = pytest.mark.parametrize("reports", [True, False], ids=["reports", "readings"])


def assert_smooth(world, stride=1, since=0):
    assert max(world.peaks(stride, since)) <= 1.001, world.peaks(stride, since)


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_nothing_is_sent_until_the_controller_listens(kind):
    world = World(kind=kind)
    world.peer = replace(world.peer, listens=False)
    assert not world.run(1).messages and world.loop.waiting_for() == "no controller listens to arm"
    world.peer = replace(world.peer, listens=True)
    assert world.run(1).arm.positions.min() > 0.1


def test_an_inactive_controller_is_waited_for():
    world = World(Wandering(0), active=False).run(1)
    assert not world.messages and "activate it" in world.loop.waiting_for()
    world.controller.activate()
    assert world.run(2).loop.state is State.RUNNING and np.abs(world.arm.positions).max() > 0.1
    assert_smooth(world)


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("after", [0.1, 0.3, 1.0])
def test_an_inactive_controller_that_cannot_say_so_never_leaps_when_it_wakes(kind, after):
    world = World(Wandering(0), kind=kind, reports=False, active=False, replan_steps=1).run(after)
    world.controller.activate()
    steps = np.abs(np.diff(world.run(2).commands, axis=0)).max()
    assert steps <= (0.05 if kind == "stream" else 0.0021)
    if after == 1:
        assert world.loop.stop.cause is Cause.CONTROLLER and "is active" in world.cause and steps == 0
        assert world.loop.resume() == "" and np.abs(world.run(1).arm.positions).max() > 0.1


@EVIDENCE
@pytest.mark.parametrize("seed", range(3))
def test_a_chunk_whose_every_copy_is_lost_is_sent_again_from_the_curve_that_ran_on(reports, seed):
    world = World(Wandering(seed, reach=2), reports=reports).run(0.7)
    world.down.is_cut = True
    assert len(world.run(0.3).sent) == 2
    world.down.is_cut = False
    assert world.run(2).loop.state is State.RUNNING
    assert_smooth(world)


@EVIDENCE
def test_a_brake_whose_every_copy_is_lost_is_sent_again(reports):
    world = World(Scripted(speed=0.8), reports=reports).run(0.9)
    world.down.is_cut = True
    world.loop.deactivate()
    world.run(0.1).down.is_cut = False
    assert world.run(0.7).is_resting  # the chunk had 1.4 s to run
    assert_smooth(world)


def test_a_controller_that_takes_nothing_is_named():
    world = World(Wandering(0))
    world.down.is_cut = True
    assert "does not take its trajectories" in world.run(1.5).cause


def test_a_controller_that_falls_silent_is_named():
    world = World(Wandering(0)).run(1)
    world.controller.deactivate()
    assert "silent for 0.5" in world.run(0.6).cause and "activate it" in world.loop.resume()


@pytest.mark.parametrize("options", [{"from_desired_state": True}, {"rules": Rules.NEWEST}], ids=["desired", "newest"])
def test_a_slowed_controller_that_sets_out_from_its_command_is_followed(options):
    world = World(Scripted(speed=0.5), **options)
    world.controller.scaling = 0.5
    assert world.run(4).loop.state is State.RUNNING and world.arm.positions.min() == pytest.approx(0.95, abs=0.1)
    # Setting out from its last command, Jazzy's controller itself skips a cycle.
    assert np.diff(world.commands, axis=0).min() >= -1e-9 and world.peaks()[0] <= (1 if "rules" in options else 2)


@pytest.mark.parametrize("options", [{"from_desired_state": True}, {"rules": Rules.NEWEST}], ids=["desired", "newest"])
@pytest.mark.parametrize("seed", range(3))
def test_a_slider_that_goes_down_and_up_again_stops_nothing(options, seed):
    world, random = World(Wandering(seed), **options), np.random.default_rng(seed)
    for scaling in (1, 0.5, 1, 0.2, 0.9, 1):
        world.controller.scaling = scaling
        assert world.run(random.uniform(0.3, 1)).loop.state is State.RUNNING, world.cause
    assert world.peaks()[0] <= 2


@pytest.mark.parametrize("rules", [Rules.HUMBLE, Rules.JAZZY])
def test_any_other_slowed_controller_is_braked_and_named(rules):
    world = World(Scripted(speed=0.8), rules=rules).run(1.2)
    world.controller.scaling = 0.5
    assert "slowed to 50%" in world.run(0.1).cause and world.run(0.9).is_resting
    assert np.diff(world.commands, axis=0).min() >= -1e-4 and world.peaks()[0] <= 1.001
    assert ("interpolate_from_desired_state" in world.loop.resume()) == (rules is Rules.JAZZY)


@pytest.mark.parametrize("tells", [True, False])
@pytest.mark.parametrize(("lag", "rate", "at"), [(0, 0.5, 0), (0.1, 0.5, 0), (0.05, 0.8, 0), (0.1, 0.9, 1.3)])
def test_the_readings_alone_show_a_slowed_controller(tells, lag, rate, at):
    world = World(Wandering(1, reach=2), reports=False, tells=tells, lag=lag).run(at)
    world.controller.scaling = rate
    assert "slowed" in world.run(3).cause and world.peaks()[0] <= 1.001


@pytest.mark.parametrize("rate", [0.3, 0.5, 0.8])
@pytest.mark.parametrize(("replan_steps", "lag", "wait"), [(2, 0.02, 0), (3, 0.1, 0), (4, 0.05, 0), (4, 0.05, 2)])
def test_an_early_seam_does_not_take_a_slowed_controller_for_a_late_arm(rate, replan_steps, lag, wait):
    world = World(Scripted(speed=0), reports=False, lag=lag, replan_steps=replan_steps).with_noise(2e-4).run(wait)
    world.controller.scaling, world.policy.speed = rate, 0.9
    assert "is not following" in world.run(3).cause and world.peaks()[0] <= 1.001


def test_an_abort_is_named_and_the_controller_is_left_where_it_holds():
    world = World(Scripted(speed=0.8))
    world.controller.tolerance = 0.2
    world.run(1.2).arm.blocked = True
    assert "aborted" in world.run(0.3).cause and world.controller.aborts == 1
    aborted, world.arm.blocked = len(world.commands), False
    assert world.run(1).is_resting and world.loop.resume() == "" and world.run(1).loop.state is State.RUNNING
    assert_smooth(world, since=aborted)


def test_a_blocked_arm_is_not_pushed_on_when_only_its_readings_tell():
    world = World(Scripted(speed=0.8), reports=False, from_desired_state=True, rules=Rules.HUMBLE).run(1.2)
    world.arm.blocked = True
    assert world.run(2.5).loop.stop.cause is Cause.CONTROLLER
    np.testing.assert_allclose(world.controller.command, world.arm.positions)
    assert world.peaks()[0] <= 1.001 and np.max(world.commands) < world.arm.positions[0] + 0.4


@EVIDENCE
def test_one_blocked_joint_is_for_max_tracking_error_to_find(reports):
    world = World(Scripted(speed=0.5), reports=reports, max_tracking_error=0.2).run(1)
    stuck = world.arm.positions[1]
    world.run(1.5, lambda: world.arm.positions.__setitem__(1, stuck))
    assert world.loop.stop.cause is Cause.TRACKING and "elbow is not following" in world.cause and world.is_resting
    assert_smooth(world)


@pytest.mark.parametrize("seed", range(6))
def test_an_arm_with_sag_friction_and_noise_is_not_stopped(seed):
    world, random = (
        World(Wandering(seed, speed=(0.1, 1)[seed % 2]), reports=False, lag=0.1),
        np.random.default_rng(seed),
    )
    shown, joints = np.zeros(3), world.joints

    def worn(stamp, positions):
        np.clip(shown, np.subtract(positions, 0.015), np.add(positions, 0.015), out=shown)
        joints(stamp, positions=(shown - 0.03 * np.cos(shown) + random.normal(0, 0.0007, 3)).tolist())

    world.joints = worn
    assert world.run(8).loop.state is State.RUNNING and len(world.sent) >= 9, world.cause


@pytest.mark.parametrize("rules", list(Rules))
@pytest.mark.parametrize("skew_ms", [-80, 0, 80])
def test_a_controller_that_tells_nothing_of_itself_steps_by_a_cycle_at_most(rules, skew_ms):
    world = World(Wandering(0), rules=rules, reports=False, tells=False, skew=skew_ms * MILLISECOND).run(3)
    assert world.loop.state is State.RUNNING and world.peaks()[0] <= 2.001


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("jump", [-SECOND, SECOND // 5, 60 * SECOND])
def test_a_clock_that_jumps_is_a_brake(kind, jump):
    world = World(Scripted(speed=0.8), kind=kind).run(1.2)
    world.jump_clock(jump)
    assert world.run(0.5).loop.stop.cause is Cause.CLOCK and world.is_resting and world.peaks(5)[0] <= 1.001


class Gazebo(World):
    def clock(self):
        return self.now - self.now % (100 * MILLISECOND)


@EVIDENCE
@pytest.mark.parametrize("at", [1.09, 1.19])
def test_nan_between_two_ticks_of_a_slow_clock_does_not_turn_time_back(at, reports):
    world = Gazebo(Scripted(speed=0.8), reports=reports, use_sim_time=True).run(at)
    before = world.loop.now()
    world.joints(positions=[np.nan] * 3)
    world.think()
    after = world.loop.now()
    assert_smooth(world.run(0.5))
    assert after == before and "NaN" in world.cause


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_simulated_clock_that_ticks_ten_times_a_second(kind):
    world = Gazebo(Wandering(0), kind=kind, use_sim_time=True).run(3)
    assert world.loop.state is State.RUNNING and np.ptp(world.commands, axis=0).max() > 0.3
    assert world.peaks(5)[0] <= 1.41  # a tick is 4 ms after the joint state before it


@pytest.mark.parametrize("when", [0, 1])
def test_another_publisher_is_a_stop_that_names_it(when):
    world = World(Wandering(0)).run(when)
    world.peer = replace(world.peer, other_publisher="/teleop")
    assert world.run(1).loop.stop.cause is Cause.OTHER_PUBLISHER and "/teleop" in world.loop.resume()
    assert world.is_resting and bool(world.messages) == bool(when)


def test_an_arm_that_something_else_moves_is_waited_for():
    world = World(reports=False, active=False)
    world.camera_on = False
    world.run(0.1, lambda: setattr(world.controller, "command", world.controller.command + 0.003)).camera_on = True
    world.run(0.5, lambda: setattr(world.controller, "command", world.controller.command + 0.003))
    assert not world.messages and world.loop.waiting_for() == "the arm is still moving"


@EVIDENCE
@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_continuous_joint_turns_through_the_wrap(kind, reports):
    policy = Scripted(speed=0.8)
    policy.tamper = lambda rows: (rows + np.pi) % (2 * np.pi) - np.pi
    marks = {f"per_joint.{joint}.continuous": True for joint in JOINTS}
    world = World(policy, kind=kind, reports=reports, pose=(2.9, 2.0, 0), wraps=JOINTS, max_tracking_error=0.3, **marks)
    assert world.run(3).loop.state is State.RUNNING and -2 < world.arm.positions[0] < 0
    assert np.diff(np.unwrap(world.commands, axis=0), axis=0).min() >= -1e-9
    assert_smooth(world, stride=5)
    world.loop.deactivate(), world.run(1), world.loop.activate(), world.run(1)
    assert_smooth(world, stride=5)


@EVIDENCE
@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("was_opened", [False, True])
def test_a_gripper_keeps_its_grip_through_a_stop_and_its_limits_too(kind, reports, was_opened):
    policy = Scripted(speed=0.1)
    policy.tamper = lambda rows: rows * [1, 1, 0] - [0, 0, 5]
    own = {"per_joint.gripper.grips": True, "per_joint.gripper.min": 0.0}
    world = World(policy, kind=kind, reports=reports, pose=(0, 0, 0.9), max_tracking_error=0.3, **own)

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
    assert world.run(1.2).loop.resume() == "" and world.run(1).loop.state is State.RUNNING
    assert np.min(world.commands, axis=0)[2] >= -1e-9
    assert_smooth(world, stride=5, since=stopped)
    assert np.max(world.commands[stopped:], axis=0)[2] == pytest.approx(1.1 * was_opened, abs=1e-6)


def test_a_stream_that_stalls_goes_on_from_where_it_was():
    world = World(Scripted(speed=0.8), kind="stream").run(1)
    stream, world.loop.stream = world.loop.stream, lambda: None
    world.run(0.1).loop.stream = stream
    assert np.abs(np.diff(world.run(0.5).messages, axis=0)).max() <= 0.02 + 1e-9


def test_a_stream_does_not_run_on_while_the_link_is_down():
    world = World(Scripted(speed=0.8), kind="stream").run(1.2)
    world.down.is_cut = world.up.is_cut = True
    world.run(0.45)
    world.down.is_cut = world.up.is_cut = False
    assert world.run(2).loop.state is State.RUNNING and world.peaks(5)[0] <= 1.001 and world.arm.positions[0] > 1.5


@pytest.mark.parametrize("at", [0.65, 0.7, 0.75, 1.5])
def test_the_readings_show_a_slider_that_goes_down_shortly_before_a_seam(at):
    world = World(Scripted(speed=0.8), reports=False, tells=False).run(at)
    world.controller.scaling = 0.5
    assert "slowed" in world.run(1).cause and world.peaks()[0] <= 1.001


@EVIDENCE
def test_a_clock_that_jumps_again_before_the_next_reading(reports):
    world = World(Scripted(speed=0.8), reports=reports).run(1.2)
    world.joints_on = False
    for _ in range(2):
        world.jump_clock(SECOND)
        world.run(0.02)
    assert world.run(0.5).loop.stop.cause is Cause.CLOCK and world.is_resting and world.peaks()[0] <= 1.001


@pytest.mark.parametrize("noise", [0.001, 0.002])
@pytest.mark.parametrize(("after", "seed"), [(0.4, 0), (0.6, 14), (0.7, 0)])
def test_noise_does_not_pass_for_a_forward_controller_that_is_active(noise, after, seed):
    world = World(Scripted(speed=0.8), kind="stream", active=False).with_noise(noise, seed).run(after)
    world.controller.activate()
    assert np.abs(np.diff(world.run(1).commands, axis=0)).max() <= 0.05 + 4 * noise


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_noise_does_not_pass_for_an_arm_that_is_still_moving(kind):
    world = World(Scripted(speed=0.5), kind=kind, reports=False, max_first_move=0.1).with_noise(0.001)
    world.camera_on = False
    world.run(0.3).camera_on = True
    assert world.run(1.5).loop.state is State.RUNNING and world.arm.positions.min() > 0.3
    assert world.loop.reset() == "" and world.run(2).loop.state is State.RUNNING


def test_a_forward_controller_that_is_unloaded_is_a_stop_even_for_grippers():
    world = World(Scripted(speed=0.5), kind="stream", **{f"per_joint.{joint}.grips": True for joint in JOINTS}).run(1)
    world.peer = replace(world.peer, listens=False)
    world.controller.deactivate()
    assert "has gone" in world.run(1).cause and "no controller listens" in world.loop.resume()
    world.controller.activate()
    assert world.run(0.5).peaks(5)[0] <= 1.001


@pytest.mark.parametrize("pause_ms", [150, 300])
def test_a_stream_keeps_its_pace_on_joint_states_that_come_in_bursts(pause_ms):
    world, pause = World(Scripted(speed=0.5), kind="stream"), pause_ms * MILLISECOND
    put = world.up.put
    world.up.put = lambda message, now: put(message, now - now % pause + pause)
    assert world.run(4).loop.state is State.RUNNING and world.arm.positions.min() > 1.2
    assert_smooth(world, stride=5)


class Hand(World):
    """The gripper alone on the controller that is played, beside an arm that stays where it is."""

    def __init__(self, kind, **changes):
        policy = Scripted(speed=0)
        policy.tamper = lambda rows: rows * [1, 1, 0] + [0, 0, 1]
        wiring = {"controllers.arm.joints": ["gripper"], "controllers.rest.topic": "rest", "max_first_move": 2}
        super().__init__(policy, kind=kind, reports=False, **wiring | changes)

    def make_ports(self, robot):
        return [self if output.joints == ("gripper",) else Recorder() for output in robot.outputs]

    def send(self, command):
        fields = {
            name: np.pad(getattr(command, name), ((0, 0), (2, 0)))
            for name in ("positions", "velocities", "accelerations")
        }
        super().send(replace(command, **fields))

    def send_point(self, position):
        super().send_point(np.pad(position, (2, 0)))


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("after", [0.5, 1.0, 2.3])
def test_a_gripper_whose_controller_wakes_late_does_not_leap(kind, after):
    world = Hand(kind, active=False, **{"per_joint.gripper.grips": True}).run(after)
    world.controller.activate()
    assert world.run(4).arm.positions[2] == pytest.approx(1, abs=0.01) and world.loop.state is State.RUNNING
    assert np.abs(np.diff(world.commands, axis=0)).max() <= (0.051 if kind == "stream" else 0.0021)


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_lone_joint_may_stand_on_what_it_holds_without_being_marked(kind):
    world = Hand(kind).run(0.7)
    world.arm.blocked = True
    assert world.run(3).loop.state is State.RUNNING and world.controller.command[2] == pytest.approx(1, abs=0.01)
