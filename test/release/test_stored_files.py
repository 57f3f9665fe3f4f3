"""What each release stored still opens whole. The robot configs are in test_nodes.py, where a node reads them."""

import logging
import shutil
from pathlib import Path

import pytest
import torch
from release import program, surface
from release.surface import as_json, lacking, recorded
from safetensors.torch import load_file

from dpa_ros import load_policy
from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.fingerprint import fingerprint

# Keys whose values depend on the machine, or are sentences.
VARYING = ("seconds", "second", "real_time_factor", "over_median", "growth_bytes", "hardware", "notes")


def comparable(content, *more):
    """Keeps only the type of each varying value."""
    if isinstance(content, list):
        return [comparable(value, *more) for value in content]
    if isinstance(content, dict):
        return {
            key: type(value) if key.endswith(VARYING + more) else comparable(value, *more)
            for key, value in content.items()
        }
    return content


@pytest.fixture
def written_over(tmp_path):
    def run(command, name):
        """What the command leaves in the place of a copy of the release's JSON."""
        assert surface.run(f"{command} --json {shutil.copy(name, tmp_path)}") == 0
        return recorded(tmp_path / name)

    return run


@pytest.mark.parametrize("name", ["pretrained_model", "converted", "model.ckpt"])
def test_native_checkpoints_and_a_settings_file_give_the_same_spec_and_actions(name):
    policy = load_policy(name, accelerated=False, device="cpu")
    released = recorded("checkpoints.json")[name]
    assert lacking(released["spec"], as_json(program.describe(policy.spec)), 1e-9) == []
    span = max(policy.spec.action.scale)
    torch.testing.assert_close(surface.actions(policy), released["actions"], rtol=0, atol=2e-4 * span)


@pytest.mark.parametrize("name", surface.CHECKPOINTS)
def test_a_checkpoint_keeps_its_whole_spec_its_actions_and_the_fingerprint_that_recordings_know_it_by(name, tmp_path):
    released = recorded("0.2.0/checkpoints.json")[name]
    assert fingerprint(load_model(name)) == released.pop("fingerprint")
    policy, chunks = load_policy(name, accelerated=False, device="cpu"), released.pop("chunks")
    today = as_json(program.later_main(policy, surface.observation, surface.waves))
    assert lacking(released, today, 1e-9) == []
    torch.testing.assert_close(today["chunks"], chunks, rtol=0, atol=2e-4 * max(policy.spec.action.scale))
    assert surface.run(f"dpa convert {name} {tmp_path}") == 0
    assert load_model(tmp_path).spec == policy.spec


@pytest.mark.parametrize("name", surface.REPLAYS)
def test_a_recording_is_read_whole_and_replay_writes_the_same_json(name, written_over, monkeypatch, capsys):
    monkeypatch.chdir("0.2.0")
    released, today = recorded(f"{name}.json"), written_over(surface.REPLAYS[name], f"{name}.json")
    assert "changed: checkpoint" not in capsys.readouterr().out
    if name.startswith("hand"):  # 0.2.0 gave a gripper's goals a speed, and could overstate a stream's
        for then, now in zip(released["recording"]["motion"], today["recording"]["motion"], strict=True):
            assert (now.pop("sent_speed") or 0) <= then.pop("sent_speed")
    # Another processor rounds otherwise, which decides where an error of 0 is largest.
    by_rounding = ("identical_chunks", "largest_episode", "largest_time") if name.endswith("as_it_ran") else ()
    assert lacking(comparable(released, *by_rounding), comparable(today, *by_rounding), 2e-4) == []


def test_improving_goes_on_from_its_lessons_and_its_updates(monkeypatch, capsys, caplog):
    monkeypatch.chdir("0.2.0")
    with caplog.at_level(logging.INFO):
        assert surface.run(surface.IMPROVING) == 0
    assert "Resuming after 1 updates" in caplog.text and "Round 1" not in caplog.text
    assert "after 3 updates" in capsys.readouterr().out


def test_a_training_goes_on_from_its_weights_and_its_optimizer(monkeypatch, capsys):
    resume_file = Path("trained.resume.safetensors")
    released = {name: tensor.clone() for name, tensor in load_file(resume_file).items()}
    monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)  # keeps what is saved after the second update
    assert surface.run(surface.TRAINING) == 0
    assert "after 3 updates" in capsys.readouterr().out
    saved = load_file(resume_file)
    for name, before in released.items():
        part, after = name.partition(".")[0], saved[name]
        if part == "step":
            assert (before, after) == (1, 2)
        elif part == "exp_avg_sq":  # which an update shrinks by a thousandth at most
            assert (after >= 0.998 * before - 1e-30).all(), name
        elif part in ("weight", "average"):  # the learning rate is still warming up
            assert (after - before).abs().max() < 1e-4, name
    assert load_policy("trained", accelerated=False).spec.action_dim == 2
    shutil.rmtree("trained")


@pytest.mark.parametrize(("folder", "command"), [(".", surface.EVALUATION), ("0.2.0", surface.STEADY_EVALUATION)])
def test_an_evaluation_goes_on_from_its_journal_and_writes_the_same_json(
    folder, command, written_over, tmp_path, monkeypatch
):
    monkeypatch.chdir(folder)
    (journal,) = Path(shutil.copytree("cache/eval", tmp_path / "eval")).iterdir()
    monkeypatch.setenv("DPA_CACHE", str(tmp_path))
    # One of the five journalled episodes is marked, since playing it again would give the same result.
    journal.write_text(journal.read_text().replace('"success": false, "steps": 12', '"success": false, "steps": 11', 1))
    released = recorded("evaluation.json")
    released["episodes"][0]["steps"] = 11
    first = released["summary"][0]  # nothing of this variant is left to play, or to time
    del first["steps_per_second"], first["real_time_factor"]

    today = written_over(f"{command} --csv evaluation.csv", "evaluation.json")
    assert lacking(comparable(released), comparable(today), 2e-3) == []
    assert today["summary"][1]["real_time_factor"] == pytest.approx(today["summary"][1]["steps_per_second"] / 10)
    assert not journal.exists()


@pytest.mark.parametrize("mode", surface.BENCHMARKS)
@pytest.mark.parametrize(("folder", "checkpoint"), [(".", "converted"), ("0.2.0", "steady")])
def test_the_benchmarks_json_keeps_its_keys_and_their_meaning(folder, checkpoint, mode, written_over, monkeypatch):
    monkeypatch.chdir(folder)
    released = recorded(f"{mode}.json")
    today = written_over(surface.BENCHMARKS[mode].replace("converted", checkpoint), f"{mode}.json")
    # 300 steps of pushing at random magnify any rounding, so the scores that count are the steady policy's.
    loose = ("share", "error", "score") if checkpoint == "converted" else ("share", "error")
    assert lacking(comparable(released, *loose), comparable(today, *loose), 2e-3) == []
    row = today["rows"][0]
    if mode == "inference-eval":
        assert row["bytes_per_second"] == pytest.approx(row["step_bytes"] / row["median_seconds"])
        assert row["bandwidth_share"] == pytest.approx(row["bytes_per_second"] / today["bandwidth_bytes_per_second"])
    if mode == "latency-eval":
        assert row["p99_over_median"] == pytest.approx(row["p99_seconds"] / row["median_seconds"])
