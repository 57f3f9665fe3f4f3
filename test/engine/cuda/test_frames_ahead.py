"""Large frames are encoded one by one, and the older ones may be before their chunk is asked for."""

import numpy as np
import pytest
import torch
from factories import random_model, random_noise, random_observation, small_spec
from machine import need_engine

from dpa_ros.engine.cuda.driver import DriverStream
from dpa_ros.engine.select import make_engine
from dpa_ros.model.schedule import make_schedule
from dpa_ros.spec import EncoderSpec, ImageInput

CAMERAS = ImageInput("large", (256, 256)), ImageInput("small", (32, 32))
SPEC = small_spec(inputs=CAMERAS, encoders=(EncoderSpec(width=16, norm="batch"),), obs_steps=3)


@pytest.mark.parametrize("name", ["cuda-persistent", "cuda-graph", "torch-graph"])
def test_a_frame_that_was_encoded_ahead_is_used_once_if_it_comes_and_changes_no_bit(name, monkeypatch):
    need_engine(name)
    uploads, upload = [], DriverStream.upload
    monkeypatch.setattr(DriverStream, "upload", lambda *arguments: uploads.append(upload(*arguments)))
    model, schedule, observation = random_model(SPEC), make_schedule(SPEC.sampler), random_observation(SPEC)
    arguments = observation, random_noise(SPEC), np.empty((0, SPEC.action_dim), np.float32)
    engine = make_engine(name, model, schedule, torch.device("cuda", 0))
    plain = engine.run(*arguments)
    exact = make_engine("eager", model, schedule, torch.device("cpu")).run(*arguments)
    assert np.abs(SPEC.action.normalise(plain) - SPEC.action.normalise(exact)).max() < 2e-2
    for guesses, left_to_upload in (((0, 1), 2), ((), 4), ((1, 0), 4), ((0, 2), 3)):
        for step, guess in enumerate(guesses):
            for camera, frames in observation.items():
                engine.encode_ahead(camera, step, picture := frames[guess].copy())
                picture[:] = 0  # as the decoder writes the next frame over it
        uploads.clear()
        np.testing.assert_array_equal(engine.run(*arguments), plain)
        assert len(uploads) == left_to_upload
