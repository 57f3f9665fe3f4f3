"""Compare a policy's actions with those of a recording, a LeRobot data set or a ROS 2 bag.

It needs no ROS and no robot. Every combination of --engines, --precision, --samplers and --steps is given the same
observations and noise. For the node's own recording, their defaults are what it ran with. It exits with 1 if a policy
gives NaN or infinity.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpa_ros.cli import arguments
from dpa_ros.errors import EngineUnavailableError, InputError
from dpa_ros.util.files import PLOT, REPLAY_JSON, save_report
from dpa_ros.util.signals import ending_as_ctrl_c
from dpa_ros.util.text import printable

if TYPE_CHECKING:
    from dpa_ros.model.diffusion_policy import DiffusionPolicy
    from dpa_ros.replay.compare import ComparedPolicy, Comparison
    from dpa_ros.replay.source import RecordingSummary, SampleSource, SourceEpisode

logger = logging.getLogger(__name__)

MAX_VARIANTS = 16  # each holds its own weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT)
    add("source", metavar="SOURCE", help=arguments.SOURCE)
    add("--config", metavar="FILE", help=arguments.BAG_CONFIG)
    add("--episodes", nargs="+", action="extend", metavar="N", help="their numbers, such as 0 3 10-19 (default: all)")
    add("--task", help=f"{arguments.TASK} (default: the one that the source has)")
    arguments.add_variants(parser)
    add("--device", default="auto", help=arguments.DEVICE)
    add("--threads", type=int, metavar="N", help="for the cpu engine (default: as many as PyTorch takes)")
    add("--seed", type=int, default=0, metavar="N", help="seeds the sampler's noise (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="save the results, with each episode's error")
    add("--plot", type=Path, metavar="FILE", help="draw the first episode's actions (.png, .svg, .pdf)")


@ending_as_ctrl_c()
def run(args: argparse.Namespace) -> int:
    files = arguments.output_files(args, json=REPLAY_JSON, plot=PLOT)
    if args.seed < 0:
        raise InputError(f"--seed must be from 0 up, not {args.seed}")
    from dpa_ros.checkpoint import load_checkpoint
    from dpa_ros.checkpoint.fingerprint import fingerprint
    from dpa_ros.replay.compare import Comparison
    from dpa_ros.replay.lerobot.training import take_frame_sizes
    from dpa_ros.replay.source import open_source

    take_frame_sizes(checkpoint := load_checkpoint(args.checkpoint), args.source)
    model = checkpoint.model
    identity = fingerprint(model)
    source = open_source(args.source, model.spec, args.config, identity)
    episodes = _chosen_episodes(source, args.episodes)
    comparison = Comparison(source, _load_variants(model, identity, args, source.summary), args.seed, args.task)
    try:
        comparison.run(episodes)
    finally:  # what was compared is reported even after Ctrl-C, or at a damaged file
        if comparison.chunks:
            _report(comparison, args, files)
    if not comparison.chunks:
        cause = "NaN or infinity in every sample" if comparison.skipped else "no observation with actions after it"
        raise InputError(f"nothing was compared: the {source.kind} has {cause}; try other episodes")
    return int(any(variant.not_finite for variant in comparison.variants))


def _report(comparison: Comparison, args: argparse.Namespace, files: Mapping[str, Path]) -> None:
    from dpa_ros.bench.timing import describe_hardware
    from dpa_ros.engine.select import resolve_device
    from dpa_ros.replay.report import FORMAT_VERSION, describe, results, save_plot

    found, hardware = results(comparison), describe_hardware(resolve_device(args.device))
    title = printable(f"{args.checkpoint} on the {found['kind']} {args.source}")
    print(describe(comparison, found, title, hardware), flush=True)
    if "json" in files:
        head = {"checkpoint": args.checkpoint, "source": args.source, "hardware": hardware}
        save_report(files["json"], FORMAT_VERSION, head | found)
    if "plot" in files:
        save_plot(files["plot"], comparison, title)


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


def _load_variants(
    model: DiffusionPolicy, fingerprint: str, args: argparse.Namespace, summary: RecordingSummary | None
) -> list[ComparedPolicy]:
    """What the command line leaves open is as it was in the recording, if the source is one."""
    import torch

    from dpa_ros.engine.select import INT8_ENGINES

    run = next(run for run in summary.runs if run.is_replayed) if summary else None
    if run is None or (made := run.provenance) is None:
        return _load(model, args, args.engines, args.device)
    sampling = made if made.fingerprint == fingerprint else run
    args = argparse.Namespace(**vars(args))
    precision = made.precision if set(args.engines or ()) <= {"auto", *INT8_ENGINES} else "fp16"
    args.precisions, args.threads = args.precisions or [precision], args.threads or made.threads
    args.samplers, args.steps = args.samplers or [sampling.sampler or None], args.steps or [sampling.steps or None]
    if made.engine == "eager":  # whose order of summing goes by its threads
        torch.set_num_threads(made.threads)
    if args.engines in (None, [made.engine]):
        device = "cpu" if args.device == "auto" and made.device == "cpu" else args.device
        try:
            return _load(model, args, [made.engine], device)
        except EngineUnavailableError as error:
            if args.engines:
                raise
            logger.warning("The recording's engine is not used, so the bits may differ: %s", error)
    return _load(model, args, args.engines, args.device)


def _load(
    model: DiffusionPolicy, args: argparse.Namespace, engines: list[str] | None, device: str
) -> list[ComparedPolicy]:
    from dpa_ros.policy import Policy
    from dpa_ros.replay.compare import ComparedPolicy

    lists = engines or ["auto"], args.precisions or ["fp16"], args.samplers or [None], args.steps or [None]
    combinations: list[tuple[Any, ...]] = list(itertools.product(*map(dict.fromkeys, lists)))
    if len(combinations) > MAX_VARIANTS:
        raise InputError(f"that makes {len(combinations)} combinations; compare at most {MAX_VARIANTS} at once")
    variants = []
    for engine, precision, sampler, steps in combinations:
        named = None if engine == "auto" else engine
        policy = Policy(model, True, device, sampler, steps, engine=named, threads=args.threads, precision=precision)
        variants.append(ComparedPolicy(policy))
    return variants
