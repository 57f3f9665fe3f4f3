"""Where each family stores the model's weights: tables from our keys to theirs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

# Rules apply in order, each to the result of the last.
_COMMON_UNET: Rules = (
    (r"^time\.expand", "diffusion_step_encoder.1"),
    (r"^time\.reduce", "diffusion_step_encoder.3"),
    (r"^(down|up)\.(\d+)\.blocks", r"\1_modules.\2"),
    (r"^middle\.blocks", "mid_modules"),
    (r"^final\.", "final_conv.0."),
    (r"^output", "final_conv.1"),
    (r"\.conv\.", ".block.0."),
    (r"\.norm\.", ".block.1."),
    (r"\.film\.", ".cond_encoder.1."),
    (r"\.shortcut\.", ".residual_conv."),
)
ORIGINAL_UNET: Rules = (
    *_COMMON_UNET,
    (r"\.first\.", ".blocks.0."),
    (r"\.second\.", ".blocks.1."),
    (r"^(down|up)\.(\d+)\.resample", r"\1_modules.\2.2.conv"),
)
LEROBOT_UNET: Rules = (
    *_COMMON_UNET,
    (r"\.first\.", ".conv1."),
    (r"\.second\.", ".conv2."),
    (r"^(down|up)\.(\d+)\.resample", r"\1_modules.\2.2"),
)


def transformer_rules(has_memory: bool) -> Rules:
    return (
        (r"^embed\.", "input_emb."),
        (r"^positions", "pos_emb"),
        (r"^embed_features", "cond_obs_emb"),
        (r"^memory_positions", "cond_pos_emb"),
        (r"^layers", "decoder.layers" if has_memory else "encoder.layers"),
        (r"^memory_layers(\.\d+\.(weight|bias))$", r"encoder\1"),
        (r"^memory_layers", "encoder.layers"),
        (r"^norm", "ln_f"),
        (r"^output", "head"),
    )


_RESNET_BLOCK: Rules = (
    (r"convs\.(\d)\.conv", lambda match: f"conv{int(match[1]) + 1}"),
    (r"convs\.(\d)\.norm", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.norm", "downsample.1"),
)
TORCHVISION_ENCODER: Rules = (
    *_RESNET_BLOCK,
    (r"^stem\.conv", "conv1"),
    (r"^stem\.norm", "bn1"),
    (r"^layers\.(\d)", lambda match: f"layer{int(match[1]) + 1}"),
)


def numbered_resnet(prefix: str = "") -> Rules:
    """torchvision's ResNet, with its children put in an `nn.Sequential`."""
    return (
        *_RESNET_BLOCK,
        (r"^stem\.conv", f"{prefix}0"),
        (r"^stem\.norm", f"{prefix}1"),
        (r"^layers\.(\d)", lambda match: f"{prefix}{int(match[1]) + 4}"),
    )


def _keypoint_encoder(backbone: str, linear: str) -> Rules:
    return (*numbered_resnet(f"{backbone}."), (r"^head\.heatmaps", "pool.nets"), (r"^head\.linear", linear))


ROBOMIMIC_ENCODER = _keypoint_encoder("backbone.nets", "nets.3")
LEROBOT_ENCODER = _keypoint_encoder("backbone", "out")


class Layout(NamedTuple):
    """The prefixes under which one file keeps its denoiser and each encoder, and the rules below them."""

    denoiser_prefix: str
    denoiser_rules: Rules
    encoder_prefixes: Sequence[str] = ()
    encoder_rules: Rules = ()
    text_prefix: str = ""
    text_rules: Rules = ()

    def stored_name(self, key: str) -> str:
        part, _, rest = key.partition(".")
        if part == "text":
            return self.text_prefix + _rewrite(rest, self.text_rules)
        if part != "encoders":
            return self.denoiser_prefix + _rewrite(rest, self.denoiser_rules)
        index, _, rest = rest.partition(".")
        return self.encoder_prefixes[int(index)] + _rewrite(rest, self.encoder_rules)


def _rewrite(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key
