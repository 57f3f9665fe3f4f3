"""The file that lets an interrupted training go on: weights, optimizer and counters, beside the checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from dpa_ros.errors import InputError
from dpa_ros.pusht.train.learner import Learner
from dpa_ros.util.files import written_aside

FORMAT_VERSION = 1
CURE = "delete it or pass --overwrite to start again"


def resume_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.resume.safetensors")


def check_identity(path: Path, header: Mapping[str, object], identity: Mapping[str, object]) -> None:
    for name, value in identity.items():
        if header.get(name) != value:
            raise InputError(
                f"{path} is from a training with {name} {header.get(name)}, not {value}; "
                f"repeat its settings to go on, or {CURE}"
            )


class ResumeFile:
    """`identity` holds what must not change between the parts of one training."""

    def __init__(self, checkpoint: Path, identity: Mapping[str, object]) -> None:
        self.path = resume_path(checkpoint)
        self._identity = {"format version": FORMAT_VERSION, **identity}

    def save(self, learner: Learner, updates: int, seconds: float) -> None:
        header = {"training": json.dumps({**self._identity, "updates": updates, "seconds": seconds})}
        try:
            with written_aside(self.path) as aside:
                save_file(learner.state(), aside, header)
        except SafetensorError as error:
            raise OSError(f"cannot write {self.path}: {error}") from None

    def counters(self) -> tuple[int, float]:
        """The updates and seconds so far. Refuses the file of another training."""
        try:
            with safe_open(self.path, "pt") as file:
                header = json.loads(file.metadata()["training"])
            counters = int(header["updates"]), float(header["seconds"])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"cannot resume from {self.path} ({error}); {CURE}") from None
        check_identity(self.path, header, self._identity)
        return counters

    def restore(self, learner: Learner) -> None:
        try:
            learner.restore(load_file(self.path))
        except (SafetensorError, KeyError, RuntimeError):
            raise InputError(f"cannot resume from {self.path}: its tensors do not fit the model; {CURE}") from None
