"""The policy node and the mock robot, through real rclpy, on one simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.node import Node
from rclpy.parameter import Parameter
from robots import Scripted, make_arm
from rosgraph_msgs.msg import Clock
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.control.loop import State
from dpa_ros.control.port import Joining
from dpa_ros.mock.trajectory_controller import Rules
from dpa_ros.ros.messages import time_message
from dpa_ros.ros.mock.node import Behaviour, MockRobotNode
from dpa_ros.ros.policy import controller, runner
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
        self.loop, self.port = rig.node.runner.loop, rig.node.runner.outputs.ports[0]
        rig.set_clock(rig.now)
        rig.until(lambda: self.port.peer.listens)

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
    loop = Loop(rig, loss=0.2)
    rig.until(lambda: loop.port.peer.reports == has_control_msgs and loop.port.peer.joining is Joining.FROM_MEASURED)
    assert loop.run(1.3).loop.state is State.RUNNING and loop.path[-1][0] > 0.4
    rig.node.trigger_deactivate()
    assert not np.ptp(loop.run(0.5).path[-10:], axis=0).any() and loop.robot.rejected == 0
    loop.assert_within_the_limits()


def test_an_inactive_controller_is_waited_for(rig):
    pytest.importorskip("control_msgs")
    loop = Loop(rig, inactive=1e6)
    heard = rig.listen(JointTrajectory, TOPIC)
    rig.until(lambda: loop.port.peer.reports)
    loop.run(0.3)
    assert rig.until_status("activate it")["state"] == "waiting" and not heard
    loop.controller.activate()
    assert loop.run(0.8).path[-1][0] > 0.1
    loop.assert_within_the_limits()


def test_the_newest_controller_is_known_by_its_parameters_and_followed_at_half_speed(rig):
    pytest.importorskip("control_msgs")
    loop = Loop(rig, rules=Rules.NEWEST, scaling=0.5)
    rig.until(lambda: loop.port.peer.reports and loop.port.peer.joining is Joining.REPLAYS)
    assert loop.run(2).loop.state is State.RUNNING and 0.35 < loop.path[-1][0] < 0.6
    loop.assert_within_the_limits()


def test_a_controller_whose_name_comes_late_is_not_moved_before_its_parameters_are_read(rig, monkeypatch):
    listeners = Node.get_subscriptions_info_by_topic

    def unnamed(node, topic):
        found = listeners(node, topic)
        for each in found:
            each.node_namespace, each.node_name = "_NODE_NAMESPACE_UNKNOWN_", "_NODE_NAME_UNKNOWN_"
        return found

    monkeypatch.setattr(Node, "get_subscriptions_info_by_topic", unnamed)
    monkeypatch.setattr(controller, "_PATIENCE_SECONDS", 1000)
    assert Loop(rig, from_desired_state=True).port.peer.joining is Joining.FROM_COMMAND


@pytest.mark.parametrize("wiring", [TRAJECTORY, STREAM], ids=["trajectory", "stream"])
def test_another_publisher_is_named_until_it_goes(rig, wiring):
    loop = Loop(rig, wiring).run(0.6)
    rival = rig.probe.create_publisher(loop.port._publisher.msg_type, wiring["controllers.arm.topic"], 1)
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


def test_a_policy_that_the_limits_slow_is_warned_of(rig, caplog):
    Loop(rig, policy=Scripted(speed=2)).run(1.9)
    rig.until(lambda: "raise max_speed (1)" in caplog.text)


def test_the_last_brake_of_a_stream_goes_by_the_simulated_clock(rig, monkeypatch):
    loop, points = Loop(rig, STREAM).run(1), []
    monkeypatch.setattr(loop.port, "send_point", points.append)
    end, wall = rig.now + 600 * MILLISECOND, [0.0]

    def simulate(seconds):
        rig.now = min(rig.now + 10 * MILLISECOND, end)
        rig.publish("clock", Clock(clock=time_message(rig.now)))
        wall[0] += seconds

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: wall[0], sleep=simulate))
    rig.node.release()
    steps = np.diff(points, axis=0)[:, 0] if points else []
    assert len(steps) > 5 and steps[0] > 0.003 and steps[-1] < 0.0005
