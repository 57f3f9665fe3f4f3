"""Small seeded specs, models and inputs for tests."""

import re
from dataclasses import replace

import numpy as np
import torch
from machine import need_engine

from dpa_ros.engine.eager import EagerEngine
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.guide import make_guide
from dpa_ros.model.schedule import make_schedule
from dpa_ros.policy import Policy
from dpa_ros.spec import (
    PREDICTIONS,
    SAMPLERS,
    ActionSpec,
    EncoderSpec,
    ImageInput,
    PolicySpec,
    SamplerSpec,
    TransformerSpec,
    UnetSpec,
    VectorInput,
)


def vector(name, size):
    return VectorInput(name, scale=(0.5,) * size, offset=(0.1,) * size)


def steady_sampler(kind, steps, prediction="epsilon", **changes):
    """A sampler that does not magnify the UNet's rounding, so that engines can be compared closely.

    With `epsilon`, the clean estimate takes the UNet's error times noise / signal. That ratio reaches 2,000 on the
    cosine schedule, and 1.3 on the linear one.
    """
    schedule = "linear" if prediction == "epsilon" else "squaredcos_cap_v2"
    return SamplerSpec(kind, steps, prediction=prediction, beta_schedule=schedule, **changes)


def small_spec(**changes):
    """A state-only policy, unless `changes` say otherwise."""
    fields = {
        "inputs": (vector("state", 5),),
        "action": ActionSpec(scale=(2.0, 3.0), offset=(1.0, -1.0)),
        "unet": UnetSpec(widths=(16, 32), time_size=16),
        "sampler": steady_sampler("ddim", 3),
    }
    return PolicySpec(**fields | changes)


def small_pusht_spec(**changes):
    """Takes and gives what the bundled policy does."""
    fields = {
        "inputs": (ImageInput("image", (96, 96), crop=(84, 84)), VectorInput("agent_pos", (1 / 256,) * 2, (-1.0,) * 2)),
        "action": ActionSpec((256.0,) * 2, (256.0,) * 2, low=(0.0,) * 2, high=(512.0,) * 2),
        "encoders": (EncoderSpec(width=16, keypoints=8),),
    }
    return small_spec(**fields | changes)


def random_spec(seed):
    """A state-only policy with awkward but legal sizes."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    levels, groups, action_dim = pick(1, 2, 3, 3, 4), pick(1, 2, 3, 4, 8, 8), pick(1, 2, 7, 14)
    first = 8 * pick(1, 2, 4, 5) * (3 if groups == 3 else 1)
    widths = (first, *(groups * pick(3, 4, 8, 10, 16) for _ in range(levels - 1)))
    horizon = 2 ** (levels - 1) * pick(2, 3, 4, 5, 9)
    return PolicySpec(
        inputs=(vector("state", pick(1, 5, 20)),),
        action=ActionSpec(tuple(rng.uniform(0.5, 2, action_dim).tolist()), tuple(rng.normal(size=action_dim).tolist())),
        unet=UnetSpec(widths, pick(1, 3, 5, 5, 7), groups, pick(8, 32), pick(True, True, False)),
        sampler=steady_sampler(pick(*SAMPLERS), pick(1, 2, 3), pick(*PREDICTIONS)),
        obs_steps=pick(1, 2),
        horizon=horizon,
        action_steps=horizon // 2,
        first_action=pick(0, 1),
        inpaint=pick(False, False, True),
    )


def random_transformer_spec(seed):
    """As `random_spec`. Any 12 seeds in a row have every mix of mask, memory and inpainting."""
    spec, rng = random_spec(seed), np.random.default_rng(seed)
    causal, (has_memory, inpaint), memory_layers = seed % 2, [(1, 0), (1, 1), (0, 1)][seed % 3], seed // 6 % 2 * 2
    width, heads = [(32, 4), (24, 3), (64, 1), (20, 2)][rng.integers(4)]
    transformer = TransformerSpec(width, 2, heads, bool(causal), bool(has_memory), memory_layers * has_memory)
    steps = {"horizon": spec.horizon + 1, "obs_steps": int(rng.integers(1, 4))}
    return replace(spec, unet=None, transformer=transformer, inpaint=bool(inpaint), **steps)


def random_model(spec, seed=0):
    """Norm layers get random parameters too: their defaults of 1 and 0 would hide mistakes."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = DiffusionPolicy(spec)
        for name, tensor in model.state_dict().items():
            if re.search(r"norm\d?\.(weight|running_var)$", name):
                tensor.uniform_(0.6, 1.4)
            elif re.search(r"(norm\d?\.(bias|running_mean)|proj[._]bias|positions)$", name):
                tensor.normal_(0, 0.2)
    return model.eval().requires_grad_(False)


def random_observation(spec, seed=0):
    rng = np.random.default_rng(seed)
    frames = {item.name: rng.integers(0, 256, spec.input_shape(item), np.uint8) for item in spec.cameras}
    return frames | {item.name: rng.standard_normal(spec.input_shape(item), np.float32) for item in spec.vectors}


def random_noise(spec, seed=0):
    return np.random.default_rng(seed).standard_normal(spec.noise_shape, np.float32)


def action_error(engine, model, counts=(0, 1), guided=0):
    """The largest distance from eager, over one chunk for each count of committed actions."""
    spec, errors = model.spec, []
    schedule = make_schedule(spec.sampler)
    eager = EagerEngine(model, schedule, torch.device("cpu"))
    for seed, count in enumerate(counts):
        rows = np.random.default_rng(seed).uniform(-1, 1, (count + guided, spec.action_dim)).astype(np.float32)
        guide = make_guide(spec, schedule, count, rows[count:]) if guided else None
        arguments = random_observation(spec, seed), random_noise(spec, seed), rows[:count], guide
        errors.append((engine.run(*arguments) - eager.run(*arguments)) / spec.action.scale)
    return np.abs(errors).max()


def policy_on(engine, model, **options):
    """Skips the test where that engine's hardware or compiler is absent."""
    need_engine(engine)
    return Policy(model, device="cpu" if engine == "eager" else "auto", engine=engine, **options)
