"""`dpa eval`: repeatable results, going on after an interruption, the statistics and the files."""

import csv
import json
import signal
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from factories import random_model, small_pusht_spec, small_spec
from PIL import Image

from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.errors import DpaError, InputError
from dpa_ros.policy import Policy
from dpa_ros.pusht.evaluate.evaluation import Evaluation, Journal
from dpa_ros.pusht.evaluate.experiment import Experiment, Played
from dpa_ros.pusht.evaluate.play import chunk_noise, run_episodes
from dpa_ros.pusht.evaluate.results import best_and_worst, save_plot
from dpa_ros.pusht.evaluate.rollout import Rollout, Workers
from dpa_ros.pusht.sim.score import EpisodeResult
from dpa_ros.spec import ActionSpec, SamplerSpec, VectorInput
from dpa_ros.util.intervals import mean_score, score_difference, success_difference, success_rate

SPEC = small_pusht_spec(inputs=(VectorInput("obs", (1 / 256,) * 5, (-1.0,) * 5),), encoders=())
MODEL = random_model(SPEC)
PLAN = Experiment(episodes=7, seed=5, max_steps=20, engines=("eager",), device="cpu", batch_size=3, workers=0)


@pytest.fixture(autouse=True)
def own_journals(tmp_path, monkeypatch, brief_latency):
    monkeypatch.setattr("dpa_ros.pusht.evaluate.evaluation.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def command(tmp_path):
    save_native(MODEL, tmp_path / "policy")
    options = "--episodes 5 --batch-size 2 --max-steps 12 --workers 0 --engines eager --device cpu"
    return ["eval", str(tmp_path / "policy"), *options.split()]


def outcomes(experiment, model=MODEL, restart=True):
    evaluation = Evaluation(model, experiment, restart=restart)
    evaluation.run()
    return {seed: (played.result, played.chunks.tobytes()) for seed, played in evaluation.scored[0].episodes.items()}


def interrupt_after(count, monkeypatch):
    add, added = Journal.add, []

    def add_until_interrupted(*arguments):
        added.append(arguments)
        if len(added) == count + 1:
            raise KeyboardInterrupt
        add(*arguments)

    monkeypatch.setattr(Journal, "add", add_until_interrupted)
    return added


def test_any_number_of_workers_gives_the_same_bits():
    model = random_model(small_pusht_spec())
    alone = outcomes(PLAN, model)
    assert sorted(alone) == list(range(5, 12))
    assert outcomes(replace(PLAN, workers=1), model) == outcomes(replace(PLAN, workers=2), model) == alone


def test_an_episode_does_not_depend_on_the_other_seeds():
    assert outcomes(replace(PLAN, seed=7, episodes=3)).items() < outcomes(PLAN).items()


def test_a_batch_acts_as_predict_does_with_the_same_noise():
    policy = Policy(MODEL, accelerated=False, device="cpu")
    for seed, (result, chunks) in outcomes(PLAN).items():
        rollout = Rollout(SPEC, seed, PLAN.max_steps)
        for index, chunk in enumerate(np.frombuffer(chunks, np.float32).reshape(-1, 8, 2)):
            alone = policy.predict(rollout.observation(), chunk_noise(SPEC, 0, seed, index))
            np.testing.assert_allclose(chunk, alone, atol=0.01)
            rollout.execute(chunk)
        assert rollout.world.result == result


def test_engines_are_compared_on_the_same_noise(cpu_kernels):
    evaluation = Evaluation(MODEL, replace(PLAN, engines=("eager", "auto")))
    assert [scored.variant.engine for scored in evaluation.scored] == ["eager", "cpu"]
    evaluation.run()
    eager, fast = ([scored.episodes[seed].chunks[0] for seed in PLAN.seeds] for scored in evaluation.scored)
    np.testing.assert_allclose(fast, eager, atol=256 * 5e-3)


def test_precisions_are_paired_and_keep_their_own_journals(cpu_kernels, monkeypatch):
    monkeypatch.setattr("dpa_ros.engine.quantise.LARGE", 1)
    both = Evaluation(MODEL, replace(PLAN, engines=("cpu",), precisions=("fp16", "int8")))
    assert [scored.variant.precision for scored in both.scored] == ["fp16", "int8"]
    both.run()
    fp16, int8 = (np.array([scored.episodes[seed].chunks[0] for seed in PLAN.seeds]) for scored in both.scored)
    assert 0 < np.median(np.abs(int8 - fp16)) < 256 * 2e-2
    assert Evaluation(MODEL, both.experiment).finished == both.total
    alone = (Evaluation(MODEL, replace(both.experiment, precisions=(each,))) for each in ("fp16", "int8"))
    assert len({evaluation.journal.path for evaluation in alone}) == 2
    with pytest.raises(DpaError, match="eager has no int8"):
        Evaluation(MODEL, replace(both.experiment, engines=("eager",)))


def test_samplers_share_the_starting_noise_and_episodes_do_not():
    ddpm = replace(SPEC, sampler=SamplerSpec("ddpm", 5))
    np.testing.assert_array_equal(chunk_noise(ddpm, 0, 1, 2)[0], chunk_noise(SPEC, 0, 1, 2)[0])
    assert len({chunk_noise(SPEC, *key).tobytes() for key in np.ndindex(2, 2, 2)}) == 8


def test_an_interrupted_run_goes_on_to_the_same_results(monkeypatch):
    whole = outcomes(PLAN)
    added = interrupt_after(4, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        outcomes(PLAN)
    with Evaluation(MODEL, PLAN).journal.path.open("a") as file:
        file.write('\n{"variant": {"eng')
    assert Evaluation(MODEL, replace(PLAN, noise_seed=1)).finished == 0
    assert Evaluation(random_model(SPEC, seed=1), PLAN).finished == 0
    assert outcomes(replace(PLAN, workers=1), restart=False) == whole
    assert len(added) == 5 + 3
    assert Evaluation(MODEL, PLAN).finished == 7


def test_ctrl_c_saves_what_was_finished(command, tmp_path, monkeypatch, capsys):
    command += ["--json", str(tmp_path / "out.json")]
    interrupt_after(2, monkeypatch)
    for code, complete, episodes in [(130, False, 2), (0, True, 5)]:
        assert main(command) == code
        saved = json.loads((tmp_path / "out.json").read_text())
        assert (saved["complete"], len(saved["episodes"])) == (complete, episodes)
    assert "Stopped after 2 of 5" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.jsonl"))


def test_sigterm_is_taken_as_ctrl_c(command, monkeypatch):
    monkeypatch.setattr(Evaluation, "run", lambda _: signal.raise_signal(signal.SIGTERM))
    before = signal.getsignal(signal.SIGTERM)
    assert main(command) == 130 and signal.getsignal(signal.SIGTERM) == before


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert len(outcomes(PLAN)) == 7
    assert caplog.text.count("cannot be resumed") == 1


def test_a_dead_worker_is_an_error_and_no_hang(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **options: started.append(start(*a, **options)) or started[-1])
    with closing(Workers(SPEC, 10, 1)) as workers:
        started[0].kill()
        with pytest.raises(DpaError, match="worker process died"):
            workers.advance({0: 0})


def test_the_command_compares_variants_and_writes_every_file(command, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = {"csv": "a.csv", "json": "new/a.json", "video": "a.gif", "plot": "a.png"}
    options = [word for option, name in files.items() for word in (f"--{option}", str(tmp_path / name))]
    assert main([*command, "--samplers", "ddim", "dpm++", "--steps", "3", "1", "3", *options]) == 0
    assert "Paired by seed, minus eager, ddim 3" in capsys.readouterr().out

    saved = json.loads((tmp_path / files["json"]).read_text())
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [float(row["score"]) for row in rows] == [episode["score"] for episode in saved["episodes"]]
    assert {row["precision"] for row in (*rows, *saved["summary"])} == {"fp32"}  # eager rounds nothing
    scores = np.reshape([episode["score"] for episode in saved["episodes"]], (4, 5))
    assert [summary["score"]["value"] for summary in saved["summary"]] == pytest.approx(scores.mean(axis=1))
    differences = [summary["score_difference"]["value"] for summary in saved["summary"][1:]]
    assert differences == pytest.approx((scores[1:] - scores[0]).mean(axis=1))
    with Image.open(tmp_path / "a.gif") as film, Image.open(tmp_path / "a.png") as plot:
        assert (film.size, film.n_frames, plot.format) == ((512, 512), 12 + 10, "PNG")


def test_the_plot_gives_each_precision_its_own_line(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    shared = {"engine": "cpu", "sampler": "ddim", "sampler_steps": 10, "chunk_seconds": 0.01}
    shared |= {"score": mean_score([0.4, 0.6]), "success": success_rate([True, False])}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        save_plot(tmp_path / "a.svg", [shared | {"precision": name} for name in ("fp16", "int8")], "")
    assert all(f">cpu {name}, ddim<" in (tmp_path / "a.svg").read_text() for name in ("fp16", "int8"))


def test_the_cpu_engine_plays_on_a_machine_with_a_gpu(monkeypatch, cpu_kernels):
    plan = replace(PLAN, episodes=2, engines=("cpu",), device="auto")
    without = outcomes(replace(plan, device="cpu"))
    monkeypatch.setattr("dpa_ros.pusht.evaluate.evaluation.resolve_device", lambda _: torch.device("cuda", 0))
    assert outcomes(plan) == without


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--episodes 0", "from 1 to 100000"),
        ("--seed -1", "the seed must be"),
        ("--steps 3 101", "more than the 100 training steps"),
        ("--engines warp", "'warp' is unknown"),
        ("--engines eager cuda-graph --device cpu", "the cuda-graph engine cannot run"),
        ("--video a.avi", ".gif or .mp4"),
        ("--csv .", "name a file"),
        ("--csv a --json a", "a file of its own"),
        ("--speed --csv a", "nothing for --csv"),
    ],
)
def test_bad_options_are_refused_before_any_episode(command, tmp_path, capsys, options, message):
    assert main([*command, *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "cache").exists()


def test_another_robots_policy_and_nan_actions_are_refused():
    with pytest.raises(InputError, match="not a PushT policy"):
        Evaluation(random_model(small_spec(action=ActionSpec((1.0,) * 3, (0.0,) * 3))), PLAN)
    broken = random_model(SPEC)
    broken.unet.output.bias.fill_(np.nan)
    with pytest.raises(InputError, match="NaN or infinity on seed 5"):
        outcomes(PLAN, broken)


def test_the_grid_has_the_best_above_the_worst():
    episodes = [Played(EpisodeResult(seed, seed / 10, False, 300), None) for seed in range(10)]

    def seeds(count):
        return [[played.result.seed for played in row] for row in best_and_worst(episodes[:count])]

    assert (seeds(10), seeds(3), seeds(1)) == ([[9, 8, 7, 6], [3, 2, 1, 0]], [[2], [0]], [[0]])


def test_intervals_match_the_tables():
    assert success_rate([True] * 81 + [False] * 182) == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-4)
    assert success_rate([False] * 20) == pytest.approx((0, 0, 0.1611), abs=1e-4)
    assert mean_score([0.49, 0.51]) == pytest.approx((0.5, 0.5 - 0.12706, 0.5 + 0.12706), abs=1e-4)
    assert mean_score([0.4, 0.6] * 5).high == pytest.approx(0.5 + 2.262 / 30, abs=1e-4)
    assert mean_score([0.7]) == (0.7, 0, 1)


def test_paired_intervals_hold_the_truth_95_times_in_100():
    random, held = np.random.default_rng(0), []
    for _ in range(300):
        difficulty, (first, second) = random.random(60), random.normal(0, 0.05, (2, 60))
        scores = score_difference(difficulty + first + 0.02, difficulty + second)
        luck = np.where(random.random(60) < 0.5, difficulty, random.random(60))
        successes = success_difference(luck < 0.7, difficulty < 0.6)
        assert scores.high - scores.low < 0.06  # unpaired, it would be 0.2
        held.append([scores.low < 0.02 < scores.high, successes.low < 0.1 < successes.high])
    assert np.mean(held, axis=0) == pytest.approx([0.95, 0.95], abs=0.03)


def test_run_episodes_restarts_the_noise_and_repeats_the_first_step():
    policy = Policy(MODEL, accelerated=False, device="cpu", seed=0)
    seen, predict = [], policy.predict
    policy.predict = lambda observation: seen.append(observation["obs"]) or predict(observation)
    first, again = run_episodes(policy, [4, 4], max_steps=20)
    assert (first.result, len(first.chunk_seconds)) == (again.result, 3)
    np.testing.assert_array_equal(seen[:3], seen[3:])
    assert [np.array_equal(*window) for window in seen[:3]] == [True, False, False]


def test_speed_reports_the_simulator_and_the_windows(tmp_path):
    assert main(["eval", "--speed", "--json", str(tmp_path / "speed.json")]) == 0
    saved = json.loads((tmp_path / "speed.json").read_text())
    ours = [row for row in saved["rows"] if row["simulator"] == "dpa_ros"]
    assert [row["rendering"] for row in ours] == [True, False]
    assert ours[0]["real_time_factor"] == pytest.approx(0.1 / ours[0]["step_seconds"])
    assert len(saved["rows"]) == 4 or "gym-pusht was not timed" in saved["notes"][0]
    assert len(saved["windows"]) == 2
