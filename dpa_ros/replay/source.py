"""Sources of stored observations: what each yields, which is episodes of samples, and telling them apart."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from dpa_ros.config.config_file import read_config
from dpa_ros.config.robot import make_robot_config
from dpa_ros.errors import InputError
from dpa_ros.record.format import require_bag_libraries
from dpa_ros.replay.lerobot.info import INFO, need_readers, read_info, reading, root_of
from dpa_ros.spec import PolicySpec, Provenance
from dpa_ros.util.files import user_path

logger = logging.getLogger(__name__)


BAG_METADATA = "metadata.yaml"
_SAMPLES_READ = 1000  # of each episode, to pick from


@dataclass
class Run:
    """A checkpoint, as it was run."""

    checkpoint: str
    provenance: Provenance | None
    sampler: str  # as the config gave these two: empty and 0 keep the checkpoint's
    steps: int
    chunks: int = 0
    shadow_chunks: int = 0  # of those, the ones that commanded nothing
    is_replayed: bool = False
    longest_predict: float = 0.0  # in seconds
    longest_latency: float = 0.0  # from stamp to command


@dataclass(frozen=True)
class Stopped:
    cause: str
    sentence: str
    episode: int
    # Both are None if no chunk of the episode came before it.
    after_chunk: int | None
    time: float | None  # in seconds from the episode's first chunk


@dataclass
class Moved:
    """A joint, or a pose's position or rotation, over the rows that came due. All is in the robot's units."""

    name: str
    rows: int = 0
    changed: int = 0  # rows whose command was off the path by more than noise
    largest_change: float = 0.0
    largest_change_chunk: int | None = None
    asked_speed: float = 0.0  # the highest, from row to row
    sent_speed: float | None = None  # likewise. None where no speed is sent, as to a gripper's server
    arm_error: float | None = None  # the arm's largest distance from what was sent


@dataclass
class Slowed:
    """The time for which one reason kept the pace below 1."""

    reason: str
    seconds: float = 0.0
    mean_pace: float = 0.0


@dataclass
class RecordingSummary:
    """What a recording says of its run, beside the samples."""

    runs: list[Run] = field(default_factory=list)
    stops: list[Stopped] = field(default_factory=list)
    motion: list[Moved] = field(default_factory=list)
    running_seconds: float = 0.0
    slowed: list[Slowed] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what it lacks, and why


@dataclass(frozen=True)
class Sample:
    """What a policy is given for one chunk, and what was done then. All is in the checkpoint's units."""

    time: float  # of the newest observation, in seconds from the episode's start
    observation: Mapping[str, np.ndarray]  # as `Policy.predict` takes it
    # (n, action_dim), a row for each control period, lined up with `predict`'s. n is from 1 to `spec.future_steps`.
    actions: np.ndarray
    # The rest of `predict`'s arguments, where the source has them and they fit this policy.
    noise: np.ndarray | None = None
    committed: np.ndarray | None = None
    guide: np.ndarray | None = None
    row_times: np.ndarray | None = None  # in the seconds of `time`, where rows may not be one period apart
    task: str | None = None  # the instruction, where the source has one

    def has_finite_observation(self) -> bool:
        return all(values.dtype == np.uint8 or np.isfinite(values).all() for values in self.observation.values())


@dataclass(frozen=True)
class SourceEpisode:
    number: int  # as the source counts them, from 0 up
    # Reads them one by one, in order, each time it is called. Demonstrations have one for every `spec.action_steps`.
    samples: Callable[[], Iterator[Sample]]
    length: int | None = None  # how many samples, if that is known before they are read


@dataclass(frozen=True)
class SampleSource:
    kind: str  # as the report and its JSON name it, such as "LeRobot data set"
    columns: tuple[str, ...]  # a name for each of an action's values
    rate: float  # of the actions, in Hz
    episodes: Sequence[SourceEpisode]
    summary: RecordingSummary | None = None  # of a recording
    # Why a part cannot be compared, with the chunks that it would have made where that is known. Reading adds to it.
    gaps: dict[str, int] = field(default_factory=dict)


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
    if path.name == BAG_METADATA:
        path = path.parent
    if any(map(is_bag_file, path.iterdir() if path.is_dir() else [path])):
        return _open_bag(path, spec, config, fingerprint)
    if (path / BAG_METADATA).exists():
        raise InputError(f"{given} has a {BAG_METADATA}, but no .mcap or .db3 file; copy the whole folder")
    if path.suffix == ".bag":
        raise InputError(f"{given} is a ROS 1 bag; convert it with `rosbags-convert --src FILE --dst FOLDER`")
    if bags := [metadata.parent for metadata in path.glob(f"*/{BAG_METADATA}")]:
        newest = max(bags, key=lambda bag: bag.stat().st_mtime_ns)
        raise InputError(f"{given} holds a folder for each run, so name one of them; the newest is {newest}")
    raise InputError(
        f"{given} is not a LeRobot data set, a recording or a ROS 2 bag; "
        f"give the folder that holds {INFO} or {BAG_METADATA}"
    )


def is_bag_file(path: Path) -> bool:
    """macOS leaves a hidden "._name" beside each file that it copies."""
    return path.name.removesuffix(".zstd").endswith((".mcap", ".db3")) and path.name[0] != "." and path.is_file()


def _open_bag(path: Path, spec: PolicySpec, config: str | None, fingerprint: str) -> SampleSource:
    require_bag_libraries()
    from dpa_ros.replay.bag import open_bag
    from dpa_ros.replay.bag_files import Bag
    from dpa_ros.replay.recording import open_recording
    from dpa_ros.replay.recording_entries import is_recording

    if is_recording(bag := Bag(path)):
        if config:
            logger.warning("%s is not read: a recording has what the policy was given", config)
        return open_recording(bag, spec, fingerprint)
    if not config:
        raise InputError(f"{path} is a ROS 2 bag; add --config with the robot's config, which says what its topics are")
    return open_bag(bag, make_robot_config(read_config(config), spec))


def pick_samples(source: SampleSource, count: int) -> list[Sample]:
    """`count` of them if there are enough, and the same ones each time."""
    rng, samples = np.random.default_rng(0), list[Sample]()
    chosen = np.linspace(0, len(source.episodes) - 1, count).round().astype(int)
    for index, share in zip(*np.unique(chosen, return_counts=True), strict=True):
        sound = filter(Sample.has_finite_observation, islice(source.episodes[index].samples(), _SAMPLES_READ))
        samples += heapq.nsmallest(share, sound, key=lambda _: rng.random())
    if not samples:
        raise InputError(f"the {source.kind} gave no whole observation; try `dpa replay` on it")
    return samples
