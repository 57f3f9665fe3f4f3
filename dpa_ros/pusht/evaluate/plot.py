"""Score and success against the time that a chunk takes: a line for each engine, precision and sampler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dpa_ros.pusht.evaluate.results import Summary
from dpa_ros.util.files import save_figure

_PANELS = (("score", "mean score", 1), ("success", "success (%)", 100))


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
