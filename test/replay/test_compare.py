"""`dpa replay`'s figures, against sums that the test makes itself."""

import json

import numpy as np
import pytest
import torch
from dataset_writer import NAMES, STATE, arm_spec, states_of, write_dataset
from dit_writer import Dit
from factories import random_model, random_noise, random_observation

from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.policy import Policy
from dpa_ros.replay.compare import MAX_TRACED_CHUNKS, ComparedPolicy, Comparison
from dpa_ros.replay.source import Sample, SampleSource, SourceEpisode

SPEC = arm_spec(camera=False)


@pytest.fixture
def replay(tmp_path):
    def run(*options, model=None, **dataset):
        if not (tmp_path / "policy").exists():
            save_native(model or random_model(SPEC), tmp_path / "policy")
        if not (tmp_path / "data").exists():
            write_dataset(tmp_path / "data", camera=None, **dataset)
        words = [tmp_path / "policy", tmp_path / "data", "--json", tmp_path / "out.json", "--device", "cpu"]
        status = main(["replay", *map(str, [*words, "--engine", "eager", *options])])
        return status, json.loads(path.read_text()) if (path := tmp_path / "out.json").exists() else None

    return run


def test_the_figures_are_those_of_the_executed_rows(replay, capsys):
    status, found = replay("--seed", 4)
    policy, differences, still, places = Policy(random_model(SPEC), False, "cpu"), [], [], []
    for episode, length in enumerate((20, 11, 27)):
        for index, newest in enumerate(range(0, length, 8)):
            noise = np.random.default_rng([4, episode, index]).standard_normal(SPEC.noise_shape, np.float32)
            chunk = policy.predict({STATE: states_of(episode, [max(newest - 1, 0), newest])}, noise)
            frames = range(newest, min(newest + 8, length))
            recorded = states_of(episode, frames) + 0.5
            differences += list(chunk[: len(frames)] - recorded)
            still += list(recorded - recorded[0])
            places += [(episode, frame / 30) for frame in frames]
    (variant,), sizes, ranges = found["variants"], np.abs(differences), np.array([26, 20, 52])
    assert (status, found["format_version"], found["chunks"], found["complete"]) == (0, 1, 9, True)
    for column, joint in enumerate(variant["joints"]):
        episode, time = places[sizes[:, column].argmax()]
        expected = {
            "recorded_range": ranges[column],
            "mean_error": sizes[:, column].mean(),
            "holding_still_error": np.abs(still)[:, column].mean(),
            "bias": np.mean(differences, 0)[column],
            "largest_error": sizes[:, column].max(),
            "largest_episode": episode,
            "largest_time": time,
        }
        assert (joint.pop("name"), joint.pop("largest_from_first")) == (NAMES[column], None)
        assert joint == pytest.approx(expected, rel=1e-4)
    assert variant["error_share"] == pytest.approx((sizes / ranges).mean(), rel=1e-4)
    assert variant["episodes"][1] == pytest.approx({"episode": 1, "error_share": (sizes[20:31] / ranges).mean()}, 1e-4)
    assert len(variant["error_share_by_row"]) == 15
    printed = capsys.readouterr()
    assert all(f"| {name}" in printed.out for name in NAMES) and "9/9" in printed.err
    assert "further from the recorded actions than holding still" in printed.out


def test_variants_share_their_noise_and_episodes_can_be_chosen(replay):
    _, found = replay("--steps", 3, 2, "--engines", "auto", "--episodes", "2,0-0", "--threads", 1)
    assert [(each["engine"], each["sampler_steps"]) for each in found["variants"][:2]] == [("eager", 3), ("eager", 2)]
    first, fewer, other_engine, _ = (each["from_first_share"] for each in found["variants"])
    assert first is None and other_engine < 0.1 * fewer
    assert [each["episode"] for each in found["variants"][0]["episodes"]] == [2, 0]


def test_a_policy_is_given_the_episodes_task_unless_another_is_named(replay, tmp_path):
    model = load_model(Dit(tmp_path / "dit", cameras=()).folder)
    own, same, other = (
        replay(*options, model=model)[1]["variants"][0]["error_share"]
        for options in ([], ["--task", "reach"], ["--task", "wipe it"])
    )
    assert own == same != other


def test_names_stay_text_in_the_table_and_the_plot(replay, tmp_path, capsys):
    status, _ = replay("--plot", tmp_path / "plot.svg", names=[r"$\nope$", "a|b\x1b[2J\n", "<c>"])
    printed, plot = capsys.readouterr().out, (tmp_path / "plot.svg").read_text()
    assert status == 0 and "\x1b" not in printed and r"a\|b" in printed and r"$\nope$" in plot and "<c>" not in plot


def test_a_damaged_file_keeps_what_was_compared_before_it(replay, tmp_path, capsys):
    (write_dataset(tmp_path / "data", camera=None) / "data/chunk-000/file-001.parquet").write_text("version https")
    status, found = replay()
    printed = capsys.readouterr()
    assert (status, found["chunks"], found["complete"]) == (1, 5, False)
    assert "Stopped early" in printed.out and "file-001.parquet is damaged" in printed.err


def test_samples_with_nan_are_left_out_and_counted(replay):
    actions = states_of(0, range(40))
    actions[31, 1] = np.nan
    status, found = replay(actions=[actions])
    assert (status, found["chunks"], found["skipped_chunks"]) == (0, 3, 2)


def test_a_policy_that_gives_nan_fails(replay, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.nn.Conv1d, "forward", _poisoned(torch.nn.Conv1d.forward))
    status, found = replay("--plot", tmp_path / "plot.png")
    assert (status, found["variants"][0]["not_finite_chunks"], found["variants"][0]["error_share"]) == (1, 9, None)
    assert "FAILED" in capsys.readouterr().out


def _poisoned(function):
    return lambda *arguments: function(*arguments) * np.nan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--episodes", 3], "has no episode 3; its episodes run from 0 to 2"),
        (["--episodes", "first"], "numbers and ranges"),
        (["--task", "reach"], "takes no task"),
        (["--seed", -1], "from 0 up"),
        (["--steps", *range(1, 18)], "17 combinations"),
        (["--plot", "plot.txt"], "ends in .png"),
    ],
)
def test_bad_options_are_refused_before_the_work(replay, capsys, options, message):
    assert replay(*options) == (1, None) and message in capsys.readouterr().err


def test_a_samples_own_noise_and_seam_give_its_bits_and_the_trace_is_bounded():
    policy, observation = Policy(random_model(SPEC), False, "cpu", steps=1), random_observation(SPEC)
    noise, committed, guide = random_noise(policy.spec), np.ones((2, 3), np.float32), np.zeros((3, 3), np.float32)
    actions = policy.predict(observation, noise, committed, guide=guide, whole_horizon=True)
    samples = [Sample(0, observation, actions, noise, committed, guide)] * MAX_TRACED_CHUNKS
    samples.append(Sample(0, observation, actions, None, committed, guide))
    source = SampleSource("test", ("a", "b", "c"), 10, [SourceEpisode(0, samples.__iter__)])
    comparison = Comparison(source, [ComparedPolicy(policy)])
    comparison.run(source.episodes)
    assert comparison.variants[0].identical == len(comparison.trace) == comparison.chunks - 1
