"""The limits on motion, and the checks of a first move and of tracking. All in the joints' units."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpa_ros.config.settings import ACCELERATION_PER_SPEED, JERK_PER_ACCELERATION, NodeSettings
from dpa_ros.config.urdf import UrdfLimits, read_limits
from dpa_ros.errors import InputError


@dataclass(frozen=True)
class Limits:
    joints: tuple[str, ...]
    ramp_time: float
    low: np.ndarray
    high: np.ndarray
    speed: np.ndarray
    acceleration: np.ndarray
    jerk: np.ndarray
    first_move: np.ndarray
    tracking_error: np.ndarray
    grips: np.ndarray
    continuous: np.ndarray

    @classmethod
    def from_settings(cls, settings: NodeSettings) -> Limits:
        bounded = [name for name, own in settings.per_joint.items() if np.isfinite([own.min, own.max]).all()]
        from_urdf = read_limits(settings.urdf, settings.joints, bounded) if settings.urdf else {}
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
            rows.append((low, high, speed, acceleration, jerk, first_move, tracking_error, own.grips, continuous))
        columns: Any = map(np.array, zip(*rows, strict=True))
        return cls(settings.joints, settings.ramp_time, *columns)

    def select(self, columns: list[int]) -> Limits:
        arrays: dict[str, Any] = {
            name: value[columns] for name, value in asdict(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, joints=tuple(self.joints[column] for column in columns), **arrays)

    @cached_property
    def noticeable(self) -> np.ndarray:
        """A distance that is more than noise, sag and friction: 0.05 with the defaults, and more in larger units."""
        by_speed = np.maximum(self.speed / 20, 0.05)
        return np.minimum.reduce(
            [by_speed, self.first_move / 10, (self.high - self.low) / 4, np.full_like(by_speed, 1e9)]
        )

    @property
    def subject(self) -> str:
        return ", ".join(self.joints)

    def distance(self, position: np.ndarray, other: np.ndarray) -> np.ndarray:
        """For each column, to hold against its limits."""
        return np.abs(position - other)

    def rates(self, position: np.ndarray, velocity: np.ndarray, acceleration: np.ndarray) -> np.ndarray:
        """Each column's speed, and the size of its acceleration."""
        return np.abs([velocity, acceleration])

    def normalised(self, position: np.ndarray) -> np.ndarray:
        """A point of a curve, as a controller takes it."""
        return position

    def leashed(self, rows: np.ndarray, first: np.ndarray) -> np.ndarray:
        """No further from `first` than is noticeable. Beside other joints, which can show motion, a grip is free."""
        leash = np.where(self.grips & ~self.grips.all(), np.inf, self.noticeable)
        return np.clip(rows + self.turns_towards(rows[0], first), first - leash, first + leash)

    def turns_towards(self, position: np.ndarray, near: np.ndarray) -> np.ndarray:
        """The whole turns that bring each continuous joint nearest to `near`."""
        if not self._wraps:
            return 0 * near
        return np.where(self.continuous, 2 * np.pi * np.round((near - position) / (2 * np.pi)), 0)

    def nearest_turn(self, position: np.ndarray, near: np.ndarray) -> np.ndarray:
        return position + self.turns_towards(position, near) if self._wraps else position

    def unwrapped(self, rows: np.ndarray) -> np.ndarray:
        """Each row of a continuous joint on the turn nearest to the row before."""
        return np.where(self.continuous, np.unwrap(rows, axis=0), rows) if self._wraps else rows

    @cached_property
    def _wraps(self) -> bool:
        return bool(self.continuous.any())

    def tracking_problem(self, measured: np.ndarray, commanded: np.ndarray) -> str:
        """Names the first joint that is too far from its command, or nothing."""
        measured = self.nearest_turn(measured, commanded)
        astray = np.abs(commanded - measured) > self.tracking_error
        if not astray.any():
            return ""
        first = int(np.argmax(astray))
        return (
            f"{self.joints[first]} is not following: it is at {measured[first]:.3g} and commanded to "
            f"{commanded[first]:.3g}, beyond max_tracking_error ({self.tracking_error[first]:g}); "
            "check that its controller is active and that nothing blocks it, "
            f"or for a gripper set per_joint.{self.joints[first]}.grips"
        )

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
            f"per_joint.{name}.scale, or else bring the robot to a starting pose of the training data"
        )
