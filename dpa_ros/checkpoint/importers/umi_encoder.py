"""UMI's `TimmObsEncoder`: which network a timm name stands for, and where its weights are."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers.names import Rules, numbered_resnet
from dpa_ros.checkpoint.importers.options import RESNETS
from dpa_ros.checkpoint.tensors import StoredTensor, Tensors, reshaped, stored_weight
from dpa_ros.errors import InputError
from dpa_ros.spec import EncoderSpec, VitSpec

_PREFIX = "obs_encoder."
# No weight's shape tells the number of heads.
_VIT_HEADS = {"tiny": 3, "xsmall": 4, "small": 6, "medium": 8, "betwixt": 10, "base": 12}
_VIT_HEADS |= dict.fromkeys(("large", "huge", "giant", "gigantic"), 16)
_VIT_NAME = re.compile(
    rf"vit_(?P<size>{'|'.join(_VIT_HEADS)})_patch(?P<patch>\d\d?)(?P<clip>_clip(?P<quick>_quickgelu)?)?_\d+"
    r"(_in21k|_dino|_sam)?"  # older spellings of what now follows the dot
)
_VIT_RULES: Rules = (
    (r"^embed", "patch_embed.proj"),
    (r"^class_token", "cls_token"),
    (r"^positions", "pos_embed"),
    (r"^first_norm", "norm_pre"),
    (r"\.attention_norm", ".norm1"),
    (r"\.qkv", ".attn.qkv"),
    (r"\.join", ".attn.proj"),
    (r"\.mlp_norm", ".norm2"),
    (r"\.expand", ".mlp.fc1"),
    (r"\.reduce", ".mlp.fc2"),
)
_POOLINGS = {
    "avg": "average",
    "max": "max",
    "soft_attention": "softmax",
    "spatial_embedding": "weighted",
    "attention_pool_2d": "attention",
    "transformer": "constant",
}
# From our names to theirs. All the cameras share these.
_HEAD_WEIGHTS = {
    "score.weight": "attention.0.weight",
    "weights": "spatial_embedding",
    "positions": "attention_pool_2d.positional_embedding",
    **{
        f"{ours}.{kind}": f"attention_pool_2d.{theirs}_proj.{kind}"
        for ours, theirs in (("query", "q"), ("key", "k"), ("value", "v"), ("join", "c"))
        for kind in ("weight", "bias")
    },
}


class Backbones(NamedTuple):
    spec: EncoderSpec | VitSpec
    prefixes: list[str]  # one for each camera, or one that they share
    rules: Rules


def read_backbones(options: Config, tensors: Tensors, cameras: list[str], size: tuple[int, int]) -> Backbones:
    """Leaves in `tensors` just the weights that the model has. `size` is that of the images that the network sees."""
    prefixes = [f"{_PREFIX}key_model_map.{camera}." for camera in cameras]
    if options.flag("share_rgb_model", False):
        for copy in prefixes[1:]:
            _take(tensors, copy)
        del prefixes[1:]
    name = options.text("model_name").partition(".")[0]
    if vit := _VIT_NAME.fullmatch(name):
        if options.value("feature_aggregation", None) == "all_tokens":  # any other is ignored
            raise InputError(
                f"{options.full_name('feature_aggregation')} = 'all_tokens' is not supported, by UMI's own UNet "
                "policy either; dpa_ros runs a ViT's class token"
            )
        return Backbones(_vit(vit, tensors, prefixes, size), prefixes, _VIT_RULES)
    if name in RESNETS:
        return Backbones(_resnet(RESNETS[name], options, tensors, prefixes, size), prefixes, numbered_resnet())
    raise InputError(
        f"{options.full_name('model_name')} = {name!r} is not supported; dpa_ros runs plain and CLIP ViTs, named like "
        f"vit_small_patch16_224 and vit_base_patch16_clip_224, and {', '.join(RESNETS)}"
    )


def _vit(name: re.Match[str], tensors: Tensors, prefixes: list[str], size: tuple[int, int]) -> VitSpec:
    first, patch = prefixes[0], int(name["patch"])
    expand = stored_weight(tensors, f"{first}blocks.0.mlp.fc1.weight", 2)
    for key in (f"{prefix}patch_embed.proj.weight" for prefix in prefixes):
        kernel = stored_weight(tensors, key, 4)  # its stride is its size, so it is a linear layer over patches
        tensors[key] = reshaped(kernel, kernel.shape[0], math.prod(kernel.shape[1:]))
    return VitSpec(
        width=expand.shape[1],
        depth=sum(key.startswith(f"{first}blocks.") and key.endswith(".mlp.fc1.weight") for key in tensors),
        heads=_VIT_HEADS[name["size"]],
        mlp_width=expand.shape[0],
        patch=patch,
        patches=math.prod(side // max(patch, 1) for side in size),
        patch_bias=f"{first}patch_embed.proj.bias" in tensors,
        first_norm=f"{first}norm_pre.weight" in tensors,
        epsilon=1e-5 if name["clip"] else 1e-6,
        quick_gelu=bool(name["quick"]),
    )


def _resnet(depth: int, options: Config, tensors: Tensors, prefixes: list[str], size: tuple[int, int]) -> EncoderSpec:
    pooling = _POOLINGS[options.choice("feature_aggregation", _POOLINGS, "spatial_embedding")]
    shrink = options.choice("downsample_ratio", [32, 16], 32)
    head = {
        ours: tensors.pop(_PREFIX + theirs) for ours, theirs in _HEAD_WEIGHTS.items() if _PREFIX + theirs in tensors
    }
    spec = EncoderSpec(
        depth=depth,
        width=stored_weight(tensors, f"{prefixes[0]}0.weight", 4).shape[0],
        norm="batch" if f"{prefixes[0]}1.running_mean" in tensors else "group",  # `use_group_norm` is often ignored
        levels=4 if shrink == 32 else 3,
        pooling=pooling,
        positions=math.prod(side // int(shrink) for side in size) if pooling in ("weighted", "attention") else 0,
    )
    if pooling == "constant":
        head["constant"] = _blind_features(options, tensors, spec.channels)
    tensors.update({f"{prefix}head.{key}": tensor for prefix in prefixes for key, tensor in head.items()})
    return spec


def _blind_features(options: Config, tensors: Tensors, channels: int) -> StoredTensor:
    """The `transformer` aggregation attends across the frames, not the positions, and keeps the first position's token.

    That token is the same in every frame, so attention returns its own value, and the image plays no part.
    """
    if options.choice("position_encording", ["learnable", "sinusoidal"], "learnable") == "learnable":
        x = stored_weight(tensors, f"{_PREFIX}position_embedding", 2).read().float()[:1].flatten()
        del tensors[f"{_PREFIX}position_embedding"]
    else:
        x = torch.arange(channels) % 2 * 1.0  # sin 0 and cos 0
    layers = _take(tensors, f"{_PREFIX}aggregation_transformer.layers.")

    def weights(index: int, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return layers[f"{index}.{name}weight"].read().float(), layers[f"{index}.{name}bias"].read().float()

    try:
        for index in range(4):
            value = F.linear(x, *weights(index, "self_attn.in_proj_"))[2 * channels :]
            attended = F.linear(value, *weights(index, "self_attn.out_proj."))
            x = F.layer_norm(x + attended, x.shape, *weights(index, "norm1."))
            hidden = F.relu(F.linear(x, *weights(index, "linear1.")))
            x = F.layer_norm(x + F.linear(hidden, *weights(index, "linear2.")), x.shape, *weights(index, "norm2."))
    except (KeyError, RuntimeError):
        raise InputError(
            "the weights of aggregation_transformer do not fit the settings; check that both come from one run"
        ) from None
    return StoredTensor(tuple(x.shape), x.clone)


def _take(tensors: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}
