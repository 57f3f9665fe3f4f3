"""Improving a trained policy in rounds: it practises, and then trains on its own best tries and the demonstrations."""

from __future__ import annotations

import gc
import json
import logging
import threading
import time
import zipfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from dpa_ros.checkpoint import load_checkpoint, load_model
from dpa_ros.checkpoint.fingerprint import fingerprint
from dpa_ros.checkpoint.native import check_destination
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.pusht.evaluate.experiment import Played
from dpa_ros.pusht.evaluate.play import Batched, play
from dpa_ros.pusht.evaluate.rollout import Workers
from dpa_ros.pusht.pool import Pool, default_count
from dpa_ros.pusht.sim.score import MAX_STEPS, SUCCESS_COVERAGE
from dpa_ros.pusht.train.demos import ARRAYS, Demos
from dpa_ros.pusht.train.hindsight import NEAR_COVERAGE, finished, lesson
from dpa_ros.pusht.train.loop import CURE, TrainResult, check_identity, resume_path, train
from dpa_ros.pusht.train.recipe import RoundSettings, TrainSettings, is_trainable
from dpa_ros.util.files import writable_file, written_aside
from dpa_ros.util.text import progress_bar

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_KEPT_ROUNDS = 2
_START = "starting weights"
TRIES = 4
_ENDING_STEPS = 32  # about one approach and push; what came before it is often fumbling
_FIRST_SEED = 2**62 + 2**32  # beyond every seed that `dpa eval` takes
_SLOTS = {"cpu": 16, "cuda": 1024}


@dataclass
class _Rounds:
    """How far the rounds have come. A round's own training has the usual resume file."""

    played: int = 0
    learnt: int = 0
    updates: int = 0
    seconds: float = 0.0
    lessons: list[Demos] = field(default_factory=list)  # of the last rounds

    def save(self, path: Path, identity: Mapping[str, object]) -> None:
        header = {**identity, **vars(self), "lessons": len(self.lessons)}
        arrays = {f"{name}_{at}": getattr(demos, name) for at, demos in enumerate(self.lessons) for name in ARRAYS}
        with written_aside(path) as aside:
            np.savez(aside, header=json.dumps(header), **arrays)

    @classmethod
    def read(cls, path: Path, identity: Mapping[str, object], source: str) -> _Rounds:
        try:
            with np.load(path, allow_pickle=False) as file:
                header = json.loads(str(file["header"]))
                lessons = [Demos(*(file[f"{name}_{at}"] for name in ARRAYS)) for at in range(header["lessons"])]
                rounds = cls(header["played"], header["learnt"], header["updates"], header["seconds"], lessons)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot resume from {path} ({error}); {CURE}") from None
        if _START not in header:  # version 0.2.0 stored only their name
            header[_START] = identity[_START] if header.get("start") == source else header.get("start")
        check_identity(path, header, identity)
        return rounds


def improve(
    source: str,
    plan: RoundSettings,
    demos: Demos,
    folder: Path,
    settings: TrainSettings,
    device: torch.device,
    *,
    overwrite: bool = False,
    save_every: float = 60.0,
    stop: threading.Event | None = None,
) -> TrainResult:
    """Goes on from the checkpoint `source`, as `train` does from nothing. The rounds share the budget."""
    folder, stop, (model, _, weights) = folder.resolve(), stop or threading.Event(), load_checkpoint(source)
    if not is_trainable(model.spec):
        raise InputError(f"{source} is not shaped as `dpa train` makes a policy; improve one of those, such as pusht")
    path = folder.with_name(f"{folder.name}.rounds.npz")
    known_as = "in place" if weights.resolve().parent == folder else fingerprint(model)  # training changes those
    identity = {"format version": FORMAT_VERSION, _START: known_as, "data": demos.fingerprint(), "seed": settings.seed}
    resuming = path.exists() and not overwrite
    check_destination(folder, overwrite=overwrite or resuming)
    writable_file(path)
    rounds = _Rounds.read(path, identity, source) if resuming else _Rounds()
    start = time.monotonic() - rounds.seconds

    while rounds.learnt < plan.rounds and not stop.is_set():
        seed = int(np.random.default_rng([settings.seed, rounds.learnt]).integers(2**63))
        model = load_model(folder) if rounds.learnt else model
        if rounds.played == rounds.learnt:
            if (practice := practise(model, plan.starts, seed, device, stop)) is None:
                break
            rounds.played += 1
            rounds.lessons = [*rounds.lessons, practice.lessons][-_KEPT_ROUNDS:]
            logger.info(
                "Round %d of %d: %.0f %% of tries succeeded, and %d came near enough to learn from",
                *(rounds.played, plan.rounds, 100 * practice.success_rate),
                len(practice.lessons.episode_ends),
            )
            resume_path(folder).unlink(missing_ok=True)
            rounds.save(path, identity)
        result = train(
            Demos.joined([finished(demos), *rounds.lessons]),
            folder,
            replace(settings.share(plan.rounds), seed=seed),
            device,
            start=model,
            overwrite=not resume_path(folder).exists(),
            save_every=save_every,
            stop=stop,
        )
        gc.collect()  # the learner and PyTorch's optimizer form cycles, which hold the round's gigabytes of pictures
        rounds.seconds = time.monotonic() - start
        if not result.finished:
            rounds.save(path, identity)
            return TrainResult(False, rounds.updates + result.updates, rounds.seconds)
        rounds.learnt, rounds.updates = rounds.learnt + 1, rounds.updates + result.updates
        rounds.save(path, identity)
    if is_finished := rounds.learnt >= plan.rounds:
        path.unlink()
    return TrainResult(is_finished, rounds.updates, rounds.seconds)


class Practice(NamedTuple):
    lessons: Demos
    success_rate: float  # of all tries, on starts that no training has seen


def practise(
    model: DiffusionPolicy, starts: int, seed: int, device: torch.device, stop: threading.Event
) -> Practice | None:
    """The policy plays each new start several times, and its best tries become demonstrations. None on `stop`."""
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
        lessons = Demos.joined(list(pool.map(worth_learning(tries))))
    return Practice(lessons, fmean(played.result.success for played in tries))


def worth_learning(tries: list[Played]) -> list[tuple[Played, int]]:
    """With the steps to keep of each: all of a start's quickest success, and the ending of any other that came near."""
    slowest_first = sorted(tries, key=lambda played: -played.result.steps)
    quickest = {played.result.seed: played for played in slowest_first if played.result.success}
    return [
        (played, MAX_STEPS if played is quickest.get(played.result.seed) else _ENDING_STEPS)
        for played in tries
        if played.result.score > NEAR_COVERAGE / SUCCESS_COVERAGE
    ]
