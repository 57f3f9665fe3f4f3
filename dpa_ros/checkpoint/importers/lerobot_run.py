"""The data set that a LeRobot run was trained on, and the size of its frames.

A run that is fine-tuned from another checkpoint goes on listing that one's sizes, which training never reads: it
resizes or crops whatever frames the data has.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dpa_ros.checkpoint.config import Config
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput
from dpa_ros.util.files import user_path
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

TRAINING_CONFIG = "train_config.json"
INFO = "meta/info.json"
FrameSizes = Mapping[str, tuple[int, int]]  # by camera


def frame_sizes(root: Path) -> FrameSizes:
    """A data set lists them with the channels last or first."""
    features, sizes = Config.read(root / INFO).table("features"), {}
    for name in features.names():
        if features.table(name).text("dtype") in ("video", "image"):
            with suppress(InputError):  # a camera that the policy does not use may be of any shape
                first, second, third = features.table(name).sizes("shape", 3)
                sizes[name] = (first, second) if third == 3 else (second, third)
    return sizes


def run_frame_sizes(folder: Path) -> FrameSizes:
    """Empty where the data set is not to be had, as on most robots."""
    try:
        return frame_sizes(find_data_set(folder))
    except (ValueError, OSError, ImportError):
        return {}


def with_frame_size(camera: ImageInput, sizes: FrameSizes) -> ImageInput:
    """With neither a resize nor a crop, the network was built for the listed size, which then stands."""
    if (size := sizes.get(camera.name, camera.size)) != camera.size and (camera.resize or camera.crop):
        with suppress(InputError):  # training cannot have run on frames that are too small for its crop
            listed, camera = camera.size, replace(camera, size=size)
            logger.warning(
                "Taking %s at %dx%d, as the data set has it, and not at the listed %dx%d; to keep that without the "
                "data set, write `image_size: [%d, %d]` in model.yaml, beside the weights",
                *(printable(camera.name), *size[::-1], *listed[::-1], *size),
            )
    return camera


def find_data_set(folder: Path) -> Path:
    """The one that the run names. `folder` holds the weights."""
    if not (path := folder.absolute() / TRAINING_CONFIG).exists():
        raise InputError(f"there is no {TRAINING_CONFIG} beside the weights")
    named = Config.read(path).table("dataset")
    root, repository = named.text("root", None), named.text("repo_id")
    for place in (*(_from_root(root, path) if root else ()), *_from_repository(repository)):
        if os.path.isfile(place / INFO):  # noqa: PTH113 (Path.is_file raises in another user's home)
            return place
    is_relative = root and not root.startswith(("/", "~"))
    typed = f"{root}{' (from here, or from a folder above the weights)' if is_relative else ''} or " if root else ""
    raise InputError(f"{repository} is not in {typed}{_lerobot_home()}")


def _from_root(root: str, config: Path) -> Iterator[Path]:
    """A relative root is from where the training was started, which is usually above its output."""
    typed = Path(os.path.expanduser(root))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return (folder / typed for folder in (*config.parents, *config.resolve().parents, Path.cwd()))


def _from_repository(repository: str) -> Iterator[Path]:
    """Where LeRobot records a data set, then where it downloads one, the newest revision first."""
    yield _lerobot_home() / repository
    snapshots = _lerobot_home() / "hub" / f"datasets--{repository.replace('/', '--')}" / "snapshots"
    yield from sorted(snapshots.glob("*"), key=lambda folder: -folder.stat().st_mtime)


def _lerobot_home() -> Path:
    from huggingface_hub.constants import HF_HOME

    return user_path(os.environ.get("HF_LEROBOT_HOME") or Path(HF_HOME, "lerobot"))
