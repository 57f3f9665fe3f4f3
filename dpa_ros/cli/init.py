"""Write a commented config for running a checkpoint on your robot."""

from __future__ import annotations

import argparse

from dpa_ros.cli import arguments
from dpa_ros.cli.hints import check_line
from dpa_ros.errors import InputError
from dpa_ros.util.files import user_path, writable_file, written_aside


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT)
    add("output", nargs="?", default="my_robot.yaml", metavar="OUT", help="a file (default: %(default)s); - prints it")
    add("--dataset", metavar="DIR", help=arguments.DATASET)
    add("--overwrite", action="store_true", help="replace the file if it is there")


def run(args: argparse.Namespace) -> int:
    output = None if args.output == "-" else writable_file(args.output)
    if output and output.exists() and not args.overwrite:
        raise InputError(f"{output} is already there; name another file, or pass --overwrite")
    from dpa_ros.checkpoint import load_checkpoint
    from dpa_ros.config.pusht import is_pusht, moves_in_pixels, pusht_wiring
    from dpa_ros.init.template import config_template
    from dpa_ros.replay.lerobot.training import find_demonstrations

    checkpoint = load_checkpoint(args.checkpoint)
    spec, shown = checkpoint.model.spec, find_demonstrations(checkpoint, args.dataset, with_motion=True)
    path = user_path(args.checkpoint)
    source = str(path.absolute()) if args.checkpoint != "pusht" and path.exists() else args.checkpoint
    has_joints = bool(shown and shown.joints)
    known = pusht_wiring(spec) if is_pusht(spec) and moves_in_pixels(spec) and not has_joints else {}
    text = config_template(source, spec, known, shown)
    if output is None:
        print(text, end="")
        return 0
    with written_aside(output) as aside:
        aside.write_text(text, encoding="utf-8")
    work = "Fill in what is empty" + " and check each proposal" * has_joints
    print(f"Wrote {output}. {work}, then test it against the robot:\n  {check_line(str(output))}")
    return 0
