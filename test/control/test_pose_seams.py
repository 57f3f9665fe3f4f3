"""Two arms through the whole loop, in every convention: seams, a stop and a resume, and shadow mode."""

import numpy as np
import pytest
from pose_robots import (
    NO_FINGER,
    TOOL,
    TOOL_MATRIX,
    as_matrix,
    as_nine,
    as_pose,
    from_nine,
    make_hand,
    matrix,
    pose_spec,
    step_to,
    stepped,
)
from pose_world import HOME, PoseWorld, Reaching, hand_spec
from robots import PERIOD, START, Recorder, Scripted
from scipy.spatial.transform import Rotation

from dpa_ros.config.settings import ACTION_REFERENCES
from dpa_ros.control.status import Cause, State
from dpa_ros.control.supervisor import Supervisor
from dpa_ros.spec import VectorInput
from dpa_ros.util.clock import MILLISECOND

TICK, DELAY = 10 * MILLISECOND, 230 * MILLISECOND
NAMES = ("hand", "other")
PARTS = [f"{name}.{part}" for name in NAMES for part in ("position", "rotation_6d")]
OFFSETS = (TOOL_MATRIX, np.eye(4))
LINKS = [  # each turns through pi
    matrix([0.4, 0.2, 0.3], Rotation.from_rotvec([0, 0, 3.0])),
    matrix([0.5, -0.2, 0.2], Rotation.from_rotvec([-3.0, 0, 0])),
]
STEPS = [  # of each tool in one period, along the base's axes
    matrix([0.004, 0, -0.002], Rotation.from_rotvec([0, 0, 0.02])),
    matrix([0, 0.003, 0.004], Rotation.from_rotvec([-0.02, 0, 0])),
]


class Steady(Scripted):
    """Goes on by `STEPS` from its last committed row, which it reads in its own convention."""

    def __init__(self, reference):
        super().__init__(pose_spec(18, state=18))
        self.reference, self.along_tool = reference, reference in ("relative", "delta_tool")

    def predict(self, observation, committed=None, guide=None, whole_horizon=False):
        held = np.empty((0, 18)) if committed is None else committed
        arms = zip(np.split(observation["state"][-1], 2), np.split(held, 2, axis=1), STEPS, strict=True)
        return np.hstack([self._rows(from_nine(state), own, step) for state, own, step in arms]).astype(np.float32)

    def _rows(self, tool, held, step):
        origin, rows = np.eye(4) if self.reference == "absolute" else tool, list(held)
        for index in range(self.spec.future_steps):
            if index < len(held):
                tool = stepped(origin, from_nine(held[index]), self.along_tool)
            else:
                tool = stepped(tool, step, along_tool=False)
                rows.append(as_nine(step_to(origin, tool, self.along_tool)))
            origin = tool if self.reference.startswith("delta") else origin
        return rows


class TwoArms:
    """Each is where it was sent a tick ago, and writes its quaternion with either sign."""

    def __init__(self, reference):
        changes = NO_FINGER | TOOL | {"inputs.state.parts": PARTS, "action_parts": PARTS, "poses.other.topic": "other"}
        changes |= {"controllers.second.type": "pose", "controllers.second.topic": "second"}
        changes |= {"controllers.second.pose": "other", "controllers.arm.pose": "hand"}
        self.policy, self.publishers, self.now, self._pending = Steady(reference), [Recorder(), Recorder()], START, None
        robot = make_hand(self.policy.spec, **changes, action_reference=reference, replan_steps=4)
        self.supervisor = Supervisor(robot, lambda: self.now, self.publishers)
        self.supervisor.activate()

    def links(self):
        return [
            publisher.points[-1] if publisher.points else as_pose(link)
            for publisher, link in zip(self.publishers, LINKS, strict=True)
        ]

    def run(self, periods):
        """Returns the tools' poses."""
        supervisor = self.supervisor
        for _ in range(periods * PERIOD // TICK):
            self.now += TICK
            for name, link in zip(NAMES, self.links(), strict=True):
                signs = np.repeat([1, (-1) ** (self.now // TICK)], [3, 4])
                supervisor.buffer.add_pose(name, self.now, name, link * signs, self.now)
            supervisor.update()
            supervisor.stream()
            if request := supervisor.next_request():
                self._pending = self.now + DELAY, request
            if self._pending and self.now >= self._pending[0]:
                request, self._pending = self._pending[1], None
                supervisor.finish(request.run(self.policy))
        return [as_matrix(link) @ offset for link, offset in zip(self.links(), OFFSETS, strict=True)]


@pytest.mark.parametrize("reference", ACTION_REFERENCES)
def test_each_tool_takes_one_step_a_period_across_seams_and_after_a_stop(reference):
    arms = TwoArms(reference)
    for _ in range(2):
        before, after = arms.run(12), arms.run(12)
        assert arms.supervisor.state is State.RUNNING, arms.supervisor.status.stop
        for tool, reached, step in zip(before, after, STEPS, strict=True):
            for _ in range(12):
                tool = stepped(tool, step, along_tool=False)
            np.testing.assert_allclose(reached[:3, 3], tool[:3, 3], atol=2e-3)
            np.testing.assert_allclose(reached[:3, :3], tool[:3, :3], atol=1e-2)
        arms.supervisor.deactivate()
        np.testing.assert_allclose(arms.run(4), arms.run(2), atol=1e-12)
        arms.supervisor.activate()
    for publisher in arms.publishers:
        assert np.abs(np.diff(publisher.points, axis=0)[:, :3]).max() <= 0.0025


def test_in_shadow_mode_every_chunk_of_deltas_counts_from_the_reading():
    policy = Reaching()
    policy.tamper = lambda rows: 0 * rows + np.float32([0.005, 0, 0, 0, 0, 0, 1, 0.04])
    world = PoseWorld(policy, shadow=True, action_reference="delta").run(2)
    assert len(world.sent) > 1
    assert [plan.rows.positions[-1, 1] for plan in world.sent] == pytest.approx(
        [HOME[0] + 0.005 * policy.spec.future_steps] * len(world.sent)
    )


def test_the_episode_starts_where_the_hand_was_brought_after_a_refused_first_move():
    policy, seen = Reaching((2, 0, 0)), []
    policy.spec = hand_spec(VectorInput("since", (1.0,) * 3, (0.0,) * 3))
    predict = policy.predict
    policy.predict = lambda observation, **options: seen.append(observation["since"][-1]) or predict(observation)
    world = PoseWorld(policy, **{"inputs.since.parts": ["hand.position"], "inputs.since.reference": "start"}).run(0.5)
    assert world.supervisor.status.stop.cause is Cause.FIRST_MOVE
    world.controller.receive_pose(np.add(HOME, np.eye(7)[2] * 0.08), "base")
    policy.velocity = np.zeros(3)
    assert not world.run(1).supervisor.resume() and world.run(0.3).supervisor.state is State.RUNNING
    assert seen[-1] == pytest.approx([0, 0, 0], abs=1e-6)
