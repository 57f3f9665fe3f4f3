"""What the policy's numbers mean: between its actions and rows of absolute positions, in both directions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dpa_ros.config import rotations
from dpa_ros.config.actions import reference_of, scale_of
from dpa_ros.config.parts import VELOCITY, write_pose_part
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.rotations import after_step, step_between
from dpa_ros.config.settings import ABSOLUTE
from dpa_ros.util.clock import SECOND

_FROM_PREVIOUS = ("delta", "delta_tool")
_CHAINED = (*_FROM_PREVIOUS, "delta_observed")
_ALONG_TOOL = ("relative", "delta_tool")


class Origin(NamedTuple):
    """What one chunk's actions are measured from. Each is a row of positions, at the observation's stamp."""

    observed: np.ndarray
    previous: np.ndarray  # the target


class _Joints:
    def __init__(self, robot: RobotConfig) -> None:
        assert robot.limits is not None
        settings, by_name = robot.settings, {part.source: part for part in robot.action_parts}
        parts = [by_name[joint] for joint in settings.joints]
        references = np.array([reference_of(settings, part) for part in parts])
        self.columns = list(range(len(parts)))
        self._values = [part.columns.start for part in parts]
        self._limits, self._units = robot.limits, robot.units(settings.joints)
        self._step = np.array([scale_of(settings, robot.action_parts, part) for part in parts]) / self._units.scale
        self._step *= [robot.period / SECOND if part.quantity == VELOCITY else 1 for part in parts]
        self._is_absolute, self._is_chained = references == ABSOLUTE, np.isin(references, _CHAINED)
        self._from_previous = np.isin(references, _FROM_PREVIOUS)
        self._are_all_absolute = bool(self._is_absolute.all())  # the usual case, which takes a shorter way

    def decode(self, actions: np.ndarray, origin: Origin) -> np.ndarray:
        values = actions[:, self._values]
        if self._are_all_absolute:
            return self._units.to_joints(values)
        steps = values * self._step
        moved = self._start(origin) + np.where(self._is_chained, steps.cumsum(axis=0), steps)
        return np.where(self._is_absolute, self._units.to_joints(values), moved)

    def encode(self, rows: np.ndarray, origin: Origin, actions: np.ndarray) -> None:
        given = self._units.to_joints(actions[:, self._values])
        if self._are_all_absolute:
            actions[:, self._values] = self._units.to_checkpoint(self._limits.nearest_turn(rows, given))
            return
        start = self._start(origin)
        before = np.where(self._is_chained, np.vstack([start, rows[:-1]]), start)
        rows = self._limits.nearest_turn(rows, np.where(self._is_absolute, given, before))
        absolute, steps = self._units.to_checkpoint(rows), (rows - before) / self._step
        actions[:, self._values] = np.where(self._is_absolute, absolute, steps)

    def may_flip(self, spans: np.ndarray) -> bool:
        spans = spans[self._values] / np.abs(self._units.scale)
        return bool((self._limits.continuous & self._is_absolute & (spans > 1.8 * np.pi)).any())

    def _start(self, origin: Origin) -> np.ndarray:
        return np.where(self._from_previous, origin.previous, origin.observed)


class _Pose:
    def __init__(self, robot: RobotConfig, name: str) -> None:
        settings = robot.settings
        self.columns = robot.pose_columns(name)
        parts = [part for part in robot.action_parts if part.source == name]
        self._parts = [(part, scale_of(settings, robot.action_parts, part)) for part in parts]
        self._reference = reference_of(settings, parts[0])
        self._along_tool = self._reference in _ALONG_TOOL
        self._frames, self._units = robot.frames[name], settings.poses[name].scale
        self._is_given = np.repeat([any(not p.form for p in parts), any(p.form for p in parts)], [3, 4])

    def decode(self, actions: np.ndarray, origin: Origin) -> np.ndarray:
        given = np.tile(rotations.ORIGIN, (len(actions), 1))
        for part, scale in self._parts:
            values = actions[:, part.columns] * scale
            if part.form is None:
                given[:, :3] = values / self._units
            else:
                given[:, 3:] = part.form.read(values)
        if self._reference in _CHAINED:
            last = self._start(origin)
            for row in given:
                row[:] = last = after_step(last, row, along_tool=self._along_tool)
        elif self._reference != ABSOLUTE:
            given = after_step(self._start(origin), given, along_tool=self._along_tool)
        # What the actions leave out stays at its previous target.
        return self._frames.to_link(np.where(self._is_given, given, self._frames.to_tool(origin.previous)))

    def encode(self, rows: np.ndarray, origin: Origin, actions: np.ndarray) -> None:
        tools = self._frames.to_tool(rows)
        if self._reference != ABSOLUTE:
            start = self._start(origin)
            before = np.vstack([start, tools[:-1]]) if self._reference in _CHAINED else start
            tools = step_between(before, tools, along_tool=self._along_tool)
        for part, scale in self._parts:
            actions[:, part.columns] = (
                write_pose_part(part, tools, self._units, scale * actions, scale * actions) / scale
            )

    def may_flip(self, spans: np.ndarray) -> bool:
        flips = (part.form and spans[part.columns].max() > part.form.flip for part, _ in self._parts)
        return self._reference == ABSOLUTE and any(flips)

    def _start(self, origin: Origin) -> np.ndarray:
        return self._frames.to_tool(origin.previous if self._reference in _FROM_PREVIOUS else origin.observed)


class ActionSpace:
    """For a robot with `action_parts`. A row of positions has its joints, then seven columns for each pose."""

    def __init__(self, robot: RobotConfig) -> None:
        self._action = robot.spec.action
        self._groups: list[_Joints | _Pose] = [_Joints(robot)] if robot.commands_joints else []
        self._groups += [_Pose(robot, name) for name in robot.commanded_poses]

    def decode(self, actions: np.ndarray, origin: Origin) -> np.ndarray:
        """NaN where the values are no rotation at all, such as a quaternion of zeros."""
        actions = actions.astype(np.float64)
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.hstack([group.decode(actions, _own(origin, group.columns)) for group in self._groups])

    def encode(self, rows: np.ndarray, origin: Origin, like: np.ndarray) -> np.ndarray:
        """The actions that decode to `rows`. Where there are several, the nearest to the actions `like`."""
        actions = like.astype(np.float64)
        for group in self._groups:
            group.encode(rows[:, group.columns], _own(origin, group.columns), actions)
        return actions

    def may_flip(self) -> bool:
        """Whether two chunks may write one target in two ways, so that a pull between them would lead astray."""
        low, high = self._action.low, self._action.high
        spans = np.full(self._action.size, np.inf) if low is None or high is None else np.subtract(high, low)
        return any(group.may_flip(spans) for group in self._groups)


def _own(origin: Origin, columns: list[int]) -> Origin:
    return Origin(origin.observed[columns], origin.previous[columns])
