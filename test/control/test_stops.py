"""Each fault gives a brake and a named cause, and the robot stays stopped until it is resumed."""

import threading

import numpy as np
import pytest
from robots import Bench, Scripted
from world import World

from dpa_ros.check import findings, inputs
from dpa_ros.control import inference
from dpa_ros.control.status import Cause, State
from dpa_ros.errors import DeviceError
from dpa_ros.util.clock import MILLISECOND, SECOND


def moving(**changes):
    return World(Scripted(speed=0.8), **changes).run(1.05)


def failing(error):
    def tamper(_):
        raise error

    return tamper


def assert_braked(world, cause, words):
    assert (
        world.supervisor.state is State.STOPPED and world.supervisor.status.stop.cause is cause and words in world.cause
    )
    assert world.run(0.45 + 0.5 * (not world.has_state)).assert_smooth().is_resting
    assert np.diff(world.commands, axis=0).min() >= -1e-4  # never back to where the arm was measured


def assert_stays_stopped_until_resumed(world):
    world.camera_on = world.joints_on = True
    world.policy.tamper, world.delay = lambda actions: actions, 0
    count, rest = len(world.messages), world.controller.command
    assert len(world.run(2).messages) == count and world.supervisor.resume() == ""
    assert world.run(0.8).supervisor.state is State.RUNNING and (world.controller.command > rest + 0.05).all()
    world.assert_smooth()


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("timeout", [0.5, 0.2])
def test_a_silent_camera(timeout, kind):
    world = moving(input_timeout=timeout, kind=kind)
    world.camera_on = False
    assert world.run(timeout - 0.06).supervisor.state is State.RUNNING
    assert_braked(world.run(0.08), Cause.INPUT, "image (input camera) has been silent")
    assert "image" in world.supervisor.resume()
    assert_stays_stopped_until_resumed(world)


@pytest.mark.parametrize("options", [{}, {"has_state": False}, {"kind": "stream"}])
def test_silent_joints(options):
    world = moving(**options)
    world.joints_on = False
    assert_braked(world.run(0.55), Cause.INPUT, "joint_states (joint shoulder)")
    assert_stays_stopped_until_resumed(world)


@pytest.mark.parametrize("series", ["camera", "joints"])
def test_an_input_that_repeats_one_stamp(series):
    world = moving()
    frozen, positions = world.now, world.arm.positions.tolist()
    repeat = world.frame if series == "camera" else lambda stamp: world.joints(stamp, positions=positions)
    setattr(world, f"{series}_on", False)
    assert_braked(world.run(0.55, lambda: repeat(frozen)), Cause.INPUT, "repeats one stamp")


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_nan_in(value):
    world = moving()
    world.joints(positions=[world.arm.positions[0], value, world.arm.positions[2]])
    assert_braked(world.run(0.01), Cause.INPUT, "(joint elbow) sent NaN")
    assert_stays_stopped_until_resumed(world)


@pytest.mark.parametrize("options", [{}, {"has_state": False}, {"kind": "stream"}])
def test_a_reading_that_jumps_is_not_used_unless_later_ones_bear_it_out(options):
    world = moving(replan_steps=1, **options)
    world.joints(positions=(world.arm.positions - 0.15).tolist())
    assert world.run(0.5).supervisor.state is State.RUNNING
    assert min(np.diff(observation["state"], axis=0).min() for observation, _ in world.policy.calls[1:]) >= 0
    joints = world.joints
    world.joints = lambda stamp, positions: joints(stamp, positions=np.add(positions, 1).tolist())
    assert_braked(world.run(0.15), Cause.TRACKING, "is not following")


@pytest.mark.parametrize("place", [0.15, 0.45, 2])
@pytest.mark.parametrize("period", [0.06, 0.5])
def test_a_second_publisher_is_never_shown_to_the_policy_and_is_a_stop(place, period):
    bench = Bench(Scripted(speed=0), replan_steps=1)
    bench.joint_positions = np.full(3, place)
    for _ in range(8):
        bench.run(period).joints(bench.now + MILLISECOND, positions=[0.0, 0.0, 0.0])
    assert bench.run(0.1).supervisor.status.stop.cause is Cause.INPUT and "second publisher" in bench.cause
    assert min(observation["state"].min() for observation, _ in bench.policy.calls) == pytest.approx(place)


def test_nan_before_any_motion_only_delays_the_start():
    bench = Bench()
    bench.joint_positions = np.full(3, np.nan)
    assert "NaN" in bench.run(1).supervisor.status.waiting_for
    bench.joint_positions = np.zeros(3)
    assert bench.run(0.1).supervisor.state is State.RUNNING


@pytest.mark.parametrize(
    ("tamper", "cause", "words"),
    [
        (lambda actions: actions * np.nan, Cause.POLICY, "the policy gave NaN"),
        (failing(DeviceError("out of memory", needs_restart=False)), Cause.DEVICE, "CUDA error: out of memory"),
        (failing(KeyError("surprise")), Cause.POLICY, "inference failed: KeyError"),
    ],
)
def test_inference_that_goes_wrong(tamper, cause, words):
    world = moving()
    world.policy.tamper = tamper
    assert_braked(world.run(0.65), cause, words)
    assert_stays_stopped_until_resumed(world)


def test_a_cuda_error_that_needs_a_restart_says_so():
    world = moving()
    world.policy.tamper = failing(DeviceError("illegal address", needs_restart=True))
    assert_braked(world.run(0.65), Cause.DEVICE, "restart the node")
    assert "restart" in world.supervisor.resume() and "restart" in world.supervisor.reset()
    world.supervisor.deactivate()
    assert "restart" in world.supervisor.activate() and world.run(1).supervisor.state is State.INACTIVE


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("trouble", ["late", "outside", "far", "deactivated"])
def test_a_node_that_never_moved_the_robot_sends_nothing(kind, trouble):
    start, delay = [45.0 * (trouble == "outside")] * 3, 20 * SECOND * (trouble in ("late", "deactivated"))
    world = World(
        Scripted(speed=9 if trouble == "far" else 0),
        delay,
        kind=kind,
        start=start,
        inference_timeout=2,
        **{"per_joint.elbow.max": 1},
    )
    world.run(0.5 if trouble == "deactivated" else 3)
    assert bool(world.cause) == (trouble != "deactivated")
    world.supervisor.deactivate()
    assert not world.run(1).messages


def test_deactivating_brakes_several_times_and_discards_the_chunk_under_way():
    world = World(delay=200 * MILLISECOND).run(0.9)
    count = len(world.messages)
    world.supervisor.deactivate()
    assert world.run(2).supervisor.state is State.INACTIVE and len(world.sent) == 1 and len(world.messages) >= count + 3
    world.supervisor.activate()
    assert world.run(0.3).supervisor.state is State.RUNNING and world.policy.calls[-1][1] is None


def test_activating_a_stopped_node_starts_it_or_names_what_is_wrong_now():
    world = moving()
    world.policy.tamper = lambda actions: actions * np.nan
    world.run(1).supervisor.deactivate()
    world.policy.tamper, world.camera_on = lambda actions: actions, False
    assert (
        world.run(1).supervisor.activate() == ""
        and not world.run(0.1).cause
        and "image" in world.supervisor.status.waiting_for
    )
    world.camera_on = True
    assert world.run(0.2).supervisor.state is State.RUNNING


def test_reset_clears_the_history_the_committed_actions_and_the_stop():
    world = moving(delay=50 * MILLISECOND)
    world.camera_on = False
    assert world.run(1).supervisor.reset() == ""
    assert world.supervisor.state is State.WAITING and world.buffer.newest_stamp() is None
    world.camera_on = True
    world.run(0.2)
    assert world.policy.resets == 2 and world.policy.calls[-1][1] is None


def test_a_reset_brakes_a_controller_and_sends_nothing_on_action_chunk():
    world = moving()
    world.camera_on = False
    assert world.supervisor.reset() == "" and world.run(0.4).is_resting
    bench = Bench().run(0.1)
    assert bench.supervisor.reset() == "" and len(bench.publisher.commands) == 1


def test_shadow_plans_from_the_measured_pose_since_nothing_follows_it():
    bench = Bench(delay=50 * MILLISECOND, shadow=True, max_tracking_error=0.01, **{"controllers.arm.topic": "a"}).run(3)
    assert bench.supervisor.state is State.RUNNING and all(committed is None for _, committed in bench.policy.calls)
    assert len(bench.publisher.commands) == 4 and all(
        command.positions[0, 0] < 0.021 for command in bench.publisher.commands
    )


def test_action_chunk_never_runs_away_from_a_robot_that_does_not_follow():
    bench = Bench(Scripted(speed=0.5)).run(3)
    assert "not following" in bench.cause and bench.publisher.commands[-1].positions.max() <= 0.3


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("age_ms", [110, 400])
def test_late_readings_only_slow_the_arm(age_ms, kind):
    world = World(Scripted(speed=0.8), 30 * MILLISECOND, kind=kind, lag=0, replan_steps=1)
    put = world.up.put
    world.up.put = lambda message, now: put(message, now + age_ms * MILLISECOND)
    assert world.run(3).supervisor.state is State.RUNNING and world.arm.positions.min() > 1


def test_late_stamps_slow_the_plan_and_dpa_check_names_them():
    bench = Bench(Scripted(speed=0.01), delay=30 * MILLISECOND, rate=30, replan_steps=1)
    bench.joints_on = False
    bench.run(3, lambda: bench.joints(bench.now - 480 * MILLISECOND))
    assert bench.supervisor.state is State.RUNNING and len(bench.sent) > 3
    found = inputs.timing(bench.supervisor.robot, bench.buffer, dict.fromkeys(bench.buffer.series, 100), bench.now)
    assert any(item.level == findings.WARN and "0.48 s behind" in item.text for item in found)


def test_a_second_publisher_of_the_joints_keeps_the_arm_from_starting():
    bench = Bench()
    bench.joint_positions, bench.camera_on = np.ones(3), False
    for _ in range(10):
        bench.run(0.2).joints(bench.now + MILLISECOND, positions=[0.0, 0.0, 0.0])
        bench.camera_on = True
    assert not bench.sent and "publisher" in bench.supervisor.status.waiting_for


def test_closing_does_not_wait_for_ever_on_hung_inference(caplog):
    worker, release = inference.InferenceThread(), threading.Event()
    thread = worker.submit(threading.current_thread).result()
    assert thread.daemon
    hung = worker.submit(release.wait)
    worker.close()
    assert not hung.done() and "left behind" in caplog.text
    release.set()
    thread.join()


def test_an_arm_is_not_blamed_for_the_points_that_a_stalled_node_did_not_send():
    world = World(Scripted(speed=0.5), kind="stream", max_tracking_error=0.15).run(1.2)
    world.think = lambda: None
    world.run(0.4)
    del world.think
    world.supervisor.update()  # before the stream has its turn
    assert world.run(1).supervisor.state is State.RUNNING, world.cause
    assert world.peaks(5)[0] <= 1.001


def test_a_reference_from_before_a_simulation_started_again_is_not_led_in_from():
    world = World(Scripted(speed=0.1), use_sim_time=True).run(2)
    world.state_wire.is_cut = True
    world.run(0.03).now -= 100 * SECOND
    world.jumped -= 100 * SECOND
    world.controller.deactivate()
    world.arm.positions, world.controller.time = np.zeros(3), world.now
    world.controller.activate()
    sent = len(world.messages)
    assert "publishes no controller_state" in world.run(0.5).supervisor.status.waiting_for
    assert len(world.messages) == sent
    since, world.state_wire.is_cut = len(world.commands), False
    assert world.run(1.5).assert_smooth(since).commands[-1][0] > 0.1
