"""How the pace of a motion is judged, and which limit leaves room for it."""

from __future__ import annotations

import math

import numpy as np

_SPAN_SECONDS = 0.1  # over less, noise would pass for speed
_HEADROOM = 1.25


def span_of(rows: int, period: float) -> int:
    """The number of periods over which to take differences."""
    return max(min(round(_SPAN_SECONDS / period), (rows - 1) // 2), 1)


def speeds_and_accelerations(rows: np.ndarray, span: int, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """Of positions (..., rows, joints), where `span` rows take `seconds`."""
    speeds = (rows[..., span:, :] - rows[..., :-span, :]) / seconds
    return speeds, (speeds[..., span:, :] - speeds[..., :-span, :]) / seconds


def limit_for(peak: float) -> float:
    """With headroom, and rounded up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(_HEADROOM * peak)) - 1)
    return float(f"{math.ceil(_HEADROOM * peak / unit - 1e-3) * unit:g}")
