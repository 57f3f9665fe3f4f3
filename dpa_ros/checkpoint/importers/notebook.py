"""Bare state dicts of the Diffusion Policy notebooks. Shapes give the network; a YAML file or PushT gives the rest."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers.names import ORIGINAL_UNET, TORCHVISION_ENCODER, Layout
from dpa_ros.checkpoint.importers.options import read_sampler
from dpa_ros.checkpoint.statistics import Normaliser
from dpa_ros.checkpoint.tensors import Tensors, stored_weight
from dpa_ros.checkpoint.weights import build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import EncoderSpec, ImageInput, PolicySpec, SamplerSpec, UnetSpec

logger = logging.getLogger(__name__)

_VISION, _UNET = "vision_encoder.", "noise_pred_net."
_NOTEBOOK_SETTINGS = {
    "n_obs_steps": 2,
    "horizon": 16,
    "n_action_steps": 8,
    "n_groups": 8,
    "scheduler": "DDPM",
    "num_train_timesteps": 100,
    "beta_schedule": "squaredcos_cap_v2",
    "prediction_type": "epsilon",
    "clip_sample": True,
}
_NOTEBOOK_NAMES = {
    "obs_horizon": "n_obs_steps",
    "pred_horizon": "horizon",
    "action_horizon": "n_action_steps",
    "num_diffusion_iters": "num_train_timesteps",
}
# The range of the PushT demonstrations: the pusher's x and y, then the block's x, y and angle.
_PUSHT_MIN = (13.456424, 32.938293, 57.471767, 108.27995, 0.00021559125)
_PUSHT_MAX = (496.14618, 510.9579, 439.9153, 485.6641, 6.2830877)
_PUSHT_ACTION = {"min": (12.0, 25.0), "max": (511.0, 511.0)}


def load_notebook(tensors: Tensors, settings: Config, path: Path, settings_path: Path) -> DiffusionPolicy:
    prefix = _UNET if any(key.startswith(_UNET) for key in tensors) else ""
    if not any(key.startswith((f"{prefix}down_modules.", f"{prefix}final_conv.")) for key in tensors):
        raise InputError(
            f"{path.name} is no Diffusion Policy UNet: its keys start with {next(iter(tensors))!r}; dpa_ros reads "
            "the notebooks' state dicts, whole Stanford workspaces and LeRobot folders"
        )
    encoders = (_encoder(tensors),) if any(key.startswith(_VISION) for key in tensors) else ()
    defaults = _NOTEBOOK_SETTINGS | ({"image_size": (96, 96)} if encoders else {})
    settings.accept(_NOTEBOOK_NAMES)
    assumed = settings.fill_in(defaults)
    unet, action_dim, conditioning = _unet(tensors, prefix, settings.size("n_groups"))

    obs_steps = settings.size("n_obs_steps")
    state_size = conditioning // obs_steps - sum(encoder.features for encoder in encoders)
    if conditioning % obs_steps or state_size < 0:
        raise InputError(
            f"the weights take {conditioning} observation values, which {obs_steps} steps cannot make; "
            f"set n_obs_steps in {settings_path}"
        )
    state_name = "agent_pos" if encoders else "obs"
    if "stats" not in settings:
        if (action_dim, state_size) != (2, 2 if encoders else 5):
            raise _needs_statistics(settings_path, state_name, state_size, action_dim, assumed)
        state = {"min": _PUSHT_MIN[:state_size], "max": _PUSHT_MAX[:state_size]}
        settings.fill_in({"stats": {state_name: state, "action": _PUSHT_ACTION}})
        logger.warning(
            "%s holds no statistics. Its shapes are PushT's, so PushT's are used; for another task, put `stats` in %s",
            path.name,
            settings_path,
        )
    stats = settings.table("stats")
    vectors = [_normaliser(stats, name).vector(name) for name in stats.names() if name != "action"]
    action = _normaliser(stats, "action").action()
    for label, given, needed in (
        (" + ".join(item.name for item in vectors) or state_name, sum(item.size for item in vectors), state_size),
        ("action", action.size, action_dim),
    ):
        if given != needed:
            raise InputError(
                f"{stats.full_name(label)} needs a min and a max of {needed} values, but has {given}; "
                f"mend it, or check that n_obs_steps is {obs_steps}"
            )

    kind = settings.choice("scheduler", ["DDPM", "DDIM", "ddpm", "ddim"]).lower()
    spec = PolicySpec(
        inputs=(*(ImageInput("image", settings.sizes("image_size", 2)) for _ in encoders), *vectors),
        action=action,
        encoders=encoders,
        unet=unet,
        sampler=read_sampler(settings, settings.integer("num_inference_steps", None), SamplerSpec(kind)),
        obs_steps=obs_steps,
        horizon=settings.integer("horizon"),
        action_steps=settings.integer("n_action_steps"),
        first_action=obs_steps - 1,
    )
    settings.refuse_unknown()
    if assumed:
        logger.warning(
            "Assuming the notebook's %s; any that differed in training belong in %s",
            _listed(assumed),
            settings_path.name,
        )
    return build_model(spec, tensors, Layout(prefix, ORIGINAL_UNET, [_VISION], TORCHVISION_ENCODER).stored_name)


def _encoder(tensors: Tensors) -> EncoderSpec:
    deeper = 34 if f"{_VISION}layer1.2.conv1.weight" in tensors else 18
    return EncoderSpec(
        depth=50 if f"{_VISION}layer1.0.conv3.weight" in tensors else deeper,
        norm="batch" if f"{_VISION}bn1.running_mean" in tensors else "group",
    )


def _unet(tensors: Tensors, prefix: str, groups: int) -> tuple[UnetSpec, int, int]:
    """The UNet that the shapes describe, with its action size and its conditioning size."""

    def shape(key: str, axes: int) -> tuple[int, ...]:
        return stored_weight(tensors, prefix + key, axes).shape

    levels = len(
        {key.removeprefix(prefix).split(".")[1] for key in tensors if key.startswith(f"{prefix}down_modules.")}
    )
    convolutions = [shape(f"down_modules.{level}.0.blocks.0.block.0.weight", 3) for level in range(levels or 1)]
    width, action_dim, kernel_size = convolutions[0]
    _, time_size = shape("diffusion_step_encoder.1.weight", 2)
    film_size, context_size = shape("down_modules.0.0.cond_encoder.1.weight", 2)
    unet = UnetSpec(tuple(sizes[0] for sizes in convolutions), kernel_size, groups, time_size, film_size != width)
    return unet, action_dim, context_size - time_size


def _normaliser(stats: Config, name: str) -> Normaliser:
    limits = stats.table(name)
    low, high = (np.array(limits.numbers(key), np.float64) for key in ("min", "max"))
    limits.refuse_unknown()
    if len(low) != len(high):
        raise InputError(f"{limits.name} has a min of {len(low)} values and a max of {len(high)}; give as many of each")
    return Normaliser.between(low, high).with_range(low, high, limits.name)


def _needs_statistics(
    settings_path: Path, state_name: str, state_size: int, action_dim: int, assumed: dict[str, object]
) -> InputError:
    sizes = {state_name: state_size, "action": action_dim}
    entries = ", ".join(f"{name}: {{min: [{n} numbers], max: [{n} numbers]}}" for name, n in sizes.items() if n)
    return InputError(
        f"the statistics are missing: a notebook checkpoint holds none, and these shapes are not PushT's. Write "
        f"`stats: {{{entries}}}` in {settings_path}, with any setting that differs from these: {_listed(assumed)}"
    )


def _listed(settings: dict[str, object]) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.items())
