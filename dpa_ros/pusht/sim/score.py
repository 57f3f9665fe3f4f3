"""How an episode of PushT is scored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from dpa_ros.config.pusht import RATE

CONTROL_PERIOD = 1 / RATE  # seconds
MAX_STEPS = 300
SUCCESS_COVERAGE = 0.95


@dataclass(frozen=True)
class EpisodeResult:
    seed: int
    score: float  # the best reward, from 0 to 1
    success: bool
    steps: int

    @classmethod
    def from_coverage(cls, seed: int, best_coverage: float, steps: int) -> EpisodeResult:
        return cls(seed, min(best_coverage / SUCCESS_COVERAGE, 1.0), best_coverage > SUCCESS_COVERAGE, steps)

    def __str__(self) -> str:
        outcome = "success" if self.success else "no success"
        return f"seed {self.seed}: score {self.score:.3f}, {outcome}, {self.steps} steps"


def summary_line(results: Sequence[EpisodeResult]) -> str:
    """For example `mean score 0.973, success 3/5 (60 %)`."""
    if not results:
        return "no episode finished"
    wins, count = sum(result.success for result in results), len(results)
    mean = fmean(result.score for result in results)
    return f"mean score {mean:.3f}, success {wins}/{count} ({100 * wins / count:.0f} %)"
