"""What a recording holds: its topics, and the entries that the node hands to the writer. See docs/reference.md.

An entry only refers to what the node has made anyway, and never changes again. Times are the node's, in nanoseconds.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.inference import ChunkResult
from dpa_ros.control.waypoints import Waypoints
from dpa_ros.errors import InputError
from dpa_ros.util.clock import SECOND

FORMAT_NAME = "dpa_ros recording"  # of the MCAP metadata record that opens each file, and holds `version`
FORMAT_VERSION = 2  # 1 had uncompressed frames, and neither ROW_TIMES nor a pace
STATUS_PERIOD = SECOND  # a running status is repeated, so that any part of a recording has its pace

# None is a topic of the robot's, so playing a recording moves nothing.
SETUP = "/dpa/setup"
STATE = "/dpa/state"
LOST = "/dpa/lost"
ASKED = "/dpa/asked"
COMMANDED = "/dpa/commanded"  # each follows the one on ASKED for the same time
MEASURED = "/dpa/measured"
SENT = "/dpa/sent"
CAMERA = "/dpa/camera"
VECTOR = "/dpa/vector"
COMMITTED = "/dpa/committed"
GUIDE = "/dpa/guide"
NOISE = "/dpa/noise"
ACTIONS = "/dpa/actions"
ROW_TIMES = "/dpa/row_times"
WAYPOINTS = "/dpa/targets"
CHUNK = "/dpa/chunk"  # the last of a chunk's messages, so that a chunk which has it is whole

POSE_VALUES = ("x", "y", "z", "qx", "qy", "qz", "qw")

Message = tuple[str, str, bytes]  # the topic, the type, and the data in CDR


@dataclass(frozen=True, eq=False)
class TrajectoryEntry:
    topic: str
    names: tuple[str, ...]
    stamp: int
    offsets: np.ndarray
    positions: np.ndarray
    velocities: np.ndarray | None = None
    accelerations: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class PointEntry:
    topic: str
    names: tuple[str, ...]
    stamp: int
    position: np.ndarray
    is_velocity: bool = False


@dataclass(frozen=True, eq=False)
class ChunkEntry:
    number: int
    episode: int
    episode_start: int  # the stamp of its first chunk
    result: ChunkResult
    asked: Waypoints | None  # before any limit, from where the command was. None if the chunk was not used
    finished: int  # once its commands had gone


@dataclass(frozen=True)
class StatusEntry:
    stamp: int
    episode: int
    state: str
    cause: str  # this and the sentence are empty unless it is a stop
    sentence: str
    pace: float
    pace_reason: str  # a few words with no figures, since replay sums the slowed time by them
    is_end: bool = False  # a stop, or any other end of a motion


@dataclass(frozen=True)
class LossEntry:
    stamp: int
    entries: int  # left out since the last one
    reason: str


Entry = ChunkEntry | TrajectoryEntry | PointEntry | StatusEntry | LossEntry


def topic_under(parent: str, name: str) -> str:
    """A legal topic for any name. The words of `a.b` and of `a/b` alike become its levels."""
    words = re.findall(r"[A-Za-z0-9]+(?:_[A-Za-z0-9]+)*", name) or ["unnamed"]
    return "/".join([parent, *(f"n{word}" if word[0].isdigit() else word for word in words)])


def waypoint_names(robot: RobotConfig) -> tuple[str, ...]:
    """For the columns of a waypoint."""
    if not robot.action_parts:
        return tuple(f"action_{column}" for column in range(robot.spec.action_dim))
    return (*robot.settings.joints, *(f"{pose}.{value}" for pose in robot.commanded_poses for value in POSE_VALUES))


def require_bag_libraries() -> None:
    """colcon installs no Python packages, and a node that records nothing needs neither."""
    if missing := [name for name in ("mcap", "rosbags") if find_spec(name) is None]:
        raise InputError(
            f"ROS 2 bags need {' and '.join(missing)}, which this Python lacks; run: pip install 'mcap>=1.6' rosbags"
        )
