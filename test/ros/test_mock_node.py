"""`dpa standin`: the mock robot as ROS sees it."""

import sys

import pytest

pytest.importorskip("rclpy")

import numpy as np
import rclpy
import yaml
from action_msgs.msg import GoalStatus, GoalStatusArray
from builtin_interfaces.msg import Duration
from rcl_interfaces.srv import GetParameters, ListParameters
from rclpy.parameter import Parameter, parameter_value_to_python
from rclpy.qos import ReliabilityPolicy
from robots import EXAMPLE, JOINTS, START, make_arm
from ros_rig import PATIENCE, running
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from dpa_ros.cli.main import main
from dpa_ros.config.config_file import read_config
from dpa_ros.errors import DpaError
from dpa_ros.mock.trajectory_controller import Rules, TrajectoryMessage
from dpa_ros.ros.messages import read_time
from dpa_ros.ros.mock.node import Behaviour, MockRobotNode
from dpa_ros.util.clock import MILLISECOND, SECOND

TOPIC = "arm/joint_trajectory"
WIRING = {"controllers.arm.topic": TOPIC}


def start(rig, changes=WIRING, **behaviour):
    """On the rig's clock, with joints that follow at once."""
    options = rig.options | {"parameter_overrides": [Parameter("use_sim_time", value=True)]}
    robot = MockRobotNode(make_arm(**changes), lag=0, camera_size=(8, 8), behaviour=Behaviour(**behaviour), **options)
    rig.node = rig.add(robot)
    rig.set_clock(START)
    return robot


def play(rig, milliseconds):
    rig.set_clock(rig.now + milliseconds * MILLISECOND)
    rig.until(lambda: all(controller.time == rig.now for controller in rig.node.controllers))


def line_to(position, names=JOINTS):
    point = JointTrajectoryPoint(positions=[position] * len(names), time_from_start=Duration(sec=1))
    return JointTrajectory(joint_names=list(names), points=[point])


def command(rig, topic, message):
    """It is sent again if best-effort delivery loses it, which changes nothing while the clock stands."""
    count = rig.node.accepted
    rig.until(lambda: rig.node.accepted > count, lambda: rig.publish(topic, message))
    rig.settle()


def parameters(rig, node):
    def ask(kind, service, **request):
        client = rig.probe.create_client(kind, f"{node}/{service}")
        rig.until(client.service_is_ready)
        rig.until((call := client.call_async(kind.Request(**request))).done)
        return call.result()

    names = set(ask(ListParameters, "list_parameters").result.names) - {
        "use_sim_time",
        "start_type_description_service",
    }
    values = ask(GetParameters, "get_parameters", names=sorted(names)).values
    return dict(zip(sorted(names), map(parameter_value_to_python, values), strict=True))


@pytest.mark.parametrize(
    ("rules", "own"),
    [
        (Rules.HUMBLE, {"open_loop_control": True, "state_publish_rate": 50}),
        (Rules.JAZZY, {"interpolate_from_desired_state": True}),
        (Rules.NEWEST, {"interpolate_from_desired_state": True, "allow_trajectory_replacement": True}),
    ],
)
def test_each_controller_is_a_node_with_its_releases_parameters_that_listens_best_effort(rig, rules, own):
    hand = {"controllers.hand.topic": "hand/commands", "controllers.hand.type": "stream"}
    start(
        rig,
        WIRING | hand | {"controllers.hand.joints": ["gripper"]},
        rules=rules,
        from_desired_state=True,
        tolerance=0.2,
    )
    tolerances = {"constraints.shoulder.trajectory": 0.2, "constraints.elbow.trajectory": 0.2}
    assert (
        parameters(rig, "arm")
        == {"joints": ["shoulder", "elbow"], "interpolation_method": "splines"} | own | tolerances
    )
    assert parameters(rig, "controller_manager") == ({} if rules is Rules.HUMBLE else {"enforce_command_limits": True})
    assert parameters(rig, "hand") == {"joints": ["gripper"]}
    for topic in (TOPIC, "hand/commands"):
        (peer,) = rig.probe.get_subscriptions_info_by_topic(f"{rig.namespace}/{topic}")
        assert (peer.node_name, peer.qos_profile.reliability) == (topic.split("/")[0], ReliabilityPolicy.BEST_EFFORT)


def test_a_controller_reports_its_reference_and_scaling_only_while_active(rig):
    from control_msgs.msg import JointTrajectoryControllerState

    states = rig.listen(JointTrajectoryControllerState, "arm/controller_state")
    robot = start(rig, inactive=np.inf, scaling=0.5)
    rig.until(lambda: rig.probe.count_publishers(f"{rig.namespace}/arm/controller_state"))
    for _ in range(5):
        rig.publish(TOPIC, line_to(9.0))
        play(rig, 100)
    assert not states and robot.accepted == 0
    robot.controllers[0].activate()
    command(rig, TOPIC, line_to(1.0))
    play(rig, 402)
    rig.until(lambda: states and read_time(states[-1].header.stamp) == rig.now)
    state = states[-1]
    assert state.joint_names == list(JOINTS) and state.speed_scaling_factor == 0.5
    assert read_time(state.reference.time_from_start) == SECOND // 5
    assert [state.reference.positions[0], state.reference.velocities[0]] == pytest.approx([0.2, 1])
    assert state.feedback.positions[0] == pytest.approx(0.201)
    assert robot.interfaces[0].peaks.speed == pytest.approx([0.52] * 3)  # its first cycle is not scaled


@pytest.mark.parametrize(("enforces", "reached"), [(True, 0.1 * np.pi), (False, 1)])
def test_the_manager_lists_its_controllers_and_clamps_their_commands_if_it_enforces_limits(rig, enforces, reached):
    from controller_manager_msgs.srv import ListControllers

    stream = {"controllers.arm.topic": "arm/commands", "controllers.arm.type": "stream"}
    robot = start(rig, stream, enforces_limits=enforces, dead_band=0.1, blocked=["elbow"])
    before = robot.controllers[0].arm.positions
    command(rig, "arm/commands", Float64MultiArray(data=(before + 1).tolist()))
    play(rig, 102)
    assert (robot.controllers[0].arm.positions - before)[:2] == pytest.approx([reached - 0.1, 0])
    client = rig.probe.create_client(ListControllers, "controller_manager/list_controllers")
    rig.until(client.service_is_ready)
    for state in ("active", "inactive"):
        rig.until((call := client.call_async(ListControllers.Request())).done)
        assert [(entry.name, entry.state) for entry in call.result().controller] == [("arm", state)]
        robot.controllers[0].deactivate()


def test_a_goal_shows_on_the_actions_status_topic(rig):
    statuses = rig.listen(GoalStatusArray, "arm/follow_joint_trajectory/_action/status")
    start(rig).controllers[0].receive(TrajectoryMessage(JOINTS, 0, [SECOND // 2], [[0.1] * 3]), rig.now, as_goal=True)
    rig.until(lambda: statuses)
    play(rig, 600)
    rig.until(lambda: len(statuses) == 2)
    assert [array.status_list[0].status for array in statuses] == [
        GoalStatus.STATUS_EXECUTING,
        GoalStatus.STATUS_SUCCEEDED,
    ]


def test_it_runs_without_control_msgs_and_says_so(rig, without_control_msgs, caplog):
    robot = start(rig)
    command(rig, TOPIC, line_to(1.0))
    play(rig, 500)
    assert robot.controllers[0].command == pytest.approx([0.5] * 3)
    assert "no controller_state" in caplog.text and not rig.probe.count_publishers(
        f"{rig.namespace}/arm/controller_state"
    )


def test_controllers_are_activated_late_and_lose_commands_when_asked(rig):
    robot = start(rig, inactive=0.2, loss=0.75)
    rig.until(lambda: robot.controllers[0].active, lambda: play(rig, 10))
    for _ in range(60):
        rig.publish(TOPIC, line_to(1.0))
        rig.settle()
    assert 0 < robot.accepted < 25


def test_two_arms_with_the_same_joint_names_each_use_their_namespace(rig):
    changes = {
        "joints": ["left/waist", "right/waist", "lift"],
        "joint_state_topics": ["joint_states", "left/joint_states", "right/joint_states"],
        "controllers.left.topic": "left/arm/joint_trajectory",
        "controllers.left.joints": ["left/waist"],
        "controllers.rest.topic": "right/arm/commands",
        "controllers.rest.type": "stream",
    }
    states = [rig.listen(JointState, topic) for topic in changes["joint_state_topics"]]
    start(rig, changes)
    command(rig, "left/arm/joint_trajectory", line_to(0.1, ["waist"]))
    command(rig, "right/arm/commands", Float64MultiArray(data=[0.2, 0.3]))
    play(rig, 1000)
    rig.until(
        lambda: all(received and read_time(received[-1].header.stamp) == rig.now for received in states),
        lambda: play(rig, 10),
    )
    newest = [(received[-1].name, round(received[-1].position[0], 6)) for received in states]
    assert newest == [(["lift"], 0.3), (["waist"], 0.1), (["waist"], 0.2)]


@pytest.mark.parametrize("option", ["--scaling=50", "--loss=-1", "--inactive=nan", "--dead-band=-1"])
def test_the_standin_command_refuses_a_share_or_a_time_out_of_range(option, capsys):
    assert main(["standin", str(EXAMPLE), option]) == 1 and "must be from 0 to 1" in capsys.readouterr().err


def config_for(rig, folder):
    """Returns the arm's command topic."""
    values = read_config(EXAMPLE) | {"joint_state_topics": "joints"}
    values |= {name: f"{rig.namespace}/{topic}" for name, topic in values.items() if "topic" in name}
    (folder / "robot.yaml").write_text(yaml.safe_dump(values))
    return values["controllers.arm.topic"]


@pytest.mark.parametrize(
    ("kind", "topic"), [(JointState, "joint_states"), (Image, "image"), (None, "arm"), (None, "controller_manager")]
)
def test_another_robots_publisher_or_controller_is_found(rig, kind, topic):
    robot = start(rig)
    robot.check_alone()
    rig.publisher(kind, topic) if kind else rig.add(rclpy.create_node(topic, **rig.options))
    with pytest.raises(DpaError, match=f"{rig.namespace}/{topic}, so another robot"):
        robot.check_alone()


def test_the_standin_command_publishes_nothing_over_another_robot(rig, checkpoint, tmp_path):
    config_for(rig, tmp_path)
    rig.publisher(JointState, "joints")
    states = rig.listen(JointState, "joints")
    standin = (sys.executable, "-m", "dpa_ros", "standin", tmp_path / "robot.yaml", "--checkpoint", checkpoint)
    with running(*standin) as process:
        code, output = rig.finish(process)
    assert code == 1 and "already publishes" in output and "Traceback" not in output and not states


def test_the_standin_command_reports_a_rejected_command(rig, checkpoint, tmp_path):
    topic = config_for(rig, tmp_path)
    options = ("--checkpoint", checkpoint, "--camera-size", 8, 8, "--rules", "newest", "--scaling", 0.5)
    standin, log = (sys.executable, "-m", "dpa_ros", "standin", tmp_path / "robot.yaml", *options), tmp_path / "log"
    with log.open("w") as file, running(*standin, stdout=file) as process:
        states = rig.listen(JointState, "joints")
        rig.until(lambda: len(states) > 20)
        # Again and again, since it listens best-effort and may have yet to discover the publisher.
        rig.until(
            lambda: "Rejected a command" in log.read_text(),
            lambda: rig.publish(topic, JointTrajectory(joint_names=["gripper"])),
        )
        process.terminate()
        code, output = process.wait(PATIENCE), log.read_text()
    assert code == 1 and f"accepted 0, rejected {output.count('Rejected a command')}\n" in output
    assert states[0].position[-1] == pytest.approx(0.8)
    assert "joint_trajectory: largest commanded step 0 (shoulder_pan), speed 0" in output
