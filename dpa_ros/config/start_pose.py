"""Where each episode starts, if the config says."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.config.pose_limits import PoseLimits
from dpa_ros.config.rotations import from_euler
from dpa_ros.config.settings import NodeSettings, PoseSettings
from dpa_ros.errors import InputError


def start_pose(settings: NodeSettings, limits: Limits | None, poses: Mapping[str, PoseLimits]) -> np.ndarray | None:
    """As a row of targets, with NaN for whatever stays where it is. None if everything does."""
    joints = () if limits is None else limits.joints
    idle = [f"per_joint.{name}" for name, own in settings.per_joint.items() if name not in joints and _has(own.start)]
    idle += [
        f"poses.{name}"
        for name, own in settings.poses.items()
        if name not in poses and _has(own.start_xyz + own.start_rpy)
    ]
    if idle:
        raise InputError(f"{idle[0]} has a start, but this node does not command it; remove the start")
    places = np.array([settings.joint(name).start for name in joints])
    if limits is not None:
        for name, place, low, high, speed in zip(joints, places, limits.low, limits.high, limits.speed, strict=True):
            if _has(place) and not low <= place <= high:
                raise InputError(f"per_joint.{name}.start is {place:g}, outside its limits of {low:g} to {high:g}")
            if _has(place) and np.isinf(speed):
                raise InputError(f"per_joint.{name}.start would be a leap with no speed limit; set max_speed")
    row = np.concatenate([places, *(_pose(settings.poses[name], own) for name, own in poses.items())])
    return np.where(np.isfinite(row), row, np.nan) if _has(row) else None


def _pose(own: PoseSettings, limits: PoseLimits) -> np.ndarray:
    where, place = f"poses.{limits.name}", np.array(own.start_xyz)
    for name, values in (("start_xyz", own.start_xyz), ("start_rpy", own.start_rpy)):
        if _has(values) and not np.isfinite(values).all():
            raise InputError(f"{where}.{name} needs three finite numbers, or else .inf for all three")
    if _has(own.start_rpy) and np.abs(own.start_rpy).max() > 2 * np.pi:
        raise InputError(f"{where}.start_rpy is in radians, and is over a whole turn; convert it")
    if _has(place) and not ((limits.low <= place) & (place <= limits.high)).all():
        raise InputError(f"{where}.start_xyz is outside the box; move it inside, or mend {where}.min and max")
    return np.append(place, from_euler(np.array(own.start_rpy), "xyz") if _has(own.start_rpy) else [np.nan] * 4)


def _has(values: float | tuple[float, ...] | np.ndarray) -> bool:
    return bool(np.isfinite(values).any())
