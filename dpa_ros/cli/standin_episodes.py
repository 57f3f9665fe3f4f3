"""Playing `dpa standin --env`'s episodes, then printing and saving what was played."""

from __future__ import annotations

import argparse
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

import yaml
from tqdm.contrib.logging import logging_redirect_tqdm

from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.download import require_explicit_hub
from dpa_ros.config.changes import capped_speeds
from dpa_ros.config.config_file import read_config
from dpa_ros.config.fields import parse
from dpa_ros.config.robot import make_robot_config
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import InputError
from dpa_ros.mock.environment import Environment
from dpa_ros.pusht.sim.score import summary_line
from dpa_ros.ros.mock.node import Behaviour
from dpa_ros.ros.mock.simulation import Outcome, open_simulation, simulated
from dpa_ros.util.files import save_report
from dpa_ros.util.intervals import success_rate
from dpa_ros.util.text import printable, progress_bar
from dpa_ros.util.video import open_video

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILMED_EPISODES = 10
_FILM_RATE = 10
_LOW_PACE = 0.8


def play_and_report(args: argparse.Namespace, behaviour: Behaviour, files: Mapping[str, Path]) -> int:
    changes = _changes(args)
    values = read_config(args.config) | {"record": ""} | changes  # a robot's recordings are of the robot
    values = simulated(values | (capped_speeds(values) if "max_speed" in changes else {}))
    settings = parse(NodeSettings, values)
    if settings.controllers:
        require_explicit_hub(settings.checkpoint)
    robot = make_robot_config(values, load_model(settings.checkpoint).spec)
    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        # Their advice is for an operator, and comes by the wall's clock. The report has the stops and the pace.
        for name in ("reporter", "listener"):
            (log := logging.getLogger(f"dpa_ros.ros.policy.{name}")).setLevel(logging.CRITICAL)
            stack.callback(log.setLevel, logging.NOTSET)
        environment = Environment(args.env, robot, args.max_steps, renders="video" in files)
        stack.enter_context(closing(environment))
        values["task"] = settings.task or (environment.task if robot.spec.text else "")
        simulation = stack.enter_context(open_simulation(values, robot, environment, behaviour, args.latency))
        stride = max(round(robot.settings.rate / _FILM_RATE), 1)
        film = "video" in files and stack.enter_context(open_video(files["video"], stride / robot.settings.rate))
        facts = {
            "environment": args.env,
            "config": args.config,
            "parameters": changes,
            "checkpoint": settings.checkpoint,
            "policy_seed": max(settings.seed, 0),
            "latency": args.latency,
            "max_steps": environment.max_steps,
        }
        stack.callback(_report, outcomes, args.episodes, facts, files.get("json"))  # at Ctrl-C too
        stack.enter_context(logging_redirect_tqdm())
        bar = stack.enter_context(
            progress_bar(total=args.episodes, unit="episode", leave=False, miniters=0, disable=None)
        )

        def on_step() -> None:
            bar.set_postfix_str(f"step {environment.steps}/{environment.max_steps}", refresh=False)
            bar.update(0)
            if film and len(outcomes) < _FILMED_EPISODES and (environment.steps % stride == 0 or environment.is_over):
                film(environment.picture())

        for seed in range(args.seed, args.seed + args.episodes):
            outcomes.append(simulation.play(seed, on_step))
            with bar.external_write_mode():
                print(printable(str(outcomes[-1])), flush=True)
            bar.update()
        if not environment.tells_success:
            logger.warning("%s never set info['is_success'], so no episode could succeed", args.env)
    return 0


def _changes(args: argparse.Namespace) -> dict[str, object]:
    changes: dict[str, object] = {}
    for text in args.param:
        name, sign, value = text.partition(":=")
        try:
            changes[name] = yaml.load(value, yaml.BaseLoader) if value.startswith("[") else value
        except yaml.YAMLError:
            sign = ""
        if not sign:
            raise InputError(f"-p takes NAME:=VALUE, such as speed:=0.5 or joints:=[a,b], not {text!r}")
    return changes | {name: value for name in ("checkpoint", "task") if (value := getattr(args, name))}


def _report(outcomes: Sequence[Outcome], wanted: int, facts: Mapping[str, Any], path: Path | None) -> None:
    if not outcomes:
        return
    success = success_rate([outcome.success for outcome in outcomes])
    times = [outcome.seconds for outcome in outcomes if outcome.success]
    stops = Counter(outcome.stop for outcome in outcomes if outcome.stop)
    print(f"{summary_line(outcomes)}\nsuccess with its 95 % interval: {success.text('.0f', 100)} %")
    if times:
        print(f"time to succeed: median {median(times):.1f} s, longest {max(times):.1f} s")
    if (slowest := min(outcomes, key=lambda outcome: outcome.pace)).pace < _LOW_PACE and slowest.slowdown:
        print(printable(f"the pace was as low as {slowest.pace:.2f}: {slowest.slowdown}"))
    if clamps := sum(outcome.clamps for outcome in outcomes):
        print(f"actions beyond a position limit: {clamps}")
    print("stops:", ", ".join(f"{cause} {count}" for cause, count in stops.most_common()) or "none", flush=True)
    if path:
        summary = {
            "episodes": len(outcomes),
            "success": success._asdict(),
            "mean_score": fmean(outcome.score for outcome in outcomes),
            "median_seconds": median(times) if times else None,
            "stops": stops,
        }
        played = {"complete": len(outcomes) == wanted, "summary": summary, "episodes": list(map(asdict, outcomes))}
        save_report(path, FORMAT_VERSION, {**facts, **played})
