"""The small kernels and the encoder against their PyTorch references, and each stage against the interpreter."""

from itertools import product

import numpy as np
import pytest
import torch
from emulated import engine_on, kernels_on
from factories import random_model, random_noise, random_observation, small_spec, vector

from dpa_ros.bench import references
from dpa_ros.bench.kernels import phase_seconds, read_tensors, stage_errors
from dpa_ros.cli.main import main
from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.unet.loops import PersistentLoop, StagedLoop
from dpa_ros.engine.cuda.vision import conv2d, encoder
from dpa_ros.engine.cuda.vision.features import Features
from dpa_ros.engine.interpreter import film_vectors, run_stage
from dpa_ros.engine.plan import make_plan
from dpa_ros.model.encoder import ConvNorm, Encoder
from dpa_ros.model.schedule import make_schedule, unet_probe
from dpa_ros.spec import SAMPLERS, EncoderSpec, ImageInput, SamplerSpec, UnetSpec

NO_ACTIONS = np.empty((0, 2), np.float32)


@pytest.fixture(params=["emulator", "gpu"])
def kernels(request):
    return kernels_on(request.param)


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("count", [1, 7, 1024, 2051])
def test_scheduler_step(kernels, kind, count):
    step = make_schedule(SamplerSpec(kind, 10)).steps[5]
    assert references.scheduler_case(kernels, (count,), step).error() < 1e-6


@pytest.mark.parametrize("seed", range(12))
def test_preprocessing_resizes_and_crops_as_pytorch_does(kernels, seed):
    rng = np.random.default_rng(seed)
    size, resize = (tuple(rng.integers(2, 50, 2).tolist()) for _ in range(2))
    resize = resize if seed % 4 else None
    crop = tuple(rng.integers(1, np.add(resize or size, 1)).tolist()) if seed % 3 else None
    camera = ImageInput("camera", size, 0, (2.0, 3.0, 4.0), (-1.0, 0.5, 0.0), resize, bool(seed % 2), crop)
    assert references.preprocess_case(kernels, camera).error() < 3e-4


@pytest.mark.parametrize("norm", ["group", "batch"])
@pytest.mark.parametrize("tile", conv2d.TILES, ids=lambda tile: f"{tile.strips}x{tile.groups}")
@pytest.mark.parametrize("seed", range(6))
def test_an_encoder_layer_at_every_size_of_block(kernels, tile, norm, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    teams, splits = [(3, 1), (2, 3), (1, abi.MAX_CONV2D_WARPS)][seed // 2]
    monkeypatch.setattr(conv2d, "choose_block", lambda *_: conv2d.Block(tile, teams, splits))
    filter_size, inputs, stride = [(7, 16, 2), (3, 48, 1 + seed % 2), (1, 80, 1 + seed % 2)][seed % 3]
    shape = (int(rng.integers(1, 4)), inputs, *rng.integers(1, 14, 2).tolist())
    assert references.layer_case(kernels, shape, 64, filter_size, stride, norm).error() < 1e-3


@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((1, 16, 1, 1), 16), ((2, 16, 70, 64), 16), ((2, 48, 9, 9), 48)],
    ids=["one-pixel", "many-slices", "three-groups"],
)
def test_an_encoder_layer_of_awkward_size(kernels, shape, outputs):
    assert references.layer_case(kernels, shape, outputs, 3, 1).error() < 1e-3


@pytest.mark.parametrize("norm", ["group", "batch"])
@pytest.mark.parametrize(("shape", "stride"), [((1, 16, 1, 1), 1), ((2, 48, 19, 31), 1), ((3, 32, 9, 12), 2)])
def test_a_layer_on_cudnn(kernels, shape, stride, norm, monkeypatch):
    monkeypatch.setattr(encoder, "suits_cudnn", lambda *_: True)
    assert references.layer_case(kernels, shape, 32, 3, stride, norm).error() < 1e-3


@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (2, 19, 31, 48)])
def test_the_moments_of_an_encoder_layers_output(kernels, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).add(1).half()
    groups = x.float().unflatten(3, (-1, 16))
    expected = torch.stack([groups.sum((1, 2, 4)), groups.square().sum((1, 2, 4))], dim=-1)
    moments = conv2d.moments_of(x.to(kernels.device), kernels).sum(2).cpu()
    torch.testing.assert_close(moments, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("size", "large_layers"), [((96, 96), 0), ((480, 640), 16)])
def test_cudnn_gets_the_3x3_layers_of_large_frames_only(size, large_layers, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(encoder, "suits_cudnn", lambda weight, pixels, _: asked.append((weight, pixels)))
    encoder.FusedEncoder(Encoder(EncoderSpec()), (2, *size), kernels_on("emulator"))
    large = [weight for weight, pixels in asked if conv2d.suits_cudnn(weight, pixels, torch.device("cuda"))]
    assert [weight.shape[2] for weight in large] == [3] * large_layers


@pytest.mark.parametrize("norm", ["group", "batch"])
@pytest.mark.parametrize(
    ("shape", "outputs"), [((1, 3, 1, 1), 16), ((2, 3, 19, 58), 64), ((3, 3, 12, 29), 48), ((1, 3, 257, 200), 16)]
)
def test_the_stem_with_weights_of_either_sign_in_its_norm(kernels, shape, outputs, norm):
    assert references.stem_case(kernels, shape, outputs, norm).error() < 1e-3


def test_the_stem_passes_a_nan_on(kernels):
    x = torch.zeros(1, 40, 40, 4, dtype=torch.half, device=kernels.device)
    x[0, 20, 20, 1] = torch.nan
    is_nan = encoder.FusedStem(ConvNorm(3, 16, 7, 2, "batch"), kernels)(x).isnan()
    assert is_nan[0, 4:7, 4:7].all() and not is_nan[0, :3].any()


@pytest.mark.parametrize(("shape", "keypoints"), [((1, 16, 1, 1), 3), ((2, 48, 7, 10), 32), ((3, 32, 1, 40), 35)])
def test_keypoint_head(kernels, shape, keypoints):
    assert references.keypoint_case(kernels, shape, keypoints).error() < 1e-3


@pytest.mark.parametrize(("size", "octets", "steps"), [(32, 1, 1), (96, 33, 11)])
def test_film_vectors(kernels, size, octets, steps):
    assert references.film_case(kernels, size, octets, steps).error() < 1e-3


@pytest.mark.parametrize(
    "encoders",
    [
        (EncoderSpec(18, 16, "group"),),
        (EncoderSpec(34, 16, "batch", keypoints=5), EncoderSpec(18, 16, "group", keypoints=3, outputs=9)),
        (EncoderSpec(50, 16, "batch"),),
    ],
    ids=["shared", "separate", "bottleneck"],
)
@pytest.mark.parametrize(("on_cudnn", "steps"), [(False, 1), (True, 1), (True, 2)], ids=["ours", "cudnn", "by frame"])
def test_two_cameras_and_a_vector_give_the_models_features(kernels, encoders, on_cudnn, steps, monkeypatch):
    monkeypatch.setattr("dpa_ros.engine.vision.LONE_PIXELS", 2000)  # between the two cameras' sizes
    monkeypatch.setattr(encoder, "suits_cudnn", lambda *_: on_cudnn)
    cameras = (
        ImageInput("left", (40, 56), crop=(36, 51)),
        ImageInput("right", (30, 30), len(encoders) - 1, resize=(64, 48)),
    )
    spec = small_spec(inputs=(cameras[0], vector("state", 3), cameras[1]), encoders=encoders, obs_steps=steps)
    model, inputs = random_model(spec), {name: torch.tensor(v) for name, v in random_observation(spec).items()}
    expected = model.features({name: values[None] for name, values in inputs.items()}).flatten()
    features = Features(model, kernels.device, kernels)
    for camera in features.cameras:
        camera.frames.copy_(inputs[camera.name][camera.steps])
        camera.enqueue()
    features.normalise({"state": inputs["state"].to(kernels.device)})
    assert references.mean_relative_error(features.by_step.flatten().cpu(), expected) < 2e-3


def test_the_tag_only_rounds_the_smaller_of_two_values_the_other_way(kernels):
    rng = np.random.default_rng(0)
    exact = (rng.standard_normal((256, 8)) * 10.0 ** rng.integers(-9, 4, (256, 8))).astype(np.float32)
    specials = (0.0, -0.0, 1.0, np.inf, -np.inf, np.nan)
    exact[:36, 0], exact[:36, 2] = np.transpose(list(product(specials, repeat=2)))
    noise = torch.tensor(exact, device=kernels.device)
    stored = torch.zeros_like(noise, dtype=torch.half)
    sampler = abi.Sampler(noise=noise, sample=noise.clone(), clean=noise.clone(), horizon=256, channels=8)
    kernels.launch("begin", abi.BeginLaunch(sampler=sampler, input=stored))
    exact, words = exact.reshape(-1, 4), stored.view(-1, 2, 2, 4).transpose(1, 2).cpu().numpy().reshape(-1, 4)
    bits, finite = words.view(np.uint16), np.isfinite(exact)
    changed = (words != exact.astype(np.float16)) & finite
    assert ((bits[:, 0] ^ bits[:, 2]) & 1).all() and np.array_equal(np.isfinite(words), finite)
    assert changed.any() and not changed[:, 1::2].any()
    assert not (changed[:, ::2] & (abs(exact[:, ::2]) > abs(exact[:, 2::-2]))).any()
    assert (abs(words[finite] - exact[finite]) <= np.spacing(abs(words[finite]))).all()


def test_a_copied_shortcut_changes_only_the_last_bit_of_the_smaller_of_two_values(kernels):
    spec = small_spec(unet=UnetSpec((32, 32), time_size=8, groups=2))
    model = random_model(spec)
    engine, plan = engine_on(kernels, StagedLoop, model, unet_probe(9)), make_plan(model, [9])
    engine.run(random_observation(spec), random_noise(spec), NO_ACTIONS)
    stage = next(stage for stage in plan.stages if stage.name == "down0.block1.first")
    tensors = read_tensors(plan, engine.pipeline, torch.zeros(spec.horizon, spec.channels))
    film = torch.empty(0)  # a block's first convolution reads none
    exact, copied = run_stage(plan, stage, tensors, film)[stage.shortcut.output], tensors[stage.shortcut.output]
    first, third = exact[0::4].abs(), exact[2::4].abs()
    changed = copied != exact.half()
    # Mish is approximate, so a few values round the other way by themselves.
    assert torch.where(first < third, changed[0::4], changed[2::4]).float().mean() > 0.3
    assert torch.where(first < third, changed[2::4], changed[0::4]).float().mean() < 0.05


def test_every_stage_does_what_the_interpreter_does(kernels):
    spec = small_spec()
    model, observation, noise = random_model(spec), random_observation(spec), random_noise(spec)
    engine, plan = engine_on(kernels, StagedLoop, model, unet_probe(9)), make_plan(model, [9])
    engine.run(observation, noise, NO_ACTIONS)
    film = film_vectors(plan, model.features({"state": torch.tensor(observation["state"])[None]}).flatten())[0]
    assert max(stage_errors(plan, read_tensors(plan, engine.pipeline, torch.tensor(noise[0])), film)) < 2e-3


@pytest.mark.parametrize("loop", [StagedLoop, PersistentLoop])
def test_the_timeline_has_every_stage_of_every_step(kernels, loop):
    spec = small_spec(sampler=SamplerSpec("ddim", 2))
    engine = engine_on(kernels, loop, random_model(spec), make_schedule(spec.sampler), timed=True)
    engine.run(random_observation(spec), random_noise(spec), NO_ACTIONS)
    assert engine.pipeline.timeline.all()
    assert phase_seconds(engine.pipeline).shape == (20, 3)


def test_dpa_bench_kernels_prints_both_tables_or_says_why_not(capsys):
    code = main(["bench", "kernels", "--checkpoint", "pusht"])
    output = capsys.readouterr()
    if torch.cuda.is_available():
        assert code == 0 and "scheduler step, 3x1024x1024" in output.out and "whole step" in output.out
    else:
        assert code == 1 and "torch sees no GPU" in output.err
