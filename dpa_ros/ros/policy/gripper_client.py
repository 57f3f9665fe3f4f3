"""The action client that carries goals to a gripper."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from typing import Any

import numpy as np
from action_msgs.msg import GoalStatus
from rclpy.action import ActionClient
from rclpy.node import Node

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.outputs.publisher import ControllerInfo, Goal, Trajectory
from dpa_ros.errors import InputError
from dpa_ros.ros.policy.controller import GoalMonitor
from dpa_ros.ros.topics import MATCH_SECONDS, resolved

logger = logging.getLogger(__name__)

# Fast DDS repeats a lost answer only after a heartbeat, one in 3 s, and a server beside a camera loses many.
_ANSWER_SECONDS = 30.0
_RESULT_SECONDS = 5.0
_FEEDBACK = "_FeedbackMessage"


def gripper_actions() -> dict[str, Any]:
    """By the names that the graph gives them. Humble's first releases have no ParallelGripperCommand."""
    try:
        from control_msgs import action
    except ImportError:
        raise InputError(
            "a controller of type gripper_action needs control_msgs, which is not installed and has no wheel; "
            "run on a ROS install, with `apt install ros-$ROS_DISTRO-control-msgs`"
        ) from None
    names = ("GripperCommand", "ParallelGripperCommand")
    return {f"control_msgs/action/{name}": getattr(action, name) for name in names if hasattr(action, name)}


def served_types(node: Node, action: str) -> list[str]:
    """One for each server of the action. Its clients are left out: they may be waiting for a server of another type."""
    servers = node.get_publishers_info_by_topic(f"{action}/_action/feedback")
    return [server.topic_type.removesuffix(_FEEDBACK) for server in servers]


class GripperClient:
    """An aborted goal is no fault by itself: a gripper that stalls on what it holds aborts, as it should."""

    def __init__(self, node: Node, robot: RobotConfig, output: ControllerSettings) -> None:
        self._node, self._output, self._robot = node, output, robot
        self._action, self._kinds = resolved(node, output.topic), gripper_actions()
        self._kind, self._goals = "", GoalMonitor(node, self._action)
        self._client: ActionClient | None = None
        self._matched_at: float | None = None
        self._call: Any = None  # the newest
        self._result: Any = None
        self._quiet_since = 0.0  # the last answer, or the first goal after every one was answered
        self.info = ControllerInfo()

    def poll(self) -> None:
        """Renews `info` from the ROS graph."""
        kind = next((kind for kind in served_types(self._node, self._action) if kind in self._kinds), "")
        if kind != self._kind:
            self._close_client()
            self._kind, self._matched_at = kind, None
            self._client = ActionClient(self._node, self._kinds[kind], self._action) if kind else None
        wall, is_ready = time.monotonic(), self._client is not None and self._client.server_is_ready()
        self._matched_at = (self._matched_at or wall) if is_ready else None
        is_overdue = self.info.goal is Goal.AWAITED and wall > self._quiet_since + _ANSWER_SECONDS
        listens = self._matched_at is not None and wall >= self._matched_at + MATCH_SECONDS
        self.info = replace(self.info, listens=listens, goal=Goal.OVERDUE if is_overdue else self.info.goal)
        # A deactivated controller still accepts goals. It is no stop, since some never end a goal while they squeeze.
        if self._result is not None and not self._result.done() and wall > self._quiet_since + _RESULT_SECONDS:
            self._result = None
            logger.warning("A goal on %s has not ended; if nothing moves, activate its controller", self._action)

    def read(self) -> None:
        self.info = replace(self.info, open_goals=self._goals.open_goals())

    def take_state(self) -> None:
        return None

    def send(self, trajectory: Trajectory) -> None:
        raise NotImplementedError("a gripper takes goals, not trajectories")

    def send_point(self, position: np.ndarray) -> None:
        assert self._client is not None
        goal, effort = self._kinds[self._kind].Goal(), float(self._output.effort)
        if hasattr(goal.command, "name"):  # a JointState
            goal.command.name = list(self._robot.joint_names.at(self._output))
            goal.command.position, goal.command.effort = position.tolist(), [effort] if effort else []
        else:
            goal.command.position, goal.command.max_effort = float(position[0]), effort
        if self.info.goal is not Goal.AWAITED:
            self.info, self._quiet_since = replace(self.info, goal=Goal.AWAITED), time.monotonic()
        self._call, self._result = self._client.send_goal_async(goal), None
        self._call.add_done_callback(self._on_answer)

    def close(self) -> None:
        """A goal that is running is left to run, so that nothing is dropped."""
        self._goals.close()
        self._close_client()

    def _close_client(self) -> None:
        if self._client is not None:
            self._client.destroy()
        self._client = self._call = self._result = None

    def _on_answer(self, call: Any) -> None:
        """Late answers come after newer goals have gone, and count all the same."""
        if self._client is None:
            return
        handle, self._quiet_since = call.result(), time.monotonic()
        if not handle.accepted:
            self.info = replace(self.info, goal=Goal.REJECTED)
        elif call is self._call:
            self.info, self._result = replace(self.info, goal=Goal.ACCEPTED), handle.get_result_async()
            self._result.add_done_callback(self._on_result)

    def _on_result(self, result: Any) -> None:
        if result is self._result and result.result().status == GoalStatus.STATUS_ABORTED:
            self.info = replace(self.info, goal=Goal.ABORTED)
