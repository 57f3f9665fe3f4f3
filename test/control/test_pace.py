"""Whatever cannot keep up slows the plan, and the path stays the same."""

import numpy as np
import pytest
from pose_world import OPEN, PoseWorld, Reaching
from pytest import approx
from robots import JOINTS, PERIOD, START, Bench, Recorder, Scripted, arm_spec
from world import World

from dpa_ros.control.status import Cause, Slowdown, State
from dpa_ros.mock.trajectory_controller import Rules
from dpa_ros.spec import ImageInput, VectorInput
from dpa_ros.util.clock import MILLISECOND, SECOND

KINDS = {
    "state": {},
    "no state": {"has_state": False},
    "replays": {"rules": Rules.NEWEST},
    "stream": {"kind": "stream"},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
FAST = {"max_speed": 3, "max_tracking_error": 1}


def figure(phase):
    """A closed curve of three joints. The last tells the phase in seconds, and the first is 12 times as fast."""
    return np.stack([0.6 * np.sin(2 * phase), 0.3 * (1 - np.cos(3 * phase)), 0.1 * phase], axis=-1)


class Tracing(Scripted):
    """Goes on along `figure` from what is committed."""

    def predict(self, observation, committed=None, guide=None, whole_horizon=False):
        rows, count = super().predict(observation, committed, guide), 0 if committed is None else len(committed)
        phase = (committed[-1] if count else observation["state"][-1])[2] / 0.1
        rows[count:] = figure(phase + np.arange(1, len(rows) - count + 1) / 10)
        return rows


def off_the_path(commands):
    path = figure(np.arange(0, np.max(commands, axis=0)[2] / 0.1 + 0.5, 0.002))
    return max(np.abs(path - command).max(axis=1).min() for command in commands[::20])


def slowed_world(trouble, **options):
    world = World(Tracing(), **FAST | options | trouble.get("settings", {}))
    world.delay = trouble.get("delay", 0)
    world.arm.lag = trouble.get("lag", 0.02)
    return world


TROUBLES = {
    "nothing": ({}, None, (0.95, 1), ""),
    "speed": ({"settings": {"speed": 0.25}}, Slowdown.SPEED, (0.24, 0.26), "speed is 0.25"),
    "max_speed": ({"settings": {"max_speed": 0.25}}, Slowdown.LIMITS, (0.15, 0.5), "max_speed (0.25)"),
    "one joint": ({"settings": {"per_joint.gripper.max_speed": 0.05}}, Slowdown.LIMITS, (0.4, 0.5), "gripper is held"),
    "max_acceleration": (
        {"settings": {"max_acceleration": 0.5}},
        Slowdown.LIMITS,
        (0.2, 0.6),
        "max_acceleration (0.5)",
    ),
    "inference": ({"delay": 1500 * MILLISECOND}, Slowdown.INFERENCE, (0, 0.9), "waits for inference"),
    "lag": ({"lag": 0.4, "settings": {"max_tracking_error": 0.2}}, Slowdown.TRACKING, (0.1, 0.9), "max_tracking_error"),
}


@each_kind
@pytest.mark.parametrize(("trouble", "slowdown", "paces", "words"), TROUBLES.values(), ids=TROUBLES)
def test_the_path_is_kept_and_the_cause_of_a_low_pace_is_told(options, trouble, slowdown, paces, words):
    world = slowed_world(trouble, **options).run(5)
    assert world.supervisor.state is State.RUNNING, world.cause
    assert off_the_path(world.commands) < 0.02 and world.commands[-1][2] > 0.1 * 3 * max(paces[0], 0.2)
    assert world.pace.slowdown is slowdown and paces[0] <= world.pace.value <= paces[1]
    assert words in world.pace.explanation
    assert world.assert_smooth().tracking_error() <= world.values["max_tracking_error"]


@pytest.mark.parametrize("rules", list(Rules))
@pytest.mark.parametrize("scaling", [0.1, 0.5, 0.9])
def test_a_scaled_controller_is_followed_by_its_reference_alone(rules, scaling):
    world = slowed_world({}, rules=rules)
    world.controller.scaling = scaling
    assert world.run(6).supervisor.state is State.RUNNING, world.cause
    assert world.pace.slowdown is Slowdown.CONTROLLER and world.pace.value == approx(scaling, abs=0.06)
    assert off_the_path(world.commands) < 0.015 and world.largest_step() <= 1.2 * 0.002 * 3


@pytest.mark.parametrize("seed", range(4))
def test_a_slider_may_be_moved_at_any_time(seed):
    world, random = slowed_world({}, rules=list(Rules)[seed % 3]), np.random.default_rng(seed)
    for world.controller.scaling in (1, 0.5, 1, 0.2, 0, 0.9, 1):
        assert world.run(random.uniform(0.3, 0.8)).supervisor.state is State.RUNNING, world.cause
    assert world.run(1.5).pace.value > 0.95 and off_the_path(world.commands) < 0.015
    assert world.largest_step() <= 0.01


class TwoControllers(World):
    """The last joint is on a forward controller of its own, which follows exactly."""

    def __init__(self, **changes):
        self.stream = Recorder()
        wiring = {
            "controllers.arm.joints": JOINTS[:2],
            "controllers.last.topic": "last",
            "controllers.last.type": "stream",
        }
        super().__init__(Tracing(), **wiring | FAST | changes)
        self.both = []

    def make_publishers(self, robot):
        return [self, self.stream]

    def send(self, message):
        rows = (np.pad(own, ((0, 0), (0, 1))) for own in (message.positions, message.velocities, message.accelerations))
        super().send(type(message)(message.stamp, message.offsets, *rows))

    def take_state(self):
        state = super().take_state()
        return state and type(state)(state.stamp, *(row[:2] for row in state[1:]))

    def joints(self, stamp, positions):
        last = self.stream.points[-1] if self.stream.points else [0.0]
        self.both.append([*self.controller.command[:2], *last])
        super().joints(stamp, positions=[*positions[:2], *last])


@pytest.mark.parametrize("scaling", [1, 0.3])
def test_every_output_keeps_step_with_the_slowest(scaling):
    world = TwoControllers()
    world.controller.scaling = scaling
    both = np.array(world.run(6).both)
    assert np.abs(both - figure(both[:, 2] / 0.1)).max() < 0.08 and both[-1, 2] > 0.5 * scaling
    assert np.diff(both[:, 2]).min() >= -2e-4


@pytest.mark.parametrize("scaling", [1, 0.3, 0])
def test_a_wheel_keeps_step_with_a_scaled_controller(scaling):
    world = TwoControllers(action_parts=["shoulder", "elbow", "gripper.velocity"])
    world.policy = Scripted(speed=0.3)
    world.policy.tamper = lambda rows: np.column_stack([rows[:, :2], np.full(len(rows), 0.3)])
    world.run(1).controller.scaling = scaling
    velocities = np.array(world.run(5).stream.points)[:, 0]
    assert velocities[-50:] == approx(0.3 * scaling, abs=0.02) and -0.01 < velocities.min() < velocities.max() < 0.33
    assert velocities.sum() * 0.01 == approx(world.commands[-1][0], abs=0.06)


@pytest.mark.parametrize("slowly", [{"speed": 0.2}, {"poses.hand.max_speed": 0.02}])
def test_a_gripper_waits_until_the_hand_is_there(slowly):
    policy = Reaching((0.1, 0, 0), (0, 0, 0))
    policy.tamper = lambda rows: np.column_stack([rows[:, :7], np.where(rows[:, 0] > 0.455, 0, OPEN)])
    world = PoseWorld(policy, **slowly)
    world.until(lambda: world.gripper.goals and world.gripper.goals[-1][1] == 0)
    assert world.commands[-1][0] == approx(0.45, abs=0.004) and world.now - START > 2 * SECOND


@each_kind
def test_speed_changes_with_no_brake(options):
    world = World(Scripted(speed=0.6), **options).run(1.5)
    since = len(world.commands)
    for speed in (0.25, 1, 0.5):
        assert world.change(speed=speed).run(1.5).pace.value == approx(speed, abs=0.03)
    speeds = (np.array(world.commands[since + 25 :]) - world.commands[since:-25]) * 20
    assert speeds.min() > 0.12 and speeds[-1] == approx(0.3, abs=0.02)
    world.assert_smooth()


def test_speed_stretches_plain_rows():
    (message,) = Bench(max_speed=np.inf, speed=0.5).run(0.1).publisher.commands
    assert message.offsets.tolist() == [2 * (index + 1) * PERIOD for index in range(15)]


@pytest.mark.parametrize("slowly", [{}, {"speed": 0.2}, {"max_speed": 0.1}])
def test_the_policy_sees_the_steps_and_velocities_that_it_was_trained_on(slowly):
    state = VectorInput("state", (1.0,) * 3, (0.0,) * 3)
    spec = arm_spec(inputs=(ImageInput("camera", (32, 32)), state, VectorInput("rate", (1.0,), (0.0,))))
    world = World(
        Scripted(spec, speed=0.5),
        kind="stream",
        lag=0.01,
        **slowly,
        **{"inputs.rate.parts": ["elbow.velocity"], "inputs.state.joints": JOINTS},
    )
    joints = world.joints

    def with_velocities(stamp, positions):
        joints(stamp, positions=positions)
        world.buffer.add_rates("joint_states", stamp, JOINTS, {"velocity": world.arm.velocity}, world.now)

    world.joints = with_velocities
    observation, _ = world.until(lambda: len(world.policy.calls) == 3, 20).policy.calls[-1]
    assert np.diff(observation["state"], axis=0) == approx(0.05, rel=0.05)
    assert observation["rate"] == approx(0.5, rel=0.25)


@pytest.mark.parametrize("delay", [0.7, 1.5, 4])
@pytest.mark.parametrize("changes", [{"rate": 30}, {"replan_steps": 1}, {"max_speed": np.inf}])
def test_slow_inference_is_waited_for_and_no_row_is_skipped(delay, changes):
    world = World(Scripted(speed=0.1), round(delay * SECOND), **changes)
    world.until(lambda: len(world.sent) == 3, 20).run(0.3)
    assert world.supervisor.state is State.RUNNING and world.commands[-1][0] > 0.05
    assert max(0 if committed is None else len(committed) for _, committed in world.policy.calls) <= 8
    assert world.largest_step() <= 0.002 * 0.1 * world.supervisor.robot.settings.rate / 10 * 1.5


def test_inference_that_hangs_is_a_stop():
    world = World(inference_timeout=3).run(0.3)
    world.delay = 60 * SECOND
    assert world.run(3.3).supervisor.state is State.RUNNING and world.is_resting and world.pace.value == 0
    assert world.run(0.6).supervisor.status.stop.cause is Cause.LATE and "inference_timeout (3 s)" in world.cause
    assert "still busy" in world.supervisor.resume()


def test_a_camera_that_holds_up_a_chunk_is_waited_for_and_named():
    world = World(Scripted(speed=0.1), rate=30, input_timeout=3).run(0.3)
    world.camera_on = False
    assert world.run(1.5).pace.slowdown is Slowdown.INPUTS and "image (input camera)" in world.pace.explanation
    world.camera_on = True
    assert world.run(1.5).assert_smooth().pace.value > 0.95


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_step_is_one_straight_line_however_long_it_takes(kind):
    policy = Scripted()
    policy.tamper = lambda rows: 0 * rows + np.float32([0.45, -0.15, 0.05])
    path = np.array(World(policy, kind=kind, max_speed=0.05).run(10.5).assert_smooth().commands)
    assert np.abs(path - path[:, :1] * [1, -1 / 3, 1 / 9]).max() < 1e-3 and path[-1, 0] == approx(0.45)


@pytest.mark.parametrize("trouble", ["inference", "blocked"])
def test_a_gripper_waits_with_a_plan_that_rests_part_of_the_way(trouble):
    policy = Reaching((0.1, 0, 0), (0, 0, 0))
    policy.tamper = lambda rows: np.column_stack([rows[:, :7], np.where(rows[:, 0] > 0.545, 0, OPEN)])
    world = PoseWorld(policy, replan_steps=4).run(0.1)
    world.delay, world.hand.blocked = 9 * SECOND, trouble == "blocked"
    world.run(2)
    assert world.commands[-1][0] < 0.5 and {goal for _, goal in world.gripper.goals} == {OPEN}


@each_kind
def test_a_tight_tracking_error_only_slows_a_fast_arm(options):
    world = World(Scripted(speed=4), lag=0.01, max_speed=5, max_tracking_error=0.04, ramp_time=0, **options).run(3)
    assert world.cause == "" and world.commands[-1][0] > 0.15 and world.tracking_error() <= 0.04
    assert world.pace.slowdown is Slowdown.TRACKING


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_a_joint_outside_its_limits_comes_back_at_the_plans_pace(kind):
    world = World(kind=kind, start=(0, 0.45, 0), speed=0.01, **{"per_joint.elbow.max": 0}).run(1)
    assert 0.4 < world.commands[-1][1] < 0.44
    world = World(kind=kind, start=(0, 0.45, 0), **{"per_joint.elbow.max": 0})
    world.arm.blocked = True
    assert "elbow is not following" in world.run(3).cause and world.tracking_error() <= 0.3


@pytest.mark.parametrize(("rate", "delay"), [(200, 0), (60, 200)])
def test_chunks_that_are_too_short_for_their_latency_are_not_blamed_on_the_limits(rate, delay):
    world = World(Scripted(speed=0.02), delay * MILLISECOND, rate=rate).run(3)
    assert world.pace.value < 0.8 and world.pace.slowdown is Slowdown.INFERENCE
