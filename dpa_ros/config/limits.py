"""The limits on each column of a row of positions, and the checks of a first move and of tracking.

A joint has one column, in its own units. A pose has seven: three share the limits on its position's distance, and four
those on its rotation's angle. Only its box goes by axis.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpa_ros.config import rotations
from dpa_ros.config.pose_limits import PoseLimits
from dpa_ros.config.settings import ACCELERATION_PER_SPEED, JERK_PER_ACCELERATION, NodeSettings, PoseSettings
from dpa_ros.config.urdf import UrdfLimits, read_limits
from dpa_ros.errors import InputError

POSE_SIZE = 7
_SPAN_SECONDS = 0.1  # over less, noise would pass for speed
_HEADROOM = 1.25
_OF_PAIR = np.array([0, 0, 0, 1, 1, 1, 1])
_RATES, _DISTANCES = ("speed", "acceleration", "jerk"), ("first_move", "tracking_error", "tolerance")
_ARRAYS = ("low", "high", *_RATES, *_DISTANCES, "grips", "continuous", "open_loop")


@dataclass(frozen=True)
class Limits:
    joints: tuple[str, ...]  # each column's joint or pose
    ramp_time: float
    low: np.ndarray
    high: np.ndarray
    speed: np.ndarray
    acceleration: np.ndarray
    jerk: np.ndarray
    first_move: np.ndarray
    tracking_error: np.ndarray
    tolerance: np.ndarray
    grips: np.ndarray
    continuous: np.ndarray
    open_loop: np.ndarray  # sent as a velocity, with no position limits: its position is only the way that it has come
    poses: tuple[int, ...] = ()  # the first column of each

    @classmethod
    def from_settings(cls, settings: NodeSettings, velocities: Collection[str] = ()) -> Limits:
        """`velocities` are the joints that are sent as such."""
        bounded = [name for name, own in settings.per_joint.items() if np.isfinite([own.min, own.max]).all()]
        in_urdf = [name for name in settings.joints if name not in twist_joints(settings)]
        from_urdf = read_limits(settings.urdf, in_urdf, bounded) if settings.urdf else {}
        rows = []
        for name in settings.joints:
            own, urdf = settings.joint(name), from_urdf.get(name, UrdfLimits())
            low, high = max(own.min, urdf.low), min(own.max, urdf.high)
            if not low < high:
                raise InputError(f"the limits of {name!r} leave no room: {low:g} to {high:g}; mend its min and max")
            speed = min(own.max_speed or settings.max_speed, urdf.speed)
            acceleration = own.max_acceleration or settings.max_acceleration or ACCELERATION_PER_SPEED * speed
            jerk = own.max_jerk or settings.max_jerk or JERK_PER_ACCELERATION * acceleration
            first_move = own.max_first_move or (np.inf if own.grips else settings.max_first_move)
            tracking_error = own.max_tracking_error or (np.inf if own.grips else settings.max_tracking_error)
            continuous = own.continuous or urdf.continuous
            if open_loop := name in velocities and (low, high) == (-math.inf, math.inf):
                first_move, tracking_error, continuous = math.inf, math.inf, False
            distances = first_move, tracking_error, own.position_tolerance or settings.position_tolerance
            rows.append((low, high, speed, acceleration, jerk, *distances, own.grips, continuous, open_loop))
        columns: Any = map(np.array, zip(*rows, strict=True))
        return cls(settings.joints, settings.ramp_time, *columns)

    @classmethod
    def of_row(cls, joints: Limits | None, poses: Iterable[PoseLimits], ramp_time: float) -> Limits:
        """The joints' columns, and then each pose's."""
        parts = [] if joints is None else [joints]
        for pose in poses:
            free, never = np.full(POSE_SIZE, np.inf), np.zeros(POSE_SIZE, bool)
            box = np.append(pose.low, -free[3:]), np.append(pose.high, free[3:])
            pairs = pose.speed, pose.acceleration, free, pose.first_move, pose.tracking_error, pose.tolerance
            columns: Any = (*box, *(pair[_OF_PAIR] for pair in pairs), never, never, never)
            parts.append(cls((pose.name,) * POSE_SIZE, 0, *columns))
        names = sum((part.joints for part in parts), ())
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS}
        firsts = range(len(joints.joints) if joints else 0, len(names), POSE_SIZE)
        return cls(names, ramp_time, **arrays, poses=tuple(firsts))

    def select(self, columns: list[int]) -> Limits:
        arrays: dict[str, Any] = {name: getattr(self, name)[columns] for name in _ARRAYS}
        poses = tuple(index for index, column in enumerate(columns) if column in self.poses)
        return replace(self, joints=tuple(self.joints[column] for column in columns), poses=poses, **arrays)

    def size(self, changes: np.ndarray) -> np.ndarray:
        """For each column of small steps, or of their rates, what is held against its limit."""
        sizes = np.abs(changes)
        for place, turn in self._pose_columns:
            sizes[..., place] = rotations.length(changes[..., place])
            sizes[..., turn] = 2 * rotations.length(changes[..., turn])  # a quaternion turns half as fast
        return sizes

    def distance(self, position: np.ndarray, other: np.ndarray) -> np.ndarray:
        """For each column, the short way."""
        sizes = self.size(self.nearest_turn(position, other) - other)
        for _, turn in self._pose_columns:
            sizes[..., turn] = 4 * np.arcsin(np.minimum(sizes[..., turn] / 4, 1))
        return sizes

    def rates(self, position: np.ndarray, velocity: np.ndarray, acceleration: np.ndarray) -> np.ndarray:
        """Each column's speed, and the size of its acceleration. A quaternion is normalised at every instant."""
        changes = np.array([velocity, acceleration])
        sizes = self.size(changes)
        for _, turn in self._pose_columns:
            inverse = rotations.inverse(position[..., turn]) / rotations.length(position[..., turn]) ** 2
            first, second = rotations.multiply(changes[..., turn], inverse)
            sizes[..., turn] = 2 * rotations.length(np.array([first, second - 2 * first[..., 3:] * first])[..., :3])
        return sizes

    def normalised(self, position: np.ndarray) -> np.ndarray:
        """A point of a spline, as a controller takes it."""
        position = position.copy() if self.poses else position
        for _, turn in self._pose_columns:
            position[..., turn] = rotations.normalised(position[..., turn])
        return position

    def turns_towards(self, position: np.ndarray, near: np.ndarray) -> np.ndarray:
        """The whole turns that bring each continuous joint nearest to `near`."""
        if not self._wraps:
            return 0 * near
        return np.where(self.continuous, 2 * np.pi * np.round((near - position) / (2 * np.pi)), 0)

    def nearest_turn(self, position: np.ndarray, near: np.ndarray) -> np.ndarray:
        """Each continuous joint on the turn, and each quaternion with the sign, that is nearest to `near`."""
        position = position + self.turns_towards(position, near)
        for _, turn in self._pose_columns:
            position[..., turn] = rotations.same_sign(position[..., turn], near[..., turn])
        return position

    def unwrapped(self, rows: np.ndarray) -> np.ndarray:
        """Each row on the turn, and with the sign, that is nearest to the row before."""
        rows = np.where(self.continuous, np.unwrap(rows, axis=0), rows) if self._wraps else rows.copy()
        for _, turn in self._pose_columns:
            rows[:, turn] = rotations.continuous(rotations.normalised(rows[:, turn]))
        return rows

    def setting(self, column: int, name: str) -> str:
        """Such as `max_speed (1)`, as the config spells the limit `name` for that column."""
        value = getattr(self, name)[column]
        for _, turn in self._pose_columns:
            if turn.start - 3 <= column < turn.stop:
                return f"poses.{self.joints[column]}.max_{'angular_' * (column >= turn.start)}{name} ({value:g})"
        return f"max_{name} ({value:g})"

    def tracking_problem(self, errors: np.ndarray, margin: np.ndarray | float) -> str:
        """Names the column that is furthest beyond its `tracking_error` and a `margin`, or nothing."""
        excess = (errors - margin) / self.tracking_error
        if not excess[worst := int(excess.argmax())] > 1:
            return ""
        return self.not_following(worst, errors[worst])

    def not_following(self, column: int, error: float) -> str:
        name, is_joint = self.joints[column], column < (self.poses[0] if self.poses else len(self.joints))
        limit = self.setting(column, "tracking_error")
        return (
            f"{name} is not following: it is {error:.3g} from its command, with {limit}; "
            "check that nothing blocks it, and that its hardware and its controller are active"
            + f", or for a gripper set per_joint.{name}.grips"
            * is_joint
        )

    @cached_property
    def _wraps(self) -> bool:
        return bool(self.continuous.any())

    @cached_property
    def _pose_columns(self) -> list[tuple[slice, slice]]:
        return [(slice(first, first + 3), slice(first + 3, first + POSE_SIZE)) for first in self.poses]

    def first_move_problem(self, measured: np.ndarray, target: np.ndarray) -> str:
        """Why the robot must not start towards `target`, or nothing."""
        if (outside := np.abs(np.clip(measured, self.low, self.high) - measured) > self.first_move).any():
            first = int(np.argmax(outside))
            return (
                f"{self.joints[first]} is at {measured[first]:.3g}, far outside its limits of {self.low[first]:g} to "
                f"{self.high[first]:g}; bring it inside them, or mend its min and max, which are in the joints' units"
            )
        target = self.nearest_turn(target, measured)
        distance = np.abs(target - measured)
        worst = int(np.argmax(distance / self.first_move))
        if distance[worst] <= self.first_move[worst]:
            return ""
        name = self.joints[worst]
        return (
            f"the first action would move {name} from {measured[worst]:.3g} to {target[worst]:.3g}, further than "
            f"max_first_move ({self.first_move[worst]:g}); if the checkpoint uses other units, such as degrees, set "
            f"per_joint.{name}.scale, or else bring the robot to a starting position of the training data"
        )


def twist_joints(settings: NodeSettings) -> list[str]:
    """A base's axes, which have no position and are in no URDF."""
    return [joint for own in settings.controllers.values() if own.type == "twist" for joint in own.joints]


def start_positions(
    settings: NodeSettings, limits: Limits | None, poses: Mapping[str, PoseLimits]
) -> np.ndarray | None:
    """Where each episode starts, with NaN for whatever stays where it is. None if everything does."""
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
    return np.append(
        place, rotations.from_euler(np.array(own.start_rpy), "xyz") if _has(own.start_rpy) else [np.nan] * 4
    )


def _has(values: float | tuple[float, ...] | np.ndarray) -> bool:
    return bool(np.isfinite(values).any())


def span_of(rows: int, period: float) -> int:
    """The number of periods over which to take differences."""
    return max(min(round(_SPAN_SECONDS / period), (rows - 1) // 2), 1)


def speeds_and_accelerations(rows: np.ndarray, span: int, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """Of positions (..., rows, joints), where `span` rows take `seconds`."""
    speeds = (rows[..., span:, :] - rows[..., :-span, :]) / seconds
    return speeds, (speeds[..., span:, :] - speeds[..., :-span, :]) / seconds


def limit_for(peak: float) -> float:
    """With headroom, and rounded up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(_HEADROOM * peak)) - 1)
    return float(f"{math.ceil(_HEADROOM * peak / unit - 1e-3) * unit:g}")
