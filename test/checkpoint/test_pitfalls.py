from pathlib import Path

import pytest
from checkpoint_writers import lerobot_config, lerobot_statistics, lerobot_weights, network, write_lerobot
from factories import random_model, small_pusht_spec
from release import surface

from dpa_ros import load_policy
from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import save_native
from dpa_ros.checkpoint.pitfalls import find_pitfalls, find_sampler_pitfalls
from dpa_ros.cli.main import main
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, SamplerSpec, VectorInput


def model_with(**changes):
    return random_model(small_pusht_spec(**{"sampler": SamplerSpec()} | changes))


def test_sound_policies_have_none():
    assert find_pitfalls(load_model("pusht")) == find_pitfalls(model_with()) == []
    assert (
        find_pitfalls(model_with(action=ActionSpec((1.0,), (0.0,), (-3.0,), (3.0,)), sampler=SamplerSpec(clip=None)))
        == []
    )
    for sampler in (load_model("pusht").spec.sampler, SamplerSpec(), SamplerSpec(clip=None)):
        assert not list(find_sampler_pitfalls(sampler))


def test_a_rotation_that_is_left_as_it_is_may_hardly_move():
    assert not find_pitfalls(model_with(action=ActionSpec((0.2, 1.0), (0.0, 0.0), (-0.2, 0.97), (0.2, 1.0))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": (ImageInput("top", (720, 1280), crop=(84, 84)),)}, "keeps only 0.8% of its 720 x 1280"),
        ({"inputs": (ImageInput("top", (32, 64)),)}, "keypoints cannot move"),
        ({"encoders": (EncoderSpec(width=16, pooling="constant"),)}, "the policy is blind"),
        ({"inputs": (ImageInput("top", (64, 64), scale=(0.017,) * 3),)}, "blanks or swamps"),
        ({"inputs": (VectorInput("angle", (1.0,), (0.0,), (-180.0,), (90.0,)),), "encoders": ()}, "reaches 180"),
        (
            {"action": ActionSpec((5.0, 2.0), (5.0, 1.0), (0.0, -4.0), (10.0, 6.0))},
            "-4 to 6, and is held within -1 to 3",
        ),
        ({"action": ActionSpec((1.0,), (0.0,), (-0.01,), (0.01,))}, "noise is as large"),
        ({"sampler": SamplerSpec(beta_schedule="linear")}, "left 60% of the signal"),
        ({"sampler": SamplerSpec("ddim", 60)}, "timestep 59 of 100"),
    ],
)
def test_each_is_told_on_loading_and_by_inspect(changes, message, tmp_path, caplog, capsys):
    save_native(model_with(**changes), tmp_path)
    caplog.set_level("WARNING")
    load_policy(tmp_path, accelerated=False)
    assert len(caplog.records) == 1 and message in caplog.text
    assert main(["inspect", str(tmp_path)]) == 0 and message in capsys.readouterr().out


@pytest.mark.parametrize(("stored", "chosen"), [(2, 10), (10, 1)])
def test_it_is_the_sampler_that_runs_that_is_judged(stored, chosen, tmp_path, caplog):
    save_native(model_with(sampler=SamplerSpec("ddim", stored)), tmp_path)
    load_policy(tmp_path, accelerated=False, steps=chosen)
    assert ("from pure noise" in caplog.text) == (chosen == 1)


@pytest.mark.parametrize(
    "command",
    [
        "eval policy --episodes 1 --max-steps 1 --workers 0 --engines eager --steps 2 10",
        "verify policy --chunks 1",
        "replay arm arm_run --steps 1",
        "convert policy converted",
    ],
)
def test_every_command_warns_of_the_sampler_once(command, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    if "replay" in command:
        surface.unpack(Path(__file__).parents[1] / "release/files/0.2.0", tmp_path)
    save_native(random_model(small_pusht_spec(sampler=SamplerSpec("ddim", 2, prediction="sample"))), Path("policy"))
    assert main(command.split()) == 0 and caplog.text.count("from pure noise") == 1


def test_batch_norm_that_never_saw_a_picture():
    spec = small_pusht_spec(sampler=SamplerSpec(), encoders=(EncoderSpec(width=16, norm="batch"),))
    assert "never updated" in find_pitfalls(DiffusionPolicy(spec))[0] and not find_pitfalls(random_model(spec))


@pytest.mark.parametrize("layout", ["old", "current"])
@pytest.mark.parametrize("clips", [True, False])
def test_standardised_actions_with_no_stored_range(layout, clips, tmp_path, caplog):
    model = network({"observation.state": 3, "observation.environment_state": 2})
    config = lerobot_config(model.spec) | {"clip_sample": clips, "normalization_mapping": {"ACTION": "MEAN_STD"}}
    statistics = lerobot_statistics(model.spec) | {"action": {"mean": [0, 0], "std": [2, 2]}}
    load_model(write_lerobot(tmp_path, config, lerobot_weights(model), statistics, layout))
    assert ("mean and standard deviation" in caplog.text) == clips
