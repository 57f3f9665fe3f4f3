"""LeRobot's Diffusion Policy folders: `config.json` and `model.safetensors`, in every layout since 2024."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers.keypoints import take_grid
from dpa_ros.checkpoint.importers.lerobot_statistics import BUFFER_PREFIXES, Feature, read_statistics
from dpa_ros.checkpoint.importers.lerobot_steps import (
    NORMALISE,
    POSTPROCESSOR_NAME,
    PREPROCESSOR_NAME,
    UNNORMALISE,
    Pipelines,
    name_at,
    options_of,
    read_pipelines,
    with_anchor,
    with_crop_and_resize,
)
from dpa_ros.checkpoint.importers.names import LEROBOT_ENCODER, LEROBOT_UNET, Layout
from dpa_ros.checkpoint.importers.options import RESNETS, image_size, read_sampler, read_unet, steps_that_fit
from dpa_ros.checkpoint.pitfalls import warn_of_standardised_actions
from dpa_ros.checkpoint.statistics import floats
from dpa_ros.checkpoint.tensors import open_safetensors
from dpa_ros.checkpoint.weights import build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import EncoderSpec, ImageInput, PolicySpec, SamplerSpec, UnetSpec

logger = logging.getLogger(__name__)

CONFIG_NAME = "config.json"
TRAINING_CONFIG_NAME = "config.yaml"
WEIGHTS_NAME = "model.safetensors"
_STATE, _ENVIRONMENT, _ACTION = "observation.state", "observation.environment_state", "action"
_DEFAULT_MODES = {"VISUAL": "MEAN_STD", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
_NOT_FOR_INFERENCE = (
    *("device", "dtype", "trust_remote_code", "use_amp", "compile_model", "compile_mode", "gradient_checkpointing"),
    *("push_to_hub", "repo_id", "private", "tags", "license", "pretrained_path", "pretrained_revision"),
    *("drop_n_last_frames", "crop_is_random", "pretrained_backbone_weights", "do_mask_loss_for_padding"),
    *("optimizer_lr", "optimizer_betas", "optimizer_eps", "optimizer_weight_decay"),
    *("scheduler_name", "scheduler_warmup_steps"),
    *("relative_exclude_joints", "action_feature_names"),  # the relative step has its own copy
)


class _Features(NamedTuple):
    state: Feature
    cameras: list[Feature]
    environment: list[Feature]  # one at most
    action: Feature


def load_lerobot(weights_path: Path, read_settings: Callable[[], Config], *, mapped: bool = False) -> DiffusionPolicy:
    config = Config.read(weights_path.with_name(CONFIG_NAME))
    check_policy_type(config)
    pipelines = read_pipelines(weights_path.parent)
    features = _early_features(config, weights_path.parent) if is_early(config) else _features(config, pipelines)
    if config.flag("use_peft", None):
        raise InputError(
            "use_peft is true, and adapters are not supported; merge them into the weights, and save again"
        )
    # A config lists every field that its version knew, so each default is the behaviour from before the field.
    resize, crop = _resize_and_crop(config)
    encoder = EncoderSpec(
        depth=RESNETS[config.choice("vision_backbone", RESNETS, "resnet18")],
        norm="group" if config.flag("use_group_norm", True) else "batch",
        keypoints=config.integer("spatial_softmax_num_keypoints", 32),
    )
    separate = config.flag("use_separate_rgb_encoder_per_camera", False)
    prefixes = [f"diffusion.rgb_encoder.{index}." for index in range(len(features.cameras))]
    if prefixes and not separate:
        prefixes = ["diffusion.rgb_encoder."]
    unet = read_unet(config, "use_film_scale_modulation", UnetSpec((512, 1024, 2048), time_size=128))
    kind = config.choice("noise_scheduler_type", ["DDPM", "DDIM"], "DDPM").lower()
    sampler = read_sampler(config, config.integer("num_inference_steps", None), SamplerSpec(kind))
    obs_steps, horizon = config.integer("n_obs_steps", 2), config.integer("horizon", 16)
    action_steps = steps_that_fit(config.integer("n_action_steps", 8), obs_steps - 1, horizon)
    is_relative = config.flag("use_relative_actions", None)
    config.refuse_unknown(_NOT_FOR_INFERENCE)

    with open_safetensors(weights_path, mapped=mapped) as stored:
        observed = [features.state, *features.cameras, *features.environment]
        inputs, unnormaliser = read_statistics(weights_path.parent, pipelines, stored, observed, features.action)
        cameras = []
        for index, feature in enumerate(features.cameras):
            name, normaliser = inputs[feature.name]
            scale, offset = map(floats, normaliser.forward())
            camera = ImageInput(name, (feature.shape[1], feature.shape[2]), index if separate else 0, scale, offset)
            camera = replace(camera, resize=resize, antialias=resize is not None)
            if pipelines:
                camera = with_crop_and_resize(camera, feature.name, pipelines, read_settings)
            cameras.append(replace(camera, crop=crop))
        state, *environment = (
            normaliser.vector(name)
            for name, normaliser in (inputs[feature.name] for feature in (features.state, *features.environment))
        )
        action = with_anchor(unnormaliser.action(), state, pipelines) if pipelines else unnormaliser.action()
        if is_relative and not action.anchored:
            raise InputError("use_relative_actions is true, but no step makes the actions absolute; restore it")
        spec = PolicySpec(
            inputs=(state, *cameras, *environment),
            action=action,
            encoders=(encoder,) * len(prefixes),
            unet=unet,
            sampler=sampler,
            obs_steps=obs_steps,
            horizon=horizon,
            action_steps=action_steps,
            first_action=obs_steps - 1,
        )
        if _action_mode(features.action, pipelines) == "MEAN_STD":
            warn_of_standardised_actions(spec)
        weights = {
            key.replace("_orig_mod.", ""): tensor
            for key, tensor in stored.items()
            if not key.startswith(BUFFER_PREFIXES)
        }
        for prefix, camera in zip(prefixes, cameras, strict=False):
            take_grid(weights, f"{prefix}pool.pos_grid", camera, "xy")
        return build_model(
            spec, weights, Layout("diffusion.unet.", LEROBOT_UNET, prefixes, LEROBOT_ENCODER).stored_name
        )


def check_policy_type(config: Config) -> None:
    if "type" in config:
        config.choice("type", ["diffusion"])
    elif "down_dims" not in config:
        raise InputError(f"{CONFIG_NAME} describes another kind of model; dpa_ros runs LeRobot's diffusion policy")


def is_early(config: Config) -> bool:
    """Whether it is from before February 2025."""
    return "input_shapes" in config


def has_statistics(weights_path: Path) -> bool:
    if all(weights_path.with_name(name).exists() for name in (PREPROCESSOR_NAME, POSTPROCESSOR_NAME)):
        return True
    with open_safetensors(weights_path) as stored:
        return any(key.startswith(BUFFER_PREFIXES) for key in stored)


def _action_mode(action: Feature, pipelines: Pipelines | None) -> str:
    options = pipelines and options_of(pipelines.after, UNNORMALISE)
    return options.table("norm_map").text("ACTION", "IDENTITY") if options else action.mode


def _features(config: Config, pipelines: Pipelines | None) -> _Features:
    modes = config.table("normalization_mapping", _DEFAULT_MODES)

    def feature(table: Config, name: str) -> Feature:
        entry = table.table(name)
        kind = entry.text("type")
        return Feature(name, _shape(entry, "shape", kind == "VISUAL"), modes.text(kind, "IDENTITY"))

    inputs = config.table("input_features")
    kinds = {name: inputs.table(name).text("type") for name in inputs.names()}
    cameras = [name for name, kind in kinds.items() if kind == "VISUAL"]
    if len(cameras) > 1:
        cameras = _in_processor_order(cameras, config, pipelines)
    environment = [name for name, kind in kinds.items() if kind == "ENV"][:1]
    _note_unused(inputs, [_STATE, *cameras, *environment])
    return _Features(
        feature(inputs, _STATE),
        [feature(inputs, name) for name in cameras],
        [feature(inputs, name) for name in environment],
        feature(config.table("output_features"), _ACTION),
    )


def _in_processor_order(cameras: list[str], config: Config, pipelines: Pipelines | None) -> list[str]:
    """LeRobot never sorts a file's keys, but tools do, and the cameras then swap their weights and features."""
    order = None
    if pipelines and (options := options_of(pipelines.before, NORMALISE)):
        listed, names = options.table("features").names(), [name_at(pipelines.before, NORMALISE, c) for c in cameras]
        if set(names) <= set(listed) and not all(map(_is_sorted, (options, options.table("features")))):
            order = [camera for _, camera in sorted(zip(map(listed.index, names), cameras, strict=True))]
    if order and order != cameras and cameras == sorted(cameras):
        logger.warning(
            "Taking the cameras in the order %s of %s, since %s lists them sorted, as if by a tool",
            *(order, PREPROCESSOR_NAME, CONFIG_NAME),
        )
        return order
    if order != cameras and (order or _is_sorted(config)):
        logger.warning(
            "Taking the cameras in the order %s of %s, %s; if training listed them otherwise, reorder input_features",
            *(cameras, CONFIG_NAME, f"although {PREPROCESSOR_NAME} has {order}" if order else "whose keys are sorted"),
        )
    return cameras


def _is_sorted(table: Config) -> bool:
    return table.names() == sorted(table.names())


def _early_features(config: Config, folder: Path) -> _Features:
    """An early config has no `type`, and tells features apart by their names."""

    def feature(side: str, name: str) -> Feature:
        shape = _shape(config.table(f"{side}_shapes"), name, name.startswith("observation.image"))
        modes = config.table(f"{side}_normalization_modes")
        return Feature(name, shape, modes.text(name, "IDENTITY").upper())

    shapes = config.table("input_shapes")
    cameras = [name for name in shapes.names() if name.startswith("observation.image")]
    if len(cameras) > 1:
        cameras = _in_training_order(cameras, folder / TRAINING_CONFIG_NAME)
    environment = [name for name in shapes.names() if name == _ENVIRONMENT]
    _note_unused(shapes, [_STATE, *cameras, *environment])
    return _Features(
        feature("input", _STATE),
        [feature("input", name) for name in cameras],
        [feature("input", name) for name in environment],
        feature("output", _ACTION),
    )


def _in_training_order(cameras: list[str], path: Path) -> list[str]:
    """An early config.json was saved with its keys sorted, so only Hydra's config beside it keeps the order."""
    training = Config.read(path) if path.exists() else None
    if training is None or "policy" not in training:
        logger.warning(
            "Taking the cameras in the order %s. The training's %s is not beside the weights, and %s may have "
            "been sorted; if training listed them otherwise, reorder input_shapes there",
            *(cameras, path.name, CONFIG_NAME),
        )
        return cameras
    shapes = training.table("policy").table("input_shapes")
    ordered = [name for name in shapes.names() if name in cameras]
    if len(ordered) != len(cameras):
        raise InputError(f"{shapes.name} lacks some of the cameras {cameras}; if it is from another run, remove it")
    return ordered


def _shape(table: Config, key: str, is_camera: bool) -> tuple[int, ...]:
    return (3, *image_size(table, key)) if is_camera else table.sizes(key, 1)


def _note_unused(inputs: Config, used: list[str]) -> None:
    if unused := [name for name in inputs.names() if name not in used]:
        logger.info("%s lists %s, which LeRobot's diffusion policy never reads", CONFIG_NAME, unused)


def _resize_and_crop(config: Config) -> tuple[tuple[int, int] | None, tuple[int, int] | None]:
    resize, crop = config.sizes("resize_shape", 2, None), config.sizes("crop_shape", 2, (84, 84))
    ratio = config.number("crop_ratio", 1.0)
    if not 0 < ratio <= 1:
        raise InputError(f"{config.full_name('crop_ratio')} must be above 0 and at most 1, not {ratio}")
    if resize is None:
        return None, crop
    return resize, (int(resize[0] * ratio), int(resize[1] * ratio)) if ratio < 1 else None
