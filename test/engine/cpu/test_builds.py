"""The builds of csrc/cpu/ that this machine would not pick: other instruction sets, and sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dpa_ros.engine.build import CSRC, build_library
from dpa_ros.engine.cpu import library as cpu_library
from dpa_ros.engine.cpu.library import Memory, cpu_recipe

TESTS = Path(__file__).parent
COMPARISONS = (
    "test_features_match_the_model",
    "test_actions_match_eager_as_the_committed_count_changes",
    "test_int8_matches_its_rounded_weights",
)


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def check_natively(recipe, folder, *flags, runner=()):
    """Builds cpu_kernels.cpp with the recipe's flags, runs it, and returns what it prints."""
    sources = [TESTS / "cpu_kernels.cpp", *(CSRC / f"cpu/{name}.cpp" for name in ("convolution", "winograd", "pool"))]
    subprocess.run(
        [recipe.compiler, *recipe.flags, *flags, f"-I{CSRC}/cpu", *sources, "-o", folder / "check"], check=True
    )
    result = subprocess.run([*runner, folder / "check"], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def compare_in_a_child(setup, **environment):
    """Runs the comparisons with PyTorch again, in a process that first calls `setup`."""
    files = [TESTS / "test_encoder.py", TESTS / "test_engine.py"]
    script = f"import sys, pytest, test_builds; test_builds.{setup.__name__}(); sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, "-qxs", "-p", "no:cacheprovider", *files, "-k", " or ".join(COMPARISONS)]
    path = os.pathsep.join([str(TESTS), *sys.path])
    result = subprocess.run(
        command, env=os.environ | environment | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout and "skipped" not in result.stdout


def insist_on_avx2():
    assert cpu_library.build_cpu_library().name.startswith("cpu-avx2-")


def use_address_sanitizer():
    """Instruments the library, and gives every array an allocation of exactly its size, so that any overrun shows."""

    def instrumented_recipe(instruction_set, compiler):
        recipe, flags = cpu_recipe(instruction_set, compiler), ("-fsanitize=address,undefined", "-fno-sanitize-recover")
        return replace(recipe, flags=(*recipe.flags, "-O1", "-g", *flags), link_flags=(*recipe.link_flags, *flags))

    def exact_block(memory, size):
        memory._slabs.append(torch.zeros(size, dtype=torch.uint8).numpy() if size else np.zeros(0, np.uint8))
        return memory._slabs[-1]

    cpu_library.cpu_recipe, Memory._cut = instrumented_recipe, exact_block


def test_avx2_matches_pytorch_on_an_avx512_machine(cpu_kernels):
    if cpu_kernels[0] != "avx512":
        pytest.skip(f"the other tests run the {cpu_kernels[0]} build here")
    compare_in_a_child(insist_on_avx2, ATEN_CPU_CAPABILITY="avx2")


def test_the_avx512_build_compiles_and_is_cached_apart(cpu_kernels):
    instruction_set, compiler = cpu_kernels
    if instruction_set == "neon":
        pytest.skip("needs an x86 compiler")
    wide, narrow = (build_library(cpu_recipe(name, compiler)) for name in ("avx512", "avx2"))
    assert wide.read_bytes() != narrow.read_bytes()


def test_the_neon_build_cross_compiles():
    need("aarch64-linux-gnu-g++")
    header = build_library(cpu_recipe("neon", "aarch64-linux-gnu-g++")).read_bytes()[:20]
    assert int.from_bytes(header[18:], "little") == 183  # ELF's number for AArch64


def test_the_neon_kernels_are_correct_under_emulation(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    recipe = cpu_recipe("neon", "aarch64-linux-gnu-g++")
    assert check_natively(recipe, tmp_path, "-static", runner=["qemu-aarch64"]) == "correct with 4 lanes"


def test_the_engine_is_clean_under_address_sanitizer(cpu_kernels):
    need("g++")
    # The sanitizer has to be loaded first, and has to find the C++ runtime then.
    names = ("libasan.so", "libstdc++.so")
    runtimes = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    compare_in_a_child(use_address_sanitizer, CXX="g++", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


def test_the_threads_are_clean_under_thread_sanitizer(cpu_kernels, tmp_path):
    need("g++", "setarch")
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    runner = ["setarch", platform.machine(), "--addr-no-randomize"]
    if subprocess.run([*runner, "true"], capture_output=True).returncode:
        pytest.skip("address randomisation cannot be turned off here")
    recipe = cpu_recipe(cpu_kernels[0], "g++")
    assert check_natively(recipe, tmp_path, "-O1", "-fsanitize=thread", runner=runner).startswith("correct")
