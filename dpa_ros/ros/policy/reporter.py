"""What the policy node tells: its log, its status, /diagnostics, each image as the model sees it, each pose's path."""

from __future__ import annotations

import logging
import time

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseArray
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image

from dpa_ros.control.inference import ChunkResult
from dpa_ros.control.loop import ControlLoop, State
from dpa_ros.control.stops import Stop
from dpa_ros.observe.images import as_the_model_sees
from dpa_ros.ros.messages import diagnostics_message, image_message, path_message
from dpa_ros.ros.policy.skills import Skills
from dpa_ros.ros.topics import DIAGNOSTICS, STATUS, path_topic, seen_topic
from dpa_ros.util.clock import MILLISECOND

logger = logging.getLogger(__name__)

_DIAGNOSTICS_SECONDS = 1.0
_FIRST_REMINDER_SECONDS = 2.0
_REMINDER_SECONDS = 10.0
_CLAMP_REMINDER_SECONDS = 30.0


class Reporter:
    def __init__(self, node: Node, loop: ControlLoop, skills: Skills) -> None:
        self._node, self._loop, self._skills = node, loop, skills
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._status = node.create_publisher(DiagnosticStatus, STATUS, latched)
        self._latched: dict[str, str] = {}
        self._latched_text = ""
        self._diagnostics = node.create_publisher(DiagnosticArray, DIAGNOSTICS, 10)
        self._seen = {
            item.name: node.create_publisher(Image, seen_topic(item.name), 1) for item in loop.robot.spec.cameras
        }
        self._paths = {name: node.create_publisher(PoseArray, path_topic(name), 1) for name in loop.robot.pose_limits}
        self._reported: tuple[State, Stop | None] | None = None
        self._next_diagnostics = self._next_reminder = self._next_warning = self._next_clamp_warning = 0.0
        self._malformed = 0

    def update(self) -> None:
        """Reports a change of state at once, and the rest at intervals."""
        loop, wall = self._loop, time.monotonic()
        if (loop.state, loop.stop) != self._reported:
            self._reported = loop.state, loop.stop
            self._next_diagnostics, self._next_reminder = wall, wall + _FIRST_REMINDER_SECONDS
            if loop.state is State.STOPPED:
                logger.error("Stopped: %s. Call %s/resume to go on.", loop.stop, self._name())
            elif loop.state in (State.IDLE, State.PAUSED, State.MOVING_TO_START):
                logger.info("Now %s", self._summary()[1])
        if (facts := self._facts()) != self._latched:
            self._latched, self._latched_text, self._next_diagnostics = facts, "", wall
        if loop.state is State.WAITING and wall >= self._next_reminder:
            self._next_reminder = wall + _REMINDER_SECONDS
            logger.warning("Waiting: %s", loop.waiting_for())
        if wall >= self._next_warning and (malformed := loop.buffer.malformed.total()) > self._malformed:
            self._malformed, self._next_warning = malformed, wall + _REMINDER_SECONDS
            logger.warning("Dropped a malformed message (%d so far) on %s", malformed, loop.buffer.last_malformed)
        if wall >= self._next_diagnostics:
            self._next_diagnostics = wall + _DIAGNOSTICS_SECONDS
            level, text = self._summary()
            if text != self._latched_text:  # what it waits for changes too
                self._latched_text = text
                self._status.publish(diagnostics_message(self._name(), level, text, facts, 0).status[0])
            self._diagnostics.publish(self._diagnosis())
            is_due = loop.state is State.RUNNING and wall >= self._next_clamp_warning
            if is_due and loop.chunks.clamps and (warning := loop.chunks.clamps.warning()):
                self._next_clamp_warning = wall + _CLAMP_REMINDER_SECONDS
                logger.warning("Held back: %s", warning)

    def show(self, result: ChunkResult) -> None:
        for camera in self._loop.robot.spec.cameras:
            publisher = self._seen[camera.name]
            if camera.name in result.observation and publisher.get_subscription_count():
                picture = as_the_model_sees(result.observation[camera.name][-1], camera)
                publisher.publish(image_message(picture, max(result.request.stamp, 0)))
        loop, targets = self._loop, self._loop.planner.targets
        for name, publisher in self._paths.items():
            if targets is not None and publisher.get_subscription_count():
                path = loop.links.planned(targets.times, targets.positions)[:, loop.robot.pose_columns(name)]
                publisher.publish(path_message(path, loop.buffer.poses[name].frame_id, loop.now()))

    def close(self) -> None:
        for publisher in (self._status, self._diagnostics, *self._seen.values(), *self._paths.values()):
            self._node.destroy_publisher(publisher)

    def _name(self) -> str:
        return self._node.get_fully_qualified_name()

    def _summary(self) -> tuple[bytes, str]:
        loop = self._loop
        if loop.state is State.STOPPED:
            return DiagnosticStatus.ERROR, f"stopped: {loop.stop}"
        if loop.state is State.WAITING:
            return DiagnosticStatus.WARN, f"waiting: {loop.waiting_for()}"
        if loop.state is State.IDLE:
            ended = f"episode {loop.episode.number} has ended ({self._cause()}); " if loop.episode.ending else ""
            return DiagnosticStatus.OK, f"idle: {ended}call {self._name()}/start"
        return DiagnosticStatus.OK, loop.state.value.replace("_", " ")

    def _cause(self) -> str:
        cause = self._loop.stop.cause if self._loop.stop else self._loop.episode.ending
        return cause.value if cause else ""

    def _facts(self) -> dict[str, str]:
        """What a program goes by."""
        loop = self._loop
        return {
            "state": loop.state.value,
            "cause": self._cause(),
            "episode": str(loop.episode.number),
            "commanding": str(loop.is_commanding).lower(),
            "shadow": str(loop.robot.settings.shadow).lower(),
            "skill": loop.robot.settings.skill,
        } | {f"skill {name}": skill.state.value for name, skill in self._skills.all.items()}

    def _diagnosis(self) -> DiagnosticArray:
        loop, buffer, now = self._loop, self._loop.buffer, self._loop.now()
        values = self._facts() | {
            "engine": self._skills.policy(loop.robot.settings.skill).engine_name,
            "use_sim_time": str(loop.robot.settings.use_sim_time).lower(),
            "replan_steps": str(loop.robot.replan_steps),
            "image_sizes": " ".join(f"{item.size[1]}x{item.size[0]}" for item in loop.robot.spec.cameras),
            "chunks": str(loop.chunks.count),
            "clamps": str(loop.chunks.clamps.count if loop.chunks.clamps else 0),
            "drops": str(buffer.drops),
            "last_malformed": buffer.last_malformed,
        }
        for name, seconds in (("stamp_to_command", loop.chunks.latencies), ("predict", loop.chunks.predict_times)):
            for percent in (50, 99):
                values[f"{name}_p{percent}_ms"] = f"{1e3 * np.percentile(seconds, percent):.2f}" if seconds else ""
        for series in buffer.series:
            age = series.age(now)
            values[f"age_ms {series.label}"] = "" if age is None else f"{age / MILLISECOND:.0f}"
        return diagnostics_message(self._name(), *self._summary(), values, now)
