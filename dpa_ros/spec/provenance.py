"""What decides a policy's actions, beside its inputs: which weights, and how they are run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Provenance:
    weights: str  # the file, with links followed. Empty for a model that was made in memory
    fingerprint: str  # the same for one checkpoint in any format and place
    engine: str
    precision: str
    device: str
    threads: int
    sampler: str
    steps: int
