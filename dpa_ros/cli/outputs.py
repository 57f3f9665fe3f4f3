"""The files that a long command is asked to save, checked before it starts so that no result is lost to them."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from dpa_ros.errors import InputError
from dpa_ros.util.files import writable_file

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def output_files(args: argparse.Namespace, suffixes: Mapping[str, Sequence[str]]) -> dict[str, Path]:
    """The path of each option in `suffixes` that was given. An option with no suffixes takes any name."""
    files: dict[str, Path] = {}
    for option, allowed in suffixes.items():
        if (given := getattr(args, option)) is None:
            continue
        path = writable_file(given, allowed)
        if path in files.values():
            raise InputError(f"two options would write {given}; give each a file of its own")
        files[option] = path
    if "plot" in files and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib; pip install matplotlib")
    return files
