"""`dpa standin --env`: a Gymnasium environment played through the real node."""

import json
import sys
import time

import pytest

pytest.importorskip("rclpy")

import gymnasium
import numpy as np
import yaml
from dit_writer import TASK, Dit
from factories import random_model, small_spec
from PIL import Image

from dpa_ros import load_policy
from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, VectorInput

GOAL, RATE, DEGREES = (20.0, -10.0), 20, 57.29578
STREAM = {"arm": {"topic": "/arm/commands", "type": "stream"}}
TRAJECTORY = {"arm": {"topic": "/arm/joint_trajectory"}}
GRIPPER = {**TRAJECTORY, "hand": {"topic": "/hand/gripper_cmd", "type": "gripper_action", "joints": ["b"]}}
played = []  # for each episode, its first observation and its actions


class Reach(gymnasium.Env):
    """Two joints in degrees, which must come to where the tests' policy always goes."""

    metadata = {"render_fps": RATE, "render_modes": []}  # noqa: RUF012
    action_space = gymnasium.spaces.Box(-180, 180, (2,))
    observation_space = gymnasium.spaces.Dict()
    follows, pause = 1.0, 0.0

    def __init__(self, obs_type="pixels_agent_pos"):
        assert obs_type == "pixels_agent_pos"

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.joints = self.np_random.uniform(-3, 3, 2)
        self.picture = np.zeros((40, 48, 3), np.uint8)
        self.picture[:12, :20] = self.np_random.integers(0, 256, 3)
        played.append((self.observe(), []))
        return self.observe(), {}

    def observe(self):
        return {"agent_pos": self.joints, "pixels": {"top": self.picture}, "environment_state": np.array([1.0, 2, 3])}

    def step(self, action):
        time.sleep(self.pause * (len(played[-1][1]) == 3))
        played[-1][1].append(action)
        self.joints = self.joints + self.follows * (action[:2] - self.joints)
        self.picture = np.roll(self.picture, 1, axis=1)
        is_there = bool(np.abs(self.joints - GOAL).max() < 1.5)
        return self.observe(), float(is_there), is_there, False, {"is_success": is_there}


gymnasium.register("Reach-v0", Reach, max_episode_steps=4, kwargs={"obs_type": "state"})


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    inputs = (
        ImageInput("observation.images.top", (40, 48)),
        VectorInput("observation.state", (0.1, 0.1), (0, 0)),
        VectorInput("observation.environment_state", (1, 1, 1), (0, 0, 0)),
    )
    spec = small_spec(inputs=inputs, action=ActionSpec((1, 1), GOAL), encoders=(EncoderSpec(width=16, keypoints=8),))
    save_native(random_model(spec), folder := tmp_path_factory.mktemp("reach") / "policy")
    return folder


@pytest.fixture
def standin(policy, tmp_path):
    """Returns the exit code, and the report if there is one."""

    def run(*options, env=f"{__name__}:Reach", camera=None, **changes):
        inputs = {
            "observation.images.top": {"topic": "/top/image_raw", **(camera or {})},
            "observation.state": {"joints": ["a", "b"]},
            "observation.environment_state": {"topic": "/things"},
        }
        config = {"checkpoint": str(policy), "accelerated": False, "rate": RATE, "action_space": "joint_position"}
        config |= {"joints": ["a", "b"], "per_joint": {"a": {"scale": DEGREES}, "b": {"scale": -DEGREES, "offset": 5}}}
        config |= {"inputs": inputs, "controllers": STREAM, "joint_state_topics": ["/joint_states"], **changes}
        config = {name: value for name, value in config.items() if value is not None or name == "task"}
        (path := tmp_path / "robot.yaml").write_text(yaml.safe_dump(config))
        played.clear()
        report = tmp_path / "report.json"
        code = main(["standin", str(path), "--env", env, "--episodes=1", f"--json={report}", *map(str, options)])
        return code, json.loads(report.read_text()) if report.exists() else None

    return run


def actions(episode=0):
    return np.array(played[episode][1])


@pytest.mark.parametrize(
    "controllers", [STREAM, TRAJECTORY, GRIPPER, {"arm": {"topic": "targets", "type": "joint_state"}}], ids=str
)
def test_an_episode_depends_on_its_seed_alone(standin, controllers, monkeypatch):
    code, both = standin("--episodes=2", "--seed=4", "--latency=0.13", controllers=controllers)
    second = actions(1)
    assert code == 0 and [episode["success"] for episode in both["episodes"]] == [True, True]
    assert np.abs(np.diff(second[:, 0])).max() <= DEGREES / RATE  # the default max_speed
    monkeypatch.setattr(Reach, "pause", 0.6)  # longer than input_timeout
    _, alone = standin("--seed=5", "--latency=0.13", controllers=controllers)
    assert np.array_equal(actions(), second) and alone["episodes"] == both["episodes"][1:]


@pytest.mark.parametrize(
    ("camera", "error"), [({"rotate": 90, "delay": 0.1}, 1e-4), ({"topic": "top/compressed"}, 7e-3)]
)
def test_the_policy_sees_the_observation_and_the_environment_gets_its_actions(
    standin, policy, monkeypatch, camera, error
):
    monkeypatch.setattr(Reach, "follows", 0)
    unlimited = dict.fromkeys(("max_speed", "max_tracking_error"), float("inf"))
    standin("--max-steps=4", "--rules=humble", "--seed=3", seed=2, camera=camera, controllers=None, **unlimited)
    seen, plain = played[0][0], load_policy(policy, accelerated=False, seed=5)
    values = seen["pixels"]["top"], seen["agent_pos"], seen["environment_state"]
    observation = {item.name: np.stack([value] * 2) for item, value in zip(plain.spec.inputs, values, strict=True)}
    np.testing.assert_allclose(actions(), plain.predict(observation)[:4], atol=error)


def test_it_reports_and_films(standin, tmp_path, capsys):
    _, report = standin("--episodes=2", "--video", tmp_path / "a.gif")
    steps = [len(episode[1]) for episode in played]
    assert [episode["steps"] for episode in report["episodes"]] == steps
    assert report["format_version"] == 1 and report["complete"]
    assert report["summary"]["success"] == pytest.approx({"value": 1, "low": 0.342, "high": 1}, abs=1e-3)
    assert report["summary"]["median_seconds"] == pytest.approx(np.mean(steps) / RATE)
    assert "success 2/2" in (out := capsys.readouterr().out) and "100 (34 to 100) %" in out and "stops: none" in out
    with Image.open(tmp_path / "a.gif") as film:
        assert (film.size, film.n_frames) == ((48, 40), sum((count + 1) // 2 for count in steps))


def test_the_arm_waits_for_inference_and_keeps_to_a_parameter(standin, capsys):
    (episode,) = standin("--latency=0.5", "-p", "max_speed:=0.4")[1]["episodes"]
    assert episode["pace"] < 0.5 and f"{episode['pace']:.2f}: {episode['slowdown']}" in capsys.readouterr().out
    moves = np.abs(np.diff([played[0][0]["agent_pos"], *actions()], axis=0)).max(axis=1)
    assert moves[: RATE // 2].max() < 1e-5 < moves[RATE // 2 + 1] and 0.3 < moves.max() * RATE / DEGREES <= 0.401


def test_a_stop_ends_its_episode_and_is_counted(standin, monkeypatch, capsys):
    monkeypatch.setattr(Reach, "follows", 0)
    _, report = standin("--episodes=2", max_tracking_error=0.1, stall_timeout=0.2)
    assert report["summary"]["stops"] == {"tracking": 2} and report["summary"]["success"]["value"] == 0
    assert all(5 < episode["steps"] < 60 for episode in report["episodes"])
    assert "stopped (tracking)" in capsys.readouterr().out


def test_an_id_is_made_as_lerobot_makes_it(standin):
    assert standin(env="Reach-v0")[1]["episodes"][0]["steps"] == 4
    assert standin("--max-steps=6", env="Reach-v0")[1]["episodes"][0]["steps"] == 6


def test_ctrl_c_keeps_the_finished_episodes(standin, monkeypatch):
    def interrupt(_):
        if len(played) == 2:
            raise KeyboardInterrupt
        return 0

    monkeypatch.setattr(Reach, "pause", property(interrupt))
    code, report = standin("--episodes=3", "--max-steps=3")
    assert (code, report["complete"], len(report["episodes"])) == (130, False, 1)


def test_no_absolute_topic_leads_to_another_robot(standin, rig, monkeypatch):
    topics, probe = set(), rig.probe

    def look(_):
        rig.until(lambda: "mock_robot" in probe.get_node_names())
        for topic, _ in probe.get_topic_names_and_types():
            if any("dpa_standin" in info.node_namespace for info in probe.get_publishers_info_by_topic(topic)):
                topics.add(topic)
        return 0.3

    monkeypatch.setattr(Reach, "pause", property(look))
    assert standin("-p", f"controllers.arm.topic:={rig.namespace}/commands")[1]["episodes"][0]["success"]
    assert any(topic.endswith(f"{rig.namespace}/commands") for topic in topics)
    assert {topic for topic in topics if not topic.startswith("/dpa_standin_")} <= {"/rosout", "/parameter_events"}


def test_the_environment_may_give_the_task(standin, tmp_path, monkeypatch):
    folder = Dit(tmp_path / "dit", cameras=(), objective="flow_matching").folder
    options = {"checkpoint": str(folder), "inputs": None, "steps": 2, "max_first_move": 99, "per_joint": None}
    options |= {"joints": ["a", "b", "c"], "env": f"{__name__}:three_joints", "task": None}  # as `dpa init` leaves it
    runs = []
    for own, given in ((TASK, ()), ("Wipe", ("--task", TASK)), ("Wipe", ())):
        monkeypatch.setattr(Reach, "task_description", own, raising=False)
        assert standin("--max-steps=4", *given, **options)[0] == 0
        runs.append(actions().tolist())
    assert runs[0] == runs[1] != runs[2]


def three_joints():
    env = Reach()
    env.action_space = gymnasium.spaces.Box(-1, 1, (3,))
    env.observe = lambda: np.zeros(3)
    return env


def changed(**changes):
    env = Reach()
    env.observe = lambda: Reach.observe(env) | changes
    return env


def no_camera():
    return changed(pixels={})


def float_camera():
    return changed(pixels=np.zeros((40, 48, 3)))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Raech-v0", (), "Did you mean: `Reach`"),
        ("gym_absent/Task-v0", (), "No module named 'gym_absent'; install it"),
        (f"{__name__}:absent", (), "has no function or class absent"),
        ("builtins:dict", (), "must return one gymnasium.Env, not a dict"),
        (f"{__name__}:three_joints", (), "shape (3,), but the checkpoint gives 2"),
        (f"{__name__}:no_camera", (), "takes observation.images.top, but the environment gives observation.state"),
        (f"{__name__}:float_camera", (), "must be uint8"),
        ("Reach-v0", ("-p", "action_space:=joint_delta", "-p", "action_reference:=delta"), "positions alone"),
        ("Reach-v0", ("-p", "speed=1"), "-p takes NAME:=VALUE"),
        ("Reach-v0", ("--lag=1",), "--lag does nothing with --env"),
        ("Reach-v0", ("--latency=50",), "in seconds"),
    ],
)
def test_what_does_not_fit_is_explained(standin, env, options, message, capsys):
    assert standin(*options, env=env) == (1, None) and message in capsys.readouterr().err


def test_gymnasium_is_an_extra(standin, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert standin()[0] == 1 and "pip install gymnasium" in capsys.readouterr().err
