"""A benchmark's results, as a table on the terminal, as JSON and as a bar chart."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from dpa_ros.bench.settings import is_baseline
from dpa_ros.util.files import save_figure, save_report
from dpa_ros.util.text import Column, Row, format_seconds, format_table, plain_cell

FORMAT_VERSION = 1
_OURS, _BASELINE = "#1f77b4", "#a6a6a6"


def row_name(row: Row) -> str:
    """Tells an engine's two precisions apart."""
    return f"{row['engine']} int8" if row.get("precision") == "int8" else row["engine"]


@dataclass
class Report:
    """Rows hold plain numbers in seconds and bytes; only the table rounds them."""

    benchmark: str
    title: str
    hardware: str
    columns: Sequence[Column]
    rows: list[Row] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # what holds for the whole run
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # any of these makes the command exit non-zero

    def __str__(self) -> str:
        remarks = [*self.notes, *(f"FAILED: {failure}" for failure in self.failures)]
        parts = [
            f"{self.title}\n{self.hardware}",
            format_table(self.columns, self.rows),
            "\n".join(map(plain_cell, remarks)),
        ]
        return "\n\n".join(filter(None, parts))

    def save_json(self, path: Path) -> None:
        # JSON has no NaN, which is the error of an engine that gives NaN.
        rows = json.loads(json.dumps(self.rows), parse_constant=lambda _: None)
        content = {
            "benchmark": self.benchmark,
            "hardware": self.hardware,
            **self.facts,
            "rows": rows,
            "notes": self.notes,
            "failures": self.failures,
        }
        save_report(path, FORMAT_VERSION, content)


def save_plot(report: Report, path: Path) -> None:
    """One panel for each set of rows that may be compared."""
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
    save_figure(figure, path)


def _panel_title(row: Row) -> str:
    detail = f"seed {row['seed']}" if "seed" in row else f"{row['steps']} {row['sampler']} steps"
    return ", ".join(filter(None, [row["model"], detail, row.get("encoding")]))


def _label(row: Row) -> str:
    return format_seconds(row["median_seconds"]) + (f"  ({row['speed_up']:.1f}x)" if "speed_up" in row else "")
