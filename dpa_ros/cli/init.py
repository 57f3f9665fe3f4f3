"""Write a commented config for running a checkpoint on your robot, and print what it needs of ros2_control.

From the training data set it takes the rate, the joints, their units and their speeds, and it measures how few
denoising steps will do. What the data cannot settle is left empty.
"""

from __future__ import annotations

import argparse
import logging
import textwrap
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from dpa_ros.cli import arguments
from dpa_ros.cli.hints import check_line
from dpa_ros.errors import DpaError, InputError
from dpa_ros.util.files import ROBOT_CONFIG, user_path, writable_file, written_aside

if TYPE_CHECKING:
    from dpa_ros.init.samplers import SamplerChoice
    from dpa_ros.model.diffusion_policy import DiffusionPolicy

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT)
    add("output", nargs="?", default="my_robot.yaml", metavar="OUT", help="a file (default: %(default)s); - prints it")
    add("--dataset", metavar="DIR", help=arguments.DATASET)
    add("--urdf", metavar="FILE", help="the robot's, for its limits and for units that are in percent of a range")
    add("--task", metavar="TEXT", help=arguments.TASK)
    add("--overwrite", action="store_true", help="replace a config that is there")


def run(args: argparse.Namespace) -> int:
    output = None if args.output == "-" else writable_file(args.output, ROBOT_CONFIG)
    if output and output.exists() and not args.overwrite:
        raise InputError(f"{output} is already there; name another file, or pass --overwrite")
    from dpa_ros.checkpoint import load_checkpoint
    from dpa_ros.checkpoint.download import HUB_SCHEME, is_hub_id
    from dpa_ros.config.fields import ReadOnce
    from dpa_ros.config.pusht import is_pusht, moves_in_pixels, pusht_wiring
    from dpa_ros.config.urdf import read_limits
    from dpa_ros.init.template import config_template, controllers_template
    from dpa_ros.policy import check_task
    from dpa_ros.replay.lerobot.training import find_demonstrations, take_frame_sizes

    urdf = "" if args.urdf is None else ReadOnce(user_path(args.urdf).absolute())
    if urdf:
        read_limits(urdf, [])  # a bad file should not wait for the checkpoint
    checkpoint = load_checkpoint(args.checkpoint)
    listed = checkpoint.model.spec.cameras  # as the node will load them
    take_frame_sizes(checkpoint, args.dataset)
    spec, shown = checkpoint.model.spec, find_demonstrations(checkpoint, args.dataset, with_motion=True)
    check_task(checkpoint.model, args.task, is_needed=False)
    if shown:
        shown = replace(shown, stale_cameras=tuple(camera.name for camera in listed if camera not in spec.cameras))
    path = user_path(args.checkpoint)
    source = str(path.absolute()) if args.checkpoint != "pusht" and path.exists() else args.checkpoint
    source = HUB_SCHEME + source if is_hub_id(source) else source
    has_joints = bool(shown and shown.joints)
    known = pusht_wiring(spec) if is_pusht(spec) and moves_in_pixels(spec) and not has_joints else {}
    sampler = _measured_sampler(checkpoint.model, shown.place) if shown else None
    text = config_template(source, spec, known, shown, urdf, sampler, args.task)
    needs = "" if known else f"It needs this in ros2_control's YAML:\n\n{controllers_template(spec, shown)}\n"
    if output is None:
        print(text, textwrap.indent(needs, "# "), sep="\n", end="")
        return 0
    with written_aside(output) as aside:
        aside.write_text(text, encoding="utf-8")
    work = "Fill in what is empty" + " and check each proposal" * has_joints
    print(f"Wrote {output}. {needs}\n{work}, then test it against the robot:\n  {check_line(str(output))}")
    return 0


def _measured_sampler(model: DiffusionPolicy, data_set: str) -> SamplerChoice | None:
    import numpy as np

    from dpa_ros.init.samplers import SAMPLES, faster_samplers, fastest_sampler
    from dpa_ros.policy import Policy
    from dpa_ros.replay.source import open_source, pick_samples

    if not faster_samplers(model.spec):
        return None
    logger.info("Measuring how few denoising steps will do; Ctrl-C skips that")
    of_policy = logging.getLogger("dpa_ros.policy")
    level = of_policy.level
    of_policy.setLevel(logging.ERROR)  # or each sampler would name its engine
    try:
        picked = pick_samples(open_source(data_set, model.spec), SAMPLES)
        if samples := [sample for sample in picked if np.isfinite(sample.actions).all()]:
            return fastest_sampler(model.spec, partial(Policy, model, True, "auto"), samples)
    except (DpaError, KeyboardInterrupt) as error:
        logger.warning("Proposing no sampler: %s", str(error) or "skipped")
    finally:
        of_policy.setLevel(level)
    return None
