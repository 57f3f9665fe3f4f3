"""The only reasons to skip an engine's test: its hardware or its compiler is absent."""

import pytest
import torch

from dpa_ros.engine.cpu.library import find_compiler, native_instruction_set
from dpa_ros.engine.cuda.library import OLDEST_ARCHITECTURE, architecture_of
from dpa_ros.engine.cuda.toolkit import find_nvcc
from dpa_ros.engine.select import resolve_device
from dpa_ros.errors import EngineUnavailableError


def need_engine(name):
    """It builds and runs nothing, so no fault of the engine's can turn into a skip."""
    try:
        if name == "cpu":
            native_instruction_set()
            find_compiler()
        elif name == "torch-graph":
            architecture_of(resolve_device("auto"))
        elif name in ("cuda-persistent", "cuda-graph"):
            architecture = architecture_of(resolve_device("auto"))
            if architecture < OLDEST_ARCHITECTURE:
                pytest.skip(f"{name} needs a newer GPU")
            find_nvcc(architecture)
    except EngineUnavailableError as error:
        pytest.skip(f"{name}: {error}")


def need_half_norms_on_the_cpu():
    """For tests that play a GPU's fp16 ViT or transformer on the CPU."""
    if torch.__version__ < "2.3":
        pytest.skip("this torch has no fp16 layer norm on the CPU")
