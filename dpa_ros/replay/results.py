"""A comparison as plain values, which its tables and its JSON both show."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpa_ros.replay.compare import ComparedPolicy, Comparison
from dpa_ros.util.files import written_aside

FORMAT_VERSION = 1
Results = dict[str, Any]


def results(comparison: Comparison) -> Results:
    """Errors are in the checkpoint's units, and shares are of the recorded actions' range."""
    return {
        "kind": comparison.source.kind,
        "rate": comparison.source.rate,
        "seed": comparison.seed,
        "complete": comparison.is_complete,
        "chunks": comparison.chunks,
        "skipped_chunks": comparison.skipped,
        "action_steps": comparison.spec.action_steps,
        "holding_still_share": _number(comparison.share_of_range(comparison.holding_still.mean)),
        "variants": [_variant(comparison, variant) for variant in comparison.variants],
    }


def save_json(path: Path, facts: Mapping[str, object]) -> None:
    with written_aside(path) as aside:
        aside.write_text(json.dumps({"format_version": FORMAT_VERSION, **facts}, indent=2) + "\n")


def _variant(comparison: Comparison, variant: ComparedPolicy) -> Results:
    errors, sampler, share = variant.from_recorded, variant.policy.spec.sampler, comparison.share_of_range
    is_first = variant is comparison.variants[0]
    return {
        "engine": variant.policy.engine_name,
        "precision": variant.precision,
        "sampler": sampler.kind,
        "sampler_steps": sampler.steps,
        "chunk_seconds": variant.seconds / comparison.chunks,
        "identical_chunks": variant.identical,
        "not_finite_chunks": variant.not_finite,
        "error_share": _number(share(errors.mean)),
        "from_first_share": None if is_first else _number(share(variant.from_first.mean)),
        "error_share_by_row": list(map(_number, share(errors.by_row))),
        "joints": [
            {
                "name": name,
                "recorded_range": _number(comparison.high[column] - comparison.low[column]),
                "mean_error": _number(errors.mean[column]),
                "holding_still_error": _number(comparison.holding_still.mean[column]),
                "bias": _number(errors.bias[column]),
                "largest_error": _number(errors.largest[column]),
                "largest_episode": int(errors.largest_at[column, 0]),
                "largest_time": _number(errors.largest_at[column, 1]),
                "largest_from_first": None if is_first else _number(variant.from_first.largest[column]),
            }
            for column, name in enumerate(comparison.source.columns)
        ],
        "episodes": [
            {"episode": number, "error_share": _number(share(mean))} for number, mean in variant.by_episode.items()
        ],
    }


def _number(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None
