"""rclpy's private parts, and what differs between ROS releases. No other file may touch either."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.lifecycle import LifecycleNode
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

logger = logging.getLogger(__name__)


class QuietGroup(MutuallyExclusiveCallbackGroup):
    """Its subscriptions wake the executor only while `wakes()`. Their messages wait for `take_message`."""

    def __init__(self, wakes: Callable[[], bool]) -> None:
        super().__init__()
        self._wakes = wakes

    def can_execute(self, entity: Any) -> bool:
        return self._wakes() and super().can_execute(entity)


def quiet_subscription(node: Node, message_type: Any, topic: str, depth: int) -> Subscription:
    """Best-effort, and only for `take_message`: it never wakes the executor."""
    qos = QoSProfile(depth=depth, reliability=ReliabilityPolicy.BEST_EFFORT)
    return node.create_subscription(message_type, topic, lambda _: None, qos, callback_group=QuietGroup(lambda: False))


def take_message(subscription: Subscription, *, raw: bool = False) -> Any | None:
    """The oldest waiting message, or its bytes, without a turn of the executor."""
    with subscription.handle:
        taken = subscription.handle.take_message(subscription.msg_type, raw)
    return None if taken is None else taken[0]


def take_clock(node: Node) -> None:
    """Brings simulated time up to date, without a turn of the executor."""
    source = node._time_source
    while source._clock_sub is not None and (message := take_message(source._clock_sub)) is not None:
        source.clock_callback(message)


def was_given(node: Node, parameter: str) -> bool:
    """For a parameter that rclpy declares whether the user gave it or not."""
    return parameter in node._parameter_overrides


def survive_refused_transitions(node: LifecycleNode) -> None:
    """Before Kilted, a request such as activating an active node would end the process."""
    service = node._service_change_state
    service.callback = partial(_change_state, service.callback)


def _change_state(change: Callable[[Any, Any], Any], request: Any, response: Any) -> Any:
    try:
        return change(request, response)
    except RuntimeError as error:
        logger.error("Refused a lifecycle transition: %s", error)
        response.success = False
        return response
