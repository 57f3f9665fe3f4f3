"""What a policy's training data tells of its robot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from dpa_ros.config.demand import span_of, speeds_and_accelerations

_POSITION = ".pos"
_QUANTITIES = {"pos": "", "vel": ".velocity", "effort": ".effort", "torque": ".effort"}


@dataclass(frozen=True)
class Motion:
    """Of the actions, in the checkpoint's units. Each is (episodes, action_dim)."""

    reach: np.ndarray  # the furthest from zero
    speed: np.ndarray
    acceleration: np.ndarray

    @classmethod
    def of(cls, episodes: Iterable[np.ndarray], rate: float) -> Motion:
        peaks = []
        for actions in episodes:
            span = span_of(len(actions), 1 / rate)
            sizes = map(np.abs, (actions, *speeds_and_accelerations(actions.astype(float), span, span / rate)))
            peaks.append([size.max(0, initial=0, where=np.isfinite(size)) for size in sizes])
        return cls(*np.swapaxes(peaks, 0, 1))


@dataclass(frozen=True)
class Demonstrations:
    place: str
    rate: float
    action_names: tuple[str, ...]  # empty if the data set has none
    input_names: Mapping[str, tuple[str, ...]]  # likewise, for each of the checkpoint's vectors
    motion: Motion | None = None

    @property
    def joints(self) -> tuple[str, ...]:
        """Empty unless every action is a joint's position."""
        return _as_joints(self.action_names)

    def joints_of(self, vector: str) -> tuple[str, ...]:
        return _as_joints(self.input_names[vector])

    def parts_of(self, vector: str) -> tuple[str, ...]:
        """Empty unless every value is a position, velocity or effort of one of `joints`."""
        split = [name.rpartition(".") for name in self.input_names[vector]]
        if all(joint in self.joints and quantity in _QUANTITIES for joint, _, quantity in split):
            return tuple(joint + _QUANTITIES[quantity] for joint, _, quantity in split)
        return ()


def _as_joints(names: tuple[str, ...]) -> tuple[str, ...]:
    joints = tuple(name.removesuffix(_POSITION) for name in names if name.endswith(_POSITION))
    return joints if all(joints) and len(set(joints)) == len(names) else ()
