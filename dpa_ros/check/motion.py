"""Findings on how the robot would move: its limits, the actions' conventions, the first move, and the pace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from dpa_ros.check.findings import FAIL, OK, WARN, Finding, outside_range
from dpa_ros.config.actions import reference_of, scale_of
from dpa_ros.config.limits import limit_for, span_of, speeds_and_accelerations, twist_joints
from dpa_ros.config.parts import Kind, value_names
from dpa_ros.config.pose_limits import apart
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.rotations import length, step_between, to_vector
from dpa_ros.config.settings import ABSOLUTE
from dpa_ros.control.actions import ActionSpace, Origin
from dpa_ros.util.clock import SECOND

_FASTEST_JOINT = 10.0  # radians a second
_NOTABLE_FLAW = 0.15  # a trained policy's rotations are within a few hundredths


def limits(robot: RobotConfig) -> Iterator[Finding]:
    for name, own in robot.pose_limits.items():
        if np.isinf([own.low, own.high]).any():
            yield Finding(WARN, "limits", f"{name} has no closed workspace box; set poses.{name}.min and max")
        else:
            yield Finding(OK, "limits", f"{name} has a box, and limits on its speeds and accelerations")
    if (bounds := robot.limits) is None:
        return
    joints = np.array(bounds.joints)
    is_axis = np.isin(joints, twist_joints(robot.settings))
    kinds = (
        (
            "position",
            np.isinf([bounds.low, bounds.high]).any(axis=0) & ~bounds.continuous & ~is_axis,
            "urdf, or per_joint min and max",
        ),
        ("speed", np.isinf(bounds.speed), "a finite max_speed"),
        ("acceleration", np.isinf(bounds.acceleration), "a finite max_acceleration"),
        ("jerk", np.isinf(bounds.jerk), "a finite max_jerk"),
    )
    lacks = [f"no {kind} limits for {', '.join(joints[free])}; set {cure}" for kind, free, cure in kinds if free.any()]
    yield from (Finding(WARN, "limits", text) for text in lacks)
    if not lacks:
        but = ", but for the position of one that has no ends" if (bounds.continuous | is_axis).any() else ""
        yield Finding(OK, "limits", f"every joint has position, speed, acceleration and jerk limits{but}")
    if problem := units_problem(robot):
        yield Finding(WARN, "limits", problem)


def units_problem(robot: RobotConfig) -> str:
    """The training range shows wrong units even where the first move does not: a policy starts near what it reads."""
    action, bounds = robot.spec.action, robot.limits
    if bounds is None or action.low is None or action.high is None:
        return ""
    parts = {part.source: part for part in robot.action_parts}
    spans = np.subtract(action.high, action.low)
    moved = [
        spans[parts[j].columns.start] * scale_of(robot.settings, robot.action_parts, parts[j]) for j in bounds.joints
    ]
    room = bounds.high - bounds.low
    # With no limits, a joint is taken to be in radians, unless its speed limit says otherwise.
    room = np.where(np.isinf(room) & (bounds.speed <= _FASTEST_JOINT), 2 * np.pi, room)
    if not len(wide := np.array(bounds.joints)[np.abs(moved / robot.units(bounds.joints).scale) > 3 * room]):
        return ""
    return (
        f"training moved {', '.join(wide)} far beyond the limits, or over three turns in radians; "
        "for other units, such as degrees, set per_joint scale"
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


def first_move(robot: RobotConfig, measured: np.ndarray, target: np.ndarray) -> Finding:
    """Both are waypoints."""
    if problem := robot.first_move_problem(measured, target):
        return Finding(FAIL, "first move", problem)
    moves = [f"{np.abs(target - measured)[: len(robot.settings.joints)].max():.3g}"] if robot.commands_joints else []
    for name in robot.commanded_poses:
        distance, angle = apart(*(row[robot.pose_columns(name)] for row in (measured, target)))
        moves.append(f"{distance:.3g} m and {angle:.3g} rad for {name}")
    return Finding(OK, "first move", f"at most {', and '.join(moves)} from where the robot is")


def latency(robot: RobotConfig, input_age: float, inference: float, engine: str) -> Finding:
    """For full pace, the next chunk must be computed, and arrive, while this one still runs."""
    period, total = robot.period / SECOND, input_age + inference + robot.settings.actuator_delay
    length = robot.spec.future_steps * period
    budget = min(max(length - robot.replan_steps * period, period), (length - period) / 2)
    text = (
        f"{1e3 * total:.0f} ms from stamp to command ({1e3 * inference:.0f} ms of it inference, on {engine}), "
        f"with a budget of {1e3 * budget:.0f} ms"
    )
    if total <= budget:
        return Finding(OK, "latency", text)
    cure = "try `sampler: ddim` with `steps: 10`, or a GPU" if inference > input_age else "find what delays the inputs"
    if inference > (timeout := robot.settings.inference_timeout):
        return Finding(FAIL, "latency", f"{text}; the node stops after inference_timeout ({timeout:g} s); {cure}")
    return Finding(WARN, "latency", f"{text}; the robot will slow down or rest to wait for each chunk; {cure}")


def pace(robot: RobotConfig, chunks: Sequence[np.ndarray]) -> Iterator[Finding]:
    """`chunks` have waypoints."""
    limits, rows, period = robot.limits, np.array(chunks, np.float64), robot.period / SECOND
    is_free = limits is None or np.isinf([limits.speed, limits.acceleration]).all()
    if (is_free and not robot.commanded_poses) or len(chunks[0]) < 2:
        return
    span = span_of(len(chunks[0]), period)
    warnings = [*_of_poses(robot, rows, span, span * period), *_of_joints(robot, rows, span, span * period)]
    yield from (Finding(WARN, "pace", text) for text in warnings)
    if not warnings:
        yield Finding(OK, "pace", "the chunks from this position keep within the speed and acceleration limits")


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
