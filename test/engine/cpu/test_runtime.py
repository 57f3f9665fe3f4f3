"""Choosing the cpu engine, falling back from it, and the life of its threads."""

import gc
import logging
import multiprocessing
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from factories import random_model, random_noise, random_observation, small_spec

from dpa_ros import load_policy
from dpa_ros.engine.select import make_engine
from dpa_ros.errors import EngineUnavailableError, InputError
from dpa_ros.model.schedule import unet_probe
from dpa_ros.policy import Policy
from dpa_ros.spec import UnetSpec

pytestmark = pytest.mark.usefixtures("cpu_kernels")

SPEC = small_spec(unet=UnetSpec((64, 96), time_size=8))
TASKS = Path("/proc/self/task")


def make_policy(**options):
    return Policy(random_model(SPEC), device="cpu", **options)


def predict(policy):
    return policy.predict(random_observation(SPEC), random_noise(SPEC))


def eventually(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def test_it_is_the_accelerated_engine_on_a_cpu():
    assert make_policy().engine_name == "cpu"


def test_it_leaves_a_gpu_to_other_engines():
    with pytest.raises(EngineUnavailableError, match="the device is cuda:0"):
        make_engine("cpu", random_model(SPEC), unet_probe(0), torch.device("cuda:0"))


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"PATH": "", "CXX": ""}, "no C++ compiler was found"),
        ({"CXX": "no-such-compiler"}, "CXX='no-such-compiler' was not found"),
        ({"CXX": "false"}, "kernels failed"),
    ],
)
def test_without_a_working_compiler_it_runs_eager_and_says_why(environment, reason, monkeypatch, tmp_path, caplog):
    for name, value in (environment | {"DPA_CACHE": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.WARNING):
        assert make_policy().engine_name == "eager"
    assert reason in caplog.text
    with pytest.raises(EngineUnavailableError):
        make_policy(engine="cpu")


def test_an_old_processor_runs_eager_and_says_why(monkeypatch, caplog):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "NO AVX")
    assert make_policy().engine_name == "eager"
    assert "need a processor with AVX2" in caplog.text


def test_weights_beyond_fp16_run_eager_and_say_why(caplog):
    model = random_model(SPEC)
    model.unet.final.conv.weight[1, 2, 3] = -1e5
    assert Policy(model, device="cpu").engine_name == "eager"
    assert "1e+05 does not fit fp16" in caplog.text


@pytest.mark.parametrize("threads", [0, -1, 257, 2.0, "2", True])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="threads must be a whole number from 1 to 256"):
        make_policy(threads=threads)


@pytest.mark.skipif(not TASKS.is_dir(), reason="needs Linux's /proc")
def test_workers_are_as_many_as_asked_sleep_between_chunks_and_end_with_the_policy():
    before = set(TASKS.iterdir())
    policy = make_policy(threads=4)
    workers = [task for task in set(TASKS.iterdir()) - before if (task / "comm").read_text() == "dpa-cpu\n"]
    assert len(workers) == 3
    predict(policy)
    eventually(lambda: all("(dpa-cpu) S" in (task / "stat").read_text() for task in workers))
    del policy
    gc.collect()
    eventually(lambda: not any(task.exists() for task in workers))


def test_threads_may_run_policies_side_by_side_or_share_one():
    policies = [make_policy(threads=2) for _ in range(2)] * 2
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(lambda policy: {predict(policy).tobytes() for _ in range(20)}, policies)
    assert set.union(*results) == {predict(policies[0]).tobytes()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_use_and_drop_the_policy():
    policies = [make_policy(threads=3)]
    expected = predict(policies[0])

    def child():
        np.testing.assert_array_equal(predict(policies.pop()), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_the_bits_do_not_follow_pytorchs_thread_count():
    observation = {"image": np.zeros((2, 96, 96, 3), np.uint8), "agent_pos": np.full((2, 2), 256.0)}
    before, chunks = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            chunks.append(load_policy("pusht", device="cpu", seed=0, engine="cpu").predict(observation))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(*chunks)
