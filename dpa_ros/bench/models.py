"""The policies that are timed: the usual sizes with seeded weights, and any policy's UNet on its own."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from dpa_ros.bench.settings import MODEL_SIZES
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import (
    MAX_VECTOR_SIZE,
    ActionSpec,
    DitSpec,
    EncoderSpec,
    ImageInput,
    PolicySpec,
    SamplerSpec,
    TransformerSpec,
    UnetSpec,
    VectorInput,
    VitSpec,
)


def standard_spec(name: str) -> PolicySpec:
    """`arm` is what LeRobot's defaults train for six joints and two cameras, and `umi` what UMI's train for one arm.

    `transformer` is Stanford's image transformer as it is shipped for robomimic's tasks.
    `dit` is LeRobot's multi_task_dit for `arm`'s robot, with its task already encoded.
    The others are the notebook's PushT policy (ResNet-18 on two 96x96 frames, conditioning 1028) with that UNet.
    """
    if name == "transformer":
        cameras = tuple(
            ImageInput(view, (84, 84), index, crop=(76, 76)) for index, view in enumerate(("front", "wrist"))
        )
        return PolicySpec(
            inputs=(*cameras, _unscaled_input("state", 9)),
            action=_unscaled_action(10),
            encoders=(EncoderSpec(keypoints=32),) * len(cameras),
            unet=None,
            transformer=TransformerSpec(),
            horizon=10,
        )
    if name == "dit":
        cameras = tuple(ImageInput(view, (480, 640), crop=(224, 224)) for view in ("front", "wrist"))
        return PolicySpec(
            inputs=(_unscaled_input("state", 6), *cameras, _unscaled_input("task", DitSpec.width)),
            action=_unscaled_action(6),
            encoders=(VitSpec(quick_gelu=True, last_norm=False),),
            unet=None,
            transformer=DitSpec(),
            horizon=32,
            action_steps=24,
        )
    widths, horizon = MODEL_SIZES[name]
    if name == "umi":
        camera = ImageInput("wrist", (224, 224), region=(6, 6, 212, 212), resize=(224, 224))
        sizes = {"position": 3, "rotation": 6, "rotation_from_start": 6, "width": 1}
        return PolicySpec(
            inputs=(camera, *(_unscaled_input(*entry) for entry in sizes.items())),
            action=_unscaled_action(10),
            encoders=(VitSpec(),),
            unet=UnetSpec(widths, time_size=128),
            sampler=SamplerSpec("ddim", 16, train_steps=50),
            horizon=horizon,
            action_steps=horizon,
            first_action=0,
            by_input=True,
        )
    if name == "arm":
        cameras = (ImageInput("front", (480, 640), encoder=0), ImageInput("wrist", (480, 640), encoder=1))
        return PolicySpec(
            inputs=(_unscaled_input("state", 6), *cameras),
            action=_unscaled_action(6),
            encoders=(EncoderSpec(norm="batch", keypoints=32),) * len(cameras),
            unet=UnetSpec(widths, time_size=128),
            horizon=horizon,
            action_steps=32,
        )
    return PolicySpec(
        inputs=(ImageInput("image", (96, 96)), _unscaled_input("agent_pos", 2)),
        action=_unscaled_action(2),
        encoders=(EncoderSpec(),),
        unet=UnetSpec(widths),
        horizon=horizon,
    )


def standard_model(name: str) -> DiffusionPolicy:
    """One of `MODELS`, with seeded weights."""
    model = _without_weights(standard_spec(name))
    # PyTorch's own initialisation takes seconds for the wide UNet, on one thread.
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight")}
    with ThreadPoolExecutor() as pool:
        drawn = pool.map(_draw_weights, layers.values(), range(len(layers)))
        weights = {f"{name}.{key}": part[key] for name, part in zip(layers, drawn, strict=True) for key in part}
    random = np.random.default_rng(len(layers))
    for key, table in model.named_parameters():
        if key not in weights:  # tokens and positions, which belong to no layer
            weights[key] = torch.from_numpy(0.02 * random.standard_normal(tuple(table.shape), np.float32))
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False)


def unet_alone(model: DiffusionPolicy) -> DiffusionPolicy:
    """A policy with the same denoiser that takes features as they are, and gives normalised actions."""
    rows, features = model.spec.feature_shape
    starts = range(0, features, MAX_VECTOR_SIZE)
    inputs = tuple(_unscaled_input(f"features_{start}", min(features - start, MAX_VECTOR_SIZE)) for start in starts)
    action = _unscaled_action(model.spec.action_dim)
    spec = replace(model.spec, inputs=inputs, encoders=(), action=action, obs_steps=rows)
    alone = _without_weights(spec)
    alone.add_module(model.denoiser_name, model.denoiser)
    return alone


def seeded_observation(spec: PolicySpec, seed: int = 0) -> dict[str, np.ndarray]:
    """Random frames, and vectors from -1 to 1 or, where it is known, from the range seen in training."""
    random = np.random.default_rng(seed)
    observation: dict[str, np.ndarray] = {}
    for item in spec.inputs:
        shape = spec.input_shape(item)
        if isinstance(item, ImageInput):
            observation[item.name] = random.integers(0, 256, shape, np.uint8)
        else:
            observation[item.name] = random.uniform(item.low or -1, item.high or 1, shape).astype(np.float32)
    return observation


def _without_weights(spec: PolicySpec) -> DiffusionPolicy:
    with torch.device("meta"):
        return DiffusionPolicy(spec).eval()


def _draw_weights(layer: nn.Module, seed: int) -> dict[str, torch.Tensor]:
    """Uniform within 1 / sqrt(fan-in), as PyTorch draws them; around 1 for a norm's weight."""
    random = np.random.default_rng(seed)
    is_norm = isinstance(layer, (nn.GroupNorm, nn.BatchNorm2d, nn.LayerNorm))
    bound = 0.2 if is_norm else layer.get_parameter("weight").shape[1:].numel() ** -0.5
    weights = {}
    for name, parameter in layer.named_parameters():
        values = random.random(tuple(parameter.shape), np.float32)
        values *= 2 * bound
        values += (is_norm and name == "weight") - bound
        weights[name] = torch.from_numpy(values)
    if isinstance(layer, nn.BatchNorm2d):
        # About what such a convolution gives after a ReLU, so that the picture neither fades nor blows up.
        variance = torch.full((layer.num_features,), 0.25)
        weights |= {"running_mean": 0 * variance, "running_var": variance, "num_batches_tracked": torch.tensor(0)}
    return weights


def _unscaled_input(name: str, size: int) -> VectorInput:
    return VectorInput(name, (1.0,) * size, (0.0,) * size)


def _unscaled_action(size: int) -> ActionSpec:
    return ActionSpec((1.0,) * size, (0.0,) * size)
