"""Notices that a chunk comes too late, and finds what is to blame."""

from __future__ import annotations

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.inference import ChunkRequest
from dpa_ros.control.planner import Planner
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import SECOND


class Lateness:
    def __init__(self, buffer: ObservationBuffer) -> None:
        self._buffer = buffer
        self.requested_at = 0
        self.gap: tuple[str, int] | None = None  # the input that last held up a chunk that was due, and for how long

    def check(self, robot: RobotConfig, planner: Planner, request: ChunkRequest | None, now: int) -> None:
        """Raises `Stop`. `request` is the chunk that is being made."""
        targets, due = planner.targets, planner.due()
        if request is not None:
            if now > planner.deadline(request.stamp):
                raise self.stop(robot, request.stamp, now)
        elif targets is not None and due is not None and now > due:
            oldest = min(self._buffer.series, key=lambda series: series.stamps[-1:])
            if self.gap is None or oldest.silence(now) > self.gap[1]:
                self.gap = oldest.label, oldest.silence(now)
            if now > targets.end:
                raise Stop(Cause.LATE, f"the chunk ran out before the next could start: {self._blame_gap(robot)}")

    def stop(self, robot: RobotConfig, stamp: int, now: int) -> Stop:
        """For the chunk of `stamp`."""
        age, inference = self.requested_at - stamp, now - self.requested_at
        if self.gap is not None and self.gap[1] > max(inference, 2 * robot.period):
            return Stop(Cause.LATE, f"the chunk ran out before the next was ready: {self._blame_gap(robot)}")
        length = robot.spec.future_steps * robot.period / SECOND
        cure = "use fewer steps, or a faster sampler or engine"
        if age > inference:
            cure = self._blame_lag()
        return Stop(
            Cause.LATE,
            f"inference outlasted its chunk of {length:.2f} s: it has run for {inference / SECOND:.2f} s, "
            f"on inputs that were {age / SECOND:.2f} s old; {cure}",
        )

    def _blame_gap(self, robot: RobotConfig) -> str:
        assert self.gap is not None
        label, silence = self.gap
        if silence > 2 * robot.period:
            return f"{label} was silent for {silence / SECOND:.2f} s; find what loses its messages"
        return self._blame_lag()

    def _blame_lag(self) -> str:
        latest = max(self._buffer.series, key=lambda series: series.lag)
        return f"{latest.label} {latest.lateness}"
