"""The policy node and the mock robot, through real rclpy, on one simulated clock."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.node import Node
from rclpy.parameter import Parameter
from robots import JOINTS, Scripted, make_arm
from rosgraph_msgs.msg import Clock
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.control.outputs.publisher import Replacement
from dpa_ros.control.status import State
from dpa_ros.mock.trajectory_controller import Rules, TrajectoryMessage
from dpa_ros.ros.messages import time_message
from dpa_ros.ros.mock.node import Behaviour, MockRobotNode
from dpa_ros.ros.policy import controller, reporter, runner
from dpa_ros.util.clock import MILLISECOND

TOPIC = "arm/joint_trajectory"
TRAJECTORY = {"controllers.arm.topic": TOPIC}
STREAM = {"controllers.arm.topic": "arm/commands", "controllers.arm.type": "stream"}


class Loop:
    def __init__(self, rig, wiring=TRAJECTORY, policy=None, **behaviour):
        self.rig, self.path = rig, []
        options = rig.options | {"parameter_overrides": [Parameter("use_sim_time", value=True)]}
        robot = MockRobotNode(make_arm(**wiring), camera_size=(8, 8), behaviour=Behaviour(**behaviour), **options)
        self.robot, self.controller = rig.add(robot), robot.controllers[0]
        assert rig.start(policy or Scripted(speed=0.6), **wiring)
        self.supervisor, self.publisher = rig.node.runner.supervisor, rig.node.runner.publishers.all[0]
        rig.set_clock(rig.now)
        rig.until(lambda: self.publisher.info.listens and not self.publisher.info.has_silent_manager)

    def run(self, seconds):
        for _ in range(round(seconds * 100)):
            self.rig.tick(10 * MILLISECOND)
            self.path.append(self.controller.command)
        return self

    def assert_within_the_limits(self):
        speeds = np.diff(self.path[::2], axis=0) * 50
        assert np.abs(speeds).max() <= 1.001 and np.abs(np.diff(speeds, axis=0)).max() * 50 <= 8


@pytest.mark.parametrize("has_control_msgs", [True, False])
def test_a_lossy_controller_is_driven_and_braked_within_the_limits(rig, request, has_control_msgs):
    pytest.importorskip("control_msgs") if has_control_msgs else request.getfixturevalue("without_control_msgs")
    loop = Loop(rig, loss=0.2, from_desired_state=not has_control_msgs)
    rig.until(lambda: loop.publisher.info.has_state == has_control_msgs)
    assert loop.run(1.3).supervisor.state is State.RUNNING and loop.path[-1][0] > 0.4
    rig.node.trigger_deactivate()
    assert not np.ptp(loop.run(0.5).path[-10:], axis=0).any() and loop.robot.rejected == 0
    loop.assert_within_the_limits()


def test_an_inactive_controller_is_waited_for(rig):
    pytest.importorskip("control_msgs")
    loop = Loop(rig, inactive=1e6)
    received = rig.listen(JointTrajectory, TOPIC)
    rig.until(lambda: loop.publisher.info.has_state)
    loop.run(0.3)
    assert rig.until_status("activate it")["state"] == "waiting" and not received
    loop.controller.activate()
    assert loop.run(0.8).path[-1][0] > 0.1
    loop.assert_within_the_limits()


def test_the_newest_controller_is_known_by_its_parameters_and_followed_at_half_speed(rig):
    pytest.importorskip("control_msgs")
    loop = Loop(rig, rules=Rules.NEWEST, scaling=0.5)
    rig.until(lambda: loop.publisher.info.has_state and loop.publisher.info.replacement is Replacement.REPLAYS)
    assert loop.run(2).supervisor.state is State.RUNNING and 0.35 < loop.path[-1][0] < 0.6
    loop.assert_within_the_limits()


def test_a_controller_whose_name_comes_late_is_not_moved_before_its_parameters_are_read(rig, monkeypatch):
    listeners = Node.get_subscriptions_info_by_topic

    def unnamed(node, topic):
        found = listeners(node, topic)
        for each in found:
            each.node_namespace, each.node_name = "_NODE_NAMESPACE_UNKNOWN_", "_NODE_NAME_UNKNOWN_"
        return found

    monkeypatch.setattr(Node, "get_subscriptions_info_by_topic", unnamed)
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: time.monotonic() / 20))  # for patience
    assert Loop(rig, from_desired_state=True).publisher.info.replacement is Replacement.FROM_COMMAND


@pytest.mark.parametrize(
    ("wiring", "kind"), [(TRAJECTORY, JointTrajectory), (STREAM, Float64MultiArray)], ids=["trajectory", "stream"]
)
def test_another_publisher_is_named_until_it_goes(rig, wiring, kind):
    loop = Loop(rig, wiring).run(0.6)
    rival = rig.probe.create_publisher(kind, wiring["controllers.arm.topic"], 1)
    rig.until_status(f"stopped: {rig.namespace}/probe publishes on arm/")
    assert not rig.call("resume").success
    rig.probe.destroy_publisher(rival)
    assert loop.run(1).path[-1][0] > 0 and rig.call("resume").message == "resumed"


def test_a_resume_that_stops_again_says_so(rig):
    policy = Scripted(speed=9)
    loop = Loop(rig, policy=policy).run(0.3)
    reply = rig.call("resume")
    assert not reply.success and "still stopped: the first action would move" in reply.message
    policy.speed = 0.5
    assert rig.call("resume").message == "resumed" and loop.robot.rejected == 0


def test_a_policy_that_the_limits_slow_is_warned_of(rig, caplog, monkeypatch):
    loop, wall = Loop(rig, policy=Scripted(speed=2)), time.monotonic()
    # A slow machine would be warned during the ramp, and not again for half a minute.
    with monkeypatch.context() as patch:
        patch.setattr(reporter, "time", SimpleNamespace(monotonic=lambda: wall))
        loop.run(1.9)
    rig.until(lambda: "The pace is 0.4" in caplog.text and "held back by max_speed (1)" in caplog.text)
    status = rig.next_status()
    assert 0.4 < float(status["pace"]) < 0.5 and status["pace_reason"].startswith("limits: ")


def test_the_last_brake_of_a_stream_goes_by_the_simulated_clock(rig, monkeypatch):
    loop, points = Loop(rig, STREAM).run(1), []
    monkeypatch.setattr(loop.publisher, "send_point", points.append)
    end, wall = rig.now + 600 * MILLISECOND, [0.0]

    def simulate(seconds):
        rig.now = min(rig.now + 10 * MILLISECOND, end)
        rig.publish("clock", Clock(clock=time_message(rig.now)))
        wall[0] += seconds

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: wall[0], sleep=simulate))
    rig.node.release()
    steps = np.diff(points, axis=0)[:, 0] if points else []
    assert len(steps) > 5 and steps[0] > 0.003 and steps[-1] < 0.0005


@pytest.mark.parametrize(
    ("wiring", "behaviour", "line"),
    [
        (TRAJECTORY, {"enforces_limits": False}, "`enforce_command_limits: true`"),
        (STREAM, {"enforces_limits": False}, "`enforce_command_limits: true`"),
        (TRAJECTORY, {"interpolates": False}, "`interpolation_method: none`"),
        (TRAJECTORY | {"controllers.arm.lead_in": False}, {}, "`interpolate_from_desired_state: true`"),
    ],
)
def test_what_a_controller_or_its_manager_lacks_is_named(rig, wiring, behaviour, line):
    loop = Loop(rig, wiring, **behaviour).run(0.3)
    assert rig.until_status(line)["state"] == "waiting" and not loop.robot.accepted


@pytest.mark.parametrize(
    ("changes", "behaviour"),
    [({"controllers.arm.limited_by_driver": True}, {}), ({}, {"rules": Rules.HUMBLE})],
    ids=["the driver does", "it cannot"],
)
def test_a_manager_need_not_always_enforce_limits(rig, changes, behaviour):
    assert Loop(rig, STREAM | changes, enforces_limits=False, **behaviour).run(0.8).path[-1][0] > 0.1


def test_a_key_that_does_nothing_on_humble_is_not_believed(rig):
    loop = Loop(rig, TRAJECTORY | {"controllers.arm.lead_in": False}, rules=Rules.HUMBLE)
    loop.robot.interfaces[0].node.declare_parameter("interpolate_from_desired_state", True)
    monitor = controller.ControllerMonitor(rig.probe, TOPIC, takes_trajectories=True)
    rig.callback(monitor.close)
    rig.until(lambda: monitor.poll() and monitor.parameters)
    assert (
        monitor.parameters["interpolate_from_desired_state"] and monitor.poll().replacement is Replacement.FROM_MEASURED
    )


def test_a_stream_goes_by_its_managers_word_that_it_is_active(rig):
    pytest.importorskip("controller_manager_msgs")
    loop = Loop(rig, STREAM).run(0.8)
    loop.controller.deactivate()
    assert "is not active" in rig.until_status("stopped")["message"] and rig.status["cause"] == "controller"


def test_a_goal_on_the_controllers_action_server_is_left_alone(rig):
    loop, rest = Loop(rig).run(0.8), np.zeros((1, 3))
    goal = TrajectoryMessage(JOINTS, 0, [1000 * MILLISECOND], [[-0.2] * 3], rest, rest)
    loop.controller.receive(goal, rig.now, as_goal=True)
    assert loop.run(1.2).path[-1] == pytest.approx([-0.2] * 3) and not loop.controller.goals_replaced
    assert "action server" in rig.until_status("stopped")["message"] and rig.status["cause"] == "other_publisher"


def test_speed_is_set_on_a_running_node_with_no_brake(rig):
    loop = Loop(rig, STREAM).run(1)
    assert rig.node.set_parameters([Parameter("speed", value=0.25)])[0].successful
    assert np.diff(loop.run(1.3).path[100:], axis=0).min() > 0.001
    assert (rig.next_status()["pace"], rig.status["pace_reason"]) == ("0.25", "speed: speed is 0.25")


def test_a_paused_node_leaves_no_publisher_where_those_are_counted(rig):
    loop = Loop(rig, {"controllers.arm.topic": "target_joint", "controllers.arm.type": "joint_state"}).run(0.8)
    assert rig.probe.count_publishers("target_joint") == 1
    assert rig.call("pause", meanwhile=lambda: loop.run(0.01)).success
    rig.until(lambda: not rig.probe.count_publishers("target_joint"))
    paused = loop.run(0.3).path[-1][0]
    assert rig.call("resume").success
    rig.until(lambda: loop.run(0.01).path[-1][0] > paused + 0.1)
    loop.assert_within_the_limits()
