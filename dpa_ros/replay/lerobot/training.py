"""The data set on which a checkpoint was trained: finding it, and reading what it tells of the robot."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from dpa_ros.checkpoint.importers.lerobot_run import find_data_set, frame_sizes, with_frame_size
from dpa_ros.checkpoint.load import Checkpoint
from dpa_ros.errors import InputError
from dpa_ros.init.demonstrations import ActionStatistics, Demonstrations
from dpa_ros.replay.lerobot.info import INFO, DatasetInfo, need_readers, read_info, reading, root_of
from dpa_ros.spec import ImageInput, PolicySpec
from dpa_ros.util.files import user_path
from dpa_ros.util.text import printable, progress_bar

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
        root = find_data_set(checkpoint.weights_path.parent)
        logger.info("Reading the run's data set, %s", printable(str(root)))
        return _read(root, spec, with_motion)
    except (InputError, OSError) as error:
        logger.warning("Going on without the run's data set, which --dataset DIR can name: %s", printable(str(error)))
        return None


def take_frame_sizes(checkpoint: Checkpoint, source: str | None) -> None:
    """If `source` is a data set, has a LeRobot policy take its frames whole, as LeRobot's own code would."""
    if source and checkpoint.family == "LeRobot" and (root := root_of(user_path(source))):
        with reading(root):
            sizes, spec = frame_sizes(root), checkpoint.model.spec
        inputs = (with_frame_size(item, sizes) if isinstance(item, ImageInput) else item for item in spec.inputs)
        checkpoint.model.spec = replace(spec, inputs=tuple(inputs))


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
    features = [info.feature_for(item) for item in spec.vectors]
    state = next((own for own in features if action.names and set(action.names) <= set(own.names)), action)
    columns = [state.names.index(name) for name in action.names] or slice(None)
    rows, listed = Rows(info.root, list(dict.fromkeys([action, state]))), list_episodes(info)
    with progress_bar(iterable=listed, unit="episode", delay=2) as episodes:
        pairs = ((own[action.key], own[state.key][:, columns]) for own in map(rows.vectors, episodes))
        statistics = ActionStatistics.of(pairs, info.rate)
    tasks = dict.fromkeys(episode.task for episode in listed if episode.task)
    return replace(shown, statistics=statistics, tasks=tuple(tasks))
