"""Checkpoints written by the original projects' code, against what that code computed. `-rP` prints each error."""

import json
import logging
import shutil
import tarfile

import numpy as np
import pytest
import torch
from factories import policy_on

from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import save_native
from dpa_ros.engine.select import ENGINES
from dpa_ros.model.schedule import make_schedule

CASES = (
    *("notebook-state", "notebook-vision", "lerobot-old", "lerobot-current"),
    *("stanford-hybrid-image", "stanford-image-real", "stanford-lowdim-global", "stanford-lowdim-pusht-inpaint"),
    *("umi-vit", "stanford-transformer-image", "stanford-transformer-lowdim", "robomimic-image"),
    *("lerobot-dit-diffusion-a", "lerobot-dit-flow-a"),
)


class Case:
    def __init__(self, folder):
        self.name = folder.name
        self.facts = json.loads((folder / "case.json").read_text())
        self.path = folder / self.facts["checkpoint"]
        self.golden = dict(np.load(folder / "golden.npz"))
        self.observation = {key[4:]: value for key, value in self.golden.items() if key.startswith("obs.")}
        self.noise = np.concatenate([self.golden["initial_noise"][None], self.golden["step_noise"]])
        self.model, self.task = load_model(self.path), self.facts.get("task") if "dit" in self.name else None

    def features(self, model):
        inputs = self.observation | (model.text.as_input(self.task, model.spec.obs_steps) if model.text else {})
        return model.without_text().features({name: torch.tensor(value)[None] for name, value in inputs.items()})


@pytest.fixture(scope="module", params=CASES)
def case(request, shared, tmp_path_factory):
    if not (archive := next(shared.glob(f"checkpoints/**/{request.param}.tar.xz"), None)):
        pytest.skip(f"no reference checkpoint {request.param} in {shared}")
    folder = tmp_path_factory.mktemp("golden")
    with tarfile.open(archive) as members:
        members.extraction_filter = getattr(tarfile, "data_filter", None)
        members.extractall(folder)
    yield Case(folder / request.param)
    shutil.rmtree(folder)


def test_conditioning_and_schedule(case):
    spec = case.model.spec
    assert {item.name for item in spec.inputs} == set(case.observation)
    assert [spec.first_action, spec.first_action + spec.action_steps] == case.facts["executed_slice"]
    assert list(make_schedule(spec.sampler).timesteps) == pytest.approx(case.golden["timesteps"].tolist(), abs=1e-6)
    if spec.text:
        assert case.model.text.tokens(case.task) == case.golden["tokens"][case.golden["attention_mask"]].tolist()
    wanted = case.golden["first_unet_input"][: spec.obs_steps, 2:] if spec.inpaint else case.golden["global_cond"]
    error = np.abs(case.features(case.model).numpy().ravel() - wanted.ravel()).max()
    print(f"golden conditioning {case.name} {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("engine", ENGINES)
def test_actions(case, engine):
    spec = case.model.spec
    if spec.transformer and engine in ("cuda-graph", "cpu"):
        pytest.skip(f"{engine} runs only the UNet")
    actions = policy_on(engine, case.model, task=case.task).predict(case.observation, case.noise, whole_horizon=True)
    error = np.abs(spec.action.normalise(actions) - case.golden["actions_normalized"][spec.first_action :]).max()
    print(f"golden actions {case.name} {engine} {error:.1e}")
    tolerance = 2e-4 if engine == "eager" else 5e-3
    assert error < tolerance
    executed = case.golden["actions_executed"]
    if case.facts["family"] == "robomimic":  # whose runner turns our 6-D rotations into 3 columns
        executed = case.golden["actions_full"][slice(*case.facts["executed_slice"])]
    off_by = np.abs(actions[: spec.action_steps] - executed)
    assert (off_by < tolerance * np.array(spec.action.scale)).all()


@pytest.mark.parametrize("engine", ["cuda-persistent", "torch-graph"])
@pytest.mark.parametrize("case", [name for name in CASES if "transformer" in name or "dit" in name], indirect=True)
def test_a_transformer_with_committed_actions_and_a_guide(case, engine):
    spec, policies = case.model.spec, [policy_on(name, case.model, task=case.task) for name in (engine, "eager")]
    old = case.golden["actions_executed"][::-1]
    for committed, guide in ((old[:3], None), (old[:2], old[2:])):
        ours, exact = (each.predict(case.observation, case.noise, committed, guide=guide) for each in policies)
        error = np.abs((ours - exact) / spec.action.scale).max()
        print(f"committed {case.name} {engine} guide={guide is not None} {error:.1e}")
        assert error < 5e-3


@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "eager"])
@pytest.mark.parametrize("case", ["umi-vit", "robomimic-image"], indirect=True)
def test_a_unet_with_committed_actions(case, engine):
    action, policies = case.model.spec.action, [policy_on(name, case.model, steps=16) for name in (engine, "eager")]
    committed = case.golden["actions_normalized"][1:4] * action.scale + action.offset
    noise = case.noise[: policies[0].spec.noise_shape[0]]
    ours, exact = (each.predict(case.observation, noise, committed) for each in policies)
    error = np.abs((ours - exact) / action.scale).max()
    print(f"committed {case.name} {engine} {error:.1e}")
    assert error < 5e-3


def test_conversion_changes_nothing(case):
    folder = case.path.with_name("converted")
    save_native(case.model, folder)
    converted = load_model(folder)
    assert converted.spec == case.model.spec
    torch.testing.assert_close(converted.state_dict(), case.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["stanford-image-real"], indirect=True)
def test_antialiasing_follows_the_settings_file(case, caplog):
    with caplog.at_level(logging.WARNING):
        load_model(case.path)
    assert "antialias: true" in caplog.text
    case.path.with_suffix(".yaml").write_text("antialias: true")
    features = case.features(load_model(case.path))
    np.testing.assert_allclose(features.flatten(), case.golden["alt_antialias.global_cond"], atol=1e-4)
