"""Topic names, and who else is on them."""

from __future__ import annotations

import re
from collections import Counter

from rclpy.node import Node
from rclpy.topic_endpoint_info import TopicEndpointInfo

from dpa_ros.errors import DpaError, InputError

DIAGNOSTICS = "/diagnostics"
_SHARED = (DIAGNOSTICS, "/rosout", "/parameter_events")
STATUS = "~/status"
DISCOVERY_SECONDS = 3.5  # after which a new node knows the others: Fast DDS announces each again every 3 s
MATCH_SECONDS = 0.3  # a subscriber finds a publisher later than it is found, and loses what comes before


def resolved(node: Node, topic: str) -> str:
    """The full name, after the namespace and any remapping."""
    try:
        return node.resolve_topic_name(topic)
    except (RuntimeError, ValueError):
        raise InputError(f"{topic!r} is not a valid topic name; use letters, digits, _ and /") from None


def node_name(endpoint: TopicEndpointInfo) -> str:
    """The full name of the node that owns a publisher or a subscription."""
    return f"{endpoint.node_namespace.rstrip('/')}/{endpoint.node_name}"


def check_no_other_robot(node: Node) -> None:
    """For a node that plays a robot: raises `DpaError` if another publishes on any of its topics.

    Call it before the first message, once the node is `DISCOVERY_SECONDS` old, and again now and then.
    """
    own = Counter(publisher.topic_name for publisher in node.publishers if publisher.topic_name not in _SHARED)
    for topic, count in own.items():
        found = Counter(map(node_name, node.get_publishers_info_by_topic(topic)))
        if others := found - Counter({node.get_fully_qualified_name(): count}):
            named = ", ".join(name for name in others if "_UNKNOWN_" not in name)  # names are discovered last
            raise other_robot(f"{named or 'another node'} already publishes {topic}")


def other_robot(sign: str) -> DpaError:
    return DpaError(f"{sign}, so another robot or simulator is here; run this one under another ROS_DOMAIN_ID")


def seen_topic(camera: str) -> str:
    """Where a camera's frames are shown as the model sees them."""
    return f"~/seen/{_token(camera, 'camera')}"


def path_topic(pose: str) -> str:
    """Where a pose's planned path is shown."""
    return f"~/path/{_token(pose, 'pose')}"


def _token(name: str, kind: str) -> str:
    token = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return token if token[:1].isalpha() else f"{kind}_{token}"
