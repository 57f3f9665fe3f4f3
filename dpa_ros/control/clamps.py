"""Counts how often the limits change what the policy asked for, so that nobody is slowed down unawares."""

from __future__ import annotations

from collections import deque

import numpy as np

from dpa_ros.config.pose_limits import apart
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.rotations import length

CHANGED = 1 / 5  # of a noticeable distance, from which an action counts as changed by the limits
_RECENT_CHUNKS = 8
_NOTABLE_SHARE = 0.2
_AT_THE_LIMIT = 0.02  # of a noticeable distance; an open gripper's target is its limit, give or take rounding


class Clamps:
    """It counts for each joint, then for each pose's position and its rotation."""

    def __init__(self, robot: RobotConfig, count: int = 0) -> None:
        self._robot = robot
        self._recent: deque[np.ndarray] = deque(maxlen=_RECENT_CHUNKS)  # each chunk's share of rows
        self._wanted_speed = np.zeros(len(robot.settings.joints) + 2 * len(robot.commanded_poses))
        self._is_outside = np.zeros(len(self._wanted_speed), bool)
        self.count = count

    def add(self, wanted: np.ndarray, commanded: np.ndarray, velocities: np.ndarray, *, is_ramping: bool) -> None:
        """Each has rows of targets. `velocities` are those of `wanted`."""
        robot, found = self._robot, []
        if (limits := robot.limits) is not None:
            own, sent, velocity = (rows[:, : len(limits.joints)] for rows in (wanted, commanded, velocities))
            beyond = abs(np.clip(own, limits.low, limits.high) - own) > _AT_THE_LIMIT * limits.noticeable
            found.append([beyond, robot.is_paced * abs(sent - own) / limits.noticeable, abs(velocity)])
        for name, bounds in robot.pose_limits.items():
            own, sent, velocity = (rows[:, robot.pose_columns(name)] for rows in (wanted, commanded, velocities))
            beyond = np.zeros((len(own), 2), bool)
            beyond[:, 0] = ((own[:, :3] < bounds.low) | (own[:, :3] > bounds.high)).any(axis=1)
            speed = np.hstack([length(velocity[:, :3]), 2 * length(velocity[:, 3:])])  # a quaternion turns half as fast
            found.append([beyond, apart(own, sent) / bounds.noticeable, speed])
        outside, errors, speeds = map(np.hstack, zip(*found, strict=True))
        changed = outside | (errors > CHANGED)
        self.count += int(changed.any(axis=1).sum())
        if not is_ramping and len(changed):
            self._recent.append(changed.mean(axis=0))
            self._wanted_speed = np.maximum(0.8 * self._wanted_speed, speeds.max(axis=0))
            self._is_outside = outside.max(axis=0)

    def warning(self) -> str:
        """Names what has lately been held back most, if that was often."""
        if len(self._recent) < _RECENT_CHUNKS // 4:
            return ""
        shares = np.mean(self._recent, axis=0)
        worst = int(np.argmax(shares))
        if shares[worst] < _NOTABLE_SHARE:
            return ""
        name, room, speed, pace, sharpness = self._describe(worst)
        text = f"the limits changed {shares[worst]:.0%} of the recent actions for {name}"
        if self._is_outside[worst]:
            return f"{text}, which the policy sends beyond {room}"
        if self._wanted_speed[worst] < speed:
            return f"{text}, which change speed too sharply for them; if that is safe, raise {sharpness}"
        return (
            f"{text}, so it moves more slowly than in training: the policy asks for up to "
            f"{self._wanted_speed[worst]:.3g} a second; if that is safe, raise {pace} or {sharpness}"
        )

    def _describe(self, index: int) -> tuple[str, str, float, str, str]:
        """Its name, its room, its speed limit, and the settings of its speed and its acceleration."""
        robot, limits = self._robot, self._robot.limits
        if limits is not None and index < len(limits.joints):
            name, room = limits.joints[index], f"{limits.low[index]:g} to {limits.high[index]:g}"
            speed, acceleration, setting = limits.speed[index], limits.acceleration[index], "max_"
        else:
            number, turns = divmod(index - len(robot.settings.joints), 2)
            name, room = robot.commanded_poses[number], "its box"
            speed, acceleration = robot.pose_limits[name].speed[turns], robot.pose_limits[name].acceleration[turns]
            setting = f"poses.{name}.max_{'angular_' * turns}"
        return name, room, speed, f"{setting}speed ({speed:g})", f"{setting}acceleration ({acceleration:g})"
