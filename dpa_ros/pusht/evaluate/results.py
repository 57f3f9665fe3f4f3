"""An evaluation's results: a summary of each variant, and the CSV and JSON files."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dpa_ros.pusht.evaluate.evaluation import Scored
from dpa_ros.pusht.sim.score import CONTROL_PERIOD
from dpa_ros.util.files import save_report, written_aside
from dpa_ros.util.intervals import Estimate, mean_score, score_difference, success_difference, success_rate

FORMAT_VERSION = 1
Summary = dict[str, Any]
_EPISODE_FIELDS = ("engine", "sampler", "sampler_steps", "seed", "score", "success", "steps", "precision")


def summarise(variants: Sequence[Scored]) -> list[Summary]:
    """One for each variant that has played. Differences are from the first, over the seeds that both have."""
    started = [scored for scored in variants if scored.episodes]
    summaries = []
    for scored in started:
        seeds = sorted(scored.episodes)
        summary = _names(scored) | {
            "episodes": len(seeds),
            "score": mean_score(_column(scored, seeds, "score")),
            "success": success_rate(_column(scored, seeds, "success")),
            "chunk_seconds": scored.chunk_seconds,
            "setup_seconds": scored.setup_seconds,
        }
        if scored.steps_played:
            rate = scored.steps_played / scored.play_seconds
            summary |= {"steps_per_second": rate, "real_time_factor": rate * CONTROL_PERIOD}
        if scored is not started[0] and (shared := [seed for seed in seeds if seed in started[0].episodes]):
            for name, difference in (("score", score_difference), ("success", success_difference)):
                ours, baseline = _column(scored, shared, name), _column(started[0], shared, name)
                summary[f"{name}_difference"] = difference(ours, baseline)
        summaries.append(summary)
    return summaries


def save_csv(path: Path, variants: Sequence[Scored]) -> None:
    with written_aside(path) as aside, aside.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _EPISODE_FIELDS)
        writer.writeheader()
        writer.writerows(row | {"success": int(row["success"])} for row in _episode_rows(variants))


def save_json(path: Path, variants: Sequence[Scored], facts: Mapping[str, object]) -> None:
    summaries = [
        {name: value._asdict() if isinstance(value, Estimate) else value for name, value in summary.items()}
        for summary in summarise(variants)
    ]
    save_report(path, FORMAT_VERSION, {**facts, "summary": summaries, "episodes": _episode_rows(variants)})


def _names(scored: Scored) -> dict[str, Any]:
    variant = scored.variant
    return {
        "engine": variant.engine,
        "precision": "fp32" if variant.engine == "eager" else variant.precision,
        "sampler": variant.sampler,
        "sampler_steps": variant.steps,
    }


def _column(scored: Scored, seeds: Sequence[int], name: str) -> list[Any]:
    return [getattr(scored.episodes[seed].result, name) for seed in seeds]


def _episode_rows(variants: Sequence[Scored]) -> list[dict[str, Any]]:
    return [
        _names(scored) | asdict(scored.episodes[seed].result) for scored in variants for seed in sorted(scored.episodes)
    ]
