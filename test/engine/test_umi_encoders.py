"""ViTs, pooled ResNets and inputs with their own numbers of steps, on every engine."""

import logging

import numpy as np
import pytest
import torch
from emulated import UnrecordedEngine, engine_on, kernels_on
from factories import policy_on, random_noise, random_observation
from machine import need_half_norms_on_the_cpu
from umi_writer import PLAIN, RESNET, write_umi

from dpa_ros.checkpoint import load_model
from dpa_ros.engine.cuda.half import VitInHalf
from dpa_ros.engine.cuda.torch_pipeline import TorchPipeline
from dpa_ros.engine.cuda.unet.loops import StagedLoop
from dpa_ros.engine.plan import make_plan
from dpa_ros.engine.select import ENGINES, resolve_device
from dpa_ros.model.schedule import make_schedule
from dpa_ros.model.vit import Vit
from dpa_ros.spec import VitSpec

STEPS = {"camera0_rgb": 1, "robot0_eef_pos": 3}
POOLED = "on our kernels, then pooled in PyTorch"
VARIANTS = {
    "clip": ({"arms": 2, "steps": STEPS}, "in PyTorch"),
    "plain": ({"model_name": PLAIN, "arms": 2, "share_rgb_model": True}, "in PyTorch"),
    "attention": ({"model_name": RESNET, "arms": 2, "steps": STEPS, "size": (32, 40), "downsample_ratio": 16}, POOLED),
    "average": (
        {"model_name": RESNET, "feature_aggregation": "avg", "size": (32, 40), "norm": "group"},
        "on our kernels",
    ),
}


@pytest.fixture(scope="module", params=VARIANTS)
def case(request, tmp_path_factory):
    options, backend = VARIANTS[request.param]
    return load_model(write_umi(tmp_path_factory.mktemp("umi") / "latest.ckpt", **options)), backend


def error_from_eager(engine, model):
    spec, eager = model.spec, policy_on("eager", model)._engine
    committed = np.full((2, spec.action_dim), 0.3, np.float32)
    chunks = [(random_observation(spec, count), random_noise(spec, count), committed[:count]) for count in (0, 2)]
    return max(np.abs((engine.run(*chunk) - eager.run(*chunk)) / spec.action.scale).max() for chunk in chunks)


@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "eager"])
def test_an_engine_gives_eagers_actions_and_says_what_runs_where(case, engine, caplog):
    model, backend = case
    with caplog.at_level(logging.INFO):
        policy = policy_on(engine, model)
    assert f"{'in PyTorch' if engine == 'torch-graph' else backend}: the encoder of 'camera0_rgb'" in caplog.text
    assert error_from_eager(policy._engine, model) < 5e-3


@pytest.mark.parametrize("on_kernels", [True, False], ids=["emulator", "pytorch"])
def test_the_gpus_pipelines_give_eagers_features_and_actions_on_the_cpu(case, on_kernels):
    need_half_norms_on_the_cpu()
    model, schedule = case[0], make_schedule(case[0].spec.sampler)
    if on_kernels:
        engine = engine_on(kernels_on("emulator"), StagedLoop, model, schedule)
    else:
        engine = UnrecordedEngine(TorchPipeline(model, schedule, torch.device("cpu")))
    assert error_from_eager(engine, model) < 5e-3
    exact = model.features({name: torch.tensor(each)[None] for name, each in random_observation(model.spec, 2).items()})
    torch.testing.assert_close(engine.pipeline._features.by_step, exact[0], atol=2e-2, rtol=0)


@pytest.mark.parametrize("quick_gelu", [False, True])
@pytest.mark.parametrize("target", ["pytorch", "emulator", "gpu"])
def test_an_outlier_in_a_vits_residual_stream_costs_no_accuracy(target, quick_gelu):
    """Pretrained ViTs have such values. Here every channel has it, so the norms remove it, and fp16 could not."""
    kernels = None if target == "pytorch" else kernels_on(target)
    device = kernels.device if kernels else resolve_device("auto")
    vit = Vit(VitSpec(300, 3, 2, 64, 8, 4, first_norm=False, quick_gelu=quick_gelu)).requires_grad_(False)
    for weight in vit.blocks[0].mlp_norm.parameters():
        weight.uniform_(0.5, 2)
    vit.positions.normal_(300)
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(VitInHalf(vit, device, kernels)(images.to(device)).cpu(), vit(images), atol=3e-3, rtol=0)


def test_after_a_vit_the_small_layers_are_not_rounded(case):
    model, has_vit = case[0], case[1] == "in PyTorch"
    stages = make_plan(model, [0]).stages
    stored = stages[-1].weight.half().float().unflatten(1, (len(stages[-1].sources), -1)).sum(1)
    assert ((stored - model.unet.output.weight).abs().max() < 1e-6) == has_vit
    assert (stages[-1].sources[0].film is not None) == has_vit
