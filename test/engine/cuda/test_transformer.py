"""The transformers' kernel against eager PyTorch, on the emulator and on a GPU. An interpreter checks its plan."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emulated import engine_on, kernels_on
from factories import action_error, random_model, random_noise, random_observation, random_transformer_spec, small_spec
from machine import need_engine

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.transformer.plan import TransformerPlan, padded
from dpa_ros.engine.cuda.unet.loops import PersistentLoop, StagedLoop
from dpa_ros.errors import DeviceError, EngineUnavailableError
from dpa_ros.model.schedule import make_schedule
from dpa_ros.policy import Policy
from dpa_ros.spec import FLOW, DitSpec, SamplerSpec, TransformerSpec

SMALL_SHARED_BYTES = 99 << 10


def spec_of(network, horizon=16, kind="ddim", steps=3, **changes):
    sampler = SamplerSpec(kind, steps, prediction=FLOW if kind in ("euler", "rk4") else "sample")
    return small_spec(unet=None, transformer=network, horizon=horizon, sampler=sampler, **changes)


SPECS = {f"stanford{seed}": random_transformer_spec(seed) for seed in range(12)} | {
    "dit-ddpm": spec_of(DitSpec(32, 2, 4, 8), kind="ddpm"),
    "dit-euler-positions": spec_of(DitSpec(24, 2, 3, 8, None, has_positions=True), 19, "euler"),
    "dit-rk4": spec_of(DitSpec(32, 1, 2, 8), 40, "rk4", 2),
    "dit-default-width": spec_of(DitSpec(layers=1), 18, steps=2),
    "dit-long-heads": spec_of(DitSpec(160, 1, 2, 8), 20, "dpm++"),
    "many-heads": spec_of(TransformerSpec(44, 1, 11), steps=2),
    "widest": spec_of(TransformerSpec(768, 1, 4), 10, steps=1),
    "long-memory": spec_of(TransformerSpec(16, 1, 1), 34, obs_steps=18),
}


def engine_for(target, model, multiprocessors=None, loop=PersistentLoop, **options):
    limits = {"multiprocessors": multiprocessors, "shared_bytes": SMALL_SHARED_BYTES} if multiprocessors else {}
    return engine_on(kernels_on(target, **limits), loop, model, make_schedule(model.spec.sampler), **options)


def interpret(plan, sample, step):
    """The denoiser's output, by what the plan's fields are said to mean."""
    x = padded(F.pad(sample, (0, 0, plan.first_row, 0)), 16, 64)
    for layer in plan.layers:
        if layer.norm is not None:
            shift, weight = layer.norm[step]
            x = padded(F.layer_norm(x[:, : plan.width], [plan.width], eps=plan.epsilon), 64) * weight + shift
        if attention := layer.attention:
            if attention.memory is not None:
                parts = x, *attention.memory[step].transpose(1, 2).flatten(2).flatten(0, 1).float().chunk(2, dim=1)
            else:
                parts = x.chunk(3, dim=1)
            queries, keys, values = (part.unflatten(1, (-1, attention.head_size)).transpose(0, 1) for part in parts)
            seen = (torch.arange(len(x))[:, None] + attention.reach).clamp(max=attention.keys)
            scores = (queries @ keys.mT).masked_fill(torch.arange(keys.shape[1]) >= seen, -torch.inf)
            x = (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)
        x = F.linear(x, layer.weight, layer.bias)
        if layer.has_gelu:
            x = F.gelu(x, approximate="tanh")
        if layer.rotation is not None:
            x = (x.view(torch.cfloat) * layer.rotation.view(torch.cfloat)).view(torch.float)
        if layer.residual is not None:
            x = plan.stream.copy_(layer.residual[step] + x * (1 if layer.gate is None else layer.gate[step]))
    return x[plan.first_row :][: len(sample), : sample.shape[1]]


@pytest.mark.parametrize("name", SPECS)
def test_the_plan_is_the_network(name):
    spec, timesteps = SPECS[name], (70, 3)
    network, random = random_model(spec).denoiser, torch.Generator().manual_seed(0)
    sample, features = (torch.randn(size, generator=random) for size in (spec.noise_shape[1:], spec.feature_shape))
    plan = TransformerPlan(network, spec.horizon, timesteps, padded(features.flatten(), 8), kernels_on("emulator"))
    plan.begin()
    for step, timestep in enumerate(timesteps):
        (exact,) = network(sample[None], torch.tensor([timestep]), features.view(1, -1)[:, : spec.conditioning_size])
        torch.testing.assert_close(interpret(plan, sample, step), exact, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", SPECS)
def test_it_gives_eagers_actions(target, name):
    model, multiprocessors = random_model(SPECS[name]), [None, 1, 3, 7][list(SPECS).index(name) % 4]
    engine = engine_for(target, model, multiprocessors)
    assert action_error(engine, model, counts=[0]) < 5e-3
    assert action_error(engine, model, counts=[1], guided=1) < 2e-2  # the guide's pull magnifies rounding


@pytest.mark.parametrize("name", ["stanford3", "dit-rk4"])
def test_the_bits_are_the_same_on_every_repeat_and_on_any_number_of_multiprocessors(target, name):
    model = random_model(spec := SPECS[name])
    arguments = random_observation(spec), random_noise(spec), np.zeros((1, spec.action_dim), np.float32)
    engines = [engine_for(target, model, count) for count in (None, 2, 5)]
    chunks = {engine.run(*arguments).tobytes() for engine in engines for _ in range(200 if target == "gpu" else 1)}
    assert len(chunks) == 1


def test_a_nan_reaches_the_actions_and_not_the_next_chunk(target):
    engine = engine_for(target, model := random_model(spec := SPECS["dit-ddpm"]))
    broken = {name: np.full_like(values, np.nan) for name, values in random_observation(spec).items()}
    assert np.isnan(engine.run(broken, random_noise(spec), np.zeros((0, spec.action_dim), np.float32))).all()
    assert action_error(engine, model, counts=[0]) < 5e-3


def test_a_wait_that_is_given_up_throws_the_chunk_away():
    engine = engine_for("emulator", model := random_model(spec_of(DitSpec(8, 1, 1, 8), steps=1)), 2)
    stages, launch = engine.pipeline.stages, engine.pipeline.launch
    stages[1].jobs, launch.chunk.spin_limit = 0, 1  # so its output never comes
    table = abi.on_device(stages, torch.device("cpu"))
    launch.stages = table.data_ptr()
    with pytest.raises(DeviceError, match="engine=torch-graph"):
        action_error(engine, model)


@pytest.mark.parametrize(
    ("network", "options", "why"),
    [
        (TransformerSpec(784, 1, 1), {}, "a width of up to 768"),
        (DitSpec(34, 1, 17, 8), {}, "up to 16 heads"),
        (TransformerSpec(4, 48, 1), {"multiprocessors": 4}, "too many layers"),
        (TransformerSpec(4, 1, 1), {"precision": "int8"}, "no int8"),
        (TransformerSpec(4, 1, 1), {"loop": StagedLoop}, "only kernel is cuda-persistent"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(network, options, why):
    with pytest.raises(EngineUnavailableError, match=why):
        engine_for("emulator", random_model(spec_of(network)), **options)


def test_a_gpu_takes_the_kernel_unless_the_shape_rules_it_out(caplog):
    need_engine("cuda-persistent")
    spec = SPECS["dit-ddpm"]
    assert Policy(random_model(spec)).engine_name == "cuda-persistent"
    with caplog.at_level(logging.WARNING):
        assert Policy(random_model(replace(spec, transformer=DitSpec(34, 1, 17, 8)))).engine_name == "torch-graph"
    assert "up to 16 heads" in caplog.text
