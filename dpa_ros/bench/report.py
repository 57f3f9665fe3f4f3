"""A benchmark's results, as a table on the terminal and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dpa_ros.util.files import written_aside
from dpa_ros.util.text import Column, Row, format_table, plain_cell

FORMAT_VERSION = 1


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
        rows = [
            {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in row.items()
            }
            for row in self.rows
        ]
        content = {
            "format_version": FORMAT_VERSION,
            "benchmark": self.benchmark,
            "hardware": self.hardware,
            **self.facts,
            "rows": rows,
            "notes": self.notes,
            "failures": self.failures,
        }
        with written_aside(path) as aside:
            aside.write_text(json.dumps(content, indent=2) + "\n")
