"""Stamp-to-command latency of policy_node, and its memory, against the mock robot in a second process.

A time runs from a frame's stamp, taken before it is published, until the node has published the chunk; it is read
from /diagnostics. "Added" is its median less the median of predict(). The policy is small, with random weights,
and replans ten times a second.

    python scripts/node_latency.py                                   # every load, 22 s each
    python scripts/node_latency.py --loads vga --seconds 600 --parts 10
    python scripts/node_latency.py --loads vga --seconds 120 --parts 4 --speed-up 10
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from diagnostic_msgs.msg import DiagnosticArray

from dpa_ros.bench.timing import describe_hardware
from dpa_ros.checkpoint.native import save_native
from dpa_ros.config.robot import RobotConfig, make_robot_config
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.ros.mock.node import MockRobotNode
from dpa_ros.ros.process import Spinner, ros_session
from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, PolicySpec, SamplerSpec, UnetSpec, VectorInput
from dpa_ros.util.text import Column, format_megabytes, format_seconds, format_table

JOINT_LEAD = 20_000_000  # nanoseconds
CAMERA_RATE = 30.06  # at exactly 30, one run's frames would all meet the node's timers at the same phase
CORES = sorted(os.sched_getaffinity(0))
SETTLE_SECONDS = 3
START_SECONDS = 300


class Load(NamedTuple):
    cameras: int
    sent: tuple[int, int]
    wanted: tuple[int, int]
    suffix: str = ""


LOADS = {
    "small": Load(1, (96, 96), (96, 96)),
    "vga": Load(2, (480, 640), (480, 640)),
    "vga-resized": Load(2, (480, 640), (96, 128)),
    "vga-jpeg": Load(2, (480, 640), (480, 640), "/compressed"),
}
COLUMNS = [
    Column("load", "Load"),
    Column("until", "Until (s)"),
    Column("chunks", "Chunks"),
    Column("p50", "Median", format_seconds),
    Column("p99", "p99", format_seconds),
    Column("predict", "predict()", format_seconds),
    Column("added", "Added", format_seconds),
    Column("memory", "Memory", format_megabytes),
]


class TimedRobot(MockRobotNode):
    def __init__(self, robot: RobotConfig, **options: Any) -> None:
        super().__init__(robot, **options)
        self.status: dict[str, str] = {}
        self.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)

    def _publish_state(self, now: int) -> None:
        # A real frame is tens of milliseconds old when it is sent, so the joints have always passed its stamp.
        super()._publish_state(now + JOINT_LEAD)

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        status = message.status[0]
        if status.name == f"{self.get_namespace()}/policy_node":
            self.status = {pair.key: pair.value for pair in status.values} | {"message": status.message}


def write_robot(load: Load, folder: Path) -> RobotConfig:
    cameras = [ImageInput(f"camera_{index}", load.wanted, resize=(48, 64)) for index in range(load.cameras)]
    spec = PolicySpec(
        (*cameras, VectorInput("state", (1.0,) * 6, (0.0,) * 6)),
        ActionSpec((0.02,) * 6, (0.0,) * 6),
        (EncoderSpec(width=16),),
        UnetSpec((16, 32), time_size=16),
        SamplerSpec("ddim", 2),
    )
    save_native(DiffusionPolicy(spec), folder / "policy")
    values = {
        "checkpoint": str(folder / "policy"),
        "threads": 1,
        "rate": 10,
        "action_space": "joint_position",
        "joints": [f"joint_{index}" for index in range(6)],
        "replan_steps": 1,
        "controllers.arm.topic": "arm/joint_trajectory",
    } | {f"inputs.{camera.name}.topic": camera.name + load.suffix for camera in cameras}
    (folder / "robot.yaml").write_text(yaml.safe_dump(values))
    return make_robot_config(values, spec)


def measure(name: str, args: argparse.Namespace, folder: Path) -> Iterator[dict[str, object]]:
    load, namespace = LOADS[name], f"/dpa_latency_{os.getpid()}"
    rates = {"camera_rate": CAMERA_RATE * args.speed_up, "joint_rate": 100 * args.speed_up}
    robot = TimedRobot(write_robot(load, folder), camera_size=load.sent, namespace=namespace, **rates)
    command = [sys.executable, "-m", "dpa_ros.cli.policy_node", "--ros-args", "-r", f"__ns:={namespace}"]
    command += ["-p", f"record:={folder / 'runs'}"] if args.record else []
    node = subprocess.Popen([*command, "-p", f"config:={folder / 'robot.yaml'}"])
    os.sched_setaffinity(node.pid, CORES[1:] or CORES)

    def spin(seconds: float, until_first_chunk: bool = False) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and not (until_first_chunk and robot.accepted):
            spinner.spin_once()
            if node.poll() is not None or robot.status.get("state") == "stopped" or robot.rejected:
                sys.exit(f"error: the run failed; the node's last status was {robot.status.get('message')!r}")

    try:
        with Spinner(robot) as spinner:
            spin(START_SECONDS, until_first_chunk=True)
            spin(SETTLE_SECONDS)
            for part in range(1, args.parts + 1):
                before = int(robot.status["chunks"])
                spin(args.seconds / args.parts)
                keys = ("stamp_to_command_p50_ms", "stamp_to_command_p99_ms", "predict_p50_ms")
                median, p99, predict = (float(robot.status[key]) / 1e3 for key in keys)
                pages = int(Path(f"/proc/{node.pid}/statm").read_text().split()[1])
                times = {"p50": median, "p99": p99, "predict": predict, "added": median - predict}
                counts = {
                    "until": round(args.seconds * part / args.parts),
                    "chunks": int(robot.status["chunks"]) - before,
                }
                yield {"load": name, **counts, **times, "memory": pages * os.sysconf("SC_PAGE_SIZE")}
    finally:
        node.terminate()
        node.wait()
        robot.destroy_node()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--seconds", type=float, default=22, help="for each load")
    parser.add_argument("--parts", type=int, default=1, help="rows to split each load's time into")
    parser.add_argument("--speed-up", type=float, default=1, help="times 30 frames and 100 joint states a second")
    parser.add_argument("--record", action="store_true", help="have the node record, in a temporary folder")
    args = parser.parse_args()
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    # The robot gets a core of its own, or the scheduler would run its work in the middle of the node's.
    os.sched_setaffinity(0, CORES[:1])
    rows = []
    try:
        with ros_session():
            for name in args.loads:
                with tempfile.TemporaryDirectory() as folder:
                    rows.extend(measure(name, args, Path(folder)))
    finally:
        os.sched_setaffinity(0, CORES)
        print(describe_hardware(torch.device("cpu")), format_table(COLUMNS, rows), sep="\n\n")


if __name__ == "__main__":
    main()
