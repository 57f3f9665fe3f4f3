"""Compare a policy's actions with those of a recording, a LeRobot data set or a ROS 2 bag.

It needs no ROS and no robot. Every combination of --engines, --precision, --samplers and --steps is given the same
observations and noise. For the node's own recording, their defaults are what it ran with. It exits with 1 if a policy
gives NaN or infinity.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dpa_ros.cli import arguments
from dpa_ros.cli.outputs import PLOT_SUFFIXES, output_files
from dpa_ros.errors import InputError
from dpa_ros.util.signals import ending_as_ctrl_c

if TYPE_CHECKING:
    from dpa_ros.replay.source import SampleSource, SourceEpisode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT)
    add("source", metavar="SOURCE", help=arguments.SOURCE)
    add("--config", metavar="FILE", help=arguments.BAG_CONFIG)
    add("--episodes", nargs="+", action="extend", metavar="N", help="their numbers, such as 0 3 10-19 (default: all)")
    arguments.add_variants(parser)
    add("--device", default="auto", help=arguments.DEVICE)
    add("--threads", type=int, metavar="N", help="for the cpu engine (default: as many as PyTorch takes)")
    add("--seed", type=int, default=0, metavar="N", help="seeds the sampler's noise (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="save the results, with each episode's error")
    add("--plot", type=Path, metavar="FILE", help="draw the first episode's actions (.png, .svg, .pdf)")


@ending_as_ctrl_c()
def run(args: argparse.Namespace) -> int:
    files = output_files(args, {"json": (), "plot": PLOT_SUFFIXES})
    if args.seed < 0:
        raise InputError(f"--seed must be from 0 up, not {args.seed}")
    from dpa_ros.checkpoint import load_model
    from dpa_ros.checkpoint.fingerprint import fingerprint
    from dpa_ros.cli.replay_report import compare_and_report
    from dpa_ros.cli.replay_variants import load_variants
    from dpa_ros.replay.compare import Comparison
    from dpa_ros.replay.kinds import open_source

    model = load_model(args.checkpoint)
    identity = fingerprint(model)
    source = open_source(args.source, model.spec, args.config, identity)
    episodes = _chosen_episodes(source, args.episodes)
    variants = load_variants(model, identity, args, source.summary)
    return compare_and_report(Comparison(source, variants, args.seed), episodes, args, files)


def _chosen_episodes(source: SampleSource, words: Sequence[str] | None) -> list[SourceEpisode]:
    if not words:
        return list(source.episodes)
    chosen: dict[int, SourceEpisode] = {}
    for word in " ".join(words).replace(",", " ").split():
        if not (span := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)):
            raise InputError(f"--episodes takes numbers and ranges, such as 0 3 10-19, not {word!r}")
        found = {each.number: each for each in source.episodes if int(span[1]) <= each.number <= int(span[2] or word)}
        if not found:
            first, last = source.episodes[0].number, source.episodes[-1].number
            raise InputError(f"the {source.kind} has no episode {word}; its episodes run from {first} to {last}")
        chosen |= found
    return list(chosen.values())
