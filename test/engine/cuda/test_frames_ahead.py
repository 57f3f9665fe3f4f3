"""Large frames are encoded one by one, and the older ones may be before their chunk is asked for."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from factories import random_model, random_noise, random_observation, small_spec
from machine import need_engine

from dpa_ros.engine.cuda.driver import DriverStream, OwnStream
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


def test_an_engine_keeps_its_bits_while_another_thread_makes_more_than_torch_has_streams_for():
    need_engine("cuda-graph")
    model, observation = random_model(SPEC), random_observation(SPEC)
    make = partial(make_engine, "cuda-graph", model, make_schedule(SPEC.sampler), torch.device("cuda", 0))
    arguments, engine = (observation, random_noise(SPEC), np.empty((0, SPEC.action_dim), np.float32)), make()
    plain = engine.run(*arguments)
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(lambda: [make() for _ in range(8)])
        while not others.done():
            engine.encode_ahead("large", 0, observation["large"][0])
            np.testing.assert_array_equal(engine.run(*arguments), plain)
    assert all(np.array_equal(other.run(*arguments), plain) for other in others.result())


def test_a_stream_is_given_out_again_only_once_it_is_dropped():
    need_engine("torch-graph")
    streams = [OwnStream.on(torch.device("cuda", 0)) for _ in range(40)]
    handles = [stream.cuda_stream for stream in streams]
    assert len(set(handles)) == 40
    del streams[7]
    assert OwnStream.on(torch.device("cuda")).cuda_stream == handles[7]
