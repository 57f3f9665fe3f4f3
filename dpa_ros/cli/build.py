"""Build the kernels now, so that the first run does not have to.

With no option it builds what this machine would run: the CUDA kernels for each of its GPUs, or else the CPU
kernels. They are kept in ~/.cache/dpa_ros, or in the folder that DPA_CACHE names. A damaged one is built again.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        nargs="+",
        type=_architecture,
        default=[],
        metavar="SM",
        help="compute capabilities to build for, such as 86 or 8.6; needs nvcc but no GPU",
    )
    parser.add_argument("--cpu", action="store_true", help="build the CPU kernels")


def _architecture(text: str) -> int:
    digits = text.removeprefix("sm_").replace(".", "")
    if not digits.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability; write it as 86, 8.6 or sm_86")
    return int(digits)


def run(args: argparse.Namespace) -> int:
    import torch

    from dpa_ros.engine.cpu.library import build_cpu_library, load_cpu_library
    from dpa_ros.engine.cuda.library import architecture_of, build_cuda_library
    from dpa_ros.engine.devices import resolve_device

    architectures = args.arch
    if not architectures and not args.cpu and resolve_device("auto").type == "cuda":
        architectures = {architecture_of(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    builds: list[Callable[[], Path]] = [
        partial(build_cuda_library, architecture, to_run_here=not args.arch) for architecture in architectures
    ]
    if builds_cpu := args.cpu or not builds:
        builds.append(build_cpu_library)
    for build in builds:
        start = time.perf_counter()
        print(f"{build()} ({time.perf_counter() - start:.0f} s)")
    if builds_cpu:
        load_cpu_library()  # a library can build and still not load
    return 0
