"""Time every engine that can run here, beside eager PyTorch.

  inference-eval  one denoising step, checked against float64
  latency-eval    a whole predict(), with its spread and its memory
  node-eval       from a camera's frame to a command, through policy_node
  policy-eval     closed-loop PushT episodes on the same seeds

Where ROS is installed this is a node: it takes parameters (--ros-args -p
accelerated:=false) and publishes its rows on /diagnostics. It exits with 1
if an engine is broken or wrong, or if one that was named cannot run.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from dpa_ros.bench.settings import COMPILED_PEERS, DEFAULT_EVALS, ENCODINGS, MODELS, MULTIPROCESSORS, BenchSettings
from dpa_ros.cli import arguments
from dpa_ros.cli.main import run_command
from dpa_ros.errors import InputError
from dpa_ros.spec import PRECISIONS
from dpa_ros.util.files import BENCHMARK_JSON, PLOT

if TYPE_CHECKING:
    from dpa_ros.bench.report import Report
    from dpa_ros.ros.tools.bench_node import BenchNode


def main(argv: Sequence[str] | None = None) -> int:
    own, for_ros = _split_ros_arguments(sys.argv[1:] if argv is None else argv)
    args = _make_parser().parse_args(own)
    return run_command(lambda: _run(args, for_ros))


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="unet_bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(**{field.name: field.default for field in fields(BenchSettings)})
    add, peers = parser.add_argument, " or ".join(COMPILED_PEERS)
    add("--mode", choices=DEFAULT_EVALS, help="one of those above (default: %(default)s)")
    add("--evals", type=int, metavar="N", help="chunks to time (default: 100), or episodes to play (default: 5)")
    add("--model", dest="models", nargs="+", choices=MODELS, help="with random weights (default: reference)")
    add("--checkpoint", help=f"in place of --model: {arguments.CHECKPOINT} (policy-eval's default: pusht)")
    add("--accelerated", action=argparse.BooleanOptionalAction, help="--no-accelerated times eager alone")
    add("--engines", nargs="+", metavar="NAME", help=f"only these: {arguments.ENGINES}; or a peer, {peers}")
    add("--peers", action="store_true", help="add the peers: torch.compile and, on a CPU, ONNX Runtime")
    add("--precision", dest="precisions", nargs="+", choices=PRECISIONS, help=arguments.PRECISION)
    add("--device", help=arguments.DEVICE)
    add("--multiprocessors", type=int, metavar="N", help=MULTIPROCESSORS)
    add("--threads", type=int, metavar="N", help="CPU threads, the same for every engine (default: torch's)")
    add("--sampler", help="ddpm, ddim, dpm++, euler or rk4 (default: by the mode, as docs/reference.md says)")
    add("--task", help=f"{arguments.TASK}, in policy-eval")
    add("--steps", type=int, metavar="N", help="denoising steps in a chunk, the same for every engine")
    add("--seed", type=int, metavar="N", help="policy-eval's first episode (default: %(default)s)")
    add("--baseline-seconds", type=float, metavar="S", help="time eager or a peer this long at most (default: 20)")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--plot", type=Path, metavar="FILE", help=f"draw the times ({', '.join(PLOT.suffixes)})")
    add = parser.add_argument_group("node-eval").add_argument
    add("--encoding", dest="encodings", nargs="+", choices=ENCODINGS, help="of the frames (default: rgb8 and jpeg)")
    add("--camera-size", type=_size, metavar="WxH", help="as the cameras send it (default: the policy's)")
    add("--joint-rate", type=float, metavar="HZ", help="of the joint states (default: 100)")
    add(
        "--parameter",
        dest="parameters",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME:=VALUE",
        help="the node's, such as rate:=10",
    )
    return parser


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is no size; give the width and the height, as in 640x480")
    return int(found[2]), int(found[1])


def _split_ros_arguments(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """ROS's arguments run from `--ros-args` to `--` or the end. rclpy could do this, but it may be absent."""
    own: list[str] = []
    for_ros: list[str] = []
    is_ros = False
    for argument in argv:
        is_ros = is_ros or argument == "--ros-args"
        (for_ros if is_ros else own).append(argument)
        is_ros = is_ros and argument != "--"
    return own, for_ros


def _run(args: argparse.Namespace, for_ros: list[str]) -> int:
    settings = BenchSettings(**{field.name: getattr(args, field.name) for field in fields(BenchSettings)})
    files = arguments.output_files(args, json=BENCHMARK_JSON, plot=PLOT)
    with _node_if_possible(settings, for_ros) as node:
        report = _measure(node.settings if node else settings, files)
        if node:
            node.publish(report)
    return 1 if report.failures else 0


def _node_if_possible(settings: BenchSettings, for_ros: list[str]) -> AbstractContextManager[BenchNode | None]:
    try:
        from dpa_ros.ros.tools.bench_node import bench_node
    except ImportError as error:
        if settings.mode == "node-eval":
            raise InputError(f"node-eval needs ROS 2 ({error}); source it, or use latency-eval") from None
        if for_ros:
            raise InputError(f"--ros-args needs ROS 2 ({error}); source it, or use the options of --help") from None
        print(f"Not publishing on /diagnostics: ROS 2 cannot be imported ({error})", file=sys.stderr)
        return nullcontext()
    return bench_node(settings, for_ros)


def _measure(settings: BenchSettings, files: Mapping[str, Path]) -> Report:
    from dpa_ros.bench.report import save_plot
    from dpa_ros.bench.suite import Suite
    from dpa_ros.engine.cuda.small_gpu import confined

    # Only policy-eval needs the simulator's libraries, which a robot may lack.
    if settings.mode == "policy-eval":
        from dpa_ros.bench.episodes import bench_episodes as bench
    elif settings.mode == "node-eval":
        from dpa_ros.ros.tools.node_latency import bench_node_latency as bench
    elif settings.mode == "latency-eval":
        from dpa_ros.bench.latency import bench_latency as bench
    else:
        from dpa_ros.bench.steps import bench_steps as bench
    suite = Suite(settings)
    with confined(suite.device, settings.multiprocessors):
        report = bench(suite)
    suite.explain_gaps(report)
    print(report, flush=True)
    if "json" in files:
        report.save_json(files["json"])
    if "plot" in files and report.rows:
        save_plot(report, files["plot"])
    return report


if __name__ == "__main__":
    sys.exit(main())
