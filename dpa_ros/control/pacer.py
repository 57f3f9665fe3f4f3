"""Puts waypoints on the clock, as fast as everything can follow, and has the outputs follow that plan.

Whatever cannot keep up slows the plan on its path, for all outputs alike. The limits shape its timing. A controller
that falls behind delays it. And it comes to rest before it is `max_tracking_error` from the arm, or before the phase at
which it must wait for a chunk. It goes on from there as soon as it may.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.limiter import usable_acceleration
from dpa_ros.control.outputs.group import Outputs
from dpa_ros.control.path import Path, Timing
from dpa_ros.control.status import Cause, Pace, Slowdown, Stop
from dpa_ros.control.waypoints import Plan, Timeline, Waypoints
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

_HORIZON = 4 * SECOND  # a slow plan is sent in parts
_SPEED_SHARE = 0.98  # of what the limiter may use, which needs the rest to catch up
# No reading follows its command sooner. This keeps a path's samples closer together than the leash is long.
_SHORTEST_LAG = 0.02
_PACE_WINDOW, _BLAME_WINDOW = SECOND, 3 * SECOND
_FULL_PACE = 0.95


class Pacer:
    def __init__(self, robot: RobotConfig, outputs: Outputs, buffer: ObservationBuffer) -> None:
        self.robot, self._outputs, self._buffer = robot, outputs, buffer
        self.speed = robot.settings.speed  # the highest pace
        self.begin(0)

    def begin(self, time: int) -> None:
        """A motion from rest, whose plan stands still from `time` until it has waypoints."""
        self.timeline = Timeline(time)
        self.plan: Plan | None = None
        self.hold: int | None = None  # a phase that the plan must not pass
        self._path: Path | None = None
        self._timing: Timing
        self._rows: Waypoints  # in the plan's time
        self._began = self._planned_for = 0
        self._planned_speed = self.speed
        self._cut_by: Slowdown | None = None
        self._lagging = 0  # the column that it is cut for
        self._held: tuple[int, np.ndarray] | None = None  # since when it has been cut at about that place
        self._meter = _PaceMeter()

    def takeover(self, now: int) -> int:
        """From when a new plan can differ from the old."""
        return self._outputs.fixed_until(now)

    def follow(self, stamp: int, rows: Waypoints, now: int) -> Plan:
        """`rows` are in the plan's time. The plan heads for those that are still ahead, from where the command is."""
        robot, start = self.robot, self.takeover(now)
        phase, self._rows = self.timeline.phase(start), rows
        if self.plan is None:
            self._began = start
        if not robot.is_limited:
            ahead = rows.times[rows.times > phase] - phase
            times = start + np.rint(np.append(0, ahead) / self.speed).astype(np.int64)
            self.timeline.plan(times, phase + np.append(0, ahead))
            return self._send(stamp, Waypoints(self.timeline.time(rows.times), rows.positions), now)
        self._path, square = self._path_from(start, phase, now)
        self._adopt(self._timed(start, 0, square), stamp, now)
        assert self.plan is not None
        return self.plan

    def update(self, now: int) -> None:
        """Call it every 20 ms or so while the robot moves. Raises `Stop` if the arm does not get on."""
        if self.plan is None:
            return
        self.catch_up(now)
        if self._path is not None:
            self._review(self._path, self.plan.stamp, now)
            self._outputs.synchronise(self.plan, now)
        self._meter.add(now, self.timeline.phase(now), *self._slowdown(now))

    def catch_up(self, now: int) -> None:
        """Delays the plan by as much as its slowest controller has fallen behind it."""
        if self.plan is not None and (slip := self._outputs.take_slip()):
            self.timeline.pause(now - slip, now)
            self.plan = self.plan.retimed(slip)
            self._timing = replace(self._timing, times=self._timing.times + slip)

    def expected_times(self) -> np.ndarray:
        """Of the rows. Those that the plan ends before are taken to follow at the highest pace."""
        times = self.timeline.time(self._rows.times)
        beyond = np.maximum(self._rows.times - self.timeline.phase(int(times[-1])), 0)
        return times + np.rint(beyond / self.speed).astype(np.int64)

    def has_arrived(self, now: int) -> bool:
        return self.timeline.phase(now) >= self._rows.end

    @property
    def pace(self) -> Pace:
        return self._meter.pace

    @property
    def _leash(self) -> np.ndarray:
        """How far from the arm the plan may take the command."""
        limits = self.robot.row_limits
        return np.maximum(limits.tracking_error - limits.tolerance, limits.tracking_error / 2)

    def _path_from(self, start: int, phase: int, now: int) -> tuple[Path, float]:
        """The path, and the square of the factor on its speed with which the command enters it."""
        robot, rows, limits = self.robot, self._rows, self.robot.row_limits
        fastest = np.minimum(_SPEED_SHARE * self._outputs.speed_share * limits.speed, self._leash / _SHORTEST_LAG)
        speed = np.where(robot.is_paced, fastest, np.inf)
        acceleration = np.where(robot.is_paced, usable_acceleration(limits, self._outputs.spacing), np.inf)
        position, velocity = self._outputs.commanded(start, now)
        # A row that is very near would bend the path for whatever small distance the command is beside it.
        first = min(int(rows.times.searchsorted(phase + robot.period // 2)), len(rows.times) - 1)
        phases = np.concatenate([[phase], np.maximum(rows.times[first:], phase + robot.period // 2)])
        positions = limits.unwrapped(np.concatenate([position[None], rows.positions[first:]]))
        path = Path(Waypoints(phases, positions), limits, speed, acceleration)
        square = path.entry(velocity)
        astray = limits.size(velocity - np.sqrt(square) * path.start_velocity)
        if (astray**2 / (2 * acceleration) > limits.tolerance).any():  # so it must first brake as it is heading
            rest = position + velocity * (limits.size(velocity) / acceleration).max() / 2
            waypoints = Waypoints(
                np.insert(phases, 1, phase + robot.period // 100), np.insert(positions, 1, rest, axis=0)
            )
            path = Path(waypoints, limits, speed, acceleration)
            square = path.entry(velocity)
        return path, square

    def _review(self, path: Path, stamp: int, now: int) -> None:
        """Plans again if the plan must soon brake, or if it ends short of its path and is half over."""
        start, old = self.takeover(now), self._timing
        if start > self._planned_for:  # once for each knot
            self._planned_for, end = start, int(old.indices[-1])
            index, square = old.at(start)
            reach = self._reach(old, start)
            is_new_speed = self._planned_speed != self.speed
            is_running_out = end < path.last and (end <= reach or 2 * index > old.indices[0] + end)
            if is_new_speed or is_running_out or self._furthest(index, reach)[0] < reach:
                timing = self._timed(start, index, square)
                if is_new_speed or timing.indices[-1] != end:
                    self._adopt(timing, stamp, now)
        self._check_progress(path.positions[int(self._timing.indices[-1])], now)

    def _timed(self, start: int, index: float, square: float) -> Timing:
        """A trajectory controller runs on even if the node freezes, so it gets no more than it may follow.

        Other outputs get the whole path, unless it must be cut before the next chance to plan.
        """
        path, settings = self._path, self.robot.settings
        assert path is not None
        ramped = np.inf if settings.shadow else (start - self._began) / SECOND
        timing = path.timed(start, index, square, path.last, self.speed, ramped)
        end = min(int(timing.at(start + _HORIZON)[0]) + 1, path.last)
        furthest, cut_by = self._furthest(index, end)
        self._cut_by = cut_by if furthest < self._reach(timing, start) else None
        end = max(furthest if self._cut_by or self._outputs.run_on_alone else end, path.soonest_rest(index, square))
        return timing if end == path.last else path.timed(start, index, square, end, self.speed, ramped)

    def _reach(self, timing: Timing, start: int) -> int:
        """The sample at which it could rest if it began to brake at the next chance, or the next if it rests."""
        assert self._path is not None
        return min(self._path.soonest_rest(*timing.at(start + self._outputs.spacing)) + 1, self._path.last)

    def _furthest(self, index: float, end: int) -> tuple[int, Slowdown | None]:
        """The last sample up to `end` that the command may go to, and what keeps it from going on."""
        path, robot, limits, first = self._path, self.robot, self.robot.row_limits, int(index)
        assert path is not None
        furthest, cut_by = end, None
        if self.hold is not None and path.phases[end] > self.hold:
            furthest, cut_by = max(int(path.phases.searchsorted(self.hold, side="right")) - 1, 0), Slowdown.INFERENCE
        if not robot.settings.shadow and furthest > first:
            ahead = path.positions[first : furthest + 1]
            errors = limits.distance(ahead, self._buffer.positions())
            samples, columns = np.nonzero(robot.is_paced & (errors > np.maximum(self._leash, errors[0])))
            if len(samples):
                furthest, cut_by, self._lagging = first + int(samples[0]) - 1, Slowdown.TRACKING, int(columns[0])
        return furthest, cut_by

    def _adopt(self, timing: Timing, stamp: int, now: int) -> None:
        assert self._path is not None
        self._timing, self._planned_for, self._planned_speed = timing, int(timing.times[0]), self.speed
        self.timeline.plan(timing.times, self._path.phases_at(timing.indices))
        # An output whose spline is free sooner than the others' goes on as it was until then.
        before = timing.times[0] - self._outputs.spacing * np.array([3, 2, 1])
        positions = np.concatenate([self._outputs.commanded(before, now)[0], self._path.positions_at(timing.indices)])
        self._send(stamp, Waypoints(np.concatenate([before, timing.times]), positions), now)

    def _send(self, stamp: int, path: Waypoints, now: int) -> Plan:
        self.plan = Plan(stamp, Waypoints(self.timeline.time(self._rows.times), self._rows.positions), path)
        self._outputs.follow(self.plan, now)
        return self.plan

    def _check_progress(self, rest: np.ndarray, now: int) -> None:
        limits, timeout = self.robot.row_limits, self.robot.settings.stall_timeout
        if self._cut_by is not Slowdown.TRACKING:
            self._held = None
        elif self._held is None or (limits.distance(rest, self._held[1]) > limits.tolerance).any():
            self._held = now, rest
        elif now - self._held[0] > nanoseconds(timeout):
            error = limits.distance(rest, self._buffer.positions())[self._lagging]
            raise Stop(Cause.TRACKING, limits.not_following(self._lagging, error))

    def _slowdown(self, now: int) -> tuple[Slowdown | None, str]:
        """What is to blame if the plan is slow now."""
        path = self._path
        pace = (self.timeline.phase(now + MILLISECOND) - self.timeline.phase(now)) / MILLISECOND
        is_braking = self._cut_by is not None and self._timing.at(now)[1] <= pace  # more than the limits slow it
        if is_braking and self._cut_by is Slowdown.TRACKING:
            return Slowdown.TRACKING, self._blame(self._lagging, "lags its command by nearly", "tracking_error")
        if is_braking or (self.has_arrived(now) and self.hold is not None):
            return Slowdown.INFERENCE, "it waits for inference; use fewer steps, or a faster sampler or engine"
        if self.has_arrived(now):
            return Slowdown.INPUTS, f"it waits for {self._buffer.slowest()}"
        if (slowest := self._outputs.slowest) is not None and slowest.rate < min(pace, 1):
            return Slowdown.CONTROLLER, f"the controller of {slowest.controller.topic} is slowed; see its speed scaling"
        if path is None or pace > _FULL_PACE * self.speed:
            return (Slowdown.SPEED, f"speed is {self.speed:g}") if self.speed < 1 else (None, "")
        if self._reach(self._timing, self.takeover(now)) == path.last:
            return Slowdown.INFERENCE, "each chunk ends before the next can take over; lower the latency"
        column, quantity = path.tightest_limit(int(self._timing.at(now)[0]))
        return Slowdown.LIMITS, self._blame(column, "is held back by", quantity)

    def _blame(self, column: int, trouble: str, limit: str) -> str:
        limits = self.robot.row_limits
        return f"{limits.joints[column]} {trouble} {limits.setting(column, limit)}; if that is safe, raise it"


class _PaceMeter:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, int, Slowdown | None, str]] = deque()  # times, phases, and what was to blame

    def add(self, now: int, phase: int, slowdown: Slowdown | None, explanation: str) -> None:
        self._recent.append((now, phase, slowdown, explanation))
        while len(self._recent) > 2 and self._recent[1][0] <= now - _BLAME_WINDOW:
            self._recent.popleft()

    @property
    def pace(self) -> Pace:
        """Over the last second, with whatever has lately cost the most time."""
        if not self._recent:
            return Pace()
        now, phase, *_ = self._recent[-1]
        then, old_phase, *_ = next(entry for entry in self._recent if entry[0] >= now - _PACE_WINDOW)
        pace = min(max((phase - old_phase) / max(now - then, 1), 0), 1)
        if pace > _FULL_PACE or now == then:
            return Pace(pace)
        lost: Counter[tuple[Slowdown | None, str]] = Counter()
        for (then, old_phase, *_), (time, phase, slowdown, explanation) in pairwise(self._recent):
            lost[slowdown, explanation] += (time - then) - (phase - old_phase)
        return Pace(pace, *lost.most_common(1)[0][0])
