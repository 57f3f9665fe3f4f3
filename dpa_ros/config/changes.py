"""What may change while a checkpoint is loaded, and what a second checkpoint must share with the first."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple

import numpy as np

from dpa_ros.config.fields import parse
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import InputError
from dpa_ros.spec import PolicySpec

_LIVE = re.compile(
    r"shadow|speed|task|skill|skills\..+|episode_duration|ramp_time"
    r"|max_(speed|acceleration|jerk|first_move|tracking_error)"
    r"|(per_joint|poses)\..+\.(min|max|max_\w+|start|start_\w+)"
)


def check_live(names: Iterable[str]) -> None:
    for name in names:
        if not _LIVE.fullmatch(name):
            raise InputError(
                f"deactivate and clean up the node before changing {name}; only the limits, the start positions, "
                "speed, task, shadow, episode_duration and the skills can change while it is loaded"
            )


def capped_speeds(values: Mapping[str, object]) -> dict[str, object]:
    """Each joint's own `max_speed` among flat `values`, lowered to the common one."""
    settings = parse(NodeSettings, values)
    own = {name: joint.max_speed for name, joint in settings.per_joint.items() if joint.max_speed}
    return {f"per_joint.{name}.max_speed": min(speed, settings.max_speed) for name, speed in own.items()}


def check_change(old: RobotConfig, new: RobotConfig) -> None:
    """Raises `InputError` unless `new` can take over from `old`."""
    check_shared(old.spec, new.spec)
    if old.settings.joints != new.settings.joints or old.period != new.period:
        raise InputError("that describes another robot; deactivate and clean up the node first")
    if old.limits is None or new.limits is None:
        return
    if changed := sorted(old.open_loop_joints ^ new.open_loop_joints):
        raise InputError(f"{changed[0]} cannot gain or lose its position limits while loaded; clean up the node first")
    was, now = (np.isfinite([own.speed, own.acceleration, own.jerk]) for own in (old.limits, new.limits))
    if (was & ~now).any() or old.is_limited != new.is_limited:
        raise InputError("the limits on speed cannot be switched on or off while loaded; deactivate and clean up first")


def check_shared(first: PolicySpec, second: PolicySpec) -> None:
    """Both are fed from one observation buffer, and drive the same joints."""
    ours, theirs = _inputs(first), _inputs(second)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"skills must take the same inputs, but {name!r} is {theirs.get(name, 'missing')} in this one "
                f"and {ours.get(name, 'missing')} in `checkpoint`"
            )
    if first.action_dim != second.action_dim:
        raise InputError(f"its actions have {second.action_dim} values, and those of `checkpoint` {first.action_dim}")


def needs_rest(old: RobotConfig, new: RobotConfig) -> bool:
    """Whether a spline that was made for `old` cannot be continued for `new`."""
    if old.settings.shadow != new.settings.shadow or old.settings.ramp_time != new.settings.ramp_time:
        return True
    return not all(map(np.array_equal, _limits(old), _limits(new)))


def _inputs(spec: PolicySpec) -> dict[str, str]:
    return {item.name: f"{spec.input_shape(item)} at a spacing of {item.spacing:g}" for item in spec.inputs}


def _limits(robot: RobotConfig) -> list[np.ndarray]:
    return [value for own in (robot.limits, *robot.pose_limits.values()) if own for value in astuple(own)]
