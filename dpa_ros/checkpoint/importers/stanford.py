"""Workspace checkpoints of real-stanford/diffusion_policy: its three UNet and two transformer policies."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers import names, workspace
from dpa_ros.checkpoint.importers.keypoints import tidy_robomimic_head
from dpa_ros.checkpoint.importers.options import RESNETS, read_unet, steps_that_fit
from dpa_ros.checkpoint.statistics import floats
from dpa_ros.checkpoint.tensors import StoredTensor, Tensors
from dpa_ros.checkpoint.weights import build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.transformer import causal_mask
from dpa_ros.spec import EncoderSpec, ImageInput, PolicySpec, TransformerSpec, UnetSpec, VectorInput

logger = logging.getLogger(__name__)

_HYBRID, _IMAGE, _LOWDIM = "DiffusionUnetHybridImagePolicy", "DiffusionUnetImagePolicy", "DiffusionUnetLowdimPolicy"
_HYBRID_TRANSFORMER, _LOWDIM_TRANSFORMER = "DiffusionTransformerHybridImagePolicy", "DiffusionTransformerLowdimPolicy"
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_LOWDIM_DEFAULTS = TransformerSpec(width=768, layers=12, heads=12, causal=False)


class _Inputs(NamedTuple):
    items: list[ImageInput | VectorInput]
    encoders: dict[str, EncoderSpec]  # by the prefix of their weights
    rules: names.Rules = ()


def load_stanford(config: Config, state_dicts: object, settings: Config) -> DiffusionPolicy:
    policy = config.table("policy")
    kind = workspace.class_name(policy, (_HYBRID, _IMAGE, _LOWDIM, _HYBRID_TRANSFORMER, _LOWDIM_TRANSFORMER))
    tensors = workspace.trained_weights(config, state_dicts)
    antialias = settings.flag("antialias", None)
    settings.refuse_unknown()

    obs_steps, horizon, action_steps = (policy.integer(key) for key in ("n_obs_steps", "horizon", "n_action_steps"))
    first_action = obs_steps - 1
    is_lowdim, is_transformer = kind in (_LOWDIM, _LOWDIM_TRANSFORMER), kind not in (_HYBRID, _IMAGE, _LOWDIM)
    if kind == _LOWDIM:
        if policy.flag("obs_as_local_cond", None):
            raise InputError(
                f"{policy.full_name('obs_as_local_cond')} is true, and local conditioning is not supported; "
                "dpa_ros runs global conditioning or inpainting"
            )
        first_action += not policy.flag("oa_step_convention", False)
    if (is_lowdim or is_transformer) and policy.flag("pred_action_steps_only", False):
        horizon, first_action = action_steps, 0
    if is_lowdim:
        inputs = _Inputs([workspace.read_normaliser(tensors, "obs", (policy.size("obs_dim"),)).vector("obs")], {})
        action_dim = policy.size("action_dim")
    else:
        inputs = _image_inputs(policy, tensors, antialias) if kind == _IMAGE else _hybrid_inputs(policy, tensors)
        (action_dim,) = policy.table("shape_meta").table("action").sizes("shape", 1)
    denoiser = _denoiser(policy, kind)
    spec = PolicySpec(
        inputs=tuple(inputs.items),
        action=workspace.read_normaliser(tensors, "action", (action_dim,)).action(),
        encoders=tuple(inputs.encoders.values()),
        unet=denoiser if isinstance(denoiser, UnetSpec) else None,
        transformer=denoiser if isinstance(denoiser, TransformerSpec) else None,
        sampler=workspace.read_scheduler(policy),
        obs_steps=obs_steps,
        horizon=horizon,
        action_steps=steps_that_fit(action_steps, first_action, horizon),
        first_action=first_action,
        inpaint=not policy.flag("obs_as_cond" if is_transformer else "obs_as_global_cond", not is_lowdim),
    )
    policy.insist(workspace.FIXED_STEP_OPTIONS)
    policy.refuse_unknown(workspace.HYDRA_KEYS)
    if latency := config.value("n_latency_steps", 0):
        logger.warning("n_latency_steps is %s: chunks keep those leading actions, as the policy gives them", latency)

    weights = workspace.without_statistics(tensors)
    rules = names.ORIGINAL_UNET
    if isinstance(denoiser, TransformerSpec):
        _tidy_transformer(weights, "model.", spec, denoiser)
        rules = names.transformer_rules(denoiser.has_memory)
    return build_model(spec, weights, names.Layout("model.", rules, list(inputs.encoders), inputs.rules).stored_name)


def _denoiser(policy: Config, kind: str) -> UnetSpec | TransformerSpec:
    if kind in (_HYBRID, _IMAGE):
        return read_unet(policy, "cond_predict_scale", UnetSpec())
    if kind == _HYBRID_TRANSFORMER:
        return _read_transformer(policy, TransformerSpec())
    model = policy.table("model")
    denoiser: UnetSpec | TransformerSpec
    if kind == _LOWDIM:
        workspace.class_name(model, ["ConditionalUnet1D"])
        denoiser = read_unet(model, "cond_predict_scale", UnetSpec(kernel_size=3, film_scale=False))
        sizes = ["input_dim", "global_cond_dim"]
    else:
        workspace.class_name(model, ["TransformerForDiffusion"])
        denoiser = _read_transformer(model, _LOWDIM_DEFAULTS)
        sizes = ["input_dim", "output_dim", "horizon", "n_obs_steps", "cond_dim", "obs_as_cond"]
    model.refuse_unknown((*workspace.HYDRA_KEYS, *sizes))  # the weights' shapes vouch for these
    return denoiser


def _hybrid_inputs(policy: Config, tensors: Tensors) -> _Inputs:
    crop, central = policy.sizes("crop_shape", 2, (76, 76)), policy.flag("eval_fixed_crop", False)
    encoder = EncoderSpec(norm="group" if policy.flag("obs_encoder_group_norm", False) else "batch", keypoints=32)
    inputs = _Inputs([], {}, names.ROBOMIMIC_ENCODER)
    for item in workspace.listed_inputs(policy.table("shape_meta"), tensors):
        if isinstance(item, ImageInput):
            item = replace(item, encoder=len(inputs.encoders), crop=crop)
            prefix = f"obs_encoder.obs_nets.{item.name}."
            inputs.encoders[prefix] = encoder
            tidy_robomimic_head(tensors, prefix, item)
        inputs.items.append(item)
    if crop and not central and inputs.encoders:
        logger.warning(
            "eval_fixed_crop is false, so the original crops at random even in use; dpa_ros crops the centre"
        )
    return inputs


def _image_inputs(policy: Config, tensors: Tensors, antialias: bool | None) -> _Inputs:
    options = policy.table("obs_encoder")
    workspace.class_name(options, ["MultiImageObsEncoder"])
    shared, group_norm = options.flag("share_rgb_model", False), options.flag("use_group_norm", False)
    norm = "group" if group_norm and not shared else "batch"  # the original never converts a shared backbone
    crops = options.flag("random_crop", True)  # without it, the original builds a centre crop but never applies it
    mean, std = (_IMAGENET_MEAN, _IMAGENET_STD) if options.flag("imagenet_norm", False) else (np.zeros(3), np.ones(3))

    listed = sorted(workspace.listed_inputs(options.table("shape_meta"), tensors), key=lambda item: item.name)
    inputs = _Inputs([], {}, names.TORCHVISION_ENCODER)
    for camera in (item for item in listed if isinstance(item, ImageInput)):
        prefix = f"obs_encoder.key_model_map.{'rgb' if shared else camera.name}."
        inputs.encoders[prefix] = EncoderSpec(_resnet_depth(options.table("rgb_model"), camera.name), norm=norm)
        # Resizing and cropping commute with ImageNet's normalisation, so it joins the first one.
        camera = replace(
            camera,
            encoder=len(inputs.encoders) - 1,
            scale=floats(np.array(camera.scale) / std),
            offset=floats((np.array(camera.offset) - mean) / std),
            resize=_size_for(camera.name, options, "resize_shape"),
            antialias=bool(antialias),
            crop=_size_for(camera.name, options, "crop_shape") if crops else None,
        )
        if antialias is None and camera.resized_size != camera.size:
            logger.warning(
                "Resizing %r without antialiasing, as the pinned torchvision 0.13 does; if it was trained with 0.17 "
                "or later, write `antialias: true` in a .yaml file named after the checkpoint",
                camera.name,
            )
        inputs.items.append(camera)
    inputs.items.extend(item for item in listed if isinstance(item, VectorInput))
    options.refuse_unknown((*workspace.HYDRA_KEYS, "rgb_model", "resize_shape", "crop_shape"))
    return inputs


def _resnet_depth(model: Config, camera: str) -> int:
    if "_target_" not in model and camera in model:
        model = model.table(camera)
    workspace.class_name(model, ["get_resnet", "get_r3m"])
    depth = RESNETS[model.choice("name", RESNETS)]
    model.refuse_unknown((*workspace.HYDRA_KEYS, "weights", "pretrained", "progress", "zero_init_residual"))
    return depth


def _size_for(camera: str, options: Config, key: str) -> tuple[int, int] | None:
    """A size that is given once for all cameras, or once for each."""
    if isinstance(options.value(key, None), dict):
        return options.table(key).sizes(camera, 2)
    return options.sizes(key, 2, None)


def _read_transformer(config: Config, defaults: TransformerSpec) -> TransformerSpec:
    config.ignore("p_drop_emb", "p_drop_attn")  # for training only
    has_memory, memory_layers = config.flag("time_as_cond", True), config.integer("n_cond_layers", 0)
    return TransformerSpec(
        width=config.integer("n_emb", defaults.width),
        layers=config.integer("n_layer", defaults.layers),
        heads=config.integer("n_head", defaults.heads),
        causal=config.flag("causal_attn", defaults.causal),
        has_memory=has_memory,
        memory_layers=memory_layers if has_memory else 0,
    )


def _tidy_transformer(tensors: Tensors, prefix: str, spec: PolicySpec, transformer: TransformerSpec) -> None:
    """Drops the positions that inference never reaches, and the masks, after checking that they are the model's."""
    rows, memory = spec.horizon + (not transformer.has_memory), 1 + (0 if spec.inpaint else spec.obs_steps)
    for key, count in ((f"{prefix}pos_emb", rows), (f"{prefix}cond_pos_emb", memory)):
        if (stored := tensors.get(key)) and len(stored.shape) == 3 and stored.shape[1] > count:
            tensors[key] = StoredTensor((stored.shape[0], count, stored.shape[2]), partial(_first, stored, count))
    if not transformer.causal:
        return
    for key, columns, ahead in ((f"{prefix}mask", rows, 0), (f"{prefix}memory_mask", memory, 1)):
        if ahead and spec.inpaint:
            continue
        mask = tensors.pop(key).read().float() if key in tensors else torch.empty(0)
        if mask.ndim != 2 or not torch.equal(mask[:rows, :columns], causal_mask(rows, columns, ahead)):
            raise InputError(
                f"{key} is missing, or is not the causal mask of {rows} x {columns} that the config describes; "
                "check causal_attn, horizon and n_obs_steps"
            )


def _first(positions: StoredTensor, count: int) -> torch.Tensor:
    return positions.read()[:, :count]
