"""What the Stanford code's checkpoints share with those of its fork UMI: the container, statistics and sampler."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from dpa_ros.checkpoint.archive import state_dict
from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers.options import image_size, read_pinned_sampler, vector_size
from dpa_ros.checkpoint.statistics import Normaliser, floats, read_statistic
from dpa_ros.checkpoint.tensors import Tensors
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput, SamplerSpec, VectorInput

_STATISTICS = "normalizer.params_dict."
HYDRA_KEYS = ("_convert_", "_recursive_")
_SCHEDULERS = {"DDPMScheduler": "ddpm", "DDIMScheduler": "ddim"}
_FIXED_SCHEDULER_OPTIONS = {
    "timestep_spacing": "leading",
    "thresholding": False,
    "rescale_betas_zero_snr": False,
}
# The policy hands these to the scheduler's step.
FIXED_STEP_OPTIONS = {"eta": 0, "use_clipped_model_output": False}


def trained_weights(config: Config, state_dicts: object) -> Tensors:
    saved = Config(state_dicts, "state_dicts")
    name = "ema_model" if config.table("training", {}).flag("use_ema", False) else "model"
    if name not in saved:
        raise InputError(
            f"{saved.full_name(name)} is missing, and cfg.training.use_ema picks it; the file has only "
            f"{saved.names()}, so use the whole checkpoint, or save it again with use_ema changed"
        )
    return state_dict(saved.value(name), name)


def without_statistics(tensors: Tensors) -> Tensors:
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(_STATISTICS)}


def class_name(table: Config, choices: Collection[str]) -> str:
    name = table.text("_target_").rpartition(".")[2]
    if name not in choices:
        raise InputError(f"{table.name} is a {name!r}, which is not supported; dpa_ros runs {' or '.join(choices)}")
    return name


def read_scheduler(policy: Config) -> SamplerSpec:
    scheduler = policy.table("noise_scheduler")
    kind = _SCHEDULERS[class_name(scheduler, _SCHEDULERS)]
    sampler = read_pinned_sampler(scheduler, kind, policy.integer("num_inference_steps", None))
    scheduler.choice("variance_type", ["fixed_small", "fixed_small_log"], "fixed_small")  # one variance, two routes
    scheduler.insist(_FIXED_SCHEDULER_OPTIONS)
    scheduler.refuse_unknown(HYDRA_KEYS)
    return sampler


def read_normaliser(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Normaliser:
    size = vector_size(name, shape)

    def read(statistic: str) -> np.ndarray:
        return read_statistic(tensors, f"{_STATISTICS}{name}.{statistic}", size, shape[-1])

    scale, offset = read("scale"), read("offset")
    if not scale.all():
        raise InputError(f"the statistic {_STATISTICS}{name}.scale holds a 0, so it cannot be undone; refit it")
    normaliser = Normaliser(-offset / scale, 1 / scale)
    # The identity normaliser stores a single made-up range for all the values.
    stored_min = tensors.get(f"{_STATISTICS}{name}.input_stats.min")
    if stored_min is None or math.prod(stored_min.shape) < shape[-1]:
        return normaliser
    return normaliser.with_range(read("input_stats.min"), read("input_stats.max"), name)


def listed_inputs(shape_meta: Config, tensors: Tensors) -> list[ImageInput | VectorInput]:
    """The inputs in their stored order, with nothing but the normaliser applied."""
    listed, items = shape_meta.table("obs"), list[ImageInput | VectorInput]()
    for name in listed.names():
        entry = listed.table(name)
        if entry.choice("type", ["rgb", "low_dim"], "low_dim") == "low_dim":
            items.append(read_normaliser(tensors, name, entry.sizes("shape")).vector(name))
            continue
        scale, offset = (read_statistic(tensors, f"{_STATISTICS}{name}.{key}", 1) for key in ("scale", "offset"))
        items.append(ImageInput(name, image_size(entry, "shape"), scale=floats(scale) * 3, offset=floats(offset) * 3))
    return items
