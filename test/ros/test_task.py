"""A policy that takes a task, on the real node, recorded and replayed."""

import json
import math

import pytest

pytest.importorskip("rclpy")

from dit_writer import TASK, Dit
from rclpy.parameter import Parameter
from robots import ARM

from dpa_ros.checkpoint import load_model
from dpa_ros.cli.main import main
from dpa_ros.replay.source import open_source
from dpa_ros.ros.policy.node import PolicyNode


def test_a_live_task_steers_the_next_chunks_and_the_recording_repeats_each(rig, tmp_path):
    folder = str(Dit(tmp_path, cameras=(), objective="flow_matching").folder)
    values = ARM | {"checkpoint": folder, "task": TASK, "accelerated": False, "sampler": "rk4", "steps": 2}
    values |= {"record": str(tmp_path / "runs"), "replan_steps": 2, "use_sim_time": True}
    values |= {"shadow": True, "max_first_move": 99.0, "max_speed": math.inf}  # its weights are random
    given = [Parameter(name, value=value) for name, value in values.items()]
    rig.node = rig.add(PolicyNode(parameter_overrides=given, **rig.options))
    rig.callback(rig.node.release)
    assert rig.node.start()
    rig.step(8, camera=False)
    assert rig.node.set_parameters([Parameter("task", value="Wipe")])[0].successful
    rig.step(8, camera=False)
    rig.node.release()

    (bag,) = (tmp_path / "runs").iterdir()
    (episode,) = open_source(str(bag), load_model(folder).spec).episodes
    tasks = [sample.task for sample in episode.samples()]
    assert tasks == sorted(tasks) and set(tasks) == {TASK, "Wipe"}

    def identical_chunks(*options):
        assert main(["replay", folder, str(bag), *options, "--json", str(tmp_path / "found.json")]) == 0
        return json.loads((tmp_path / "found.json").read_text())["variants"][0]["identical_chunks"]

    assert identical_chunks() == len(tasks)
    assert identical_chunks("--task", TASK) == tasks.count(TASK)
