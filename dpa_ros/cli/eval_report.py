"""Running `dpa eval`'s episodes, then printing and saving what was played."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from dpa_ros.bench.report import Report
from dpa_ros.bench.timing import describe_hardware
from dpa_ros.checkpoint import load_model
from dpa_ros.cli.main import memory_explained
from dpa_ros.pusht.evaluate.evaluation import Evaluation
from dpa_ros.pusht.evaluate.experiment import Experiment
from dpa_ros.pusht.evaluate.results import save_csv, save_grid, save_json, save_plot, summarise
from dpa_ros.pusht.sim.score import summary_line
from dpa_ros.util.text import Column, format_seconds, format_table

_VARIANT = (
    Column("engine", "engine"),
    Column("precision", "precision"),
    Column("sampler", "sampler"),
    Column("sampler_steps", "steps"),
)
_SCORES = (
    *_VARIANT,
    Column("episodes", "episodes"),
    Column("score", "mean score", lambda estimate: estimate.text(".3f")),
    Column("success", "success, %", lambda estimate: estimate.text(".1f", 100)),
    Column("chunk_seconds", "per chunk", format_seconds),
)
_DIFFERENCES = (
    *_VARIANT,
    Column("score_difference", "score difference", lambda estimate: estimate.text("+.3f")),
    Column("success_difference", "success difference, points", lambda estimate: estimate.text("+.1f", 100)),
)
_THROUGHPUT = (
    *_VARIANT,
    Column("setup_seconds", "set-up", format_seconds),
    Column("steps_per_second", "environment steps/s", "{:,.0f}".format),
    Column("real_time_factor", "real-time factor", "{:,.1f}x".format),
)


def evaluate_and_report(checkpoint: str, experiment: Experiment, files: Mapping[str, Path], *, restart: bool) -> int:
    evaluation = Evaluation(load_model(checkpoint), experiment, restart=restart)
    title = f"{checkpoint} on PushT, seeds {experiment.seeds[0]} to {experiment.seeds[-1]}"
    hardware = describe_hardware(evaluation.device)
    try:
        with memory_explained(f"use a --batch-size below {evaluation.slots}"):
            evaluation.run()
    finally:
        if evaluation.finished:
            _print_tables(evaluation, title, hardware)
            _save_episodes(evaluation, files, checkpoint, hardware)
        if 0 < evaluation.finished < evaluation.total:
            print(
                f"Stopped after {evaluation.finished} of {evaluation.total} episodes; the same command goes on. "
                "Successes end sooner, so an unfinished variant's figures are too high.",
                file=sys.stderr,
            )
    if "plot" in files:
        save_plot(files["plot"], summarise(evaluation.scored), f"{title}; {hardware}")
    if "video" in files:
        save_grid(files["video"], evaluation.scored[0].episodes.values())
    evaluation.journal.remove()  # only now, so that a file that failed costs no episodes
    return 0


def _print_tables(evaluation: Evaluation, title: str, hardware: str) -> None:
    summaries = summarise(evaluation.scored)
    started = [scored for scored in evaluation.scored if scored.episodes]
    parts = [str(Report("eval", f"{title}, with 95 % intervals", hardware, _SCORES, summaries))]
    if paired := [summary for summary in summaries if "score_difference" in summary]:
        parts += [f"Paired by seed, minus {started[0].variant}:", format_table(_DIFFERENCES, paired)]
    parts.append(format_table(_THROUGHPUT, summaries))
    lines = [
        f"{summary_line([played.result for played in scored.episodes.values()])}: {scored.variant}"
        for scored in started
    ]
    print(*parts, "\n".join(lines), sep="\n\n", flush=True)


def _save_episodes(evaluation: Evaluation, files: Mapping[str, Path], checkpoint: str, hardware: str) -> None:
    if "csv" in files:
        save_csv(files["csv"], evaluation.scored)
    if "json" in files:
        facts = {
            "checkpoint": checkpoint,
            "hardware": hardware,
            "complete": evaluation.finished == evaluation.total,
            "noise_seed": evaluation.experiment.noise_seed,
            "max_steps": evaluation.experiment.max_steps,
            "batch_size": evaluation.slots,
        }
        save_json(files["json"], evaluation.scored, facts)
