"""A small arm, a policy for it, and a control loop on a clock that the test turns."""

import copy
from pathlib import Path

import numpy as np

from dpa_ros.config.changes import check_change
from dpa_ros.config.fields import parse
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import NodeSettings
from dpa_ros.control.outputs.publisher import ControllerInfo
from dpa_ros.control.supervisor import Supervisor
from dpa_ros.observe.images import RawFrame
from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, PolicySpec, SamplerSpec, UnetSpec, VectorInput
from dpa_ros.util.clock import MILLISECOND, SECOND

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "config" / "example_arm.yaml"
JOINTS = ("shoulder", "elbow", "gripper")
ARM = {"rate": 10, "action_space": "joint_position", "joints": list(JOINTS)}
START = 1000 * SECOND
PERIOD = 100 * MILLISECOND
_SMALL = {"unet": UnetSpec((16, 32), time_size=16), "sampler": SamplerSpec("ddim", 2, prediction="v_prediction")}


def arm_spec(**changes):
    """One camera and three joints that stay within 0.3 of zero."""
    bounds = {"low": (-0.3,) * 3, "high": (0.3,) * 3}
    fields = {
        "inputs": (ImageInput("camera", (32, 32)), VectorInput("state", (1 / 0.3,) * 3, (0.0,) * 3, **bounds)),
        "action": ActionSpec((0.3,) * 3, (0.0,) * 3, **bounds),
        "encoders": (EncoderSpec(width=16),),
    }
    return PolicySpec(**_SMALL | fields | changes)


def example_spec():
    """What config/example_arm.yaml is written for: degrees, and a gripper near the middle of 0 to 100."""
    middle = (0.0,) * 5 + (50.0,)
    bounds = {"low": tuple(value - 20 for value in middle), "high": tuple(value + 20 for value in middle)}
    state = VectorInput("observation.state", (0.05,) * 6, tuple(-value / 20 for value in middle), **bounds)
    cameras = [ImageInput(f"observation.images.{name}", (48, 64)) for name in ("top", "wrist")]
    action = ActionSpec((20.0,) * 6, middle, **bounds)
    return PolicySpec((state, *cameras), action, (EncoderSpec(width=16),), **_SMALL)


def make_arm(spec=None, **changes):
    return RobotConfig(parse(NodeSettings, ARM | changes), spec or arm_spec())


def flat_frame(grey, size=(32, 32)):
    return RawFrame(bytes([grey % 256]) * (size[0] * size[1]), "mono8", *size, size[1])


class Scripted:
    """A policy whose every joint moves on from the observed state at `speed` a second, and keeps what is committed."""

    engine_name = "scripted"

    def __init__(self, spec=None, speed=0.2):
        self.spec, self.speed = spec or arm_spec(), speed
        self.calls, self.guides, self.resets = [], [], 0
        self.tamper = lambda actions: actions

    def reset(self):
        self.resets += 1

    def predict(self, observation, committed=None, guide=None, whole_horizon=False):
        self.guides.append(guide)
        self.calls.append((copy.deepcopy(observation), committed))
        held = np.empty((0, self.spec.action_dim)) if committed is None else committed
        start = held[-1] if len(held) else observation["state"][-1]
        steps = np.arange(1, self.spec.future_steps - len(held) + 1)[:, None]
        return self.tamper(np.vstack([held, start + steps * self.speed / 10]).astype(np.float32))


class Recorder:
    """A publisher with a listener that says nothing of itself."""

    def __init__(self):
        self.info, self.commands, self.points = ControllerInfo(listens=True), [], []
        self.send, self.send_point = self.commands.append, self.points.append

    def take_state(self):
        return None


class Bench:
    """Turns the clock in ticks of 10 ms: joints each tick, a frame every third, and inference that takes `delay`.

    The joints stay at `joint_positions`. `sent` has each chunk's plan, and `publisher` what went out.
    """

    def __init__(self, policy=None, delay=0, **changes):
        self.policy, self.delay, self.values = policy or Scripted(), delay, changes
        self.skills = {}  # besides `policy`
        self.now = START
        self.sent, self.events = [], []
        self.joint_positions = np.zeros(self.policy.spec.action_dim)
        self.camera_on = self.joints_on = True
        robot = make_arm(self.policy.spec, **changes)
        self.publishers = self.make_publishers(robot)
        self.publisher = self.publishers[0]
        self.supervisor = Supervisor(robot, self.clock, self.publishers, self.steady)
        self.buffer = self.supervisor.buffer
        self.supervisor.activate()
        self._pending, self._ticks = None, 0

    steady, ticks_an_update = None, 1

    def clock(self):
        return self.now

    def make_publishers(self, robot):
        return [Recorder() for _ in robot.outputs]

    def change(self, **changes):
        """As setting parameters does."""
        values = self.values | changes
        robot = make_arm(self.skills.get(values.get("skill"), self.policy).spec, **values)
        check_change(self.supervisor.robot, robot)
        self.values = values
        self.supervisor.change(robot, self.make_publishers)
        return self

    def until(self, is_done, seconds=10):
        for _ in range(seconds * 100):
            if is_done():
                return self
            self.run(0.01)
        raise AssertionError(f"timed out: {self.supervisor.status}")

    @property
    def cause(self):
        return str(self.supervisor.status.stop or "")

    def frame(self, stamp=None, grey=0):
        self.buffer.add_frame("camera", self.now if stamp is None else stamp, lambda: flat_frame(grey), self.now)

    def joints(self, stamp=None, names=JOINTS, positions=None):
        positions = self.joint_positions.tolist() if positions is None else positions
        self.buffer.add_joints("joint_states", self.now if stamp is None else stamp, names, positions, self.now)

    def think(self):
        if self._ticks % self.ticks_an_update == 0:
            self.supervisor.update()
        self.supervisor.stream()
        if (request := self.supervisor.next_request()) is not None:
            self._pending = self.now + self.delay, request
        if self._pending and self.now >= self._pending[0]:
            request, self._pending = self._pending[1], None
            event = self.supervisor.finish(
                request.run(self.skills.get(self.supervisor.robot.settings.skill, self.policy))
            )
            self.events.append(event)
            self.sent += [event.plan] * (event.plan is not None)

    @property
    def pace(self):
        return self.supervisor.status.pace

    def run(self, seconds, each_tick=lambda: None):
        for _ in range(round(seconds * 100)):
            self.now += 10 * MILLISECOND
            each_tick()
            if self.joints_on:
                self.joints()
            if self.camera_on and self._ticks % 3 == 0:
                self.frame()
            self._ticks += 1
            self.think()
        return self


MOBILE = {
    "joints": ["elbow", "x", "theta"],
    "action_parts": ["elbow", "x.velocity", "theta.velocity"],
    "inputs.state.joints": ["elbow"],
    "controllers.arm.topic": "arm",
    "controllers.arm.type": "stream",
    "controllers.base.topic": "cmd_vel",
    "controllers.base.type": "twist",
    "controllers.base.joints": ["x", "theta"],
}


def driving(velocities=(0.2, -0.4)):
    """A policy for `MOBILE`, whose elbow moves at 0.1 a second."""
    policy = Scripted(arm_spec(inputs=(ImageInput("camera", (32, 32)), VectorInput("state", (1.0,), (0.0,)))))
    policy.predict = lambda observation, committed=None, **_: np.column_stack(
        [
            (observation["state"][-1, 0] if committed is None else committed[0, 0] - 0.01) + 0.01 * np.arange(1, 16),
            np.tile(velocities, (15, 1)),
        ]
    )
    return policy


class Mobile(Bench):
    """The arm follows exactly, and nothing reads the base."""

    def __init__(self, policy=None, delay=0, **changes):
        self.arm = self.base = None
        super().__init__(policy or driving(), delay, **MOBILE | changes)

    def make_publishers(self, robot):
        publishers = super().make_publishers(robot)
        if self.arm is None:  # the first ones, which a change to shadow mode replaces
            self.arm, self.base = (own.points for own in publishers)
        return publishers

    def joints(self):
        super().joints(names=["elbow"], positions=list(self.arm[-1]) if self.arm else [0.0])

    def assert_within_limits(self):
        limits, sent = self.supervisor.robot.limits, np.array([[0, 0], *self.base])
        assert (np.abs(sent) <= 1.001 * limits.speed[1:]).all()
        assert (np.abs(np.diff(sent, axis=0)) <= 0.01 * limits.acceleration[1:]).all()
