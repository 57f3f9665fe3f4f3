"""Finding an nvcc that knows the GPU, and whose output the driver can run."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from dpa_ros.errors import EngineUnavailableError

Release = tuple[int, int]

# The least, from that architecture up to the next. They did not come out in the order of their numbers.
NVCC_RELEASES = {
    80: (11, 7),
    89: (11, 8),
    90: (12, 0),
    100: (12, 8),
    103: (12, 9),
    110: (13, 0),
    120: (12, 8),
    121: (12, 9),
}
SYSTEM_FOLDER = Path("/usr/local")  # NVIDIA's installers and JetPack put cuda and cuda-12.6 here
# The `cuda` extra: its major release, the oldest driver that runs it, and where in site-packages its wheels go.
PIP_MAJOR, PIP_DRIVER, PIP_FOLDER = 13, 580, "nvidia/cu13"


def find_nvcc(architecture: int, *, to_run_here: bool = True) -> str:
    """The first that will do: a distribution's old one is often on the PATH beside NVIDIA's.

    A driver runs machine code from any toolkit up to its own major release, and we build nothing but machine code.
    """
    needed = NVCC_RELEASES[max(known for known in NVCC_RELEASES if known <= architecture)]
    driver = driver_major()
    found = {nvcc: _release(nvcc) for nvcc in _candidates()}
    new_enough = [nvcc for nvcc, release in found.items() if release >= needed]
    runnable = [nvcc for nvcc in new_enough if driver is None or found[nvcc][0] <= driver]
    if usable := runnable if to_run_here else runnable or new_enough:
        if _is_from_pip(usable[0]) and not (shutil.which("g++") or "NVCC_CCBIN" in os.environ):
            raise EngineUnavailableError("nvcc needs a C++ compiler, and g++ was not found; apt install g++")
        return usable[0]

    if new_enough:
        cause = f"{new_enough[0]} is CUDA {found[new_enough[0]][0]}, and the driver runs only up to CUDA {driver}"
    else:
        cause = f"{next(iter(found))} is too old for sm_{architecture}" if found else "nvcc was not found"
    raise EngineUnavailableError(f"{cause}; {_cure(needed, driver)}")


def search_flags(nvcc: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For compiling, and for linking. pip's nvcc looks in lib64, and its wheels fill lib.

    The runtime's wheel may have come with a torch that lives in another site-packages.
    """
    homes = dict.fromkeys([Path(nvcc).parents[1], *_pip_homes()] if _is_from_pip(nvcc) else [])
    return tuple(f"-I{home}/include" for home in homes), tuple(f"-L{home}/lib" for home in homes)


def driver_major() -> int | None:
    """The major CUDA release of the driver, or None where there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def _candidates() -> list[str]:
    """pip's comes last, so that installing it changes nothing where a toolkit already serves."""
    named = [home for variable in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(variable))]
    installed = [SYSTEM_FOLDER / "cuda", *sorted(SYSTEM_FOLDER.glob("cuda-*"), reverse=True), *_pip_homes()]
    folders = [*(f"{home}/bin" for home in named), os.environ.get("PATH", ""), *(f"{home}/bin" for home in installed)]
    return [nvcc for folder in folders if (nvcc := shutil.which("nvcc", path=folder))]


def _pip_homes() -> list[Path]:
    return [home for folder in sys.path if (home := Path(folder, PIP_FOLDER).absolute()).is_dir()]


def _is_from_pip(nvcc: str) -> bool:
    return Path(nvcc).match(f"{PIP_FOLDER}/bin/nvcc")


def _release(nvcc: str) -> Release:
    try:
        text = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError:
        text = ""
    match = re.search(r"release (\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def _cure(needed: Release, driver: int | None) -> str:
    extra, toolkit = "install dpa_ros's `cuda` extra", f"install the CUDA toolkit {needed[0]}.{needed[1]} or later"
    if driver is None or driver >= PIP_MAJOR:
        return f"{extra} (pip install -r requirements-cuda.txt), or {toolkit}, or point CUDA_HOME at it"
    update = f"update the driver to {PIP_DRIVER} or later and {extra}"
    if driver < needed[0]:
        return update
    return f"{toolkit} but before {driver + 1}.0 (on a Jetson: apt install nvidia-jetpack), or {update}"
