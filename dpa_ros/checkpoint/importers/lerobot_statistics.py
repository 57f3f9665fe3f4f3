"""LeRobot's normalisation: buffers among the weights up to v0.3, and processor pipelines beside them from v0.4."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers.lerobot_steps import (
    NORMALISE,
    PREPROCESSOR_NAME,
    UNNORMALISE,
    Pipelines,
    earlier_name,
    kind_of,
    name_at,
)
from dpa_ros.checkpoint.statistics import Normaliser, read_statistic
from dpa_ros.checkpoint.tensors import Tensors, open_safetensors
from dpa_ros.errors import InputError

logger = logging.getLogger(__name__)

BUFFER_PREFIXES = ("normalize_inputs.", "unnormalize_outputs.", "normalize_targets.")
_EPSILON = 1e-8
_LIMITS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
_MODES = ("IDENTITY", "MEAN_STD", *_LIMITS)


class Feature(NamedTuple):
    name: str
    shape: tuple[int, ...]  # a camera's has the channels first, so shape[0] is always the number of statistics
    mode: str  # as config.json has it


def read_statistics(
    folder: Path, pipelines: Pipelines | None, weights: Tensors, inputs: Sequence[Feature], action: Feature
) -> tuple[dict[str, tuple[str, Normaliser]], Normaliser]:
    """For each input, the name that observations give it and its normaliser; then the action's normaliser."""
    if pipelines:
        before, after = pipelines
        return {item.name: _through(before, item, folder) for item in inputs}, _through(after, action, folder)[1]

    has_buffers = any(key.startswith(BUFFER_PREFIXES) for key in weights)
    if not has_buffers and any(feature.mode != "IDENTITY" for feature in (*inputs, action)):
        raise InputError(
            f"the statistics are missing: the weights hold none, and {PREPROCESSOR_NAME} is not beside them; "
            "copy the whole pretrained_model folder"
        )

    def from_buffers(module: str, feature: Feature) -> Normaliser:
        return _normaliser(weights, f"{module}.buffer_{feature.name.replace('.', '_')}", feature, _EPSILON, _EPSILON)

    normalisers = {item.name: (item.name, from_buffers("normalize_inputs", item)) for item in inputs}
    return normalisers, from_buffers("unnormalize_outputs", action)


def _through(steps: Sequence[Config], feature: Feature, folder: Path) -> tuple[str, Normaliser]:
    """Follows a feature from the policy back to the pipeline's start, where it may have another name."""
    name, normaliser = earlier_name(steps, feature.name), None
    for step in steps:
        if (kind := kind_of(step)) in (NORMALISE, UNNORMALISE):
            normaliser = _from_step(step, feature._replace(name=name_at(steps, kind, feature.name)), name, folder)
    if normaliser is None and feature.mode != "IDENTITY":
        raise InputError(
            f"the statistics of {feature.name} are missing: no processor step normalises it, although config.json "
            f"asks for {feature.mode}; copy the whole pretrained_model folder again"
        )
    return name, normaliser or Normaliser.identity(feature.shape[0])


def _from_step(step: Config, feature: Feature, observed_name: str, folder: Path) -> Normaliser:
    options = step.table("config")
    listed, modes, epsilon = options.table("features"), options.table("norm_map"), options.number("eps", _EPSILON)
    only = options.value("normalize_observation_keys", None)
    options.refuse_unknown()
    skipped = isinstance(only, list) and feature.name not in only and feature.name != "action"
    if feature.name in listed:
        kind = listed.table(feature.name).text("type")
    else:
        kind, skipped = "ACTION", feature.name != "action"  # the action is un-normalised whether listed or not
    feature = feature._replace(mode="IDENTITY" if skipped else modes.choice(kind, _MODES, "IDENTITY"))

    name = state_file(step)
    with ExitStack() as files:
        statistics = files.enter_context(open_safetensors(folder / name)) if name else {}
        described = {key.rpartition(".")[0] for key in statistics}
        # LeRobot passes a feature with no statistics through in silence, which is more often a slip than a choice.
        if feature.mode != "IDENTITY" and feature.name not in described:
            if observed_name not in described:
                cure = (
                    f"take it out of {listed.name}" if kind != "ACTION" else f"set {modes.full_name(kind)} to IDENTITY"
                )
                raise InputError(
                    f"the statistics of {feature.name} are missing from {name or step.name}; restore them, or, if it "
                    f"was trained with none, {cure}"
                )
            logger.warning(
                "%r is not normalised, as in LeRobot: rename_map renamed it, but not its statistics", observed_name
            )
            return Normaliser.identity(feature.shape[0])
        return _normaliser(statistics, feature.name, feature, epsilon, 0.0)


def state_file(step: Config) -> str | None:
    """The file in which a processor step keeps its tensors."""
    name = step.text("state_file", None)
    if name is not None and not re.fullmatch(r"\w[\w. -]*", name):
        raise InputError(f"{step.full_name('state_file')} must name a file in the same folder, not {name!r}")
    return name


def _normaliser(
    tensors: Tensors, prefix: str, feature: Feature, std_epsilon: float, range_epsilon: float
) -> Normaliser:
    if feature.mode not in _MODES:
        raise InputError(f"the normalisation {feature.mode!r} is not supported; dpa_ros runs {' or '.join(_MODES)}")
    size = feature.shape[0]

    def pair(first: str, second: str) -> tuple[np.ndarray, np.ndarray]:
        return read_statistic(tensors, f"{prefix}.{first}", size), read_statistic(tensors, f"{prefix}.{second}", size)

    if feature.mode == "IDENTITY":
        normaliser = Normaliser.identity(size)
    elif feature.mode == "MEAN_STD":
        normaliser = Normaliser(*pair("mean", "std"), epsilon=std_epsilon)
    else:
        normaliser = Normaliser.between(*pair(*_LIMITS[feature.mode]), range_epsilon)
    # A camera's range comes from a sample of small frames, and says nothing of what it may see.
    if len(feature.shape) == 1 and {f"{prefix}.min", f"{prefix}.max"} <= tensors.keys():
        return normaliser.with_range(*pair("min", "max"), feature.name)
    return normaliser
