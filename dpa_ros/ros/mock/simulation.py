"""The policy node and a mock robot that plays an environment, in one thread and on one simulated clock.

Time stands still until every message has been handled, and timers and inference end by that clock alone. So an episode
depends on its seed, and not on how busy the machine is.
"""

from __future__ import annotations

import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import cv2
import numpy as np
from rclpy.executors import SingleThreadedExecutor, TimeoutException
from rclpy.time import Time
from sensor_msgs.msg import Image
from std_msgs.msg import Float64MultiArray

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.status import State
from dpa_ros.errors import DpaError
from dpa_ros.mock.environment import Environment, Reading
from dpa_ros.policy import Policy
from dpa_ros.pusht.sim.score import EpisodeResult
from dpa_ros.ros.messages import compressed_message, image_message
from dpa_ros.ros.mock.node import Behaviour, MockRobotNode
from dpa_ros.ros.policy.node import PolicyNode, load
from dpa_ros.ros.process import ros_session
from dpa_ros.ros.topics import DIAGNOSTICS, resolved
from dpa_ros.util.clock import SECOND, nanoseconds

_START = 100 * SECOND  # of every episode. A stamp of zero would mean "none"
_PATIENCE_SECONDS = 30.0
_MOST_PASSES = 50  # a service's reply that waits for the clock is work in every pass
_FIXED = {"use_sim_time": True, "wait_for_start": True, "autostart": True, "shadow": False}


@dataclass(frozen=True)
class Outcome(EpisodeResult):
    seconds: float  # simulated
    pace: float  # the mean
    slowdown: str  # what most often lowered it
    clamps: int  # rows that a position limit changed
    stop: str  # its cause, if the node stopped the robot
    message: str

    def __str__(self) -> str:
        stop = f"; stopped ({self.stop}): {self.message}" if self.stop else ""
        return f"{super().__str__()}, {self.seconds:.1f} s, pace {self.pace:.2f}{stop}"


def simulated(values: Mapping[str, object]) -> dict[str, object]:
    """A robot's flat parameters for a simulation. Every topic is relative, so none leads out of its namespace."""

    def relative(topics: Any) -> Any:
        return topics.strip().lstrip("/") if isinstance(topics, str) else topics and list(map(relative, topics))

    own = {name: value for name, value in values.items() if not name.endswith(".delay")}  # its sensors have none
    topics = {name: relative(value) for name, value in own.items() if name.endswith((".topic", "_topics"))}
    return own | topics | _FIXED


class EnvironmentNode(MockRobotNode):
    """Its joints are where the environment says, and its controllers' outputs are the environment's action."""

    def __init__(self, robot: RobotConfig, behaviour: Behaviour, **options: Any) -> None:
        behaviour = replace(behaviour, from_desired_state=True, blocked=robot.settings.joints)
        super().__init__(robot, camera_size=(1, 1), behaviour=behaviour, **options)
        self._turns = [robot.inputs[camera.name].rotate // 90 for camera in robot.spec.cameras]
        self.control = self._control
        for timer in self.timers:
            timer.cancel()

    def restart(self, reading: Reading, seed: int) -> None:
        self._luck.seed(seed)
        self._place(reading)
        for controller in self.controllers:
            controller.activate()

    def show(self, reading: Reading) -> None:
        now = self._time()
        self._place(reading)
        topics = {resolved(self, topic): values for topic, values in reading.arrays.items()}
        self._arrays = [(own, Float64MultiArray(data=topics[own.topic_name].tolist())) for own, _ in self._arrays]
        self._publish_state(now)
        for (publisher, _), picture, turns in zip(self._cameras, reading.pictures, self._turns, strict=True):
            mounted = np.rot90(picture, turns)  # as the robot's camera would see it, for the node to turn back
            if publisher.msg_type is Image:
                publisher.publish(image_message(mounted, now))
            else:
                jpeg = cv2.imencode(".jpg", np.ascontiguousarray(mounted[..., ::-1]))[1]
                publisher.publish(compressed_message(jpeg.tobytes(), now))

    def commands(self) -> dict[str, float]:
        outputs = zip(self._wirings, self.controllers, strict=True)
        return {joint: value for own, item in outputs for joint, value in zip(own.joints, item.output, strict=True)}

    def _place(self, reading: Reading) -> None:
        self._positions.update(reading.joints)
        for interface, wiring in zip(self.interfaces, self._wirings, strict=True):
            interface.advance(self._time())
            interface.controller.arm.positions = np.array([reading.joints[joint] for joint in wiring.joints])


class Simulation:
    def __init__(self, policy: PolicyNode, robot: EnvironmentNode, environment: Environment, latency: float) -> None:
        """`policy` is active. Each of its chunks takes `latency` seconds."""
        assert policy.runner is not None
        self._clocks: list[Any] = [policy.get_clock(), robot.get_clock()]
        self._robot, self._environment, self._latency = robot, environment, nanoseconds(latency)
        self._supervisor, policy.runner.delay = policy.runner.supervisor, self._hold
        self._held: deque[tuple[int, Future[Any], Future[Any]]] = deque()  # when due, the chunk, and the node's view
        # The slowest come first, since those that poll the graph prepare what the others read.
        timers = dict.fromkeys((timer.timer_period_ns, timer.callback) for timer in policy.timers)
        self._timers: list[tuple[int, Any]] = sorted(timers, key=lambda timer: -timer[0])
        for timer in policy.timers:
            timer.cancel()
        self.executor = SingleThreadedExecutor()
        for node in (policy, robot):
            self.executor.add_node(node)
        self._set_time(_START)

    def play(self, seed: int, on_step: Callable[[], None]) -> Outcome:
        """`on_step` is called after each of the environment's steps."""
        environment, supervisor, period = self._environment, self._supervisor, self._supervisor.robot.period
        environment.reset(seed)
        self._start(seed)
        paces, clamps = [], supervisor.status.clamps
        while not environment.is_over and (supervisor.state.is_in_charge or not environment.steps):
            self._run_until(self._now + period)
            paces.append(supervisor.status.pace)
            environment.step(self._robot.commands())
            self._robot.show(environment.reading)
            on_step()
        status = supervisor.status
        supervisor.end()
        self._run_until(self._now + max(SECOND, self._latency))  # for the brake, a gripper's goal and the last chunk
        slowdowns = Counter(pace.explanation for pace in paces if pace.slowdown)
        return Outcome(
            seed,
            environment.best_reward,
            environment.success,
            environment.steps,
            seconds=round(environment.steps * period / SECOND, 3),
            pace=fmean(pace.value for pace in paces),
            slowdown=max(slowdowns, key=slowdowns.__getitem__, default=""),
            clamps=status.clamps - clamps,
            stop=status.cause if status.stop else "",
            message=str(status.stop or ""),
        )

    def _start(self, seed: int) -> None:
        """Winds the clock back, at which the node forgets the last episode, and holds it until the node sets out."""
        supervisor, reading = self._supervisor, self._environment.reading
        self._set_time(_START)
        self._run_timers()
        self._robot.restart(reading, seed)
        if refusal := supervisor.start():
            raise DpaError(f"the policy node refused a new episode: {refusal}")
        self._robot.show(reading)
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while supervisor.state is State.WAITING:  # ROS's discovery goes by the wall's clock
            if time.monotonic() > give_up:
                raise DpaError(f"the policy node did not start; it waits for: {supervisor.status.waiting_for}")
            time.sleep(0.01)
            self._run_timers()

    def _run_until(self, end: int) -> None:
        self._settle()
        while self._now < end:
            due = [self._now + period - (self._now - _START) % period for period, _ in self._timers]
            self._set_time(min(end, *due, *(chunk[0] for chunk in self._held if chunk[0] > self._now)))
            self._run_timers()
            self._settle()

    def _run_timers(self) -> None:
        self._robot.control()
        for period, callback in self._timers:
            if (self._now - _START) % period == 0:
                callback()
        self._spin()

    def _settle(self) -> None:
        """Gives the node each chunk that is due, however long that really takes."""
        self._spin()
        while self._held and self._held[0][0] <= self._now:
            _, chunk, seen = self._held.popleft()
            seen.set_result(chunk.result())
            self._spin()

    def _spin(self) -> None:
        """Until nothing is left to do. Within a process, a message has arrived when `publish` returns."""
        for _ in range(_MOST_PASSES):
            task: Any = None
            with suppress(TimeoutException):  # which ends each pass over what was ready
                while True:
                    task = self.executor.wait_for_ready_callbacks(timeout_sec=0)[0]
                    task()
                    task.result()
            if task is None:
                return

    def _hold(self, chunk: Future[Any]) -> Future[Any]:
        self._held.append((self._now + self._latency, chunk, Future()))
        return self._held[-1][-1]

    def _set_time(self, now: int) -> None:
        self._now = now
        for clock in self._clocks:
            clock.set_ros_time_override(Time(nanoseconds=now))


@contextmanager
def open_simulation(
    values: Mapping[str, object], robot: RobotConfig, environment: Environment, behaviour: Behaviour, latency: float
) -> Iterator[Simulation]:
    """`values` are `simulated`, and describe `robot`. The namespace is new, so nothing else is in it."""

    def load_reseeding(values: Mapping[str, object]) -> tuple[RobotConfig, Policy]:
        """Each episode gets its own noise. With the node's one seed, all would share one draw's luck."""
        own, policy = load(values)
        first = max(own.settings.seed, 0)
        policy.reset = lambda: Policy.reset(policy, first + environment.seed)  # type: ignore[method-assign, misc, assignment]
        return own, policy

    remaps = f"__ns:=/dpa_standin_{uuid.uuid4().hex[:8]}", "/clock:=clock", f"{DIAGNOSTICS}:=diagnostics"
    arguments = ["--ros-args", "-p", "use_sim_time:=true", *(word for remap in remaps for word in ("-r", remap))]
    options: dict[str, Any] = {"start_parameter_services": False, "enable_rosout": False}
    with ros_session(arguments), ExitStack() as stack:
        mock = EnvironmentNode(robot, behaviour, **options)
        stack.callback(mock.destroy_node)
        policy = PolicyNode(load_reseeding, values=values, **options)
        stack.callback(policy.destroy_node)
        stack.callback(policy.release)
        if not policy.start():
            raise DpaError("the policy node could not start")
        simulation = Simulation(policy, mock, environment, latency)
        stack.callback(simulation.executor.shutdown)
        yield simulation
