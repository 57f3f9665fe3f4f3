"""The cpu engine's encoder, against the PyTorch model. Actions alone would hide most mistakes in it."""

import numpy as np
import pytest
import torch
from factories import random_model, random_observation, small_spec, vector

from dpa_ros.engine.cpu.engine import CpuEngine
from dpa_ros.engine.cpu.library import load_cpu_library
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.schedule import unet_probe
from dpa_ros.spec import EncoderSpec, ImageInput

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def random_camera_spec(seed):
    """Two cameras of different sizes around a vector, on one encoder or two."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def sides(low, high):
        return tuple(rng.integers(low, high, 2).tolist())

    def camera(name, encoder):
        size, resize = sides(20, 110), pick(None, sides(20, 110), sides(20, 50))
        crop = pick(None, tuple(side - int(rng.integers(10)) for side in resize or size))
        statistics = tuple(rng.uniform(1, 4, 3).tolist()), tuple(rng.uniform(-2, 0, 3).tolist())
        return ImageInput(name, size, encoder, *statistics, resize, pick(False, True), crop)

    encoders = tuple(
        EncoderSpec(depth, pick(16, 48) if depth == 18 else 16, pick("group", "batch"), pick(None, 5, 40))
        for depth in (pick(18, 18, 34, 50) for _ in range(pick(1, 2)))
    )
    inputs = (camera("wrist", len(encoders) - 1), vector("state", 3), camera("front", 0))
    return small_spec(inputs=inputs, encoders=encoders, obs_steps=pick(1, 2, 3))


def one_camera_spec(size, **options):
    return small_spec(inputs=(ImageInput("image", size, **options),), encoders=(EncoderSpec(width=16, norm="batch"),))


def make_engine(model, threads=2):
    return CpuEngine(model, unet_probe(0), torch.device("cpu"), threads)


SPECS = {f"seed {seed}": random_camera_spec(seed) for seed in range(10)} | {
    "one pixel": one_camera_spec((1, 1)),
    "shrunk to a line": one_camera_spec((50, 300), resize=(1, 17), antialias=True),
    "Winograd on every level": small_spec(
        inputs=(ImageInput("image", (330, 410)),), encoders=(EncoderSpec(width=16, norm="batch"),)
    ),
}


@pytest.mark.parametrize("name", SPECS)
def test_features_match_the_model(name):
    spec = SPECS[name]
    model = random_model(spec)
    engine = make_engine(model)
    for seed in range(2):
        observation = random_observation(spec, seed)
        expected = model.features({key: torch.tensor(values)[None] for key, values in observation.items()})[0].numpy()
        ends = np.cumsum([spec.feature_size(item) for item in spec.inputs])[:-1]
        parts = (np.split(features, ends, axis=1) for features in (engine.features(observation), expected))
        for part, exact in zip(*parts, strict=True):
            assert np.linalg.norm(part - exact) < 3e-3 * np.linalg.norm(exact)


def test_winograd_rounds_no_more_than_fp32_does():
    model = random_model(SPECS["Winograd on every level"]).half().float()
    observation = random_observation(model.spec)
    features = make_engine(model).features(observation)
    exact = model.double().features({"image": torch.tensor(observation["image"])[None]})[0].numpy()
    assert np.linalg.norm(features - exact) < 1e-5 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["seed 0", "Winograd on every level"])
def test_features_do_not_depend_on_the_threads(name):
    model = random_model(SPECS[name])
    engines, observation = [make_engine(model, threads) for threads in (1, 2, 5)], random_observation(model.spec)
    assert len({engine.features(observation).tobytes() for _ in range(5) for engine in engines}) == 1


@pytest.mark.parametrize("side", [32, 96])
def test_nan_stays_nan_through_relu_and_pooling(side):
    model = random_model(one_camera_spec((side, side)))
    model.encoders[0].stem.conv.weight[3, 0, 0, 0] = np.nan
    assert np.isnan(make_engine(model).features(random_observation(model.spec))).all()


def test_huge_frames_are_refused_with_the_limit():
    with pytest.raises(EngineUnavailableError, match=r"2 frames of 4096x2160.*8,388,608 pixels"):
        make_engine(random_model(one_camera_spec((2160, 4096))))


def test_a_frame_that_was_encoded_ahead_is_used_once_if_it_comes_and_changes_no_bit(monkeypatch):
    spec, library = one_camera_spec((256, 256)), load_cpu_library()
    monkeypatch.setattr("dpa_ros.engine.cpu.engine.load_cpu_library", lambda: library)
    engine, observation = make_engine(random_model(spec)), random_observation(spec)
    plain, frames, calls = engine.features(observation), observation["image"], []
    encode = library.dpa_cpu_encode
    monkeypatch.setattr(library, "dpa_cpu_encode", lambda *arguments: calls.append(encode(*arguments)))
    for guess, left_to_encode in ((frames[0], 1), (None, 2), (frames[1], 2)):
        if guess is not None:
            engine.encode_ahead("image", 0, guess)
        calls.clear()
        np.testing.assert_array_equal(engine.features(observation), plain)
        assert len(calls) == left_to_encode
