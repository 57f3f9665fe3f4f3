"""Telling whether two models are the same checkpoint. Recordings and journals store these keys."""

from __future__ import annotations

import hashlib
from dataclasses import fields, is_dataclass

from dpa_ros.model.diffusion_policy import DiffusionPolicy

_VALUES_A_TENSOR = 256


def fingerprint(model: DiffusionPolicy) -> str:
    """Of the spec and the start of each tensor. Any training changes those, and the whole would take seconds."""
    digest = hashlib.sha256(key_text(model.spec).encode())
    for _, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(tensor.flatten()[:_VALUES_A_TENSOR].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def key_text(value: object) -> str:
    """Spells out a spec as Python would, but for the fields that a later release added, while they are unused."""
    if isinstance(value, tuple):
        return f"({', '.join(map(key_text, value))}{',' * (len(value) == 1)})"
    if not is_dataclass(value):
        return repr(value)
    used = [each.name for each in fields(value) if not each.metadata or getattr(value, each.name) != each.default]
    return f"{type(value).__name__}({', '.join(f'{name}={key_text(getattr(value, name))}' for name in used)})"
