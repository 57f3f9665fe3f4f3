"""Telling the kinds of source apart, and handing each to its reader."""

from __future__ import annotations

import logging
from pathlib import Path

from dpa_ros.config.config_file import read_config
from dpa_ros.config.robot import make_robot_config
from dpa_ros.errors import InputError
from dpa_ros.record.format import require_bag_libraries
from dpa_ros.replay.lerobot.info import INFO, need_readers, read_info, reading, root_of
from dpa_ros.replay.source import SampleSource
from dpa_ros.spec import PolicySpec
from dpa_ros.util.files import user_path

logger = logging.getLogger(__name__)

_BAG_SUFFIXES = (".mcap", ".db3")
_BAG_METADATA = "metadata.yaml"


def open_source(given: str, spec: PolicySpec, config: str | None = None, fingerprint: str = "") -> SampleSource:
    """`config` is the path of a robot's config. `fingerprint` picks a checkpoint's own chunks from a recording."""
    path = user_path(given)
    if not path.exists():
        raise InputError(f"there is no {given}; check the path")
    if root := root_of(path):
        if config:
            logger.warning("%s is not read: a data set is in the checkpoint's units already", config)
        with reading(root):
            need_readers("pyarrow")
            from dpa_ros.replay.lerobot.samples import as_source

            return as_source(read_info(root), spec)
    if _is_bag(path):
        return _open_any_bag(path.parent if path.name == _BAG_METADATA else path, spec, config, fingerprint)
    if bags := [metadata.parent for metadata in path.glob(f"*/{_BAG_METADATA}")]:
        newest = max(bags, key=lambda bag: bag.stat().st_mtime_ns)
        raise InputError(f"{given} holds a folder for each run, so name one of them; the newest is {newest}")
    raise InputError(
        f"{given} is not a LeRobot data set, a recording or a ROS 2 bag; "
        f"give the folder that holds {INFO} or {_BAG_METADATA}"
    )


def _is_bag(path: Path) -> bool:
    files = path.iterdir() if path.is_dir() else [path]
    return any(file.name == _BAG_METADATA or file.suffix in _BAG_SUFFIXES for file in files)


def _open_any_bag(path: Path, spec: PolicySpec, config: str | None, fingerprint: str) -> SampleSource:
    require_bag_libraries()
    from dpa_ros.record.reader import recording_files
    from dpa_ros.replay.bag import open_bag
    from dpa_ros.replay.recording import open_recording

    if files := recording_files(path):
        if config:
            logger.warning("%s is not read: a recording has what the policy was given", config)
        return open_recording(files, spec, fingerprint)
    if not config:
        raise InputError(f"{path} is a ROS 2 bag; add --config with the robot's config, which says what its topics are")
    return open_bag(path, make_robot_config(read_config(config), spec))
