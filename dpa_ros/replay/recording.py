"""The node's own recording as a source. Its samples have all that `predict` was given, and what it gave."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from dpa_ros.errors import InputError
from dpa_ros.record.format import ACTIONS, COMMITTED, GUIDE, NOISE
from dpa_ros.record.reader import (
    DueRow,
    Gap,
    Measured,
    Recorded,
    RecordedChunk,
    RecordedState,
    Setup,
    missing_files,
    read_files,
)
from dpa_ros.replay.motion import MotionTally
from dpa_ros.replay.source import Sample, SampleSource, SourceEpisode
from dpa_ros.replay.summary import RecordingSummary, Run, Stopped
from dpa_ros.spec import PolicySpec
from dpa_ros.util.clock import SECOND
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

_RunKey = tuple[object, ...]


@dataclass
class _Stretch:
    """What was kept of an episode."""

    episode: int
    start: int
    first_file: int
    first: int  # of its chunks
    last_file: int = 0
    last: int = 0
    with_actions: Counter[_RunKey] = field(default_factory=Counter)


class _Survey:
    """One pass over a recording."""

    def __init__(self, files: Sequence[Path], spec: PolicySpec) -> None:
        self.summary, self._spec, self._motion = RecordingSummary(gaps=list(missing_files(files))), spec, MotionTally()
        self.runs: dict[_RunKey, Run] = {}
        self.setups: dict[_RunKey, Setup] = {}
        self.misfits: dict[_RunKey, str] = {}
        self.stretches: list[_Stretch] = []
        for file, entry in read_files(files):
            if isinstance(entry, RecordedChunk):
                self._add_chunk(file, entry)
            elif isinstance(entry, RecordedState):
                self._add_state(entry)
            elif isinstance(entry, Measured):
                self._motion.add_reading(entry)
            elif isinstance(entry, DueRow):
                self._motion.add_row(entry)
            elif isinstance(entry, Gap):
                self.summary.gaps.append(entry.sentence)
        self.summary.runs, self.summary.motion = list(self.runs.values()), list(self._motion.moved.values())

    def _add_chunk(self, file: int, chunk: RecordedChunk) -> None:
        setup, key, stretches = chunk.setup, _key(chunk.setup), self.stretches
        if not stretches or chunk.episode != stretches[-1].episode or chunk.number <= stretches[-1].last:
            stretches.append(_Stretch(chunk.episode, chunk.episode_start, file, chunk.number))
        stretches[-1].last_file, stretches[-1].last = file, chunk.number
        new = Run(setup.checkpoint, setup.provenance, setup.config["sampler"], setup.config["steps"])
        run = self.runs.setdefault(key, new)
        run.chunks += 1
        run.shadow_chunks += bool(setup.config["shadow"])
        run.longest_predict = max(run.longest_predict, chunk.predict_seconds)
        run.longest_latency = max(run.longest_latency, chunk.latency)
        if ACTIONS in chunk.messages:
            stretches[-1].with_actions[key] += 1
            if key not in self.setups:
                self.setups[key], self.misfits[key] = setup, _misfit(chunk, self._spec)
        self._motion.add_chunk(chunk)

    def _add_state(self, state: RecordedState) -> None:
        if state.state != "running":
            self._motion.end()
        if not state.cause:
            return
        after_chunk = time = None
        if self.stretches and (stretch := self.stretches[-1]).episode == state.episode:
            after_chunk, time = stretch.last, (state.stamp - stretch.start) / SECOND
        self.summary.stops.append(Stopped(state.cause, state.sentence, state.episode, after_chunk, time))


def open_recording(files: Sequence[Path], spec: PolicySpec, fingerprint: str = "") -> SampleSource:
    """With the chunks that the checkpoint of `fingerprint` made or, if it made none, with all that fit `spec`."""
    survey = _Survey(files, spec)
    for sentence in survey.summary.gaps:
        logger.warning("%s", printable(sentence))
    fitting = [key for key, misfit in survey.misfits.items() if not misfit]
    own = [key for key in fitting if (made := survey.setups[key].provenance) and made.fingerprint == fingerprint]
    if not (chosen := own or fitting):
        raise InputError(printable(next(iter(survey.misfits.values()), "") or _why_empty(survey.summary)))
    for key in chosen:
        survey.runs[key].is_replayed = True
    samples = _Samples(files, chosen, spec)
    episodes = [
        SourceEpisode(stretch.episode, partial(samples.of, stretch), length)
        for stretch in survey.stretches
        if (length := sum(stretch.with_actions[key] for key in chosen))
    ]
    setup = survey.setups[chosen[0]]
    return SampleSource("recording", setup.actions, setup.config["rate"], episodes, survey.summary)


class _Samples:
    """A file is read from its start, so an episode goes on from where the last one ended in it."""

    def __init__(self, files: Sequence[Path], chosen: Sequence[_RunKey], spec: PolicySpec) -> None:
        self._files, self._chosen, self._spec = files, chosen, spec
        self._ended: tuple[_Stretch, Iterator[tuple[int, Recorded]]] | None = None

    def of(self, stretch: _Stretch) -> Iterator[Sample]:
        (before, entries), self._ended = self._ended or (None, None), None
        if not (before and entries and before.last_file == stretch.first_file and before.last < stretch.first):
            entries = read_files(self._files[stretch.first_file :])
        for _, chunk in entries:
            if not isinstance(chunk, RecordedChunk) or chunk.number < stretch.first:
                continue
            if _key(chunk.setup) in self._chosen and (actions := chunk.array(ACTIONS)) is not None:
                yield _sample(chunk, actions, self._spec.future_steps)
            if chunk.number >= stretch.last:
                self._ended = stretch, entries
                return


def _sample(chunk: RecordedChunk, actions: np.ndarray, rows: int) -> Sample:
    """Another checkpoint may have fewer `rows`."""
    committed = _first(chunk.array(COMMITTED), rows)
    guide = _first(chunk.array(GUIDE), rows - (0 if committed is None else len(committed)))
    time = (chunk.stamp - chunk.episode_start) / SECOND
    return Sample(time, _observation(chunk), actions[:rows], chunk.array(NOISE), committed, guide)


def _observation(chunk: RecordedChunk) -> dict[str, np.ndarray]:
    return {name: found for name, topic in chunk.setup.inputs.items() if (found := chunk.array(topic)) is not None}


def _first(rows: np.ndarray | None, count: int) -> np.ndarray | None:
    return None if rows is None else rows[:count]


def _key(setup: Setup) -> _RunKey:
    return setup.checkpoint, setup.provenance


def _misfit(chunk: RecordedChunk, spec: PolicySpec) -> str:
    """Why the checkpoint cannot take the chunk's place, or nothing."""
    recorded = {name: values.shape for name, values in _observation(chunk).items()}
    cure = f"replay it with a checkpoint of the same shapes as {chunk.setup.checkpoint}"
    for item in spec.inputs:
        if recorded.get(item.name) != (shape := spec.input_shape(item)):
            listed = ", ".join(f"{name} {own}" for name, own in recorded.items())
            return f"the checkpoint takes {item.name} {shape}, but the recording has {listed}; {cure}"
    if (size := len(chunk.setup.actions)) != spec.action_dim:
        return f"the checkpoint's actions have {spec.action_dim} values, but the recording's have {size}; {cure}"
    return ""


def _why_empty(summary: RecordingSummary) -> str:
    if summary.stops:
        return f"the recording has no chunk with actions to replay; its last stop was: {summary.stops[-1].sentence}"
    return "the recording has no chunk: the node never ran, or record_before_stop was set and no motion ended"
