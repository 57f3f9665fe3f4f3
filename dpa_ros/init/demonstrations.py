"""What a policy's training data tells of its robot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from dpa_ros.config.limits import span_of, speeds_and_accelerations

_QUANTITIES = {"pos": "", "vel": ".velocity", "effort": ".effort", "torque": ".effort"}
BASE = ("x", "y", "theta")  # LeKiwi's actions end in their velocities, in m/s and degrees a second
_LEAST_VALUES = 30  # for a step between them to mean anything


@dataclass(frozen=True)
class ActionStatistics:
    """In the checkpoint's units, with a column for each of an action's values."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray  # between the values of an encoder; NaN if they lie on no grid
    speed: np.ndarray  # the highest, with a row for each episode
    acceleration: np.ndarray
    lead: np.ndarray  # of an action over the reading of its name, likewise; 0 if there is none

    @classmethod
    def of(cls, episodes: Iterable[tuple[np.ndarray, np.ndarray]], rate: float) -> ActionStatistics:
        """Each episode is its actions, and the readings that go with them."""
        rows = []
        for actions, readings in episodes:
            span, is_sound = span_of(len(actions), 1 / rate), np.isfinite(actions)
            rates = map(
                np.abs, (*speeds_and_accelerations(actions.astype(float), span, span / rate), actions - readings)
            )
            peaks = [size.max(0, initial=0, where=np.isfinite(size)) for size in rates]
            ends = actions.min(0, initial=np.inf, where=is_sound), actions.max(0, initial=-np.inf, where=is_sound)
            rows.append([*ends, list(map(_step, actions.T)), *peaks])
        low, high, step, *highest = np.swapaxes(np.array(rows, float), 0, 1)
        return cls(low.min(0), high.max(0), np.fmin.reduce(step), *highest)


@dataclass(frozen=True)
class Demonstrations:
    place: str
    rate: float
    robot_type: str
    action_names: tuple[str, ...]  # empty if the data set has none
    input_names: Mapping[str, tuple[str, ...]]  # likewise, for each of the checkpoint's vectors
    statistics: ActionStatistics | None = None
    tasks: tuple[str, ...] = ()
    stale_cameras: tuple[str, ...] = ()  # those that the checkpoint lists at another size than the data has

    @property
    def base(self) -> tuple[str, ...]:
        return BASE if self.action_names[-len(BASE) :] == tuple(f"{name}.vel" for name in BASE) else ()

    @property
    def joints(self) -> tuple[str, ...]:
        """Empty unless every action but the base's is a joint's position."""
        return _as_joints(self.action_names[: len(self.action_names) - len(self.base)])

    def joints_of(self, vector: str) -> tuple[str, ...]:
        return _as_joints(self.input_names[vector])

    def parts_of(self, vector: str) -> tuple[str, ...]:
        """Empty unless every value is a position, velocity or effort of one of `joints` or the base."""
        split = [name.rpartition(".") for name in self.input_names[vector]]
        if all(joint in self.joints + self.base and quantity in _QUANTITIES for joint, _, quantity in split):
            return tuple(joint + _QUANTITIES[quantity] for joint, _, quantity in split)
        return ()


def _as_joints(names: tuple[str, ...]) -> tuple[str, ...]:
    joints = tuple(name.removesuffix(".pos") for name in names if name.endswith(".pos"))
    return joints if all(joints) and len(set(joints)) == len(names) else ()


def _step(values: np.ndarray) -> float:
    gaps = np.diff(np.unique(values[np.isfinite(values)]).astype(float))
    if len(gaps) < _LEAST_VALUES:
        return np.nan
    counts = gaps / gaps.min()
    is_grid = counts.max() < 100 and (np.abs(counts - counts.round()) < 0.05).all()
    return gaps.sum() / counts.round().sum() if is_grid and counts.max() > 1.5 else np.nan  # or a scripted ramp
