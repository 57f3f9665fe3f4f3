"""All of a robot's outputs as one, kept in step with the slowest, and out of the way of other nodes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.limiter import knot_spacing
from dpa_ros.control.outputs.base import Output
from dpa_ros.control.outputs.gripper import GripperOutput
from dpa_ros.control.outputs.publisher import OtherCommand, Publisher
from dpa_ros.control.outputs.rows import RowOutput
from dpa_ros.control.outputs.stream import StreamOutput, VelocityOutput
from dpa_ros.control.outputs.trajectory import TrajectoryOutput
from dpa_ros.control.status import Cause, Stop
from dpa_ros.control.waypoints import Plan, stretched
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, SECOND

logger = logging.getLogger(__name__)

_OUTPUTS: dict[str, type[Output]] = {
    "trajectory": TrajectoryOutput,
    "stream": StreamOutput,
    "joint_state": StreamOutput,
    "pose": StreamOutput,
    "gripper_action": GripperOutput,
    "rows": RowOutput,
}
_QUIET_TIME = 500 * MILLISECOND  # after which another node is taken to have finished
_LONGEST_COMMAND = 60 * SECOND


class Outputs:
    def __init__(
        self, robot: RobotConfig, buffer: ObservationBuffer, clock: Callable[[], int], publishers: Sequence[Publisher]
    ) -> None:
        """`publishers` has one for each of `robot.outputs`."""
        self._buffer, self._clock = buffer, clock
        self._by_topic: dict[str, Output] = {}
        self._other_commands: dict[Output, tuple[OtherCommand | None, int | None]] = {}  # the last, and when it came
        self._slip = 0  # that the plan has taken up, in all
        self._behind: dict[Output, int] = {}  # each output's slip less that, when it was last given the plan
        self.only: np.ndarray | None = None  # the columns to move, if not all
        self._publishers = publishers
        self.configure(robot)

    def configure(self, robot: RobotConfig, publishers: Sequence[Publisher] | None = None) -> None:
        """For other limits, or other `publishers`. Only while none `is_commanding`."""
        self._robot = robot
        self._publishers = self._publishers if publishers is None else publishers
        self.spacing = knot_spacing(robot.row_limits) if robot.is_limited else 0
        self._width = len(robot.row_limits.joints) if robot.action_parts else robot.spec.action_dim
        self.all: list[Output] = []
        for controller, publisher in zip(robot.outputs, self._publishers, strict=True):
            if controller.topic not in self._by_topic:
                kind = VelocityOutput if robot.takes_velocities(controller) else _OUTPUTS[controller.type]
                self._by_topic[controller.topic] = (kind if robot.is_limited else RowOutput)(self._buffer, self._clock)
            self.all.append(self._by_topic[controller.topic])
            self.all[-1].configure(robot, controller, publisher)
        # A stream can catch up, which a trajectory controller cannot be made to do.
        self._timekeepers = [output for output in self.all if isinstance(output, TrajectoryOutput)] or self.all

    # ---- The plan ----

    def follow(self, plan: Plan, now: int) -> None:
        for output in self.all:
            if self.only is None or self.only[output.columns].any():
                self._give(output, plan, now)

    def take_slip(self) -> int:
        """By how much more the slowest controller has fallen behind the plan."""
        lags = (self._lag(output) for output in self._timekeepers if output in self._behind)
        self._slip += (slip := max([0, *lags]))
        return slip

    def synchronise(self, plan: Plan, now: int) -> None:
        """Gives the plan again to each output that is no longer in step with it."""
        for output in list(self._behind):
            if abs(self._lag(output)) > self.spacing // 2:
                self._give(output, plan, now)

    @property
    def slowest(self) -> Output | None:
        return min(self.all, key=lambda output: output.rate, default=None)

    @property
    def run_on_alone(self) -> bool:
        return any(isinstance(output, TrajectoryOutput) and output.is_controller for output in self.all)

    @property
    def speed_share(self) -> float:
        return min((output.speed_share for output in self.all), default=1.0)

    def fixed_until(self, now: int) -> int:
        """By the plan's times, which run as if no controller were slowed from `now` on."""
        return max((now + round((own.fixed_until(now) - now) * self._rate(own)) for own in self.all), default=now)

    def commanded(self, times: int | np.ndarray, now: int) -> tuple[np.ndarray, np.ndarray]:
        """Positions and velocities at the plan's times. What is not being commanded rests."""
        times, idle = np.asarray(times), list(range(self._width))
        position, velocity = np.zeros((2, *times.shape, self._width))
        for output in self.all:
            rate = self._rate(output)
            if (own := output.commanded(stretched(times, rate, now), now)) is not None:
                position[..., output.columns], velocity[..., output.columns] = own[0], own[1] / rate
                idle = [column for column in idle if column not in output.columns]
        if idle:
            position[..., idle] = self.resting()[idle]
        return position, velocity

    def resting(self) -> np.ndarray:
        """Where the next motion sets out from."""
        if not self._robot.action_parts:
            return np.zeros(self._robot.spec.action_dim)
        command = self._buffer.positions()
        for output in () if self._robot.settings.shadow else self.all:
            command[output.columns] = output.resting(command[output.columns])
        return command

    # ---- Each tick ----

    def read(self, now: int) -> None:
        for output in self._by_topic.values():
            output.watch_arm()
        for output in self.all:
            output.read(now)

    def update(self, now: int) -> None:
        for output in self.all:
            output.update(now)

    def stream(self, now: int) -> None:
        for output in self.all:
            if isinstance(output, StreamOutput):
                output.stream(now)

    def have_delivered(self, now: int) -> bool:
        return all(now >= output.delivered_at for output in self.all if isinstance(output, StreamOutput))

    def tracking_problem(self, now: int) -> str:
        """For an arm that is further from its command than any plan would have taken that."""
        if not self._robot.action_parts or self._robot.settings.shadow:
            return ""
        # A late reading is held against the command of its own time too.
        limits, times = self._robot.row_limits, np.array([self._buffer.positions_stamp(), now])
        errors = limits.distance(self.commanded(times, now)[0], self._buffer.positions()).min(axis=0)
        return limits.tracking_problem(errors, limits.tolerance)

    def obstacles(self, now: int) -> list[str]:
        return [obstacle for output in self.all if (obstacle := output.obstacle(now))]

    @property
    def are_commanding(self) -> bool:
        return any(output.is_commanding for output in self.all)

    @property
    def are_at_rest(self) -> bool:
        return all(output.is_at_rest for output in self.all)

    # ---- Ends of a motion ----

    def brake(self, now: int) -> None:
        self._behind.clear()
        for output in self.all:
            try:
                output.brake(now)
            except Stop as refusal:  # its last spline ends at rest, and the other outputs must still brake
                logger.error("Could not brake, so the last chunk runs out: %s", refusal)

    def clock_jumped(self, jump: int, now: int) -> None:
        for output in self.all:
            output.clock_jumped(jump, now)

    def forget(self, *, of_other_modes: bool = True) -> None:
        """For a simulation that starts again: nothing that was sent holds any more."""
        for output in self._by_topic.values() if of_other_modes else self.all:
            output.yield_control()

    def yield_control(self, now: int) -> str:
        """Leaves each controller that another node is commanding: even a brake would be a leap. Returns who is."""
        return "; ".join(filter(None, (self._yield_control(output, now) for output in self.all)))

    def check_publishers(self) -> None:
        """Raises `Stop` if another node publishes on a command topic."""
        for output in () if self._robot.settings.allow_idle_publishers else self.all:
            if name := output.publisher.info.other_publisher:
                cure = "close it, or for a teleoperator set allow_idle_publishers"
                raise Stop(Cause.OTHER_PUBLISHER, f"{name} publishes on {output.controller.topic} too; {cure}")

    def _yield_control(self, output: Output, now: int) -> str:
        info, topic = output.publisher.info, output.controller.topic
        if info.open_goals and not isinstance(output, GripperOutput):
            output.yield_control()
            return f"the controller of {topic} is following a goal from its action server"
        command, came_at = self._other_commands.get(output, (None, None))
        if info.other_command is not command:
            command, came_at = info.other_command, now
        if command is None or came_at is None:
            return ""
        output.yield_control(command.point)
        is_over = now > came_at + min(command.duration, _LONGEST_COMMAND) + _QUIET_TIME
        self._other_commands[output] = command, None if is_over else min(came_at, now)  # the clock may have gone back
        return f"{info.other_publisher or 'another node'} is commanding {topic}"

    def _give(self, output: Output, plan: Plan, now: int) -> None:
        self._behind[output] = output.slip - self._slip
        output.follow(plan.select(output.columns).retimed(0, self._rate(output), now), now)

    def _lag(self, output: Output) -> int:
        """Behind the plan, since it was given it."""
        return output.slip - self._slip - self._behind[output]

    def _rate(self, output: Output) -> float:
        """At which the plan passes in an output's own time."""
        return min(own.rate for own in self.all) / output.rate
