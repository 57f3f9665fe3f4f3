"""`dpa check`, against the mock robot."""

import shlex
import shutil
import socket
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

import rclpy
from rcl_interfaces.srv import GetParameters
from rclpy.qos import qos_profile_sensor_data
from robots import EXAMPLE, Scripted, arm_spec, make_arm
from ros_rig import Rig, running
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.check import motion
from dpa_ros.cli.main import main
from dpa_ros.mock.trajectory_controller import Rules
from dpa_ros.ros.mock.node import Behaviour, MockRobotNode
from dpa_ros.ros.tools.checker import Checker

WIRING = {"controllers.arm.topic": "arm/joint_trajectory"}
PATIENT = {"input_timeout": 20}  # these run on real time, perhaps on a busy machine


def check(rig, policy=None, seconds=0.4, **changes):
    return rig.check(make_arm(**PATIENT | changes), policy or Scripted(), seconds)


def mock_robot(rig, behaviour=None, **changes):
    node = rig.add(MockRobotNode(make_arm(**changes), camera_size=(24, 32), behaviour=behaviour, **rig.options))
    frames = rig.listen(Image, "image")
    rig.until(lambda: frames)
    return node


def test_check_passes_a_sound_robot_and_moves_nothing(rig):
    robot = mock_robot(rig)
    report = check(rig, seconds=1)
    for line in ("ok   image: published reliably", "ok   state: within", "ok   first move", "ok   action_chunk"):
        assert line in report
    assert "32x24 is fitted to 32x32" in report and "no position limits for shoulder" in report
    assert "latency: " in report and robot.accepted == rig.probe.count_publishers("action_chunk") == 0


def test_check_finds_wrong_topics_types_and_joints(rig):
    mock_robot(rig)
    rig.listen(Float64MultiArray, "arm")
    joints = ["shoulder", "elbo", "gripper"]
    report = check(rig, joints=joints, **{"inputs.camera.topic": "imag", "controllers.arm.topic": "arm"})
    assert "FAIL imag: nothing publishes it" in report and "did you mean 'image'" in report
    assert "did you mean 'elbow'" in report and "FAIL arm: it carries std_msgs/msg/Float64MultiArray" in report


def test_check_finds_bad_qos_stamps_and_transport(rig, monkeypatch):
    monkeypatch.setattr(socket.socket, "getsockopt", lambda *_: 2 * 212_992)
    camera = rig.publisher(Image, "image", qos_profile_sensor_data)
    rig.probe.create_timer(0.03, lambda: camera.publish(Image(height=1, width=1, encoding="mono8", data=[0])))
    report = check(rig, seconds=0.7)
    assert "are lost; run `sudo sysctl" in report and "has zero stamps" in report
    with Rig() as other:  # one participant cannot use two types on a topic
        other.publisher(CompressedImage, f"{rig.namespace}/jpeg")
        rig.until(lambda: rig.probe.count_publishers("jpeg"))
        assert "it carries sensor_msgs/msg/CompressedImage" in check(rig, **{"inputs.camera.topic": "jpeg"})


def test_check_finds_wrong_units_and_a_slow_camera(rig):
    mock_robot(rig, **{"per_joint.elbow.offset": -2})
    policy = Scripted()
    policy.tamper = np.zeros_like
    report = check(rig, policy, seconds=1, rate=60)
    assert "FAIL state: elbow is 2, where training saw -0.3 to 0.3" in report and "below the policy's 60 Hz" in report
    assert "FAIL first move: the first action would move elbow from 2 to 0" in report


def test_check_finds_a_forward_controller_with_another_joint_order(rig):
    controller = rig.add(rclpy.create_node("forward", **rig.options))
    controller.declare_parameter("joints", ["elbow", "shoulder", "gripper"])
    controller.create_subscription(Float64MultiArray, "~/commands", lambda _: None, 1)
    report = check(rig, **{"controllers.arm.topic": "forward/commands", "controllers.arm.type": "stream"})
    assert "FAIL forward/commands: the controller has the joints elbow, shoulder, gripper" in report


STREAM = {"controllers.arm.topic": "arm/commands", "controllers.arm.type": "stream"}
GRIPS = {"per_joint.gripper.grips": True}
DRIVER = {"controllers.arm.limited_by_driver": True}


@pytest.mark.parametrize(
    ("wiring", "behaviour", "expected"),
    [
        (WIRING, {}, ["ok   active, and its manager limits"]),
        (WIRING, {"inactive": np.inf}, ["FAIL the controller of arm/joint_trajectory is not active"]),
        (WIRING, {"interpolates": False}, ["FAIL the controller of arm/joint_trajectory steps from point to point"]),
        (WIRING, {"scaling": 0.5}, ["ok   active", "warn its speed scaling is at 50%"]),
        (WIRING | GRIPS, {"tolerance": 0}, ["ok   active", "warn it has no path tolerance for shoulder, elbow; set"]),
        (WIRING, {"rules": Rules.HUMBLE}, ["warn no controller manager tells whether a command that comes late"]),
        (STREAM, {"inactive": np.inf}, ["FAIL the controller of arm/commands is not active"]),
        (STREAM, {"enforces_limits": False}, ["FAIL nothing would limit"]),
        (STREAM | DRIVER, {"enforces_limits": False}, ["ok   active, and its driver limits"]),
    ],
)
def test_check_holds_each_controller_to_the_nodes_contract(rig, wiring, behaviour, expected):
    mock_robot(rig, Behaviour(**{"tolerance": 0.35} | behaviour), **wiring)
    subject = f"{wiring['controllers.arm.topic']}: "
    lines = [line.replace(subject, "") for line in check(rig, **wiring).splitlines() if line[5:].startswith(subject)]
    assert [line[: len(start)] for line, start in zip(lines[1:], expected, strict=True)] == expected


def test_without_control_msgs_check_names_the_line_that_the_controller_needs(rig, request):
    mock_robot(rig, **WIRING)
    request.getfixturevalue("without_control_msgs")
    assert "add `interpolate_from_desired_state: true`" in check(rig, **WIRING)


def test_check_says_that_a_subscriber_with_no_manager_may_be_inactive(rig):
    rig.listen(JointTrajectory, "arm/joint_trajectory")
    assert "warn arm/joint_trajectory: no controller manager tells whether it is active" in check(rig, **WIRING)


def test_check_fails_another_publisher_on_a_command_topic(rig):
    mock_robot(rig, **WIRING)
    rig.publisher(JointTrajectory, "arm/joint_trajectory")
    assert "FAIL arm/joint_trajectory: it is already published by probe" in check(rig, **WIRING)
    assert "already published" not in check(rig, allow_idle_publishers=True, **WIRING)


def test_check_warns_of_a_policy_that_the_speed_limit_will_slow(rig):
    mock_robot(rig)
    assert "ok   pace" in check(rig, Scripted(speed=0.9))
    assert "warn pace: the policy asks shoulder for 2, and its max_speed is 1" in check(rig, Scripted(speed=2))


def test_check_finds_a_missing_clock(rig):
    assert "FAIL /clock: simulated time stands still" in check(rig, seconds=0.1, use_sim_time=True)


@pytest.mark.parametrize(("inference", "level"), [(0.1, "ok"), (0.5, "warn"), (3, "warn"), (11, "FAIL")])
def test_latency_against_the_budget(inference, level):
    assert motion.latency(make_arm(arm_spec(action_steps=12)), 0.02, inference, "eager").level == level


def test_the_check_command_fails_with_no_robot(rig, checkpoint, capsys):
    options = ["--checkpoint", str(checkpoint), "--namespace", rig.namespace, "--seconds", "0.1"]
    assert main(["check", str(EXAMPLE), *options]) == 1
    assert "top_camera/image_raw: nothing publishes it" in capsys.readouterr().out


@pytest.mark.parametrize("own", ["/**", "policy_node", "renamed"])
def test_check_leaves_out_another_namespaces_section_as_the_node_does(own, tmp_path, capsys):
    sections = {own: "max_speed: -1", "/sim/policy_node": "max_speed: -2"}
    (config := tmp_path / "arms.yaml").write_text(
        "\n".join(f"{name}: {{ros__parameters: {{{line}}}}}" for name, line in sections.items())
    )
    assert main(["check", str(config)]) == 1
    assert ("none for /policy_node" if own == "renamed" else "not '-1'") in capsys.readouterr().err
    assert main(["check", str(config), "--namespace", "sim"]) == 1 and "not '-2'" in capsys.readouterr().err


def test_the_line_that_check_suggests_starts_the_node_in_shadow(rig, checkpoint, tmp_path, capsys, monkeypatch):
    config = shutil.copy(EXAMPLE, tmp_path / "my arm #2: $HOME's.yaml")
    monkeypatch.setattr(Checker, "check", lambda *_: [])
    with monkeypatch.context() as no_ros2:
        no_ros2.setenv("PATH", str(tmp_path))
        assert main(["check", str(config), "--checkpoint", str(checkpoint), "--namespace", rig.namespace]) == 0
    *_, line, verdict = capsys.readouterr().out.splitlines()
    assert verdict == "Ready: failures 0, warnings 0"
    program, *arguments = shlex.split(line)
    with running(sys.executable, "-m", f"dpa_ros.cli.{program}", *arguments, *rig.remaps):
        rig.until_status("waiting: no message from top_camera/image_raw")
        assert rig.call("get_parameters", GetParameters, names=["shadow"]).values[0].bool_value
