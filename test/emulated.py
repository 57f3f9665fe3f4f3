"""The CUDA kernels on the GPU where there is one, and on the CPU emulator in test/emulator everywhere."""

import functools
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from machine import need_engine

from dpa_ros.engine.backends import denoiser_kernels
from dpa_ros.engine.build import Recipe, build_library
from dpa_ros.engine.cuda.engine import CudaEngine
from dpa_ros.engine.cuda.library import SOURCES, Kernels

EMULATOR = Path(__file__).parent / "emulator"


@functools.cache
def _emulator_library():
    compiler = shutil.which("g++")
    probe = [compiler, "-x", "c++", "-fsyntax-only", "-"]
    if not compiler or subprocess.run(probe, input=b"_Float16 x;", capture_output=True, check=False).returncode:
        return None
    sources = (*(source for source in SOURCES if source.stem != "device"), EMULATOR / "device.cpp")
    flags = ("-O1", "-std=c++20", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fvisibility=hidden")
    flags += ("-mf16c",) if platform.machine() == "x86_64" else ()
    recipe = Recipe("emulated", compiler, sources, (*flags, "-x", "c++"), forced_headers=(EMULATOR / "ptx.h",))
    return build_library(recipe)


def kernels_on(target, **limits):
    """`limits` cap what the device reports, to stand in for a smaller one."""
    if target == "gpu":
        need_engine("cuda-graph")
        kernels = Kernels.for_device(torch.device("cuda", 0))
    elif library := _emulator_library():
        kernels = Kernels(library, torch.device("cpu"))
    else:
        pytest.skip("the emulator needs g++ 12 or later")
    for name, value in limits.items():
        setattr(kernels.limits, name, min(value, getattr(kernels.limits, name)) if target == "gpu" else value)
    return kernels


class UnrecordedEngine:
    """Runs a pipeline's pieces one after the other, with no graph."""

    def __init__(self, pipeline):
        self.pipeline = pipeline

    def run(self, observation, noise, committed, guide=None):
        with torch.no_grad():
            for camera in self.pipeline.cameras:
                camera.frames.copy_(torch.tensor(observation[camera.name][camera.steps]))
                camera.enqueue()
            self.pipeline.write_inputs(observation, noise, committed, guide)
            self.pipeline.enqueue_inputs()
            self.pipeline.enqueue_denoiser()
        return self.pipeline.read_actions()


def engine_on(kernels, loop, model, schedule, timed=False, precision="fp16"):
    if kernels.device.type == "cpu":
        pipeline = denoiser_kernels(model, "cuda")
        return UnrecordedEngine(pipeline(model, schedule, kernels, loop, timed=timed, precision=precision))
    return CudaEngine(loop, model, schedule, kernels.device, kernels=kernels, timed=timed, precision=precision)
