"""What a bag's controllers were told, as a position for any recent time."""

from __future__ import annotations

import logging
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np

from dpa_ros.config.controllers import TWIST_AXES
from dpa_ros.config.joint_names import spellings
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.observe import feeds
from dpa_ros.observe.feeds import read_array, read_pose, read_time
from dpa_ros.observe.series import Series
from dpa_ros.util.clock import SECOND, nanoseconds

logger = logging.getLogger(__name__)

# A bag has no goals of an action server.
MESSAGE_TYPES = {
    "trajectory": ["trajectory_msgs/msg/JointTrajectory"],
    "stream": [feeds.ARRAY],
    "joint_state": [feeds.JOINT_STATE],
    "pose": [feeds.POSE],
    "twist": ["geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped"],
}


class _Track:
    """One column of a waypoint."""

    def __init__(self, span: int) -> None:
        self._span = span
        self._times: list[int] = []
        self._values: list[float] = []

    def replace_from(self, now: int, times: list[int], values: list[float]) -> None:
        old, new = max(bisect_right(self._times, now - self._span) - 1, 0), bisect_left(self._times, now)
        self._times, self._values = self._times[old:new] + times, self._values[old:new] + values

    def held(self, time: int) -> float | None:
        index = bisect_right(self._times, time)
        return self._values[index - 1] if index else None

    def on_lines(self, time: int) -> float | None:
        index = bisect_right(self._times, time)
        if not 0 < index < len(self._times):
            return self.held(time)
        (start, end), (before, after) = self._times[index - 1 : index + 1], self._values[index - 1 : index + 1]
        return before + (after - before) * (time - start) / (end - start)


class Commands:
    """One controller's topic. A message that the controller would refuse is counted, and left out.

    The bag times a command by the recorder's clock, and a reading is stamped by the robot's. So each command is
    moved to its `readings`' clock, by as much as their newest stamp was from its arrival.
    """

    def __init__(self, robot: RobotConfig, controller: ControllerSettings, readings: Series, span: int) -> None:
        self._controller, self._period, self._readings = controller, robot.period, readings
        self._tracks = {column: _Track(span) for column in robot.columns_of(controller)}
        self.velocity_columns = list(self._tracks) if robot.takes_velocities(controller) else []
        self._timeout = nanoseconds(robot.settings.input_timeout)
        self._stamp_shift = 0  # from the robot's clock to the readings', if those go by their arrival
        self._has_warned = False
        self.topic, self.refused = controller.topic, 0
        self.problem = ""  # why the newest command cannot be paired with the readings

    def add_reading(self, message: Any, now: int) -> None:
        if self._readings.by_arrival and self._places(message.name) and (stamp := read_time(message.header.stamp)):
            self._stamp_shift = now - stamp

    def add(self, message: Any, now: int) -> None:
        lag = self._readings.lag
        if abs(lag) > self._period and not self._has_warned:
            self._has_warned = True
            side = "behind" if lag > 0 else "ahead of"
            text = "%s is stamped %.2f s %s the bag's clock, so the commands on %s are timed by its clock"
            logger.warning(text, self._readings.label, abs(lag) / SECOND, side, self.topic)
        now -= lag
        kind = self._controller.type
        if kind == "trajectory":
            is_taken = self._add_trajectory(message, now)
        elif kind == "joint_state":
            places = self._places(message.name) if len(message.name) == len(message.position) else {}
            is_taken = self._add_point({column: message.position[place] for column, place in places.items()}, now)
        else:
            values = {"pose": read_pose, "twist": self._read_twist, "stream": read_array}[kind](message)
            fits = len(values) == len(self._tracks)
            is_taken = fits and self._add_point(dict(zip(self._tracks, values, strict=True)), now)
        self.refused += not is_taken

    def fill(self, row: np.ndarray, due: int) -> None:
        """Writes into `row` the columns that have been commanded by then.

        A point has no time. As in training data, it is the action of the period at whose start it was in force.
        """
        row[self.velocity_columns] = 0
        for column, track in self._tracks.items():
            value = track.on_lines(due) if self._controller.type == "trajectory" else track.held(due - self._period)
            if value is not None:
                row[column] = value

    def _read_twist(self, message: Any) -> list[float]:
        twist = getattr(message, "twist", message)
        values = [getattr(vector, axis) for vector in (twist.linear, twist.angular) for axis in "xyz"]
        return [values[index] for index in TWIST_AXES[len(self._tracks)]]

    def _add_point(self, values: dict[int, float], now: int) -> bool:
        if not values or not np.isfinite(list(values.values())).all():
            return False
        for column, value in values.items():
            self._tracks[column].replace_from(now, [now], [float(value)])
        return True

    def _add_trajectory(self, message: Any, now: int) -> bool:
        places, points = self._places(message.joint_names), message.points
        if not (places and points) or any(len(point.positions) != len(message.joint_names) for point in points):
            return False
        start = stamp + self._stamp_shift if (stamp := read_time(message.header.stamp)) else now
        times = np.array([start + read_time(point.time_from_start) for point in points])
        positions = np.array([point.positions for point in points])
        if (np.diff(times) <= 0).any() or not np.isfinite(positions).all():
            return False
        self.problem = ""
        if not start - 2 * self._timeout <= now <= times[-1] + self._timeout:
            self.problem = (
                f"the commands on {self.topic} are stamped {(start - now) / SECOND:+.2f} s from the readings' clock; "
                "synchronise the hosts' clocks, give use_sim_time the same value on every node, and record again"
            )
            return True
        ahead = times > now
        for column, place in places.items():
            track, values = self._tracks[column], positions[:, place]
            # The controller sets out from its command of this instant, unless the message says where that is.
            was = track.on_lines(now) if ahead[0] else float(np.interp(0, times - now, values))
            lead_times, lead_values = ([], []) if was is None else ([now], [was])
            track.replace_from(now, lead_times + times[ahead].tolist(), lead_values + values[ahead].tolist())
        return True

    def _places(self, names: list[str]) -> dict[int, int]:
        """For each column that a message names, where it does."""
        return {
            column: names.index(spelt)
            for column, joint in zip(self._tracks, self._controller.joints, strict=True)
            for spelt in reversed(list(spellings(joint, self.topic)))
            if spelt in names
        }
