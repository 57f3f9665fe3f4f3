"""What a controller and its manager declare: their parameters, whether it is active, its state and its goals."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from action_msgs.msg import GoalStatus, GoalStatusArray
from rcl_interfaces.srv import GetParameters
from rclpy.node import Node
from rclpy.parameter import parameter_value_to_python
from rclpy.qos import qos_profile_action_status_default

from dpa_ros.control.outputs.publisher import ControllerInfo, ControllerState, Replacement
from dpa_ros.observe.feeds import read_time
from dpa_ros.ros.compat import QuietGroup, quiet_subscription, take_message
from dpa_ros.ros.topics import node_name, resolved

logger = logging.getLogger(__name__)

_OPEN_LOOP, _FROM_DESIRED = "open_loop_control", "interpolate_from_desired_state"
_REPLAYS, _METHOD = "allow_trajectory_replacement", "interpolation_method"
_ONLY_ON_HUMBLE = "state_publish_rate"  # where a controller declares any key of its YAML, working or not
_ENFORCES = "enforce_command_limits"
_LIST_CONTROLLERS = "controller_manager_msgs/srv/ListControllers"
_OPEN = (GoalStatus.STATUS_ACCEPTED, GoalStatus.STATUS_EXECUTING, GoalStatus.STATUS_CANCELING)
_NAME_UNKNOWN = "_NODE_NAME_UNKNOWN_"  # a subscription is often discovered before the name of its node
_ASK_AGAIN_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0


class _Question:
    """One request to a service. It is asked again if no reply comes, as none does until the server finds us."""

    def __init__(self, client: Any, request: Any) -> None:
        self._client, self._request = client, request
        self._call: Any = None
        self._asked_at = 0.0
        self.reply: Any = None

    def poll(self, *, is_repeated: bool = False) -> None:
        if self._call is not None and self._call.done():
            self.reply, self._call, self._asked_at = self._call.result(), None, 0.0
        is_due = time.monotonic() > self._asked_at + _ASK_AGAIN_SECONDS
        if (is_repeated or self.reply is None) and is_due and self._client.service_is_ready():
            if self._call is not None:
                self._client.remove_pending_request(self._call)
            self._call, self._asked_at = self._client.call_async(self._request), time.monotonic()


class _RemoteParameters:
    def __init__(self, node: Node, owner: str, names: Sequence[str]) -> None:
        self.client: Any = node.create_client(GetParameters, f"{owner}/get_parameters")
        # One request each, since one unknown name empties a whole reply.
        self._questions = {name: _Question(self.client, GetParameters.Request(names=[name])) for name in names}

    def poll(self) -> dict[str, Any] | None:
        """Once all are answered, each value, or None for one that it does not have."""
        for question in self._questions.values():
            question.poll()
        if any(question.reply is None for question in self._questions.values()):
            return None
        replies = {name: question.reply.values for name, question in self._questions.items()}
        return {name: parameter_value_to_python(values[0]) if values else None for name, values in replies.items()}


class _Manager:
    def __init__(self, node: Node, service: str) -> None:
        self._parameters = _RemoteParameters(node, service.rpartition("/")[0], [_ENFORCES])
        self.clients = [self._parameters.client]
        self._listing: _Question | None = None
        try:
            from controller_manager_msgs.srv import ListControllers
        except ImportError:  # there is no wheel of it
            logger.warning("controller_manager_msgs is not installed, so %s cannot say what is active", service)
        else:
            self.clients.append(node.create_client(ListControllers, service))
            self._listing = _Question(self.clients[-1], ListControllers.Request())

    def poll(self, controller: str) -> tuple[bool, bool | None, bool | None]:
        """Whether it has answered, whether the controller is active, and whether its commands are limited."""
        values, listing, is_active = self._parameters.poll(), self._listing, None
        if listing is not None:
            listing.poll(is_repeated=True)
            states = {item.name: item.state for item in listing.reply.controller} if listing.reply else {}
            is_active = states[controller] == "active" if controller in states else None
        enforces = values[_ENFORCES] if values and os.environ.get("ROS_DISTRO") != "humble" else None
        return values is not None and (listing is None or listing.reply is not None), is_active, enforces


class GoalMonitor:
    """Counts the goals that an action server is working on, whoever sent them."""

    def __init__(self, node: Node, action: str) -> None:
        self._node, self._topic, self._open = node, f"{action}/_action/status", 0
        self._subscription = node.create_subscription(
            GoalStatusArray,
            self._topic,
            lambda _: None,
            qos_profile_action_status_default,
            callback_group=QuietGroup(lambda: False),
        )

    def open_goals(self) -> int:
        while (message := take_message(self._subscription)) is not None:
            self._open = sum(goal.status in _OPEN for goal in message.status_list)
        if self._open and not self._node.count_publishers(self._topic):
            self._open = 0
        return self._open

    def close(self) -> None:
        self._node.destroy_subscription(self._subscription)


class ControllerMonitor:
    """ros2_control's controllers listen, report and keep their parameters under their own node's name."""

    def __init__(
        self, node: Node, topic: str, *, takes_trajectories: bool, more_parameters: Sequence[str] = ()
    ) -> None:
        self._node, self.topic, self._takes_trajectories = node, resolved(node, topic), takes_trajectories
        self.name = self.topic.rpartition("/")[0]
        self.state_topic = f"{self.name}/controller_state"
        own = (_OPEN_LOOP, _FROM_DESIRED, _REPLAYS, _METHOD, _ONLY_ON_HUMBLE) if takes_trajectories else ()
        self._wanted = (*own, *more_parameters)
        self.parameters: dict[str, Any] = {}  # once answered; None for one that it does not have
        self.publishes_state = False
        self.speed_scaling: float | None = None  # as it last reported; the node goes by its reference instead
        self._found_at: float | None = None
        self._searched_at = 0.0  # for its manager
        self._remote: _RemoteParameters | None = None
        self._manager: _Manager | None = None
        self._subscription: Any = None

    def poll(self) -> ControllerInfo:
        """Call it a few times a second, while the node spins. `listens` is false while answers are awaited."""
        listeners = [node_name(info) for info in self._node.get_subscriptions_info_by_topic(self.topic)]
        info = ControllerInfo(listens=True)
        if self.name in listeners or (self.name and any(name.endswith(_NAME_UNKNOWN) for name in listeners)):
            info = self._ask()
        else:
            self._forget()  # another may come under the same name
        published = self.publishes_state
        self.publishes_state = self._takes_trajectories and self._node.count_publishers(self.state_topic) > 0
        if self.publishes_state and not published:
            self._subscribe()
        return replace(info, has_state=self.publishes_state and self._subscription is not None)

    def take_state(self, joints: Sequence[str]) -> ControllerState | None:
        """The newest, once. None also if it does not cover `joints`."""
        if self._subscription is None or (message := take_message(self._subscription)) is None:
            return None
        self.speed_scaling = getattr(message, "speed_scaling_factor", None)
        # Humble's first releases filled in only `desired`.
        point = message.reference if message.reference.positions else getattr(message, "desired", message.reference)
        names = list(message.joint_names)
        if len(point.positions) != len(names) or not set(joints) <= set(names):
            return None
        columns = [names.index(joint) for joint in joints]
        rows = [np.array(values) for values in (point.positions, point.velocities, point.accelerations)]
        position, *rates = (row[columns] if len(row) == len(names) and np.isfinite(row).all() else None for row in rows)
        return None if position is None else ControllerState(read_time(message.header.stamp), position, *rates)

    def close(self) -> None:
        self._forget()
        if self._subscription is not None:
            self._node.destroy_subscription(self._subscription)

    def _ask(self) -> ControllerInfo:
        self._found_at = self._found_at or time.monotonic()
        is_patient = time.monotonic() < self._found_at + _PATIENCE_SECONDS
        self._remote = self._remote or _RemoteParameters(self._node, self.name, self._wanted)
        self.parameters = values = (answers := self._remote.poll()) or {}
        namespace, _, controller = self.name.rpartition("/")
        if self._manager is None and (is_patient or time.monotonic() > self._searched_at + _ASK_AGAIN_SECONDS):
            self._searched_at = time.monotonic()
            for service, types in self._node.get_service_names_and_types():
                if _LIST_CONTROLLERS in types and service.rsplit("/", 2)[0] == namespace:
                    self._manager = _Manager(self._node, service)
                    break
        has_answered, is_active, enforces = self._manager.poll(controller) if self._manager else (True, None, None)
        return ControllerInfo(
            listens=answers is not None or not is_patient,
            has_silent_manager=not has_answered,
            is_active=is_active,
            enforces_limits=enforces,
            replacement=_replacement(values),
            interpolates=values.get(_METHOD) != "none",
        )

    def _forget(self) -> None:
        for client in (
            *([self._remote.client] if self._remote else []),
            *(self._manager.clients if self._manager else []),
        ):
            self._node.destroy_client(client)
        self._found_at = self._remote = self._manager = None
        self.parameters = {}

    def _subscribe(self) -> None:
        try:
            from control_msgs.msg import JointTrajectoryControllerState
        except ImportError:  # there is no wheel of it
            logger.warning(
                "control_msgs is not installed, so %s cannot be read, nor speed scaling seen", self.state_topic
            )
            return
        if self._subscription is None:
            # Only the newest matters, and waking for each of hundreds a second would cost more than all else.
            self._subscription = quiet_subscription(self._node, JointTrajectoryControllerState, self.state_topic, 1)


def _replacement(parameters: dict[str, Any]) -> Replacement:
    if all(parameters.get(name) is None for name in (_OPEN_LOOP, _FROM_DESIRED, _REPLAYS)):
        return Replacement.UNKNOWN
    is_humble = parameters[_ONLY_ON_HUMBLE] is not None
    if parameters[_REPLAYS] and not is_humble:
        return Replacement.REPLAYS
    from_command = parameters[_OPEN_LOOP] or (parameters[_FROM_DESIRED] and not is_humble)
    return Replacement.FROM_COMMAND if from_command else Replacement.FROM_MEASURED
