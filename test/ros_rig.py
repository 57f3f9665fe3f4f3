"""Real rclpy nodes in a namespace of their own, on a simulated clock, so that a busy machine trips no watchdog."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import ListParameters
from rclpy.executors import SingleThreadedExecutor, TimeoutException
from rclpy.parameter import Parameter
from robots import ARM, JOINTS, PERIOD, ROOT, START, Scripted
from rosgraph_msgs.msg import Clock
from std_srvs.srv import Trigger

from dpa_ros.config.robot import make_robot_config
from dpa_ros.ros.messages import image_message, joint_state_message, time_message
from dpa_ros.ros.policy import controller
from dpa_ros.ros.policy.node import PolicyNode
from dpa_ros.ros.tools import checker

PATIENCE = 120  # seconds; only a failing test waits this long
PICTURE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        # A destroyed lifecycle node keeps its DDS participant until it is collected, and on loopback only the first
        # 32 participants of a domain can be found.
        gc.collect()
        self.context = rclpy.Context()
        rclpy.init(args=[], context=self.context)
        self.callback(self.context.try_shutdown)
        self.executor = SingleThreadedExecutor(context=self.context)
        self.callback(self.executor.shutdown)
        self.namespace = f"/test_{uuid.uuid4().hex[:8]}"
        self.remaps = ["--ros-args", "-r", "/clock:=clock", "-r", "/diagnostics:=diagnostics"]
        self.options = {"context": self.context, "namespace": self.namespace, "cli_args": self.remaps}
        self.probe = self.add(rclpy.create_node("probe", **self.options))
        self.now = START
        self.node = None
        self.checkpoints, self.loads = {}, []  # policies besides `policy`, or errors; and what has been asked for
        self._publishers = {}
        self.diagnostics = self.listen(DiagnosticArray, "diagnostics")

    def add(self, node):
        self.executor.add_node(node)
        self.callback(node.destroy_node)
        return node

    def start(self, policy=None, base=ARM, **changes):
        """Starts a policy node in this process."""
        self.policy = policy or Scripted()
        given = [Parameter(name, value=value) for name, value in ({"use_sim_time": True} | base | changes).items()]
        self.node = self.add(PolicyNode(self._load, parameter_overrides=given, **self.options))
        self.callback(self.node.release)
        return self.node.start()

    def _load(self, values):
        self.loads.append(values.get("checkpoint"))
        if isinstance(policy := self.checkpoints.get(self.loads[-1], self.policy), Exception):
            raise policy
        return make_robot_config(values, policy.spec), policy

    def listen(self, kind, topic):
        received = []
        self.probe.create_subscription(kind, topic, received.append, 100)
        return received

    def publisher(self, kind, topic, qos=20):
        if topic not in self._publishers:
            self._publishers[topic] = self.probe.create_publisher(kind, topic, qos)
        return self._publishers[topic]

    def publish(self, topic, message):
        publisher = self.publisher(type(message), topic)
        self.until(publisher.get_subscription_count)
        publisher.publish(message)

    def set_clock(self, now):
        self.now = now
        clocks = [clock for node in self.executor.get_nodes() if (clock := node.get_clock()).ros_time_is_active]
        self.until(
            lambda: all(clock.now().nanoseconds == now for clock in clocks),
            lambda: self.publish("clock", Clock(clock=time_message(now))),
        )

    def settle(self):
        """Runs every callback that is ready, and those that they make ready."""
        idle, awaiting = 0, set()  # a service that awaits is always ready, and makes nothing ready
        for _ in range(200):  # on a slow machine, a timer may be too
            try:
                handler, *_ = self.executor.wait_for_ready_callbacks(timeout_sec=0)
            except TimeoutException:  # the end of a round
                if (idle := idle + 1) == 2:
                    return
            else:
                handler()
                handler.result()
                if handler.done() or handler not in awaiting:
                    idle = 0
                    awaiting.add(handler)

    def tick(self, duration):
        """Moves on the policy node and a mock robot, by a step whose outcome the machine's speed does not change.

        The node's timers and its wait for a new listener go by the wall's clock, which these steps would outrun.
        """
        runner = self.node.runner
        self.set_clock(self.now + duration)
        self.settle()
        runner.publishers.poll()
        self.until(lambda: all(map(is_known, runner.publishers.all)))
        runner._update()
        self.until(lambda: runner._pending is None)
        self.settle()

    def step(self, count=1, *, camera=True, joints=True, positions=(0.0, 0.1, 0.2)):
        """Moves on by control periods, and lets the node finish whatever each one starts."""
        for _ in range(count):
            self.set_clock(self.now + PERIOD)
            buffer = self.node.runner.supervisor.buffer
            if camera:
                self.deliver("image", image_message(PICTURE, self.now), buffer.cameras["camera"])
            if joints:
                self.deliver("joint_states", joint_state_message(JOINTS, positions, self.now), buffer.joints["elbow"])
            self.until(lambda: self.node.runner._pending is None)

    def deliver(self, topic, message, stream):
        count, sent = stream.received, time.monotonic()
        self.publish(topic, message)

        def resend():  # best-effort delivery may lose it
            nonlocal sent
            if time.monotonic() - sent > 2:
                sent = time.monotonic()
                self.publish(topic, message)

        self.until(lambda: stream.received > count, resend)

    def until(self, is_done, meanwhile=lambda: None):
        end = time.monotonic() + PATIENCE
        while not (result := is_done()):
            assert time.monotonic() < end, f"timed out; the policy node's last status was {self.status}"
            meanwhile()
            for _ in range(3):
                self.executor.spin_once(timeout_sec=0.003)
        return result

    def call(self, service, kind=Trigger, meanwhile=lambda: None, **request):
        client = self.probe.create_client(kind, f"policy_node/{service}")
        self.until(client.service_is_ready)
        if self.node is None:
            self.greet("policy_node")()
        future = client.call_async(kind.Request(**request))
        self.until(future.done, meanwhile)
        return future.result()

    def greet(self, node):
        """Returns a function that waits for a reply from a node in another process.

        A process loses what comes from, or should go to, an endpoint that it has yet to discover. It discovers them in
        the order of their making, so after a reply it knows all that the rig had before this greeting.
        """
        client = self.probe.create_client(ListParameters, f"{node}/list_parameters")
        self.until(client.service_is_ready)

        def round_trip():
            calls, asked = [], -np.inf

            def ask():
                nonlocal asked
                if time.monotonic() > asked + 1:
                    asked = time.monotonic()
                    calls.append(client.call_async(ListParameters.Request()))

            self.until(lambda: any(call.done() for call in calls), ask)

        return round_trip

    def check(self, robot, policy, seconds):
        """The report of `dpa check`. Its waits count only the time for which the nodes have been spun."""
        wall = time.monotonic()

        def spin(timeout):
            nonlocal wall
            start = time.monotonic()
            self.executor.spin_once(timeout_sec=timeout)
            wall += min(time.monotonic() - start, 0.005)

        node = self.add(checker.Checker(robot, policy, **self.options))
        with pytest.MonkeyPatch.context() as patch:
            for module in (checker, controller):
                patch.setattr(module, "time", SimpleNamespace(monotonic=lambda: wall, perf_counter=lambda: wall))
            return "\n".join(map(str, node.check(spin, seconds))).replace(f"{self.namespace}/", "")

    @property
    def status(self):
        if not self.diagnostics:
            return {}
        status = self.diagnostics[-1].status[0]
        return {pair.key: pair.value for pair in status.values} | {"message": status.message, "level": status.level}

    def until_status(self, words):
        self.until(lambda: words in self.status.get("message", ""))
        return self.status

    def next_status(self):
        """One that is made after this call. `status` may be a second old."""
        self.settle()
        count = len(self.diagnostics)
        self.until(lambda: len(self.diagnostics) > count)
        return self.status

    def spawn(self, module, host=(), **parameters):
        """A node in a process of its own, in this namespace."""
        arguments = [*self.remaps, "-r", f"__ns:={self.namespace}"]
        for name, value in parameters.items():
            arguments += ["-p", f"{name}:={value}"]
        return self.enter_context(running(*host, sys.executable, "-m", f"dpa_ros.cli.{module}", *arguments))

    def finish(self, process):
        self.until(lambda: process.poll() is not None)
        return process.returncode, process.stdout.read()


def is_known(publisher):
    return (publisher.info.listens and not publisher.info.has_silent_manager) or publisher._matched_at is None


def require_ros2_launch():
    pytest.importorskip("launch_ros")
    packages = pytest.importorskip("ament_index_python").get_packages_with_prefixes()
    if not shutil.which("ros2") or "dpa_ros" not in packages:
        pytest.skip("needs the ros2 command, and dpa_ros built with colcon and sourced")


@contextmanager
def running(*command, stdin=None, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **environment):
    """A process group, by default with stderr in stdout, that is gone when the block ends."""
    paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "test"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        list(map(str, command)),
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        text=True,
        env=os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"} | environment,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(15)
