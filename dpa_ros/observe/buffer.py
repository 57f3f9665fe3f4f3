"""Everything that the robot has said lately: it takes each message, and says why an input cannot be relied on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from dpa_ros.config.fields import suggestion
from dpa_ros.config.pose_limits import PoseLimits
from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe.disagreement import Disagreement
from dpa_ros.observe.images import Frame, MalformedError
from dpa_ros.observe.jumps import JumpFilter
from dpa_ros.observe.series import Series
from dpa_ros.observe.snapshot import DamagedFrameError, Rewind, Snapshot, Snapshots
from dpa_ros.observe.sources import Sources

_MAX_OTHER_JOINTS = 256
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class ObservationBuffer(Sources):
    def __init__(self, robot: RobotConfig) -> None:
        super().__init__(robot)
        self._robot = robot
        self.malformed: Counter[str] = Counter()  # by topic
        self.last_malformed = ""
        self.publishers: Counter[str] = Counter()  # by topic, as far as the graph shows
        self.snapshots = Snapshots(robot, self)
        self._shapes = {item.name: item.shape for item in robot.spec.inputs}
        self._other_joints: set[str] = set()
        self._not_finite = ""
        self._jumps: dict[str, JumpFilter] = {}  # of the joints whose speed is limited
        self._limit_jumps()
        self._disagreements = {name: Disagreement(robot, name) for name in self.joints}

    @property
    def drops(self) -> int:
        """Messages that were malformed or had a useless stamp."""
        # One JointState is refused once for each of its joints.
        stamps = sum(series.bad_stamps for series in self.topic_series)
        return self.malformed.total() + stamps + max((s.bad_stamps for s in self.joints.values()), default=0)

    def clear(self) -> None:
        for series in self.series:
            series.clear()
        for pose in self.poses.values():
            pose.forget()
        self._not_finite = ""
        for jumps in self._jumps.values():
            jumps.clear()
        for disagreement in self._disagreements.values():
            disagreement.clear()

    def change(self, robot: RobotConfig) -> None:
        """Takes other limits, or another checkpoint with the same inputs. What has been read is kept."""
        self._robot = robot
        self._limit_jumps()
        for name, pose in self.poses.items():
            pose.set_limits(PoseLimits.from_settings(name, robot.settings.poses[name]))
        for disagreement in self._disagreements.values():
            disagreement.set_limits(robot)

    def add_frame(self, camera: str, stamp: int, make_frame: Callable[[], Frame], now: int) -> None:
        source, series = self._robot.inputs[camera], self.cameras[camera]
        try:
            frame = make_frame()
            if source.fit == "exact" and frame.size != self._shapes[camera][:2]:
                height, width = self._shapes[camera][:2]
                raise MalformedError(f"it is {frame.size[1]}x{frame.size[0]}, and `fit: exact` takes {width}x{height}")
        except MalformedError as error:
            series.complain(self._count_malformed(source.topic, str(error)), now)
        else:
            series.add(stamp, frame, now)

    def remove_frame(self, error: DamagedFrameError, now: int) -> None:
        trouble = self._count_malformed(self._robot.inputs[error.camera].topic, str(error))
        self.cameras[error.camera].remove(error.frame, trouble, now)

    def add_joints(self, topic: str, stamp: int, names: Sequence[str], positions: Sequence[float], now: int) -> None:
        names = [self._robot.joint_names.read(topic, name) or name for name in names]
        if not positions and (self.rates or self.joints.keys().isdisjoint(names)):
            return  # a message may report velocity or effort alone
        if len(names) != len(positions):
            trouble = self._count_malformed(topic, f"it has {len(names)} names and {len(positions)} positions")
            for name in self.joints.keys() & names:
                self.joints[name].complain(trouble, now)
            return
        for name, position in zip(names, positions, strict=True):
            if (series := self.joints.get(name)) is None:
                if len(self._other_joints) < _MAX_OTHER_JOINTS:
                    self._other_joints.add(name)
            elif abs(position) <= _FLOAT32_MAX:
                self._add_reading(name, topic, stamp, position, now)
            else:
                self._refuse_not_finite(series, now)

    def add_rates(
        self, topic: str, stamp: int, names: Sequence[str], rates: Mapping[str, Sequence[float]], now: int
    ) -> None:
        """A JointState's `velocity` and `effort`."""
        if not self.rates:
            return
        places = {self._robot.joint_names.read(topic, name): index for index, name in enumerate(names)}
        for (joint, quantity), series in self.rates.items():
            if joint not in places:
                continue
            if len(values := rates[quantity]) != len(names):
                series.complain(f"has {len(names)} names and {len(values)} values of {quantity}", now)
            elif self._is_finite(series, [values[places[joint]]], now):
                series.add(stamp, values[places[joint]], now)

    def add_array(self, name: str, values: Sequence[float], now: int) -> None:
        """For an input that is one Float64MultiArray."""
        self._add_values(self.arrays[name], self._robot.inputs[name].topic, self._shapes[name][0], values, now)

    def add_part_array(self, name: str, values: Sequence[float], now: int) -> None:
        own = self._robot.settings.arrays[name]
        self._add_values(self.part_arrays[name], own.topic, own.size, values, now)

    def add_pose(self, name: str, stamp: int, frame_id: str, values: Sequence[float], now: int) -> None:
        """`values` are x, y, z and the quaternion's x, y, z, w."""
        if self._is_finite(self.poses[name], values, now):
            self.poses[name].add_reading(stamp, frame_id, values, now)

    def add_wrench(self, name: str, stamp: int, values: Sequence[float], now: int) -> None:
        """`values` are the force, then the torque."""
        if self._is_finite(self.wrenches[name], values, now):
            self.wrenches[name].add(stamp, np.array(values, np.float64), now)

    def take_not_finite(self) -> str:
        """Names an input that sent NaN or infinity since the last call, or nothing."""
        found, self._not_finite = self._not_finite, ""
        return found

    def problems(self, now: int) -> list[str]:
        """One for each camera and vector that is missing or stale, one for the first such joint, and any doubt."""
        found = [series.problem(now) for series in (*self.topic_series, *self.rates.values())]
        for name, series in self.joints.items():
            if problem := series.problem(now):
                if self._other_joints and not series.was_heard:
                    others = sorted(self._other_joints)
                    problem += f": other joints there are {', '.join(others[:12])}{suggestion(name, others)}"
                found.append(problem)
                break
        found = [problem for problem in found if problem] or self._out_of_step()
        disputed = next(filter(None, (joint.problem(now) for joint in self._disagreements.values())), "")
        doubts = [disputed, *(pose.doubt(now) for pose in self.poses.values())]
        return list(dict.fromkeys([*found, *filter(None, doubts)]))

    def unsteady(self, now: int) -> str:
        """Names a reading that is too much in doubt to start a motion from, or nothing."""
        return next((jumps.describe(label) for label, jumps in self._filters() if jumps.is_unsteady(now)), "")

    def snapshot(
        self, stamp: int, rewind: Rewind | None = None, *, starts_episode: bool = False, is_awaited: bool = False
    ) -> Snapshot:
        """With no `rewind`, the robot has been moving as fast as in training. If awaited, decoding starts at once."""
        rewind = rewind or (lambda back: stamp - back)
        return self.snapshots.take(self._robot, stamp, rewind, starts_episode=starts_episode, is_awaited=is_awaited)

    def _add_values(self, series: Series, topic: str, size: int, values: Sequence[float], now: int) -> None:
        """A Float64MultiArray has no stamp, so its arrival counts."""
        if len(values) != size:
            reason = f"it has {len(values)} values, and the input takes {size}"
            series.complain(self._count_malformed(topic, reason), now)
        elif self._is_finite(series, values, now):
            series.add(now, np.array(values, np.float64), now)

    def _is_finite(self, series: Series, values: Sequence[float], now: int) -> bool:
        if not (is_finite := all(abs(value) <= _FLOAT32_MAX for value in values)):
            self._refuse_not_finite(series, now)
        return is_finite

    def _add_reading(self, joint: str, topic: str, stamp: int, position: float, now: int) -> None:
        series, jumps, taken = self.joints[joint], self._jumps.get(joint), None
        if jumps and series.is_new(stamp) and not jumps.believes(now if series.by_arrival else stamp, position, now):
            series.complain(jumps.describe("").strip(), now)
        elif series.add(stamp, position, now):
            taken = series.stamps[-1]
        # With no speed limit a joint's units are unknown, and one publisher's flicker could pass for two sources.
        one_source = self.publishers[topic] < 2 and jumps is None
        self._disagreements[joint].check(topic, taken, position, now, one_source=one_source)

    def _limit_jumps(self) -> None:
        if (limits := self._robot.limits) is None:
            return
        for column, name in enumerate(limits.joints):
            speed, tolerance = float(limits.speed[column]), float(limits.tolerance[column])
            if self._robot.is_paced[column] and math.isfinite(speed) and not limits.open_loop[column]:
                distance = partial(_joint_distance, bool(limits.continuous[column]))
                jumps = self._jumps.setdefault(name, JumpFilter(distance, speed, tolerance))
                jumps.speed, jumps.tolerance = speed, tolerance

    def _filters(self) -> list[tuple[str, JumpFilter]]:
        of_poses = [(pose.label, jumps) for pose in self.poses.values() for jumps in pose.jumps]
        return [*((self.joints[name].label, jumps) for name, jumps in self._jumps.items()), *of_poses]

    def _out_of_step(self) -> list[str]:
        """Inputs may each be fresh enough, and yet stamped so far apart that no time has them all."""
        lags = [series.lag for series in self.series]
        if max(lags) - min(lags) <= self.max_spread or self.newest_stamp() is not None:
            return []
        worst = max(self.series, key=lambda series: abs(series.lag))
        return [f"{worst.label} {worst.lateness}"]

    def _count_malformed(self, topic: str, reason: str) -> str:
        self.malformed[topic] += 1
        self.last_malformed = f"{topic}: {reason}"
        return f"sends malformed messages: {reason}"

    def _refuse_not_finite(self, series: Series, now: int) -> None:
        series.clear()
        series.complain("sends NaN or infinity", now)
        self._not_finite = f"{series.label} sent NaN or infinity"


def _joint_distance(is_continuous: bool, one: float, other: float) -> float:
    return abs(math.remainder(one - other, math.tau) if is_continuous else one - other)
