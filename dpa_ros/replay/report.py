"""What `dpa replay` tells: a comparison as plain values, which are its JSON, those as text, and a plot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dpa_ros.replay.compare import ComparedPolicy, Comparison
from dpa_ros.replay.source import RecordingSummary, Run
from dpa_ros.util.files import save_figure
from dpa_ros.util.text import Column, format_seconds, format_table, printable

FORMAT_VERSION = 1
Results = dict[str, Any]
_WORST_EPISODES = 3
_LISTED = 20  # stops, and gaps
_CHOICES = ("fingerprint", "engine", "device", "precision", "sampler", "steps")
_MAX_JOINTS = 32
_MAX_NAME = 40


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


_MOTION = (
    Column("name", "joint"),
    Column("asked_speed", "asked, a second", "{:.3g}".format),
    Column("sent_speed", "sent, a second", "{:.3g}".format),
    Column("share", "changed by the limits", "{:.0%}".format),
    Column("largest_change", "by up to", "{:.3g}".format),
    Column("largest_change_chunk", "in chunk"),
    Column("arm_error", "arm from sent", "{:.3g}".format),
)


def results(comparison: Comparison) -> Results:
    """Errors are in the checkpoint's units, and shares are of the recorded actions' range."""
    gaps = comparison.source.gaps | (
        {"the source has NaN or infinity": comparison.skipped} if comparison.skipped else {}
    )
    found = {
        "kind": comparison.source.kind,
        "rate": comparison.source.rate,
        "seed": comparison.seed,
        "complete": comparison.has_ended and not gaps,
        "chunks": comparison.chunks,
        "skipped_chunks": sum(gaps.values()),
        "gaps": [{"reason": reason, "chunks": chunks or None} for reason, chunks in gaps.items()],
        "action_steps": comparison.spec.action_steps,
        "holding_still_share": _number(comparison.share_of_range(comparison.holding_still.mean)),
        "variants": [_variant(comparison, variant) for variant in comparison.variants],
    }
    if summary := comparison.source.summary:
        found["recording"] = {"makers" if key == "runs" else key: value for key, value in asdict(summary).items()}
    return found


def _variant(comparison: Comparison, variant: ComparedPolicy) -> Results:
    errors, sampler, share = variant.from_recorded, variant.policy.spec.sampler, comparison.share_of_range
    is_first = variant is comparison.variants[0]
    return {
        "engine": variant.policy.engine_name,
        "precision": variant.precision,
        "sampler": sampler.kind,
        "sampler_steps": sampler.steps,
        "chunk_seconds": variant.seconds / comparison.chunks,
        "identical_chunks": variant.identical,
        "not_finite_chunks": variant.not_finite,
        "error_share": _number(share(errors.mean)),
        "from_first_share": None if is_first else _number(share(variant.from_first.mean)),
        "error_share_by_row": list(map(_number, share(errors.by_row))),
        "joints": [
            {
                "name": name,
                "recorded_range": _number(comparison.high[column] - comparison.low[column]),
                "mean_error": _number(errors.mean[column]),
                "holding_still_error": _number(comparison.holding_still.mean[column]),
                "bias": _number(errors.bias[column]),
                "largest_error": _number(errors.largest[column]),
                "largest_episode": int(errors.largest_at[column, 0]),
                "largest_time": _number(errors.largest_at[column, 1]),
                "largest_from_first": None if is_first else _number(variant.from_first.largest[column]),
            }
            for column, name in enumerate(comparison.source.columns)
        ],
        "episodes": [
            {"episode": number, "error_share": _number(share(mean))} for number, mean in variant.by_episode.items()
        ],
    }


def _number(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def describe(comparison: Comparison, found: Results, title: str, hardware: str) -> str:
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
        parts += _describe_recording(summary, comparison)
    return "\n\n".join(filter(None, parts))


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
    for gap in found["gaps"][:_LISTED]:
        count = f"{gap['chunks']} chunks were left out: " if gap["chunks"] else ""
        yield printable(f"Warning: {count}{gap['reason']}.")
    if (more := len(found["gaps"]) - _LISTED) > 0:
        yield f"{more} more gaps are not shown here; --json has them all."
    if not found["complete"]:
        total = found["chunks"] + found["skipped_chunks"]
        share = f": {found['chunks']} of {total} chunks" * (comparison.has_ended and total > found["chunks"])
        yield f"{'These' if comparison.has_ended else 'Stopped early, so these'} figures are of a part only{share}."


def _describe_recording(summary: RecordingSummary, comparison: Comparison) -> Iterator[str]:
    yield "\n".join([*_verdicts(summary, comparison), *map(_describe_run, summary.runs)])
    if summary.motion:
        yield "The policy's waypoints against what was sent, in the robot's units"
        yield format_table(_MOTION, [asdict(moved) | {"share": moved.changed / moved.rows} for moved in summary.motion])
        worst = max(summary.motion, key=lambda moved: moved.changed / moved.rows)
        yield printable(
            f"The limits shaped the motion, most of all of {worst.name}: they changed {worst.changed} of its "
            f"{worst.rows} actions, by up to {worst.largest_change:.3g} in chunk {worst.largest_change_chunk}."
            if worst.changed
            else "The motion was the policy's: the commands kept to its path."
        )
    if seconds := sum(slowed.seconds for slowed in summary.slowed):
        reasons = (
            f"{each.seconds:.1f} s by {each.reason}, to a pace of {each.mean_pace:.2f}" for each in summary.slowed
        )
        share = f"{seconds / summary.running_seconds:.0%} of its {summary.running_seconds:.1f} s"
        yield printable(f"The run was slowed for {share}: {'; '.join(reasons)}.")
    if shadowed := sum(run.shadow_chunks for run in summary.runs):
        yield f"{shadowed} chunks were made in shadow mode. They were not sent, and count as if they had been."
    yield "\n".join(_stops(summary))


def _verdicts(summary: RecordingSummary, comparison: Comparison) -> Iterator[str]:
    """Why bits differ that the user may have expected to be the same."""
    recorded = [run.provenance for run in summary.runs if run.is_replayed and run.provenance]
    for variant in comparison.variants:
        if recorded and variant.identical < comparison.chunks:
            own = asdict(variant.policy._provenance)
            differing = {name for made in recorded for name, value in asdict(made).items() if value != own[name]}
            others = ["checkpoint" if name == "fingerprint" else name for name in _CHOICES if name in differing]
            cause = f"changed: {', '.join(others)}" if others else "is this another processor, GPU or torch?"
            count = comparison.chunks - variant.identical
            yield f"{variant}: {count} of {comparison.chunks} chunks differ from the recorded ones ({cause})"


def _describe_run(run: Run) -> str:
    how = ""
    if made := run.provenance:
        where = ", ".join(filter(None, [made.weights, f"fingerprint {made.fingerprint}"]))
        how = f" ({where}) on {made.engine}{' in int8' * (made.precision == 'int8')}, {made.sampler} {made.steps}"
    return printable(
        f"{run.chunks} chunks{'' if run.is_replayed else ', which were not replayed,'} were made by "
        f"{run.checkpoint}{how}. The slowest took {format_seconds(run.longest_predict)}, "
        f"and {format_seconds(run.longest_latency)} from stamp to command."
    )


def _stops(summary: RecordingSummary) -> Iterator[str]:
    if not summary.stops:
        yield "The recording has no stop."
    if (left_out := len(summary.stops) - _LISTED) > 0:
        yield f"{left_out} earlier stops are not shown here; --json has them all."
    for stop in summary.stops[-_LISTED:]:
        when = f"in episode {stop.episode}, before any chunk"
        if stop.time is not None:
            when = f"at {stop.time:.2f} s of episode {stop.episode}, after chunk {stop.after_chunk}"
        yield printable(f"Stopped {when} ({stop.cause}): {stop.sentence}")


def save_plot(path: Path, comparison: Comparison, title: str) -> None:
    """Predicted chunks over the recorded actions of one episode, and how the error grows along a chunk."""
    from matplotlib.figure import Figure

    names, trace = comparison.source.columns[:_MAX_JOINTS], comparison.trace
    across = 2 if len(names) < 8 else 3
    down = math.ceil(len(names) / across)
    figure = Figure(figsize=(5.5 * across, 2 * down + 3.2), layout="constrained")
    grid = figure.add_gridspec(down + 1, across, height_ratios=[*[1] * down, 1.3])
    cut = f", the first {len(names)} values of each action" * (len(names) < len(comparison.source.columns))
    heading = f"episode {comparison.traced_episode}, up to {trace[-1].times[-1]:.1f} s{cut}; a dot starts each chunk"
    figure.suptitle(f"{printable(title)}\n{heading}", fontsize=10, parse_math=False)

    times, recorded = _apart(chunk.times for chunk in trace), _apart(chunk.recorded for chunk in trace)
    starts = np.cumsum([0, *(len(chunk.times) + 1 for chunk in trace[:-1])]).tolist()
    predicted = [_apart(chunks) for chunks in zip(*(chunk.predicted for chunk in trace), strict=True)]
    widths = np.linspace(0.8, 2.4, len(predicted))[::-1]  # so that variants which agree all show
    for column, name in enumerate(names):
        axes = figure.add_subplot(grid[divmod(column, across)])
        axes.plot(times, recorded[:, column], "k.-", linewidth=2, markevery=starts)
        for actions, width in zip(predicted, widths, strict=True):
            axes.plot(times, actions[:, column], ".-", linewidth=width, markevery=starts)
        axes.set_title(printable(name)[:_MAX_NAME], fontsize=10, parse_math=False)
        axes.set_xlabel("seconds" if column >= len(names) - across else "")
        axes.grid(alpha=0.3)

    axes = figure.add_subplot(grid[down, :])
    axes.plot([], [], "k", linewidth=2, label="recorded")
    for variant in comparison.variants:
        axes.plot(100 * comparison.share_of_range(variant.from_recorded.by_row), ".-", label=str(variant))
    axes.plot(100 * comparison.share_of_range(comparison.holding_still.by_row), "k:", label="holding still")
    axes.axvspan(-0.5, comparison.spec.action_steps - 0.5, color="0.93", label="executed rows")
    axes.set(xlabel="row of the chunk, over all episodes", ylabel="mean error (% of range)", ylim=(0, None))
    axes.legend(fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.25), ncol=4)
    axes.grid(alpha=0.3)
    save_figure(figure, path)


def _apart(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """Joined by rows of NaN, at which a line breaks."""
    return np.concatenate([part for piece in pieces for part in (piece, np.full_like(piece[:1], np.nan))])
