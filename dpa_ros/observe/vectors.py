"""A vector input, put together from its parts, in the checkpoint's units and conventions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dpa_ros.config.parts import POSITION, WRENCH_QUANTITIES, Kind, Part, write_pose_part
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.rotations import step_between
from dpa_ros.config.settings import ABSOLUTE, InputSettings
from dpa_ros.spec import VectorInput


def assemble(
    robot: RobotConfig,
    item: VectorInput,
    read: Callable[[Part], list[Any]],
    poses: Mapping[str, np.ndarray],
    starts: Mapping[str, np.ndarray],
) -> np.ndarray:
    """`read` gives a source's readings at the observation's steps, and `poses` has the tools' poses at those."""
    columns: list[Any] = []  # a joint's is plain floats, since numpy is slower on so few numbers
    for part in robot.input_parts[item.name]:
        if part.kind is Kind.POSE:
            seen = _referred(robot, robot.inputs[item.name], part.source, poses, starts)
            columns.extend(write_pose_part(part, seen, robot.settings.poses[part.source].scale, item.low, item.high).T)
        elif part.kind is Kind.JOINT:
            scale, offset = (1, 0) if part.quantity == "effort" else robot.input_units(part.source)
            columns.append([value * scale + (offset if part.quantity == POSITION else 0) for value in read(part)])
        elif part.kind is Kind.WRENCH:
            columns.extend(np.split(np.transpose(read(part)), 2)[WRENCH_QUANTITIES.index(part.quantity)])
        else:
            columns.extend(np.transpose(read(part)))
    return np.array(columns).T.copy()


def _referred(
    robot: RobotConfig,
    source: InputSettings,
    name: str,
    poses: Mapping[str, np.ndarray],
    starts: Mapping[str, np.ndarray],
) -> np.ndarray:
    if source.reference == ABSOLUTE:
        return poses[name]
    other = source.relative_to or name
    origin = starts[other] if source.reference == "start" else poses[other][-1]
    if other != name:
        origin = robot.frames[name].from_arm(robot.frames[other], origin)
    return step_between(origin, poses[name], along_tool=source.reference != "relative_base")
