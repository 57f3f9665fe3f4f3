"""The way to an episode's start pose. It is only targets: the links limit them and the gate checks them, as any."""

from __future__ import annotations

import numpy as np

from dpa_ros.config import rotations
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.action_space import ActionSpace
from dpa_ros.control.links import Links
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.targets import Targets
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

_SPEED_SHARE = 0.5
_ROW_TIMES = 100 * MILLISECOND * np.arange(16)
_LEG_TIME = 400 * MILLISECOND
_ARRIVED = 0.002  # seconds of travel
_PROGRESS = 0.02  # likewise
_PATIENCE = 3 * SECOND
_GRIPPER_SLACK = 0.02  # of the stroke
_GRIPPER_PATIENCE = SECOND  # after which it has stalled on what it holds


class StartMove:
    """Each leg heads straight for the goal from where the command then is, so a slowed controller is not outrun."""

    def __init__(self, robot: RobotConfig, links: Links, pose: np.ndarray, now: int) -> None:
        assert robot.start_pose is not None
        if problem := robot.first_move_problem(pose, pose):  # far outside its limits, as wrong units would be
            raise Stop(Cause.FIRST_MOVE, problem)
        self._robot, self._links, self._space = robot, links, ActionSpace(robot)
        self._origin, is_free = links.resting(pose), np.isnan(robot.start_pose)
        self._goal = np.where(is_free, self._origin, robot.start_pose)
        self._moved = [link for link in links.all if not is_free[link.columns].all()]
        groups = [(own.type, *robot.moved_by(own)) for own in robot.controllers]
        groups = [group for group in groups if not is_free[group[1]].all()]
        # A gripper's server goes at a speed of its own.
        self._at_once = [columns[0] for kind, columns, _ in groups if kind == "gripper_action"]
        self._slack = np.array([_GRIPPER_SLACK * robot.stroke(robot.settings.joints[at]) for at in self._at_once])
        self._grips, self._grips_at = pose[self._at_once], now  # the nearest that they have come
        self._paced = [(columns, limits) for kind, columns, limits in groups if kind != "gripper_action"]
        for columns, limits in self._paced:
            inside = np.clip(self._goal[columns], limits.low, limits.high)
            self._goal[columns] = limits.nearest_turn(inside, self._origin[columns])
        self._patience = _PATIENCE + nanoseconds(robot.settings.ramp_time)
        self._leg_at: int | None = None
        self._nearest, self._nearest_at = np.inf, now

    def advance(self, pose: np.ndarray, now: int) -> bool:
        """Returns whether the command has arrived, and each gripper's server too by the measured `pose`."""
        have_grippers_ended = self._have_grippers_ended(pose[self._at_once], now)
        position, velocity = self._links.commanded(now, self._origin)
        seconds = self._seconds_from(position)
        if seconds < self._nearest - _PROGRESS:
            self._nearest, self._nearest_at = seconds, now
        if self._leg_at is not None and seconds <= _ARRIVED:
            self._nearest_at = now
            if have_grippers_ended:
                return True
        if now > self._nearest_at + self._patience:
            raise Stop(Cause.TRACKING, "the robot gets no nearer to its start pose; check that its controller follows")
        if self._leg_at is None or now >= self._leg_at + _LEG_TIME:
            self._leg_at = now
            leg = Targets.through(now, now + _ROW_TIMES, self._rows(position, seconds), velocity)
            for link in self._moved:
                link.follow(leg.select(link.columns), now)
        return False

    def _have_grippers_ended(self, grips: np.ndarray, now: int) -> bool:
        goal = self._goal[self._at_once]
        if (is_nearer := abs(grips - goal) < abs(self._grips - goal) - self._slack).any():
            self._grips, self._grips_at = np.where(is_nearer, grips, self._grips), now
        return bool((abs(grips - goal) <= self._slack).all()) or now > self._grips_at + _GRIPPER_PATIENCE

    def _seconds_from(self, position: np.ndarray) -> float:
        times = (limits.distance(position[own], self._goal[own]) / limits.speed for own, limits in self._paced)
        return max((float(own.max()) for own in times), default=0.0) / _SPEED_SHARE

    def _rows(self, position: np.ndarray, seconds: float) -> np.ndarray:
        shares = np.minimum(_ROW_TIMES / SECOND / max(seconds, _ARRIVED), 1)[:, None]
        rows = position + shares * (self._goal - position)
        rows[1:, self._at_once] = self._goal[self._at_once]
        for name in self._robot.commanded_poses:
            turn = self._robot.pose_columns(name)[3:]
            rows[:, turn] = rotations.slerp(position[turn], self._goal[turn], shares)
        return self._space.continued(rows)
