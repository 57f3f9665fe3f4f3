"""`unet_bench` as a node, in a process of its own, read through real rclpy."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("rclpy")

from factories import random_model, small_spec
from robots import ROOT, arm_spec
from ros_rig import PATIENCE, running

from dpa_ros.checkpoint.native import save_native


def test_parameters_override_options_and_rows_are_published(rig, tmp_path):
    save_native(random_model(small_spec()), tmp_path / "policy")
    remap = f"/diagnostics:={rig.namespace}/diagnostics"
    ros = ["--ros-args", "-p", "accelerated:=false", "-p", "evals:=4", "-r", remap, "--"]
    options = ["--checkpoint", tmp_path / "policy", "--evals", 9]
    with running(sys.executable, ROOT / "test" / "waiting_bench.py", *ros, *options) as bench:
        code, output = rig.finish(bench)
    assert code == 0 and "accelerated is false" in output, output
    [status] = rig.until(lambda: rig.diagnostics)[0].status
    values = {pair.key: pair.value for pair in status.values}
    assert (status.name, values["evals"]) == ("/unet_bench: eager", "4") and float(values["median_seconds"]) > 0


def test_a_misspelt_parameter_suggests_the_right_one():
    command = sys.executable, "-m", "dpa_ros.cli.unet_bench", "--ros-args", "-p", "acelerated:=false"
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1 and "did you mean 'accelerated'" in result.stderr


def test_node_eval_times_the_policy_node_and_a_bare_one(tmp_path):
    save_native(random_model(arm_spec()), tmp_path / "policy")
    options = ["--checkpoint", tmp_path / "policy", "--evals", 3, "--encoding", "yuyv", "--camera-size", "64x48"]
    options += ["--parameter", f"record:={tmp_path / 'runs'}", "--parameter", "rate:=20"]
    options += ["--json", tmp_path / "rows.json"]
    with running(sys.executable, "-m", "dpa_ros.cli.unet_bench", "--mode", "node-eval", *options) as bench:
        output = bench.communicate(timeout=4 * PATIENCE)[0]
    assert bench.returncode == 0, output
    [row] = json.loads((tmp_path / "rows.json").read_text())["rows"]
    parts = [row[f"{name}_seconds"] for name in ("bare", "predict", "rest")]
    assert row["p95_seconds"] >= row["median_seconds"] == pytest.approx(sum(parts)) and min(parts[:2]) > 0
    assert row["encoding"] == "yuyv" and list((tmp_path / "runs").rglob("*.mcap"))
