"""Runs the mode of `unet_bench` that the settings name."""

from __future__ import annotations

from dpa_ros.bench.episodes import bench_episodes
from dpa_ros.bench.latency import bench_latency
from dpa_ros.bench.lineup import Lineup
from dpa_ros.bench.report import Report
from dpa_ros.bench.settings import Settings
from dpa_ros.bench.steps import bench_steps

MODES = {"inference-eval": bench_steps, "latency-eval": bench_latency, "policy-eval": bench_episodes}


def run_benchmark(settings: Settings) -> Report:
    lineup = Lineup(settings)
    report = MODES[settings.mode](lineup)
    lineup.explain_gaps(report)
    return report
