"""Pose and JointState streams and a gripper's goals, through real rclpy to the mock robot."""

import logging
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import PoseArray, PoseStamped
from pose_world import HAND, HOME, OPEN, PARTS, Reaching, hand_spec
from pytest import approx
from rclpy.parameter import Parameter
from robots import ARM, START, Scripted, make_arm
from sensor_msgs.msg import Image, JointState
from umi_writer import initial_config, write_umi

from dpa_ros import load_policy
from dpa_ros.config.robot import make_robot_config
from dpa_ros.control.outputs.publisher import Goal
from dpa_ros.control.status import State
from dpa_ros.errors import InputError
from dpa_ros.mock.controllers import RejectedError
from dpa_ros.ros.messages import pose_message, read_time
from dpa_ros.ros.mock import node as mock_node
from dpa_ros.ros.mock.node import Behaviour, MockRobotNode
from dpa_ros.ros.policy import gripper_client
from dpa_ros.ros.process import ros_session
from dpa_ros.spec import ActionSpec, VectorInput
from dpa_ros.util.clock import MILLISECOND

SIMULATED = {"parameter_overrides": [Parameter("use_sim_time", value=True)]}


def start(rig, policy=None, changes=HAND, **behaviour):
    policy = policy or Reaching()
    robot = MockRobotNode(
        make_arm(policy.spec, **changes),
        lag=0.02,
        camera_size=(8, 8),
        behaviour=Behaviour(**behaviour),
        **rig.options | SIMULATED,
    )
    rig.add(robot)
    assert rig.start(policy, ARM | changes, input_timeout=5.0)
    rig.set_clock(START)
    return robot


def play_until(rig, robot, is_done):
    rig.until(is_done, lambda: rig.tick(20 * MILLISECOND))
    assert not robot.rejected


def check(rig, spec=None, **changes):
    spec = spec or hand_spec()
    policy = Reaching()
    policy.spec = spec
    return rig.check(make_arm(spec, **HAND | {"input_timeout": 20} | changes), policy, 0.3)


@pytest.mark.parametrize("kind", ["GripperCommand", "ParallelGripperCommand"])
def test_a_pose_policy_moves_the_hand_and_grips_and_a_stop_keeps_the_grip(rig, kind):
    policy, paths = Reaching(), rig.listen(PoseArray, "policy_node/path/hand")
    policy.finger = 0.01
    robot = start(rig, policy, HAND | {"controllers.gripper.effort": 20}, gripper=kind)
    (hand, gripper), supervisor = robot.controllers, rig.node.runner.supervisor
    gripper.held = 0.03
    sent = rig.listen(PoseStamped, "arm/target_frame")
    play_until(rig, robot, lambda: hand.arm.positions[0] > HOME[0] + 0.04 and paths)
    assert supervisor.state is State.RUNNING and abs(hand.arm.positions[4]) > 0.05
    assert (gripper.goal, gripper.effort, gripper.arm.positions[0]) == approx((0.01, 20, 0.03))
    assert paths[-1].header.frame_id == sent[-1].header.frame_id == "base_link"
    assert paths[-1].poses[-1].position.x > sent[-1].pose.position.x and read_time(sent[-1].header.stamp) > START
    rig.node.runner.deactivate()
    play_until(rig, robot, lambda: not supervisor.status.is_commanding)
    assert gripper.goal == approx(0.01) and robot.interfaces[0].peaks.speed.max() < 1


def test_a_umi_checkpoint_moves_the_hand_and_the_gripper_from_the_config_of_dpa_init(rig, tmp_path):
    policy = load_policy(write_umi(tmp_path / "latest.ckpt"), accelerated=False, device="cpu", seed=0)
    config = initial_config(tmp_path / "latest.ckpt", tmp_path)
    robot = MockRobotNode(
        make_robot_config(config, policy.spec), lag=0.02, camera_size=(8, 8), **rig.options | SIMULATED
    )
    rig.add(robot)
    assert rig.start(policy, {"config": str(tmp_path / "robot.yaml")}, input_timeout=5.0)
    rig.set_clock(START)
    hand, gripper = robot.controllers
    home, width = hand.arm.positions.copy(), gripper.arm.positions[0]
    play_until(
        rig,
        robot,
        lambda: abs(hand.arm.positions - home)[:3].max() > 0.01 and abs(gripper.arm.positions[0] - width) > 5e-3,
    )
    assert rig.node.runner.supervisor.state is State.RUNNING


def test_a_joint_state_stream_names_its_joints(rig):
    wiring = {"controllers.arm.topic": "target_joint", "controllers.arm.type": "joint_state"}
    robot, sent = start(rig, Scripted(), wiring), rig.listen(JointState, "target_joint")
    play_until(rig, robot, lambda: robot.controllers[0].arm.positions.min() > 0.06)
    assert sent[-1].name == ARM["joints"] and robot.interfaces[0].peaks.speed.max() < 1


def test_the_gripper_is_waited_for_and_each_trouble_with_it_is_named(rig, monkeypatch):
    robot = start(rig, inactive=np.inf)
    (hand, gripper), supervisor, server = robot.controllers, rig.node.runner.supervisor, robot.interfaces[1]
    play_until(
        rig, robot, lambda: "no gripper's action server is at gripper/gripper_cmd" in supervisor.status.waiting_for
    )
    assert not robot.accepted

    def refuse(*_):
        raise RejectedError("it is jammed")

    monkeypatch.setattr(gripper, "receive", refuse)
    hand.activate(), gripper.activate()
    rig.until(lambda: robot.rejected, lambda: rig.tick(10 * MILLISECOND))
    robot.rejected = 0
    play_until(rig, robot, lambda: "rejected a goal" in str(supervisor.status.stop))
    monkeypatch.undo()
    play_until(rig, robot, lambda: supervisor.state is State.RUNNING or (supervisor.resume() and False))
    play_until(rig, robot, lambda: rig.node.runner.publishers.all[1].info.goal is Goal.ACCEPTED)
    gripper.deactivate(), server.close()
    play_until(rig, robot, lambda: "gripper/gripper_cmd has gone" in str(supervisor.status.stop))


@pytest.fixture
def wall(monkeypatch):
    """The gripper client's clock, which runs on and can be put forward."""
    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    monkeypatch.setattr(gripper_client, "time", clock)
    return clock


def gripper_and_client(rig):
    robot = make_arm(hand_spec(), **HAND)
    mock_robot = rig.add(MockRobotNode(robot, camera_size=(8, 8), **rig.options))
    publisher = gripper_client.GripperClient(rig.probe, robot, robot.controllers[1])
    rig.callback(publisher.close)
    rig.until(lambda: publisher.info.listens, publisher.poll)
    return mock_robot, publisher


def test_a_goal_that_never_ends_is_a_warning_and_one_never_answered_is_overdue(rig, wall, caplog):
    mock_robot, publisher = gripper_and_client(rig)
    publisher.send_point(np.array([0.0]))
    rig.until(lambda: publisher._result and publisher._result.done())
    wall.ahead += 6
    publisher.poll()
    assert publisher._result.result().result.reached_goal and "has not ended" not in caplog.text
    mock_robot.controllers[1].deactivate()
    publisher.send_point(np.array([OPEN]))
    rig.until(lambda: publisher.info.goal is Goal.ACCEPTED)
    wall.ahead += 6
    publisher.poll()
    assert "has not ended" in caplog.text
    rig.executor.remove_node(mock_robot)
    publisher.send_point(np.array([OPEN]))
    assert publisher.info.goal is Goal.AWAITED
    wall.ahead += 31
    publisher.poll()
    assert publisher.info.goal is Goal.OVERDUE


def test_answers_that_come_seconds_late_are_no_trouble_unless_one_is_a_rejection(rig, wall, monkeypatch):
    mock_robot, publisher = gripper_and_client(rig)

    def after(*waits):
        for seconds in waits:
            publisher.send_point(np.array([OPEN]))
            wall.ahead += seconds
        publisher.poll()
        return publisher.info.goal

    def refuse_and_fall_silent(*_):
        rig.executor.remove_node(mock_robot)
        raise RejectedError("it is jammed")

    assert after(6, 6) is Goal.AWAITED  # nothing spins, so nothing is answered
    rig.until(lambda: publisher.info.goal is Goal.ACCEPTED)
    assert after(12, 12) is Goal.AWAITED and after(12) is Goal.OVERDUE
    rig.until(lambda: publisher.info.goal is Goal.ACCEPTED)
    monkeypatch.setattr(mock_robot.controllers[1], "receive", refuse_and_fall_silent)
    after(0, 0)  # the newer goal is never answered
    rig.until(lambda: publisher.info.goal is Goal.REJECTED)


def test_another_publisher_of_poses_is_a_stop(rig):
    robot = start(rig)
    rig.publisher(PoseStamped, "arm/target_frame")
    play_until(
        rig, robot, lambda: "probe publishes on arm/target_frame too" in str(rig.node.runner.supervisor.status.stop)
    )


@pytest.mark.parametrize("has_gripper", [True, False])
def test_shadow_mode_shows_the_path_and_has_no_way_to_the_robot(rig, has_gripper):
    paths, policy, changes = rig.listen(PoseArray, "policy_node/path/hand"), Reaching(), HAND
    if not has_gripper:
        policy.spec = replace(policy.spec, action=ActionSpec((0.2,) * 7, HOME))
        changes = {name: value for name, value in HAND.items() if "gripper" not in name and "finger.m" not in name} | {
            "action_parts": PARTS[:2]
        }
    robot = start(rig, policy, changes | {"shadow": True})
    play_until(rig, robot, lambda: paths)
    assert paths[0].poses[0].position.x == approx(HOME[0]) and paths[0].poses[-1].position.x > HOME[0] + 0.05
    assert not rig.probe.count_publishers(f"{rig.namespace}/arm/target_frame") and not robot.accepted
    assert not rig.probe.count_subscribers(f"{rig.namespace}/gripper/gripper_cmd/_action/feedback")


def test_without_control_msgs_a_gripper_action_is_refused_with_the_cure(rig, without_control_msgs, caplog):
    with caplog.at_level(logging.ERROR):
        assert not rig.start(Reaching(), ARM | HAND)
    assert "needs control_msgs" in caplog.text and "Traceback" not in caplog.text
    assert "FAIL gripper/gripper_cmd: a controller of type gripper_action needs control_msgs" in check(rig)


def test_without_control_msgs_the_mock_robot_says_so(without_control_msgs):
    with pytest.raises(InputError, match="needs control_msgs"), ros_session():
        MockRobotNode(make_arm(hand_spec(), **HAND), camera_size=(8, 8))


def test_the_mock_robot_rejects_a_pose_in_another_frame(rig):
    robot = rig.add(MockRobotNode(make_arm(hand_spec(), **HAND), camera_size=(8, 8), **rig.options))
    rig.until(lambda: robot.rejected, lambda: rig.publish("arm/target_frame", pose_message(np.array(HOME), "map", 1)))


def test_the_mock_robots_cameras_can_have_a_participant_and_so_a_memory_segment_of_their_own(rig):
    rig.add(MockRobotNode(make_arm(hand_spec(), **HAND), camera_size=(8, 8), cameras_apart=True, **rig.options))
    frames, poses = rig.listen(Image, "image"), rig.listen(PoseStamped, "pose")
    rig.until(lambda: frames and poses)
    (camera,), (hand,) = (rig.probe.get_publishers_info_by_topic(f"{rig.namespace}/{t}") for t in ("image", "pose"))
    assert camera.endpoint_gid[:12] != hand.endpoint_gid[:12]


def test_check_passes_a_sound_hand_with_every_kind_of_source_and_moves_nothing(rig):
    more = {
        "wrenches.wrist.topic": "wrench",
        "arrays.skin.topic": "skin",
        "poses.cup.topic": "cup",
        "inputs.state.parts": PARTS,
        "inputs.more.parts": ["wrist.torque", "skin", "cup.position", "finger.velocity", "finger.effort"],
    }
    bounds = {"low": (1.0,) * 7 + (-1.0,) * 2, "high": (2.0,) * 9}
    spec = hand_spec(VectorInput("more", (1.0,) * 9, (0.0,) * 9, **bounds))
    robot = rig.add(MockRobotNode(make_arm(spec, **HAND | more), camera_size=(8, 8), **rig.options))
    rig.until(lambda: rig.probe.count_publishers(f"{rig.namespace}/gripper/gripper_cmd/_action/feedback"))
    report = check(rig, spec, **more)
    assert "FAIL" not in report and "ok   more: within the training range" in report and not robot.accepted, report
    assert "gripper/gripper_cmd: takes control_msgs/action/GripperCommand" in report and "frame, 'base_link'" in report


def test_check_finds_a_wrong_frame_and_a_misspelt_action(rig, monkeypatch):
    rig.add(MockRobotNode(make_arm(hand_spec(), **HAND), camera_size=(8, 8), **rig.options))
    monkeypatch.setattr(mock_node, "FRAME", "world")
    rig.until(lambda: rig.probe.count_publishers(f"{rig.namespace}/gripper/gripper_cmd/_action/feedback"))
    report = check(rig, **{"controllers.gripper.topic": "gripper/griper_cmd"})
    assert "FAIL arm/target_frame: commands will be in the measured pose's frame, 'world', but" in report
    assert "it has no action server" in report and "did you mean 'gripper/gripper_cmd'" in report
