"""The `dpa` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`."""

from __future__ import annotations

import argparse
import importlib
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dpa_ros import __version__
from dpa_ros.cli.arguments import Paragraphs
from dpa_ros.errors import DpaError
from dpa_ros.util.text import one_line

# --help lists them in the order in which a newcomer needs them.
COMMANDS = (
    *("demo", "inspect", "verify", "replay", "convert"),
    *("init", "check", "standin"),
    *("eval", "train", "build", "bench"),
)


@contextmanager
def memory_explained(cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Where PyTorch's allocator fails on a CPU, only the words tell it from any other RuntimeError.
        on_gpu = type(error).__name__ == "OutOfMemoryError"
        if not (on_gpu or isinstance(error, MemoryError) or re.search("can't allocate memory|bad_alloc", str(error))):
            raise
        cause = "the GPU ran out of memory" if on_gpu else f"it ran out of memory ({one_line(error)})"
        raise DpaError(f"{cause}; {cure}") from None


def run_command(command: Callable[[], int]) -> int:
    """Runs a command with logging on, and turns curable errors and Ctrl-C into one line and an exit code."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dpa_ros").setLevel(logging.INFO)
    try:
        with memory_explained("close other programs, or ask for less at once"):
            return command()
    except (DpaError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dpa",
        description="Diffusion Policy for ROS 2, on its own kernels.",
        epilog="`dpa COMMAND --help` says more. policy_node, which drives the robot, is a program of its own.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"dpa_ros.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__, formatter_class=Paragraphs)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return run_command(lambda: args.run(args))
