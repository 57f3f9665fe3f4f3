"""A series for each source that a robot's config names, and the times that they all cover."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dpa_ros.config.limits import POSE_SIZE
from dpa_ros.config.parts import POSITION, Kind, Part
from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe.pose_series import PoseSeries
from dpa_ros.observe.series import Series, StampRules
from dpa_ros.util.clock import SECOND, nanoseconds

SLOWEST_PACE = 0.05  # for which enough is kept to take an observation's steps in the plan's time, up to a second's more


class Sources:
    def __init__(self, robot: RobotConfig) -> None:
        settings, spec = robot.settings, robot.spec
        timeout = nanoseconds(settings.input_timeout)
        groups: tuple[Mapping[str, Any], ...] = (robot.inputs, settings.poses, settings.wrenches, settings.arrays)
        delay = nanoseconds(max(source.delay for group in groups for source in group.values()))
        self.max_spread = min(timeout, SECOND)  # between the sources' lags
        self.windows = {item.name: (spec.steps_of(item), round(item.spacing * robot.period)) for item in spec.inputs}
        self._window = window = max((steps - 1) * stride for steps, stride in self.windows.values())
        span = window + min(round(window / SLOWEST_PACE), SECOND) + self.max_spread + delay
        self.rules = rules = StampRules(timeout, nanoseconds(settings.max_clock_skew), settings.use_sim_time, span)

        def stamped(kind: str, name: str, own: Any, setting: str, spacing: int = 0) -> Series:
            label, by_arrival, delay = f"{own.topic} ({kind} {name})", own.stamp == "arrival", nanoseconds(own.delay)
            return Series(label, rules, setting=setting, by_arrival=by_arrival, delay=delay, spacing=spacing)

        def of_input(name: str, spacing: int = 0) -> Series:
            return stamped("input", name, robot.inputs[name], f"inputs.{name}", spacing)

        def of_wrench(name: str) -> Series:
            return stamped("wrench", name, settings.wrenches[name], f"wrenches.{name}")

        def of_array(name: str) -> Series:
            own = settings.arrays[name]
            return Series(f"{own.topic} (array {name})", rules, by_arrival=True, delay=nanoseconds(own.delay))

        parts = [part for parts in robot.input_parts.values() for part in parts]
        placed = {part.source for part in parts if part.quantity == POSITION}
        moved = [name for name in settings.joints if robot.commands_joints]
        placed |= set(moved) - robot.open_loop_joints
        # Thinning bounds the memory that a fast camera takes, and moves a frame by a small part of a period at most.
        self.cameras = {
            item.name: of_input(item.name, min(robot.period, self.windows[item.name][1]) // 10) for item in spec.cameras
        }
        self.arrays = {item.name: of_input(item.name) for item in spec.vectors if robot.inputs[item.name].topic}
        self.joints = {name: _of_joint(robot, rules, name, POSITION) for name in robot.read_joints if name in placed}
        self.poses = {name: PoseSeries(name, settings.poses[name], rules) for name in robot.read_poses}
        self.wrenches = {part.source: of_wrench(part.source) for part in parts if part.kind is Kind.WRENCH}
        self.part_arrays = {part.source: of_array(part.source) for part in parts if part.kind is Kind.ARRAY}
        self.rates = {
            (part.source, part.quantity): _of_joint(robot, rules, part.source, part.quantity)
            for part in parts
            if part.kind is Kind.JOINT and part.quantity != POSITION
        }
        by_topic = (self.cameras, self.arrays, self.poses, self.wrenches, self.part_arrays)
        self.topic_series = [series for group in by_topic for series in group.values()]  # all but the joints'
        self.series = [*self.topic_series, *self.joints.values(), *self.rates.values()]
        self._moved_joints = [self.joints[name] for name in moved if name not in robot.open_loop_joints]
        self._is_read = ~robot.row_limits.open_loop if robot.action_parts else np.zeros(0, bool)
        self._moved_poses = [self.poses[name] for name in robot.commanded_poses]

    def of_part(self, part: Part) -> Series:
        """For any part but a pose's."""
        if part.kind is Kind.JOINT:
            return self.rates.get((part.source, part.quantity)) or self.joints[part.source]
        return (self.wrenches if part.kind is Kind.WRENCH else self.part_arrays)[part.source]

    def awaits_joints(self) -> bool:
        """Whether the next joint state, pose or wrench could complete an observation, or is stamped as it comes."""
        frames = [series.stamps[-1] for series in self.cameras.values() if series.stamps]
        states = (*self.joints.values(), *self.rates.values(), *self.poses.values(), *self.wrenches.values())
        return not frames or any(s.by_arrival or not s.stamps or s.stamps[-1] < max(frames) for s in states)

    def first_stamp(self) -> int:
        return max(series.stamps[0] for series in self.series)

    def newest_stamp(self) -> int | None:
        """The latest frame that every other source has reached, so that none is extrapolated."""
        if not all(series.stamps for series in self.series):
            return None
        reached = min(series.stamps[-1] for series in self.series)
        frames = [series.newest_until(reached) for series in self.cameras.values()] or [reached]
        stamp = max((stamp for stamp in frames if stamp is not None), default=None)
        return stamp if stamp is not None and stamp >= self.first_stamp() else None

    def coming_stamps(self, newest: int) -> list[int]:
        """When frames are expected after `newest`, as far ahead as an observation could still reach back to it."""
        cameras = [(own.stamps[-1], own.interval) for own in self.cameras.values() if own.interval]
        stamps = (stamp for last, step in cameras for stamp in range(last, newest + self._window + step, step))
        return sorted({stamp for stamp in stamps if stamp > newest})

    def positions(self, earlier: int = 0) -> np.ndarray:
        """The newest readings, or those so much `earlier`: each commanded joint, then each pose. NaN for none."""

        def read(series: Series, missing: Any) -> Any:
            if not series.values:
                return missing
            return series.interpolated(series.stamps[-1] - earlier) if earlier else series.values[-1]

        poses = (read(series, [math.nan] * POSE_SIZE) for series in self._moved_poses)
        return self._row([read(series, math.nan) for series in self._moved_joints], poses)

    def positions_stamp(self) -> int:
        """Of the oldest of the newest `positions`."""
        return min(
            (series.stamps[-1] for series in (*self._moved_joints, *self._moved_poses) if series.stamps), default=0
        )

    def positions_at(self, stamp: int) -> np.ndarray:
        joints = [series.interpolated(stamp) for series in self._moved_joints]
        return self._row(joints, (series.interpolated(stamp) for series in self._moved_poses))

    def _row(self, joints: list[float], poses: Iterable[Any]) -> np.ndarray:
        """A joint that is driven in open loop is at 0, from where each motion counts its way."""
        row = np.zeros(len(self._is_read))
        row[self._is_read] = np.concatenate([joints, *poses])
        return row

    @property
    def clock_lead(self) -> int:
        """The least by which the robot's clock is ahead of this node's, as its joints' stamps show."""
        return max([0, *(-series.lag for series in self._moved_joints)])

    def slowest(self) -> str:
        """The source that an observation waits for."""
        return min(self.series, key=lambda series: series.stamps[-1:]).label


def _of_joint(robot: RobotConfig, rules: StampRules, name: str, quantity: str) -> Series:
    fed = [input_name for input_name, parts in robot.input_parts.items() if any(part.source == name for part in parts)]
    label = name if quantity == POSITION else f"{name}.{quantity}"
    return Series(
        f"{' or '.join(robot.settings.joint_state_topics)} (joint {label})",
        rules,
        setting=f"inputs.{fed[0]}" if fed else "",
        by_arrival=any(robot.inputs[input_name].stamp == "arrival" for input_name in fed),
        continuous=quantity == POSITION and name in robot.continuous_joints,
    )
