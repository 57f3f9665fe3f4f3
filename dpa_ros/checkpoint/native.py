"""The native format: a folder with `policy.json` (the spec, statistics included) and `weights.safetensors`."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.tensors import open_safetensors
from dpa_ros.checkpoint.weights import all_finite, build_model
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.spec import (
    ActionSpec,
    EncoderSpec,
    ImageInput,
    PolicySpec,
    SamplerSpec,
    TransformerSpec,
    UnetSpec,
    VectorInput,
    VitSpec,
    stated_fields,
)
from dpa_ros.util.files import writable_file

FORMAT_NAME = "dpa_ros"
FORMAT_VERSION = 2  # which adds the spec's optional fields, and more kinds of parts
CONFIG_NAME = "policy.json"
WEIGHTS_NAME = "weights.safetensors"
_INPUT_TYPES = {"image": ImageInput, "vector": VectorInput}
_ENCODER_TYPES = {"resnet": EncoderSpec, "vit": VitSpec}
_TYPE_NAMES = {kind: name for name, kind in (_INPUT_TYPES | _ENCODER_TYPES).items() if kind is not EncoderSpec}
_VERSION_1_PARTS = (PolicySpec, ImageInput, VectorInput, ActionSpec, EncoderSpec, UnetSpec, SamplerSpec)


def load_native(folder: Path, *, mapped: bool = False) -> DiffusionPolicy:
    config = Config.read(folder / CONFIG_NAME)
    config.choice("format", [FORMAT_NAME])
    if not 1 <= (version := config.integer("version")) <= FORMAT_VERSION:
        raise InputError(
            f"{CONFIG_NAME} has format version {version}, and this dpa_ros reads versions 1 to {FORMAT_VERSION}; "
            "upgrade dpa_ros, or convert the original checkpoint again"
        )
    spec = _from_config(
        PolicySpec,
        config,
        inputs=tuple(
            _from_config(_INPUT_TYPES[item.choice("type", _INPUT_TYPES)], item) for item in config.tables("inputs")
        ),
        action=_from_config(ActionSpec, config.table("action")),
        encoders=tuple(
            _from_config(_ENCODER_TYPES[item.choice("type", _ENCODER_TYPES, "resnet")], item)
            for item in config.tables("encoders")
        ),
        unet=None if config.value("unet") is None else _from_config(UnetSpec, config.table("unet")),
        transformer=_from_config(TransformerSpec, config.table("transformer")) if "transformer" in config else None,
        sampler=_from_config(SamplerSpec, config.table("sampler")),
    )
    with open_safetensors(folder / WEIGHTS_NAME, mapped=mapped) as tensors:
        return build_model(spec, tensors)


def _from_config(kind: Any, config: Config, **parts: object) -> Any:
    """One of the spec's dataclasses, which checks the values itself."""
    for field in dataclasses.fields(kind):
        if field.metadata and field.name not in config:
            continue
        value = config.flag(field.name) if field.type == "bool" else config.value(field.name)
        if field.type == "tuple[str, ...]":
            value = config.texts(field.name)
        elif field.type == "str":
            value = config.text(field.name)
        elif str(field.type).startswith("tuple") and field.name not in parts:
            value = None if value is None and str(field.type).endswith("None") else config.numbers(field.name)
        elif str(field.type).startswith("float") and value is not None:
            value = config.number(field.name)
        parts.setdefault(field.name, value)
    config.refuse_unknown()
    return kind(**parts)


def save_native(
    model: DiffusionPolicy, folder: Path, *, dtype: torch.dtype = torch.float32, overwrite: bool = False
) -> None:
    """Writes both files aside, then renames them into `folder`. Its other files are kept."""
    check_destination(folder, overwrite=overwrite)
    weights, config = _stored_weights(model, dtype), _config_text(model.spec).encode()
    folder.resolve().mkdir(parents=True, exist_ok=True)
    with ExitStack() as on_failure:
        aside = Path(tempfile.mkdtemp(prefix=".", suffix=".partial", dir=folder))
        on_failure.callback(shutil.rmtree, aside)
        _write_files(aside, config, weights)
        check_destination(folder, overwrite=overwrite)  # something may have appeared there meanwhile
        on_failure.pop_all()  # from here on, `aside` may hold the only copy
    # Weights beside another policy's statistics would load, and give wrong actions.
    if (folder / WEIGHTS_NAME).exists() and (folder / CONFIG_NAME).read_bytes() != config:
        (folder / WEIGHTS_NAME).replace(aside / f"previous_{WEIGHTS_NAME}")
    for name in (CONFIG_NAME, WEIGHTS_NAME):
        (aside / name).replace(folder / name)
    shutil.rmtree(aside)


def _write_files(folder: Path, config: bytes, weights: dict[str, torch.Tensor]) -> None:
    (folder / CONFIG_NAME).write_bytes(config)
    try:
        save_file(weights, folder / WEIGHTS_NAME)
    except SafetensorError as error:
        raise OSError(f"cannot write {folder / WEIGHTS_NAME}: {error}") from None
    shutil.copymode(folder / CONFIG_NAME, folder / WEIGHTS_NAME)  # safetensors makes its file private
    for name in (CONFIG_NAME, WEIGHTS_NAME):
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


def _config_text(spec: PolicySpec) -> str:
    version = 1 if _fits_version_1(spec) else FORMAT_VERSION  # the oldest that can hold it, which more installs read
    config = {"format": FORMAT_NAME, "version": version, **_table(spec)}
    # Each list of numbers goes on one line. JSON strings hold no line break, so names cannot match.
    text = json.dumps(config, indent=2, default=_table)
    return re.sub(r"\[\n([-+.,\de\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


def _table(part: object) -> dict[str, Any]:
    return ({"type": _TYPE_NAMES[type(part)]} if type(part) in _TYPE_NAMES else {}) | stated_fields(part)


def _fits_version_1(part: Any) -> bool:
    if isinstance(part, tuple):
        return all(map(_fits_version_1, part))
    if not dataclasses.is_dataclass(part):
        return True
    stated = stated_fields(part)
    has_options = any(field.metadata and field.name in stated for field in dataclasses.fields(part))
    is_too_deep = isinstance(part, EncoderSpec) and part.depth > 50
    return (
        type(part) in _VERSION_1_PARTS and not has_options and not is_too_deep and _fits_version_1((*stated.values(),))
    )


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
