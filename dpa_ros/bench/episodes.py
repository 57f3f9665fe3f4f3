"""policy-eval: closed-loop PushT episodes on every engine, with the same seeds and noise."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial

import numpy as np

from dpa_ros.bench.models import seeded_observation
from dpa_ros.bench.report import Report
from dpa_ros.bench.suite import Case, Suite, add_speed_ups
from dpa_ros.bench.timing import TimingSummary, describe_hardware
from dpa_ros.config.pusht import match_inputs
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.pusht.evaluate.play import TimedEpisode, run_episodes
from dpa_ros.pusht.sim.score import summary_line
from dpa_ros.util.text import Column, Row, format_seconds, format_yes_no, progress_bar

COLUMNS = (
    Column("seed", "seed"),
    Column("engine", "engine"),
    Column("precision", "precision"),
    Column("score", "score", "{:.3f}".format),
    Column("success", "success", format_yes_no),
    Column("steps", "steps"),
    Column("median_seconds", "per chunk", format_seconds),
    Column("speed_up", "speed-up", "{:.1f}x".format),
)


def bench_episodes(suite: Suite) -> Report:
    report = Report("policy-eval", "PushT in closed loop", describe_hardware(suite.device), COLUMNS)
    [(name, model)] = suite.models()
    match_inputs(model.spec)  # refuses another robot's policy before any engine is built
    attempts = {each: suite.attempt(each, partial(_play, suite, model, each)) for each in suite.cases}
    played = {case: episodes for case, episodes in attempts.items() if episodes}
    for same_seed in zip(*played.values(), strict=True):
        rows = [_row(name, case, episode) for case, episode in zip(played, same_seed, strict=True)]
        add_speed_ups(rows)
        report.rows += rows
    for case, episodes in played.items():
        timing = TimingSummary.of(np.concatenate([episode.chunk_seconds for episode in episodes]))
        report.notes.append(
            f"{case}: {summary_line([episode.result for episode in episodes])}, "
            f"{format_seconds(timing.median)} per chunk (p99 {format_seconds(timing.p99)})"
        )
    if len(played) > 1:
        report.notes.append("Rounding sends single episodes apart. `dpa eval` compares engines over enough of them.")
    return report


def _play(suite: Suite, model: DiffusionPolicy, case: Case) -> list[TimedEpisode]:
    settings = suite.settings
    policy = suite.policy(
        model, case, sampler=settings.sampler, steps=settings.steps, seed=settings.seed, task=settings.task
    )
    policy.predict(seeded_observation(model.spec))  # the first chunk pays for loading kernels
    episodes = run_episodes(policy, range(settings.seed, settings.seed + settings.count))
    return list(progress_bar(iterable=episodes, desc=str(case), total=settings.count, leave=False, disable=None))


def _row(model: str, case: Case, episode: TimedEpisode) -> Row:
    median = TimingSummary.of(np.array(episode.chunk_seconds)).median
    return {"model": model, **case._asdict(), **asdict(episode.result), "median_seconds": median}
