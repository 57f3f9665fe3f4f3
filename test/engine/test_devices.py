"""What is said of a GPU that torch cannot use, and where the cpu engine runs."""

import logging

import pytest
import torch
from factories import random_model, small_spec

from dpa_ros import Policy
from dpa_ros.engine import devices
from dpa_ros.errors import DpaError

MODEL = random_model(small_spec())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(signs, built_for=None, driver=None):
        for name in signs:
            (tmp_path / name).touch(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(devices, "JETSON_RELEASE", tmp_path / "tegra")
        monkeypatch.setattr(devices, "driver_major", lambda: driver)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", built_for)

    return make


@pytest.mark.parametrize(
    ("signs", "built_for", "driver", "words"),
    [
        (["nvidia-smi"], None, None, "is a CPU build; install a CUDA build"),
        ([], None, 12, "is a CPU build; install a CUDA 12 build"),
        (["tegra"], None, None, "is a CPU build; install NVIDIA's build for your JetPack"),
        (["tegra"], "13.0", 12, "is built for CUDA 13.0, and the driver runs only up to CUDA 12; install NVIDIA's"),
    ],
)
def test_the_wrong_build_of_torch_is_named_however_the_gpu_is_asked_for(
    machine, signs, built_for, driver, words, caplog
):
    machine(signs, built_for, driver)
    for choice in ({"engine": "cuda-graph"}, {"engine": "torch-graph"}, {"device": "cuda"}, {"device": "cuda:1"}):
        with pytest.raises(DpaError, match=words):
            Policy(MODEL, **choice)
    assert caplog.text.count(words) == 1  # the warning of `auto`


def test_with_no_gpu_there_is_nothing_to_warn_of(machine, caplog):
    machine([])
    with caplog.at_level(logging.WARNING):
        assert Policy(MODEL, accelerated=False).engine_name == "eager"
    assert not caplog.text


def test_the_cpu_engine_runs_on_the_cpu_whatever_the_device(cpu_kernels):
    assert Policy(MODEL, device="cuda:7", engine="cpu").engine_name == "cpu"
