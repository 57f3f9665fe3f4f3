"""The control loop with the mock robot's Cartesian controller and gripper, on a clock that the test turns."""

from dataclasses import replace

import numpy as np
from robots import START, Bench, Scripted, arm_spec
from world import TICK, Wire

from dpa_ros.config import rotations
from dpa_ros.control.outputs.publisher import ControllerInfo, Goal
from dpa_ros.mock.controllers import CYCLE, CartesianController, GripperController
from dpa_ros.mock.hardware import Arm, Hand
from dpa_ros.mock.peaks import PosePeaks
from dpa_ros.spec import ActionSpec, ImageInput, VectorInput
from dpa_ros.util.clock import MILLISECOND, SECOND

HOME = (0.4, 0.0, 0.3, 1.0, 0.0, 0.0, 0.0)  # pointing down, where w changes its sign
OPEN = 0.08
PARTS = ["hand.position", "hand.quaternion_xyzw", "finger"]
HAND = {
    "action_space": "end_effector_pose",
    "action_reference": "absolute",
    "joints": ["finger"],
    "poses.hand.topic": "pose",
    "inputs.state.parts": PARTS,
    "action_parts": PARTS,
    "controllers.arm.type": "pose",
    "controllers.arm.topic": "arm/target_frame",
    "controllers.gripper.type": "gripper_action",
    "controllers.gripper.topic": "gripper/gripper_cmd",
    "per_joint.finger.min": 0.0,
    "per_joint.finger.max": OPEN,
}


def hand_spec(*more_inputs):
    middle, spread = (*HOME, OPEN / 2), (0.2,) * 7 + (OPEN / 2,)
    state = VectorInput("state", (1.0,) * 8, tuple(-value for value in middle))
    return arm_spec(inputs=(ImageInput("camera", (32, 32)), state, *more_inputs), action=ActionSpec(spread, middle))


class Reaching(Scripted):
    """Moves on at `velocity` and turns at `spin`, along the base's axes, with quaternions of either sign."""

    def __init__(self, velocity=(0.05, 0, 0), spin=(0, 0, 0.3), seed=0):
        super().__init__(hand_spec())
        self.velocity, self.spin, self.finger = np.array(velocity, float), np.array(spin, float), OPEN / 2
        self.random = np.random.default_rng(seed)

    def predict(self, observation, committed=None, guide=None, whole_horizon=False):
        held = np.empty((0, self.spec.action_dim)) if committed is None else committed
        start = held[-1] if len(held) else observation["state"][-1]
        seconds = np.arange(1, self.spec.future_steps - len(held) + 1)[:, None] / 10
        turned = rotations.multiply(rotations.from_vector(seconds * self.spin), start[3:7])
        turned *= self.random.choice([-1, 1], seconds.shape)
        rows = np.hstack([start[:3] + seconds * self.velocity, turned, 0 * seconds + self.finger])
        return self.tamper(np.vstack([held, rows[:, : self.spec.action_dim]]).astype(np.float32))


class Flailing(Reaching):
    """Takes a new direction and a new axis in each chunk, with no thought of any limit."""

    def __init__(self, seed, speed):
        super().__init__(seed=seed)
        self.speed = speed

    def predict(self, *arguments, **options):
        self.velocity, self.spin = self.random.normal(size=(2, 3)) * self.speed * [[1], [4]]
        self.finger = self.random.uniform(-OPEN, 2 * OPEN)
        return super().predict(*arguments, **options)


class GripperPublisher:
    def __init__(self, world):
        self.controller = GripperController(Arm(["finger"], [OPEN / 2], 0), START, speed=2 * OPEN)
        self.controller.activate()
        self.info, self.answer, self.goals, self._world = ControllerInfo(listens=True), Goal.ACCEPTED, [], world

    def send_point(self, position):
        self.goals.append((self._world.now, float(position[0])))
        self.info = replace(self.info, goal=self.answer)
        if self.answer is Goal.ACCEPTED:
            self.controller.receive(position)


class PoseWorld(Bench):
    """`commands` has what the Cartesian controller gave the hand in each cycle, and `sent_poses` what it was sent."""

    def __init__(self, policy=None, delay=0, *, pose=HOME, lag=0.05, loss=0.0, jitter=MILLISECOND, seed=0, **changes):
        self.arm = self.hand = Hand("hand", pose, lag)
        self.controller = CartesianController(self.hand, START, "base")
        self.controller.activate()
        self.gripper, self.info, self.poses_on = GripperPublisher(self), ControllerInfo(listens=True), True
        self.down, self.up = (Wire(np.random.default_rng([seed, way]), loss, jitter) for way in range(2))
        self.commands, self.sent_poses = [self.controller.command], []
        super().__init__(policy or Reaching(), delay, **HAND | changes)

    def make_publishers(self, robot):
        return super().make_publishers(robot) if robot.settings.shadow else [self, self.gripper]

    def send_point(self, pose):
        self.sent_poses.append(pose)
        self.down.put(pose, self.now)

    def read_pose(self, pose, stamp=None):
        self.buffer.add_pose("hand", stamp or self.now, "base", list(pose), self.now)

    def run(self, seconds, each_tick=lambda: None):
        for _ in range(round(seconds * SECOND / TICK)):
            self.now += TICK
            for pose in self.down.take(self.now):
                self.controller.receive_pose(pose, "base")
            self.controller.cycle(self.now)
            self.gripper.controller.cycle(self.now)
            self.commands.append(self.controller.command)
            if self.poses_on:
                self.up.put((self.hand.positions, self.now - CYCLE), self.now - CYCLE)
            each_tick()
            for reading in self.up.take(self.now):
                self.read_pose(*reading)
            if self.joints_on:
                self.joints(names=["finger"], positions=self.gripper.controller.arm.positions.tolist())
            if self.camera_on and self._ticks % 3 == 0:
                self.frame(self.now - 20 * MILLISECOND)
            self._ticks += 1
            self.think()
        return self

    def peaks(self):
        """The largest speed in one cycle and acceleration over five, linear and angular, as shares of their limits."""
        peaks, limits = PosePeaks(self.commands[0], TICK), self.supervisor.robot.pose_limits["hand"]
        peaks.add(self.commands)
        return np.append(peaks.step * SECOND / TICK / limits.speed, peaks.acceleration / limits.acceleration)

    @property
    def is_resting(self):
        return not np.ptp(self.commands[-10:], axis=0).any()
