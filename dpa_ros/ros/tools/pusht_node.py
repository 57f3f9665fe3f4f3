"""The node that plays seeded PushT episodes against a policy node."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rcl_interfaces.srv import GetParameters
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Float64
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.config.fields import address, parse, setting
from dpa_ros.config.pusht import BLOCK_JOINTS, BLOCK_TOPIC, PUSHER_JOINTS, PUSHER_TOPIC
from dpa_ros.config.settings import MAX_SEED
from dpa_ros.errors import DpaError
from dpa_ros.observe.feeds import read_time
from dpa_ros.pusht.sim.drawing import IMAGE_SIZE, draw_image, draw_picture
from dpa_ros.pusht.sim.geometry import FIELD_SIZE, block_positions
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import CONTROL_PERIOD, MAX_STEPS, EpisodeResult, summary_line
from dpa_ros.ros.messages import image_message, joint_state_message, read_trajectory, time_message
from dpa_ros.ros.parameters import Parameters
from dpa_ros.ros.process import Spinner, logging_to, ros_session
from dpa_ros.ros.topics import DIAGNOSTICS, DISCOVERY_SECONDS, check_no_other_robot, node_name, other_robot, resolved
from dpa_ros.util.clock import SECOND, nanoseconds
from dpa_ros.util.video import open_video

logger = logging.getLogger(__name__)

_PERIOD = nanoseconds(CONTROL_PERIOD)
_REPEAT_SECONDS = 0.5
_RESET_SECONDS = 5.0
_STATUS_SECONDS = 3.0
_REMINDER_SECONDS = 20.0


@dataclass(frozen=True)
class SimSettings:
    mode: str = setting(
        "realtime",
        "`lockstep` waits for each chunk, and needs `use_sim_time` on the policy node. `realtime` keeps moving.",
        choices=("lockstep", "realtime"),
    )
    episodes: int = setting(5, "How many to play.", (1, 1_000_000))
    seed: int = setting(0, "The first episode's seed; each next one takes one more.", (0, MAX_SEED))
    max_steps: int = setting(MAX_STEPS, "The longest episode, in steps of 0.1 s.", (1, 1_000_000))
    image_size: int = setting(0, "The side of `image`, in pixels. 0 takes the policy's, or else 96.", (0, FIELD_SIZE))
    video: str = address("", "A .gif or .mp4 file to write, with each chunk drawn in.")
    policy_node: str = address("policy_node", "The node to reset between episodes.")
    timeout: float = setting(600.0, "Seconds to wait for the policy node, or for a chunk.", (0.1, 86_400))


class PushTNode(Node):
    def __init__(self, **options: Any) -> None:
        super().__init__("pusht_sim", automatically_declare_parameters_from_overrides=True, **options)
        parameters = Parameters(self, SimSettings, "restart the simulator to change a parameter")
        parameters.given.pop("use_sim_time", None)  # this node makes the simulated time, and never follows one
        self.settings = parse(SimSettings, parameters.given)
        parameters.declare(self.settings)
        self.results: list[EpisodeResult] = []
        self._lockstep = self.settings.mode == "lockstep"

        self.create_subscription(JointTrajectory, PUSHER_TOPIC, self._on_chunk, 10)
        self.create_subscription(DiagnosticArray, DIAGNOSTICS, self._on_diagnostics, 10)
        self._image = self.create_publisher(Image, "image", 100)
        self._pusher = self.create_publisher(JointState, "joint_states", 100)
        self._block = self.create_publisher(JointState, BLOCK_TOPIC, 100)
        self._picture = self.create_publisher(Image, "~/picture", 1)
        self._score = self.create_publisher(Float64, "~/score", 100)
        self._clock_topic = self.create_publisher(Clock, "/clock", 10) if self._lockstep else None
        self._reset: Any = self.create_client(Trigger, f"{self.settings.policy_node}/reset")
        self._get: Any = self.create_client(GetParameters, f"{self.settings.policy_node}/get_parameters")
        self._discovered_at = time.monotonic() + DISCOVERY_SECONDS
        self._policy_name = self.resolve_service_name(self.settings.policy_node)

        self._policy_side = IMAGE_SIZE
        self._policy_fields: dict[str, str] | None = None  # of its newest status
        self._now = SECOND  # a stamp of zero would mean "none"
        self._start_episode()

    def play(self, spin: Callable[[float], None]) -> None:
        """Plays every episode. `spin(seconds)` handles one callback, or waits that long for one."""
        self._spin = spin
        with ExitStack() as stack:
            self._film = stack.enter_context(open_video(self.settings.video)) if self.settings.video else None
            for seed in range(self.settings.seed, self.settings.seed + self.settings.episodes):
                world = PushT(seed, self.settings.max_steps)
                steps_per_chunk = self._reset_policy()
                self._now = self._now + _PERIOD if self._lockstep else time.time_ns()
                self._start_episode()
                if self._lockstep:
                    self._play_lockstep(world, steps_per_chunk)
                else:
                    self._play_realtime(world)
                self.results.append(world.result)
                self._score.publish(Float64(data=float(world.result.score)))
                print(world.result, flush=True)
            self._reset_policy()  # or it would take the silence that follows for a fault

    def _start_episode(self) -> None:
        self._episode_start = self._now
        self._chunk_stamp = -1
        self._times, self._targets = np.empty(0, np.int64), np.empty((0, 2))
        self._policy_status, self._policy_stopped = "", False

    def _play_lockstep(self, world: PushT, steps_per_chunk: int | None) -> None:
        self._publish(world)
        while not world.done:
            # Repeated, since /clock is best-effort, and a subscriber may have joined late.
            self._wait(self._has_answer, "a chunk", repeat=lambda: self._publish(world))
            if self._policy_stopped:
                raise self._gave_up("a chunk")
            for _ in range(steps_per_chunk or len(self._times)):
                self._step(world)
                if world.done:
                    break
                self._publish(world)

    def _has_answer(self) -> bool:
        return self._chunk_stamp == self._now or self._policy_stopped

    def _play_realtime(self, world: PushT) -> None:
        give_up = time.monotonic() + self.settings.timeout
        while not world.done:
            self._publish(world)
            due = self._now + _PERIOD
            if len(self._times):
                self._step(world)
            elif self._policy_stopped or time.monotonic() > give_up:
                raise self._gave_up("a chunk")
            self._now = due  # the steps count from the first chunk
            self._spin(0)
            while (remaining := due - time.time_ns()) > 0:
                self._spin(min(remaining / SECOND, CONTROL_PERIOD))

    def _step(self, world: PushT) -> None:
        # A point is the target throughout the period that ends at its time; the last one stays.
        first = min(int(np.searchsorted(self._times, self._now, side="right")), len(self._times) - 1)
        self._draw(world, self._targets[first:])
        world.step(self._targets[first])
        self._now += _PERIOD
        if world.done:
            self._draw(world, None)

    def _publish(self, world: PushT) -> None:
        check_no_other_robot(self)
        if self._clock_topic is not None:
            self._clock_topic.publish(Clock(clock=time_message(self._now)))
        state = world.state
        self._pusher.publish(joint_state_message(PUSHER_JOINTS, state[:2], self._now))
        self._block.publish(joint_state_message(BLOCK_JOINTS, block_positions(state), self._now))
        self._image.publish(image_message(draw_image(state, self.settings.image_size or self._policy_side), self._now))

    def _draw(self, world: PushT, chunk: np.ndarray | None) -> None:
        is_shown = self._picture.get_subscription_count() > 0
        if is_shown or self._film is not None:
            picture = draw_picture(world.state, chunk, f"seed {world.seed}  score {world.result.score:.2f}")
            if is_shown:
                self._picture.publish(image_message(picture, self._now))
            if self._film is not None:
                self._film(picture)

    def _reset_policy(self) -> int | None:
        """Returns how many steps the policy node takes between chunks, if it says."""
        self._check_policy_is_ours()
        reply = self._call(self._reset, Trigger.Request())
        if not reply.success:
            raise DpaError(f"the policy node refused a new episode: {reply.message}")
        return self._read_protocol()

    def _check_policy_is_ours(self) -> None:
        """A reset lifts a pause, so it must never reach a node that drives anything but this simulator."""

        def alone_until(is_done: Callable[[], bool], what: str) -> None:
            self._wait(is_done, what, self._check_alone)
            self._check_alone()

        alone_until(self._reset.service_is_ready, self._reset.srv_name)
        alone_until(lambda: time.monotonic() > self._discovered_at, "discovery")
        if self._get.service_is_ready():
            values = self._call(self._get, GetParameters.Request(names=["joints"])).values
            joints = [joint for value in values for joint in value.string_array_value if joint]
            if not set(joints) <= set(PUSHER_JOINTS):
                raise other_robot(f"{self._policy_name} drives {', '.join(joints)}")
        alone_until(lambda: self._policy_publishes(PUSHER_TOPIC), f"a publisher on {resolved(self, PUSHER_TOPIC)}")

    def _check_alone(self) -> None:
        check_no_other_robot(self)
        names = [f"{space.rstrip('/')}/{name}" for name, space in self.get_node_names_and_namespaces()]
        if names.count(self._policy_name) > 1:  # each would take the call
            raise other_robot(f"several nodes are called {self._policy_name}")

    def _call(self, client: Any, request: Any) -> Any:
        calls = [client.call_async(request)]

        def call_again() -> None:
            # A server that has not yet discovered its caller loses the reply.
            self._check_alone()
            calls.append(client.call_async(request))

        self._wait(lambda: calls[-1].done(), f"a reply from {client.srv_name}", call_again, _RESET_SECONDS)
        return calls[-1].result()

    def _read_protocol(self) -> int | None:
        """From the policy node's status. Another node that answers `reset` may have none."""
        patience = time.monotonic() + _STATUS_SECONDS

        def is_settled() -> bool:
            is_silent = time.monotonic() > patience and not self._policy_publishes(DIAGNOSTICS)
            return self._policy_fields is not None or is_silent

        self._wait(is_settled, "a status")
        fields = self._policy_fields = self._policy_fields or {}
        if sizes := fields.get("image_sizes"):
            self._policy_side = min(int(sizes.partition("x")[0]), FIELD_SIZE)
        wanted = str(self._lockstep).lower()
        if fields.get("use_sim_time", wanted) != wanted:
            raise DpaError(
                f"the policy node runs on {'real' if self._lockstep else 'simulated'} time, which mode "
                f"{self.settings.mode} cannot use; start it with use_sim_time:={wanted}"
            )
        if "replan_steps" in fields:
            return int(fields["replan_steps"])
        if self._lockstep and not self.results:
            logger.warning("The policy node's status gives no replan_steps, so each chunk is played to its end")
        return None

    def _policy_publishes(self, topic: str) -> bool:
        return self._policy_name in map(node_name, self.get_publishers_info_by_topic(resolved(self, topic)))

    def _wait(
        self,
        is_done: Callable[[], bool],
        what: str,
        repeat: Callable[[], None] | None = None,
        interval: float = _REPEAT_SECONDS,
    ) -> None:
        start = repeated = reminded = time.monotonic()
        while not is_done():
            wall = time.monotonic()
            if wall - start > self.settings.timeout:
                raise self._gave_up(what)
            if wall - reminded > _REMINDER_SECONDS:
                reminded = wall
                logger.info("Still waiting for %s", what)
            if repeat is not None and wall - repeated > interval:
                repeated = wall
                repeat()
            self._spin(0.05)

    def _gave_up(self, what: str) -> DpaError:
        status = f"it says {self._policy_status!r}" if self._policy_status else "is it running, in this ROS domain?"
        return DpaError(f"gave up waiting for {what} from the policy node; {status}")

    def _on_chunk(self, message: JointTrajectory) -> None:
        stamp = read_time(message.header.stamp) or self._now
        if stamp < self._episode_start:
            return
        try:
            self._times, self._targets = read_trajectory(message, PUSHER_JOINTS, self._now)
            self._chunk_stamp = stamp
        except ValueError as error:
            logger.warning("Ignoring a chunk: %s", error)

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        for status in message.status:
            if status.name != self._policy_name:
                continue
            self._policy_fields = {pair.key: pair.value for pair in status.values}
            if read_time(message.header.stamp) >= self._episode_start:
                self._policy_status, self._policy_stopped = status.message, status.level == DiagnosticStatus.ERROR


def run(arguments: Sequence[str]) -> int:
    with ros_session(arguments):
        node = PushTNode()
        try:
            with logging_to(node), Spinner(node) as spinner:
                node.play(spinner.spin_once)
        finally:
            print(summary_line(node.results), flush=True)
            node.destroy_node()
    return 0
