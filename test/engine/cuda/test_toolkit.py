"""Which nvcc is taken, among scripts that only tell their release."""

import os
import sys
from pathlib import Path

import pytest

from dpa_ros.cli.main import main
from dpa_ros.engine.cuda import library, toolkit
from dpa_ros.errors import EngineUnavailableError

PIP = "site/nvidia/cu13"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the machine a driver, and only these toolkits."""

    def add_program(path, text=""):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho {text}")
        path.chmod(0o755)

    def make(driver, releases):
        for home, release in releases.items():
            add_program(tmp_path / home / "bin" / "nvcc", f"Cuda compilation tools, release {release}")
        add_program(tmp_path / "path/bin/g++")
        monkeypatch.setattr(toolkit, "driver_major", lambda: driver)
        monkeypatch.setattr(toolkit, "SYSTEM_FOLDER", tmp_path / "local")
        monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), str(tmp_path / "user")])
        environment = {"PATH": f"{tmp_path}/path/bin", "CUDA_HOME": f"{tmp_path}/home"}
        monkeypatch.setattr(os, "environ", environment)

    return make


@pytest.mark.parametrize(
    ("driver", "releases", "taken"),
    [
        (13, {PIP: "13.0"}, PIP),
        (None, {PIP: "13.0"}, PIP),
        (13, {"path": "11.5", PIP: "13.0"}, PIP),
        (13, {"local/cuda": "12.4", PIP: "13.0"}, "local/cuda"),
        (13, {"home": "12.4", "path": "13.0"}, "home"),
        (12, {"home": "13.1", "local/cuda": "13.1", "local/cuda-12.6": "12.6", PIP: "13.0"}, "local/cuda-12.6"),
    ],
)
def test_the_first_nvcc_that_suits_the_gpu_and_the_driver_is_taken(machine, tmp_path, driver, releases, taken):
    machine(driver, releases)
    assert toolkit.find_nvcc(90) == f"{tmp_path}/{taken}/bin/nvcc"


@pytest.mark.parametrize(
    ("driver", "releases", "architecture", "message"),
    [
        (13, {}, 86, "nvcc was not found; install dpa_ros's `cuda` extra"),
        (13, {"path": "12.4"}, 120, r"too old for sm_120; .* install the CUDA toolkit 12\.8"),
        (12, {}, 87, r"not found; install the CUDA toolkit 11\.7 or later but before 13\.0 \(on a Jetson"),
        (12, {PIP: "13.0"}, 89, r"is CUDA 13, and the driver runs only up to CUDA 12; .* update the driver to 580"),
        (11, {"path": "12.4"}, 90, "up to CUDA 11; update the driver"),
    ],
)
def test_when_none_suits_the_cure_is_named(machine, driver, releases, architecture, message):
    machine(driver, releases)
    with pytest.raises(EngineUnavailableError, match=message):
        library.build_cuda_library(architecture)


@pytest.mark.parametrize(("architecture", "release"), [(100, 12.8), (103, 12.9), (110, 13.0), (120, 12.8), (121, 12.9)])
def test_an_nvcc_that_does_not_know_the_architecture_is_passed_over(machine, tmp_path, architecture, release):
    homes = {12.6: "home", 12.8: "path", 12.9: "local/cuda", 13.0: PIP}
    machine(13, {home: number for number, home in homes.items()})
    assert toolkit.find_nvcc(architecture) == f"{tmp_path}/{homes[release]}/bin/nvcc"


def test_pips_nvcc_with_no_host_compiler_says_so(machine, tmp_path):
    machine(13, {PIP: "13.0"})
    (tmp_path / "path/bin/g++").unlink()
    with pytest.raises(EngineUnavailableError, match=r"apt install g\+\+"):
        toolkit.find_nvcc(86)


def test_pips_nvcc_is_told_where_each_wheel_lies_and_may_build_for_another_machine(machine, tmp_path, monkeypatch):
    main(["build", "--arch", "75"])  # imports what the command needs, while sys.path is whole
    machine(12, {PIP: "13.0"})
    (tmp_path / "user/nvidia/cu13").mkdir(parents=True)
    recipes = []
    monkeypatch.setattr(library, "build_library", recipes.append)
    assert main(["build", "--arch", "86"]) == 0
    for home in (tmp_path / PIP, tmp_path / "user/nvidia/cu13"):
        assert f"-I{home}/include" in recipes[0].flags and f"-L{home}/lib" in recipes[0].link_flags
    assert toolkit.search_flags("/usr/local/cuda/bin/nvcc") == ((), ())


def test_the_extra_holds_the_release_that_is_looked_for():
    lines = (Path(__file__).parents[3] / "requirements-cuda.txt").read_text().splitlines()
    assert {line.partition("==")[2].partition(".")[0] for line in lines if line[0] != "#"} == {str(toolkit.PIP_MAJOR)}
