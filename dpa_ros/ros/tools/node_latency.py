"""node-eval: from a camera's `publish` until the trajectory arrives, timed in the mock robot's process."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from trajectory_msgs.msg import JointTrajectory

from dpa_ros.bench.models import seeded_observation
from dpa_ros.bench.report import Report
from dpa_ros.bench.settings import BenchSettings
from dpa_ros.bench.suite import Suite
from dpa_ros.bench.timing import describe_hardware, time_calls, warm_up
from dpa_ros.checkpoint.native import save_native
from dpa_ros.config.fields import parse
from dpa_ros.config.robot import RobotConfig, make_robot_config
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import DpaError, InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.observe.feeds import read_time
from dpa_ros.policy import Policy
from dpa_ros.ros.messages import time_message
from dpa_ros.ros.mock.node import Behaviour, MockRobotNode
from dpa_ros.ros.process import Spinner
from dpa_ros.ros.topics import DIAGNOSTICS, seen_topic
from dpa_ros.spec import PolicySpec
from dpa_ros.util.clock import MILLISECOND
from dpa_ros.util.text import Column, Row, format_seconds

COLUMNS = (
    Column("model", "model"),
    Column("engine", "engine"),
    Column("precision", "precision"),
    Column("encoding", "frames"),
    Column("evals", "evals"),
    Column("median_seconds", "median", format_seconds),
    Column("p95_seconds", "p95", format_seconds),
    Column("bare_seconds", "bare node", format_seconds),
    Column("predict_seconds", "predict()", format_seconds),
    Column("rest_seconds", "the rest", format_seconds),
    Column("cores", "of a core", "{:.0%}".format),
    Column("ready_seconds", "ready", format_seconds),
)
_CAMERA_RATE = 30.06  # at exactly 30, one run's frames would all meet the node's timers at the same phase
_FRAME_AGE = 20 * MILLISECOND  # as a real frame's when it is sent, so that the joints have passed its stamp
_UNTIMED, _BARE_EVALS = 3, 50
_PATIENCE_SECONDS = 120
_JOINT_RANGE = 0.02  # radians: even random weights then keep within the limits
# The least that an rclpy node can do, over the policy node's transport. Its arguments are a type and the topics.
_BARE_NODE = """
import sys
from dpa_ros.ros.transport import use_udp
use_udp()
import rclpy, sensor_msgs.msg, trajectory_msgs.msg
rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
node, stamps = rclpy.create_node("bare_node"), dict.fromkeys(sys.argv[2 : sys.argv.index("--ros-args")])
publisher = node.create_publisher(trajectory_msgs.msg.JointTrajectory, "bare", 1)
def answer(topic, frame):
    stamps[topic] = frame.header.stamp
    if all(stamp == frame.header.stamp for stamp in stamps.values()):
        publisher.publish(trajectory_msgs.msg.JointTrajectory(header=frame.header))
for topic in stamps:
    node.create_subscription(getattr(sensor_msgs.msg, sys.argv[1]), topic, (lambda t: lambda m: answer(t, m))(topic), 5)
rclpy.spin(node)
"""


class TimedRobot(MockRobotNode):
    """A trajectory does not say which frame it answers. `~/seen` does, and the node publishes that just after it."""

    def __init__(self, robot: RobotConfig, encoding: str, **options: Any) -> None:
        super().__init__(robot, camera_rate=_CAMERA_RATE, behaviour=Behaviour(from_desired_state=True), **options)
        self.seconds: list[float] = []
        self.status = DiagnosticStatus()
        self._sent: dict[int, float] = {}  # by stamp
        self._command: tuple[object, float] = (None, 0)  # the last one, and when its first copy came
        self.frame_type = type(self._cameras[0][1][0]).__name__
        for message in (message for _, messages in self._cameras for message in messages if encoding == "yuyv"):
            message.encoding, message.step = encoding, 2 * message.width
            del message.data[message.step * message.height :]
        seen = seen_topic(robot.spec.cameras[0].name).replace("~", "policy_node")
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self.create_subscription(Image, seen, lambda picture: self._note(picture, self._command[1]), 1)
        self.create_subscription(JointTrajectory, "bare", lambda answer: self._note(answer, time.perf_counter()), 1)
        self.create_subscription(DiagnosticStatus, "policy_node/status", partial(setattr, self, "status"), latched)
        # A trajectory has arrived before rclpy unpacks its points, which takes far longer than in a controller.
        for subscription in (self.interfaces[0].node or self).subscriptions:
            subscription.raw = subscription.topic_name.endswith(self.interfaces[0].topic)

    def _publish_frames(self) -> None:
        stamp, self._frames = self._time() - _FRAME_AGE, self._frames + 1
        for publisher, messages in self._cameras:
            message = messages[self._frames % len(messages)]
            message.header.stamp = time_message(stamp)
            self._sent[stamp] = time.perf_counter()
            publisher.publish(message)

    def _on_command(self, interface: Any, message: Any) -> None:
        if message != self._command[0]:
            self._command = message, time.perf_counter()
            self._take(interface, deserialize_message(message, JointTrajectory))

    def _note(self, answer: Any, arrival: float) -> None:
        if arrival > (sent := self._sent.get(read_time(answer.header.stamp), math.inf)):
            self.seconds.append(arrival - sent)


def bench_node_latency(suite: Suite) -> Report:
    settings = suite.settings
    report = Report("node-eval", "From a frame to a command", describe_hardware(suite.device), COLUMNS)
    for name, model in suite.models():
        if not model.spec.cameras:
            raise InputError(f"{name} has no camera, so there is no frame to time from; use latency-eval")
        with tempfile.TemporaryDirectory() as folder:
            save_native(model, Path(folder))
            for engine in settings.engines or [""]:
                for precision in settings.precisions:
                    own = {"checkpoint": folder, "device": str(suite.device), "engine": engine, "precision": precision}
                    facts = {"model": name, "precision": precision, **_time_predict(settings, model, own)}
                    for encoding in settings.encodings:
                        report.rows.append(facts | _time_node(settings, model.spec, own, facts, encoding))
    report.notes.append("The rest is the median, less the bare node's and less that of predict() in a loop.")
    return report


def _time_predict(settings: BenchSettings, model: DiffusionPolicy, own: dict[str, Any]) -> Row:
    options = {"engine": own["engine"] or None, "precision": own["precision"]}
    policy = Policy(model, settings.accelerated, own["device"], settings.sampler, settings.steps, **options)
    warm_up(predict := partial(policy.predict, seeded_observation(model.spec)))
    sampler, seconds = policy.spec.sampler, time_calls(predict, settings.count, time_limit=1).median
    return {"engine": policy.engine_name, "sampler": sampler.kind, "steps": sampler.steps, "predict_seconds": seconds}


def _time_node(settings: BenchSettings, spec: PolicySpec, own: dict[str, Any], facts: Row, encoding: str) -> Row:
    given = dict(map(_parameter, settings.parameters))
    values = own | {name: facts[name] for name in ("engine", "sampler", "steps")} | {"threads": settings.threads or 0}
    values |= _arm_for(spec, encoding, parse(NodeSettings, given).rate or 30, facts["predict_seconds"]) | given
    config, namespace = make_robot_config(values, spec), f"/dpa_bench_{os.getpid()}"
    (path := Path(own["checkpoint"], "robot.yaml")).write_text(yaml.safe_dump(values))
    ros = ["--ros-args", "-r", f"__ns:={namespace}", "-r", f"{DIAGNOSTICS}:=diagnostics", "--log-level", "warn"]
    size = settings.camera_size or spec.cameras[0].size
    robot = TimedRobot(config, encoding, camera_size=size, joint_rate=settings.joint_rate, namespace=namespace)
    try:
        topics = [config.inputs[camera.name].topic for camera in spec.cameras]
        with Spinner(robot) as spinner:
            timed = partial(_time_answers, robot, spinner)
            bare = timed(["-c", _BARE_NODE, robot.frame_type, *topics, *ros], min(settings.count, _BARE_EVALS))
            row = timed(["-m", "dpa_ros.cli.policy_node", *ros, "-p", f"config:={path}"], settings.count)
    finally:
        robot.destroy_node()
    rest = row["median_seconds"] - bare["median_seconds"] - facts["predict_seconds"]
    return {"encoding": encoding, **row, "bare_seconds": bare["median_seconds"], "rest_seconds": rest}


def _parameter(text: str) -> tuple[str, object]:
    name, sign, value = text.partition(":=")
    with suppress(yaml.YAMLError):
        if sign:
            return name, yaml.safe_load(value)
    raise InputError(f"cannot read the parameter {text!r}; write it as ROS does, as in rate:=10")


def _arm_for(spec: PolicySpec, encoding: str, rate: float, predict_seconds: float) -> dict[str, Any]:
    """Whatever the actions mean, each moves a joint of one trajectory controller. There is a pause between chunks."""
    joints = [f"joint_{index}" for index in range(spec.action_dim)]
    replan_steps = min(max(4, math.ceil(2 * predict_seconds * rate)), spec.future_steps)
    values = {"rate": rate, "action_space": "joint_position", "joints": joints, "replan_steps": replan_steps}
    values |= {"controllers.arm.topic": "arm/joint_trajectory", "inference_timeout": _PATIENCE_SECONDS}
    for joint, scale, offset in zip(joints, spec.action.scale, spec.action.offset, strict=True):
        values |= {f"per_joint.{joint}.scale": 2 * (scale or 1) / _JOINT_RANGE, f"per_joint.{joint}.offset": offset}
    for index, item in enumerate(spec.inputs):
        if item in spec.cameras:
            values[f"inputs.{item.name}.topic"] = f"camera_{index}" + "/compressed" * (encoding == "jpeg")
        elif item.shape == (len(joints),):
            values[f"inputs.{item.name}.joints"] = joints
        else:
            values[f"inputs.{item.name}.topic"] = f"vector_{index}"
    return values


def _time_answers(robot: TimedRobot, spinner: Spinner, arguments: Sequence[str], count: int) -> Row:
    def spin_until(is_done: Callable[[], object]) -> tuple[float, float]:
        """Returns the time, and the processor time that the node has used."""
        answers, end = -1, 0.0
        while not is_done():
            if answers != len(robot.seconds):
                answers, end = len(robot.seconds), time.monotonic() + _PATIENCE_SECONDS
            if process.poll() is not None or robot.status.level == DiagnosticStatus.ERROR or time.monotonic() > end:
                raise DpaError(f"the node gave no more commands ({robot.status.message or 'no status'}); see its log")
            spinner.spin_once()
        ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return time.monotonic(), sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    robot.seconds, began = [], time.monotonic()
    with subprocess.Popen([sys.executable, *arguments]) as process:
        try:
            ready, _ = spin_until(lambda: robot.seconds)
            start = spin_until(lambda: len(robot.seconds) >= _UNTIMED)
            wall, used = np.subtract(spin_until(lambda: len(robot.seconds) >= _UNTIMED + count), start).tolist()
        finally:
            process.terminate()
    median, p95 = np.percentile(robot.seconds[_UNTIMED:], [50, 95]).tolist()
    times = {"median_seconds": median, "p95_seconds": p95, "ready_seconds": ready - began}
    return {"evals": count, **times, "cores": used / wall}
