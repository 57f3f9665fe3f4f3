"""What the commands that need ROS share."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from dpa_ros.cli.arguments import Paragraphs
from dpa_ros.cli.main import run_command
from dpa_ros.errors import DpaError
from dpa_ros.util.signals import ENDING_SIGNALS


def require_ros() -> None:
    if importlib.util.find_spec("rclpy") is None:
        raise DpaError("this needs ROS 2; source its setup.bash, or with no ROS install this package's `ros` extra")


def loopback_variables() -> dict[str, str]:
    """They keep ROS's traffic on this machine."""
    if os.environ.get("ROS_DISTRO") == "humble":
        return {"ROS_LOCALHOST_ONLY": "1"}
    return {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": ""}


def prepare_node() -> None:
    """For a command whose node takes the robot's topics. A program that already uses ROS keeps its own transports."""
    require_ros()
    if "rclpy" not in sys.modules:
        from dpa_ros.ros.transport import use_udp

        use_udp()


def node_main(name: str, module: str, description: str | None, argv: Sequence[str] | None = None) -> int:
    """Calls the `run` of a module in `dpa_ros.ros` with ROS's arguments. Ending on a signal is no failure."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    first = arguments.index("--ros-args") if "--ros-args" in arguments else len(arguments)
    argparse.ArgumentParser(
        prog=name,
        usage="%(prog)s [--ros-args -p NAME:=VALUE ...]",
        description=description,
        formatter_class=Paragraphs,
        epilog="docs/reference.md lists the topics, services and parameters.",
    ).parse_args(arguments[:first])

    def command() -> int:
        _on_signals(_interrupt_once)
        try:
            prepare_node()
            return importlib.import_module(f"dpa_ros.ros.{module}").run(arguments[first:])
        except KeyboardInterrupt:
            _on_signals(signal.SIG_IGN)
            return 0

    return run_command(command)


def _interrupt_once(*_: object) -> None:
    _on_signals(lambda *_: None)  # with SIG_IGN, Python would complain of a second signal that is already pending
    raise KeyboardInterrupt


def _on_signals(handler: Any) -> None:
    for number in ENDING_SIGNALS:
        signal.signal(number, handler)
