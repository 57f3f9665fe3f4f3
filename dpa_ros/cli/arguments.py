"""What several commands take, so that each spells and explains it alike."""

from __future__ import annotations

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

from dpa_ros.errors import InputError
from dpa_ros.spec import ALL_SAMPLERS, PRECISIONS
from dpa_ros.util.files import FileKind, writable_file

CHECKPOINT = "a file, a folder, a name such as pusht, or hf://owner/name on the hub"
DATASET = "the LeRobot data set that it was trained on (default: the one that its run names, if it is there)"
SOURCE = "the folder of a recording, a LeRobot data set or a ROS 2 bag"
BAG_CONFIG = "the robot's config, which says what a bag's topics are"
FAST_ENGINES = "cuda-persistent, cuda-graph, cpu, torch-graph"  # the table in engine/ would load torch
ENGINES = f"{FAST_ENGINES}, or eager for plain PyTorch"
PRECISION = "how the UNet's large layers are stored (default: fp16)"
DEVICE = "auto, cpu, cuda or cuda:N (default: auto)"
SAMPLER = "how noise becomes actions (default: the checkpoint's)"
STEPS = "denoising steps in a chunk (default: the checkpoint's)"
TASK = "the instruction, for a policy that takes one"


class Paragraphs(argparse.HelpFormatter):
    """argparse would run a description's paragraphs together."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = partial(super()._fill_text, width=width, indent=indent)
        return "\n\n".join(map(fill, text.split("\n\n")))


def add_robot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the robot's YAML file, such as `dpa init` writes")
    parser.add_argument("--checkpoint", help="in place of the config's")


def add_variants(parser: argparse.ArgumentParser) -> None:
    """The lists whose combinations are compared."""
    add = partial(parser.add_argument, nargs="+", action="extend")
    add("--engines", metavar="NAME", help=f"{ENGINES} (default: auto, the fastest here)")
    add("--precision", dest="precisions", choices=PRECISIONS, help=PRECISION)
    add("--samplers", choices=ALL_SAMPLERS, help=SAMPLER)
    add("--steps", type=int, metavar="N", help=STEPS)


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these options that have a value."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def output_files(args: argparse.Namespace, **kinds: FileKind) -> dict[str, Path]:
    """The path of each of these options that was given. Ask before the work, so that no result is lost to one."""
    files: dict[str, Path] = {}
    for option, typed in given(args, *kinds).items():
        path = writable_file(typed, kinds[option])
        if path in files.values():
            raise InputError(f"two options would write {typed}; give each a file of its own")
        files[option] = path
    if "plot" in files and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib; pip install matplotlib")
    return files
