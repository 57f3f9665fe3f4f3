"""Weights that stay in their file while an engine copies them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_writers import network, notebook_weights
from factories import random_model, random_noise, random_observation, small_pusht_spec
from machine import need_engine

from dpa_ros import load_policy
from dpa_ros.checkpoint import load_checkpoint
from dpa_ros.checkpoint.native import WEIGHTS_NAME, save_native
from dpa_ros.engine import select
from dpa_ros.policy import Policy
from dpa_ros.spec import EncoderSpec

MODEL = random_model(replace(small_pusht_spec(), encoders=(EncoderSpec(18, 16, "batch", keypoints=4),)))


@pytest.fixture
def folder(tmp_path):
    save_native(MODEL, tmp_path / "policy")
    return tmp_path / "policy"


def lies_in(path, tensor):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    return any(start <= tensor.data_ptr() < end for start, end in spans)


@pytest.mark.parametrize("mapped", [False, True])
def test_only_mapped_weights_lie_in_the_file(folder, mapped):
    unet = load_checkpoint(folder, mapped=mapped).model.unet
    weight = unet.final.conv.weight
    assert torch.equal(weight, MODEL.unet.final.conv.weight)
    assert lies_in(folder / WEIGHTS_NAME, weight) == mapped
    assert not lies_in(folder / WEIGHTS_NAME, unet.time.expand.weight)


@pytest.mark.parametrize(
    ("device", "engine"),
    [("cpu", "eager"), ("cpu", "cpu"), ("cuda", "eager"), ("cuda", "torch-graph"), ("cuda", "cuda-graph")],
)
def test_a_loaded_policy_does_not_mind_its_file_being_overwritten(folder, device, engine):
    need_engine("cuda-graph" if device == "cuda" else engine)
    policy = load_policy(folder, device=device, engine=engine)
    arguments = random_observation(policy.spec), random_noise(policy.spec)
    expected = policy.predict(*arguments)
    (folder / WEIGHTS_NAME).write_bytes(bytes((folder / WEIGHTS_NAME).stat().st_size))
    np.testing.assert_array_equal(policy.predict(*arguments), expected)


def test_the_cpu_engine_packs_from_the_file_and_gives_the_same_bits(folder, cpu_kernels, monkeypatch):
    make, was_mapped = select.ENGINES["cpu"].make, []

    def watched(model, *arguments, **options):
        was_mapped.append(lies_in(folder / WEIGHTS_NAME, model.unet.final.conv.weight))
        return make(model, *arguments, **options)

    monkeypatch.setitem(select.ENGINES, "cpu", select.ENGINES["cpu"]._replace(make=watched))
    arguments = random_observation(MODEL.spec), random_noise(MODEL.spec)
    loaded, in_memory = load_policy(folder, device="cpu"), Policy(MODEL, device="cpu")
    assert was_mapped == [True, False]
    np.testing.assert_array_equal(loaded.predict(*arguments), in_memory.predict(*arguments))


def test_weights_that_were_never_mapped_are_not_copied(tmp_path, monkeypatch):
    torch.save(notebook_weights(network({"obs": 5})), tmp_path / "model.ckpt")
    checkpoint = load_checkpoint(tmp_path / "model.ckpt", mapped=True)
    read = [weight.data for weight in checkpoint.model.parameters()]
    monkeypatch.setattr("dpa_ros.policy.load_checkpoint", lambda *_, **__: checkpoint)
    load_policy(tmp_path / "model.ckpt", accelerated=False, device="cpu")
    assert [weight.data_ptr() for weight in checkpoint.model.parameters()] == [weight.data_ptr() for weight in read]
