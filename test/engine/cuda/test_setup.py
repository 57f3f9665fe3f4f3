"""Building the CUDA kernels, falling back from them, and running them beside other work."""

import logging
import os
import shutil
import subprocess
import sys
from ctypes import byref, c_void_p
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from emulated import kernels_on
from factories import random_model, random_noise, random_observation, small_spec

from dpa_ros.cli.main import main
from dpa_ros.engine.cuda import driver, engine, library
from dpa_ros.engine.cuda.small_gpu import confined, new_stream
from dpa_ros.engine.cuda.unet.loops import PersistentLoop, StagedLoop
from dpa_ros.errors import DeviceError, EngineBrokenError, EngineUnavailableError
from dpa_ros.policy import Policy
from dpa_ros.spec import SamplerSpec, UnetSpec

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("code", "kind"),
    [(1, EngineBrokenError), (700, EngineBrokenError), (35, EngineUnavailableError), (720, EngineUnavailableError)],
    ids=["invalid value", "illegal address", "old driver", "too few multiprocessors"],
)
def test_a_failed_launch_blames_the_kernel_or_the_machine(code, kind):
    with pytest.raises(EngineUnavailableError) as caught:
        kernels_on("emulator")._check("launching", code)
    assert caught.type is kind


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (RuntimeError("an illegal memory access\nand advice"), EngineBrokenError),
        (DeviceError("a wait timed out", needs_restart=False), EngineBrokenError),
        (EngineBrokenError("a launch failed"), EngineBrokenError),
        (torch.cuda.OutOfMemoryError("out of memory"), EngineUnavailableError),
        (EngineUnavailableError("too large for fp16"), EngineUnavailableError),
    ],
)
def test_a_fault_in_set_up_blames_the_engine_or_the_machine(fault, kind, monkeypatch):
    monkeypatch.setattr(engine, "architecture_of", lambda _: 90)
    monkeypatch.setattr(engine, "new_stream", Mock(side_effect=fault))
    with pytest.raises(EngineUnavailableError, match=str(fault).splitlines()[0]) as caught:
        engine.CudaEngine(StagedLoop, random_model(small_spec()), None, torch.device("cuda", 0), kernels=Mock())
    assert caught.type is kind


def test_dpa_build_refuses_an_old_architecture(capsys):
    assert main(["build", "--arch", "7.5"]) == 1
    assert "need sm_80 or later" in capsys.readouterr().err


def test_on_the_cpu_a_cuda_engine_is_passed_over_with_the_reason_or_raises_if_asked_for(caplog):
    model = random_model(small_spec())
    with caplog.at_level(logging.INFO):
        Policy(model, device="cpu")
    assert "not cuda-persistent or cuda-graph: " in caplog.text
    with pytest.raises(EngineUnavailableError):
        Policy(model, device="cpu", engine="cuda-graph")


@needs_gpu
def test_on_a_gpu_with_no_nvcc_it_runs_torch_graph_and_says_why_in_one_line(monkeypatch, caplog):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert Policy(random_model(small_spec(sampler=SamplerSpec()))).engine_name == "torch-graph"
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname != "INFO"]
    assert "nvcc was not found" in warning and "\n" not in warning


@needs_gpu
def test_a_small_card_with_only_sm_80s_instructions_runs_cuda_persistent():
    with confined(torch.device("cuda", 0), 8):
        assert Policy(random_model(small_spec()), engine="cuda-persistent").engine_name == "cuda-persistent"


@needs_gpu
def test_cuda_graph_is_taken_where_it_is_faster_unless_the_other_is_asked_for(monkeypatch, caplog):
    enqueue = PersistentLoop.enqueue
    monkeypatch.setattr(PersistentLoop, "enqueue", lambda loop: (torch.cuda._sleep(10**8), enqueue(loop)))
    model = random_model(small_spec())
    assert Policy(model).engine_name == "cuda-graph"
    assert "slower for this policy on this GPU" in caplog.text
    assert Policy(model, engine="cuda-persistent").engine_name == "cuda-persistent"


@needs_gpu
def test_on_a_gpu_that_cannot_hold_all_blocks_cuda_graph_takes_over(monkeypatch, caplog):
    kernels = library.Kernels.for_device(torch.device("cuda", 0))
    kernels.limits.multiprocessors *= 2
    monkeypatch.setattr(library.Kernels, "for_device", lambda _: kernels)
    assert Policy(random_model(small_spec())).engine_name == "cuda-graph"
    assert "not cuda-persistent" in caplog.text and "is broken" not in caplog.text


@needs_gpu
def test_a_confined_gpu_has_a_small_cards_limits_and_green_streams():
    device = torch.device("cuda", 0)
    with confined(device, 8):
        kernels = library.Kernels.for_device(device)
        assert (kernels.limits.multiprocessors, kernels.limits.shared_bytes) == (8, 99 << 10)
        stream = new_stream(device)
    driver.call("cuStreamGetGreenCtx", c_void_p(stream.cuda_stream), byref(context := c_void_p()))
    assert context.value


@needs_gpu
def test_the_bits_stay_the_same_while_another_process_keeps_the_gpu_busy():
    spec = small_spec(unet=UnetSpec(), sampler=SamplerSpec("ddpm", 50))
    policy, arguments = Policy(random_model(spec)), (random_observation(spec), random_noise(spec))
    expected = policy.predict(*arguments)
    load = "import torch\nx = torch.randn(4096, 4096).cuda()\nprint((x @ x).sum(), flush=True)\nwhile True: x @ x"
    with subprocess.Popen([sys.executable, "-c", load], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert all(np.array_equal(policy.predict(*arguments), expected) for _ in range(200))
            assert other.poll() is None
        finally:
            other.kill()


@needs_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(  # a number before a name is its length in the mangled name, and tells it from PyTorch's
    ("chosen", "watched"),
    [
        ("graph and (longest or more-groups or may_change or 64x2x2p or 4x2x2)", "stage prologue begin film"),
        ("persistent and (16x8x1p or 32x2x1 or may_change) or lap_the_ring or shared_prologue_repeats", "persistent"),
        ("eagers_actions and (stanford3 or dit-rk4 or dit-default or many-heads)", "transformer"),
        (
            "encoder_layer or resizes or scheduler or the_stem or keypoint",
            "conv2d 11norm preprocess scheduler stem keypoint moments",
        ),
        # All kernels: PyTorch's fp16 cuBLAS kernel faults if racecheck is told to leave it out.
        ("film_vectors or outlier", ""),
    ],
    ids=["stage", "persistent", "transformer", "small", "film-and-vit"],
)
def test_the_kernels_are_clean_under_compute_sanitizer(tool, chosen, watched):
    here = Path(__file__).parent
    tests = [here / f"test_{name}.py" for name in ("unet", "transformer", "kernels")]
    tests.append(here.parent / "test_umi_encoders.py")
    filters = [word for name in watched.split() for word in ("--kernel-name", f"kns={name}_kernel")]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *filters, sys.executable, "-m", "pytest"]
    command += ["-q", "-k", f"gpu and ({chosen})", *tests]
    environment = {**os.environ, "DPA_TEST_SANITIZER": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(result.stdout[:4000], result.stdout[-1000:])
    assert result.returncode == 0
