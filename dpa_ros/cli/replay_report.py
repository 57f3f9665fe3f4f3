"""Running `dpa replay`'s comparison, then printing and saving it."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from dpa_ros.bench.timing import describe_hardware
from dpa_ros.cli.replay_summary import describe
from dpa_ros.engine.select import resolve_device
from dpa_ros.errors import InputError
from dpa_ros.replay.compare import Comparison
from dpa_ros.replay.plot import save_plot
from dpa_ros.replay.results import Results, results, save_json
from dpa_ros.replay.source import SourceEpisode
from dpa_ros.util.table import Column, format_seconds, format_table
from dpa_ros.util.text import printable

_WORST_EPISODES = 3


def _size(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _percent(share: float) -> str:
    return f"{_size(100 * share)} %"


_JOINTS = (
    Column("name", "joint"),
    Column("recorded_range", "range", _size),
    Column("mean_error", "mean error", _size),
    Column("holding_still_error", "holding still", _size),
    Column("bias", "bias", "{:+.2g}".format),
    Column("largest_error", "largest", _size),
    Column("largest_episode", "in episode"),
    Column("largest_time", "at", "{:.2f} s".format),
    Column("largest_from_first", "largest from the first", _size),
)
_VARIANTS = (
    Column("engine", "engine"),
    Column("precision", "precision"),
    Column("sampler", "sampler"),
    Column("sampler_steps", "steps"),
    Column("error_share", "mean error", _percent),
    Column("from_first_share", "from the first", _percent),
    Column("chunk_seconds", "per chunk", format_seconds),
)


def compare_and_report(
    comparison: Comparison, episodes: Sequence[SourceEpisode], args: argparse.Namespace, files: Mapping[str, Path]
) -> int:
    """What was compared is reported even after Ctrl-C, or at a damaged file."""
    try:
        comparison.run(episodes)
    finally:
        if comparison.chunks:
            _report(comparison, args, files)
    if not comparison.chunks:
        cause = "NaN or infinity in every sample" if comparison.skipped else "no observation with actions after it"
        raise InputError(f"nothing was compared: the {comparison.source.kind} has {cause}; try other episodes")
    return int(any(variant.not_finite for variant in comparison.variants))


def _report(comparison: Comparison, args: argparse.Namespace, files: Mapping[str, Path]) -> None:
    found, hardware = results(comparison), describe_hardware(resolve_device(args.device))
    title = printable(f"{args.checkpoint} on the {found['kind']} {args.source}")
    episodes = len(comparison.variants[0].by_episode)
    parts = [
        f"{title}\n{found['chunks']} chunks of up to {found['action_steps']} actions at {found['rate']:g} Hz, "
        f"in {episodes} episode{'s' * (episodes != 1)}; {hardware}"
    ]
    for variant, own in zip(comparison.variants, found["variants"], strict=True):
        parts += [
            f"{variant}: predicted minus recorded, in the checkpoint's units",
            format_table(_JOINTS, own["joints"]),
        ]
    parts += ["Over all joints, as a share of each one's range", format_table(_VARIANTS, found["variants"])]
    parts.append("\n".join(_remarks(comparison, found)))
    if summary := comparison.source.summary:
        parts.append(describe(summary, comparison))
        found["recording"] = {("makers" if key == "runs" else key): value for key, value in asdict(summary).items()}
    print(*parts, sep="\n\n", flush=True)
    if "json" in files:
        save_json(files["json"], {"checkpoint": args.checkpoint, "source": args.source, "hardware": hardware, **found})
    if "plot" in files:
        save_plot(files["plot"], comparison, title)


def _remarks(comparison: Comparison, found: Results) -> Iterator[str]:
    if still := found["holding_still_share"]:
        yield f"Holding still at each chunk's first recorded action would be off by {_percent(still)}."
    scored = [episode for episode in found["variants"][0]["episodes"] if episode["error_share"]]
    if len(scored) > _WORST_EPISODES:
        worst = sorted(scored, key=lambda episode: -episode["error_share"])[:_WORST_EPISODES]
        listed = ", ".join(f"{episode['episode']} ({_percent(episode['error_share'])})" for episode in worst)
        yield f"The worst episodes for {comparison.variants[0]} are {listed}."
    for variant, own in zip(comparison.variants, found["variants"], strict=True):
        if variant.identical:
            yield f"{variant}: {variant.identical} of {found['chunks']} chunks are the recorded ones, bit for bit."
        if variant.not_finite:
            yield f"FAILED: {variant} gave NaN or infinity in {variant.not_finite} chunks; try `dpa verify`."
        elif still and own["error_share"] > still:
            yield f"Warning: {variant} is further from the recorded actions than holding still is."
    if found["skipped_chunks"]:
        yield f"Warning: {found['skipped_chunks']} chunks were left out, since the source has NaN or infinity there."
    if not found["complete"]:
        yield "Stopped early, so these figures are of a part only."
