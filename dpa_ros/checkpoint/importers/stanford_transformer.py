"""The denoiser of Stanford's two transformer policies."""

from __future__ import annotations

from functools import partial

import torch

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.tensors import StoredTensor, Tensors
from dpa_ros.errors import InputError
from dpa_ros.model.transformer import causal_mask
from dpa_ros.spec import PolicySpec, TransformerSpec

LOWDIM_DEFAULTS = TransformerSpec(width=768, layers=12, heads=12, causal=False)


def read_transformer(config: Config, defaults: TransformerSpec) -> TransformerSpec:
    for training_only in ("p_drop_emb", "p_drop_attn"):
        config.value(training_only, None)
    has_memory, memory_layers = config.flag("time_as_cond", True), config.integer("n_cond_layers", 0)
    return TransformerSpec(
        width=config.integer("n_emb", defaults.width),
        layers=config.integer("n_layer", defaults.layers),
        heads=config.integer("n_head", defaults.heads),
        causal=config.flag("causal_attn", defaults.causal),
        has_memory=has_memory,
        memory_layers=memory_layers if has_memory else 0,
    )


def tidy_transformer(tensors: Tensors, prefix: str, spec: PolicySpec) -> None:
    """Drops the positions that inference never reaches, and the masks, after checking that they are the model's."""
    assert spec.transformer is not None
    rows, memory = spec.horizon + (not spec.transformer.has_memory), 1 + (0 if spec.inpaint else spec.obs_steps)
    for key, count in ((f"{prefix}pos_emb", rows), (f"{prefix}cond_pos_emb", memory)):
        if (stored := tensors.get(key)) and len(stored.shape) == 3 and stored.shape[1] > count:
            tensors[key] = StoredTensor((stored.shape[0], count, stored.shape[2]), partial(_first, stored, count))
    if not spec.transformer.causal:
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
