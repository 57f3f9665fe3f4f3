"""Settings that the families spell alike, since all descend from one code base and from diffusers."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

from dpa_ros.checkpoint.config import Config
from dpa_ros.errors import InputError
from dpa_ros.spec import BETA_SCHEDULES, MAX_VECTOR_SIZE, PREDICTIONS, RESNET_DEPTHS, SamplerSpec, UnetSpec

logger = logging.getLogger(__name__)

RESNETS = {f"resnet{depth}": depth for depth in RESNET_DEPTHS}


def read_unet(config: Config, film_key: str, defaults: UnetSpec) -> UnetSpec:
    return UnetSpec(
        widths=config.sizes("down_dims", default=defaults.widths) or (),
        kernel_size=config.integer("kernel_size", defaults.kernel_size),
        groups=config.integer("n_groups", defaults.groups),
        time_size=config.integer("diffusion_step_embed_dim", defaults.time_size),
        film_scale=config.flag(film_key, defaults.film_scale),
    )


def read_sampler(config: Config, steps: int | None, defaults: SamplerSpec) -> SamplerSpec:
    """`steps` of None means every training step."""
    train_steps = config.integer("num_train_timesteps", defaults.train_steps)
    clip = config.number("clip_sample_range", 1.0)
    return SamplerSpec(
        kind=defaults.kind,
        steps=train_steps if steps is None else steps,
        train_steps=train_steps,
        prediction=config.choice("prediction_type", PREDICTIONS, defaults.prediction),
        beta_schedule=config.choice("beta_schedule", BETA_SCHEDULES, defaults.beta_schedule),
        beta_start=config.number("beta_start", defaults.beta_start),
        beta_end=config.number("beta_end", defaults.beta_end),
        clip=clip if config.flag("clip_sample", True) else None,
    )


def read_pinned_sampler(scheduler: Config, kind: str, steps: int | None) -> SamplerSpec:
    """A scheduler of diffusers, with its defaults, in a code base that pins version 0.11.1."""
    sampler = read_sampler(scheduler, steps, SamplerSpec(kind, train_steps=1000, beta_schedule="linear"))
    if sampler.steps < sampler.train_steps if kind == "ddpm" else sampler.prediction == "sample":
        logger.warning(
            "%s follows current diffusers here; diffusers 0.11.1, which Stanford and robomimic pin, gave other actions",
            "DDPM with fewer steps than in training" if kind == "ddpm" else "DDIM with sample prediction",
        )
    if kind == "ddpm":
        scheduler.insist({"steps_offset": 0, "set_alpha_to_one": True})
        return sampler
    offset, ends_clean = scheduler.integer("steps_offset", 0), scheduler.flag("set_alpha_to_one", True)
    return replace(sampler, ddim_offset=offset, ddim_ends_clean=ends_clean)


def image_size(config: Config, key: str) -> tuple[int, int]:
    """Height and width, from a shape with the channels first."""
    channels, height, width = config.sizes(key, 3)
    if channels != 3:
        raise InputError(
            f"{config.full_name(key)} has {channels} channels; dpa_ros runs RGB cameras, (3, height, width)"
        )
    return height, width


def vector_size(name: str, shape: tuple[int, ...]) -> int:
    """How many values it has once it is flattened, if that is few enough to allocate."""
    if (size := math.prod(shape)) > MAX_VECTOR_SIZE:
        raise InputError(f"{name} has {size:,} values, over the limit of {MAX_VECTOR_SIZE:,}; check its shape")
    return size


def steps_that_fit(action_steps: int, first_action: int, horizon: int) -> int:
    """The originals slice the horizon, which quietly stops at its end."""
    if not 0 < horizon - first_action < action_steps <= horizon:
        return action_steps
    logger.warning(
        "n_action_steps is %d, but the horizon ends after %d actions, so chunks have that many, as in the original",
        action_steps,
        horizon - first_action,
    )
    return horizon - first_action
