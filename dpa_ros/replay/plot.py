"""Predicted chunks over the recorded actions of one episode, and how the error grows along a chunk."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dpa_ros.replay.compare import Comparison
from dpa_ros.util.files import save_figure
from dpa_ros.util.text import printable

_MAX_JOINTS = 32
_MAX_NAME = 40


def save_plot(path: Path, comparison: Comparison, title: str) -> None:
    from matplotlib.figure import Figure

    names, trace = comparison.source.columns[:_MAX_JOINTS], comparison.trace
    across = 2 if len(names) < 8 else 3
    down = math.ceil(len(names) / across)
    figure = Figure(figsize=(5.5 * across, 2 * down + 3.2), layout="constrained")
    grid = figure.add_gridspec(down + 1, across, height_ratios=[*[1] * down, 1.3])
    cut = f", the first {len(names)} values of each action" * (len(names) < len(comparison.source.columns))
    heading = f"episode {comparison.traced_episode}, up to {trace[-1].times[-1]:.1f} s{cut}; a dot starts each chunk"
    figure.suptitle(f"{printable(title)}\n{heading}", fontsize=10, parse_math=False)

    times, recorded = _apart(chunk.times for chunk in trace), _apart(chunk.recorded for chunk in trace)
    starts = np.cumsum([0, *(len(chunk.times) + 1 for chunk in trace[:-1])]).tolist()
    predicted = [_apart(chunks) for chunks in zip(*(chunk.predicted for chunk in trace), strict=True)]
    widths = np.linspace(0.8, 2.4, len(predicted))[::-1]  # so that variants which agree all show
    for column, name in enumerate(names):
        axes = figure.add_subplot(grid[divmod(column, across)])
        axes.plot(times, recorded[:, column], "k.-", linewidth=2, markevery=starts)
        for actions, width in zip(predicted, widths, strict=True):
            axes.plot(times, actions[:, column], ".-", linewidth=width, markevery=starts)
        axes.set_title(printable(name)[:_MAX_NAME], fontsize=10, parse_math=False)
        axes.set_xlabel("seconds" if column >= len(names) - across else "")
        axes.grid(alpha=0.3)

    axes = figure.add_subplot(grid[down, :])
    axes.plot([], [], "k", linewidth=2, label="recorded")
    for variant in comparison.variants:
        axes.plot(100 * comparison.share_of_range(variant.from_recorded.by_row), ".-", label=str(variant))
    axes.plot(100 * comparison.share_of_range(comparison.holding_still.by_row), "k:", label="holding still")
    axes.axvspan(-0.5, comparison.spec.action_steps - 0.5, color="0.93", label="executed rows")
    axes.set(xlabel="row of the chunk, over all episodes", ylabel="mean error (% of range)", ylim=(0, None))
    axes.legend(fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.25), ncol=4)
    axes.grid(alpha=0.3)
    save_figure(figure, path)


def _apart(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """Joined by rows of NaN, at which a line breaks."""
    return np.concatenate([part for piece in pieces for part in (piece, np.full_like(piece[:1], np.nan))])
