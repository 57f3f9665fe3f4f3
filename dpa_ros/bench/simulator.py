"""`dpa eval --speed`: the simulator beside gym-pusht, and the windows' one gather beside a loop over samples."""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dpa_ros.bench.report import Report
from dpa_ros.bench.timing import describe_hardware, time_calls
from dpa_ros.errors import DpaError
from dpa_ros.observe.windows import observation_window
from dpa_ros.pusht.sim.drawing import draw_image
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import CONTROL_PERIOD, MAX_STEPS
from dpa_ros.util.text import Column, Row, format_seconds, format_table

Step = Callable[[np.ndarray], object]
Simulator = Callable[[int, bool], Step]  # starts an episode from a seed, with or without rendering

_EPISODES = 10
_WINDOW_EPISODES, _WINDOW_EPISODE_STEPS, _WINDOW_LENGTH = 206, 125, 2  # the size of the demonstrations
_SPEED_UP = Column("speed_up", "speed-up", "{:.1f}x".format)
_SIMULATOR_COLUMNS = (
    Column("simulator", "simulator"),
    Column("rendering", "rendering", lambda rendering: "96x96" if rendering else "none"),
    Column("setup_seconds", "set-up", format_seconds),
    Column("step_seconds", "per step", format_seconds),
    Column("steps_per_second", "steps/s", "{:,.0f}".format),
    Column("real_time_factor", "real-time factor", "{:,.0f}x".format),
    _SPEED_UP,
)
_WINDOW_COLUMNS = (Column("method", "windows"), Column("seconds", "time", format_seconds), _SPEED_UP)


def report_speed(json_file: Path | None) -> None:
    title = f"One PushT environment: the median of {_EPISODES} episodes of {MAX_STEPS} steps"
    report = Report("simulator", title, describe_hardware(torch.device("cpu")), _SIMULATOR_COLUMNS)
    simulators: dict[str, Simulator] = {"dpa_ros": _start_ours}
    try:
        _start_gym(0, True)
        simulators["gym-pusht"] = _start_gym
    except (ImportError, AttributeError) as error:  # the second is gym-pusht on pymunk 7
        report.notes.append(f"gym-pusht was not timed ({error}); pip install gym-pusht 'pymunk<7'")
    for rendering in (True, False):
        report.rows += _time_simulators(simulators, rendering)
    report.facts["windows"] = _time_windows()
    print(report, end="\n\n")
    print(f"The {_WINDOW_LENGTH}-step state windows of {_WINDOW_EPISODES * _WINDOW_EPISODE_STEPS:,} samples\n")
    print(format_table(_WINDOW_COLUMNS, report.facts["windows"]))
    if json_file:
        report.save_json(json_file)


def _start_ours(seed: int, rendering: bool) -> Step:
    world = PushT(seed)

    def observe() -> np.ndarray:
        return draw_image(world.state) if rendering else world.state

    def step(target: np.ndarray) -> np.ndarray:
        world.step(target)
        return observe()

    observe()  # gym-pusht's reset observes too
    return step


def _start_gym(seed: int, rendering: bool) -> Step:
    environment = importlib.import_module("gym_pusht.envs").PushTEnv("pixels_agent_pos" if rendering else "state")
    environment.reset(seed=seed)
    return environment.step


def _shoves(seed: int) -> np.ndarray:
    """Targets that wander about the block, so that contacts and the coverage have work to do."""
    world, random, targets = PushT(seed), np.random.default_rng(seed), []
    for _ in range(MAX_STEPS):
        targets.append(np.clip(world.state[2:4] + random.normal(0, 60, 2), 50, 462))
        world.step(targets[-1])
    return np.array(targets)


def _time_simulators(simulators: dict[str, Simulator], rendering: bool) -> list[Row]:
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in simulators}
    for seed in range(_EPISODES):
        targets = _shoves(seed)
        for name, start_episode in simulators.items():  # in turns, so that a busy moment hits both
            start = time.perf_counter()
            step = start_episode(seed, rendering)
            ready = time.perf_counter()
            for target in targets:
                step(target)
            times[name].append((ready - start, (time.perf_counter() - ready) / len(targets)))
    rows: list[Row] = []
    for name, pairs in times.items():
        setup, seconds = map(statistics.median, zip(*pairs, strict=True))
        rates = {"steps_per_second": 1 / seconds, "real_time_factor": CONTROL_PERIOD / seconds}
        rows.append(
            {"simulator": name, "rendering": rendering, "setup_seconds": setup, "step_seconds": seconds} | rates
        )
    if len(rows) > 1:
        rows[0]["speed_up"] = rows[1]["step_seconds"] / rows[0]["step_seconds"]
    return rows


def _time_windows() -> list[Row]:
    steps = np.arange(_WINDOW_EPISODES * _WINDOW_EPISODE_STEPS)
    first = steps - steps % _WINDOW_EPISODE_STEPS
    states = np.random.default_rng(0).standard_normal((len(steps), 5), np.float32)
    gather, loop = (partial(method, states, first) for method in (_gather_windows, _loop_over_windows))
    if not np.array_equal(gather(), loop()):
        raise DpaError("the gather and the loop gave different windows, so their times say nothing")
    fast, slow = (time_calls(method, 7).median for method in (gather, loop))
    return [
        {"method": "one gather", "seconds": fast, "speed_up": slow / fast},
        {"method": "a loop over samples", "seconds": slow},
    ]


def _gather_windows(states: np.ndarray, first: np.ndarray) -> np.ndarray:
    return states[observation_window(np.arange(len(states)), _WINDOW_LENGTH, first=first)]


def _loop_over_windows(states: np.ndarray, first: np.ndarray) -> np.ndarray:
    windows = np.empty((len(states), _WINDOW_LENGTH, states.shape[1]), states.dtype)
    for step, start in enumerate(first.tolist()):
        for row in range(_WINDOW_LENGTH):
            windows[step, row] = states[max(step - _WINDOW_LENGTH + 1 + row, start)]
    return windows
