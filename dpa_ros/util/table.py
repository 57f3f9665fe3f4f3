"""The tables that commands print."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


def format_seconds(seconds: float) -> str:
    """Three or four digits, in the unit that suits."""
    unit, value = (
        ("s", seconds) if seconds >= 1 else ("ms", seconds * 1e3) if seconds >= 1e-3 else ("us", seconds * 1e6)
    )
    return f"{value:.{2 if value < 10 else 1}f} {unit}"


def format_megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def format_yes_no(value: bool) -> str:
    return "yes" if value else "no"


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    format: Callable[[Any], str] = str


def format_table(columns: Sequence[Column], rows: Sequence[Row]) -> str:
    """A Markdown table, aligned for a terminal. A value that a row lacks is a dash; a column of those is left out."""
    shown = [column for column in columns if any(row.get(column.key) is not None for row in rows)]
    texts = []
    for column in shown:
        values = [row.get(column.key) for row in rows]
        cells = [column.heading, *("-" if value is None else plain_cell(column.format(value)) for value in values)]
        width = max(3, *map(len, cells))
        is_text = any(isinstance(value, str) for value in values)
        cells.insert(1, "-" * width if is_text else "-" * (width - 1) + ":")
        texts.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*texts, strict=True))


def plain_cell(text: str) -> str:
    """A checkpoint's name must not end a cell or steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text).replace("|", r"\|")
