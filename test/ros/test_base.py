"""A mobile base beside an arm, through real rclpy."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import Twist, TwistStamped
from rclpy.parameter import Parameter
from robots import MOBILE, driving, make_arm
from std_msgs.msg import Float64MultiArray

from dpa_ros.ros.mock.node import MockRobotNode
from dpa_ros.util.clock import MILLISECOND


@pytest.mark.parametrize("kind", [Twist, TwistStamped])
def test_a_base_is_sent_what_it_takes_and_zero_when_the_node_ends(rig, kind):
    assert rig.start(driving(), **MOBILE)
    rig.listen(Float64MultiArray, "arm")
    received, runner = rig.listen(kind, "cmd_vel"), rig.node.runner
    rig.until(lambda: all(publisher.info.listens for publisher in runner.publishers.all))
    for _ in range(100):
        rig.now -= 90 * MILLISECOND
        rig.step(positions=(0.0, 0.0, 0.0))
        runner.supervisor.stream()
    rig.until(lambda: received and getattr(received[-1], "twist", received[-1]).linear.x > 0.19)
    twist = getattr(received[-1], "twist", received[-1])
    assert (twist.linear.y, twist.angular.z) == pytest.approx((0, -0.4), abs=0.02)
    rig.node.release()  # while simulated time stands still, so that no brake can run
    rig.until(lambda: getattr(received[-1], "twist", received[-1]) == Twist())


def test_the_mock_robots_base_is_driven(rig):
    wiring = MOBILE | {"controllers.base.joints": ["theta", "x"]}
    options = rig.options | {"parameter_overrides": [Parameter("use_sim_time", value=True)]}
    policy = driving()
    robot = rig.add(MockRobotNode(make_arm(policy.spec, **wiring), camera_size=(8, 8), **options))
    assert rig.start(policy, **wiring)
    rig.set_clock(rig.now)
    rig.until(lambda: all(publisher.info.listens for publisher in rig.node.runner.publishers.all))
    for _ in range(100):
        rig.tick(10 * MILLISECOND)
    np.testing.assert_allclose(robot.controllers[1].arm.velocity, [-0.4, 0.2], rtol=0.05)
    assert robot.rejected == 0


def test_check_tells_of_the_timeout_that_a_base_needs(rig):
    policy = driving()
    robot = make_arm(policy.spec, **MOBILE, input_timeout=20)
    rig.add(MockRobotNode(robot, camera_size=(32, 32), **rig.options))
    report = rig.check(robot, policy, 1)
    assert "FAIL" not in report and "ok   cmd_vel: has a subscriber" in report and "cmd_vel_timeout" in report
    assert "no position limits for elbow;" in report
