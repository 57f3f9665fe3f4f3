"""Have a policy solve PushT over ROS 2.

It starts policy_node and pusht_sim as two processes, and prints each episode's score. To watch, add --video. It needs
no ros2 command, and keeps its traffic on this machine, in a namespace of its own.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping

from dpa_ros.cli import arguments
from dpa_ros.cli.nodes import loopback_variables, require_ros
from dpa_ros.errors import DpaError
from dpa_ros.spec import ALL_SAMPLERS, PRECISIONS
from dpa_ros.util.signals import ending_as_ctrl_c

_GRACE_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--episodes", type=int, default=3, metavar="N", help="how many to play (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="of the first episode and the noise (default: %(default)s)")
    add("--mode", choices=("lockstep", "realtime"), default="lockstep", help="lockstep (default) waits for each chunk")
    add("--video", metavar="FILE", help="write a .gif or .mp4")
    add("--max-steps", type=int, metavar="N", help="the longest episode (default: 300)")
    add("--checkpoint", help=f"{arguments.CHECKPOINT} (default: pusht)")
    add("--accelerated", action=argparse.BooleanOptionalAction, help="--no-accelerated runs plain PyTorch")
    add("--engine", help=f"{arguments.ENGINES} (default: the fastest here)")
    add("--precision", choices=PRECISIONS, help=arguments.PRECISION)
    add("--device", help=arguments.DEVICE)
    add("--sampler", choices=ALL_SAMPLERS, help=arguments.SAMPLER)
    add("--steps", type=int, metavar="N", help=arguments.STEPS)
    add("--task", help=arguments.TASK)


@ending_as_ctrl_c()
def run(args: argparse.Namespace) -> int:
    require_ros()
    of_policy = ("checkpoint", "accelerated", "engine", "precision", "device", "sampler", "steps", "seed", "task")
    nodes = {
        "policy_node": arguments.given(args, *of_policy) | {"use_sim_time": args.mode == "lockstep"},
        "pusht_sim": arguments.given(args, "episodes", "seed", "mode", "video", "max_steps"),
    }
    processes = {}
    try:
        for name, parameters in nodes.items():
            processes[name] = _start(name, parameters)
        while all(process.poll() is None for process in processes.values()):
            time.sleep(0.05)
        codes = {name: process.poll() for name, process in processes.items()}
    finally:
        _end(list(processes.values()))
    for name, code in codes.items():
        if code or (code == 0 and name == "policy_node"):
            raise DpaError(f"{name} ended early, with exit code {code}")
    return 0


def _start(name: str, parameters: Mapping[str, object]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", f"dpa_ros.cli.{name}", "--ros-args", "-r", f"__ns:=/dpa_demo_{os.getpid()}"]
    command += ["-r", "/clock:=clock"]  # so that no other simulator's time mixes with this one's
    for key, value in parameters.items():
        # ROS reads a value as YAML, and JSON's quoting keeps a path as text.
        command += ["-p", f"{key}:={json.dumps(value, ensure_ascii=False)}"]
    variables = {"RCUTILS_CONSOLE_OUTPUT_FORMAT": "{message}", **os.environ, **loopback_variables()}
    return subprocess.Popen(command, env=variables)


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_GRACE_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            process.kill()
            process.wait()
