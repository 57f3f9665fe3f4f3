"""What the policy node tells: its log, its status, /diagnostics, each image as the model sees it, each pose's path."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseArray
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.status import Slowdown, State, Status, Stop
from dpa_ros.control.supervisor import ChunkEvent
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.images import as_the_model_sees
from dpa_ros.ros.messages import diagnostics_message, image_message, path_message
from dpa_ros.ros.policy.skills import Skills
from dpa_ros.ros.topics import DIAGNOSTICS, STATUS, path_topic, seen_topic
from dpa_ros.util.clock import MILLISECOND, SECOND

logger = logging.getLogger(__name__)

_DIAGNOSTICS_SECONDS = 1.0
_FIRST_REMINDER_SECONDS = 2.0
_REMINDER_SECONDS = 10.0
_ADVICE_SECONDS = 30.0
_TIMED_CHUNKS = 200
_LOW_PACE = 0.8


class Reporter:
    def __init__(
        self, node: Node, robot: RobotConfig, buffer: ObservationBuffer, skills: Skills, clock: Callable[[], int]
    ) -> None:
        self._node, self._buffer, self._skills, self._clock = node, buffer, skills, clock
        self._name = node.get_fully_qualified_name()
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._status = node.create_publisher(DiagnosticStatus, STATUS, latched)
        self._latched: dict[str, str] = {}
        self._latched_text = ""
        self._diagnostics = node.create_publisher(DiagnosticArray, DIAGNOSTICS, 10)
        self._seen = {item.name: node.create_publisher(Image, seen_topic(item.name), 1) for item in robot.spec.cameras}
        self._paths = {name: node.create_publisher(PoseArray, path_topic(name), 1) for name in robot.pose_limits}
        self._reported: tuple[State, Stop | None] | None = None
        self._next_diagnostics = self._next_reminder = self._next_warning = 0.0
        self._advised_at: dict[object, float] = {}
        self._slowdown: Slowdown | None = None  # in the last diagnostics
        self._malformed = 0
        self._latencies: deque[float] = deque(maxlen=_TIMED_CHUNKS)  # seconds from stamp to command
        self._predict_times: deque[float] = deque(maxlen=_TIMED_CHUNKS)

    def update(self, status: Status, robot: RobotConfig, recording_problem: str) -> None:
        """Reports a change of state at once, and the rest at intervals."""
        wall, buffer = time.monotonic(), self._buffer
        if (status.state, status.stop) != self._reported:
            self._reported = status.state, status.stop
            self._next_diagnostics, self._next_reminder = wall, wall + _FIRST_REMINDER_SECONDS
            if status.state is State.STOPPED:
                logger.error("Stopped: %s. Call %s/resume to go on.", status.stop, self._name)
            elif status.state in (State.IDLE, State.PAUSED, State.MOVING_TO_START):
                logger.info("Now %s", self._summary(status)[1])
        if (facts := self._facts(status)) != self._latched:
            self._latched, self._latched_text, self._next_diagnostics = facts, "", wall
        if status.state is State.WAITING and wall >= self._next_reminder:
            self._next_reminder = wall + _REMINDER_SECONDS
            logger.warning("Waiting: %s", status.waiting_for)
        if wall >= self._next_warning and (malformed := buffer.malformed.total()) > self._malformed:
            self._malformed, self._next_warning = malformed, wall + _REMINDER_SECONDS
            logger.warning("Dropped a malformed message (%d so far) on %s", malformed, buffer.last_malformed)
        if wall >= self._next_diagnostics:
            self._next_diagnostics = wall + _DIAGNOSTICS_SECONDS
            level, text = self._summary(status)
            if text != self._latched_text:  # what it waits for changes too
                self._latched_text = text
                self._status.publish(diagnostics_message(self._name, level, text, facts, 0).status[0])
            level = max(level, DiagnosticStatus.WARN) if recording_problem else level
            values = facts | self._figures(status, robot) | {"recording": recording_problem}
            self._diagnostics.publish(diagnostics_message(self._name, level, text, values, self._clock()))
            self._tell_of_pace(status)

    def add_chunk(self, event: ChunkEvent) -> None:
        result, plan, robot = event.result, event.plan, event.result.request.snapshot.robot
        for camera in robot.spec.cameras:
            publisher = self._seen[camera.name]
            if camera.name in result.observation and publisher.get_subscription_count():
                picture = as_the_model_sees(result.observation[camera.name][-1], camera)
                publisher.publish(image_message(picture, max(result.request.stamp, 0)))
        if plan is None:
            return
        self._latencies.append((event.time - plan.stamp) / SECOND)
        self._predict_times.append(result.predict_seconds)
        for name, publisher in self._paths.items():
            if publisher.get_subscription_count():
                path = plan.rows.positions[:, robot.pose_columns(name)]
                publisher.publish(path_message(path, self._buffer.poses[name].frame_id, event.time))
        if event.clamped and self._is_time_to_advise(event.clamped):
            logger.warning("Held back: the policy sends %s beyond its position limits", event.clamped)

    def close(self) -> None:
        for publisher in (self._status, self._diagnostics, *self._seen.values(), *self._paths.values()):
            self._node.destroy_publisher(publisher)

    def _tell_of_pace(self, status: Status) -> None:
        """Only of one that lasts, since every start is slow for a moment."""
        pace, before = status.pace, self._slowdown
        self._slowdown = pace.slowdown if pace.value < _LOW_PACE else None
        if self._slowdown and before and self._is_time_to_advise(self._slowdown):
            level = logging.INFO if pace.slowdown is Slowdown.SPEED else logging.WARNING
            logger.log(level, "The pace is %.2f: %s", pace.value, pace.explanation)

    def _is_time_to_advise(self, subject: object) -> bool:
        if is_time := time.monotonic() > self._advised_at.get(subject, -np.inf) + _ADVICE_SECONDS:
            self._advised_at[subject] = time.monotonic()
        return is_time

    def _summary(self, status: Status) -> tuple[bytes, str]:
        if status.state is State.STOPPED:
            return DiagnosticStatus.ERROR, f"stopped: {status.stop}"
        if status.state is State.WAITING:
            return DiagnosticStatus.WARN, f"waiting: {status.waiting_for}"
        if status.state is State.IDLE:
            ended = f"episode {status.episode} has ended ({status.cause}); " if status.ending else ""
            return DiagnosticStatus.OK, f"idle: {ended}call {self._name}/start"
        return DiagnosticStatus.OK, status.state.value.replace("_", " ")

    def _facts(self, status: Status) -> dict[str, str]:
        """What a program goes by."""
        return {
            "state": status.state.value,
            "cause": status.cause,
            "episode": str(status.episode),
            "commanding": str(status.is_commanding).lower(),
            "shadow": str(status.shadow).lower(),
            "skill": status.skill,
        } | {f"skill {name}": skill.state.value for name, skill in self._skills.all.items()}

    def _figures(self, status: Status, robot: RobotConfig) -> dict[str, str]:
        buffer, now, pace = self._buffer, self._clock(), status.pace
        values = {
            "pace": f"{pace.value:.2f}",
            "pace_reason": f"{pace.slowdown.value}: {pace.explanation}" if pace.slowdown else "",
            "engine": self._skills.policy(status.skill).engine_name,
            "use_sim_time": str(robot.settings.use_sim_time).lower(),
            "replan_steps": str(robot.replan_steps),
            "image_sizes": " ".join(f"{item.size[1]}x{item.size[0]}" for item in robot.spec.cameras),
            "chunks": str(status.chunks),
            "clamps": str(status.clamps),
            "drops": str(buffer.drops),
            "last_malformed": buffer.last_malformed,
        }
        for name, seconds in (("stamp_to_command", self._latencies), ("predict", self._predict_times)):
            for percent in (50, 99):
                values[f"{name}_p{percent}_ms"] = f"{1e3 * np.percentile(seconds, percent):.2f}" if seconds else ""
        for series in buffer.series:
            age = series.age(now)
            values[f"age_ms {series.label}"] = "" if age is None else f"{age / MILLISECOND:.0f}"
        return values
