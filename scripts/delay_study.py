"""Score and seam jump in real-time PushT, for each way of joining chunks, as inference gets slower.

python scripts/delay_study.py --episodes 200 --json delay.json --plot docs/delay.png
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from dpa_ros import Policy, load_policy
from dpa_ros.bench.report import Report
from dpa_ros.bench.timing import describe_hardware
from dpa_ros.cli.arguments import output_files
from dpa_ros.cli.main import run_command
from dpa_ros.config.settings import SEAMS
from dpa_ros.pusht.evaluate.delay_study import DelayedEpisode, play_delayed
from dpa_ros.util.files import BENCHMARK_JSON, PLOT, save_figure
from dpa_ros.util.text import Column

LABELS = {
    "guide": "hold, and guide the rest",
    "hold": "hold committed actions",
    "drop": "drop expired points",
    "replace": "naive replacement",
}
COLUMNS = [
    Column("delay_ms", "Delay (ms)"),
    Column("seam", "seam"),
    Column("score", "Score", "{:.3f}".format),
    Column("score_error", "+-", "{:.3f}".format),
    Column("success", "Success", "{:.0%}".format),
    Column("seam_jump", "Jump at a seam (px)", "{:.1f}".format),
    Column("other_jump", "Elsewhere (px)", "{:.1f}".format),
]


@cache
def policy_of(checkpoint: str, device: str) -> Policy:
    return load_policy(checkpoint, device=device, seed=0, threads=1)


def play(args: argparse.Namespace, case: tuple[int, str, int]) -> DelayedEpisode:
    delay_ms, seam, seed = case
    policy = policy_of(args.checkpoint, args.device)
    return play_delayed(policy, seed, delay_ms / 1000, seam=seam, replan_steps=args.replan_steps)


def summarise(episodes: list[DelayedEpisode]) -> dict[str, float]:
    scores = np.array([episode.result.score for episode in episodes])
    return {
        "score": scores.mean(),
        "score_error": scores.std() / np.sqrt(len(scores)),
        "success": np.mean([episode.result.success for episode in episodes]),
        "seam_jump": np.mean([jump for episode in episodes for jump in episode.seam_jumps]),
        "other_jump": np.mean([jump for episode in episodes for jump in episode.other_jumps]),
    }


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    scores, jumps = figure.subplots(1, 2)
    for seam, marker in zip(LABELS, "Dos^", strict=True):
        if own := [row for row in rows if row["seam"] == seam]:
            series = {key: [row[key] for row in own] for key in own[0]}
            scores.plot(series["delay_ms"], series["score"], marker=marker)
            jumps.plot(series["delay_ms"], series["seam_jump"], marker=marker, label=LABELS[seam])
    jumps.axhline(np.mean([row["other_jump"] for row in rows]), color="grey", linestyle=":", label="an ordinary step")
    scores.set(xlabel="added delay (ms)", ylabel="mean score")
    jumps.set(xlabel="added delay (ms)", ylabel="target's jump at a seam (px)", ylim=(0, None))
    jumps.legend(frameon=False)
    save_figure(figure, path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--checkpoint", default="pusht", help="a PushT policy (default: %(default)s)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)")
    add("--episodes", type=int, default=200, help="seeds from 0, the same in every case (default: %(default)s)")
    add("--delays", type=int, nargs="+", default=[0, 100, 200, 400], metavar="MS", help="added to inference")
    add("--seams", nargs="+", choices=SEAMS, default=SEAMS, help="ways of joining chunks (default: all)")
    add("--replan-steps", type=int, default=0, help="0 takes the checkpoint's action steps")
    add("--workers", type=int, default=os.cpu_count(), help="processes (default: one a core)")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--plot", type=Path, metavar="FILE", help="draw them")
    args = parser.parse_args()
    return run_command(lambda: run(args))


def run(args: argparse.Namespace) -> int:
    files = output_files(args, json=BENCHMARK_JSON, plot=PLOT)
    engine = policy_of(args.checkpoint, args.device).engine_name  # built once, before the workers start
    title = f"Real-time PushT: {args.checkpoint} on the {engine} engine, {args.episodes} episodes a row"
    report = Report("delay-study", title, describe_hardware(torch.device(args.device)), COLUMNS)
    cases = list(itertools.product(args.delays, args.seams, range(args.episodes)))
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        episodes = iter(tqdm(pool.map(partial(play, args), cases), total=len(cases), disable=None))
        for delay_ms, seam in itertools.product(args.delays, args.seams):
            summary = summarise(list(itertools.islice(episodes, args.episodes)))
            report.rows.append({"delay_ms": delay_ms, "seam": seam, **summary})
    print(report)
    if "json" in files:
        report.save_json(files["json"])
    if "plot" in files:
        plot(report.rows, files["plot"])
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
