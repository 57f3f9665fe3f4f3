"""Runs the mode of `unet_bench` that the settings name."""

from __future__ import annotations

from dpa_ros.bench.latency import bench_latency
from dpa_ros.bench.report import Report
from dpa_ros.bench.settings import BenchSettings
from dpa_ros.bench.steps import bench_steps
from dpa_ros.bench.suite import Suite
from dpa_ros.engine.cuda.small_gpu import confined


def run_benchmark(settings: BenchSettings) -> Report:
    suite = Suite(settings)
    with confined(suite.device, settings.multiprocessors):
        if settings.mode == "policy-eval":
            # The other modes run on a robot that has none of the simulator's libraries.
            from dpa_ros.bench.episodes import bench_episodes

            report = bench_episodes(suite)
        else:
            report = bench_latency(suite) if settings.mode == "latency-eval" else bench_steps(suite)
    suite.explain_gaps(report)
    return report
