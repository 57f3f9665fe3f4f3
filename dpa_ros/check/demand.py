"""Whether the limits will slow a policy down, as far as its trial chunks show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from dpa_ros.check.findings import OK, WARN, Finding
from dpa_ros.config.limits import limit_for, span_of, speeds_and_accelerations
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.rotations import length, step_between, to_vector
from dpa_ros.util.clock import SECOND


def pace(robot: RobotConfig, chunks: Sequence[np.ndarray]) -> Iterator[Finding]:
    """`chunks` have rows of targets."""
    limits, rows, period = robot.limits, np.array(chunks, np.float64), robot.period / SECOND
    is_free = limits is None or np.isinf([limits.speed, limits.acceleration]).all()
    if (is_free and not robot.commanded_poses) or len(chunks[0]) < 2:
        return
    span = span_of(len(chunks[0]), period)
    warnings = [*_of_poses(robot, rows, span, span * period), *_of_joints(robot, rows, span, span * period)]
    yield from (Finding(WARN, "pace", text) for text in warnings)
    if not warnings:
        yield Finding(OK, "pace", "the chunks from this pose keep within the speed and acceleration limits")


def _of_poses(robot: RobotConfig, rows: np.ndarray, span: int, seconds: float) -> Iterator[str]:
    for name, limits in robot.pose_limits.items():
        poses = rows[..., robot.pose_columns(name)]
        steps = step_between(poses[:, :-span], poses[:, span:], along_tool=False)
        speeds = np.stack([steps[..., :3], to_vector(steps[..., 3:])]) / seconds
        accelerations = (speeds[:, :, span:] - speeds[:, :, :-span]) / seconds
        for quantity, rates, pair in (
            ("speed", speeds, limits.speed),
            ("acceleration", accelerations, limits.acceleration),
        ):
            for kind, own, limit in zip(("", "angular_"), rates, pair, strict=True):
                if (wanted := length(own).max(initial=0)) > 1.01 * limit:
                    setting = f"max_{kind}{quantity}"
                    yield _advice(name, wanted, setting, limit, f"poses.{name}.{setting}")


def _of_joints(robot: RobotConfig, rows: np.ndarray, span: int, seconds: float) -> Iterator[str]:
    if (limits := robot.limits) is None:
        return
    rows = rows[..., : len(limits.joints)]
    rows = np.clip(np.where(limits.continuous, np.unwrap(rows, axis=1), rows), limits.low, limits.high)
    speeds, accelerations = speeds_and_accelerations(rows, span, seconds)
    for name, rates, limit in (
        ("max_speed", speeds, limits.speed),
        ("max_acceleration", accelerations, limits.acceleration),
    ):
        wanted = np.abs(rates).max(axis=(0, 1), initial=0) * robot.is_paced[: len(limits.joints)]
        over = [index for index in np.argsort(-wanted / limit).tolist() if wanted[index] > 1.01 * limit[index]]
        if over:
            worst, *others = (limits.joints[index] for index in over)
            urdf = " and the URDF allows it" if robot.settings.urdf and name == "max_speed" else ""
            advice = _advice(worst, wanted[over[0]], name, limit[over[0]], f"per_joint.{worst}.{name}", urdf)
            yield advice + f"; also slowed: {', '.join(others[:8])}" * bool(others)


def _advice(subject: str, wanted: float, limit_name: str, limit: float, setting: str, proviso: str = "") -> str:
    return (
        f"the policy asks {subject} for {wanted:.3g}, and its {limit_name} is {limit:g}, so it will move more slowly "
        f"than in training; if that is safe{proviso}, set {setting} to {limit_for(wanted):g}"
    )
