"""`dpa train --improve`: keeping the best tries, learning from them, and going on after an interruption."""

import gc
import math
import os
import re
import shutil
import signal
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from factories import random_model, small_pusht_spec, small_spec
from machine import need_engine
from safetensors.torch import load_file

from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.errors import InputError
from dpa_ros.pusht.evaluate.experiment import MAX_EPISODES, Played
from dpa_ros.pusht.sim import pusht, score
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import EpisodeResult
from dpa_ros.pusht.train import loop, rounds
from dpa_ros.pusht.train.demos import Demos
from dpa_ros.pusht.train.learner import Learner
from dpa_ros.pusht.train.recipe import RoundSettings, TrainSettings
from dpa_ros.spec import SamplerSpec, UnetSpec

CPU = torch.device("cpu")
SPEC = small_pusht_spec(unet=UnetSpec((32,), 3, time_size=16), sampler=SamplerSpec("ddim", 1, prediction="sample"))
BRIEF, TWO_ROUNDS = TrainSettings(updates=4, batch_size=2), RoundSettings(rounds=2, starts=2)
STATES = np.float32([*(PushT(seed).state for seed in range(11)), (100, 300, 259, 255, 0.8)])
DEMOS = Demos(STATES, np.float32([[100, 300]] * 12), np.array([12]))


@pytest.fixture
def source(tmp_path):
    save_native(random_model(SPEC), tmp_path / "source")
    return str(tmp_path / "source")


@pytest.fixture
def easy(monkeypatch):
    """Every episode succeeds at its first step, in this process."""
    monkeypatch.setattr(rounds, "default_count", lambda: 0)
    for module in (pusht, score):
        monkeypatch.setattr(module, "SUCCESS_COVERAGE", 0.5)
    monkeypatch.setattr(pusht, "coverage", lambda _: 1.0)


def weights(folder):
    return torch.cat([values.flatten().float() for values in load_file(folder / "weights.safetensors").values()])


def test_each_starts_quickest_success_is_kept_whole_and_the_ending_of_every_other_try_that_came_near():
    def tried(seed, coverage, steps):
        return Played(EpisodeResult.from_coverage(seed, coverage, steps), np.empty((0, 8, 2)))

    tries = [tried(1, 0.96, 200), tried(1, 0.97, 90), tried(1, 0.76, 300), tried(2, 0.74, 300), tried(2, 0.94, 300)]
    kept = [(tries.index(played), steps) for played, steps in rounds.worth_learning(tries)]
    assert kept == [(0, 32), (1, 300), (2, 32), (4, 32)]


def test_practice_plays_unseen_starts_and_its_workers_give_lessons_that_end_at_the_goal(monkeypatch):
    tries, play = [], rounds.play

    def watched(*arguments):
        for played in play(*arguments):
            tries.append(played.result)
            yield played

    monkeypatch.setattr(rounds, "play", watched)
    monkeypatch.setattr(rounds, "MAX_STEPS", 72)
    monkeypatch.setattr(rounds, "NEAR_COVERAGE", 0.1)
    lessons, rate = rounds.practise(load_model("pusht"), 4, 0, CPU, threading.Event())

    assert len(tries) == 16 and min(result.seed for result in tries) > 2**62 + MAX_EPISODES
    assert rate == sum(result.success for result in tries) / 16
    assert 0 < len(lessons.episode_ends) == sum(result.score > 0.1 / 0.95 for result in tries)
    # The block is one step from the goal there.
    assert np.median(np.abs(lessons.state[lessons.episode_ends - 1, 2:4] - 256)) < 10


def test_rounds_go_on_from_the_weights_with_the_last_two_rounds_lessons(source, tmp_path, easy, monkeypatch):
    seen, mirrored = [], Demos.with_mirror_images
    monkeypatch.setattr(Demos, "with_mirror_images", lambda demos: seen.append(demos) or mirrored(demos))
    result = rounds.improve(source, RoundSettings(rounds=3, starts=2), DEMOS, tmp_path / "out", BRIEF, CPU)
    assert (result.finished, result.updates) == (True, 6)
    a_round = 2 * 4 * 8  # starts, tries, and a step held for a chunk
    assert [len(demos.state) for demos in seen] == [12 + a_round, 12 + 2 * a_round, 12 + 2 * a_round]
    np.testing.assert_array_equal(seen[2].state[12:-a_round], seen[1].state[-a_round:])
    assert seen[0].state[11, 2:4] == pytest.approx([256, 256])
    gaps = {round(math.dist(state[:2], state[2:4]), 1) for demos in seen for state in demos.state[12:]}
    assert len(gaps) == 6  # every round has starts of its own
    assert 0 < (weights(tmp_path / "out") - weights(tmp_path / "source")).abs().max() < 0.01
    assert load_model(tmp_path / "out").spec == SPEC
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_rounds_pictures_are_freed_before_the_next_rounds_are_drawn(source, tmp_path, easy, monkeypatch, device):
    if device != "cpu":
        need_engine("torch-graph")
    made, alive, batches = [], [], loop.Batches

    def watched(*arguments):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(new := batches(*arguments)))
        return new

    monkeypatch.setattr(loop, "Batches", watched)
    settings = TrainSettings(updates=15, batch_size=2)  # enough for each round to capture its graph
    gc.disable()  # it comes by the count of objects, however many gigabytes they hold
    try:
        rounds.improve(source, RoundSettings(3, 2), DEMOS, tmp_path / "out", settings, torch.device(device))
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


def test_interruptions_change_nothing(source, tmp_path, easy, monkeypatch):
    rounds.improve(source, TWO_ROUNDS, DEMOS, tmp_path / "whole", BRIEF, CPU)
    stop, update = threading.Event(), Learner.update
    monkeypatch.setattr(Learner, "update", lambda *arguments: (update(*arguments), stop.set()))
    results = []
    while not (results and results[-1].finished):
        stop.clear()
        results.append(rounds.improve(source, TWO_ROUNDS, DEMOS, tmp_path / "parts", BRIEF, CPU, stop=stop))
    assert [result.updates for result in results] == [1, 2, 3, 4]
    assert torch.equal(weights(tmp_path / "whole"), weights(tmp_path / "parts"))


def test_nothing_is_overwritten_or_mixed_unasked(source, tmp_path, easy, monkeypatch):
    stop, update, out = threading.Event(), Learner.update, tmp_path / "out"
    monkeypatch.setattr(Learner, "update", lambda *arguments: (update(*arguments), stop.set()))
    assert not rounds.improve(source, TWO_ROUNDS, DEMOS, out, BRIEF, CPU, stop=stop).finished
    with pytest.raises(InputError, match="with starting weights"):
        rounds.improve("pusht", TWO_ROUNDS, DEMOS, out, BRIEF, CPU)
    (tmp_path / "out.rounds.npz").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot resume"):
        rounds.improve(source, TWO_ROUNDS, DEMOS, out, BRIEF, CPU)
    assert rounds.improve(source, TWO_ROUNDS, DEMOS, out, BRIEF, CPU, overwrite=True).updates == 4
    with pytest.raises(InputError, match="--overwrite"):
        rounds.improve(source, TWO_ROUNDS, DEMOS, out, BRIEF, CPU)


def test_a_resumed_run_knows_its_start_by_its_weights(source, tmp_path, easy, monkeypatch):
    stop, update, out, moved = threading.Event(), Learner.update, tmp_path / "out", tmp_path / "moved"
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", lambda *arguments: (update(*arguments), stop.set()))
        assert not rounds.improve(source, TWO_ROUNDS, DEMOS, out, BRIEF, CPU, stop=stop).finished
        shutil.copytree(source, moved)
        stop.clear()
        assert not rounds.improve(
            source, TWO_ROUNDS, DEMOS, Path(source), BRIEF, CPU, overwrite=True, stop=stop
        ).finished
    with pytest.raises(InputError, match="with starting weights"):
        rounds.improve(source, TWO_ROUNDS, DEMOS, out, BRIEF, CPU)
    assert rounds.improve(str(moved), TWO_ROUNDS, DEMOS, out, BRIEF, CPU).finished
    assert rounds.improve(source, TWO_ROUNDS, DEMOS, Path(source), BRIEF, CPU).finished  # in place


@pytest.fixture
def command(tmp_path):
    np.savez(tmp_path / "demos.npz", state=DEMOS.state, action=DEMOS.action, episode_ends=DEMOS.episode_ends)
    return ["train", str(tmp_path / "demos.npz"), str(tmp_path / "out"), "--updates", "1", "--batch-size", "2"]


def test_ctrl_c_in_the_first_rounds_play_claims_no_save(command, source, tmp_path, easy, monkeypatch, capsys):
    save_native(random_model(SPEC, seed=1), tmp_path / "out")
    before, command = weights(tmp_path / "out"), [*command, "--improve", source, "--overwrite", "--starts", "1"]
    signals = [signal.SIGINT]
    monkeypatch.setattr(pusht, "coverage", lambda _: (signals and signal.raise_signal(signals.pop())) or 1.0)
    assert main(command) == 130
    assert "is as it was; run the same command again" in capsys.readouterr().out
    assert torch.equal(weights(tmp_path / "out"), before)


@pytest.mark.parametrize("fault", ["pictures", "numpy", "torch"])
def test_too_little_memory_is_said_in_a_sentence(fault, command, monkeypatch, capsys):
    if fault == "pictures":
        monkeypatch.setattr(os, "sysconf", lambda _: 100)
    else:
        allocate = np.empty if fault == "numpy" else torch.empty
        monkeypatch.setattr(Learner, "update", lambda *_: allocate(2**55))
    assert main(command) == 1
    assert re.search(r"error: it ran out of memory .*smaller --batch-size, or fewer episodes", capsys.readouterr().err)


def test_the_command_survives_a_round_with_no_success_and_refuses_misfits(command, source, tmp_path, capsys, caplog):
    save_native(random_model(small_spec()), tmp_path / "other")
    for options, message in [
        (["--rounds", "1"], "belongs to --improve"),
        (["--improve", source, "--starts", "100000"], "from 1 to 1024"),
        (["--improve", str(tmp_path / "other")], "is not shaped as"),
    ]:
        assert main([*command, *options]) != 0 and message in capsys.readouterr().err
    assert main([*command, "--improve", source, "--rounds", "1", "--starts", "1"]) == 0
    assert "0 % of tries succeeded, and 0 came near" in caplog.text
