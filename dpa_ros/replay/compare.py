"""Predicted against recorded actions, summed up as the samples go by, so that no sample is kept."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpa_ros.policy import Policy
from dpa_ros.replay.source import Sample, SampleSource, SourceEpisode
from dpa_ros.spec import PolicySpec
from dpa_ros.util.text import progress_bar

MAX_TRACED_CHUNKS = 200


class Errors:
    """Differences between chunks, in the checkpoint's units. Only `by_row` looks past the rows that are executed."""

    def __init__(self, spec: PolicySpec) -> None:
        self._executed = spec.action_steps
        self._counts = np.zeros((spec.future_steps, 1))
        self._sizes, self._signed = np.zeros((2, spec.future_steps, spec.action_dim))
        self.largest = np.zeros(spec.action_dim)
        self.largest_at = np.zeros((spec.action_dim, 2))  # the episode, and the second in it

    def add(self, difference: np.ndarray, episode: int, times: np.ndarray) -> None:
        rows, sizes = slice(len(difference)), np.abs(difference)
        self._counts[rows] += 1
        self._sizes[rows] += sizes
        self._signed[rows] += difference
        executed = sizes[: self._executed]
        is_new = executed.max(0) >= self.largest
        self.largest = np.maximum(self.largest, executed.max(0))
        self.largest_at[is_new, 0], self.largest_at[is_new, 1] = episode, times[executed.argmax(0)][is_new]

    @property
    def mean(self) -> np.ndarray:
        return self._over_executed(self._sizes)

    @property
    def bias(self) -> np.ndarray:
        return self._over_executed(self._signed)

    @property
    def by_row(self) -> np.ndarray:
        """The mean for each row that any chunk reached, (rows, action_dim)."""
        reached = self._counts[:, 0] > 0
        return self._sizes[reached] / self._counts[reached]

    def _over_executed(self, sums: np.ndarray) -> np.ndarray:
        return sums[: self._executed].sum(0) / max(self._counts[: self._executed].sum(), 1)


class ComparedPolicy:
    """A policy, and how it has done."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.precision = "fp32" if policy.engine_name == "eager" else policy._provenance.precision
        self.from_recorded = Errors(policy.spec)
        self.from_first = Errors(policy.spec)  # from the first variant, which had the same noise
        self.by_episode: dict[int, np.ndarray] = {}  # each one's mean error
        self.seconds = 0.0
        self.identical = 0  # chunks that are the recorded ones, bit for bit
        self.not_finite = 0

    def __str__(self) -> str:
        sampler = self.policy.spec.sampler
        return f"{self.policy.engine_name} {self.precision}, {sampler.kind} {sampler.steps}"


@dataclass(frozen=True)
class TracedChunk:
    times: np.ndarray
    recorded: np.ndarray
    predicted: Sequence[np.ndarray]  # by each variant


class Comparison:
    """Every variant is given each sample, with the same noise. What it holds is whole after each sample."""

    def __init__(
        self, source: SampleSource, variants: Sequence[ComparedPolicy], seed: int = 0, task: str | None = None
    ) -> None:
        """A `task` takes the place of the samples' own."""
        self.source, self.variants, self.seed, self._task = source, variants, seed, task
        self.spec = spec = variants[0].policy.spec
        self.holding_still = Errors(spec)  # a yardstick: each chunk's first recorded action, kept throughout
        self.low, self.high = np.full(spec.action_dim, np.inf), np.full(spec.action_dim, -np.inf)
        self.chunks = 0
        self.skipped = 0  # samples in which the source has NaN or infinity
        self.has_ended = False
        self.traced_episode: int | None = None
        self.trace: list[TracedChunk] = []

    def run(self, episodes: Sequence[SourceEpisode]) -> None:
        lengths = [episode.length for episode in episodes if episode.length is not None]
        with progress_bar(total=sum(lengths) if len(lengths) == len(episodes) else None, unit="chunk") as bar:
            for episode in episodes:
                sums, rows = np.zeros((len(self.variants), self.spec.action_dim)), 0
                for index, sample in enumerate(episode.samples()):
                    if not sample.has_finite_observation():
                        self.skipped += 1
                    elif not np.isfinite(sample.actions).all():
                        self.skipped += 1
                        for variant in self.variants:  # a recording's NaN is the very thing to repeat
                            chunk, _ = self._predict(variant.policy, sample, [self.seed, episode.number, index])
                            variant.not_finite += not np.isfinite(chunk).all()
                    else:
                        sizes = self._compare(sample, episode.number, index)
                        sums, rows = sums + sizes.sum(1), rows + sizes.shape[1]
                        for variant, own in zip(self.variants, sums, strict=True):
                            variant.by_episode[episode.number] = own / rows
                    bar.update()
        self.has_ended = True

    def share_of_range(self, errors: np.ndarray) -> np.ndarray:
        """The mean over the columns that moved, each divided by the range of its recorded actions."""
        moved = self.high > self.low
        return (errors[..., moved] / (self.high - self.low)[moved]).sum(-1) / (moved.sum() or np.nan)

    def _compare(self, sample: Sample, episode: int, index: int) -> np.ndarray:
        """Returns the size of each variant's errors in the executed rows."""
        timed = [self._predict(variant.policy, sample, [self.seed, episode, index]) for variant in self.variants]
        chunks, recorded = [chunk for chunk, _ in timed], sample.actions.astype(float)
        times, executed = sample.row_times, slice(self.spec.action_steps)
        if times is None:
            times = sample.time + np.arange(len(recorded)) / self.source.rate
        for variant, (chunk, seconds) in zip(self.variants, timed, strict=True):
            variant.seconds += seconds
            variant.identical += chunk.tobytes() == sample.actions.astype(np.float32).tobytes()
            variant.not_finite += not np.isfinite(chunk).all()
            variant.from_recorded.add(chunk - recorded, episode, times)
            variant.from_first.add(chunk - chunks[0], episode, times)
        self.holding_still.add(recorded[0] - recorded, episode, times)
        self.low, self.high = np.minimum(self.low, recorded.min(0)), np.maximum(self.high, recorded.max(0))
        if not self.chunks:
            self.traced_episode = episode
        if episode == self.traced_episode and len(self.trace) < MAX_TRACED_CHUNKS:
            self.trace.append(TracedChunk(times[executed], recorded[executed], [chunk[executed] for chunk in chunks]))
        self.chunks += 1
        return np.abs(chunks - recorded)[:, executed]

    def _predict(self, policy: Policy, sample: Sample, seed: list[int]) -> tuple[np.ndarray, float]:
        """The rows that the source has too, and the seconds that they took."""
        policy.task = self._task or (sample.task if policy.spec.text else None)
        noise = np.random.default_rng(seed).standard_normal(policy.spec.noise_shape, np.float32)
        if sample.noise is not None and sample.noise.shape[1:] == noise.shape[1:]:
            noise[: len(sample.noise)] = sample.noise[: len(noise)]  # another sampler still starts where that one did
        for _ in range(1 if self.chunks else 2):  # an engine's first chunk is slow
            start = time.perf_counter()
            chunk = policy.predict(sample.observation, noise, sample.committed, guide=sample.guide, whole_horizon=True)
        return chunk[: len(sample.actions)], time.perf_counter() - start
