"""Whether the conventions that a config states make sense of the checkpoint's actions and the live poses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from dpa_ros.check.findings import FAIL, OK, WARN, Finding, outside_range
from dpa_ros.config.actions import reference_of
from dpa_ros.config.parts import Kind, value_names
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ABSOLUTE
from dpa_ros.control.actions import ActionSpace, Origin
from dpa_ros.observe.buffer import ObservationBuffer

_FURTHEST_TOOL = 10.0  # metres from its base
_NOTABLE_FLAW = 0.15  # a trained policy's rotations are within a few hundredths


def live_poses(robot: RobotConfig, buffer: ObservationBuffer) -> Iterator[Finding]:
    poses = {name: series for name, series in buffer.poses.items() if series.values}
    for series in poses.values():
        if (distance := np.linalg.norm(series.values[-1][:3])) > _FURTHEST_TOOL:
            cure = "a PoseStamped is in metres, and a checkpoint's other units go in the pose's `scale`"
            yield Finding(WARN, series.label, f"it is {distance:.3g} from its base; {cure}")
    for input_name, parts in robot.input_parts.items():
        if (other := robot.inputs[input_name].relative_to) not in poses:
            continue
        for name in dict.fromkeys(part.source for part in parts if part.source in poses):
            bases = {(own.base_xyz, own.base_rpy) for own in (robot.settings.poses[name], robot.settings.poses[other])}
            if poses[name].frame_id != poses[other].frame_id and len(bases) == 1:
                yield Finding(
                    WARN,
                    input_name,
                    f"{name} is in {poses[name].frame_id!r} and {other} in {poses[other].frame_id!r}, which are taken "
                    f"to be one frame; set poses.{other}.base_xyz and base_rpy",
                )


def actions(robot: RobotConfig, measured: np.ndarray, chunks: Sequence[np.ndarray]) -> Iterator[Finding]:
    """`chunks` are as the policy gave them. Plain joint positions have no convention to get wrong."""
    parts, settings = robot.action_parts, robot.settings
    if all(part.kind is Kind.JOINT and reference_of(settings, part) == ABSOLUTE for part in parts):
        return
    found = [*_rotations(robot, np.concatenate(chunks)), *_standing_still(robot, measured)]
    yield from found or [Finding(OK, "actions", "nothing contradicts action_parts and action_reference")]


def _rotations(robot: RobotConfig, rows: np.ndarray) -> Iterator[Finding]:
    for part in robot.action_parts:
        if part.form and part.form.flaw and (flaw := np.median(part.form.flaw(rows[:, part.columns]))) > _NOTABLE_FLAW:
            yield Finding(
                FAIL if flaw > 2 * _NOTABLE_FLAW else WARN,
                "actions",
                f"the values taken for {part} are no rotation: their lengths or angles are off by {flaw:.2f}; "
                "check the order of action_parts, and the rotation's form",
            )


def _standing_still(robot: RobotConfig, measured: np.ndarray) -> Iterator[Finding]:
    """In any convention, the action that keeps the robot where it is should be like some in the training data."""
    action = robot.spec.action
    if action.low is None or action.high is None:
        return
    middle = np.add(action.low, action.high)[None] / 2
    (still,) = ActionSpace(robot).encode(measured[None], Origin(measured, measured), like=middle)
    if outside := outside_range(value_names(robot.action_parts), still, action.low, action.high):
        cure = "check action_reference, action_parts and the tool offset, or move the robot"
        yield Finding(WARN, "actions", f"to stay where it is, {outside}; {cure}")
