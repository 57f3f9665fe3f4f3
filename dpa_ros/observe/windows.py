"""Which steps make up a window: the one rule that training, evaluation and replay share."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def observation_window(newest: ArrayLike, length: int, *, first: ArrayLike = 0, stride: int = 1) -> np.ndarray:
    """The `length` steps that end at `newest`, oldest first; the episode's `first` step stands in for earlier ones.

    Steps are whole numbers: row indices, or stamps in nanoseconds with the control period as `stride`.
    `newest` and `first` may be arrays (N,), which gives (N, length), so that `data[window]` is one gather.
    """
    steps = np.asarray(newest, np.int64)[..., None] + stride * np.arange(1 - length, 1, dtype=np.int64)
    return np.maximum(steps, np.asarray(first, np.int64)[..., None])


def action_window(start: ArrayLike, length: int, *, first: ArrayLike, last: ArrayLike) -> np.ndarray:
    """The `length` steps from `start` on, with the episode's `first` and `last` steps repeated beyond its ends."""
    steps = observation_window(np.asarray(start) + length - 1, length, first=first)
    return np.minimum(steps, np.asarray(last, np.int64)[..., None])
