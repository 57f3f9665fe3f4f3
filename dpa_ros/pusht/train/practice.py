"""Practice: a policy plays each of many new starts several times, and its best tries become demonstrations."""

from __future__ import annotations

import threading
from contextlib import closing
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.pusht.evaluate.experiment import Played
from dpa_ros.pusht.evaluate.play import Batched, play
from dpa_ros.pusht.evaluate.rollout import Workers
from dpa_ros.pusht.pool import Pool, default_count
from dpa_ros.pusht.sim.score import MAX_STEPS, SUCCESS_COVERAGE
from dpa_ros.pusht.train.demos import Demos
from dpa_ros.pusht.train.hindsight import NEAR_COVERAGE, lesson
from dpa_ros.util.text import progress_bar

TRIES = 4
_ENDING_STEPS = 32  # about one approach and push; what came before it is often fumbling
_FIRST_SEED = 2**62 + 2**32  # beyond every seed that `dpa eval` takes
_SLOTS = {"cpu": 16, "cuda": 1024}


class Practice(NamedTuple):
    lessons: Demos
    success_rate: float  # of all tries, on starts that no training has seen


def practise(
    model: DiffusionPolicy, starts: int, seed: int, device: torch.device, stop: threading.Event
) -> Practice | None:
    """None if `stop` was set."""
    first = _FIRST_SEED + int(np.random.default_rng(seed).integers(2**61))
    slots, spec = min(starts, _SLOTS[device.type]), model.spec
    actor = Batched(model, spec, slots, device)
    count, tries = min(default_count(), slots), []
    with (
        closing(Workers(spec, MAX_STEPS, count)) as workers,
        progress_bar(total=TRIES * starts, desc="Playing", unit="episode", smoothing=0) as bar,
    ):
        for noise_seed in range(TRIES):
            for played in play(actor, workers, spec, range(first, first + starts), slots, noise_seed):
                if stop.is_set():
                    return None
                tries.append(played)
                bar.update()
    with closing(Pool(lesson, count)) as pool:
        lessons = Demos.joined(list(pool.map(_worth_learning(tries))))
    return Practice(lessons, fmean(played.result.success for played in tries))


def _worth_learning(tries: list[Played]) -> list[tuple[Played, int]]:
    """With the steps to keep of each: all of a start's quickest success, and the ending of any other that came near."""
    slowest_first = sorted(tries, key=lambda played: -played.result.steps)
    quickest = {played.result.seed: played for played in slowest_first if played.result.success}
    return [
        (played, MAX_STEPS if played is quickest.get(played.result.seed) else _ENDING_STEPS)
        for played in tries
        if played.result.score > NEAR_COVERAGE / SUCCESS_COVERAGE
    ]
