"""Reads what other nodes send on one of this node's command topics."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.control.outputs.publisher import OtherCommand
from dpa_ros.observe.feeds import read_pose, read_time
from dpa_ros.ros.compat import quiet_subscription, take_message

_DEPTH = 32
_HEADER = 4  # bytes, in which a middleware may note the padding that it adds


class CommandMonitor:
    """rclpy does not say who sent a message, so this node's own are known by their bytes."""

    def __init__(self, node: Node, message_type: Any, topic: str) -> None:
        self._node, self._type, self._topic = node, message_type, topic
        self._subscription: Any = None
        self.own: deque[bytes] = deque(maxlen=4 * _DEPTH)

    @property
    def is_listening(self) -> bool:
        return self._subscription is not None

    def listen(self, is_wanted: bool) -> None:
        if is_wanted and not self.is_listening:
            self._subscription = quiet_subscription(self._node, self._type, self._topic, _DEPTH)
        elif self.is_listening and not is_wanted:
            self._node.destroy_subscription(self._subscription)
            self._subscription = None

    def take(self) -> Any | None:
        """The newest message from another node, once."""
        newest = None
        for _ in range(_DEPTH * self.is_listening):
            if (taken := take_message(self._subscription, raw=True)) is None:
                break
            if not any(taken.startswith(own[_HEADER:], _HEADER) for own in reversed(self.own)):
                newest = taken
        return None if newest is None else deserialize_message(newest, self._type)


def read_command(message: Any, joints: Sequence[str], frame_id: str) -> OtherCommand:
    """It has no point if there is any doubt of what the controller makes of it."""
    if isinstance(message, JointTrajectory):
        return OtherCommand(duration=read_time(message.points[-1].time_from_start) if message.points else 0)
    values = [np.nan]
    if isinstance(message, Float64MultiArray) and len(message.data) == len(joints):
        values = list(message.data)
    elif isinstance(message, JointState) and tuple(message.name) == tuple(joints):
        values = list(message.position) if len(message.position) == len(joints) else values
    elif isinstance(message, PoseStamped) and message.header.frame_id.lstrip("/") == frame_id.lstrip("/"):
        position, quaternion = np.split(np.array(read_pose(message)), [3])
        values = [*position, *(quaternion / (np.linalg.norm(quaternion) or np.nan))]
    return OtherCommand(np.array(values) if np.isfinite(values).all() else None)
