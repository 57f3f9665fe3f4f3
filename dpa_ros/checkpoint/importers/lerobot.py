"""LeRobot's `diffusion` and `multi_task_dit` folders: `config.json` and `model.safetensors`, in every layout."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers import lerobot_dit
from dpa_ros.checkpoint.importers import lerobot_processors as processors
from dpa_ros.checkpoint.importers.keypoints import take_grid
from dpa_ros.checkpoint.importers.lerobot_processors import POSTPROCESSOR_NAME, PREPROCESSOR_NAME, Feature, Pipelines
from dpa_ros.checkpoint.importers.lerobot_run import FrameSizes, run_frame_sizes, with_frame_size
from dpa_ros.checkpoint.importers.names import LEROBOT_ENCODER, LEROBOT_UNET, Layout
from dpa_ros.checkpoint.importers.options import RESNETS, image_size, read_sampler, read_unet, steps_that_fit
from dpa_ros.checkpoint.pitfalls import warn_of_standardised_actions
from dpa_ros.checkpoint.statistics import Normaliser, floats
from dpa_ros.checkpoint.tensors import Tensors, open_safetensors, unwrapped
from dpa_ros.checkpoint.weights import build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import EncoderSpec, ImageInput, PolicySpec, SamplerSpec, UnetSpec

logger = logging.getLogger(__name__)

CONFIG_NAME = "config.json"
TRAINING_CONFIG_NAME = "config.yaml"
WEIGHTS_NAME = "model.safetensors"
DIT = "multi_task_dit"
_STATE, _ENVIRONMENT, _ACTION = "observation.state", "observation.environment_state", "action"
_SEPARATE = "use_separate_rgb_encoder_per_camera"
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


def load_lerobot(
    weights_path: Path, settings: Config, hub_file: lerobot_dit.HubFile, *, mapped: bool = False
) -> DiffusionPolicy:
    folder = weights_path.parent
    config = Config.read(folder / CONFIG_NAME)
    is_dit = policy_type(config) == DIT
    pipelines = processors.read_pipelines(folder, processors.TOKENIZE) if is_dit else processors.read_pipelines(folder)
    features = _early_features(config, folder) if is_early(config) else _features(config, pipelines, is_dit)
    if config.flag("use_peft", None):
        raise InputError(
            "use_peft is true, and adapters are not supported; merge them into the weights, and save again"
        )
    # A config lists every field that its version knew, so each default is the behaviour from before the field.
    obs_steps, horizon = config.integer("n_obs_steps", 2), config.integer("horizon", 32 if is_dit else 16)
    action_steps = steps_that_fit(config.integer("n_action_steps", 24 if is_dit else 8), obs_steps - 1, horizon)

    with open_safetensors(weights_path, mapped=mapped) as wrapped:
        stored = unwrapped(wrapped)
        observed = [features.state, *features.cameras, *features.environment]
        inputs, unnormaliser = processors.read_statistics(folder, pipelines, stored, observed, features.action)
        cameras = _cameras(config, features.cameras, inputs, pipelines, settings, run_frame_sizes(folder))
        state, *environment = (
            normaliser.vector(name)
            for name, normaliser in (inputs[feature.name] for feature in (features.state, *features.environment))
        )
        action = processors.with_anchor(unnormaliser.action(), state, pipelines)
        if config.flag("use_relative_actions", None) and not action.anchored:
            raise InputError("use_relative_actions is true, but no step makes the actions absolute; restore it")

        weights = {key: tensor for key, tensor in stored.items() if not key.startswith(processors.BUFFER_PREFIXES)}
        encoded = cameras if config.flag(_SEPARATE, False) else cameras[:1]  # one for each encoder
        if is_dit:
            vision, text = lerobot_dit.clips(config, folder, hub_file)
            weights = lerobot_dit.without_tower_names(weights)
            networks, layout = _dit_networks(config, weights, encoded, pipelines, vision, text)
        else:
            networks, layout = _unet_networks(config, weights, encoded)
        config.refuse_unknown(_NOT_FOR_INFERENCE)
        spec = PolicySpec(
            inputs=(state, *cameras, *environment),
            action=action,
            obs_steps=obs_steps,
            horizon=horizon,
            action_steps=action_steps,
            first_action=obs_steps - 1,
            **networks,
        )
        if _action_mode(features.action, pipelines) == "MEAN_STD":
            warn_of_standardised_actions(spec)
        model = build_model(spec, weights, layout.stored_name)
    if model.text:
        model.text.read_tokenizer = text.read_tokenizer
    return model


def _cameras(
    config: Config,
    features: list[Feature],
    inputs: Mapping[str, tuple[str, Normaliser]],
    pipelines: Pipelines,
    settings: Config,
    sizes: FrameSizes,
) -> list[ImageInput]:
    """A frame's size is the settings file's word, or else the data's in `sizes`, or else the config's."""
    resize, crop = _dit_resize_and_crop(config, features) if policy_type(config) == DIT else _resize_and_crop(config)
    by_name = isinstance(settings.value("image_size", None), dict)
    stated_sizes, separate = settings.table("image_size") if by_name else settings, config.flag(_SEPARATE, False)
    # Beside a crop-and-resize step, one size for all cameras is that of the frames which the step crops.
    is_for_crops = not by_name and processors.options_of(pipelines.before, processors.CROP_RESIZE)
    cameras, cure = [], f"write `image_size: [height, width]` in {settings.name}, beside the weights"
    for index, feature in enumerate(features):
        name, normaliser = inputs[feature.name]
        scale, offset = map(floats, normaliser.forward())
        stated = stated_sizes.sizes(name if by_name else "image_size", 2, None)
        size = stated if stated and not is_for_crops else (feature.shape[1], feature.shape[2])
        camera = ImageInput(name, size, index if separate else 0, scale, offset, resize, antialias=resize is not None)
        camera = processors.with_crop_and_resize(camera, feature.name, pipelines, stated or sizes.get(name), cure)
        cameras.append(with_frame_size(replace(camera, crop=crop), {} if stated else sizes))
    stated_sizes.refuse_unknown()
    settings.refuse_unknown()
    return cameras


def _unet_networks(config: Config, weights: Tensors, cameras: list[ImageInput]) -> tuple[dict[str, Any], Layout]:
    """The spec's fields for the networks and the sampler, and where their weights are."""
    encoder = EncoderSpec(
        depth=RESNETS[config.choice("vision_backbone", RESNETS, "resnet18")],
        norm="group" if config.flag("use_group_norm", True) else "batch",
        keypoints=config.integer("spatial_softmax_num_keypoints", 32),
    )
    prefixes = _prefixes(config, len(cameras), "diffusion.rgb_encoder.", "diffusion.rgb_encoder.{}.")
    for prefix, camera in zip(prefixes, cameras, strict=True):
        take_grid(weights, f"{prefix}pool.pos_grid", camera, "xy")
    unet = read_unet(config, "use_film_scale_modulation", UnetSpec((512, 1024, 2048), time_size=128))
    networks = {"encoders": (encoder,) * len(prefixes), "unet": unet, "sampler": _diffusion(config)}
    return networks, Layout("diffusion.unet.", LEROBOT_UNET, prefixes, LEROBOT_ENCODER)


def _dit_networks(
    config: Config,
    weights: Tensors,
    cameras: list[ImageInput],
    pipelines: Pipelines,
    vision: lerobot_dit.Clip,
    text: lerobot_dit.Clip,
) -> tuple[dict[str, Any], Layout]:
    if (step := processors.options_of(pipelines.before, processors.TOKENIZE)) is None:
        raise InputError(
            f"{PREPROCESSOR_NAME} is missing, or has no {processors.TOKENIZE}; copy the whole pretrained_model folder"
        )
    config.ignore(*lerobot_dit.NOT_FOR_INFERENCE)
    dit, stem = lerobot_dit.read_dit(config), "observation_encoder.vision_encoder"
    prefixes = _prefixes(config, len(cameras), f"{stem}.model.", stem + "s.{}.model.")
    towers = [lerobot_dit.read_vision(vision, weights, *each) for each in zip(prefixes, cameras, strict=True)]
    networks = {
        "unet": None,
        "transformer": dit,
        "sampler": lerobot_dit.read_objective(config, _diffusion),
        "encoders": tuple(towers),
        "text": lerobot_dit.read_text_tower(text, weights, step, dit.width),
    }
    return networks, lerobot_dit.layout(dit, prefixes)


def _prefixes(config: Config, count: int, shared: str, separate: str) -> list[str]:
    pattern = separate if config.flag(_SEPARATE, False) else shared
    return [pattern.format(index) for index in range(count)]


def _diffusion(config: Config) -> SamplerSpec:
    kind = config.choice("noise_scheduler_type", ["DDPM", "DDIM"], "DDPM").lower()
    return read_sampler(config, config.integer("num_inference_steps", None), SamplerSpec(kind))


def policy_type(config: Config) -> str:
    if "type" not in config and "down_dims" not in config:
        raise InputError(f"{CONFIG_NAME} describes another kind of model; dpa_ros runs LeRobot's diffusion and {DIT}")
    return config.choice("type", ["diffusion", DIT]) if "type" in config else "diffusion"


def is_early(config: Config) -> bool:
    """Whether it is from before February 2025."""
    return "input_shapes" in config


def has_statistics(weights_path: Path) -> bool:
    if all(weights_path.with_name(name).exists() for name in (PREPROCESSOR_NAME, POSTPROCESSOR_NAME)):
        return True
    with open_safetensors(weights_path) as stored:
        return any(key.startswith(processors.BUFFER_PREFIXES) for key in unwrapped(stored))


def _action_mode(action: Feature, pipelines: Pipelines) -> str:
    options = processors.options_of(pipelines.after, processors.UNNORMALISE)
    return options.table("norm_map").text("ACTION", "IDENTITY") if options else action.mode


def _features(config: Config, pipelines: Pipelines, is_dit: bool) -> _Features:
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
    environment = [name for name, kind in kinds.items() if kind == "ENV" and not is_dit][:1]
    _note_unused(inputs, [_STATE, *cameras, *environment])
    return _Features(
        feature(inputs, _STATE),
        [feature(inputs, name) for name in cameras],
        [feature(inputs, name) for name in environment],
        feature(config.table("output_features"), _ACTION),
    )


def _in_processor_order(cameras: list[str], config: Config, pipelines: Pipelines) -> list[str]:
    """LeRobot never sorts a file's keys, but tools do, and the cameras then swap their weights and features."""
    order = None
    if options := processors.options_of(pipelines.before, processors.NORMALISE):
        listed = options.table("features").names()
        names = [processors.name_at(pipelines.before, processors.NORMALISE, camera) for camera in cameras]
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
        logger.info("%s lists %s, which the policy never reads", CONFIG_NAME, unused)


def _dit_resize_and_crop(
    config: Config, cameras: list[Feature]
) -> tuple[tuple[int, int] | None, tuple[int, int] | None]:
    """LeRobot drops a crop that does not fit."""
    resize, crop = config.sizes("image_resize_shape", 2, None), config.sizes("image_crop_shape", 2, (224, 224))
    sizes = [resize or camera.shape[1:] for camera in cameras]
    return resize, crop if crop and all(crop[0] <= height and crop[1] <= width for height, width in sizes) else None


def _resize_and_crop(config: Config) -> tuple[tuple[int, int] | None, tuple[int, int] | None]:
    resize, crop = config.sizes("resize_shape", 2, None), config.sizes("crop_shape", 2, (84, 84))
    ratio = config.number("crop_ratio", 1.0)
    if not 0 < ratio <= 1:
        raise InputError(f"{config.full_name('crop_ratio')} must be above 0 and at most 1, not {ratio}")
    if resize is None:
        return None, crop
    return resize, (int(resize[0] * ratio), int(resize[1] * ratio)) if ratio < 1 else None
