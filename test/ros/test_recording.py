"""A run of the real node, recorded and replayed."""

import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

from factories import random_model
from rclpy.parameter import Parameter
from rclpy.serialization import deserialize_message
from robots import arm_spec
from ros_rig import PICTURE
from rosbags.highlevel import AnyReader
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.observe.feeds import read_frame
from dpa_ros.policy import load_policy

# Random weights may start anywhere, and go to and fro, which limits would slow.
WIDE = {"max_first_move": 1, "max_speed": 100, "max_tracking_error": np.inf}


def read_as_ros_does(bag):
    """By topic. The container is read by another library than wrote it, and each message by the middleware."""
    found = {}
    with AnyReader([bag]) as reader:
        for connection, _, data in reader.messages():
            package, _, name = connection.msgtype.split("/")
            kind = getattr(import_module(f"{package}.msg"), name)
            found.setdefault(connection.topic, []).append(deserialize_message(bytes(data), kind))
    return found


def replay(checkpoint, bag, folder):
    assert main(["replay", str(checkpoint), str(bag), "--json", str(folder / "found.json")]) == 0
    return json.loads((folder / "found.json").read_text())


def test_a_run_with_a_stop_in_it_replays_to_the_same_bits(rig, tmp_path):
    save_native(random_model(arm_spec()), tmp_path / "policy")
    received = rig.listen(JointTrajectory, "action_chunk")
    policy = load_policy(tmp_path / "policy", accelerated=False, sampler="ddpm", steps=3, seed=7)
    assert rig.start(policy, record=str(tmp_path / "runs"), replan_steps=3, **WIDE)
    supervisor = rig.node.runner.supervisor
    rig.step(8)
    rig.step(7, camera=False)
    rig.until_status("stopped")
    rig.step(8)
    assert rig.call("resume").success
    rig.step(8)
    rig.until(lambda: len(received) >= supervisor.status.chunks)
    rig.node.release()

    (bag,) = (tmp_path / "runs").iterdir()
    found = replay(tmp_path / "policy", bag, tmp_path)
    assert found["variants"][0]["identical_chunks"] == found["chunks"] >= supervisor.status.chunks >= 6
    assert [stop["cause"] for stop in found["recording"]["stops"]] == ["input"] and not found["recording"]["gaps"]

    recorded = read_as_ros_does(bag)
    assert all(message in recorded["/dpa/sent/action_chunk"] for message in received)
    assert len(recorded["/dpa/committed"]) >= 4
    np.testing.assert_array_equal(read_frame(recorded["/dpa/camera/camera"][-1]).rgb(), PICTURE)


def test_after_a_switch_of_skill_each_checkpoint_replays_its_own_chunks(rig, tmp_path):
    paths = {name: str(tmp_path / name) for name in ("default", "wipe")}
    for seed, path in enumerate(paths.values()):
        save_native(random_model(arm_spec(), seed), Path(path))
        rig.checkpoints[path] = load_policy(path, accelerated=False, seed=7)
    skills = {"checkpoint": paths["default"], "skills.wipe.checkpoint": paths["wipe"], **WIDE}
    assert rig.start(rig.checkpoints[paths["default"]], record=str(tmp_path / "runs"), replan_steps=2, **skills)
    for skill in ("default", "wipe", "default"):
        assert rig.node.set_parameters([Parameter("skill", value=skill)])[0].successful
        rig.until(lambda skill=skill: rig.node.runner.supervisor.robot.settings.skill == skill)
        rig.step(5)
    rig.node.release()

    (bag,) = (tmp_path / "runs").iterdir()
    facts = [{pair.key: pair.value for pair in chunk.status[0].values} for chunk in read_as_ros_does(bag)["/dpa/chunk"]]
    for skill, path in paths.items():
        own = [chunk for chunk in facts if (chunk["skill"], chunk["checkpoint"]) == (skill, path)]
        found = replay(path, bag, tmp_path)
        assert found["variants"][0]["identical_chunks"] == found["chunks"] == len(own) >= 2
        assert [run["checkpoint"] for run in found["recording"]["makers"] if run["is_replayed"]] == [path]


def test_a_folder_that_cannot_be_written_fails_the_configuration(rig, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert not rig.start(record=str(tmp_path / "file"))
    assert "set record to a folder" in caplog.text
