"""The names in a recording, which its writer and its reader share. docs/replay.md describes them."""

from __future__ import annotations

import re
from importlib.util import find_spec

from dpa_ros.config.robot import RobotConfig
from dpa_ros.errors import InputError

FORMAT_NAME = "dpa_ros recording"  # of the MCAP metadata record that opens each file, and holds `version`
FORMAT_VERSION = 1

# None is a topic of the robot's, so playing a recording moves nothing.
SETUP = "/dpa/setup"
STATE = "/dpa/state"
LOST = "/dpa/lost"
ASKED = "/dpa/asked"
COMMANDED = "/dpa/commanded"  # each follows the one on ASKED for the same moment
MEASURED = "/dpa/measured"
SENT = "/dpa/sent"
CAMERA = "/dpa/camera"
VECTOR = "/dpa/vector"
COMMITTED = "/dpa/committed"
GUIDE = "/dpa/guide"
NOISE = "/dpa/noise"
ACTIONS = "/dpa/actions"
TARGETS = "/dpa/targets"
CHUNK = "/dpa/chunk"  # the last of a chunk's messages, so that a chunk which has it is whole

POSE_VALUES = ("x", "y", "z", "qx", "qy", "qz", "qw")

Message = tuple[str, str, bytes | memoryview]  # the topic, the type, and the data in CDR


def topic_under(parent: str, name: str) -> str:
    """A legal topic for any name. The words of `a.b` and of `a/b` alike become its levels."""
    words = re.findall(r"[A-Za-z0-9]+(?:_[A-Za-z0-9]+)*", name) or ["unnamed"]
    return "/".join([parent, *(f"n{word}" if word[0].isdigit() else word for word in words)])


def target_names(robot: RobotConfig) -> tuple[str, ...]:
    """For the columns of a row of targets."""
    if not robot.action_parts:
        return tuple(f"action_{column}" for column in range(robot.spec.action_dim))
    return (*robot.settings.joints, *(f"{pose}.{value}" for pose in robot.commanded_poses for value in POSE_VALUES))


def require_bag_libraries() -> None:
    """colcon installs no Python packages, and a node that records nothing needs neither."""
    if missing := [name for name in ("mcap", "rosbags") if find_spec(name) is None]:
        raise InputError(
            f"ROS 2 bags need {' and '.join(missing)}, which this Python lacks; run: pip install 'mcap>=1.6' rosbags"
        )
