"""`torch-graph`, and parts that our kernels do not know. On the CPU the pipelines run with no graph."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from emulated import UnrecordedEngine, engine_on, kernels_on
from factories import (
    action_error,
    policy_on,
    random_model,
    random_noise,
    random_observation,
    random_spec,
    random_transformer_spec,
    small_spec,
    vector,
)
from machine import need_engine, need_half_norms_on_the_cpu
from torch import nn

from dpa_ros.engine.cuda.engine import TorchGraphEngine
from dpa_ros.engine.cuda.half import InHalf, UnetInHalf
from dpa_ros.engine.cuda.torch_pipeline import TorchPipeline
from dpa_ros.engine.cuda.unet.loops import StagedLoop
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.schedule import make_schedule
from dpa_ros.policy import Policy
from dpa_ros.spec import FINAL_GROUPS, FLOW, DitSpec, EncoderSpec, ImageInput, SamplerSpec, UnetSpec, VitSpec

CPU = torch.device("cpu")
TWO_CAMERAS = small_spec(
    inputs=(
        ImageInput("left", (24, 32), crop=(20, 31)),
        vector("state", 3),
        ImageInput("right", (30, 30), 1, (2.0, 3.0, 4.0), (-1.0, -1.5, -2.0), resize=(16, 24)),
    ),
    encoders=(EncoderSpec(18, 16, "batch", keypoints=4),) * 2,
    unet=UnetSpec((16,), time_size=8),
)


class TinyVit(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.patches = nn.Conv2d(3, features, 8, 8)
        self.position = nn.Parameter(torch.randn(features))
        self.block = nn.TransformerEncoderLayer(features, 2, 32, norm_first=True)

    def forward(self, images):
        return self.block(self.patches(images).flatten(2).permute(2, 0, 1) + self.position).mean(0)


class TinyTransformer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.embed, self.context = nn.Linear(spec.channels, 16), nn.Linear(spec.conditioning_size, 16)
        self.block = nn.TransformerDecoderLayer(16, 2, 32, norm_first=True)
        self.output = nn.Linear(16, spec.channels)

    def forward(self, sample, timesteps, conditioning):
        memory = self.context(conditioning) + timesteps[:, None] / 100
        return self.output(self.block(self.embed(sample).float().transpose(0, 1), memory[None])).transpose(0, 1)


def with_strangers(*, encoder=False, denoiser=False):
    model = random_model(TWO_CAMERAS)
    torch.manual_seed(0)
    if encoder:
        model.encoders[1] = TinyVit(TWO_CAMERAS.encoders[1].features)
    if denoiser:
        model.unet = TinyTransformer(TWO_CAMERAS)
    return model.eval().requires_grad_(False)


@pytest.fixture(params=["cpu", "gpu"])
def torch_graph(request):
    if request.param == "cpu":
        return lambda model: UnrecordedEngine(TorchPipeline(model, make_schedule(model.spec.sampler), CPU))
    need_engine("torch-graph")
    return lambda model: TorchGraphEngine(model, make_schedule(model.spec.sampler), torch.device("cuda", 0))


@pytest.mark.parametrize("seed", range(12))
def test_torch_graph_gives_eagers_actions_on_awkward_shapes(torch_graph, seed):
    model = random_model(random_spec(seed)).half().float()
    has_one_channel_groups = model.spec.unet.widths[0] == FINAL_GROUPS  # which magnify rounding
    assert action_error(torch_graph(model), model) < (2e-2 if has_one_channel_groups else 5e-3)


@pytest.mark.parametrize("seed", range(12))
def test_stanfords_transformer_gives_eagers_actions_with_every_option(torch_graph, seed):
    need_half_norms_on_the_cpu()
    model = random_model(random_transformer_spec(seed))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    engine = torch_graph(model)
    assert action_error(engine, model) == action_error(engine, model) < 5e-3
    assert action_error(engine, model, counts=[1], guided=1) < 2e-2  # the guide's pull magnifies rounding
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dit", "kind", "prediction"),
    [
        (DitSpec(32, 2, 4, 8), "ddpm", "sample"),
        (DitSpec(24, 2, 3, 8, None, has_positions=True), "euler", FLOW),
        (DitSpec(32, 2, 2, 8), "rk4", FLOW),
    ],
)
def test_a_diffusion_transformer_gives_eagers_actions(torch_graph, dit, kind, prediction):
    need_half_norms_on_the_cpu()
    networks = {"unet": None, "transformer": dit, "encoders": (VitSpec(32, 2, 2, 48, 8, 4, last_norm=False),)}
    inputs, sampler = (vector("state", 3), ImageInput("top", (16, 16))), SamplerSpec(kind, 3, prediction=prediction)
    engine = torch_graph(model := random_model(small_spec(inputs=inputs, sampler=sampler, **networks)))
    assert action_error(engine, model) == action_error(engine, model) < 5e-3
    assert action_error(engine, model, counts=[1], guided=2) < 1e-2


def test_torch_graph_takes_any_number_of_committed_actions_and_a_guide(torch_graph):
    model = random_model(small_spec())
    engine = torch_graph(model)
    assert action_error(engine, model, counts=[3, 0], guided=5) < 5e-3
    assert action_error(engine, model, counts=[model.spec.future_steps, 2, 0]) < 5e-3


@pytest.mark.parametrize("strangers", [False, True], ids=["resnet-unet", "vit-transformer"])
def test_torch_graph_runs_any_networks_repeatably_and_leaves_the_model_alone(torch_graph, strangers):
    model = with_strangers(encoder=strangers, denoiser=strangers)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    engine = torch_graph(model)
    assert action_error(engine, model) == action_error(engine, model) < 5e-3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_products_take_fp16_weights_and_batch_norm_is_folded_away():
    model = with_strangers(encoder=True)
    resnet, vit, unet = (
        dict(part.named_parameters())
        for part in (*(InHalf(each, CPU) for each in model.encoders), UnetInHalf(model.unet, CPU))
    )
    assert {weight.dtype for weight in resnet.values()} == {torch.half}
    assert all(
        weight.dtype == (torch.float32 if ".norm" in name or "position" in name else torch.half)
        for name, weight in vit.items()
    )
    assert all(weight.dtype == torch.half for name, weight in unet.items() if ".conv." in name)


def test_torch_graph_refuses_weights_beyond_fp16(torch_graph):
    model = random_model(small_spec())
    model.unet.output.weight[0, 0, 0] = 1e6
    with pytest.raises(EngineUnavailableError, match="too large for fp16"):
        torch_graph(model)


@pytest.mark.parametrize("target", ["emulator", "gpu"])
def test_an_unknown_encoder_runs_in_pytorch_before_the_unets_kernels(target):
    model = with_strangers(encoder=True)
    engine = engine_on(kernels_on(target), StagedLoop, model, make_schedule(model.spec.sampler))
    assert [camera.backend for camera in engine.pipeline.cameras] == ["on our kernels", "in PyTorch"]
    assert action_error(engine, model) < 5e-3


@pytest.mark.parametrize("engine", ["cpu", "cuda-graph", "cuda-persistent"])
def test_the_log_says_what_runs_where(engine, caplog):
    model = with_strangers(encoder=True)
    with caplog.at_level(logging.INFO):
        policy = policy_on(engine, model)
    assert "on our kernels: the encoder of 'left', the denoiser; in PyTorch: the encoder of 'right'" in caplog.text
    assert action_error(policy._engine, model) < 5e-3


def test_on_the_cpu_an_unknown_denoiser_runs_eager_and_says_why(caplog):
    assert Policy(with_strangers(denoiser=True), device="cpu").engine_name == "eager"
    assert "no kernels for the denoiser, a TinyTransformer" in caplog.text


def test_on_a_gpu_an_unknown_denoiser_runs_on_torch_graph_after_the_encoders_kernels(caplog):
    need_engine("cuda-graph")
    model = with_strangers(denoiser=True)
    with caplog.at_level(logging.INFO):
        policy = Policy(model)
    assert policy.engine_name == "torch-graph" and "'right'; in PyTorch: the denoiser" in caplog.text
    assert action_error(policy._engine, model) < 5e-3


@pytest.mark.parametrize("engine", ["cuda-graph", "cuda-persistent", "torch-graph"])
def test_large_frames_are_never_read_late_or_early(engine):
    cameras = tuple(ImageInput(name, (480, 640)) for name in "abc")
    spec = replace(TWO_CAMERAS, inputs=cameras, encoders=(EncoderSpec(norm="batch", keypoints=32),))
    need_engine(engine)
    model, noise = random_model(spec), random_noise(spec)
    policy, eager = policy_on(engine, model), Policy(model, engine="eager")
    observations = [
        {name: v // (1 + 3 * seed) for name, v in random_observation(spec, seed).items()} for seed in (0, 1)
    ]
    first = [policy.predict(observation, noise) for observation in observations]
    assert not np.array_equal(*first)
    np.testing.assert_allclose(first, [eager.predict(observation, noise) for observation in observations], atol=1e-2)
    assert all(np.array_equal(policy.predict(observations[i % 2], noise), first[i % 2]) for i in range(200))
