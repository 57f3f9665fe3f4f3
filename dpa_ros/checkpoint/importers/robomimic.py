"""robomimic's `DiffusionPolicyUNet`: a `.pth` with the weights, the config as JSON text, and statistics as lists."""

from __future__ import annotations

import json
import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dpa_ros.checkpoint.archive import state_dict
from dpa_ros.checkpoint.config import MAX_JSON_BYTES, Config
from dpa_ros.checkpoint.importers.keypoints import tidy_robomimic_head
from dpa_ros.checkpoint.importers.names import ORIGINAL_UNET, ROBOMIMIC_ENCODER, Layout
from dpa_ros.checkpoint.importers.options import image_size, read_pinned_sampler, steps_that_fit, vector_size
from dpa_ros.checkpoint.pitfalls import warn_of_standardised_actions
from dpa_ros.checkpoint.statistics import Normaliser
from dpa_ros.checkpoint.tensors import StoredTensor, Tensors
from dpa_ros.checkpoint.weights import build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import MAX_VECTOR_SIZE, ActionSpec, EncoderSpec, ImageInput, PolicySpec, UnetSpec, VectorInput

logger = logging.getLogger(__name__)

_BACKBONES = {"ResNet18Conv": 18, "ResNet50Conv": 50}
_TRAINING_RANDOMIZERS = ("ColorRandomizer", "GaussianNoiseRandomizer")  # which do nothing in evaluation
_MAX_AXES = 8
_RANGE_SHARE = 0.999999  # min_max maps the training range to this much of -1 to 1


def load_robomimic(payload: dict[str, Any], settings: Config) -> DiffusionPolicy:
    settings.refuse_unknown()
    saved = Config(payload, "the checkpoint", "'s ")
    saved.choice("algo_name", ["diffusion_policy"])
    config = _parsed(saved.text("config"))
    algo, train = config.table("algo"), config.table("train")
    algo.table("unet").insist({"enabled": True})
    which = "ema" if algo.table("ema").flag("enabled") else "nets"
    tensors = state_dict(saved.table("model").value(which), f"model.{which}")
    # After training on several data sets there is one for each, and the network was built from the first.
    shapes = saved.value("shape_metadata")
    shapes = Config(shapes[0] if isinstance(shapes, list) and shapes else shapes, "shape_metadata")

    inputs, encoders = _inputs(config.table("observation"), shapes.table("all_shapes"), saved, tensors)
    action, is_standardised = _action(train, saved, shapes.size("ac_dim"))
    kind = "ddpm" if algo.table("ddpm").flag("enabled") else "ddim"
    scheduler, steps = algo.table(kind), algo.table("horizon")
    scheduler.insist({"enabled": True})
    sampler = read_pinned_sampler(scheduler, kind, scheduler.integer("num_inference_timesteps"))
    scheduler.refuse_unknown()
    obs_steps, horizon = steps.integer("observation_horizon"), steps.integer("prediction_horizon")
    spec = PolicySpec(
        inputs=tuple(inputs),
        action=action,
        encoders=tuple(encoders.values()),
        unet=UnetSpec(_widths(tensors)),
        sampler=sampler,
        obs_steps=obs_steps,
        horizon=horizon,
        action_steps=steps_that_fit(steps.integer("action_horizon"), obs_steps - 1, horizon),
        first_action=obs_steps - 1,
    )
    if (stacked := train.integer("frame_stack", obs_steps)) != obs_steps:
        logger.warning(
            "train.frame_stack is %d, but observation_horizon is %d, so training did not line up the observations and "
            "actions as they are used; make them equal, and train again",
            *(stacked, obs_steps),
        )
    if is_standardised:
        warn_of_standardised_actions(spec)
    layout = Layout("policy.noise_pred_net.", ORIGINAL_UNET, list(encoders), ROBOMIMIC_ENCODER)
    return build_model(spec, tensors, layout.stored_name)


def _parsed(text: str) -> Config:
    if len(text) > MAX_JSON_BYTES:
        raise InputError(f"its config is over {MAX_JSON_BYTES // 2**20} MiB, too large to be a policy's settings")
    try:
        return Config(json.loads(text), "config")
    except (ValueError, RecursionError) as error:
        raise InputError(f"its config is not valid JSON ({error}); download or copy the file again") from None


def _widths(tensors: Tensors) -> tuple[int, ...]:
    """robomimic 0.5 ignores the sizes in `algo.unet`, so only the weights can be believed."""
    widths: list[int] = []
    while norm := tensors.get(f"policy.noise_pred_net.down_modules.{len(widths)}.0.blocks.0.block.1.weight"):
        widths.append(math.prod(norm.shape))
    return tuple(widths) or UnetSpec.widths


def _inputs(
    observation: Config, shapes: Config, saved: Config, tensors: Tensors
) -> tuple[list[ImageInput | VectorInput], dict[str, EncoderSpec]]:
    """The inputs in the order of `shapes`, and the encoders by the prefix of their weights."""
    listed, options = observation.table("modalities").table("obs"), observation.table("encoder")
    kinds = {name: kind for kind in listed.names() for name in listed.texts(kind)}
    statistics = saved.table("obs_normalization_stats") if "obs_normalization_stats" in saved else None
    inputs, encoders = list[ImageInput | VectorInput](), dict[str, EncoderSpec]()
    for name in (name for name in shapes.names() if name in kinds):
        if kinds[name] == "low_dim":
            options.table("low_dim", {}).insist({"core_class": None})
            _crops(options.table("low_dim", {}), _TRAINING_RANDOMIZERS)
            size = vector_size(name, shapes.sizes(name))
            normaliser = _normaliser(statistics.table(name), size) if statistics else Normaliser.identity(size)
            inputs.append(normaliser.vector(name))
            continue
        if kinds[name] != "rgb":
            raise InputError(f"{name} is a {kinds[name]} input, which is not supported; dpa_ros runs low_dim and rgb")
        if statistics and name in statistics:
            raise InputError(
                f"camera {name!r} has statistics for each pixel, with which robomimic cannot run it either; "
                "train with hdf5_normalize_obs false"
            )
        camera = _camera(ImageInput(name, image_size(shapes, name), len(encoders)), options.table("rgb"))
        prefix = f"policy.obs_encoder.nets.obs.obs_nets.{name}."
        encoders[prefix] = _encoder(options.table("rgb"), tensors, prefix)
        tidy_robomimic_head(tensors, prefix, camera)
        inputs.append(camera)
    return inputs, encoders


def _crops(options: Config, supported: tuple[str, ...]) -> list[tuple[int, int]]:
    """The size that each `CropRandomizer` leaves."""
    keys: dict[str, object] = {"obs_randomizer_class": None, "obs_randomizer_kwargs": {}}
    kinds, arguments = (each if isinstance(each, list) else [each] for each in map(options.value, keys, keys.values()))
    crops = []
    for pair in zip(kinds, arguments, strict=False):
        randomizer = Config(dict(zip(keys, (pair[0], pair[1] or {}), strict=True)), options.name)
        if randomizer.choice("obs_randomizer_class", [None, *supported]) == "CropRandomizer":
            crop = randomizer.table("obs_randomizer_kwargs")
            crop.insist({"pos_enc": False})
            crop.fill_in({"crop_height": 76, "crop_width": 76})
            crops.append((crop.size("crop_height"), crop.size("crop_width")))
    return crops


def _camera(camera: ImageInput, options: Config) -> ImageInput:
    """robomimic rounds a centre crop's offset down. An odd margin's last pixel is cut first, to make it even."""
    origin, size = np.zeros(2, int), camera.size
    for crop in _crops(options, ("CropRandomizer", *_TRAINING_RANDOMIZERS)):
        replace(camera, size=size, crop=crop)  # refuses a crop that does not fit
        origin, size = origin + np.subtract(size, crop) // 2, crop
    if size == camera.size:
        return camera
    height, width = (2 * origin + size).tolist()
    return replace(camera, crop=size, region=None if (height, width) == camera.size else (0, 0, height, width))


def _encoder(options: Config, tensors: Tensors, prefix: str) -> EncoderSpec:
    options.choice("core_class", ["VisualCore"])
    core = _arguments(options, "core_kwargs")
    core.insist({"pool_class": "SpatialSoftmax", "flatten": True})
    _arguments(core, "backbone_kwargs").insist({"input_coord_conv": False})
    pool = _arguments(core, "pool_kwargs")
    pool.insist({"output_variance": False})
    depth = _BACKBONES[core.choice("backbone_class", _BACKBONES, "ResNet18Conv")]
    encoder = EncoderSpec(depth, keypoints=pool.integer("num_kp", 32))
    size = encoder.features
    if core.value("feature_dimension", 64) is None:  # the keypoints go straight to the ReLU
        tensors[f"{prefix}nets.3.weight"] = StoredTensor((size, size), lambda: torch.eye(size))
        tensors[f"{prefix}nets.3.bias"] = StoredTensor((size,), lambda: torch.zeros(size))
        return encoder
    outputs = core.integer("feature_dimension", 64)
    return encoder if outputs == size else replace(encoder, outputs=outputs)


def _arguments(table: Config, key: str) -> Config:
    return Config(table.value(key, None) or {}, table.full_name(key))


def _action(train: Config, saved: Config, size: int) -> tuple[ActionSpec, bool]:
    """The action, and whether some of it was normalised by its mean and deviation."""
    if "action_normalization_stats" not in saved:
        return Normaliser.identity(size).action(), False
    statistics, options = saved.table("action_normalization_stats"), _arguments(train, "action_config")
    keys = train.texts("action_keys")
    parts = [_normaliser(statistics.table(key)) for key in keys]
    if (total := sum(len(part.unit) for part in parts)) != size:
        raise InputError(f"the statistics of {list(keys)} have {total} values, but ac_dim is {size}; check action_keys")
    modes = [_arguments(options, key).choice("normalization", [None, "min_max", "gaussian"], None) for key in keys]
    origin, unit = np.concatenate([part.origin for part in parts]), np.concatenate([part.unit for part in parts])
    normaliser = Normaliser(origin, unit)
    # Only min_max tells the training range, and not for a value that never moved, whose scale is 1.
    if set(modes) == {"min_max"} and 1 not in unit:
        normaliser = normaliser.with_range(origin - _RANGE_SHARE * unit, origin + _RANGE_SHARE * unit, "the action")
    return normaliser.action(), "gaussian" in modes


def _normaliser(statistics: Config, size: int | None = None) -> Normaliser:
    """Here `offset` and `scale` are the origin and the unit: the opposite of Stanford's."""
    origin, unit = (_flattened(statistics, key) for key in ("offset", "scale"))
    if not len(origin) == len(unit) == (size or len(unit)):
        raise InputError(
            f"{statistics.name} has {len(origin)} offsets and {len(unit)} scales, but needs {size or len(unit)} of each"
        )
    return Normaliser(origin, unit)


def _flattened(statistics: Config, key: str) -> np.ndarray:
    values = statistics.value(key)
    for _ in range(_MAX_AXES):  # a pickled list may hold itself
        is_nested = isinstance(values, list) and all(isinstance(row, list) for row in values)
        if is_nested and sum(map(len, values)) <= MAX_VECTOR_SIZE:
            values = [value for row in values for value in row]
    return np.array(Config({key: values}, statistics.name).numbers(key), np.float64)
