"""The example config on the mock robot."""

import os
import signal
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.qos import qos_profile_sensor_data
from robots import EXAMPLE, ROOT, example_spec
from ros_rig import require_ros2_launch, running
from sensor_msgs.msg import Image
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.config.config_file import read_config
from dpa_ros.config.robot import make_robot_config
from dpa_ros.ros.mock.node import MockRobotNode

PATIENT = {"input_timeout": 20}  # these run on real time, perhaps on a busy machine


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGHUP], ids=["ctrl-c", "closed-terminal"])
def test_the_example_config_moves_the_mock_robot_and_a_signal_brakes_it(rig, checkpoint, ending):
    chunks = rig.listen(JointTrajectory, "arm_controller/joint_trajectory")
    node = rig.spawn("policy_node", config=EXAMPLE, checkpoint=checkpoint, accelerated=False, seed=0, **PATIENT)
    rig.until_status("waiting: no message from top_camera/image_raw")
    robot = rig.add(
        MockRobotNode(make_robot_config(read_config(EXAMPLE), example_spec()), cameras_apart=True, **rig.options)
    )
    starts = [controller.arm.positions.copy() for controller in robot.controllers]

    def resume_if_starved():
        if rig.status["state"] == "stopped":
            assert "report" not in rig.status["message"]
            rig.call("resume")

    def has_moved():
        return all(
            np.abs(item.arm.positions - start).max() > 1e-3
            for item, start in zip(robot.controllers, starts, strict=True)
        )

    rig.until(lambda: has_moved() and chunks and rig.status["state"] == "running", resume_if_starved)
    node.send_signal(ending)
    code, output = rig.finish(node)
    assert code == 0 and "Traceback" not in output and robot.accepted > 3
    assert not any(chunks[-1].points[-1].velocities)


def test_under_nohup_the_node_outlives_its_terminal(rig, checkpoint):
    node = rig.spawn("policy_node", host=["nohup"], config=EXAMPLE, checkpoint=checkpoint, accelerated=False)
    rig.until_status("waiting")
    node.send_signal(signal.SIGHUP)
    # The second call is answered after any handler has run.
    assert rig.call("reset").success and rig.call("reset").success
    assert node.poll() is None


def test_ros2_launch_in_shadow_mode(rig, checkpoint):
    require_ros2_launch()
    shadow = rig.listen(JointTrajectory, "policy_node/shadow_chunk")
    robot = rig.add(
        MockRobotNode(make_robot_config(read_config(EXAMPLE), example_spec()), camera_size=(48, 64), **rig.options)
    )
    arguments = (f"config:={EXAMPLE}", f"checkpoint:={checkpoint}", f"namespace:={rig.namespace}", "shadow:=true")
    with running("ros2", "launch", "dpa_ros", "policy.launch.py", *arguments) as launch:
        rig.until(lambda: shadow)
        os.killpg(launch.pid, signal.SIGINT)
        code, output = rig.finish(launch)
    assert code == 0 and robot.accepted == 0, output


@pytest.mark.parametrize("typo", ["shadwo", "Shadow", "shadow_mode"])
def test_ros2_launch_refuses_a_misspelt_shadow(rig, typo):
    require_ros2_launch()
    with running("ros2", "launch", "dpa_ros", "policy.launch.py", f"config:={EXAMPLE}", f"{typo}:=true") as launch:
        code, output = rig.finish(launch)
    assert code == 1 and "did you mean 'shadow'" in output and "process started" not in output


@pytest.mark.parametrize(
    ("argument", "reason"), [("max_speed:=-1", "max_speed must be from"), ("urdf:=arm.urdf", "no argument 'urdf'")]
)
def test_ros2_launch_passes_a_limit_on_and_refuses_an_argument_that_it_does_not(rig, checkpoint, argument, reason):
    require_ros2_launch()
    arguments = (f"config:={EXAMPLE}", f"checkpoint:={checkpoint}", argument)
    with running("ros2", "launch", "dpa_ros", "policy.launch.py", *arguments) as launch:
        code, output = rig.finish(launch)
    assert code == 1 and reason in output


def test_the_fast_dds_profile_carries_large_best_effort_frames(rig):
    camera = f"""
import time, numpy, rclpy, rclpy.qos, rclpy.signals
from dpa_ros.ros.messages import Image, image_message
rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
node = rclpy.create_node("camera")
publisher = node.create_publisher(Image, "{rig.namespace}/big", rclpy.qos.qos_profile_sensor_data)
while True:
    publisher.publish(image_message(numpy.zeros((480, 640, 3), numpy.uint8), 1))
    time.sleep(0.03)
"""
    frames, profile = [], str(ROOT / "config" / "fastdds.xml")
    rig.probe.create_subscription(Image, "big", frames.append, qos_profile_sensor_data)
    variables = {f"{name}_DEFAULT_PROFILES_FILE": profile for name in ("FASTDDS", "FASTRTPS")}
    with running(sys.executable, "-c", camera, **variables) as process:
        rig.until(lambda: len(frames) >= 10)
        process.send_signal(signal.SIGINT)
        assert "XMLPARSER" not in rig.finish(process)[1] and frames[0].width == 640
