"""Loading and running a policy while another thread of the process uses the GPU."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from factories import policy_on, random_model, random_noise, random_observation, small_pusht_spec

from dpa_ros.engine.cuda import graphs
from dpa_ros.errors import EngineUnavailableError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_thread_pools = pytest.mark.skipif(not graphs.HAS_THREAD_POOLS, reason="needs a newer torch")
every_engine = pytest.mark.parametrize("engine", ["cuda-persistent", "cuda-graph", "torch-graph"])

SPEC = small_pusht_spec()
ARGUMENTS = random_observation(SPEC), random_noise(SPEC)


def in_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def draw():
    """Allocates, draws random numbers, and waits for its own stream."""
    return torch.randn(1 << 20, device="cuda").sum().item()


@contextmanager
def drawing_neighbour():
    stop = threading.Event()

    def draw_until_stopped():
        drawn = [draw()]
        while not stop.wait(0.0005):
            drawn.append(draw())
        return drawn

    torch.cuda.manual_seed(0)
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(draw_until_stopped)
        try:
            yield neighbour
        finally:
            stop.set()


@needs_thread_pools
@every_engine
def test_a_neighbour_gets_the_random_numbers_that_it_would_get_alone(engine):
    model = random_model(SPEC)
    expected = policy_on(engine, model).predict(*ARGUMENTS)
    with drawing_neighbour() as neighbour:
        policy = policy_on(engine, model)
        assert all(np.array_equal(policy.predict(*ARGUMENTS), expected) for _ in range(20))
    drawn = neighbour.result()
    torch.cuda.manual_seed(0)
    assert drawn == [draw() for _ in drawn]


def record_beside(neighbour):
    """Records adding 1, while `neighbour` runs in the middle of each capture. Returns the sum after two replays."""
    stream, total = torch.cuda.Stream(), torch.zeros(1, device="cuda").add_(0)
    torch.cuda.synchronize()

    def work():
        in_another_thread(neighbour)
        total.add_(1)

    replay = graphs.record(work, stream)
    replay(), replay(), stream.synchronize()
    return total.item()


def synchronise_in_vain():
    with pytest.raises(RuntimeError, match="capturing"):
        torch.cuda.synchronize()


@needs_thread_pools
def test_a_neighbour_may_draw_and_wait_in_the_middle_of_a_capture():
    assert record_beside(draw) == 2


@needs_thread_pools
def test_a_capture_that_a_neighbour_interrupts_is_made_again():
    turns = iter([synchronise_in_vain, draw])
    assert record_beside(lambda: next(turns)()) == 2


@needs_thread_pools
def test_a_neighbour_that_keeps_synchronising_the_device_is_named_and_the_gpu_stays_usable():
    with pytest.raises(EngineUnavailableError, match=r"not call torch\.cuda\.synchronize"):
        record_beside(synchronise_in_vain)
    assert record_beside(draw) == 2


@pytest.mark.parametrize("thread_pools", [pytest.param(True, marks=needs_thread_pools), False])
@every_engine
def test_a_policy_keeps_its_memory_runs_from_any_thread_and_gives_all_back(engine, thread_pools, monkeypatch):
    def reserved():
        gc.collect()
        getattr(torch._C, "_cuda_clearCublasWorkspaces", int)()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    monkeypatch.setattr(graphs, "HAS_THREAD_POOLS", thread_pools)
    before, policies = reserved(), [policy_on(engine, random_model(SPEC))]
    expected = policies[0].predict(*ARGUMENTS)
    torch.cuda.empty_cache()
    others = [torch.ones(size, device="cuda") for size in [1 << 8, 1 << 14, 1 << 18] * 20]
    torch.cuda.synchronize()
    assert np.array_equal(in_another_thread(lambda: policies[0].predict(*ARGUMENTS)), expected)
    assert all(other.eq(1).all() for other in others)
    policies.clear(), others.clear()
    assert reserved() <= before + (2 << 20)
