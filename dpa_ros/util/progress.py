"""The progress bar of long commands."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LOGGED_BARS = 15


def progress_bar(**options: Any) -> tqdm:
    """A tqdm bar, redrawn seldom where it goes to a log and not to a terminal."""
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(mininterval=interval, maxinterval=2 * _SECONDS_BETWEEN_LOGGED_BARS, dynamic_ncols=True, **options)
