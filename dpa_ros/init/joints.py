"""The units, grippers and limits that `dpa init` proposes for demonstrated joints. None of them is known for sure."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from dpa_ros.config.demand import limit_for
from dpa_ros.config.settings import ACCELERATION_PER_SPEED
from dpa_ros.init.config_text import DECLARED, ConfigText
from dpa_ros.init.demonstrations import Demonstrations, Motion
from dpa_ros.spec import ActionSpec, PolicySpec, VectorInput

DEGREES = 57.29578
_MOST_RADIANS = 1.1 * 2 * math.pi
_FASTEST_ARM = 10.0  # radians a second; more is a wrap or a glitch, which no limit should let through
_GRIPPER = re.compile(r"grip|finger|jaw|claw", re.IGNORECASE)


def grippers(joints: Sequence[str]) -> list[str]:
    return [joint for joint in joints if _GRIPPER.search(joint)]


def write_per_joint(text: ConfigText, spec: PolicySpec, shown: Demonstrations) -> None:
    reach = _reaches(spec, shown)
    joints, gripping = list(reach), grippers(list(reach))
    furthest = float(np.max([reach[joint] for joint in joints if joint not in gripping] or list(reach.values())))
    unit = 1.0 if furthest <= _MOST_RADIANS else DEGREES if furthest <= _MOST_RADIANS * DEGREES else None
    text.note("Units and limits of single joints: checkpoint value = joint value * scale + offset.")
    text.note("A joint's own limit takes the place of the common one below. For a slow first run, set `speed`.")
    text.note(_reason_for(unit, furthest))
    if unit and shown.motion is None:
        text.note("The episodes were not read, so no speed limit is proposed.")
    text.put("per_joint")
    for joint in joints:
        text.name(joint)
        scale = unit
        if joint in gripping:
            if joint in shown.joints:
                text.propose("grips", True, "by its name; it keeps its grip through a stop", 2)
            scale = 1.0 if reach[joint] <= _MOST_RADIANS else DEGREES if unit == DEGREES else None
            if _MOST_RADIANS < reach[joint] <= 100:
                text.note("It may be in percent of its stroke. Then scale is 100 / stroke, and offset makes shut 0.", 2)
        if scale is None:
            text.put("scale", depth=2)
            continue
        text.propose("scale", scale, "degrees" if scale == DEGREES else "the joint's own units", 2)
        if shown.motion and joint in shown.joints:
            _write_limits(text, shown.motion, shown.joints.index(joint), scale, is_gripper=joint in gripping)


def _reaches(spec: PolicySpec, shown: Demonstrations) -> dict[str, float]:
    """How far from zero each commanded or observed joint went. NaN if nothing tells."""

    def in_training(own: ActionSpec | VectorInput, unknown: float) -> np.ndarray:
        return np.full(own.size, unknown) if own.low is None else np.abs(np.array([own.low, own.high])).max(0)

    commanded = shown.motion.reach.max(0) if shown.motion else in_training(spec.action, math.nan)
    reach = dict(zip(shown.joints, commanded.tolist(), strict=True))
    for item in spec.vectors:
        for joint, observed in zip(shown.joints_of(item.name), in_training(item, commanded.max()), strict=False):
            reach.setdefault(joint, float(observed))
    return reach


def _reason_for(unit: float | None, furthest: float) -> str:
    if math.isnan(furthest):
        return f"The data's range is unknown, so set each scale: 1 for radians, {DEGREES} for degrees."
    seen = f"The data goes as far as {furthest:.3g}"
    if unit is None:
        return f"{seen}, too far for degrees. It may be in a motor's ticks: set each scale and offset, then the limits."
    if unit == 1:
        return f"{seen}, which suggests radians."
    doubt = " LeRobot can also record -100 to 100 over a joint's calibrated range, which needs another scale."
    return f"{seen}, which suggests degrees.{doubt * (furthest <= 100)} Check each joint's zero and direction too."


def _write_limits(text: ConfigText, motion: Motion, column: int, scale: float, *, is_gripper: bool) -> None:
    """Only where the common ones are too tight. Tighter ones would make a policy's noise slow the whole arm."""
    speeds, accelerations = motion.speed[:, column] / scale, motion.acceleration[:, column] / scale
    is_sound = (speeds <= _FASTEST_ARM) | is_gripper
    if leaps := int((~is_sound).sum()):
        text.note(f"It leaps at up to {speeds.max():.3g} a second in {leaps} of the episodes, which are left out.", 2)
    if not is_sound.any():
        return
    speed, acceleration = speeds[is_sound].max(), accelerations[is_sound].max()
    limit = DECLARED["max_speed"].default
    if speed and limit_for(speed) > limit:
        limit = limit_for(speed)
        text.propose("max_speed", limit, f"the demonstrations reach {speed:.2g}", 2)
    else:
        text.note(f"The demonstrations reach {speed:.2g} a second, within the common max_speed.", 2)
    if acceleration and limit_for(acceleration) > ACCELERATION_PER_SPEED * limit:
        text.propose("max_acceleration", limit_for(acceleration), f"the demonstrations reach {acceleration:.3g}", 2)
