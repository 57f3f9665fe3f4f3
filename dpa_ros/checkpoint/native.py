"""The native format: a folder with `policy.json` (the spec, statistics included) and `weights.safetensors`."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from dpa_ros import spec
from dpa_ros.checkpoint.config import Config, read_text
from dpa_ros.checkpoint.tensors import open_safetensors
from dpa_ros.checkpoint.weights import all_finite, build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec.base import SpecPart, value_types
from dpa_ros.util.files import writable_file

FORMAT_NAME = "dpa_ros"
FORMAT_VERSION = 3  # each only adds fields and kinds of parts
CONFIG_NAME = "policy.json"
WEIGHTS_NAME = "weights.safetensors"
TOKENIZER_NAME = "tokenizer.json"  # only for a policy that takes a task
# The spec's fields that hold parts, and each one's kinds by their `type` in the file. None is a part without a type.
_PARTS: dict[str, dict[str | None, type[SpecPart]]] = {
    "inputs": {"image": spec.ImageInput, "vector": spec.VectorInput},
    "action": {None: spec.ActionSpec},
    "encoders": {None: spec.EncoderSpec, "resnet": spec.EncoderSpec, "vit": spec.VitSpec},
    "unet": {None: spec.UnetSpec},
    "transformer": {None: spec.TransformerSpec, "dit": spec.DitSpec},
    "text": {None: spec.TextSpec},
    "sampler": {None: spec.SamplerSpec},
}
_TYPE_NAMES: dict[type, str] = {kind: name for kinds in _PARTS.values() for name, kind in kinds.items() if name}


def load_native(folder: Path, *, mapped: bool = False) -> DiffusionPolicy:
    config = Config.read(folder / CONFIG_NAME)
    config.choice("format", [FORMAT_NAME])
    if not 1 <= (version := config.integer("version")) <= FORMAT_VERSION:
        raise InputError(
            f"{CONFIG_NAME} has format version {version}, and this dpa_ros reads versions 1 to {FORMAT_VERSION}; "
            "upgrade dpa_ros, or convert the original checkpoint again"
        )
    described = _read_part(spec.PolicySpec, config)
    with open_safetensors(folder / WEIGHTS_NAME, mapped=mapped) as tensors:
        model = build_model(described, tensors)
    if model.text:
        model.text.read_tokenizer = partial(read_text, folder.absolute() / TOKENIZER_NAME)
    return model


def _read_part(kind: Any, config: Config) -> Any:
    def part(name: str, table: Config) -> SpecPart:
        return _read_part(_PARTS[name][table.choice("type", _PARTS[name], None)], table)

    values = {}
    for name in (field.name for field in dataclasses.fields(kind) if not field.metadata or field.name in config):
        if name in value_types(kind):
            values[name] = config.get(name, value_types(kind)[name])
        elif name in ("inputs", "encoders"):
            values[name] = tuple(part(name, table) for table in config.tables(name))
        else:
            values[name] = None if name == "unet" and name not in config else part(name, config.table(name))
    config.refuse_unknown(field.name for field in dataclasses.fields(kind))
    return kind(**values)


def save_native(
    model: DiffusionPolicy, folder: Path, *, dtype: torch.dtype = torch.float32, overwrite: bool = False
) -> None:
    """Writes its files aside, then renames them into `folder`. Its other files are kept."""
    check_destination(folder, overwrite=overwrite)
    weights, texts = _stored_weights(model, dtype), {CONFIG_NAME: _config_text(model.spec).encode()}
    if model.text:
        model.text.tokens("")  # refuses a tokenizer that does not fit, before it travels to a robot
        texts[TOKENIZER_NAME] = model.text.tokenizer_text.encode()
    folder.resolve().mkdir(parents=True, exist_ok=True)
    with ExitStack() as on_failure:
        aside = Path(tempfile.mkdtemp(prefix=".", suffix=".partial", dir=folder))
        on_failure.callback(shutil.rmtree, aside)
        _write_files(aside, texts, weights)
        check_destination(folder, overwrite=overwrite)  # something may have appeared there meanwhile
        on_failure.pop_all()  # from here on, `aside` may hold the only copy
    # Weights beside another policy's statistics would load, and give wrong actions.
    if (folder / WEIGHTS_NAME).exists() and (folder / CONFIG_NAME).read_bytes() != texts[CONFIG_NAME]:
        (folder / WEIGHTS_NAME).replace(aside / f"previous_{WEIGHTS_NAME}")
    for name in (*texts, WEIGHTS_NAME):
        (aside / name).replace(folder / name)
    shutil.rmtree(aside)


def _write_files(folder: Path, texts: dict[str, bytes], weights: dict[str, torch.Tensor]) -> None:
    for name, text in texts.items():
        (folder / name).write_bytes(text)
    try:
        save_file(weights, folder / WEIGHTS_NAME)
    except SafetensorError as error:
        raise OSError(f"cannot write {folder / WEIGHTS_NAME}: {error}") from None
    shutil.copymode(folder / CONFIG_NAME, folder / WEIGHTS_NAME)  # safetensors makes its file private
    for name in (*texts, WEIGHTS_NAME):
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Allows a new or empty folder, and with `overwrite` a native checkpoint."""
    if not folder.exists() or (folder.is_dir() and all(item.match(".*.partial") for item in folder.iterdir())):
        writable_file(folder / CONFIG_NAME)
        return
    try:
        Config.read(folder / CONFIG_NAME).choice("format", [FORMAT_NAME])
    except InputError:
        raise InputError(
            f"{folder} exists and is not a dpa_ros checkpoint, so it is never overwritten; choose a new folder"
        ) from None
    if not overwrite:
        raise InputError(f"{folder} already holds a checkpoint; choose a new folder, or pass --overwrite")


def _config_text(described: spec.PolicySpec) -> str:
    config = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **vars(described)}
    # Each list of numbers goes on one line. JSON strings hold no line break, so names cannot match.
    text = json.dumps(config, indent=2, default=_table)
    return re.sub(r"\[\n([-+.,\de\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


def _table(part: object) -> dict[str, Any]:
    return ({"type": _TYPE_NAMES[type(part)]} if type(part) in _TYPE_NAMES else {}) | vars(part)


def _stored_weights(model: DiffusionPolicy, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    weights = {}
    for key, value in model.state_dict().items():
        if not value.is_floating_point():
            continue
        # BatchNorm's variances span more orders of magnitude than half precision does.
        weights[key] = value.to("cpu", torch.float32 if ".running_" in key else dtype).contiguous()
        if not all_finite(weights[key]):
            fault = f"overflows {dtype}; save it as float32" if all_finite(value) else "holds NaN or infinity"
            raise InputError(f"nothing was written: the weight {key} {fault}")
    return weights
