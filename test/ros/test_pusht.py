"""The two real nodes in closed loop."""

import copy
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

import rclpy
from factories import random_model, small_pusht_spec, vector
from PIL import Image as Picture
from rclpy.guard_condition import GuardCondition
from rclpy.parameter import Parameter
from robots import ROOT, Scripted
from ros_rig import PATIENCE, require_ros2_launch, running
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Float64

from dpa_ros.checkpoint.native import save_native
from dpa_ros.errors import DpaError
from dpa_ros.policy import Policy, load_policy
from dpa_ros.pusht.evaluate.play import run_episodes
from dpa_ros.pusht.sim.score import summary_line
from dpa_ros.ros.tools.pusht_node import PushTNode
from dpa_ros.spec import ImageInput

DPA = (sys.executable, "-m", "dpa_ros")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pusht") / "my policy: 1"
    save_native(random_model(small_pusht_spec()), folder)
    return folder


class Recording(Policy):
    def __init__(self, spec):
        super().__init__(random_model(spec), accelerated=False, device="cpu", seed=5)
        self.observations = []

    def predict(self, observation, **options):
        self.observations.append(copy.deepcopy(observation))
        return super().predict(observation, **options)


def play(rig, **parameters):
    given = [Parameter(name, value=value) for name, value in ({"timeout": PATIENCE} | parameters).items()]
    simulator = rig.add(PushTNode(parameter_overrides=given, **rig.options))
    simulator.play(lambda seconds: rig.executor.spin_once(timeout_sec=seconds))
    return simulator.results


@pytest.mark.parametrize(
    "spec",
    [
        small_pusht_spec(),
        small_pusht_spec(inputs=(ImageInput("image", (128, 128)), vector("agent_pos", 2))),
        small_pusht_spec(inputs=(vector("obs", 20),), encoders=(), horizon=8, action_steps=7),
        small_pusht_spec(inputs=(vector("a", 5), vector("b", 16)), encoders=(), obs_steps=3, action_steps=12),
    ],
    ids=["image", "larger-image", "keypoints", "state"],
)
def test_lockstep_shows_the_policy_what_one_process_does(rig, spec):
    alone, over_ros = Recording(spec), Recording(spec)
    expected = [episode.result for episode in run_episodes(alone, range(3, 6), max_steps=28)]
    scores = rig.listen(Float64, "pusht_sim/score")
    assert rig.start(over_ros, base={})
    over_ros.observations.clear()  # of the warm-up
    assert play(rig, mode="lockstep", seed=3, episodes=3, max_steps=28) == expected
    np.testing.assert_equal(over_ros.observations, alone.observations)
    rig.until(lambda: [score.data for score in scores] == [result.score for result in expected])


def test_a_lost_wake_up_from_the_inference_thread_only_delays_the_chunk(rig, monkeypatch):
    assert rig.start(Recording(small_pusht_spec()), base={})
    trigger = GuardCondition.trigger
    monkeypatch.setattr(GuardCondition, "trigger", lambda guard: guard.callback or trigger(guard))
    (result,) = play(rig, mode="lockstep", episodes=1, max_steps=20)
    assert result.steps == 20


def test_in_real_time_the_world_moves_on_and_is_filmed(rig, tmp_path):
    pictures, policy = (
        rig.listen(Image, "pusht_sim/picture"),
        Scripted(small_pusht_spec(inputs=(vector("state", 2),), encoders=()), 30),
    )
    assert rig.start(policy, base={}, use_sim_time=False, input_timeout=60)
    (result,) = play(rig, episodes=1, max_steps=15, video=str(tmp_path / "run.gif"))
    assert result.steps == 15 and rig.until(lambda: pictures)[0].width == 512
    assert Picture.open(tmp_path / "run.gif").n_frames == 16


def test_lockstep_against_a_node_on_real_time_is_explained(rig):
    assert rig.start(Recording(small_pusht_spec()), base={}, use_sim_time=False)
    with pytest.raises(DpaError, match="use_sim_time:=true"):
        play(rig, mode="lockstep")


def test_a_policy_node_that_stops_ends_the_run_with_its_cause(rig):
    policy = Scripted(small_pusht_spec(inputs=(vector("state", 2),), encoders=()))
    policy.tamper = lambda actions: actions * np.nan
    assert rig.start(policy, base={})
    with pytest.raises(DpaError, match="the policy gave NaN"):
        play(rig, mode="lockstep")


@pytest.mark.parametrize("sign", ["drives shoulder", "publishes .*joint_states", "publishes .*clock", "several nodes"])
def test_beside_another_robot_the_simulator_resets_and_publishes_nothing(rig, sign):
    policy, received = Recording(small_pusht_spec()), rig.listen(JointState, "joint_states")
    assert rig.start() if "drives" in sign else rig.start(policy, base={})
    assert rig.call("pause").success
    if "publishes" in sign:
        rig.publisher(*((Clock, "clock") if "clock" in sign else (JointState, "joint_states")))
    if "several" in sign:
        rig.add(rclpy.create_node("policy_node", **rig.options))
    with pytest.raises(DpaError, match=f"{sign}.* another ROS_DOMAIN_ID"):
        play(rig, mode="lockstep")
    assert rig.next_status()["state"] == "paused" and not received


def test_the_simulator_gives_up_on_a_missing_policy_node(rig):
    with pytest.raises(DpaError, match="is it running"):
        play(rig, timeout=0.2)


def test_the_demo_scores_as_one_process_does():
    expected = [episode.result for episode in run_episodes(load_policy(seed=1, threads=1), [1, 2])]
    # The policy node may log at any moment, even after the summary.
    with running(*DPA, "demo", "--episodes", 2, "--seed", 1, stderr=subprocess.PIPE) as demo:
        output, log = demo.communicate(timeout=5 * PATIENCE)  # it may have to build the engine
    assert demo.returncode == 0, log
    assert output.splitlines()[-3:] == [*map(str, expected), summary_line(expected)]


def test_the_demo_fails_with_its_node(tmp_path):
    with running(*DPA, "demo", "--checkpoint", tmp_path / "absent") as demo:
        output = demo.communicate(timeout=PATIENCE)[0]
    assert demo.returncode == 1 and "absent" in output and "Traceback" not in output


def test_ctrl_c_ends_the_demo_cleanly_and_keeps_the_video(checkpoint, tmp_path):
    options = ("--checkpoint", checkpoint, "--episodes", 9999, "--max-steps", 9, "--video", tmp_path / "run.mp4")
    with running(*DPA, "demo", "--no-accelerated", *options) as demo:
        assert any(line.startswith("seed 0") for line in demo.stdout)
        os.killpg(demo.pid, signal.SIGINT)
        output = demo.stdout.read()  # ends only when both nodes have, since they share the pipe
        assert demo.wait(PATIENCE) == 130
    assert "mean score" in output and "Traceback" not in output and (tmp_path / "run.mp4").stat().st_size


@pytest.mark.parametrize("works", [True, False])
def test_ros2_launch(checkpoint, works):
    require_ros2_launch()
    arguments = (f"checkpoint:={checkpoint if works else ROOT / 'absent'}", "episodes:=1", "max_steps:=20", "steps:=2")
    with running("ros2", "launch", "dpa_ros", "pusht_sim.launch.py", *arguments) as launch:
        output = launch.communicate(timeout=PATIENCE)[0]
    assert (launch.returncode == 0) == works == bool(re.search(r"mean score \d\.\d{3}, ", output)), output
