"""One chunk at a time: what the policy is asked, and the way of its answer to the links."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.clamps import Clamps
from dpa_ros.control.inference import ChunkRequest, ChunkResult
from dpa_ros.control.lateness import Lateness
from dpa_ros.control.links import Links
from dpa_ros.control.planner import Planner
from dpa_ros.control.stops import Cause, FatalStop, Stop
from dpa_ros.control.targets import Targets
from dpa_ros.errors import DeviceError
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.snapshot import DamagedFrameError
from dpa_ros.util.clock import SECOND, nanoseconds

_TIMED_CHUNKS = 200


class Chunks:
    def __init__(
        self, robot: RobotConfig, buffer: ObservationBuffer, planner: Planner, links: Links, now: Callable[[], int]
    ) -> None:
        self._robot, self._buffer, self._planner, self._links, self._now = robot, buffer, planner, links, now
        self._lateness = Lateness(buffer)
        self._ramp_end = 0
        self.request: ChunkRequest | None = None  # which inference is busy with
        self.starts_episode = True
        self.count = 0
        self.clamps = Clamps(robot) if robot.action_parts else None
        self.latencies: deque[float] = deque(maxlen=_TIMED_CHUNKS)  # seconds from stamp to command
        self.predict_times: deque[float] = deque(maxlen=_TIMED_CHUNKS)

    def begin(self, stamp: int, now: int) -> ChunkRequest:
        snapshot, pose = self._buffer.snapshot(stamp, starts_episode=self.starts_episode), self._pose()
        committed, guide = self._planner.seam(
            stamp, now, snapshot.observed, lambda at: self._links.commanded(at, pose)[0]
        )
        self.request = ChunkRequest(stamp, snapshot, committed, self.starts_episode, guide)
        self._lateness.requested_at = now
        return self.request

    def finish(self, result: ChunkResult, *, is_wanted: bool) -> None:
        """Raises `Stop`. Of a chunk that a stop has abandoned, only what would spoil the next one counts."""
        actions, now, self.request = result.actions, self._now(), None
        if isinstance(actions, DeviceError) and actions.needs_restart:
            raise FatalStop(Cause.DEVICE, f"CUDA error: {actions}; restart the node to clear it")
        if isinstance(actions, DamagedFrameError):
            return self._buffer.remove_frame(actions, now)
        if not is_wanted:
            return
        if isinstance(actions, DeviceError):
            raise Stop(Cause.DEVICE, f"CUDA error: {actions}")
        if isinstance(actions, Exception):
            raise Stop(Cause.POLICY, f"inference failed: {type(actions).__name__}: {actions}")
        if not np.isfinite(actions).all():
            raise Stop(Cause.POLICY, "the policy gave NaN or infinity; try `dpa verify` on the checkpoint")
        targets = self._adopt(result.request, actions, now)
        self.starts_episode = False  # not for a refused first move, after which the robot is put elsewhere
        self._links.follow(targets, now)
        self.latencies.append((self._now() - targets.stamp) / SECOND)
        self.predict_times.append(result.predict_seconds)
        self.count, self._lateness.gap = self.count + 1, None
        self._count_clamps(targets, now)

    def check_lateness(self, now: int) -> None:
        self._lateness.check(self._robot, self._planner, self.request, now)

    def clear(self) -> None:
        """The next chunk is a motion's first."""
        self._lateness.gap = None
        self._planner.clear()

    def change(self, robot: RobotConfig, *, has_rested: bool) -> None:
        """Only between chunks."""
        is_switch = robot.settings.skill != self._robot.settings.skill
        if is_switch or has_rested:
            self._planner.switch(robot)
        if self.clamps is not None:
            self.clamps = Clamps(robot, self.clamps.count)
        self._robot = robot
        self.starts_episode |= is_switch

    def _adopt(self, request: ChunkRequest, actions: np.ndarray, now: int) -> Targets:
        robot, planner = self._robot, self._planner
        rows, pose = planner.decode(actions), self._pose()
        if not np.isfinite(rows).all():
            raise Stop(Cause.POLICY, "the policy gave values that are no rotation; check action_parts with `dpa check`")
        if planner.targets is None:
            self._ramp_end = now + nanoseconds(robot.settings.ramp_time)
        if planner.targets is None or planner.is_switching:
            held = 0 if request.committed is None else len(request.committed)
            if problem := robot.first_move_problem(rows[held - 1] if held else pose, rows[held]):
                raise Stop(Cause.FIRST_MOVE, problem)
        # From the command, not the measurement: an arm lags, and would be pulled back to where it was.
        if (targets := planner.adopt(request.stamp, actions, rows, self._links.commanded(now, pose), now)) is None:
            raise self._lateness.stop(robot, request.stamp, now)
        return targets

    def _count_clamps(self, targets: Targets, now: int) -> None:
        if self.clamps is not None:
            # Of the rows that will be executed, less the last, for which the curve is already braking.
            rows = slice(1, min(1 + self._robot.replan_steps, len(targets.times) - 1))
            wanted = targets.positions[rows]
            commanded = self._links.planned(targets.times[rows], wanted)
            self.clamps.add(wanted, commanded, targets.velocities[rows], is_ramping=now < self._ramp_end)

    def _pose(self) -> np.ndarray:
        return self._buffer.pose() if self._robot.action_parts else np.zeros(self._robot.spec.action_dim)
