"""A mock gripper's action server. Like the real one, it appears when its controller is activated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rclpy.action import ActionServer, GoalResponse
from rclpy.node import Node

from dpa_ros.errors import InputError
from dpa_ros.mock.controllers import GripperController
from dpa_ros.ros.mock.controllers import Interface
from dpa_ros.ros.policy.gripper_port import gripper_actions

_RESULT_SECONDS = 10


class GripperServer(Interface):
    controller: GripperController

    def __init__(
        self, host: Node, action: str, controller: GripperController, kind: str, on_goal: Callable[[Any], bool]
    ) -> None:
        """`on_goal` says whether it is accepted."""
        super().__init__(action, controller, [False])
        if (kinds := gripper_actions()).get(name := f"control_msgs/action/{kind}") is None:
            raise InputError(f"the control_msgs that is installed has no {kind}")
        self._host, self._kind, self._on_goal = host, kinds[name], on_goal
        self._server: ActionServer | None = None
        self._running: Any = None

    def advance(self, now: int) -> None:
        super().advance(now)
        if self._server is None and self.controller.active:
            self._server = ActionServer(
                self._host,
                self._kind,
                self.topic,
                self._end,
                goal_callback=lambda goal: GoalResponse.ACCEPT if self._on_goal(goal) else GoalResponse.REJECT,
                handle_accepted_callback=self._replace,
                result_timeout=_RESULT_SECONDS,
            )
        if not self.controller.is_moving:
            self._replace(None)

    def receive(self, message: Any, now: int) -> None:
        super().advance(now)
        if hasattr(command := message.command, "name"):  # a JointState
            self.controller.receive(command.position, *command.effort[:1])
        else:
            self.controller.receive([command.position], command.max_effort)

    def close(self) -> None:
        if self._server is not None:
            self._server.destroy()
            self._server = None

    def _replace(self, handle: Any) -> None:
        """A goal is executed only when it is over, so that nothing blocks the executor."""
        over, self._running = self._running, handle
        if over is not None:
            over.execute()

    def _end(self, handle: Any) -> Any:
        controller = self.controller
        result = self._kind.Result(stalled=not controller.is_moving and controller.goal < controller.held)
        result.reached_goal = not (controller.is_moving or result.stalled)
        (handle.succeed if result.reached_goal else handle.abort)()
        return result
