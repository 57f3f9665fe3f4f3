"""From whatever a user points at to the file with the weights, and from that to its family's importer."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from dpa_ros.checkpoint import native
from dpa_ros.checkpoint.archive import open_archive, plain_config, state_dict
from dpa_ros.checkpoint.config import MAX_YAML_BYTES, Config
from dpa_ros.checkpoint.download import DRIVE_FILES, HUB_SCHEME, from_drive, from_hub, hub_file, is_hub_id
from dpa_ros.checkpoint.importers import lerobot
from dpa_ros.checkpoint.importers.lerobot import load_lerobot
from dpa_ros.checkpoint.importers.notebook import load_notebook
from dpa_ros.checkpoint.importers.robomimic import load_robomimic
from dpa_ros.checkpoint.importers.stanford import load_stanford
from dpa_ros.checkpoint.importers.umi import is_umi, load_umi
from dpa_ros.checkpoint.pitfalls import find_pitfalls
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

BUNDLED = Path(__file__).parent / "pusht"
SETTINGS_VERSION = 1
ARCHIVE_SUFFIXES = (".ckpt", ".pt", ".pth")
SETTINGS_SUFFIXES = (".yaml", ".yml")
# People name these after their checkpoint too.
_NODE_OR_TRAINING_CONFIG = re.compile(rb"^([ ]+ros__parameters|_target_):", re.MULTILINE)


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


def find_weights(path: Path) -> Path:
    """Links are not followed, since a hub cache links each file into a store of blobs."""
    if path.is_dir():
        return _in_folder(path)
    if not path.exists():
        fault = "is a link to something that does not" if path.is_symlink() else "does not"
        raise InputError(f"the path {fault} exist; check it, or use a name such as pusht, or hf://owner/name")
    if path.suffix in SETTINGS_SUFFIXES:
        named = [file for file in _archives(path.parent) if path.stem in (file.stem, file.name)]
        if named:
            return named[0]
    elif path.suffix != ".json" and not path.name.startswith(("policy_preprocessor", "policy_postprocessor")):
        return path
    weights = _in_folder(path.parent)
    if weights.suffix in ARCHIVE_SUFFIXES:  # which would load, but without the file that was asked for
        raise InputError(
            f"{path.name} belongs to no checkpoint; point at {weights}, "
            f"and name any settings for it {weights.stem}.yaml"
        )
    return weights


def find_settings(weights: Path) -> Path:
    """Where a checkpoint's settings are, or else belong: `model.yaml` or `model.ckpt.yaml` for `model.ckpt`."""
    for file in (weights, weights.resolve()):
        names = {stem + suffix for stem in (file.stem, file.name) for suffix in SETTINGS_SUFFIXES}
        found = [path for path in sorted(map(file.with_name, names)) if os.path.lexists(path) and _is_settings(path)]
        if len(found) > 1:
            raise InputError(f"both {found[0].name} and {found[1].name} could hold its settings; keep one")
        if found:
            return found[0]
    usual = weights.with_suffix(".yaml")
    return weights.with_name(f"{weights.name}.yaml") if usual.exists() else usual


def _is_settings(path: Path) -> bool:
    with path.open("rb") as file:
        return not _NODE_OR_TRAINING_CONFIG.search(file.read(MAX_YAML_BYTES))


def _in_folder(folder: Path) -> Path:
    if (folder / native.CONFIG_NAME).exists() or (folder / native.WEIGHTS_NAME).exists():
        return folder / native.WEIGHTS_NAME
    if (folder / lerobot.WEIGHTS_NAME).exists():
        return folder / lerobot.WEIGHTS_NAME
    if (folder / "pretrained_model").is_dir():
        if (averaged := folder / "pretrained_model_ema").is_dir():
            logger.warning("Taking pretrained_model, as LeRobot does; for the averaged weights, point at %s", averaged)
        return _in_folder(folder / "pretrained_model")
    # A run keeps other things in .pt files, so they are the last resort.
    archives = _archives(folder)
    ckpts = [file for file in archives if file.suffix == ".ckpt"]
    if archives := ckpts if ckpts or (folder / "checkpoints").is_dir() else archives:
        for newest in (folder / "latest.ckpt", folder / "last.pth"):  # Stanford's and UMI's, and robomimic's
            if newest in archives:
                return newest
        if len(archives) > 1:
            names = ", ".join(file.name for file in archives[:5])
            raise InputError(f"{folder} holds {len(archives)} checkpoints ({names}); point at one of them")
        return archives[0]
    # Copying a run often turns the link `last` into a file, or breaks it.
    steps = sorted((item for item in folder.iterdir() if item.name.isdecimal()), key=lambda item: -int(item.name))
    # A run that was killed while it saved leaves its last step without weights.
    places = (lerobot.WEIGHTS_NAME, f"pretrained_model/{lerobot.WEIGHTS_NAME}")
    whole = [step for step in steps if any((step / place).exists() for place in places)]
    for inner in (folder / "checkpoints", folder / "last", *whole, *steps):
        if inner.is_dir() and not inner.samefile(folder):
            if inner in steps[1:]:
                logger.warning("Taking step %s, since step %s holds no weights", inner.name, steps[0].name)
            return _in_folder(inner)
    if any(folder.glob("pytorch_model_fsdp_*")):
        raise InputError(f"{folder} holds sharded FSDP weights; merge them into one {lerobot.WEIGHTS_NAME} first")
    if (folder / lerobot.CONFIG_NAME).exists():
        return folder / lerobot.WEIGHTS_NAME
    raise InputError(
        f"{folder} holds no checkpoint; point at a .ckpt file, or at a folder with {lerobot.WEIGHTS_NAME}, "
        f"{native.CONFIG_NAME}, pretrained_model or checkpoints in it"
    )


def _archives(folder: Path) -> list[Path]:
    # macOS leaves a hidden "._name" beside each file that it copies.
    return sorted(file for file in folder.iterdir() if file.suffix in ARCHIVE_SUFFIXES and file.name[0] != ".")
