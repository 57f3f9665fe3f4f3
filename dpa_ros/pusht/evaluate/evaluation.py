"""An evaluation: each variant of a policy on the same seeds and noise, going on from what was played before."""

from __future__ import annotations

import base64
import hashlib
import json
import logging
import statistics
import time
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from itertools import product

import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from dpa_ros.checkpoint.fingerprint import key_text
from dpa_ros.config.pusht import match_inputs
from dpa_ros.engine.select import require_precision, resolve_device
from dpa_ros.errors import EngineBrokenError, EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.policy import Policy, check_task
from dpa_ros.pusht.evaluate.experiment import Experiment, Played, Variant
from dpa_ros.pusht.evaluate.play import Batched, one_by_one, play
from dpa_ros.pusht.evaluate.rollout import Rollout, Workers
from dpa_ros.pusht.pool import default_count
from dpa_ros.pusht.sim.score import EpisodeResult
from dpa_ros.util.files import cache_folder
from dpa_ros.util.text import progress_bar

logger = logging.getLogger(__name__)

# Part of a journal's name. Raise it only when a seed plays out differently, since older journals are then not found.
_EPISODES_VERSION = "0.1.0"
_SLOTS = {"cpu": 16, "cuda": 512}  # larger batches gain nothing on a CPU
_LATENCY_CALLS, _LATENCY_SECONDS = 3, 0.3  # at least, both
JOURNAL_VERSION = 1


@dataclass
class Scored:
    """What one variant has played so far."""

    variant: Variant
    episodes: dict[int, Played] = field(default_factory=dict)  # by seed
    chunk_seconds: float | None = None  # one `predict` at batch 1, as a robot would wait for it
    setup_seconds: float = 0.0
    # These two leave out the episodes of an earlier, interrupted run.
    play_seconds: float = 0.0
    steps_played: int = 0


class Evaluation:
    """Refuses a bad experiment when it is made. `scored` holds the finished episodes, however `run` ends."""

    def __init__(self, model: DiffusionPolicy, experiment: Experiment, *, restart: bool = False) -> None:
        match_inputs(model.spec)
        check_task(model, experiment.task)
        self._model, self.experiment, self.device = model, experiment, resolve_device(experiment.device)
        self.slots = min(experiment.batch_size or _SLOTS[self.device.type], experiment.episodes)
        samplers = [model.spec.sampler.chosen(*each) for each in product(experiment.samplers, experiment.steps)]
        engines = [
            self._policy(Variant(name, samplers[0].kind, samplers[0].steps)).engine_name for name in experiment.engines
        ]
        variants = dict.fromkeys(
            Variant(name, each.kind, each.steps, precision)
            for name, precision, each in product(engines, experiment.precisions, samplers)
        )
        for variant in variants:
            require_precision(variant.engine, variant.precision)
        self.journal = Journal(self._key(list(variants)))
        if restart:
            self.journal.remove()
        earlier = self.journal.read()
        self.scored = [Scored(variant, earlier[variant]) for variant in variants]

    @property
    def finished(self) -> int:
        return sum(len(scored.episodes) for scored in self.scored)

    @property
    def total(self) -> int:
        return len(self.scored) * self.experiment.episodes

    def run(self) -> None:
        if self.finished:
            logger.info("Resuming after %d of %d episodes; --restart drops them", self.finished, self.total)
        count = default_count() if self.experiment.workers is None else self.experiment.workers
        with (
            closing(Workers(self._model.spec, self.experiment.max_steps, min(count, self.slots))) as workers,
            progress_bar(total=self.total, initial=self.finished, unit="episode", smoothing=0) as bar,
            logging_redirect_tqdm(),
        ):
            for scored in self.scored:
                self._play_variant(scored, workers, bar)

    def _play_variant(self, scored: Scored, workers: Workers, bar: tqdm) -> None:
        bar.set_description(str(scored.variant), refresh=False)
        start = time.perf_counter()
        policy = self._policy(scored.variant)
        # The other engines are built for one observation, and are fast enough to take them in turn.
        actor = one_by_one(policy)
        if policy.engine_name == "eager":
            actor = Batched(self._model, policy.spec, self.slots, self.device, policy.task)
        workers.advance({})  # waits until they have started
        scored.setup_seconds = time.perf_counter() - start
        scored.chunk_seconds = _latency(policy)

        start = time.perf_counter()
        seeds = [seed for seed in self.experiment.seeds if seed not in scored.episodes]
        for played in play(actor, workers, policy.spec, seeds, self.slots, self.experiment.noise_seed):
            self.journal.add(scored.variant, played)
            scored.episodes[played.result.seed] = played
            scored.steps_played += played.result.steps
            scored.play_seconds = time.perf_counter() - start
            bar.update()

    def _policy(self, variant: Variant) -> Policy:
        engine = None if variant.engine == "auto" else variant.engine
        try:
            return Policy(
                self._model,
                True,
                str(self.device),
                variant.sampler,
                variant.steps,
                0,
                engine=engine,
                precision=variant.precision,
                task=self.experiment.task,
            )
        except EngineBrokenError as error:
            raise EngineBrokenError(f"the {variant.engine} engine is broken: {error}") from None
        except EngineUnavailableError as error:
            raise EngineUnavailableError(f"the {variant.engine} engine cannot run: {error}") from None

    def _key(self, variants: list[Variant]) -> str:
        """The journal's name. Stored journals are found by it, so not a letter may change."""
        experiment = self.experiment
        listed = (f"Variant(engine={each.engine!r}, sampler={each.sampler!r}, steps={each.steps})" for each in variants)
        facts = f"{_EPISODES_VERSION!r}, {key_text(self._model.spec)}, [{', '.join(listed)}], {experiment.seeds}"
        facts += f", {experiment.noise_seed}, {experiment.max_steps}, {self.slots}"
        digest = hashlib.sha256(f"(({facts}), {self.device.type!r})".encode())
        digest.update("".join(str(variant) for variant in variants if variant.precision != "fp16").encode())
        digest.update((experiment.task or "").encode())
        for weight in self._model.state_dict().values():
            digest.update(np.ascontiguousarray(weight.numpy()).data)
        return digest.hexdigest()[:20]


def _latency(policy: Policy) -> float:
    """The median, which the first, cold call does not move."""
    observation = Rollout(policy.spec, seed=0, max_steps=1).observation()
    seconds: list[float] = []
    while len(seconds) < _LATENCY_CALLS or sum(seconds[1:]) < _LATENCY_SECONDS:
        start = time.perf_counter()
        policy.predict(observation)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


class Journal:
    """The episodes that an unfinished evaluation has played, a line each, so that the same command can go on.

    `key` names the evaluation: it must change with anything that could change a result.
    """

    def __init__(self, key: str) -> None:
        self.path = cache_folder() / "eval" / f"{key}.v{JOURNAL_VERSION}.jsonl"
        self._writable = True

    def read(self) -> dict[Variant, dict[int, Played]]:
        found: dict[Variant, dict[int, Played]] = defaultdict(dict)
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # a line cut short is an episode to play again
                entry = json.loads(line)
                chunks = np.frombuffer(base64.b64decode(entry["chunks"]), "<f4").reshape(entry["shape"])
                result = EpisodeResult(**entry["result"])
                found[Variant(**entry["variant"])][result.seed] = Played(result, chunks)
        return found

    def add(self, variant: Variant, played: Played) -> None:
        if not self._writable:
            return
        entry = {
            "variant": asdict(variant),
            "result": asdict(played.result),
            "shape": played.chunks.shape,
            "chunks": base64.b64encode(played.chunks.astype("<f4").tobytes()).decode(),
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"\n{json.dumps(entry)}")  # the break comes first, to close a line that was cut short
        except OSError as error:
            self._writable = False
            logger.warning("This run cannot be resumed (%s); set DPA_CACHE to a folder that can be written", error)

    def remove(self) -> None:
        if self.path.exists():
            self.path.unlink(missing_ok=True)
