"""Compiles the CUDA kernels for each architecture, and fails on any complaint of the compiler or a large spill.

Most of these GPUs never run in a test, so the compiler's report is all that would show a slow kernel on them.
The consumer warps use nearly all their registers, and spilling some to memory can cost a tenth of a step.

Usage: check_kernels.py SM [SM ...]
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from dpa_ros.engine.cuda.library import FLAGS, SOURCES, target_flag
from dpa_ros.engine.cuda.toolkit import find_nvcc, search_flags

MAX_SPILL_BYTES = 128  # a thread's. A few registers that are stored once a job cost nothing


def faults(report: str) -> list[str]:
    """ptxas gives its warnings of lost speed, such as an ignored `setmaxnreg`, as numbered "info"."""
    lines = report.splitlines()
    complaints = [line for line in lines if re.search(r"\bwarning\b|\berror\b|\(C\d+\)|Performance Loss", line)]
    # A kernel's tile shapes never run together, and share one frame. It may hold more than spills.
    sizes = re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    spills = {kernel: min(int(frame), int(stores)) for kernel, frame, stores in sizes}
    return complaints + [f"{kernel} spills {size} bytes" for kernel, size in spills.items() if size > MAX_SPILL_BYTES]


def check(source: Path, architecture: int) -> list[str]:
    nvcc = find_nvcc(architecture, to_run_here=False)
    includes, _ = search_flags(nvcc)
    command = [nvcc, *FLAGS, target_flag(architecture), *includes, "-Xptxas=-v", "-cubin", source, "-o", os.devnull]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    found = [result.stdout] if result.returncode else faults(result.stdout)
    return [f"sm_{architecture}, {source.name}: {fault}" for fault in found]


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda pair: check(*pair), product(SOURCES, map(int, sys.argv[1:])))
        sys.exit("\n".join(fault for result in results for fault in result) or 0)
