"""What `dpa replay` prints for a recording alone: who made the motion, and why it stopped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict

from dpa_ros.replay.compare import Comparison
from dpa_ros.replay.summary import Moved, RecordingSummary, Run
from dpa_ros.util.table import Column, format_seconds, format_table
from dpa_ros.util.text import printable

_LISTED_STOPS = 20
_CHOICES = ("fingerprint", "engine", "device", "precision", "sampler", "steps")
_MOTION = (
    Column("name", "joint"),
    Column("asked_speed", "asked, a second", "{:.3g}".format),
    Column("sent_speed", "sent, a second", "{:.3g}".format),
    Column("share", "changed by the limits", "{:.0%}".format),
    Column("largest_change", "by up to", "{:.3g}".format),
    Column("largest_change_chunk", "in chunk"),
    Column("arm_error", "arm from sent", "{:.3g}".format),
)


def describe(summary: RecordingSummary, comparison: Comparison) -> str:
    parts = ["\n".join([*_verdicts(summary, comparison), *map(_describe_run, summary.runs)])]
    if summary.motion:
        rows = [asdict(moved) | {"share": moved.changed / moved.rows} for moved in summary.motion]
        parts += ["The policy's targets against what was sent, in the robot's units", format_table(_MOTION, rows)]
        parts.append(_blame(summary.motion))
    if shadowed := sum(run.shadow_chunks for run in summary.runs):
        parts.append(f"{shadowed} chunks were made in shadow mode. They were not sent, and count as if they had been.")
    parts.append("\n".join(_stops(summary)))
    return "\n\n".join(parts)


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


def _blame(motion: list[Moved]) -> str:
    worst = max(motion, key=lambda moved: moved.changed / moved.rows)
    if not worst.changed:
        return "The motion was the policy's: the limits changed none of its actions noticeably."
    return printable(
        f"The limits shaped the motion, most of all of {worst.name}: they changed {worst.changed} of its "
        f"{worst.rows} actions, by up to {worst.largest_change:.3g} in chunk {worst.largest_change_chunk}."
    )


def _stops(summary: RecordingSummary) -> Iterator[str]:
    if not summary.stops:
        yield "The recording has no stop."
    if (left_out := len(summary.stops) - _LISTED_STOPS) > 0:
        yield f"{left_out} earlier stops are not shown here; --json has them all."
    for stop in summary.stops[-_LISTED_STOPS:]:
        when = f"in episode {stop.episode}, before any chunk"
        if stop.time is not None:
            when = f"at {stop.time:.2f} s of episode {stop.episode}, after chunk {stop.after_chunk}"
        yield printable(f"Stopped {when} ({stop.cause}): {stop.sentence}")
    for gap in summary.gaps[-_LISTED_STOPS:]:
        yield printable(f"Warning: {gap}.")
