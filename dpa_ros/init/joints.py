"""The units, grippers and limits that `dpa init` proposes for demonstrated joints. A mere guess is left empty."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dpa_ros.config.limits import limit_for
from dpa_ros.config.settings import ACCELERATION_PER_SPEED
from dpa_ros.config.urdf import UrdfLimits, read_limits
from dpa_ros.errors import InputError
from dpa_ros.init.config_text import DECLARED, ConfigText
from dpa_ros.init.demonstrations import ActionStatistics, Demonstrations
from dpa_ros.spec import PolicySpec

logger = logging.getLogger(__name__)

_MOST_RADIANS = 1.1 * 2 * math.pi
_FASTEST_ARM = 10.0  # radians a second; more is a wrap or a glitch, which no limit should let through
_REACTION_SECONDS = 0.2  # for which a command runs on before it can brake
_SLACK = 0.1  # of a URDF's range, by which a calibration may differ from it
_TICK = 360 / 4095  # of a Feetech or Dynamixel encoder, in LeRobot's degrees
_GRIPPER = re.compile(r"grip|finger|jaw|claw", re.IGNORECASE)


class Unit(NamedTuple):
    name: str
    scale: float = math.nan
    ends: tuple[float, float] | None = None  # in place of a scale: its values at the ends of the joint's range


OWN = Unit("the joint's own units", 1.0)
DEGREES = Unit("degrees", 57.29578)
PERCENT = Unit("0 to 100 over its stroke", ends=(0, 100))
SIGNED_PERCENT = Unit("-100 to 100 over its range", ends=(-100, 100))
WHOLE_TURN = Unit("-100 to 100 over a whole turn", 31.83099)
# By a data set's `robot_type`, what LeRobot's class for it can record: for the arm's joints, and for a gripper.
_LEROBOT = {
    r"(bi_)?(so\d*|koch|omx)_follower|lekiwi(_client)?": ((DEGREES, SIGNED_PERCENT), PERCENT),
    r"(bi_)?(openarm|rebot_b601)_follower": ((DEGREES,), DEGREES),
    "hope_jr_arm": ((SIGNED_PERCENT,), PERCENT),
    "hope_jr_hand": ((PERCENT,), PERCENT),
}


def grippers(joints: Sequence[str]) -> list[str]:
    return [joint for joint in joints if _GRIPPER.search(joint)]


def write_per_joint(text: ConfigText, spec: PolicySpec, shown: Demonstrations, urdf: str) -> None:
    spans, statistics = _spans(spec, shown), shown.statistics
    gripping = grippers(list(spans))
    arm = [joint for joint in shown.joints if joint not in gripping] or list(shown.joints)
    steps = statistics.step[[shown.joints.index(joint) for joint in arm]] if statistics else np.empty(0)
    reach = float(np.abs([spans[joint] for joint in arm]).max())
    of_arm, of_gripper = _units(shown.robot_type, reach, steps[np.isfinite(steps)])
    ranges = dict(_ranges(urdf, list(spans))) if urdf else {}
    text.note("Units and limits of single joints: checkpoint value = joint value * scale + offset.")
    text.note("The data cannot show a joint's zero or direction, so check both. An empty scale is for you to fill in.")
    text.put("per_joint")
    for joint, span in spans.items():
        text.name(joint)
        if joint in gripping and joint in shown.joints:
            text.propose("grips", True, "by its name; it keeps its grip through a stop", 2)
        units, limits = of_gripper if joint in gripping else of_arm, ranges.get(joint)
        if limits and not units and joint in gripping and _fits(span, 1, 0, limits):
            units = (OWN,)
        if not units:
            seen = f"It went from {span[0]:.3g} to {span[1]:.3g}. " if np.isfinite(span).all() else ""
            text.note(f"{seen}Use 1 for radians or metres, {DEGREES.scale} for degrees, or map a motor's ticks.", 2)
        column = shown.joints.index(joint) if joint in shown.joints else None
        if units == (SIGNED_PERCENT,):
            units = _percentages(joint, statistics.step[column] if statistics and column is not None else math.nan)
        for unit in units:
            if unit.ends and not (limits and math.isfinite(limits.high - limits.low)):
                text.note(f"For {unit.name}, run `dpa init` with a --urdf that has this joint's range.", 2)
                continue
            values = _conversion(unit, limits)
            fits = not limits or _fits(span, values["scale"], values.get("offset", 0), limits)
            reasons = dict.fromkeys(values, unit.name)
            if statistics and column is not None:
                for name, limit, reason in _limits(statistics, column, values["scale"], is_gripper=joint in gripping):
                    values[name], reasons[name] = limit, reason
            if len(units) == 1 and fits:
                for name, value in values.items():
                    text.propose(name, value, reasons[name], 2)
                break
            listed = ", ".join(f"{name}: {value}" for name, value in values.items())
            text.note(f"For {unit.name}{', which leaves the range in the URDF' * (not fits)}: {listed}", 2)
        else:
            text.put("scale", depth=2)
    for column, name in enumerate(shown.base, len(shown.joints)):
        scale = DEGREES.scale if name == "theta" else 1.0
        text.name(name)
        text.propose("scale", scale, "degrees a second" if name == "theta" else "metres a second", 2)
        if statistics and (speed := max(-statistics.low[column], statistics.high[column]) / scale) > 0:
            text.propose("max_speed", limit_for(speed), f"the demonstrations reach {speed:.2g}", 2)


def _units(robot_type: str, reach: float, steps: np.ndarray) -> tuple[tuple[Unit, ...], tuple[Unit, ...]]:
    """Those that the arm's joints may be in, and a gripper. `steps` are between the values of the arm's encoders."""
    if reach <= _MOST_RADIANS:  # a simulator's data may name a LeRobot robot and still be in radians
        return (OWN,), ()
    if not reach <= _MOST_RADIANS * DEGREES.scale:
        return (), ()
    arm, gripper = next(
        ((arm, (gripper,)) for name, (arm, gripper) in _LEROBOT.items() if re.fullmatch(name, robot_type)),
        ((DEGREES, SIGNED_PERCENT), ()),
    )
    if len(arm) == 1:
        return arm, gripper
    # LeRobot clips percentages at 100, and stretches each joint's ticks over them by its own calibration.
    is_tick = np.isclose(steps, _TICK, rtol=1e-3)
    if reach > 100 or (len(steps) > 1 and is_tick.all()):
        return (DEGREES,), gripper
    if gripper and (reach == 100 or (len(steps) > 1 and not is_tick.any())):
        return (SIGNED_PERCENT,), gripper
    return arm, gripper


def _percentages(joint: str, step: float) -> tuple[Unit, ...]:
    """LeRobot may calibrate a joint over all 4095 ticks, whatever its stops. The step between its values shows that."""
    if math.isclose(step, 200 / 4095, rel_tol=1e-3):
        return (WHOLE_TURN,)
    return (SIGNED_PERCENT, WHOLE_TURN) if math.isnan(step) and joint.endswith("wrist_roll") else (SIGNED_PERCENT,)


def _conversion(unit: Unit, limits: UrdfLimits | None) -> dict[str, float]:
    if unit.ends is None or limits is None:
        return {"scale": unit.scale}
    scale = (unit.ends[1] - unit.ends[0]) / (limits.high - limits.low)
    return {"scale": round(scale, 5), "offset": round(unit.ends[0] - scale * limits.low, 4) + 0.0}


def _fits(span: np.ndarray, scale: float, offset: float, limits: UrdfLimits) -> bool:
    (low, high), slack = (span - offset) / scale, _SLACK * (limits.high - limits.low)
    return bool(limits.low - slack <= low and high <= limits.high + slack)


def _spans(spec: PolicySpec, shown: Demonstrations) -> dict[str, np.ndarray]:
    """The lowest and highest value of each commanded or observed joint. NaN if nothing tells."""
    spans: dict[str, np.ndarray] = {}
    vectors = [(shown.joints_of(item.name), item) for item in spec.vectors]
    for joints, own in ((shown.joints, shown.statistics or spec.action), *vectors):
        ends = np.full((len(joints), 2), np.nan) if own.low is None else np.array([own.low, own.high]).T
        spans |= {joint: span for joint, span in zip(joints, ends, strict=False) if joint not in spans}
    return spans


def _ranges(urdf: str, joints: Sequence[str]) -> Iterator[tuple[str, UrdfLimits]]:
    """A robot often has other names for its joints than its data set, and the user then changes them."""
    for joint in joints:
        try:
            yield joint, read_limits(urdf, [joint])[joint]
        except InputError as error:
            logger.warning("Taking no range for %r, since %s", joint, error)


def _limits(
    statistics: ActionStatistics, column: int, scale: float, *, is_gripper: bool
) -> Iterator[tuple[str, float, str]]:
    """Only where the common ones are too tight. Tighter ones would make a policy's noise slow the whole arm."""
    speeds, accelerations = statistics.speed[:, column] / scale, statistics.acceleration[:, column] / scale
    if not (is_sound := (speeds <= _FASTEST_ARM) | is_gripper).any():
        return
    but = "" if is_sound.all() else f", but for leaps in {(~is_sound).sum()} of the episodes"
    speed, acceleration = speeds[is_sound].max(), accelerations[is_sound].max()
    limit = DECLARED["max_speed"].default
    if speed and limit_for(speed) > limit:
        yield "max_speed", (limit := limit_for(speed)), f"the demonstrations reach {speed:.2g}{but}"
    braking = ACCELERATION_PER_SPEED * limit
    if acceleration and limit_for(acceleration) > braking:
        braking = limit_for(acceleration)
        yield "max_acceleration", braking, f"the demonstrations reach {acceleration:.3g}{but}"
    # The median, since an episode may start with the leader arm far from the follower.
    lead = np.median(statistics.lead[is_sound, column]) / scale
    needed = lead + _REACTION_SECONDS * speed + speed**2 / (1.4 * braking)
    if not is_gripper and needed > DECLARED["max_tracking_error"].default:
        yield "max_tracking_error", math.ceil(20 * needed) / 20, f"commands led by {lead:.2g}, plus room to brake"
