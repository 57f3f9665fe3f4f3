"""From whatever path a user points at to the file that holds the weights."""

from __future__ import annotations

import logging
from pathlib import Path

from dpa_ros.checkpoint import lerobot, native
from dpa_ros.errors import InputError

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".ckpt", ".pt", ".pth")
SETTINGS_SUFFIXES = (".yaml", ".yml")


def find_weights(path: Path) -> Path:
    """Links are not followed, since a hub cache links each file into a store of blobs."""
    if path.is_dir():
        return _in_folder(path)
    if not path.exists():
        fault = "is a link to something that" if path.is_symlink() else "is no file or folder: it"
        raise InputError(f"the path {fault} does not exist; check it, or use a name such as pusht, or a hub id")
    if path.suffix == ".json" or path.name.startswith(("policy_preprocessor", "policy_postprocessor")):
        return _in_folder(path.parent)
    if path.suffix in SETTINGS_SUFFIXES:
        named = [file for file in _archives(path.parent) if path.stem in (file.stem, file.name)]
        return named[0] if named else _in_folder(path.parent)
    return path


def find_settings(weights: Path) -> Path | None:
    """The YAML file named after a checkpoint: `model.yaml` or `model.ckpt.yaml` for `model.ckpt`."""
    names = {stem + suffix for stem in (weights.stem, weights.name) for suffix in SETTINGS_SUFFIXES}
    found = sorted(name for name in names if weights.with_name(name).exists())
    if len(found) > 1:
        raise InputError(f"both {found[0]} and {found[1]} could hold its settings; keep one")
    return weights.with_name(found[0]) if found else None


def _in_folder(folder: Path) -> Path:
    if (folder / native.CONFIG_NAME).exists() or (folder / native.WEIGHTS_NAME).exists():
        return folder / native.WEIGHTS_NAME
    if (folder / lerobot.WEIGHTS_NAME).exists():
        return folder / lerobot.WEIGHTS_NAME
    if (folder / "pretrained_model").is_dir():
        if (averaged := folder / "pretrained_model_ema").is_dir():
            logger.warning("Taking pretrained_model, as LeRobot does; for the averaged weights, point at %s", averaged)
        return _in_folder(folder / "pretrained_model")
    if archives := _archives(folder):
        if folder / "latest.ckpt" in archives:
            return folder / "latest.ckpt"
        if len(archives) > 1:
            names = ", ".join(file.name for file in archives[:5])
            raise InputError(f"{folder} holds {len(archives)} checkpoints ({names}); point at one of them")
        return archives[0]
    # Copying a run often turns the link `last` into a file, or breaks it.
    steps = sorted((item for item in folder.iterdir() if item.name.isdecimal()), key=lambda item: -int(item.name))
    for inner in (folder / "checkpoints", folder / "last", *steps):
        if inner.is_dir() and not inner.samefile(folder):
            return _in_folder(inner)
    if (folder / lerobot.CONFIG_NAME).exists():
        return folder / lerobot.WEIGHTS_NAME
    raise InputError(
        f"{folder} holds no checkpoint; point at a .ckpt file, or at a folder with {lerobot.WEIGHTS_NAME}, "
        f"{native.CONFIG_NAME}, pretrained_model or checkpoints in it"
    )


def _archives(folder: Path) -> list[Path]:
    # macOS leaves a hidden "._name" beside each file that it copies.
    return sorted(file for file in folder.iterdir() if file.suffix in ARCHIVE_SUFFIXES and file.name[0] != ".")
