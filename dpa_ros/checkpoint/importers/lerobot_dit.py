"""The networks of LeRobot's `multi_task_dit`: CLIP's two towers, their tokenizer, and the diffusion transformer."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dpa_ros.checkpoint.config import Config, read_text
from dpa_ros.checkpoint.importers.names import Layout, Rules
from dpa_ros.checkpoint.tensors import StoredTensor, Tensors, reshaped, stored_weight
from dpa_ros.errors import InputError
from dpa_ros.spec import FLOW, FLOW_SAMPLERS, DitSpec, ImageInput, SamplerSpec, TextSpec, VitSpec
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

HubFile = Callable[[str, str], Path | None]  # from a repository's and a file's name; None if there is no such file

TOKENIZER_FILE = "tokenizer/tokenizer.json"  # which LeRobot saves beside the weights after version 0.6.1
NOT_FOR_INFERENCE = (
    *("dropout", "sigma_min", "image_crop_is_random", "vision_encoder_lr_multiplier"),
    *(f"timestep_sampling_{name}" for name in ("strategy", "s", "alpha", "beta")),
    *(f"tokenizer_{name}" for name in ("max_length", "padding", "padding_side", "truncation")),  # the step's govern
)
_DEFAULT_CLIP = "openai/clip-vit-base-patch16"
_OPENAI_CLIP = re.compile(r"openai/clip-vit-(base|large)-patch\d\d(-336)?")
_OPENAI_HEAD_SIZE = 64
_TEXT = "observation_encoder.text_encoder."
_CLIP_LAYER: Rules = (
    (r"^blocks", "encoder.layers"),
    (r"\.attention_norm", ".layer_norm1"),
    (r"\.qkv", ".self_attn.qkv_proj"),
    (r"\.join", ".self_attn.out_proj"),
    (r"\.mlp_norm", ".layer_norm2"),
    (r"\.expand", ".mlp.fc1"),
    (r"\.reduce", ".mlp.fc2"),
    (r"^positions", "embeddings.position_embedding.weight"),
)
_VISION_RULES: Rules = (
    (r"^embed", "embeddings.patch_embedding"),
    (r"^class_token", "embeddings.class_embedding"),
    (r"^first_norm", "pre_layrnorm"),
    *_CLIP_LAYER,
)
_TEXT_RULES: Rules = (
    (r"^vocabulary", "embeddings.token_embedding.weight"),
    (r"^norm", "final_layer_norm"),
    *_CLIP_LAYER,
    (r"^(?!project)", "text_encoder."),
    (r"^project", "projection"),
)


def layout(dit: DitSpec, encoder_prefixes: Sequence[str]) -> Layout:
    has_rope = dit.rope_base is not None
    rules: Rules = (
        (r"^time\.2", "time_mlp.3"),
        (r"^time\.0", "time_mlp.1"),
        (r"^modulate\.(\d+)", r"transformer_blocks.\1.adaLN_modulation.1"),
        (r"^body\.embed", "input_proj"),
        (r"^body\.positions", "pos_embedding"),
        (r"^body\.layers", "transformer_blocks"),
        (r"^body\.output", "output_proj"),
        (r"\.qkv\.", ".attn.qkv_proj." if has_rope else ".multihead_attn.in_proj_"),
        (r"\.join\.", ".attn.out_proj." if has_rope else ".multihead_attn.out_proj."),
        (r"\.expand", ".mlp.0"),
        (r"\.reduce", ".mlp.2"),
    )
    return Layout("noise_predictor.", rules, encoder_prefixes, _VISION_RULES, _TEXT, _TEXT_RULES)


def read_dit(config: Config) -> DitSpec:
    rope_base = config.number("rope_base", 10_000)
    return DitSpec(
        width=config.integer("hidden_dim", 512),
        layers=config.integer("num_layers", 6),
        heads=config.integer("num_heads", 8),
        time_size=config.integer("timestep_embed_dim", 256),
        rope_base=rope_base if config.flag("use_rope", True) else None,
        has_positions=config.flag("use_positional_encoding", False),
    )


def read_objective(config: Config, read_diffusion: Callable[[Config], SamplerSpec]) -> SamplerSpec:
    """Both objectives' fields are always saved, and only one's count."""
    if config.choice("objective", ["diffusion", FLOW], "diffusion") == "diffusion":
        config.ignore("integration_method", "num_integration_steps")
        return read_diffusion(config)
    config.ignore("noise_scheduler_type", "num_train_timesteps", "num_inference_steps", "prediction_type")
    config.ignore("beta_schedule", "beta_start", "beta_end", "clip_sample", "clip_sample_range")
    kind = config.choice("integration_method", FLOW_SAMPLERS, "euler")
    return SamplerSpec(kind, config.integer("num_integration_steps", 100), prediction=FLOW, clip=None)


class Clip:
    """What the checkpoint knows only by a CLIP model's name. It is looked for in a folder, and then on the hub."""

    def __init__(self, name: str, folder: Path, hub_file: HubFile) -> None:
        self._name, self._folder, self._hub_file = name, folder, hub_file
        self._cure = f"put that model's config.json and tokenizer.json in {folder / Path(name).name}"

    def _find(self, file: str) -> Path | None:
        """A relative name is from where the training was started, which is usually above its output."""
        typed = Path(os.path.expanduser(self._name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        folder = self._folder.absolute()
        for place in (folder / typed.name, *(above / typed for above in (folder, *folder.parents, Path.cwd()))):
            if os.path.isfile(place / file):  # noqa: PTH113 (Path.is_file raises in another user's home)
                return place / file
        try:
            return self._hub_file(self._name, file)
        except InputError as error:
            raise InputError(printable(f"it needs {file} of {self._name}, but {error}; or {self._cure}")) from None

    def tower(self, part: str, tensors: Tensors, prefix: str) -> dict[str, Any]:
        """The fields that the `vision` and `text` towers' specs share. Joins each layer's query, key and value."""
        layers = f"{prefix}encoder.layers."
        mlp_width, width = stored_weight(tensors, f"{layers}0.mlp.fc1.weight", 2).shape
        for key in [key for key in tensors if key.startswith(layers) and ".q_proj." in key]:
            keys = [key.replace(".q_proj.", f".{each}_proj.") for each in "qkv"]
            shape = tensors[key].shape
            if shape and all(each in tensors and tensors[each].shape == shape for each in keys):
                read = partial(_joined, [tensors.pop(each) for each in keys])
                tensors[key.replace(".q_proj.", ".qkv_proj.")] = StoredTensor((3 * shape[0], *shape[1:]), read)
        depth = sum(key.startswith(layers) and key.endswith(".mlp.fc1.weight") for key in tensors)
        sizes = {"width": width, "depth": depth, "mlp_width": mlp_width}
        if _OPENAI_CLIP.fullmatch(self._name):  # no shape tells the rest, but these need no download
            return sizes | {"heads": width // _OPENAI_HEAD_SIZE, "epsilon": 1e-5, "quick_gelu": True}
        if (path := self._find("config.json")) is None:
            raise InputError(f"it needs config.json of the CLIP model {self._name}, which was not found; {self._cure}")
        config = Config.read(path)
        config = next((config.table(key) for key in (f"{part}_config_dict", f"{part}_config") if key in config), config)
        config.choice("hidden_size", [width], 768 if part == "vision" else 512)
        return sizes | {
            "heads": config.integer("num_attention_heads", 12 if part == "vision" else 8),
            "epsilon": config.number("layer_norm_eps", 1e-5),
            "quick_gelu": config.choice("hidden_act", ["quick_gelu", "gelu"], "quick_gelu") == "quick_gelu",
        }

    def read_tokenizer(self) -> str:
        if (own := self._folder / TOKENIZER_FILE).exists():
            return read_text(own)
        if path := self._find("tokenizer.json"):
            logger.info("Taking the tokenizer from %s", printable(str(path)))
            return read_text(path)
        if (vocabulary := self._find("vocab.json")) and (merges := self._find("merges.txt")):
            return _clip_tokenizer(vocabulary, merges)
        raise InputError(printable(f"the tokenizer of the CLIP model {self._name} was not found; {self._cure}"))


def _joined(parts: list[StoredTensor]) -> torch.Tensor:
    return torch.cat([part.read() for part in parts])


def _clip_tokenizer(vocabulary_path: Path, merges_path: Path) -> str:
    """The tokenizer.json that these two older files stand for."""
    table, marks = Config.read(vocabulary_path), ("<|startoftext|>", "<|endoftext|>")
    start, end = ([mark, table.integer(mark)] for mark in marks)
    merges = [line for line in read_text(merges_path).splitlines() if line and not line.startswith("#version")]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    words = {"Regex": r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"}
    plain = {"add_prefix_space": False, "trim_offsets": False}
    splitters = [
        {"type": "Split", "pattern": words, "behavior": "Removed", "invert": True},
        {"type": "ByteLevel", **plain},
    ]
    model = {"type": "BPE", "unk_token": marks[1], "end_of_word_suffix": "</w>", "merges": merges}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"content": mark, "id": index, "special": True, **flags} for mark, index in (start, end)],
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
            "post_processor": {"type": "RobertaProcessing", "cls": start, "sep": end, **plain},
            "model": model | {"vocab": {word: table.integer(word) for word in table.names()}},
        }
    )


def clips(config: Config, folder: Path, hub_file: HubFile) -> list[Clip]:
    """The vision tower's, then the text tower's."""
    return [Clip(config.text(f"{part}_encoder_name", _DEFAULT_CLIP), folder, hub_file) for part in ("vision", "text")]


def without_tower_names(tensors: Tensors) -> Tensors:
    """As transformers saves them from version 5.6 on."""
    return {re.sub(r"\.(vision|text)_model\.", ".", key): tensor for key, tensor in tensors.items()}


def read_vision(clip: Clip, tensors: Tensors, prefix: str, camera: ImageInput) -> VitSpec:
    """Leaves in `tensors` the weights that the model has, in its shapes."""
    keys = [f"{prefix}embeddings.{name}" for name in ("patch_embedding.weight", "position_embedding.weight")]
    kernel, positions = stored_weight(tensors, keys[0], 4), stored_weight(tensors, keys[1], 2)
    token = stored_weight(tensors, f"{prefix}embeddings.class_embedding", 1)
    tensors[keys[0]] = reshaped(kernel, kernel.shape[0], math.prod(kernel.shape[1:]))
    tensors[keys[1]] = reshaped(positions, 1, *positions.shape)
    tensors[f"{prefix}embeddings.class_embedding"] = reshaped(token, 1, 1, *token.shape)
    for name in ("post_layernorm.weight", "post_layernorm.bias", "embeddings.position_ids"):  # which LeRobot never uses
        tensors.pop(prefix + name, None)
    tower = clip.tower("vision", tensors, prefix)
    spec = VitSpec(**tower, patch=kernel.shape[2], patches=positions.shape[0] - 1, last_norm=False)
    side = math.isqrt(spec.patches)
    if [length // spec.patch for length in camera.cropped_size] != [side, side]:
        raise InputError(
            f"camera {camera.name!r} reaches CLIP at {camera.cropped_size}, which takes {side * spec.patch} pixels a "
            "side; check the camera's shape, image_resize_shape and image_crop_shape"
        )
    return spec


def read_text_tower(clip: Clip, tensors: Tensors, step: Config, features: int) -> TextSpec:
    """`step` is the config of the pipeline's tokenizer step."""
    prefix = f"{_TEXT}text_encoder."
    tensors.pop(f"{prefix}embeddings.position_ids", None)
    is_padded = step.choice("padding", ["max_length", "longest", "do_not_pad", True, False], "max_length")
    is_left = step.choice("padding_side", ["right", "left"], "right") == "left"
    if is_left and is_padded in ("longest", True):
        logger.warning(
            "Training padded each batch's shorter tasks on the left, which hid them from the policy; "
            "train again with tokenizer_padding_side right"
        )
    spec = TextSpec(
        **clip.tower("text", tensors, prefix),
        vocabulary=stored_weight(tensors, f"{prefix}embeddings.token_embedding.weight", 2).shape[0],
        positions=stored_weight(tensors, f"{prefix}embeddings.position_embedding.weight", 2).shape[0],
        features=features,
        length=step.integer("max_length", 512),
        truncates=step.flag("truncation", True),
        pads_left=is_left and is_padded == "max_length",
    )
    step.refuse_unknown(("task_key", "tokenizer_name"))
    return spec
