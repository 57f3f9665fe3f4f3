"""Where the mock robot starts, and what its other sensors read: the middle of the training data."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dpa_ros.config.actions import reference_of
from dpa_ros.config.parts import POSITION, WRENCH_QUANTITIES, Kind, Part
from dpa_ros.config.robot import RobotConfig, Units
from dpa_ros.config.rotations import ORIGIN
from dpa_ros.config.settings import ABSOLUTE
from dpa_ros.spec import ActionSpec, VectorInput


class Start:
    """In the robot's units. A pose that the policy knows only by its changes starts at the nearest to the origin."""

    def __init__(self, robot: RobotConfig) -> None:
        settings = robot.settings
        self.joints = dict.fromkeys(robot.read_joints, 0.0)
        self.wrenches: dict[str, np.ndarray] = {}
        self.arrays: dict[str, np.ndarray] = {}
        tools = {name: robot.frames[name].to_tool(ORIGIN) for name in robot.read_poses}
        for part, values in _absolute_middles(robot):
            if part.kind is Kind.JOINT and part.quantity == POSITION:
                self.joints[part.source] = float(values[0])
            elif part.kind is Kind.WRENCH:
                self.wrenches.setdefault(part.source, np.zeros((2, 3)))[WRENCH_QUANTITIES.index(part.quantity)] = values
            elif part.kind is Kind.ARRAY:
                self.arrays[part.source] = values
            elif part.kind is Kind.POSE and part.form is None:
                tools[part.source][:3] = values / settings.poses[part.source].scale
            elif part.form is not None and (part.form.flaw is None or part.form.flaw(values) < 0.9):
                tools[part.source][3:] = part.form.read(values)
        self.poses = {name: robot.frames[name].to_link(tool) for name, tool in tools.items()}
        for name, pose in self.poses.items():
            pose[:3] = np.clip(pose[:3], settings.poses[name].min, settings.poses[name].max)


def middle(statistics: ActionSpec | VectorInput) -> np.ndarray:
    """Of the training data, in the checkpoint's units."""
    if statistics.low is not None and statistics.high is not None:
        return (np.array(statistics.low) + statistics.high) / 2
    offset, scale = np.array([statistics.offset, statistics.scale], np.float64)
    if isinstance(statistics, ActionSpec):
        return offset
    return np.divide(-offset, scale, out=np.zeros_like(offset), where=scale != 0)


def _absolute_middles(robot: RobotConfig) -> Iterator[tuple[Part, np.ndarray]]:
    """A joint's is in its own units. The actions' come last, and so they win."""
    for item in robot.spec.vectors:
        for part in robot.input_parts[item.name]:
            if part.kind is not Kind.POSE or robot.inputs[item.name].reference == ABSOLUTE:
                yield part, _of_part(part, middle(item), Units(*np.array(robot.input_units(part.source))))
    for part in robot.action_parts:
        if reference_of(robot.settings, part) == ABSOLUTE:
            yield part, _of_part(part, middle(robot.spec.action), robot.units([part.source]))


def _of_part(part: Part, values: np.ndarray, units: Units) -> np.ndarray:
    return units.to_joints(values[part.columns]) if part.kind is Kind.JOINT else values[part.columns]
