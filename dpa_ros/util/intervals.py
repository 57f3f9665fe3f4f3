"""95 % intervals for scores and success rates, and for their differences over the same seeds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

_CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def text(self, style: str, unit: int = 1) -> str:
        value, low, high = (format(unit * number, style) for number in self)
        return f"{value} ({low} to {high})"


def mean_score(scores: Sequence[float]) -> Estimate:
    return _mean(scores, 0.0, 1.0)


def score_difference(scores: Sequence[float], baseline: Sequence[float]) -> Estimate:
    return _mean([score - base for score, base in zip(scores, baseline, strict=True)], -1.0, 1.0)


def success_rate(successes: Sequence[bool]) -> Estimate:
    """Wilson's interval, which stays honest near 0 and 1."""
    count, rate = len(successes), fmean(successes)
    centre = (count * rate + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4) / (count + _Z**2)
    return Estimate(rate, max(min(centre - reach, rate), 0.0), min(max(centre + reach, rate), 1.0))


def success_difference(successes: Sequence[bool], baseline: Sequence[bool]) -> Estimate:
    """Agresti and Min's interval for paired proportions: half an episode is added to each of the four outcomes."""
    changes = [int(success) - int(base) for success, base in zip(successes, baseline, strict=True)]
    gained, lost, count = changes.count(1) + 0.5, changes.count(-1) + 0.5, len(changes) + 2
    centre = (gained - lost) / count
    reach = _Z * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return Estimate(fmean(changes), max(centre - reach, -1.0), min(centre + reach, 1.0))


def _mean(values: Sequence[float], lowest: float, highest: float) -> Estimate:
    """Student's interval, within the values that are possible."""
    count, mean = len(values), fmean(values)
    quantile = float(stdtrit(count - 1, (1 + _CONFIDENCE) / 2))
    reach = quantile * stdev(values) / math.sqrt(count) if count > 1 else math.inf
    return Estimate(mean, max(mean - reach, lowest), min(mean + reach, highest))
