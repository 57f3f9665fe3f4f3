"""`unet_bench` through its command line. Times are checked against each other, never against a clock."""

import gc
import json
import mmap
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from factories import random_model, random_spec, random_transformer_spec, small_pusht_spec, small_spec
from torch import compile as compile_with

from dpa_ros.bench import steps, suite, timing
from dpa_ros.bench.models import standard_model, standard_spec, unet_alone
from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.unet_bench import main
from dpa_ros.engine import select
from dpa_ros.engine.eager import EagerEngine
from dpa_ros.engine.quantise import dequantised
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import UnetSpec
from dpa_ros.util.text import Column, format_seconds, format_table


class Drifting(EagerEngine):
    """Wrong, and never the same twice."""

    calls = 0

    def run(self, *arguments):
        self.calls += 1
        return super().run(*arguments) + 0.1 * self.calls


def unavailable(*_, **__):
    raise EngineUnavailableError("no such hardware")


@pytest.fixture(autouse=True)
def quick_and_without_ros(monkeypatch):
    monkeypatch.setitem(sys.modules, "dpa_ros.ros.tools.bench_node", None)
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(steps, "memory_bandwidth", lambda device: 1e10)


@pytest.fixture
def use_engines(monkeypatch):
    def use(**engines):
        factories = engines | {"eager": EagerEngine}
        kinds = {name: select.EngineKind(make, has_int8=name == "rounding") for name, make in factories.items()}
        for module in (select, suite):
            monkeypatch.setattr(module, "ENGINES", kinds)

    return use


@pytest.fixture
def bench(tmp_path):
    """Runs the command on a small checkpoint, and returns the exit code and the saved results."""

    def run(*options, spec=None):
        save_native(random_model(spec or small_spec()), tmp_path / "policy", overwrite=True)
        results = tmp_path / "new folder" / "results.json"
        code = main(["--checkpoint", str(tmp_path / "policy"), "--evals", "4", "--json", str(results), *options])
        return code, json.loads(results.read_text()) if results.exists() else None

    return run


def by_engine(results):
    return {row["engine"]: row for row in results["rows"]}


def test_every_engine_that_can_run_is_checked_and_timed(bench, capsys):
    code, results = bench("--steps", "3", spec=small_pusht_spec())
    rows, output = by_engine(results), capsys.readouterr().out
    assert code == 0 and results["format_version"] == 1
    assert all(name in rows or name in " ".join(results["notes"]) for name in select.ENGINES)
    assert 0 < rows["eager"]["error"] < 1e-5
    for name, row in rows.items():
        assert row["agrees"] and (row["evals"], row["steps"]) == (4, 3)
        assert 0 < row["median_seconds"] <= row["p99_seconds"]
        assert row["bandwidth_share"] == pytest.approx(row["step_bytes"] / row["median_seconds"] / 1e10)
        assert format_seconds(row["median_seconds"]) in output
        if name != "eager":
            assert row["speed_up"] == pytest.approx(rows["eager"]["median_seconds"] / row["median_seconds"])


@pytest.mark.parametrize("seed", range(6))
def test_any_shape_of_policy_can_be_timed(bench, seed):
    code, results = bench("--no-accelerated", "--steps", "2", spec=random_spec(seed))
    assert code == 0 and list(by_engine(results)) == ["eager"]


@pytest.mark.parametrize("seed", range(3))
def test_a_transformer_can_be_timed(bench, seed):
    code, results = bench("--steps", "2", "--device", "cpu", spec=random_transformer_spec(seed))
    assert code == 0 and by_engine(results)["eager"]["error"] < 1e-5


def test_the_dit_model_has_lerobots_sizes():
    with torch.device("meta"):
        model = DiffusionPolicy(standard_spec("dit"))
    millions = [sum(weight.numel() for weight in part.parameters()) / 1e6 for part in (model.encoders, model.denoiser)]
    assert millions == pytest.approx([85.8, 99.6], abs=0.05)


def test_the_transformer_model_has_the_published_size():
    assert round(sum(weight.numel() for weight in standard_model("transformer").denoiser.parameters()) / 1e6, 1) == 9.0


def test_a_wrong_engine_fails_and_earns_no_speed_up(bench, use_engines):
    use_engines(drifting=Drifting)
    code, results = bench()
    row = by_engine(results)["drifting"]
    assert code == 1 and "drifting is off by" in results["failures"][0]
    assert "speed_up" not in row and row["eager_difference"] == pytest.approx(0.1, abs=1e-5)


def test_an_engine_whose_unet_is_right_but_whose_sampler_is_wrong_fails(bench, use_engines):
    def misstepping(model, schedule, device):
        wrong = tuple(step._replace(next_clean=step.next_clean / 2) for step in schedule.steps)
        return EagerEngine(model, replace(schedule, steps=wrong), device)

    use_engines(misstepping=misstepping)
    code, results = bench()
    row = by_engine(results)["misstepping"]
    assert code == 1 and row["error"] < 1e-4 and "speed_up" not in row and "its actions by" in results["failures"][0]


def test_with_no_accelerated_engine_it_says_why_and_prints_no_speed_up(bench, use_engines, capsys):
    use_engines(fast=unavailable)
    code, _ = bench()
    output = capsys.readouterr().out
    assert code == 0 and "speed-up" not in output
    assert "fast: no such hardware" in output and "No accelerated engine can run" in output


def test_a_named_engine_that_cannot_run_fails_but_the_other_rows_are_kept(bench, use_engines):
    use_engines(fast=unavailable)
    code, results = bench("--engines", "fast", "eager")
    assert (code, results["failures"], list(by_engine(results))) == (1, ["fast: no such hardware"], ["eager"])


def test_only_baselines_are_cut_short(bench, use_engines):
    use_engines(same=EagerEngine)
    _, results = bench("--baseline-seconds", "0", "--evals", "6")
    assert {name: row["evals"] for name, row in by_engine(results).items()} == {"same": 6, "eager": 3}
    assert "stopped after 0 s" in results["notes"][-1]


@pytest.mark.parametrize("inpaint", [False, True])
def test_onnx_runtime_runs_the_same_unet(bench, inpaint):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    code, results = bench("--device", "cpu", "--engines", "eager", "onnxruntime", spec=small_spec(inpaint=inpaint))
    row = by_engine(results)["onnxruntime"]
    assert code == 0 and row["error"] < 1e-4 and row["eager_difference"] < 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torch_graph_is_still_a_baseline(bench):
    code, results = bench("--no-accelerated", "--engines", "eager", "torch-graph", "--steps", "5")
    assert code == 0 and by_engine(results)["torch-graph"]["eager_difference"] < 0.05


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_confined_run_says_so_and_an_impossible_one_is_refused(bench, capsys):
    assert bench("--multiprocessors", "1000") == (1, None) and "the GPU has only" in capsys.readouterr().err
    code, results = bench("--multiprocessors", "8", "--steps", "3", spec=small_pusht_spec())
    assert code == 0 and "confined to 8 multiprocessors" in results["hardware"]


@pytest.mark.parametrize("peer", ["torch-compile", "onnxruntime"])
def test_a_peer_makes_the_same_whole_chunk(bench, use_engines, monkeypatch, peer):
    if peer == "onnxruntime":
        pytest.importorskip("onnx")
        pytest.importorskip("onnxruntime")
    # It is still traced whole, but generating code would take a minute.
    monkeypatch.setattr(torch, "compile", lambda work, options, **rest: compile_with(work, backend="eager", **rest))
    use_engines(same=EagerEngine)
    options = ["--mode", "latency-eval", "--device", "cpu", "--steps", "2", "--engines", "same", "eager", peer]
    code, results = bench(*options, spec=small_pusht_spec())
    rows = by_engine(results)
    assert code == 0 and 0 < rows[peer]["eager_difference"] < 1e-3 and rows[peer]["same_bits"]
    best = min(rows[name]["median_seconds"] for name in ("eager", peer))
    assert rows["same"]["peer_speed_up"] == pytest.approx(best / rows["same"]["median_seconds"])


@pytest.mark.parametrize("mode", ["inference-eval", "latency-eval"])
def test_both_precisions_run_beside_one_eager(bench, use_engines, monkeypatch, mode):
    def rounding(model, schedule, device, precision):
        return EagerEngine(dequantised(model, precision), schedule, device)

    use_engines(rounding=rounding, plain=EagerEngine)
    monkeypatch.setattr(steps, "ACTION_TOLERANCE", 1e-6)
    options = ["--mode", mode, "--steps", "2", "--precision", "fp16", "int8"]
    code, results = bench(*options, spec=small_spec(unet=UnetSpec((128, 128))))
    half, int8, _, _ = rows = results["rows"]
    assert code == 0 and [row["precision"] for row in rows] == ["fp16", "int8", "fp16", "fp32"]
    assert half["eager_difference"] == 0 and int8["eager_difference"] > 1e-5
    assert any(note.startswith("Not run: plain int8: plain has no int8") for note in results["notes"])


def test_the_derived_bounds_in_the_docs_follow_from_the_bytes_of_a_step():
    with torch.device("meta"):
        unet = DiffusionPolicy(standard_spec("arm")).unet
    half, int8 = (steps.step_bytes(unet, suite.Case("cuda-graph", each)) for each in ("fp16", "int8"))
    assert half == 2 * sum(weight.numel() for weight in unet.parameters() if weight.ndim == 3)
    assert 0.5 < int8 / half < 0.502
    page = (Path(__file__).parents[2] / "docs/results.md").read_text()
    rows = re.findall(r"\| ([\d,.]+) GB/s \| ([\d.]+) ms \| ([\d.]+) ms \|", page)
    assert len(rows) > 3 and f"{half / 1e6:.0f} MB in fp16 and {int8 / 1e6:.0f} MB in int8" in page
    for bandwidth, *times in rows:
        assert times == [f"{10 * size / float(bandwidth.replace(',', '')) / 1e6:.1f}" for size in (half, int8)]


def test_a_peer_that_breaks_is_reported(bench, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    code, results = bench("--no-accelerated", "--peers")
    assert code == 0 and "eager" in by_engine(results)
    assert any("torch-compile: it failed with ZeroDivisionError" in note for note in results["notes"])


def test_latency_shows_whether_the_bits_repeat(bench, use_engines):
    use_engines(drifting=Drifting)
    code, results = bench("--mode", "latency-eval", "--sampler", "ddpm", spec=small_pusht_spec())
    rows = by_engine(results)
    assert code == 1 and {name: row["same_bits"] for name, row in rows.items()} == {"drifting": False, "eager": True}
    assert rows["eager"]["p99_over_median"] >= 1 and rows["eager"]["sampler"] == "ddpm"


def test_latency_shows_a_leak(bench, use_engines):
    kept = []

    class Leaking(EagerEngine):
        def run(self, *arguments):
            kept.append(np.frombuffer(mmap.mmap(-1, 40_000_000), np.uint8))  # malloc might reuse resident pages
            kept[-1].fill(1)
            return super().run(*arguments)

    use_engines(leaking=Leaking)
    gc.collect()  # or what earlier tests left might be freed meanwhile
    _, results = bench("--mode", "latency-eval", "--engines", "leaking")
    assert by_engine(results)["leaking"]["host_growth_bytes"] > 80e6


def test_policy_eval_plays_the_same_episodes_on_each_engine(bench, use_engines, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    use_engines(same=EagerEngine)
    options = ["--mode", "policy-eval", "--evals", "2", "--seed", "7", "--steps", "1", "--plot", f"{tmp_path}/a.png"]
    code, results = bench(*options)
    rows = results["rows"]
    assert code == 0 and [(row["seed"], row["engine"]) for row in rows] == [
        (seed, engine) for seed in (7, 8) for engine in ("same", "eager")
    ]
    assert [row["score"] for row in rows[::2]] == [row["score"] for row in rows[1::2]]
    assert capsys.readouterr().out.count("mean score") == 2
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--evals", "0"], "evals must be from 1"),
        (["--threads", "0"], "threads must be from 1"),
        (["--multiprocessors", "0"], "multiprocessors must be 1 or more"),
        (["--multiprocessors", "16", "--device", "cpu"], "use threads"),
        (["--model", "wide"], "choose one"),
        (["--engines", "cuda"], "'cuda' is unknown"),
        (["--no-accelerated", "--engines", "cpu"], "accelerated is false"),
        (["--mode", "policy-eval", "--peers"], "has no peers"),
        (["--steps", "101"], "at most 100"),
        (["--sampler", "euler"], "'euler' is not supported"),
        (["--plot", "times.txt"], "ends in .png"),
        (["--checkpoint", "/no/such/policy"], "/no/such/policy"),
        (["--ros-args", "-p", "accelerated:=false"], "needs ROS 2"),
    ],
)
def test_mistakes_are_named(bench, capsys, options, message):
    assert bench(*options) == (1, None)
    assert message in capsys.readouterr().err


def test_a_bad_output_is_refused_before_measuring(tmp_path, capsys):
    plot = str(tmp_path / "a.png")
    for options, message in [(["--json", str(tmp_path)], "is a folder"), (["--json", plot, "--plot", plot], "its own")]:
        assert main(options) == 1
        output = capsys.readouterr()
        assert message in output.err and not output.out


def test_the_reference_model_has_the_published_size():
    model = standard_model("reference")
    assert round(sum(weight.numel() for weight in model.unet.parameters()) / 1e6, 1) == 79.9
    assert not any(weight.is_meta for weight in model.parameters())
    assert unet_alone(model).spec.conditioning_size == model.spec.conditioning_size == 1028


def test_the_arm_model_has_lerobots_size_and_sees_each_camera():
    model = standard_model("arm")
    assert round(sum(weight.numel() for weight in model.unet.parameters()) / 1e6) == 255
    assert not any(tensor.is_meta for tensor in model.state_dict().values())
    assert [camera.shape for camera in model.spec.cameras] == [(480, 640, 3)] * 2
    pictures = torch.rand(2, 3, 96, 128, generator=torch.Generator().manual_seed(0))
    for encoder in model.encoders:
        first, second = encoder(pictures)
        assert 1e-3 < (first - second).abs().max() < 2


def test_only_the_call_is_timed(monkeypatch):
    now = [0.0]

    def advance(seconds):
        now[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    durations = iter([1, 2, 9, 3, 4])
    result = timing.time_calls(lambda: advance(next(durations)), 5, after=lambda _: advance(100))
    assert (result.median, result.p99, result.count) == (3, pytest.approx(8.8), 5)


def test_a_name_stays_in_its_cell():
    table = format_table([Column("name", "name"), Column("absent", "absent")], [{"name": "a|b\n\x1b[2J"}])
    assert table.splitlines() == ["| name      |", "| --------- |", r"| a\|b  [2J |"]
