"""The native format: a folder with `policy.json` (the spec, statistics included) and `weights.safetensors`."""

from __future__ import annotations

import json
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, PolicySpec, SamplerSpec, UnetSpec, VectorInput

FORMAT_VERSION = 1
CONFIG_NAME = "policy.json"
WEIGHTS_NAME = "weights.safetensors"


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def save_native(
    model: DiffusionPolicy, folder: Path, *, dtype: torch.dtype = torch.float32, overwrite: bool = False
) -> None:
    if folder.exists() and not overwrite:
        raise InputError(f"{folder} exists")
    config = {"format": "dpa_ros", "version": FORMAT_VERSION, **asdict(model.spec)}
    for item, fields in zip(model.spec.inputs, config["inputs"], strict=True):
        fields["type"] = "image" if isinstance(item, ImageInput) else "vector"
    weights = {
        key: value.detach().to("cpu", dtype).contiguous()
        for key, value in model.state_dict().items()
        if value.is_floating_point()
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    aside = Path(tempfile.mkdtemp(dir=folder.parent))
    (aside / CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")
    save_file(weights, aside / WEIGHTS_NAME)
    shutil.rmtree(folder, ignore_errors=True)
    aside.rename(folder)


def load_native(folder: Path) -> DiffusionPolicy:
    config = json.loads((folder / CONFIG_NAME).read_text())
    del config["format"], config["version"]
    kinds = {"image": ImageInput, "vector": VectorInput}
    spec = PolicySpec(
        inputs=tuple(kinds[item.pop("type")](**_tuples(item)) for item in config.pop("inputs")),
        action=ActionSpec(**_tuples(config.pop("action"))),
        encoders=tuple(EncoderSpec(**item) for item in config.pop("encoders")),
        unet=UnetSpec(**_tuples(config.pop("unet"))),
        sampler=SamplerSpec(**config.pop("sampler")),
        **config,
    )
    model = DiffusionPolicy(spec)
    model.load_state_dict(load_file(folder / WEIGHTS_NAME))
    return model.eval().requires_grad_(False)
