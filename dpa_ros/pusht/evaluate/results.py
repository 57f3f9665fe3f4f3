"""An evaluation's results: a summary of each variant, the CSV and JSON files, the plot, and the video."""

from __future__ import annotations

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from dpa_ros.pusht.evaluate.evaluation import Scored
from dpa_ros.pusht.evaluate.experiment import Played
from dpa_ros.pusht.sim.drawing import draw_picture
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import CONTROL_PERIOD
from dpa_ros.util.files import save_figure, save_report, written_aside
from dpa_ros.util.intervals import Estimate, mean_score, score_difference, success_difference, success_rate
from dpa_ros.util.video import open_video

FORMAT_VERSION = 1
Summary = dict[str, Any]
_EPISODE_FIELDS = ("engine", "sampler", "sampler_steps", "seed", "score", "success", "steps", "precision")
_PANELS = (("score", "mean score", 1), ("success", "success (%)", 100))
_COLUMNS = 4
_TILE_SIZE = 256
_CLOSING_FRAMES = 10  # the last picture stays for a second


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


def save_plot(path: Path, summaries: Sequence[Summary], title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    lines: dict[str, list[Summary]] = defaultdict(list)
    for summary in sorted(summaries, key=lambda summary: summary["sampler_steps"]):
        lines[f"{summary['engine']} {summary['precision']}, {summary['sampler']}"].append(summary)
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(f"{title}\nlabels are step counts, and bars 95 % intervals", fontsize=10, parse_math=False)
    for axes, (key, label, unit) in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
        for name, points in lines.items():
            times = [1e3 * point["chunk_seconds"] for point in points]
            value, low, high = unit * np.array([point[key] for point in points]).T
            line = axes.errorbar(times, value, np.abs([value - low, high - value]), marker="o", capsize=3, label=name)
            style = {"xytext": (5, -12), "textcoords": "offset points", "color": line[0].get_color()}
            for point, x, y in zip(points, times, value, strict=True):
                axes.annotate(str(point["sampler_steps"]), (x, y), **style)
        axes.set(xscale="log", xlabel="time for a chunk (ms)", ylabel=label)
        axes.set_xlim(axes.get_xlim()[0] / 1.6, axes.get_xlim()[1] * 1.6)  # wide enough to hold a tick
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    save_figure(figure, path)


def best_and_worst(episodes: Iterable[Played]) -> list[list[Played]]:
    """Two rows with no episode in both, or one row if there is only one episode. A quicker success ranks higher."""
    ranked = sorted(episodes, key=lambda played: (-played.result.score, played.result.steps, played.result.seed))
    columns = min(_COLUMNS, len(ranked) // 2)
    return [ranked[:columns], ranked[-columns:]] if columns else [ranked]


def save_grid(path: Path, episodes: Iterable[Played]) -> None:
    rows = best_and_worst(episodes)
    films = [[_replay(played) for played in row] for row in rows]
    with open_video(path) as add:
        for _ in range(max(played.result.steps for played in chain(*rows)) + _CLOSING_FRAMES):
            add(np.vstack([np.hstack([next(film) for film in row]) for row in films]))


def _replay(played: Played) -> Iterator[np.ndarray]:
    """A picture for each step, then the last one for ever."""
    world, length = PushT(played.result.seed), played.chunks.shape[1]

    def picture(targets: np.ndarray | None) -> np.ndarray:
        return draw_picture(world.state, targets, f"seed {world.seed}  score {world.result.score:.2f}", _TILE_SIZE)

    for step in range(played.result.steps):
        targets = played.chunks[step // length, step % length :]
        yield picture(targets)
        world.step(targets[0])
    yield from repeat(picture(None))
