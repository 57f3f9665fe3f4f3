import json
from pathlib import Path

import numpy as np
import pytest
import torch
from factories import random_model, random_noise, random_observation, random_spec, small_pusht_spec, small_spec

from dpa_ros.checkpoint import native
from dpa_ros.checkpoint.native import load_native, save_native
from dpa_ros.errors import InputError
from dpa_ros.policy import Policy
from dpa_ros.spec import ActionSpec, EncoderSpec


def actions(model):
    return Policy(model, False, "cpu").predict(random_observation(model.spec), random_noise(model.spec))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def saved(tmp_path):
    save_native(random_model(small_spec()), tmp_path / "policy")
    return tmp_path / "policy"


BATCH_NORM = small_pusht_spec(encoders=(EncoderSpec(width=16, norm="batch"),))


@pytest.mark.parametrize("spec", [small_pusht_spec(), BATCH_NORM, *map(random_spec, range(6))])
def test_round_trip_keeps_the_spec_and_the_actions(spec, tmp_path):
    model = random_model(spec)
    save_native(model, tmp_path / "new" / "policy")
    loaded = load_native(tmp_path / "new" / "policy")
    assert loaded.spec == spec
    np.testing.assert_array_equal(actions(loaded), actions(model))


def test_half_precision_halves_the_file_and_loads_as_float32(saved, tmp_path):
    model = load_native(saved)
    save_native(model, tmp_path / "half", dtype=torch.float16)
    half = load_native(tmp_path / "half")
    assert len(contents(tmp_path / "half")["weights.safetensors"]) < 0.55 * len(contents(saved)["weights.safetensors"])
    assert {weight.dtype for weight in half.parameters()} == {torch.float32}
    np.testing.assert_allclose(actions(half), actions(model), atol=2e-2)


@pytest.mark.parametrize(("value", "message"), [(1e6, "overflows"), (float("nan"), "NaN")])
def test_weights_that_cannot_be_stored_write_nothing(value, message, tmp_path):
    model = random_model(small_spec())
    model.unet.output.bias[0] = value
    with pytest.raises(InputError, match=f"unet.output.bias .*{message}"):
        save_native(model, tmp_path / "policy", dtype=torch.float16)
    assert not list(tmp_path.iterdir())


def test_overwrites_only_when_told_and_keeps_other_files(saved):
    (saved / "notes.txt").write_text("mine")
    other = random_model(small_spec(horizon=32))
    with pytest.raises(InputError, match="--overwrite"):
        save_native(other, saved)
    assert load_native(saved).spec.horizon == 16
    save_native(other, saved, overwrite=True)
    assert load_native(saved).spec.horizon == 32
    assert (saved / "notes.txt").read_text() == "mine"
    assert {path.name for path in saved.parent.rglob("*")} == {
        "policy",
        "notes.txt",
        "policy.json",
        "weights.safetensors",
    }


def test_never_overwrites_what_is_not_a_checkpoint(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for target in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(InputError, match="never overwritten"):
            save_native(random_model(small_spec()), target, overwrite=True)
    assert contents(tmp_path) == {"thesis.tex": b"mine"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_an_interrupted_save_leaves_the_old_checkpoint(failure, saved, monkeypatch):
    def write_half(weights, path):
        path.write_bytes(b"half")
        raise failure

    before = contents(saved.parent)
    monkeypatch.setattr(native, "save_file", write_half)
    for target in (saved, saved.with_name("new")):
        with pytest.raises(failure):
            save_native(random_model(small_spec(), seed=1), target, overwrite=True)
    assert contents(saved.parent) == before


@pytest.mark.parametrize(("scale", "renames"), [(2.0, 0), (2.0, 1), (9.0, 0), (9.0, 1), (9.0, 2)])
def test_a_save_cut_between_renames_mixes_no_two_policies_and_loses_neither(scale, renames, saved, monkeypatch):
    old, new = load_native(saved), random_model(small_spec(action=ActionSpec((scale, 3.0), (1.0, -1.0))), seed=1)
    save_native(new, saved.with_name("new"))
    both = {*contents(saved.with_name("new")).values(), contents(saved)["weights.safetensors"]}
    allowed = [Path.replace] * renames

    def replace(path, target):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        save_native(new, saved, overwrite=True)
    assert both <= set(contents(saved).values())
    if new.spec == old.spec or not renames:  # as in a training's saves
        np.testing.assert_array_equal(actions(load_native(saved)), actions(old))
    else:
        with pytest.raises(InputError, match=r"weights\.safetensors is missing"):
            load_native(saved)
    save_native(new, saved, overwrite=True)
    np.testing.assert_array_equal(actions(load_native(saved)), actions(new))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(version=4), "version 4.*upgrade"),
        (lambda config: config.pop("horizon"), "horizon is missing"),
        (lambda config: config.update(horizen=8), "horizen.*did you mean horizon"),
        (lambda config: config.update(horizon="\ud800"), "horizon must be a whole number"),
        (lambda config: config.update(inpaint="no"), "inpaint must be true or false"),
        (lambda config: config["unet"].update(widths=[16, 64]), "do not fit"),
        (lambda config: config["unet"].update(widths=[8192] * 4), "over the limit"),
        (lambda config: config["sampler"].update(beta_start=10**400), "beta_start must be a number between 0 and 1"),
        (lambda config: config["action"].update(scale=None), "action.scale"),
        (lambda config: config["inputs"][0].update(type="depth"), "'depth' is not supported"),
    ],
)
def test_an_edited_config_is_checked(edit, message, saved):
    config = json.loads((saved / "policy.json").read_text())
    edit(config)
    (saved / "policy.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        load_native(saved)


def test_the_working_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for horizon in (16, 32):
        save_native(random_model(small_spec(horizon=horizon)), Path(), overwrite=True)
        assert load_native(Path()).spec.horizon == horizon
    assert set(contents(Path())) == {"policy.json", "weights.safetensors"}


def test_a_private_folder_stays_private(saved):
    saved.chmod(0o700)
    save_native(load_native(saved), saved, overwrite=True)
    assert saved.stat().st_mode & 0o777 == 0o700
