"""Workspace checkpoints of real-stanford/universal_manipulation_interface: `DiffusionUnetTimmPolicy`."""

from __future__ import annotations

import logging
import math
import re
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers import workspace
from dpa_ros.checkpoint.importers.names import ORIGINAL_UNET, Layout, Rules, numbered_resnet
from dpa_ros.checkpoint.importers.options import RESNETS, read_unet
from dpa_ros.checkpoint.tensors import StoredTensor, Tensors, reshaped, stored_weight
from dpa_ros.checkpoint.weights import build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, PolicySpec, UnetSpec, VectorInput, VitSpec
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

_POLICY = "DiffusionUnetTimmPolicy"
_TRAINING_OPTIONS = ("input_pertub", "train_diffusion_n_samples", "inpaint_fixed_action_prefix")
# `imagenet_norm` is never read, and the weights show what the others did.
_INERT_ENCODER_OPTIONS = ("pretrained", "frozen", "use_group_norm", "imagenet_norm")
_BACKBONE_OPTIONS = ("model_name", "share_rgb_model", "feature_aggregation", "downsample_ratio", "position_encording")
# torchvision's, which on average leave a picture as it is.
_AUGMENTATIONS = (
    *("ColorJitter", "RandomRotation", "RandomAffine", "RandomPerspective", "RandomGrayscale", "RandomErasing"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "GaussianBlur"),
)
_REFERENCES = {"relative": "relative", "rel": "relative_base", "abs": "absolute", "delta": "delta_observed"}
_ARM_COLUMNS = 10
_SCRIPT_RATE = 10.0  # the default of UMI's robot script. A checkpoint holds no rate.
_POSE_INPUT = re.compile(r"(?P<arm>robot\d)_eef_(?P<what>pos|rot_axis_angle)(_wrt(?P<other>\d|_start))?")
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


def is_umi(config: Config) -> bool:
    """Only the policy's class tells its workspaces from Stanford's."""
    return config.table("policy").text("_target_").endswith(f".{_POLICY}")


def load_umi(config: Config, state_dicts: object, settings: Config) -> DiffusionPolicy:
    tensors = workspace.trained_weights(config, state_dicts)
    settings.refuse_unknown()
    policy, task = config.table("policy"), config.table("task", {})
    options, action = policy.table("obs_encoder"), policy.table("shape_meta").table("action")
    workspace.class_name(policy, [_POLICY])
    workspace.class_name(options, ["TimmObsEncoder"])
    task.table("dataset", {}).insist({"temporally_independent_normalization": False})
    options.insist({"global_pool": ""})
    policy.insist({"obs_as_global_cond": True, **workspace.FIXED_STEP_OPTIONS})

    reference = _reference(task.table("pose_repr", {}))
    inputs = _inputs(options.table("shape_meta"), action, tensors)
    cameras = _framed([item for item in inputs if isinstance(item, ImageInput)], options)
    vectors = [_with_meaning(item, reference) for item in inputs if isinstance(item, VectorInput)]
    encoders, layout = _backbones(options, tensors, cameras)
    cameras = [replace(camera, encoder=index % len(encoders)) for index, camera in enumerate(cameras)]
    spec = PolicySpec(
        inputs=(*cameras, *vectors),
        action=_action(action, tensors, reference),
        encoders=encoders,
        unet=read_unet(policy, "cond_predict_scale", UnetSpec()),
        sampler=workspace.read_scheduler(policy),
        obs_steps=max((item.steps or 1 for item in inputs), default=1),
        horizon=action.integer("horizon"),
        action_steps=action.integer("horizon"),
        first_action=0,
        by_input=True,
        usual_rate=_SCRIPT_RATE,
    )
    options.refuse_unknown((*workspace.HYDRA_KEYS, *_INERT_ENCODER_OPTIONS, *_BACKBONE_OPTIONS, "transforms"))
    policy.refuse_unknown((*workspace.HYDRA_KEYS, *_TRAINING_OPTIONS))
    return build_model(spec, workspace.without_statistics(tensors), layout.stored_name)


def _inputs(shape_meta: Config, action: Config, tensors: Tensors) -> list[ImageInput | VectorInput]:
    """Sorted by name. Steps are counted in the data set's frames, of which a control period has the action's number."""
    listed, period = shape_meta.table("obs"), action.number("down_sample_steps", 1)
    if period <= 0:
        raise InputError(f"{action.full_name('down_sample_steps')} must be above 0, not {period:g}")
    items = []
    for item in sorted(workspace.listed_inputs(shape_meta, tensors), key=lambda item: item.name):
        entry = listed.table(item.name)
        if isinstance(item, VectorInput) and entry.flag("ignore_by_policy", False):
            continue
        spacing = entry.number("down_sample_steps", period) / period
        items.append(replace(item, steps=entry.integer("horizon"), spacing=spacing))
        if latency := entry.number("latency_steps", 0):
            logger.warning(
                "In training, %s was read %g video frames after the observation's time; dpa_ros reads every input at "
                "that time, as UMI's robot script does",
                printable(item.name),
                latency,
            )
    return items


def _framed(cameras: list[ImageInput], options: Config) -> list[ImageInput]:
    """The original augments even in evaluation. Here each random choice takes the middle of its range."""
    if len({camera.size for camera in cameras}) > 1:
        raise InputError(f"the cameras of {options.name} differ in size, which UMI does not allow; check shape_meta")
    if not cameras or "transforms" not in options:
        return cameras
    transforms, changes = options.tables("transforms"), []
    if transforms and "_target_" not in transforms[0]:
        crop, (height, width) = transforms.pop(0), cameras[0].size
        crop.choice("type", ["RandomCrop"])
        if not 1 <= (side := int(height * crop.number("ratio"))) <= min(height, width):
            raise InputError(f"{crop.full_name('ratio')} crops a square of {side} from {height} x {width}; mend it")
        region = round((height - side) / 2), round((width - side) / 2), side, side
        cameras = [replace(camera, region=region, resize=(height, height)) for camera in cameras]
        changes.append("crops the centre")
    if skipped := [workspace.class_name(transform, _AUGMENTATIONS) for transform in transforms]:
        changes.append(f"leaves out {', '.join(skipped)}")
    if changes:
        logger.warning("UMI augments its images at random even in use; dpa_ros %s", " and ".join(changes))
    return cameras


def _reference(pose_repr: Config) -> str:
    trained = pose_repr.choice("obs_pose_repr", _REFERENCES, "rel")
    if (decoded := pose_repr.choice("action_pose_repr", _REFERENCES, trained)) != trained:
        logger.warning(
            "action_pose_repr is %s, but UMI's training encodes actions with obs_pose_repr, which is %s; "
            "`dpa init` follows the training, where UMI's robot script would misread the actions",
            decoded,
            trained,
        )
    return _REFERENCES[trained]


def _with_meaning(item: VectorInput, reference: str) -> VectorInput:
    if (match := re.fullmatch(r"(robot\d_gripper)_width", item.name)) and item.size == 1:
        return replace(item, parts=(match[1],))
    if not (match := _POSE_INPUT.fullmatch(item.name)):
        return item
    quantity, size = ("position", 3) if match["what"] == "pos" else ("rotation_6d", 6)
    other = ""
    if match["other"] == "_start":
        reference = "start"
    elif match["other"]:
        reference, other = "relative", f"robot{match['other']}"
    if item.size != size or reference == _REFERENCES["delta"]:  # no config can make an input of steps
        return item
    return replace(item, parts=(f"{match['arm']}.{quantity}",), reference=reference, relative_to=other)


def _action(entry: Config, tensors: Tensors, reference: str) -> ActionSpec:
    action = workspace.read_normaliser(tensors, "action", entry.sizes("shape", 1)).action()
    if action.size % _ARM_COLUMNS:
        return action
    arms = [f"robot{index}" for index in range(action.size // _ARM_COLUMNS)]
    parts = tuple(part for arm in arms for part in (f"{arm}.position", f"{arm}.rotation_6d", f"{arm}_gripper"))
    return replace(action, parts=parts, reference=reference)


def _backbones(
    options: Config, tensors: Tensors, cameras: list[ImageInput]
) -> tuple[tuple[EncoderSpec | VitSpec, ...], Layout]:
    """One for each camera, or one that they share. Leaves in `tensors` just the weights that the model has."""
    layout = partial(Layout, "model.", ORIGINAL_UNET)
    if not cameras:
        return (), layout()
    prefixes, size = [f"{_PREFIX}key_model_map.{camera.name}." for camera in cameras], cameras[0].cropped_size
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
        return (_vit(vit, tensors, prefixes, size),) * len(prefixes), layout(prefixes, _VIT_RULES)
    if name in RESNETS:
        resnet = _resnet(RESNETS[name], options, tensors, prefixes, size)
        return (resnet,) * len(prefixes), layout(prefixes, numbered_resnet())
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
