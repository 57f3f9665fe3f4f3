"""The subscriptions that fill an observation buffer."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from geometry_msgs.msg import PoseStamped, WrenchStamped
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import Float64MultiArray

from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe import feeds
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.ros.compat import QuietGroup, take_message
from dpa_ros.ros.process import steady_timer
from dpa_ros.ros.topics import resolved
from dpa_ros.ros.transport import small_buffer_cure

logger = logging.getLogger(__name__)

_STATE_DEPTH = 64
_POLL_SECONDS = 0.25
_FAST_TYPES = (JointState, PoseStamped, WrenchStamped)


@dataclass
class Subscribed:
    topic: str
    message_type: Any
    depth: int
    add: Callable[[Any, int], None]
    reliable: bool = True
    subscription: Any = None


class Listener:
    """Its owner must call `drain` every few tens of milliseconds."""

    def __init__(
        self,
        node: Node,
        robot: RobotConfig,
        buffer: ObservationBuffer,
        clock: Callable[[], int],
        on_news: Callable[[], None],
    ) -> None:
        self._node, self._buffer, self._clock, self._on_news = node, buffer, clock, on_news
        # A turn of the executor costs ten times as much as a JointState, and arms send up to a thousand a second.
        self._joint_group = QuietGroup(buffer.awaits_joints)
        frames = robot.spec.obs_steps + 3
        kinds = {
            feeds.IMAGE: (Image, frames),
            feeds.COMPRESSED_IMAGE: (CompressedImage, frames),
            feeds.ARRAY: (Float64MultiArray, 1),
            feeds.POSE: (PoseStamped, _STATE_DEPTH),
            feeds.WRENCH: (WrenchStamped, _STATE_DEPTH),
            feeds.JOINT_STATE: (JointState, _STATE_DEPTH + frames),
        }
        self.feeds = [Subscribed(feed.topic, *kinds[feed.type], feed.add) for feed in feeds.feeds_of(robot, buffer)]
        for feed in self.feeds:
            resolved(node, feed.topic)
        has_raw_frames = any(feed.message_type is Image for feed in self.feeds)
        if has_raw_frames and robot.settings.controllers and (cure := small_buffer_cure()):
            logger.warning("Raw frames beyond 320x240 will come late, or not at all if best-effort; %s", cure)
        self._match_publishers()
        self._timer = steady_timer(node, _POLL_SECONDS, self._match_publishers)

    def _match_publishers(self) -> None:
        """Subscribes reliably, which loses no large frames, unless a best-effort publisher would then go unheard."""
        for feed in self.feeds:
            publishers = self._node.get_publishers_info_by_topic(resolved(self._node, feed.topic))
            self._buffer.publishers[feed.topic] = len(publishers)
            offered = [publisher.qos_profile.reliability for publisher in publishers]
            reliable = ReliabilityPolicy.BEST_EFFORT not in offered if offered else feed.reliable
            if feed.subscription is None or reliable != feed.reliable:
                self._unsubscribe(feed)
                policy = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
                feed.reliable = reliable
                feed.subscription = self._node.create_subscription(
                    feed.message_type,
                    feed.topic,
                    partial(self._on_message, feed),
                    QoSProfile(depth=feed.depth, reliability=policy),
                    callback_group=self._joint_group if feed.message_type in _FAST_TYPES else None,
                )

    def drain(self) -> None:
        """Takes all that has arrived. An executor gives one message a turn, and a queue is not a silent sensor."""
        for feed in self.feeds:
            self._drain(feed)

    def close(self) -> None:
        self._node.destroy_timer(self._timer)
        for feed in self.feeds:
            self._unsubscribe(feed)

    def _drain(self, feed: Subscribed) -> None:
        for _ in range(feed.depth):
            if (message := take_message(feed.subscription)) is None:
                break
            feed.add(message, self._clock())

    def _unsubscribe(self, feed: Subscribed) -> None:
        if feed.subscription is not None:
            self._node.destroy_subscription(feed.subscription)
            feed.subscription = None

    def _on_message(self, feed: Subscribed, message: Any) -> None:
        feed.add(message, self._clock())
        for other in self.feeds:  # the cameras come first, and joints that have passed their frames can wait
            if other.message_type not in _FAST_TYPES or self._buffer.awaits_joints():
                self._drain(other)
        self._on_news()
