"""LeRobot's normalisation and other steps: processor pipelines beside the weights from v0.4, and buffers before."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.statistics import Normaliser, floats, read_statistic
from dpa_ros.checkpoint.tensors import Tensors, open_safetensors
from dpa_ros.errors import InputError
from dpa_ros.spec import ActionSpec, ImageInput, VectorInput

logger = logging.getLogger(__name__)

PREPROCESSOR_NAME = "policy_preprocessor.json"
POSTPROCESSOR_NAME = "policy_postprocessor.json"
RENAME, NORMALISE, UNNORMALISE = "rename_observations_processor", "normalizer_processor", "unnormalizer_processor"
_RELATIVE, _ABSOLUTE = "relative_actions_processor", "absolute_actions_processor"
TOKENIZE = "tokenizer_processor"
CROP_RESIZE = "image_crop_resize_processor"
# These move tensors about, and leave their values alone.
_PLUMBING = ("to_batch_processor", "device_processor")
BUFFER_PREFIXES = ("normalize_inputs.", "unnormalize_outputs.", "normalize_targets.")
_EPSILON = 1e-8
_LIMITS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
_MODES = ("IDENTITY", "MEAN_STD", *_LIMITS)


class Pipelines(NamedTuple):
    before: list[Config]
    after: list[Config]


def _has_pipelines(folder: Path) -> bool:
    return (folder / PREPROCESSOR_NAME).exists() or (folder / POSTPROCESSOR_NAME).exists()


def read_pipelines(folder: Path, *more_kinds: str) -> Pipelines:
    """With no steps in the layouts from before v0.4."""
    if not _has_pipelines(folder):
        return Pipelines([], [])
    return Pipelines(
        _steps(folder / PREPROCESSOR_NAME, [(_RELATIVE, NORMALISE), (CROP_RESIZE, NORMALISE)], RENAME, *more_kinds),
        _steps(folder / POSTPROCESSOR_NAME, [(UNNORMALISE, _ABSOLUTE)]),
    )


def kind_of(step: Config) -> str:
    """A step that was never registered is saved under the path of its class."""
    return step.text("class" if "class" in step else "registry_name")


def options_of(steps: Sequence[Config], kind: str) -> Config | None:
    return next((step.table("config", {}) for step in steps if kind_of(step) == kind), None)


def _steps(path: Path, orders: Sequence[tuple[str, str]], *others: str) -> list[Config]:
    """The steps that do something. Each of `orders` is two kinds that may come once, and only in that order."""
    single = list(dict.fromkeys(kind for order in orders for kind in order))
    steps, active = [], []
    for step in Config.read(path).tables("steps"):
        is_disabled = step.table("config", {}).value("enabled", None) is False
        if not is_disabled:
            active.append(step.choice("class" if "class" in step else "registry_name", (*single, *others, *_PLUMBING)))
        # Even when it is disabled, the relative step tells the absolute one which values to restore.
        if kind_of(step) not in _PLUMBING and (not is_disabled or kind_of(step) == _RELATIVE):
            steps.append(step)
    for kind in single:
        if active.count(kind) > 1:
            raise InputError(f"{path.name} has more than one {kind}, which is not supported; merge them")
    for first, second in orders:
        if first in active and second in active[: active.index(first)]:
            raise InputError(f"{path.name} has {first} after {second}, which is not supported; it must come before")
    return steps


def earlier_name(steps: Sequence[Config], name: str) -> str:
    """What a feature was called before these steps."""
    for step in reversed(steps):
        if kind_of(step) == RENAME:
            options = step.table("config")
            renames = options.table("rename_map", {})
            sources = [source for source in renames.names() if renames.text(source) == name]
            name = sources[0] if len(sources) == 1 else name
            options.refuse_unknown()
    return name


def name_at(steps: Sequence[Config], kind: str, name: str) -> str:
    """What the step of that kind calls the feature that the policy calls `name`."""
    return earlier_name(steps[[kind_of(step) for step in steps].index(kind) :], name)


def with_anchor(action: ActionSpec, state: VectorInput, pipelines: Pipelines) -> ActionSpec:
    """If the policy was trained on offsets from the state, the action that adds the state back."""
    relative, absolute = options_of(pipelines.before, _RELATIVE), options_of(pipelines.after, _ABSOLUTE)
    subtracts, adds = (options is not None and options.flag("enabled", False) for options in (relative, absolute))
    if not subtracts and not adds:
        return action
    if relative is None or not adds:
        raise InputError(
            f"relative actions need both {_RELATIVE} in {PREPROCESSOR_NAME} and an enabled {_ABSOLUTE} in "
            f"{POSTPROCESSOR_NAME}, or offsets would be taken for positions; restore the missing one"
        )
    excluded, names = (
        [text.lower() for text in relative.texts(key)] if key in relative else []
        for key in ("exclude_joints", "action_names")
    )
    relative.refuse_unknown()
    kept = {index for index, name in enumerate(names) if any(word and word in name for word in excluded)}
    if not (columns := [index for index in range(action.size) if index not in kept]):
        return action
    low = high = None
    if action.low and action.high and state.low and state.high and columns[-1] < state.size:
        ends = np.array([action.low, action.high])
        ends[:, columns] += np.array([state.low, state.high])[:, columns]
        low, high = map(floats, ends)
    return replace(action, low=low, high=high, anchor=state.name, anchored=tuple(columns))


def with_crop_and_resize(
    camera: ImageInput, key: str, pipelines: Pipelines, known_size: tuple[int, int] | None, cure: str
) -> ImageInput:
    """The camera that the policy calls `key`, with the crop-and-resize step before the policy's own."""
    if (options := options_of(pipelines.before, CROP_RESIZE)) is None:
        return camera
    key, size = name_at(pipelines.before, CROP_RESIZE, key), options.sizes("resize_size", 2, None)
    crops = options.table("crop_params_dict") if "crop_params_dict" in options else Config({}, options.name)
    options.refuse_unknown()
    if "image" not in key:  # as in LeRobot
        return camera
    if key in crops:
        if len(region := crops.numbers(key)) != 4 or not all(type(number) is int for number in region):
            raise InputError(f"{crops.full_name(key)} must be four whole numbers: top, left, height and width")
        top, left, height, width = map(int, region)
        frame = known_size or _listed_size(camera, (top + height, left + width), size or (height, width), cure)
        camera = replace(camera, size=frame, region=(top, left, height, width), resize=camera.resize or size)
    if size in (None, camera.region_size):
        return camera
    if camera.resize not in (None, size):
        raise InputError(
            f"camera {key!r} is resized twice, to {size} by {CROP_RESIZE} and then to resize_shape, which is not "
            "supported; remove one of the two"
        )
    return replace(camera, resize=size, antialias=True)


def _listed_size(camera: ImageInput, least: tuple[int, int], output: tuple[int, int], cure: str) -> tuple[int, int]:
    """config.json has either the size in whose pixels the crop is given, or the size after the step."""
    if least[0] > camera.size[0] or least[1] > camera.size[1]:
        raise InputError(f"{CROP_RESIZE} crops {camera.name!r} from frames whose size the files do not tell; {cure}")
    if output == camera.size:
        logger.warning("Cropping %r from frames of %s; if training's had another size, %s", camera.name, output, cure)
    return camera.size


class Feature(NamedTuple):
    name: str
    shape: tuple[int, ...]  # a camera's has the channels first, so shape[0] is always the number of statistics
    mode: str  # as config.json has it


def read_statistics(
    folder: Path, pipelines: Pipelines, weights: Tensors, inputs: Sequence[Feature], action: Feature
) -> tuple[dict[str, tuple[str, Normaliser]], Normaliser]:
    """For each input, the name that observations give it and its normaliser; then the action's normaliser."""
    if _has_pipelines(folder):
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
