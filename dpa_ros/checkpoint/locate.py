"""From whatever path a user points at to the file that holds the weights."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path

from dpa_ros.checkpoint import native
from dpa_ros.checkpoint.config import MAX_YAML_BYTES
from dpa_ros.checkpoint.importers import lerobot
from dpa_ros.errors import InputError

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".ckpt", ".pt", ".pth")
SETTINGS_SUFFIXES = (".yaml", ".yml")
# People name these after their checkpoint too.
_NODE_OR_TRAINING_CONFIG = re.compile(rb"^([ ]+ros__parameters|_target_):", re.MULTILINE)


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
