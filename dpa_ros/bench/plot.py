"""A bar chart of `unet_bench`'s times: one panel for each set of rows that may be compared."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path

from dpa_ros.bench.report import Report, row_name
from dpa_ros.bench.suite import is_baseline
from dpa_ros.util.files import written_aside
from dpa_ros.util.text import Row, format_seconds

_OURS, _BASELINE = "#1f77b4", "#a6a6a6"


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [(title, list(rows)) for title, rows in groupby(report.rows, _panel_title)]
    figure = Figure(figsize=(8, 0.8 + 0.45 * len(panels) + 0.33 * len(report.rows)), layout="constrained")
    figure.suptitle(f"{report.title}, median\n{report.hardware}", fontsize=10)
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=[len(rows) for _, rows in panels])
    for (title, rows), axes in zip(panels, grid[:, 0], strict=True):
        rows.sort(key=lambda row: row["median_seconds"])
        names, times = list(map(row_name, rows)), [row["median_seconds"] for row in rows]
        bars = axes.barh(names, times, color=[_BASELINE if is_baseline(row["engine"]) else _OURS for row in rows])
        axes.bar_label(bars, [_label(row) for row in rows], padding=4, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
        axes.set(xticks=[], xlim=(0, 1.2 * max(times)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with written_aside(path) as aside:
        figure.savefig(aside, dpi=120)


def _panel_title(row: Row) -> str:
    detail = f"seed {row['seed']}" if "seed" in row else f"{row['steps']} {row['sampler']} steps"
    return f"{row['model']}, {detail}"


def _label(row: Row) -> str:
    return format_seconds(row["median_seconds"]) + (f"  ({row['speed_up']:.1f}x)" if "speed_up" in row else "")
