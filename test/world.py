"""The control loop, a faulty network and the mock controller, on a clock that the test turns."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from robots import JOINTS, START, Bench, Scripted

from dpa_ros.control.outputs.publisher import ControllerInfo, ControllerState, OtherCommand, Replacement
from dpa_ros.mock.controllers import CYCLE, ForwardController
from dpa_ros.mock.hardware import Arm
from dpa_ros.mock.trajectory_controller import Rules, TrajectoryController, TrajectoryMessage
from dpa_ros.util.clock import MILLISECOND, SECOND

TICK = 10 * MILLISECOND


class Wandering(Scripted):
    """Heads for a new place in each chunk, at up to `speed`, with no thought of any limit or of the last chunk."""

    def __init__(self, seed, speed=1.5, reach=1.0, spec=None):
        super().__init__(spec, speed)
        self._random, self._reach = np.random.default_rng(seed), reach

    def predict(self, observation, committed=None, guide=None, whole_horizon=False):
        rows = super().predict(observation, committed, guide)
        count = 0 if committed is None else len(committed)
        start = committed[-1] if count else observation["state"][-1]
        goal = self._random.uniform(-self._reach, self._reach, len(start))
        travel = (
            np.arange(1, len(rows) - count + 1)[:, None] * self._random.uniform(0.2, 1, len(start)) * self.speed / 10
        )
        rows[count:] = start + np.clip(goal - start, -travel, travel)
        return self.tamper(rows)


@dataclass
class Foreign:
    message: object


class Wire:
    """One way of a best-effort topic: messages are lost or late, but never overtake."""

    def __init__(self, random, loss, jitter):
        self._random, self._loss, self._jitter, self._queue = random, loss, jitter, deque()
        self.is_cut, self.delay = False, 0

    def put(self, message, now):
        if not self.is_cut and self._random.random() >= self._loss:
            self._queue.append((now + self.delay + int(self._random.uniform(0.2 * MILLISECOND, self._jitter)), message))

    def take(self, now):
        while self._queue and self._queue[0][0] <= now:
            yield self._queue.popleft()[1]


class World(Bench):
    """`has_state` and `tells` say whether the controller has a controller_state and parameters to read.

    `skew` is the robot's clock less the node's. `commands` has what the controller gave the arm in each cycle.
    `cycles` has, for each of those, the limits in force, and whether a teleoperator had the last word.
    """

    def __init__(
        self,
        policy=None,
        delay=0,
        *,
        kind="trajectory",
        lag=0.05,
        has_state=True,
        tells=True,
        rules=Rules.JAZZY,
        from_desired_state=None,
        dead_band=0.0,
        active=True,
        skew=0,
        loss=0.0,
        jitter=MILLISECOND,
        seed=0,
        start=(0.0, 0.0, 0.0),
        wraps=(),
        **changes,
    ):
        self.skew, self.jumped, self.has_state = skew, 0, has_state and kind == "trajectory"
        self.arm = Arm(JOINTS, start, lag, wraps, dead_band)
        if from_desired_state is None:  # as its contract asks
            from_desired_state = not (has_state and tells)
        if kind == "stream":
            self.controller = ForwardController(self.arm, START + skew)
        else:
            options = {"rules": rules, "from_desired_state": from_desired_state, "wraps": wraps}
            self.controller = TrajectoryController(self.arm, START + skew, **options)
        if active:
            self.controller.activate()
        replacement = Replacement.FROM_COMMAND if from_desired_state else Replacement.FROM_MEASURED
        replacement = Replacement.REPLAYS if rules is Rules.NEWEST else replacement
        self.info = ControllerInfo(
            True,
            has_state=self.has_state,
            replacement=replacement if tells and kind == "trajectory" else Replacement.UNKNOWN,
        )
        random = np.random.default_rng(seed)
        self.down, self.up, self.state_wire = (Wire(random, loss, jitter) for _ in range(3))
        self.commands, self.positions, self.messages = [self.controller.command], [self.arm.positions], []
        super().__init__(policy, delay, **{"controllers.arm.topic": "arm", "controllers.arm.type": kind} | changes)
        self.cycles, self._is_teleoperated = [(self.supervisor.robot.limits, False)], False

    ticks_an_update = 2  # as in the node

    def make_publishers(self, robot):
        return super().make_publishers(robot) if robot.settings.shadow else [self]

    def teleoperate(self, goal, seconds):
        """Another node takes the arm to `goal`, by the same topic and with no thought of the limits."""

        def put(message, other_command):
            self.down.put(Foreign(message), self.steady())
            self.info = replace(self.info, other_command=other_command)

        if isinstance(self.controller, TrajectoryController):
            rest, duration = np.zeros((1, 3)), round(seconds * SECOND)
            put(TrajectoryMessage(JOINTS, 0, [duration], [goal], rest, rest), OtherCommand(duration=duration))
            return self.run(seconds)
        for point in np.linspace(self.controller.command, goal, round(seconds * SECOND / TICK)):
            put(point, OtherCommand(point))
            self.run(TICK / SECOND)
        return self

    def steady(self):
        return self.now - self.jumped

    def send(self, command):
        self.messages.append(command)
        fields = command.positions, command.velocities, command.accelerations
        self.down.put(TrajectoryMessage(JOINTS, command.stamp, command.offsets, *fields), self.steady())

    def send_point(self, position):
        self.messages.append(position)
        self.down.put(position, self.steady())

    def take_state(self):
        return next(reversed(list(self.state_wire.take(self.steady()))), None)

    def jump_clock(self, jump):
        """The node's alone."""
        self.now, self.jumped, self.skew = self.now + jump, self.jumped + jump, self.skew - jump

    def with_noise(self, deviation, seed=0):
        """On each reading."""
        joints, random = self.joints, np.random.default_rng(seed)
        self.joints = lambda stamp, positions: joints(stamp, positions=random.normal(positions, deviation).tolist())
        return self

    def run(self, seconds, each_tick=lambda: None):
        for _ in range(round(seconds * SECOND / TICK)):
            for cycle in range(TICK // CYCLE):
                self.now += CYCLE
                self._cycle(self.now + self.skew, self.steady(), reads_joints=cycle == 3)
            each_tick()
            for stamp, positions in self.up.take(self.steady()):
                self.joints(stamp, positions=positions)
            if self.camera_on and self._ticks % 3 == 0:
                self.frame(self.now - 20 * MILLISECOND)
            self._ticks += 1
            self.think()
        return self

    def _cycle(self, robot_time, now, reads_joints):
        controller = self.controller
        for message in self.down.take(now):
            self._is_teleoperated = isinstance(message, Foreign)
            message = message.message if self._is_teleoperated else message
            controller.receive(*((message, robot_time) if isinstance(message, TrajectoryMessage) else (message,)))
        controller.cycle(robot_time)
        self.commands.append(controller.command)
        self.positions.append(self.arm.positions.copy())
        self.cycles.append((self.supervisor.robot.limits, self._is_teleoperated))
        if self.has_state and controller.active:
            self.state_wire.put(ControllerState(robot_time, *controller.reference), now)
        if reads_joints and self.joints_on:
            self.up.put((robot_time, self.arm.positions.tolist()), now)

    def peaks(self, stride=1, since=0):
        """The largest speed, acceleration and jerk, as shares of their limits, from every `stride`th cycle.

        A teleoperator's motion is left out, but the way back from it to the node's is not.
        """
        seconds, (limits, is_foreign) = stride * CYCLE / SECOND, zip(*self.cycles[since:], strict=True)
        path, is_foreign = limits[0].unwrapped(np.array(self.commands[since:])), np.array(is_foreign)[:, None]
        # With no controller state, a take-over starts from the measured positions, which still lag.
        is_unplaced = isinstance(self.controller, TrajectoryController) and not self.has_state
        slack = is_unplaced * 2e-3 * (np.convolve(is_foreign[:, 0], np.ones(60))[: len(path), None] > 0)
        shares = []
        for order, name in enumerate(("speed", "acceleration", "jerk"), 1):
            path, limit = path[stride:] - path[:-stride], np.array([getattr(own, name) for own in limits])
            sizes = (np.abs(path) - slack[order * stride :]) * ~is_foreign[order * stride :]
            shares.append(float((sizes / seconds**order / limit[order * stride :]).max()))
        return shares

    def assert_smooth(self, since=0):
        """Within the limits, as far as the kind of controller lets a sender keep it so."""
        if isinstance(self.controller, ForwardController):
            assert max(peaks := self.peaks(5, since)) <= 1.001, peaks
        elif (
            self.has_state
            and self.controller.rules is not Rules.NEWEST
            and self.values.get("controllers.arm.lead_in", True)
        ):
            assert max(peaks := self.peaks(1, since)) <= 1.001, peaks
        else:  # joining a message by its own spline, the controller itself gains or loses a cycle
            assert self.peaks(1, since)[0] <= 2 and max(self.peaks(30, since)[:2]) <= 1.8, self.peaks(30, since)
        return self

    def largest_step(self, since=0):
        return np.abs(np.diff(self.commands[since:], axis=0)).max()

    def tracking_error(self):
        """The furthest that the command has been from the arm."""
        return np.abs(np.subtract(self.commands, self.positions)).max()

    def strays(self):
        """The furthest that one of the node's cycles went on out of the position limits."""
        path, (limits, is_foreign) = np.array(self.commands), zip(*self.cycles, strict=True)
        low, high = np.array([(own.low, own.high) for own in limits[1:]]).transpose(1, 0, 2)
        beyond = np.maximum(path[1:] - np.maximum(high, path[:-1]), np.minimum(low, path[:-1]) - path[1:])
        return beyond[~np.array(is_foreign[1:])].max()

    @property
    def is_resting(self):
        return not np.ptp(self.commands[-50:], axis=0).any()
