"""An evaluation's plot of score against latency, and its video of the best episodes above the worst."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from dpa_ros.pusht.evaluate.experiment import Played
from dpa_ros.pusht.evaluate.results import Summary
from dpa_ros.pusht.sim.drawing import draw_picture
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.util.files import save_figure
from dpa_ros.util.video import open_video

_PANELS = (("score", "mean score", 1), ("success", "success (%)", 100))
_COLUMNS = 4
_TILE_SIZE = 256
_CLOSING_FRAMES = 10  # the last picture stays for a second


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
