"""When the policy is asked for a chunk, what that chunk must keep of the last, and its answer as waypoints.

It counts in the plan's time, so at any pace the policy sees and gives the motion that it was trained on.
"""

from __future__ import annotations

import logging
import math
from collections import deque

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ABSOLUTE, JOINT_VELOCITY, NodeSettings
from dpa_ros.control.actions import ActionSpace, Origin
from dpa_ros.control.inference import ChunkRequest
from dpa_ros.control.status import Cause, Stop
from dpa_ros.control.waypoints import Timeline, Waypoints
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, nanoseconds

logger = logging.getLogger(__name__)

_RECENT_CHUNKS = 8
_LOST_MESSAGE = 100 * MILLISECOND  # the wait for the next frame of a 30 Hz camera, after one that is lost
# The plan runs on for so long after an observation, at most, before it waits for the chunk that is made from it.
_LONGEST_OVERLAP = 500 * MILLISECOND
_HEAD_START = 150 * MILLISECOND


class Scheduler:
    def __init__(self, robot: RobotConfig, buffer: ObservationBuffer) -> None:
        self._buffer = buffer
        self._latencies: deque[int] = deque(maxlen=_RECENT_CHUNKS)  # from a stamp until its chunk took over
        self.clamps = 0  # rows that a position limit has changed
        self.clamped = ""  # in the last chunk, the joint or pose with the most of them
        self._configure(robot)
        self.clear()

    def clear(self) -> None:
        """The next chunk is a motion's first."""
        self._last: ChunkRequest | None = None  # that was answered and used
        self.asked: Waypoints  # its positions
        self._rows: Waypoints  # those, inside the limits
        self._actions: Waypoints  # and those as the policy gave them
        self._latencies.clear()
        self._is_switching = False

    def change(self, robot: RobotConfig) -> None:
        """Between chunks. Another skill's first chunk is due at once, and is bound only by the committed rows."""
        self._is_switching |= self._last is not None and robot.settings.skill != self._robot.settings.skill
        self._configure(robot)

    @property
    def is_first(self) -> bool:
        return self._last is None

    def is_due(self, stamp: int, timeline: Timeline) -> bool:
        """Whether an observation should start the next chunk."""
        if (last := self._last) is None:
            return True
        if self._is_switching or stamp <= last.stamp:
            return stamp > last.stamp
        period, latency = self._robot.period, max(self._latencies)
        due = min(last.phase + self._robot.replan_steps * period, self._rows.end)
        if latency > 0:
            # Early enough for the chunk to take over before this one brakes for its last row, though an input is lost.
            needed = self._passing(latency + max(latency // 2, _LOST_MESSAGE, 2 * period))
            due = min(due, self._rows.end - period - needed)
        return timeline.phase(stamp) >= due - period // 10

    def request(
        self, stamp: int, takeover: int, timeline: Timeline, resting: np.ndarray, *, starts_episode: bool
    ) -> ChunkRequest:
        """`takeover` is when a chunk that came at once would take over. `resting` is the command before any motion."""
        snapshot = self._buffer.snapshot(stamp, timeline.rewind(stamp), starts_episode=starts_episode, is_awaited=True)
        phase = timeline.phase(stamp)
        if self._last is None or self._robot.settings.shadow:
            return ChunkRequest(stamp, snapshot, starts_episode, phase, Origin(snapshot.observed, resting))
        robot, phases = self._robot, self._phases(phase)
        rows = self._rows.linear(phases)
        if self._space and not robot.is_paced.all():  # between a gripper's goals lies what was never asked for
            rows = np.where(robot.is_paced, rows, self._rows.approached(phases - robot.period // 2))
        origin = Origin(snapshot.observed, rows[0])
        actions = self._actions.approached(phases[1:] - robot.period // 2)
        if self._space is not None:
            actions = self._space.encode(robot.row_limits.normalised(rows[1:]), origin, like=actions)
        actions = actions[phases[:-1] < self._rows.end]
        passing = self._passing(max(*self._latencies, takeover - stamp)) + self._lead
        count = min(math.ceil(passing / robot.period), robot.spec.future_steps - 1, len(actions))
        committed = actions[:count] if count > 0 and self._holds else None
        guides = committed is not None and self._guides and not self._is_switching
        guide = actions[count:][phases[1 + count : 1 + len(actions)] <= self._rows.end] if guides else None
        return ChunkRequest(stamp, snapshot, starts_episode, phase, origin, committed, guide)

    def waypoints(
        self, request: ChunkRequest, actions: np.ndarray, takeover: int, timeline: Timeline, command: np.ndarray | None
    ) -> Waypoints:
        """The answer in the plan's time, after the row that it sets out from. Raises `Stop` if it is of no use.

        Velocities go on from the `command` at the takeover: those that are past leave no distance to make up.
        """
        robot, origin = self._robot, request.origin
        assert origin is not None
        reached = timeline.phase(takeover)
        phase = reached if robot.settings.seam == "replace" else request.phase
        phases = self._phases(phase)
        phases += max(reached + robot.period // 2 - phases[-1], 0)  # however late it is, its last row is followed
        if self._space is None:
            rows = asked = np.concatenate([actions[:1], actions]).astype(np.float64)
        else:
            decoded = self._decoded(request, actions, self._space, origin)
            asked = robot.row_limits.unwrapped(np.concatenate([origin.previous[None], decoded]))
            if command is not None:
                is_velocity = [joint in robot.velocity_actions for joint in robot.row_limits.joints]
                asked += is_velocity * (command - Waypoints(phases, asked).linear(reached))
            rows = self._inside_limits(asked)
        self._last, self._is_switching, self.asked = request, False, Waypoints(phases, asked)
        self._rows, self._actions = Waypoints(phases, rows), Waypoints(phases, np.concatenate([actions[:1], actions]))
        self._latencies.append(takeover - request.stamp)
        return self._rows

    def asked_at(self, phase: int) -> np.ndarray:
        """Where the policy would have the robot be."""
        smooth = self._robot.row_limits.normalised(self.asked.cubic(np.array(phase)))
        return np.where(self._robot.is_paced, smooth, self.asked.approached(phase - 1))

    def _configure(self, robot: RobotConfig) -> None:
        self._robot, settings = robot, robot.settings
        self._lead = nanoseconds(settings.actuator_delay)
        whole = robot.spec.future_steps * robot.period
        self.overlap = min(_LONGEST_OVERLAP, whole // 2) if robot.is_limited else whole  # plain rows cannot be slowed
        # A controller gets every row of a motion's first chunk. On `action_chunk` those that are just past expire.
        self.head_start = 0 if settings.controllers else _HEAD_START if robot.is_limited else _LONGEST_OVERLAP
        self._space = ActionSpace(robot) if robot.action_parts else None  # without one, the rows are the actions
        self._guides = settings.seam == "guide" and self._space is not None and not self._space.may_flip()
        self._holds = settings.seam in ("guide", "hold")
        if self._holds and not (self._space or _keeps_its_frame(settings)):
            self._holds = False
            logger.info(
                "No rows of raw_chunk are held across a seam, since each chunk may have a frame of its own; "
                "if the actions are absolute, set action_reference"
            )

    def _passing(self, duration: int) -> int:
        """The most of the plan's time that passes while a chunk is waited for so long."""
        return min(round(duration * self._robot.settings.speed), self.overlap)

    def _phases(self, phase: int) -> np.ndarray:
        """When the row before a chunk is due, and then each of its own."""
        return phase - self._lead + self._robot.period * np.arange(self._robot.spec.future_steps + 1)

    def _decoded(self, request: ChunkRequest, actions: np.ndarray, space: ActionSpace, origin: Origin) -> np.ndarray:
        rows = space.decode(actions, origin)
        if not np.isfinite(rows).all():
            raise Stop(Cause.POLICY, "the policy gave values that are no rotation; check action_parts with `dpa check`")
        if self._last is None or self._is_switching:
            held = 0 if request.committed is None else len(request.committed)
            if problem := self._robot.first_move_problem(
                rows[held - 1] if held else self._buffer.positions(), rows[held]
            ):
                raise Stop(Cause.FIRST_MOVE, problem)
        return rows

    def _inside_limits(self, rows: np.ndarray) -> np.ndarray:
        """Deltas then build on what is inside, or steps against a limit would pile up, and be let loose later."""
        limits = self._robot.row_limits
        inside = np.clip(rows, limits.low, limits.high)
        beyond = (np.abs(rows - inside) > limits.tolerance)[1 : 1 + self._robot.replan_steps]
        self.clamps += int(beyond.any(axis=1).sum())
        self.clamped = limits.joints[beyond.sum(axis=0).argmax()] if beyond.any() else ""
        return inside


def _keeps_its_frame(settings: NodeSettings) -> bool:
    """Whether a row that is not decoded means the same in the next chunk."""
    return settings.action_space == JOINT_VELOCITY or settings.action_reference == ABSOLUTE
