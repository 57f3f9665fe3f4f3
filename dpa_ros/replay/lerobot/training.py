"""The data set on which a checkpoint was trained: finding it, and reading what it tells of the robot."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.load import Checkpoint
from dpa_ros.errors import InputError
from dpa_ros.init.demonstrations import ActionStatistics, Demonstrations
from dpa_ros.replay.lerobot.info import INFO, DatasetInfo, need_readers, read_info, reading, root_of
from dpa_ros.spec import PolicySpec
from dpa_ros.util.files import user_path
from dpa_ros.util.text import printable, progress_bar

TRAINING_CONFIG = "train_config.json"

logger = logging.getLogger(__name__)


def find_demonstrations(checkpoint: Checkpoint, given: str | None, *, with_motion: bool) -> Demonstrations | None:
    """A data set that was `given` must fit. One that only the run names is passed over, with a warning, if not."""
    spec = checkpoint.model.spec
    if given is not None:
        if not given or (root := root_of(user_path(given))) is None:
            raise InputError(f"--dataset {given} is no LeRobot data set; give the folder that holds {INFO}")
        return _read(root, spec, with_motion)
    if checkpoint.family != "LeRobot":
        return None
    try:
        root = _of_run(checkpoint.weights_path.absolute().with_name(TRAINING_CONFIG))
        logger.info("Reading the run's data set, %s", printable(str(root)))
        return _read(root, spec, with_motion)
    except (InputError, OSError) as error:
        logger.warning("Going on without the run's data set, which --dataset DIR can name: %s", printable(str(error)))
        return None


def _of_run(path: Path) -> Path:
    if not path.exists():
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


def _read(root: Path, spec: PolicySpec, with_motion: bool) -> Demonstrations:
    with reading(root):
        info = read_info(root)
        inputs = {item.name: info.feature_for(item).names for item in spec.vectors}
        shown = Demonstrations(str(root), info.rate, info.robot_type, info.action_for(spec).names, inputs)
    if with_motion and (shown.joints or spec.text):
        try:
            with reading(root):
                return _with_episodes(shown, info, spec)
        except InputError as error:
            logger.warning("Proposing no speed limits: %s", error)
    return shown


def _with_episodes(shown: Demonstrations, info: DatasetInfo, spec: PolicySpec) -> Demonstrations:
    need_readers("pyarrow")
    from dpa_ros.replay.lerobot.tables import Rows, list_episodes

    action = info.action_for(spec)
    rows = Rows(info.root, [action])
    listed = list_episodes(info)
    with progress_bar(iterable=listed, unit="episode", delay=2) as episodes:
        statistics = ActionStatistics.of((rows.vectors(episode)[action.key] for episode in episodes), info.rate)
    tasks = dict.fromkeys(episode.task for episode in listed if episode.task)
    return replace(shown, statistics=statistics, tasks=tuple(tasks))
