"""A few observations from all over a source."""

from __future__ import annotations

import heapq
from itertools import islice

import numpy as np

from dpa_ros.errors import InputError
from dpa_ros.replay.source import Sample, SampleSource

_SAMPLES_READ = 1000  # of each episode


def pick_samples(source: SampleSource, count: int) -> list[Sample]:
    """`count` of them if there are enough, and the same ones each time."""
    rng, samples = np.random.default_rng(0), list[Sample]()
    chosen = np.linspace(0, len(source.episodes) - 1, count).round().astype(int)
    for index, share in zip(*np.unique(chosen, return_counts=True), strict=True):
        sound = filter(Sample.has_finite_observation, islice(source.episodes[index].samples(), _SAMPLES_READ))
        samples += heapq.nsmallest(share, sound, key=lambda _: rng.random())
    if not samples:
        raise InputError(f"the {source.kind} gave no whole observation; try `dpa replay` on it")
    return samples
