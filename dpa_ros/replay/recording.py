"""The node's own recording as a source. Its samples have all that `predict` was given, and what it gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dpa_ros.errors import InputError
from dpa_ros.record.format import ACTIONS, COMMITTED, GUIDE, NOISE, ROW_TIMES, STATUS_PERIOD, LossEntry, StatusEntry
from dpa_ros.replay.bag_files import Bag, Gap
from dpa_ros.replay.motion import MotionTally
from dpa_ros.replay.recording_entries import RecordedChunk, Setup, read_entries
from dpa_ros.replay.source import RecordingSummary, Run, Sample, SampleSource, Slowed, SourceEpisode, Stopped
from dpa_ros.spec import PolicySpec
from dpa_ros.util.clock import SECOND
from dpa_ros.util.text import printable

_RunKey = tuple[object, ...]


@dataclass
class _Stretch:
    """What was kept of an episode."""

    episode: int
    start: int
    first: int  # of its chunks
    last: int = 0
    with_actions: Counter[_RunKey] = field(default_factory=Counter)


class _Survey:
    """One pass over a recording."""

    def __init__(self, bag: Bag, spec: PolicySpec) -> None:
        self.summary, self._spec = RecordingSummary(), spec
        self.runs: dict[_RunKey, Run] = {}
        self.setups: dict[_RunKey, Setup] = {}
        self.misfits: dict[_RunKey, str] = {}
        self.stretches: list[_Stretch] = []
        self._slowed: dict[str, Slowed] = {}
        self._status: StatusEntry | None = None
        motion, gaps, lost = MotionTally(), self.summary.gaps, Counter[str]()
        if bag.lacks_start:
            gaps.append(f"all before {bag.files[0].name} is missing; a recording that is full deletes its oldest files")
        gaps += [gap.sentence for gap in bag.missing_files()]
        for entry in read_entries(bag):
            motion.add(entry)
            if isinstance(entry, RecordedChunk):
                self._add_chunk(entry)
            elif isinstance(entry, StatusEntry):
                self._add_status(entry)
            elif isinstance(entry, LossEntry):
                lost[entry.reason] += entry.entries
            elif isinstance(entry, Gap):
                gaps.append(entry.sentence)
        gaps += [f"{count} chunks, commands or readings are missing: {reason}" for reason, count in lost.items()]
        self.summary.runs, self.summary.motion = list(self.runs.values()), motion.moved
        self.summary.slowed = sorted(self._slowed.values(), key=lambda slowed: -slowed.seconds)

    def _add_chunk(self, chunk: RecordedChunk) -> None:
        setup, key, stretches = chunk.setup, _key(chunk.setup), self.stretches
        if not stretches or chunk.episode != stretches[-1].episode or chunk.number <= stretches[-1].last:
            stretches.append(_Stretch(chunk.episode, chunk.episode_start, chunk.number))
        stretches[-1].last, config = chunk.number, setup.config
        run = self.runs.setdefault(key, Run(config["checkpoint"], setup.provenance, config["sampler"], config["steps"]))
        run.chunks += 1
        run.shadow_chunks += bool(config["shadow"])
        run.longest_predict = max(run.longest_predict, chunk.predict_seconds)
        run.longest_latency = max(run.longest_latency, chunk.latency)
        if ACTIONS in chunk.messages:
            stretches[-1].with_actions[key] += 1
            if key not in self.setups:
                self.setups[key], self.misfits[key] = setup, _misfit(chunk, self._spec)

    def _add_status(self, status: StatusEntry) -> None:
        before, self._status = self._status, status
        # A longer silence is a part that was not kept.
        if before and before.state == "running" and 0 < (span := status.stamp - before.stamp) <= 3 * STATUS_PERIOD:
            self.summary.running_seconds += span / SECOND
            if before.pace < 1:
                slowed = self._slowed.setdefault(before.pace_reason, Slowed(before.pace_reason))
                slowed.seconds += span / SECOND
                slowed.mean_pace += (before.pace - slowed.mean_pace) * span / SECOND / slowed.seconds
        if status.cause:
            after_chunk = time = None
            if self.stretches and (stretch := self.stretches[-1]).episode == status.episode:
                after_chunk, time = stretch.last, (status.stamp - stretch.start) / SECOND
            self.summary.stops.append(Stopped(status.cause, status.sentence, status.episode, after_chunk, time))


def open_recording(bag: Bag, spec: PolicySpec, fingerprint: str = "") -> SampleSource:
    """With the chunks that the checkpoint of `fingerprint` made or, if it made none, with all that fit `spec`."""
    survey = _Survey(bag, spec)
    fitting = [key for key, misfit in survey.misfits.items() if not misfit]
    own = [key for key in fitting if (made := survey.setups[key].provenance) and made.fingerprint == fingerprint]
    if not (chosen := own or fitting):
        raise InputError(printable(next(iter(survey.misfits.values()), "") or _why_empty(survey.summary)))
    for key in chosen:
        survey.runs[key].is_replayed = True
    samples = _Samples(bag, chosen, spec.future_steps)
    episodes = [
        SourceEpisode(stretch.episode, partial(samples.of, stretch), length)
        for stretch in survey.stretches
        if (length := sum(stretch.with_actions[key] for key in chosen))
    ]
    setup, gaps = survey.setups[chosen[0]], dict.fromkeys(survey.summary.gaps, 0)
    return SampleSource("recording", setup.actions, setup.config["rate"], episodes, survey.summary, gaps)


class _Samples:
    """A recording is read from its start, so an episode goes on from where an earlier one ended."""

    def __init__(self, bag: Bag, chosen: Sequence[_RunKey], rows: int) -> None:
        self._bag, self._chosen, self._rows = bag, chosen, rows
        self._ended: tuple[int, Iterator[object]] | None = None

    def of(self, stretch: _Stretch) -> Iterator[Sample]:
        (last, entries), self._ended = self._ended or (0, None), None
        if entries is None or last >= stretch.first:
            entries = read_entries(self._bag, chunks_only=True)
        for chunk in entries:
            if not isinstance(chunk, RecordedChunk) or chunk.number < stretch.first:
                continue
            if _key(chunk.setup) in self._chosen and (actions := chunk.array(ACTIONS)) is not None:
                yield _sample(chunk, actions, self._rows)
            if chunk.number >= stretch.last:
                self._ended = chunk.number, entries
                return


def _sample(chunk: RecordedChunk, actions: np.ndarray, rows: int) -> Sample:
    """Another checkpoint may have fewer `rows`."""
    committed = _first(chunk.array(COMMITTED), rows)
    guide = _first(chunk.array(GUIDE), rows - (0 if committed is None else len(committed)))
    time, planned = (chunk.stamp - chunk.episode_start) / SECOND, chunk.array(ROW_TIMES)
    row_times = None if planned is None else (planned[:rows] - chunk.episode_start) / SECOND
    task = chunk.setup.config.get("task") or None
    return Sample(time, chunk.observation(), actions[:rows], chunk.array(NOISE), committed, guide, row_times, task)


def _first(rows: np.ndarray | None, count: int) -> np.ndarray | None:
    return None if rows is None else rows[:count]


def _key(setup: Setup) -> _RunKey:
    return setup.config["checkpoint"], setup.provenance


def _misfit(chunk: RecordedChunk, spec: PolicySpec) -> str:
    """Why the checkpoint cannot take the chunk's place, or nothing."""
    recorded = {name: values.shape for name, values in chunk.observation().items()}
    cure = f"replay it with a checkpoint of the same shapes as {chunk.setup.config['checkpoint']}"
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
    if summary.gaps:
        return f"the recording has no chunk: {summary.gaps[-1]}"
    return "the recording has no chunk: the node never ran, or record_before_stop was set and no motion ended"
