"""A whole training: updates until the budget is spent, with checkpoints and a resume file on the way."""

from __future__ import annotations

import json
import logging
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tqdm.contrib.logging import logging_redirect_tqdm

from dpa_ros.checkpoint.native import check_destination, save_native
from dpa_ros.errors import DpaError, InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.pusht.train.batches import Batches
from dpa_ros.pusht.train.demos import Demos
from dpa_ros.pusht.train.learner import Learner
from dpa_ros.pusht.train.recipe import TrainSettings, pusht_spec
from dpa_ros.util.files import writable_file, written_aside
from dpa_ros.util.text import progress_bar

logger = logging.getLogger(__name__)

_GPU_UPDATES_AT_ONCE = 25  # queued between two looks at the loss, since each look lets the GPU run dry
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
RESUME_VERSION = 1
CURE = "delete it or pass --overwrite to start again"


@dataclass(frozen=True)
class TrainResult:
    finished: bool
    updates: int
    seconds: float


def train(
    demos: Demos,
    folder: Path,
    settings: TrainSettings,
    device: torch.device,
    *,
    start: DiffusionPolicy | None = None,
    overwrite: bool = False,
    save_every: float = 60.0,
    stop: threading.Event | None = None,
) -> TrainResult:
    """Trains into the native checkpoint `folder`, going on from an interrupted training unless `overwrite` is set.

    The weights begin as `start`'s, or at random.
    Saves every `save_every` seconds, and when `stop` is set, which ends the training early.
    """
    folder = folder.resolve()
    identity = {"data": demos.fingerprint(), "batch size": settings.batch_size, "seed": settings.seed}
    resume = ResumeFile(folder, identity)
    resuming = resume.path.exists() and not overwrite
    check_destination(folder, overwrite=overwrite or resuming)
    writable_file(resume.path)
    updates, seconds = resume.counters() if resuming else (0, 0.0)

    learner = _make_learner(demos, settings, device, start)
    if resuming:
        resume.restore(learner)
        logger.info("Resuming after %d updates, from %s", updates, resume.path)
    at_once = _GPU_UPDATES_AT_ONCE if device.type == "cuda" else 1
    began, next_save, stopped = time.monotonic() - seconds, 0.0, False
    progress = settings.progress(updates, seconds)
    with progress_bar(total=1.0, initial=progress, desc="Training", bar_format=_BAR) as bar, logging_redirect_tqdm():
        while progress < 1 and not stopped:
            for _ in range(at_once):
                learner.update(updates, progress)
                updates += 1
                if (progress := settings.progress(updates, time.monotonic() - began)) == 1:
                    break
            loss, seconds = learner.take_loss(), time.monotonic() - began
            if not math.isfinite(loss):
                raise DpaError(f"the loss became {loss} by update {updates}; pass --overwrite and another --seed")
            bar.set_postfix_str(f"update {updates}, loss {loss:.4f}", refresh=False)
            bar.update(progress - bar.n)
            stopped = stop is not None and stop.is_set()
            # The first save comes at once, so that a full disk costs no training.
            if progress < 1 and (stopped or seconds >= next_save):
                resume.save(learner, updates, seconds)
                save_native(learner.average, folder, dtype=torch.float16, overwrite=True)
                next_save = time.monotonic() - began + save_every
    if progress == 1:
        save_native(learner.average, folder, dtype=torch.float16, overwrite=True)
        resume.path.unlink(missing_ok=True)
    return TrainResult(progress == 1, updates, seconds)


def _make_learner(
    demos: Demos, settings: TrainSettings, device: torch.device, start: DiffusionPolicy | None
) -> Learner:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    logger.info("Preparing %d episodes (%d steps) and their mirror images", len(demos.episode_ends), len(demos.state))
    demos = demos.with_mirror_images()
    spec = pusht_spec(demos) if start is None else start.spec
    batches = Batches(demos, spec, settings.batch_size, settings.seed, device)
    learner = Learner(spec, batches, settings.seed, device)
    if start is not None:
        learner.start_from(start)
    millions = sum(weight.numel() for weight in learner.average.parameters()) / 1e6
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, which is far slower than a GPU"
    logger.info("Training %.1f M parameters with %d samples on %s", millions, len(batches), where)
    return learner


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
    """Weights, optimizer and counters. `identity` holds what must not change between the parts of one training."""

    def __init__(self, checkpoint: Path, identity: Mapping[str, object]) -> None:
        self.path = resume_path(checkpoint)
        self._identity = {"format version": RESUME_VERSION, **identity}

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
