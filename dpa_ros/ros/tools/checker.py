"""Trying a config against the live graph. It has no publisher on any command topic."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from geometry_msgs.msg import Twist
from rclpy.action import get_action_names_and_types
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy
from std_msgs.msg import Float64MultiArray

from dpa_ros.check import controllers, inputs, motion
from dpa_ros.check.findings import FAIL, OK, Finding, Topic
from dpa_ros.config.robot import RAW_CHUNK, RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.actions import ActionSpace, Origin
from dpa_ros.control.inference import ChunkRequest
from dpa_ros.control.outputs.publisher import ControllerInfo
from dpa_ros.errors import InputError
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.policy import Policy
from dpa_ros.ros.policy.controller import ControllerMonitor
from dpa_ros.ros.policy.gripper_client import gripper_actions, served_types
from dpa_ros.ros.policy.listener import Listener
from dpa_ros.ros.policy.publishers import message_type
from dpa_ros.ros.policy.skills import warm_up
from dpa_ros.ros.topics import node_name, resolved
from dpa_ros.ros.transport import small_buffer_cure
from dpa_ros.util.clock import SECOND

_TRIAL_CHUNKS = 3
_REPLY_SECONDS = 4.0


class Checker(Node):
    def __init__(self, robot: RobotConfig, policy: Policy, **options: Any) -> None:
        simulated = Parameter("use_sim_time", value=robot.settings.use_sim_time)
        super().__init__("dpa_check", parameter_overrides=[simulated], **options)
        self._robot, self._policy = robot, policy
        self._buffer = ObservationBuffer(robot)
        self._ages: dict[int, int] = {}  # of each stamp, when every input had reached it
        self._listener = Listener(self, robot, self._buffer, self._time, self._note_age)

    def check(self, spin: Callable[[float], None], seconds: float) -> Iterator[Finding]:
        """Waits up to `seconds` for every input, then listens for as long."""
        robot, buffer, self._spin = self._robot, self._buffer, spin
        warm_up(self._policy)
        self._spin_until(lambda: not buffer.problems(self._time()), seconds)
        self._ages.clear()
        start, before = self._time(), {series: series.received for series in buffer.series}
        self._spin_until(lambda: False, seconds)
        now = self._time()
        if now <= start:
            cure = "start or unpause the simulator, or set use_sim_time to false"
            yield Finding(FAIL, "/clock", f"simulated time stands still; {cure}")
        rates = {series: (series.received - count) * SECOND / max(now - start, 1) for series, count in before.items()}

        sizes = {robot.inputs[name].topic: s.values[-1].size for name, s in buffer.cameras.items() if s.values}
        for feed in self._listener.feeds:
            endpoints = self.get_publishers_info_by_topic(resolved(self, feed.topic))
            topic = self._topic(feed.topic, feed.message_type, endpoints, best_effort=not feed.reliable)
            yield inputs.input_topic(topic, sizes.get(feed.topic), small_buffer_cure())
        yield from inputs.timing(robot, buffer, rates, now)
        yield from inputs.live_poses(robot, buffer)
        yield from motion.limits(robot)
        yield from self._try_policy(now)
        yield from self._outputs()

    def _try_policy(self, now: int) -> Iterator[Finding]:
        robot, buffer = self._robot, self._buffer
        stamp = buffer.newest_stamp()
        if stamp is None or buffer.problems(now):
            yield Finding(FAIL, "policy", "ranges, first move and latency were not checked; mend the inputs first")
            return
        chunks, seconds = [], []
        for trial in range(_TRIAL_CHUNKS):
            start = time.perf_counter()
            outcome = ChunkRequest(stamp, buffer.snapshot(stamp), trial == 0).run(self._policy)
            seconds.append(time.perf_counter() - start)
            if isinstance(outcome.actions, Exception) or not np.isfinite(outcome.actions).all():
                cause = outcome.actions if isinstance(outcome.actions, Exception) else "it gave NaN or infinity"
                yield Finding(FAIL, "policy", f"{cause}; check the cameras' drivers, and try `dpa verify`")
                return
            chunks.append(outcome.actions)
        yield from inputs.training_ranges(robot, outcome.observation)
        if robot.action_parts:
            measured = buffer.positions()
            yield from motion.actions(robot, measured, chunks)
            waypoints = [ActionSpace(robot).decode(chunk, Origin(measured, measured)) for chunk in chunks]
            if np.isfinite(waypoints).all():
                yield motion.first_move(robot, measured, waypoints[0][0])
                yield from motion.pace(robot, waypoints)
        age = max(statistics.median(self._ages.values() or [now - stamp]), 0) / SECOND
        yield motion.latency(robot, age, statistics.median(seconds), self._policy.engine_name)

    def _outputs(self) -> Iterator[Finding]:
        if not self._robot.controllers:
            yield controllers.command_topic(self._command_topic(RAW_CHUNK, Float64MultiArray), None, None)
        for settings in self._robot.controllers:
            if settings.type == "gripper_action":
                yield self._gripper(resolved(self, settings.topic))
                continue
            wiring = replace(settings, joints=self._robot.joint_names.at(settings))
            controller, info, has_sent_state = self._ask(wiring)
            topic = self._command_topic(wiring.topic, message_type(self, wiring) or Twist)
            finding = controllers.command_topic(topic, wiring, controller.parameters.get("joints") or None)
            yield finding
            if finding.level == OK and self._robot.settings.controllers:
                yield controllers.contract(topic.name, settings, info, has_sent_state)
                yield from controllers.speed_scaling(topic.name, controller.speed_scaling)
                # A gripper that squeezes is always off its path.
                guarded = compress(wiring.joints, [not self._robot.settings.joint(j).grips for j in settings.joints])
                yield from controllers.path_tolerance(topic.name, list(guarded), controller.parameters)
            if finding.level == OK and self._robot.takes_velocities(settings):
                yield controllers.command_timeout(topic.name)
            if finding.level == OK and wiring.pose:
                frame_id = self._buffer.poses[wiring.pose].frame_id
                its_frame = controller.parameters.get(controllers.BASE_PARAMETER) or ""
                yield controllers.pose_frame(topic.name, frame_id, its_frame)
            controller.close()

    def _gripper(self, action: str) -> Finding:
        try:
            known = list(gripper_actions())
        except InputError as error:
            return Finding(FAIL, action, str(error))
        others = [name for name, types in get_action_names_and_types(self) if set(types) & set(known)]
        return controllers.gripper_server(action, served_types(self, action), known, others)

    def _ask(self, wiring: ControllerSettings) -> tuple[ControllerMonitor, ControllerInfo, bool]:
        """Waits for its answers and its manager's. The last value is whether a controller_state came."""
        of_joints = ["joints", *map(controllers.tolerance_parameter, wiring.joints)]
        controller = ControllerMonitor(
            self,
            wiring.topic,
            takes_trajectories=wiring.type == "trajectory",
            more_parameters=[controllers.BASE_PARAMETER] if wiring.pose else of_joints,
        )
        info, has_sent_state = ControllerInfo(), False

        def is_done() -> bool:
            nonlocal info, has_sent_state
            info = controller.poll()
            has_sent_state |= controller.take_state(wiring.joints) is not None
            awaits_state = info.has_state and not has_sent_state and info.is_active is not False
            return info.listens and not info.has_silent_manager and not awaits_state

        self._spin_until(is_done, _REPLY_SECONDS)
        return controller, info, has_sent_state

    def _command_topic(self, name: str, message_type: Any) -> Topic:
        endpoints = self.get_subscriptions_info_by_topic(resolved(self, name))
        durable = any(info.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for info in endpoints)
        publishers = [node_name(info) for info in self.get_publishers_info_by_topic(resolved(self, name))]
        rivals = [] if self._robot.settings.allow_idle_publishers else publishers
        return self._topic(name, message_type, endpoints, needs_durability=durable, publishers=rivals)

    def _topic(self, name: str, message_type: Any, endpoints: Sequence[Any], **more: Any) -> Topic:
        wanted = f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"
        own = {resolved(self, feed.topic) for feed in self._listener.feeds}
        others = [topic for topic, types in self.get_topic_names_and_types() if wanted in types and topic not in own]
        return Topic(resolved(self, name), wanted, [info.topic_type for info in endpoints], alternatives=others, **more)

    def _spin_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        end = time.monotonic() + seconds
        while not is_done() and time.monotonic() < end:
            self._spin(0.02)
            self._listener.drain()

    def _time(self) -> int:
        return self.get_clock().now().nanoseconds

    def _note_age(self) -> None:
        if (stamp := self._buffer.newest_stamp()) is not None:
            self._ages.setdefault(stamp, self._time() - stamp)
