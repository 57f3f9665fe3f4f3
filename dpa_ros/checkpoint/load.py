"""Telling the families apart, and handing each checkpoint to its importer."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import NamedTuple

from dpa_ros.checkpoint import native
from dpa_ros.checkpoint.archive import open_archive, plain_config, state_dict
from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.download import DRIVE_FILES, HUB_SCHEME, from_drive, from_hub, hub_file, is_hub_id
from dpa_ros.checkpoint.importers.lerobot import load_lerobot
from dpa_ros.checkpoint.importers.notebook import load_notebook
from dpa_ros.checkpoint.importers.robomimic import load_robomimic
from dpa_ros.checkpoint.importers.stanford import load_stanford
from dpa_ros.checkpoint.importers.umi import is_umi, load_umi
from dpa_ros.checkpoint.locate import find_settings, find_weights
from dpa_ros.checkpoint.pitfalls import find_pitfalls
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

BUNDLED = Path(__file__).parent / "pusht"
SETTINGS_VERSION = 1


class Checkpoint(NamedTuple):
    model: DiffusionPolicy
    family: str
    weights_path: Path


def load_model(source: str | os.PathLike[str]) -> DiffusionPolicy:
    """The model that `source` names, in float32 on the CPU, ready for inference."""
    return load_checkpoint(source).model


def load_checkpoint(
    source: str | os.PathLike[str], *, mapped: bool = False, warn_of_pitfalls: bool = True
) -> Checkpoint:
    """`source` is a name, a path or a hub id. A `Path` is always a path.

    `mapped` leaves the convolutions' float32 weights in a safetensors file where they are, so they take only memory
    that the system can take back. The file must then not change while the model is read.
    """
    if source == "":
        raise InputError("no checkpoint was named; give a path, a name such as pusht, or a hub id")
    label = os.fspath(source)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if source == "pusht":
            path = BUNDLED
        elif isinstance(source, str) and (cached := _download(source)):
            path = cached
            label += f" (cached as {path})"
        weights_path = find_weights(path)
        if path.is_dir() and weights_path.parent != path:
            logger.info("Loading %s", weights_path)
        model, family = _import(weights_path, mapped)
    except (InputError, OSError) as error:
        raise InputError(printable(f"cannot load {label}: {error}")) from None
    for item in model.spec.vectors:
        if still := [f"{printable(item.name)}[{index}]" for index, scale in enumerate(item.scale) if scale == 0]:
            logger.warning("%s never moved in training, so the policy ignores what is read there", ", ".join(still))
    for pitfall in find_pitfalls(model) if warn_of_pitfalls else ():
        logger.warning("%s", pitfall)
    return Checkpoint(model, family, weights_path)


def _download(source: str) -> Path | None:
    """Where the cache holds what `source` names, or None if it is a path."""
    if source in DRIVE_FILES:
        return from_drive(source)
    if source.startswith(HUB_SCHEME) or is_hub_id(source):
        return from_hub(source.removeprefix(HUB_SCHEME))
    if source.startswith(("http://", "https://")):
        raise InputError("addresses are not fetched; download the file first, or give a hub id such as hf://owner/name")
    return None


def _import(path: Path, mapped: bool) -> tuple[DiffusionPolicy, str]:
    if path.name == native.WEIGHTS_NAME:
        return native.load_native(path.parent, mapped=mapped), "dpa_ros"
    settings_path = find_settings(path)
    settings = _read_settings(settings_path)
    if path.suffix == ".safetensors":
        return load_lerobot(path, settings, hub_file, mapped=mapped), "LeRobot"
    with open_archive(path) as payload:
        if isinstance(payload, dict) and ("cfg" in payload or "state_dicts" in payload):
            config = Config(plain_config(payload.get("cfg")), "cfg")
            load, family = (load_umi, "UMI") if is_umi(config) else (load_stanford, "Stanford workspace")
            return load(config, payload.get("state_dicts"), settings), family
        if isinstance(payload, dict) and "algo_name" in payload:
            return load_robomimic(payload, settings), "robomimic"
        return load_notebook(state_dict(payload, path.name), settings, path, settings_path), "notebook"


def _read_settings(path: Path) -> Config:
    settings = Config.read(path) if path.exists() else Config({}, path.name, ": ")
    for name in settings.names():
        if name not in settings and name != "num_inference_steps":  # where null means all, as in the originals
            raise InputError(f"{settings.full_name(name)} is empty; fill it in, or remove its line")
    settings.insist({"version": SETTINGS_VERSION})
    return settings
