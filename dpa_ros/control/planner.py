"""From the policy's actions to targets: when the next chunk is due, and what the seam binds it to."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ABSOLUTE, NodeSettings
from dpa_ros.control.action_space import ActionSpace, Origin
from dpa_ros.control.targets import Targets
from dpa_ros.util.clock import MILLISECOND, nanoseconds

logger = logging.getLogger(__name__)

_RECENT_CHUNKS = 8
_LOST_MESSAGE = 100 * MILLISECOND  # the wait for the next frame of a 30 Hz camera, after one that is lost


class Planner:
    def __init__(self, robot: RobotConfig) -> None:
        self._take(robot)
        self._latencies: deque[int] = deque(maxlen=_RECENT_CHUNKS)
        self._origin = Origin(np.empty(0), np.empty(0))  # of the chunk that is being made
        self.clear()

    def switch(self, robot: RobotConfig) -> None:
        """To another checkpoint, between chunks. Its first is due at once, and is bound only by the committed rows."""
        self._take(robot)
        self.is_switching = self.targets is not None

    def _take(self, robot: RobotConfig) -> None:
        self._robot = robot
        settings = robot.settings
        self._lead = nanoseconds(settings.actuator_delay)
        self._takeover = nanoseconds(settings.max_command_delay) if robot.is_limited else 0
        self._space = ActionSpace(robot) if robot.action_parts else None  # without one, targets are the actions
        self._guides = settings.seam == "guide" and self._space is not None and not self._space.may_flip()
        self._holds = settings.seam in ("guide", "hold") and not settings.shadow
        if self._holds and not (self._space or _keeps_its_frame(settings)):
            self._holds = False
            logger.info(
                "No rows of raw_chunk are held across a seam, since each chunk may have a frame of its own; "
                "if the actions are absolute, set action_reference"
            )

    def clear(self) -> None:
        self.targets: Targets | None = None
        self._actions: Targets | None = None  # as the policy gave them
        self._wanted: Targets | None = None  # for deltas: from the chunk's origin on, with the rows that had expired
        self._latencies.clear()
        self.is_switching = False

    def due(self) -> int | None:
        """The stamp from which an observation should start the next chunk. None before the first."""
        if self.targets is None:
            return None
        if self.is_switching:
            return self.targets.stamp + 1
        period = self._robot.period
        due = self.targets.stamp + self._robot.replan_steps * period
        if (latency := max(self._latencies)) > 0:
            # Early enough for the chunk to arrive before this one brakes for its last row, though an input is lost.
            spare = max(latency // 2, _LOST_MESSAGE, 2 * period)
            due = min(due, self.targets.end - period - latency - spare - self._takeover)
        return max(due - period // 10, self.targets.stamp + 1)

    def deadline(self, stamp: int) -> int:
        """When the robot runs out of targets, if the chunk for `stamp` has not come."""
        return self.targets.end if self.targets else int(self._times(stamp)[-1])

    def seam(
        self, stamp: int, now: int, observed: np.ndarray, commanded: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Begins a chunk. Returns the actions that will have begun before it takes over, and the old ones after them.

        Both are as the new chunk must write them. `commanded` gives the planned rows of targets at some times.
        """
        robot, space, old = self._robot, self._space, self._actions
        if old is None:
            self._origin = Origin(observed, commanded(np.array([now]))[0])
            return None, None
        times = self._times(stamp)
        actions = old.approached(times[1:] - robot.period // 2)
        if space is not None:
            rows = commanded(times)
            if self._wanted is not None:
                rows = space.bound(space.continued(self._wanted.on_lines(times)), rows)
            self._origin = Origin(observed, rows[0])
            actions = space.encode(rows[1:], self._origin, like=actions)
        latency = max(*self._latencies, now - stamp) + self._lead + self._takeover
        count = min(math.ceil(latency / robot.period), robot.spec.future_steps - 1)
        if count <= 0 or not self._holds:
            return None, None
        guides = self._guides and not self.is_switching
        return actions[:count], actions[count:][times[1 + count :] <= old.end] if guides else None

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """The rows of targets for the chunk that `seam` began."""
        return actions.astype(np.float64) if self._space is None else self._space.decode(actions, self._origin)

    def adopt(
        self, stamp: int, actions: np.ndarray, rows: np.ndarray, command: tuple[np.ndarray, np.ndarray], now: int
    ) -> Targets | None:
        """Targets that set out from the `command`'s position and velocity. None if every row has expired."""
        times = self._times(max(now, stamp) if self._robot.settings.seam == "replace" else stamp)
        live = times[1:] > max(now, stamp)
        if not live.any():
            return None
        continued = np.asarray if self._space is None else self._space.continued
        position, velocity = command
        ahead = np.append(now, times[1:][live])
        self.targets = Targets.through(stamp, ahead, continued(np.vstack([position, rows[live]])), velocity)
        self._actions = Targets.of_rows(stamp, ahead, np.vstack([actions[0], actions[live]]))
        if self._space is not None and self._space.has_deltas:
            self._wanted = Targets.of_rows(stamp, times, continued(np.vstack([self._origin.previous, rows])))
        self._latencies.append(now - stamp)
        self.is_switching = False
        return self.targets

    def _times(self, stamp: int) -> np.ndarray:
        """When the target before a chunk is due, and then each of its rows."""
        return stamp - self._lead + self._robot.period * np.arange(self._robot.spec.future_steps + 1)


def _keeps_its_frame(settings: NodeSettings) -> bool:
    """Whether a row that is not decoded means the same in the next chunk."""
    return settings.action_space == "joint_velocity" or settings.action_reference == ABSOLUTE
