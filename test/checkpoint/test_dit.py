"""LeRobot's `multi_task_dit`, its task and its tokenizer."""

import json
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from dit_writer import CAMERAS, TASK, TOKENS, Dit
from factories import random_model, random_noise, random_observation, small_pusht_spec
from safetensors.torch import save_file

from dpa_ros import Policy, load_policy
from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli import unet_bench
from dpa_ros.cli.main import main
from dpa_ros.errors import InputError
from dpa_ros.pusht.evaluate.evaluation import Evaluation
from dpa_ros.pusht.evaluate.experiment import Experiment
from dpa_ros.pusht.evaluate.play import chunk_noise
from dpa_ros.pusht.evaluate.rollout import Rollout

FLOW = {"objective": "flow_matching"}


def actions(source, task=TASK, **options):
    policy = load_policy(source, False, "cpu", task=task, **options)
    return policy.predict(random_observation(policy.spec), random_noise(policy.spec), whole_horizon=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rope": False},
        {"use_positional_encoding": True, "n_obs_steps": 3},
        {"use_separate_rgb_encoder_per_camera": True, "act": "gelu"},
        {"image_resize_shape": [18, 20]},
        {"image_resize_shape": [16, 16], "image_crop_shape": [224, 224]},
        {"size": (16, 16), "image_crop_shape": [224, 224]},
        {"cameras": (), "step": {"padding": "longest"}},
    ],
    ids=str,
)
def test_every_option_gives_the_output_that_its_weights_spell_out(options, tmp_path):
    written = Dit(tmp_path, **FLOW, num_integration_steps=1, **options)
    spec = load_model(written.folder).spec
    noise = torch.tensor(random_noise(spec)[0])
    expected = noise + written.network(noise, 0.0, written.conditioning(random_observation(spec)))
    np.testing.assert_allclose(actions(written.folder), expected[spec.obs_steps - 1 :], atol=2e-5)


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_flow_matching_integrates_from_noise_to_actions(method, tmp_path):
    written = Dit(tmp_path, **FLOW, integration_method=method, clip_sample=True)
    spec = load_model(written.folder).spec
    x, conditioning = torch.tensor(random_noise(spec)[0]), written.conditioning(random_observation(spec))
    for time in (0, 1 / 3, 2 / 3):
        slopes = [written.network(x, time, conditioning)]
        for reach in (1 / 6, 1 / 6, 1 / 3):
            slopes.append(written.network(x + reach * slopes[-1], time + reach, conditioning))
        x = x + (slopes[0] if method == "euler" else (sum(slopes) + slopes[1] + slopes[2]) / 6) / 3
    np.testing.assert_allclose(actions(written.folder), x[1:], atol=1e-4)
    assert np.abs(actions(written.folder, steps=101) - x[1:].numpy()).max() > 1e-3
    with pytest.raises(InputError, match="trained by flow matching; use one of euler, rk4"):
        actions(written.folder, sampler="ddim")


def test_diffusion_takes_the_training_steps_number_for_the_time(tmp_path):
    written = Dit(tmp_path)
    spec = load_model(written.folder).spec
    assert (spec.sampler.kind, spec.sampler.steps, spec.sampler.clip) == ("ddim", 4, None)
    expected = written.network(torch.tensor(random_noise(spec)[0]), 99, written.conditioning(random_observation(spec)))
    np.testing.assert_allclose(actions(written.folder, sampler="dpm++", steps=1), expected[1:], atol=1e-4)


def test_the_task_is_encoded_once_and_can_change(tmp_path):
    folder = Dit(tmp_path).folder
    model, calls = load_model(folder), []
    model.text.register_forward_hook(lambda *_: calls.append(1))
    policy = Policy(model, False, "cpu", task=TASK)
    call = random_observation(policy.spec), random_noise(policy.spec)
    first, policy.task = policy.predict(*call), TASK
    np.testing.assert_array_equal(policy.predict(*call), first)
    assert len(calls) == 1
    policy.task = "Wipe"
    np.testing.assert_array_equal(policy.predict(*call), actions(folder, "wipe")[:6])
    assert np.abs(policy.predict(*call) - first).max() > 0.01
    for wrong in (None, 7, "\ud800", "x" * 20_000):
        with pytest.raises(InputError, match="task"):
            policy.task = wrong
    assert policy.task == "Wipe" and np.isfinite(actions(folder, "")).all()


def test_a_missing_task_and_a_needless_one_are_refused(tmp_path):
    folder = Dit(tmp_path).folder
    with pytest.raises(InputError, match=r"needs a task.*--task"):
        load_policy(folder)
    policy = Policy(load_model(folder), False, "cpu")
    with pytest.raises(InputError, match="needs a task"):
        policy.predict(random_observation(policy.spec))
    with pytest.raises(InputError, match="takes no task"):
        load_policy("pusht", False, task=TASK)


def test_a_long_task_is_cut_as_in_training_or_refused(tmp_path, caplog):
    cut = load_model(Dit(tmp_path).folder).text.tokens(f"{TASK} {TASK}")
    assert cut == TOKENS[:-1] + TOKENS[1:6] + TOKENS[-1:]
    assert "cut to 20" in caplog.text
    with pytest.raises(InputError, match="28 tokens, and the policy reads 24"):
        actions(Dit(tmp_path, step={"truncation": False}).folder, f"{TASK} {TASK}")


def test_the_default_crop_and_left_padding_are_warned_of(tmp_path, caplog):
    actions(Dit(tmp_path).folder)
    assert "WARNING" not in caplog.text
    folder = Dit(tmp_path, size=(34, 46), step={"padding_side": "left"}).folder
    np.testing.assert_array_equal(actions(folder), actions(folder, "wipe"))
    assert "keeps only 16.4%" in caplog.text and "ignores its task" in caplog.text


def test_the_tokenizer_comes_from_the_checkpoint_first_and_convert_keeps_it(tmp_path, capsys):
    written = Dit(tmp_path / "run", **FLOW, integration_method="rk4")
    expected, tokenizer = actions(written.folder), load_model(written.folder).text.tokenizer_text
    for name in ("vocab.json", "merges.txt"):
        (written.clip / name).unlink()
    assert main(["inspect", str(written.folder)]) == 0
    assert "RK4, 3 steps" in (text := capsys.readouterr().out) and "a task" in text
    with pytest.raises(InputError, match=r"tokenizer .* was not found; put .*pretrained_model/small-clip"):
        actions(written.folder)
    (written.clip / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="tokenizer is damaged"):
        actions(written.folder)
    (written.folder / "tokenizer").mkdir()
    (written.folder / "tokenizer/tokenizer.json").write_text(tokenizer)
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit(written.folder / "tokenizer/tokenizer.json", truncation=cut)
    assert main(["convert", str(written.folder), str(tmp_path / "native")]) == 0
    shutil.rmtree(tmp_path / "run")
    np.testing.assert_array_equal(actions(tmp_path / "native"), expected)


def test_another_models_tokenizer_and_a_missing_library_are_named(tmp_path, monkeypatch):
    written = Dit(tmp_path)
    edit(written.clip / "vocab.json", more=999)
    with pytest.raises(InputError, match="195 tokens, and the weights are for 194"):
        actions(written.folder)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match="pip install tokenizers"):
        actions(written.folder)


def test_openais_settings_need_no_file(tmp_path):
    name = "openai/clip-vit-base-patch16"
    spec = load_model(Dit(tmp_path, width=128, vision_encoder_name=name, text_encoder_name=name).folder).spec
    assert [(tower.heads, tower.quick_gelu) for tower in (spec.text, *spec.encoders)] == [(2, True)] * 2


def test_keys_as_newer_transformers_and_wrappers_leave_them(tmp_path):
    written = Dit(tmp_path)
    expected = actions(written.folder)
    renamed = {
        "module." + re.sub(r"(vision|text)_model\.", "", key).replace("ictor.", "ictor._orig_mod."): value.clone()
        for key, value in written.weights.items()
    }
    save_file(renamed, written.folder / "model.safetensors")
    np.testing.assert_array_equal(actions(written.folder), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "consistency"}, "objective = 'consistency'"),
        (FLOW | {"integration_method": "heun"}, "integration_method = 'heun'"),
        ({"beta_schedule": "sigmoid"}, "beta_schedule = 'sigmoid'"),
        ({"use_cross_attention": True}, "use_cross_attention is not an option"),
        ({"num_heads": 8}, "8 heads of an even size"),
        ({"num_layers": 3}, "missing: noise_predictor.transformer_blocks.2"),
        ({"image_crop_shape": [8, 16]}, f"{CAMERAS[0]}' reaches CLIP at .8, 16., which takes 16"),
        ({"vision_encoder_name": "/gone/clip"}, "config.json of the CLIP model /gone/clip.*pretrained_model/clip"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, message, tmp_path):
    written = Dit(tmp_path, act=changes.get("hidden_act", "gelu"))
    edit(written.folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        load_model(written.folder)


def test_the_commands_take_a_task(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DPA_CACHE", str(tmp_path / "cache"))
    written = load_model(Dit(tmp_path, cameras=(), **FLOW).folder)
    parts = {name: getattr(written.spec, name) for name in ("unet", "transformer", "text", "sampler")}
    model = random_model(small_pusht_spec(**parts))
    model.text.read_tokenizer = written.text.read_tokenizer
    save_native(model, folder := tmp_path / "pusht")
    assert main(["inspect", str(folder), "--task", TASK]) == 0 and "takes 15 tokens" in capsys.readouterr().out
    assert main(["verify", str(folder), "--task", TASK, "--sampler", "rk4"]) == 0 and TASK in capsys.readouterr().out
    assert main(["verify", "pusht", "--task", TASK]) == 1 and "takes no task" in capsys.readouterr().err

    evaluate = ["eval", str(folder), "--episodes", "1", "--max-steps", "8", "--workers", "0", "--engines", "eager"]
    assert main(evaluate) == 1 and "needs a task" in capsys.readouterr().err
    experiment = Experiment(1, max_steps=8, engines=("eager",), device="cpu", workers=0, task=TASK)
    evaluation = Evaluation(model, experiment)
    evaluation.run()
    call = Rollout(model.spec, 0, 8).observation(), chunk_noise(model.spec, 0, 0, 0)
    expected = Policy(model, False, "cpu", task=TASK).predict(*call)
    np.testing.assert_allclose(evaluation.scored[0].episodes[0].chunks[0], expected, atol=0.01)
    assert Evaluation(model, replace(experiment, task="wipe")).finished == 0
    assert main([*evaluate, "--task", TASK]) == 0

    bench = ["--checkpoint", str(folder), "--engines", "eager", "--evals", "1", "--mode"]
    assert [unet_bench.main([*bench, mode]) for mode in ("inference-eval", "latency-eval", "policy-eval")] == [0, 0, 1]
    assert unet_bench.main([*bench, "policy-eval", "--task", TASK]) == 0
