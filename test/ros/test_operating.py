"""Episodes, take-overs, live parameters and skills, through real rclpy and against the mock robot."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import PoseStamped
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile
from robots import EXAMPLE, JOINTS, ROOT, Scripted, arm_spec, make_arm
from ros_rig import running
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from dpa_ros.errors import InputError
from dpa_ros.ros.messages import joint_state_message, pose_message
from dpa_ros.ros.mock.node import MockRobotNode
from dpa_ros.ros.policy import services
from dpa_ros.ros.policy.command_monitor import read_command
from dpa_ros.util.clock import MILLISECOND

TOPIC = "arm/joint_trajectory"
TRAJECTORY = {"controllers.arm.topic": TOPIC}
STREAM = {"controllers.arm.topic": "arm/commands", "controllers.arm.type": "stream"}
GOAL = [0.0, 0.1, 0.0]


class Cell:
    """The node and the mock robot, on a clock that moves on only when both have caught up."""

    def __init__(self, rig, wiring=TRAJECTORY, **changes):
        self.rig, self.statuses, self.path = rig, [], []
        options = rig.options | {"parameter_overrides": [Parameter("use_sim_time", value=True)]}
        self.robot = rig.add(MockRobotNode(make_arm(**wiring), lag=0.02, camera_size=(8, 8), **options))
        assert rig.start(Scripted(speed=0.3), **wiring | changes)
        latched = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        rig.probe.create_subscription(DiagnosticStatus, "policy_node/status", self.statuses.append, latched)
        self.tick()
        rig.until(lambda: self.statuses and rig.node.runner.publishers.all[0].info.listens)

    @property
    def status(self):
        return {pair.key: pair.value for pair in self.statuses[-1].values}

    def tick(self):
        self.rig.tick(10 * MILLISECOND)
        self.path.append(self.robot.controllers[0].command)

    def run(self, seconds):
        for _ in range(round(seconds * 100)):
            self.tick()

    def until(self, **facts):
        self.rig.until(lambda: facts.items() <= self.status.items(), self.tick)

    def call(self, service):
        return self.rig.call(service, meanwhile=self.tick)

    def set(self, name, value):
        """Returns why it was refused."""
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        (result,) = self.rig.call("set_parameters", SetParameters, parameters=parameters).results
        assert result.successful != bool(result.reason)
        return result.reason

    def assert_within_the_limits(self):
        speeds = np.diff(self.path[::3], axis=0) / 0.03
        assert np.abs(speeds).max() <= 1.001 and np.abs(np.diff(speeds, axis=0)).max() / 0.03 <= 8
        assert not self.robot.rejected


def trajectory_to(goal):
    point = JointTrajectoryPoint(positions=goal, velocities=[0.0] * 3, accelerations=[0.0] * 3)
    point.time_from_start.sec = 1
    return JointTrajectory(joint_names=JOINTS, points=[point])


def test_the_example_runs_two_skills_with_a_take_over_between_them(rig):
    place = rig.checkpoints["place_run"] = Scripted(arm_spec(horizon=32), speed=-0.3)
    teleoperator = rig.publisher(JointTrajectory, TOPIC)  # which outlives the take-over
    skills = {"skills.pick.checkpoint": "pusht", "skills.place.checkpoint": "place_run", "per_joint.elbow.start": 0.2}
    cell = Cell(rig, wait_for_start=True, allow_idle_publishers=True, **skills)
    assert {"state": "idle", "cause": "", "episode": "0", "skill place": "loaded"}.items() <= cell.status.items()
    arguments = ["pick", "place", "--seconds", 1, *rig.remaps]
    arguments += ["-r", f"__ns:={rig.namespace}", "-p", "use_sim_time:=true"]
    with running(sys.executable, ROOT / "examples" / "two_skills.py", *arguments, stdin=subprocess.PIPE) as script:
        rig.until(lambda: cell.status["episode"] == "1")
        wait_for_script = rig.greet("two_skills")  # so that the clock does not run away from it
        rig.until(lambda: cell.status["state"] == "paused", lambda: (wait_for_script(), cell.tick()))
        cell.until(state="paused", commanding="false")
        assert rig.policy.calls[2][0]["state"][-1] == pytest.approx([0, 0.2, 0], abs=0.005) and cell.path[-1][0] > 0.1
        teleoperator.publish(trajectory_to(GOAL))
        print(file=script.stdin, flush=True)
        rig.until(lambda: cell.status["state"] == "waiting")
        cell.until(state="idle", commanding="false")
        code, output = rig.finish(script)
    assert code == 0 and "Episode 1 ran for its whole duration" in output, output
    assert {"cause": "duration", "skill": "place"}.items() <= cell.status.items()
    assert place.calls[2][0]["state"][-1] == pytest.approx(GOAL, abs=1e-3) and cell.path[-1][0] < GOAL[0] - 0.05
    assert not any(status.level == DiagnosticStatus.ERROR for status in cell.statuses)
    cell.assert_within_the_limits()


@pytest.mark.parametrize(("event", "words"), [("start", "cut short by another start"), ("close", "has gone")])
def test_the_example_does_not_wait_for_an_episode_that_is_no_more(rig, event, words):
    assert rig.start(wait_for_start=True)
    arguments, runner = ["default", "default", *rig.remaps, "-r", f"__ns:={rig.namespace}"], rig.node.runner
    with running(sys.executable, ROOT / "examples" / "two_skills.py", *arguments) as script:
        rig.until(lambda: runner.supervisor.status.episode)
        if event == "start":
            assert rig.call("start").success
        else:  # as a crash does, with no last status
            runner.finish_braking = lambda: None
            rig.node.release()
        code, output = rig.finish(script)
    assert code == 1 and words in output, output


def test_a_stream_yields_control_to_a_teleoperator_that_does_not_ask_and_an_end_is_told(rig):
    teleoperator = rig.publisher(Float64MultiArray, "arm/commands")
    cell = Cell(rig, STREAM, allow_idle_publishers=True)
    cell.until(state="running")
    cell.run(0.6)
    assert cell.status["state"] == "running"  # its own points are no one else's
    point = cell.path[-1] - 0.01
    teleoperator.publish(Float64MultiArray(data=point.tolist()))
    cell.until(state="stopped", cause="other_publisher", commanding="false")
    cell.run(0.2)
    assert (cell.path[-1] == point).all() and cell.call("resume").success
    cell.until(state="running")
    assert cell.call("end").success and not rig.node.runner.supervisor.status.is_commanding
    cell.until(state="idle", cause="request", episode="1")
    assert "call start" in cell.call("resume").message and cell.call("start").message == "2"


def test_a_publisher_that_comes_during_a_pause_is_no_fault_but_must_go(rig):
    cell = Cell(rig)
    cell.until(state="running")
    assert cell.call("pause").message == "paused"
    teleoperator = rig.probe.create_publisher(JointTrajectory, TOPIC, 1)
    reply = cell.call("resume")
    assert not reply.success and f"still paused: {rig.namespace}/probe publishes on" in reply.message
    rig.probe.destroy_publisher(teleoperator)
    assert cell.call("resume").success
    cell.until(state="running")


def test_the_nodes_own_ear_is_not_taken_for_a_controller(rig):
    assert rig.start(allow_idle_publishers=True, **STREAM)
    rig.step(2)
    rig.next_status()  # the next is a second later, by when it would have been taken for one
    assert "no controller listens" in rig.next_status()["message"]


def test_limits_and_shadow_change_while_running_and_bad_values_change_nothing(rig):
    cell = Cell(rig, STREAM)
    cell.until(state="running")
    for name, value, words in [
        ("max_speed", -1.0, "must be from"),
        ("max_speed", np.inf, "cannot be switched"),
        ("max_sped", 1.0, "did you mean 'max_speed'"),
        ("per_joint.elbw.max", 1.0, "did you mean 'elbow'"),
        ("per_joint.elbow.max", -np.inf, "leave no room"),
        ("rate", 20.0, "clean up"),
        ("skill", "place", "the skills are default"),
    ]:
        assert words in cell.set(name, value)
    assert rig.node.get_parameter("max_speed").value == 1 and not rig.node.has_parameter("per_joint.elbow.max")
    assert not cell.set("per_joint.elbow.max_speed", 0.1)
    cell.until(state="waiting")
    cell.until(state="running")
    cell.run(1.2)
    assert (cell.path[-1] - cell.path[-11]) * 10 == pytest.approx([0.1] * 3, abs=0.01)  # on the same path

    shadow = rig.listen(JointTrajectory, "policy_node/shadow_chunk")
    assert not cell.set("shadow", True)
    cell.until(shadow="true", state="running", commanding="false")
    rig.until(lambda: shadow, cell.tick)
    assert rig.probe.count_publishers("arm/commands") == 0 and not cell.set("shadow", False)
    before = cell.path[-1][0]
    rig.until(lambda: cell.path[-1][0] > before + 0.1, cell.tick)
    cell.assert_within_the_limits()
    assert len(rig.loads) == 1

    rig.node.trigger_deactivate(), rig.node.trigger_cleanup(), rig.node.trigger_configure()
    assert rig.node.runner.supervisor.robot.limits.speed.tolist() == [1, 0.1, 1]


def test_a_load_that_is_slow_or_fails_leaves_the_running_skill_alone(rig):
    release, slow = threading.Event(), Scripted(speed=-0.3)
    rig.callback(release.set)
    slow.tamper = lambda actions: release.wait() and actions
    rig.checkpoints |= {"slow": slow, "other": Scripted(arm_spec(obs_steps=1)), "lost": InputError("no such file")}
    cell = Cell(rig, replan_steps=2)
    cell.until(state="running")
    since, chunks = len(cell.statuses), rig.node.runner.supervisor.status.chunks
    for name in rig.checkpoints:
        assert not cell.set(f"skills.{name}.checkpoint", name)
    cell.run(0.6)
    assert rig.node.runner.supervisor.status.chunks >= chunks + 2 and "still loading" in cell.set("skill", "slow")
    release.set()
    cell.until(**{"skill slow": "loaded", "skill other": "failed", "skill lost": "failed"})
    assert "same inputs" in cell.set("skill", "other") and "no such file" in cell.set("skill", "lost")
    assert not cell.set("skill", "slow") and "in use" in cell.set("skills.slow.checkpoint", "")
    cell.run(0.8)
    assert cell.path[-1][0] < cell.path[-5][0] and not cell.set("skills.lost.checkpoint", "")
    rig.until(lambda: "skill lost" not in cell.status)
    assert {status.message for status in cell.statuses[since:]} == {"running"} and len(rig.loads) == 4
    cell.assert_within_the_limits()


def test_real_checkpoints_load_as_skills_in_a_node_of_its_own(rig, checkpoint, tmp_path):
    def set_parameter(name, value):
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return rig.call("set_parameters", SetParameters, parameters=parameters).results[0]

    node = rig.spawn("policy_node", config=EXAMPLE, checkpoint=checkpoint, accelerated=False, wait_for_start=True)
    rig.until_status("idle")
    for name, source in {"good": checkpoint, "empty": tmp_path, "unlike": "pusht"}.items():
        assert set_parameter(f"skills.{name}.checkpoint", str(source)).successful
    rig.until(lambda: rig.status.get("skill unlike") == "failed")
    assert (rig.status["skill good"], rig.status["skill empty"]) == ("loaded", "failed")
    assert str(tmp_path) in set_parameter("skill", "empty").reason and set_parameter("skill", "good").successful
    rig.until(lambda: rig.status["skill"] == "good")
    node.terminate()
    code, output = rig.finish(node)
    assert code == 0 and "Traceback" not in output and "Cannot load the skill 'unlike'" in output


def test_a_skill_that_cannot_load_fails_the_start_only_if_it_is_to_run(rig, caplog):
    rig.checkpoints["lost"] = InputError("no such file")
    assert not rig.start(skill="place", **{"skills.place.checkpoint": "lost"})
    assert "Cannot configure: the skill 'place' could not be loaded: no such file" in caplog.text
    assert rig.node.set_parameters([Parameter("skill", value="default")])[0].successful
    rig.node.trigger_configure()
    assert rig.until_status("inactive")["skill place"] == "failed"


@pytest.mark.parametrize(
    ("message", "point"),
    [
        (Float64MultiArray(data=[1.0, 2.0, 3.0]), [1, 2, 3]),
        (Float64MultiArray(data=[1.0, 2.0]), None),
        (Float64MultiArray(data=[1.0, 2.0, np.nan]), None),
        (joint_state_message(JOINTS, [1, 2, 3], 0), [1, 2, 3]),
        (joint_state_message(JOINTS[::-1], [1, 2, 3], 0), None),
        (pose_message(np.array([1.0, 2, 3, 0, 0, 0, 2]), "base", 0), [1, 2, 3, 0, 0, 0, 1]),
        (PoseStamped(), None),
        (JointTrajectory(), None),
    ],
)
def test_another_nodes_point_is_believed_only_if_it_is_plain(message, point):
    found = read_command(message, JOINTS, "base").point
    assert point == (found if found is None else found.tolist())


def ask(rig, service):
    """Returns the reply's future as soon as the node has the request."""
    client, supervisor = rig.probe.create_client(Trigger, f"policy_node/{service}"), rig.node.runner.supervisor
    rig.until(client.service_is_ready)
    state, future = supervisor.state, client.call_async(Trigger.Request())
    rig.until(lambda: supervisor.state is not state)
    return future


def test_a_pause_is_answered_when_the_arm_is_free_whatever_else_is_asked_meanwhile(rig):
    cell = Cell(rig)
    cell.until(state="running")
    cell.run(0.6)
    replies = [ask(rig, "pause"), ask(rig, "end")]
    rig.until(lambda: all(reply.done() for reply in replies), cell.tick)
    assert [(reply.result().success, reply.result().message) for reply in replies] == [(True, "idle")] * 2


def test_a_resume_that_a_pause_overtakes_does_not_claim_to_have_resumed(rig, monkeypatch):
    monkeypatch.setattr(services, "time", SimpleNamespace(monotonic=lambda: 0.0))  # so that no reply times out
    cell = Cell(rig)
    cell.until(state="running")
    cell.run(0.6)
    pause, resume, _ = ask(rig, "pause"), ask(rig, "resume"), rig.node.runner.supervisor.pause()
    rig.until(lambda: pause.done() and resume.done(), cell.tick)
    assert not resume.result().success and resume.result().message.startswith("paused")


def test_a_clean_up_answers_whoever_waits_or_asks_later(rig):
    cell = Cell(rig)
    cell.until(state="running")
    cell.run(0.6)
    pause = ask(rig, "pause")
    rig.node.trigger_deactivate(), rig.node.trigger_cleanup()
    rig.until(pause.done)
    assert pause.result().message.startswith("inactive") and "not configured" in rig.call("start").message
    rig.node.trigger_configure()
    assert "activate it first" in rig.call("start").message


def test_the_last_status_before_a_clean_up_says_that_the_brake_is_over(rig):
    cell = Cell(rig)
    cell.until(state="running")
    runner = rig.node.runner
    runner.deactivate()
    runner.supervisor.update = runner.supervisor.let_go  # as when the brake ends
    rig.node.release()
    rig.until(lambda: {"state": "inactive", "commanding": "false"}.items() <= cell.status.items())


def test_the_status_of_a_long_wait_gives_the_reason_of_the_moment(rig):
    cell = Cell(rig)
    cell.until(state="running")
    cell.run(0.6)
    assert rig.call("start").success
    rig.until(lambda: "still moving" in cell.statuses[-1].message)
    rig.publish("joint_states", JointState(name=["elbow"], position=[np.nan]))
    rig.until(lambda: "NaN" in cell.statuses[-1].message)


def test_a_misspelt_joint_that_was_set_before_configuring_can_be_deleted(rig):
    assert rig.start(autostart=False)
    assert rig.node.set_parameters([Parameter("per_joint.elbw.max", value=1)])[0].successful
    rig.node.trigger_configure()
    assert rig.node.runner is None and rig.node.set_parameters([Parameter("per_joint.elbw.max")])[0].successful
    rig.node.trigger_configure()
    assert "only while" in rig.node.set_parameters([Parameter("max_speed")])[0].reason
