"""What commands show in a terminal: other people's text made harmless, tables and progress bars."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

Row = dict[str, Any]
_SECONDS_BETWEEN_LOGGED_BARS = 15


def printable(text: str) -> str:
    """With escapes for whatever could drive the terminal or break the line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def progress_bar(**options: Any) -> tqdm:
    """A tqdm bar, redrawn seldom where it goes to a log and not to a terminal."""
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(mininterval=interval, maxinterval=2 * _SECONDS_BETWEEN_LOGGED_BARS, dynamic_ncols=True, **options)


def format_seconds(seconds: float) -> str:
    """Three or four digits, in the unit that suits."""
    unit, scale = ("s", 1) if abs(seconds) >= 1 else ("ms", 1e3) if abs(seconds) >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{2 if abs(seconds) * scale < 10 else 1}f} {unit}"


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
