"""Test a robot's config against the live ROS graph, moving nothing.

It checks topics, QoS, rates, stamps, joint names, values against the training ranges, the limits, the first move,
the latency and the controllers, and gives each finding's cure. It exits with 1 if anything would keep the policy from
running.
"""

from __future__ import annotations

import argparse
from collections import Counter

from dpa_ros.cli import arguments
from dpa_ros.cli.hints import shadow_line
from dpa_ros.cli.nodes import prepare_node
from dpa_ros.errors import InputError
from dpa_ros.spec import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_robot(parser)
    parser.add_argument("--precision", choices=PRECISIONS, help="in place of the config's")
    parser.add_argument("--task", help=f"{arguments.TASK}, in place of the config's")
    parser.add_argument("--namespace", default="", help="the namespace that the policy node will run in")
    parser.add_argument(
        "--seconds", type=float, default=3, metavar="S", help="how long to listen (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    from dpa_ros.check.findings import FAIL, WARN
    from dpa_ros.config.config_file import read_config
    from dpa_ros.config.fields import parse
    from dpa_ros.config.settings import NodeSettings

    if not 0.1 <= args.seconds <= 600:
        raise InputError(f"--seconds must be from 0.1 to 600, not {args.seconds:g}")
    namespace = args.namespace.strip("/")
    overrides = {name: value for name in ("checkpoint", "precision", "task") if (value := getattr(args, name))}
    values = read_config(args.config, f"/{namespace}/policy_node" if namespace else "") | overrides
    parse(NodeSettings, values)  # a misspelt name should not wait for torch to load
    prepare_node()
    from dpa_ros.ros.policy.node import load
    from dpa_ros.ros.process import Spinner, ros_session
    from dpa_ros.ros.tools.checker import Checker

    robot, policy = load(values)
    levels: Counter[str] = Counter()
    with ros_session(["--ros-args", "-r", f"__ns:=/{namespace}"]):
        node = Checker(robot, policy)
        with Spinner(node) as spinner:
            for finding in node.check(spinner.spin_once, args.seconds):
                print(finding, flush=True)
                levels[finding.level] += 1
        node.destroy_node()
    if not levels[FAIL]:
        print("Next, run it in shadow mode, which commands nothing. Without `shadow:=true` the robot moves.")
        print(f"  {shadow_line(args.config, args.checkpoint, namespace, args.precision, args.task)}")
    print(f"{'Not ready' if levels[FAIL] else 'Ready'}: failures {levels[FAIL]}, warnings {levels[WARN]}")
    return 1 if levels[FAIL] else 0
