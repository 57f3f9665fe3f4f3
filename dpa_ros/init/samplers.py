"""The fastest sampler whose chunks are as near to the demonstrations as those of the checkpoint's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpa_ros.spec import PolicySpec
from dpa_ros.util.text import progress_bar

SAMPLES = 32
_STEPS = (3, 5, 10, 20)
_CALLS = {"rk4": 4}  # of the network, a step. The others make one
_GROWTH = 0.05  # that counts as none, beside the measurement's standard error


class SamplerChoice(NamedTuple):
    kind: str
    steps: int
    reason: str


def faster_samplers(spec: PolicySpec) -> list[tuple[tuple[str, ...], int]]:
    """Kinds that are equally fast, and their steps. The fastest come first."""
    saved = spec.sampler
    groups = [("euler",), ("rk4",)] if saved.is_flow else [("ddim", "dpm++")]
    tried = sorted((steps * _CALLS.get(kinds[0], 1), kinds, steps) for kinds in groups for steps in _STEPS)
    return [(kinds, steps) for calls, kinds, steps in tried if calls < saved.steps * _CALLS.get(saved.kind, 1)]


def fastest_sampler(spec: PolicySpec, load: Callable[[str, int], Any], samples: Sequence[Any]) -> SamplerChoice:
    """`load` makes the policy with a sampler and its steps. `samples` are those of `replay`."""
    done = [sample.actions[: spec.action_steps] for sample in samples]
    ranges = np.ptp(np.vstack(done), axis=0)
    weights = np.divide(1, ranges, out=np.zeros_like(ranges), where=ranges > 0)

    def errors(kind: str, steps: int) -> np.ndarray:
        """Of the rows, and of the steps between them: a sampler's leftover noise hides in the first."""
        policy, sizes = load(kind, steps), []
        with progress_bar(iterable=samples, desc=f"{kind} {steps}", unit="chunk", delay=2) as bar:
            for index, sample in enumerate(bar):
                policy.task = sample.task if spec.text else None
                policy.reset(index)
                error = (policy.predict(sample.observation)[: len(done[index])] - done[index]) * weights
                sizes.append([np.abs(error).mean(), np.abs(np.diff(error, axis=0)).sum() / error.size])
        return np.array(sizes)

    saved = spec.sampler
    own, judged = errors(saved.kind, saved.steps), f"over {len(samples)} chunks of the data set"
    for kinds, steps in faster_samplers(spec):
        sound = {}
        for kind in kinds:
            growth = (error := errors(kind, steps)) - own
            if (growth.mean(0) <= _GROWTH * own.mean(0) + growth.std(0) / np.sqrt(len(own))).all():
                sound[kind] = error[:, 0].mean()
        if sound:
            kind = min(sound, key=sound.__getitem__)
            reason = f"{judged}, its error is {sound[kind]:.2%} of the range, and {own[:, 0].mean():.2%} as saved"
            return SamplerChoice(kind, steps, reason)
    return SamplerChoice(saved.kind, saved.steps, f"{judged}, the error grew with fewer steps")
