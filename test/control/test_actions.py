"""Between a policy's actions and absolute waypoints."""

import io
import math
import tarfile

import numpy as np
import pytest
from pose_robots import (
    NO_FINGER,
    PARTS,
    TOOL,
    TOOL_MATRIX,
    as_matrix,
    as_nine,
    as_pose,
    make_hand,
    matrix,
    pose_spec,
    random_matrix,
    stepped,
)
from robots import PERIOD, START, Bench, Recorder, Scripted
from scipy.spatial.transform import Rotation
from world import World

from dpa_ros.config.rotations import ROTATION_FORMS
from dpa_ros.config.settings import ACTION_REFERENCES
from dpa_ros.control.actions import ActionSpace, Origin
from dpa_ros.control.status import Cause
from dpa_ros.control.supervisor import Supervisor
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, SECOND

FORMS = ["rotation_6d", "rotation_vector", "quaternion_xyzw", "quaternion_wxyz", "euler_fixed_xyz", "euler_moving_zyz"]


def random_row(random):
    return np.append(random.uniform(0, 0.08), as_pose(random_matrix(random)))


def assert_same_rows(rows, expected, atol=1e-9):
    np.testing.assert_allclose(rows[:, 0], [row[0] for row in expected], atol=atol)
    np.testing.assert_allclose([as_matrix(row[1:]) for row in rows], [as_matrix(r[1:]) for r in expected], atol=atol)


@pytest.mark.parametrize("reference", ACTION_REFERENCES)
def test_a_reference_means_what_the_matrices_say(reference):
    random = np.random.default_rng(0)
    origin, steps = Origin(random_row(random), random_row(random)), [random_matrix(random) for _ in range(5)]
    start = origin.previous if reference in ("delta", "delta_tool") else origin.observed
    last, expected = np.eye(4) if reference == "absolute" else as_matrix(start[1:]) @ TOOL_MATRIX, []
    for step in steps:
        tool = stepped(last, step, along_tool=reference in ("relative", "delta_tool"))
        expected.append([0.03, *as_pose(tool @ np.linalg.inv(TOOL_MATRIX))])
        last = tool if reference.startswith("delta") else last
    space = ActionSpace(make_hand(**TOOL, action_reference=reference))
    assert_same_rows(space.decode(np.array([[*as_nine(step), 0.03] for step in steps]), origin), np.array(expected))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reference", ACTION_REFERENCES)
def test_waypoints_come_back_through_any_chunks_frame(reference, form):
    random, size = np.random.default_rng(1), 4 + ROTATION_FORMS[form].size
    changes = {"poses.hand.scale": 1000, "per_joint.finger.scale": -12.5, "per_joint.finger.offset": 1}
    changes |= {"action_parts": [f"hand.{form}", "finger", "hand.position"], "action_reference": reference}
    space = ActionSpace(
        make_hand(pose_spec(size), **TOOL, **changes, action_scale=1 if reference == "absolute" else 0.3)
    )
    for _ in range(5):
        origin, rows = Origin(random_row(random), random_row(random)), np.array([random_row(random) for _ in range(8)])
        actions = space.encode(rows, origin, like=random.normal(0, 3, (8, size)))
        assert_same_rows(space.decode(actions, origin), rows)
        np.testing.assert_allclose(space.encode(rows, origin, like=actions + 0.01), actions, atol=1e-6)


def test_two_arms_and_their_grippers_keep_their_own_columns_and_scales():
    parts = ["other.position", "other.rotation_vector", "thumb", "hand.position", "finger"]
    changes = {"poses.other.topic": "other", "joints": ["finger", "thumb"], "per_joint.thumb.action_reference": "delta"}
    changes |= {"controllers.arm.pose": "hand", "controllers.gripper.type": "stream"}
    changes |= {
        f"controllers.second.{key}": value for key, value in (("type", "pose"), ("topic", "t"), ("pose", "other"))
    }
    robot = make_hand(
        pose_spec(11), **changes, action_parts=parts, action_reference="delta", action_scale=[0.1, 0.5, 2, 0.01, 1]
    )
    previous = np.array([0, 1, 1, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0.6, 0, 0.8])
    rows = ActionSpace(robot).decode(np.array([[1, 0, 0, 0, 0, 1, 3, 0, 1, 0, 7]] * 2), Origin(previous + 1, previous))
    # The hand's rotation is not in the action, so it stays at its previous target.
    expected = [7, 13, 1.2, 0, 0, 0, 0, math.sin(0.5), math.cos(0.5), 2, 0.02, 0, 0, 0.6, 0, 0.8]
    np.testing.assert_allclose(rows[1], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("form", "reference", "reach", "flips"),
    [
        ("rotation_6d", "absolute", 1, False),
        ("quaternion_xyzw", "absolute", 1, True),
        ("quaternion_xyzw", "absolute", 0.3, False),
        ("rotation_vector", "absolute", 3.1, True),
        ("rotation_vector", "relative", 3.1, False),
    ],
)
def test_a_rotation_that_training_wrote_both_ways_is_not_to_be_guided(form, reference, reach, flips):
    size = ROTATION_FORMS[form].size
    spec = pose_spec(([-reach] * size, [reach] * size), state=9)
    changes = {"inputs.state.parts": PARTS[:2], "action_parts": [f"hand.{form}"], "action_reference": reference}
    assert ActionSpace(make_hand(spec, **NO_FINGER, **changes)).may_flip() == flips


# ---- UMI's own conversions ----

UMI_REFERENCES = {"relative": "relative", "rel": "relative_base", "abs": "absolute", "delta": "delta_observed"}
UMI_INPUTS = {
    "robot0_eef_pos": (3, "hand.position"),
    "robot0_eef_rot_axis_angle": (6, "hand.rotation_6d"),
    "robot0_gripper_width": (1, "finger"),
    "robot0_eef_rot_axis_angle_wrt_start": (6, "hand.rotation_6d"),
}


@pytest.fixture(scope="module")
def umi(shared):
    with tarfile.open(shared / "checkpoints" / "more" / "umi-vit.tar.xz") as archive:
        member = next(member for member in archive if member.name.endswith("poses.npz"))
        return dict(np.load(io.BytesIO(archive.extractfile(member).read())))


def from_umi(values):
    return as_pose(matrix(values[:3], Rotation.from_rotvec(values[3:6])))


@pytest.mark.parametrize("name", UMI_REFERENCES)
def test_inputs_and_waypoints_are_umis(umi, name):
    changes = {f"inputs.{key}.parts": [part] for key, (_, part) in UMI_INPUTS.items()} | {"inputs.state.parts": None}
    seen_as = "rel" if name == "delta" else name
    changes |= {f"inputs.{key}.reference": UMI_REFERENCES[seen_as] for key in list(UMI_INPUTS)[:2]}
    changes |= {
        "inputs.robot0_eef_rot_axis_angle_wrt_start.reference": "start",
        "action_reference": UMI_REFERENCES[name],
        "poses.hand.max_speed": 100,  # the readings are far apart
        "poses.hand.max_angular_speed": 100,
    }
    robot = make_hand(pose_spec(**{key: size for key, (size, _) in UMI_INPUTS.items()}), **changes)
    for case, actions in enumerate(umi["actions"]):
        buffer = ObservationBuffer(robot)
        readings = np.hstack([umi[f"env.{key}"][case] for key in list(UMI_INPUTS)[:3]])
        for step, values in enumerate([np.append(umi["episode_start_pose"][case], 0), *readings]):
            now = START + step * PERIOD
            buffer.add_pose("hand", now, "base", from_umi(values), now)
            buffer.add_joints("joint_states", now, ["finger"], [values[6]], now)
            snapshot = buffer.snapshot(now, starts_episode=step == 0)
        for key in UMI_INPUTS:
            np.testing.assert_allclose(snapshot.vectors[key], umi[f"{seen_as}.obs.{key}"][case], atol=1e-9)
        rows = ActionSpace(robot).decode(actions, Origin(snapshot.observed, np.append(0, from_umi(np.ones(6)))))
        assert_same_rows(rows, [np.append(t[6], from_umi(t)) for t in umi[f"{name}.targets"][case]], atol=5e-6)


# ---- Through the control loop ----


class Steps(Scripted):
    """Every action is the same step, whatever is observed."""

    def predict(self, observation, committed=None, guide=None, whole_horizon=False):
        count = 0 if committed is None else len(committed)
        actions = super().predict(observation, committed, guide)
        actions[count:] = self.speed / 10
        return actions


class Relative(Scripted):
    """`Scripted`, with its actions measured from the newest observation."""

    def predict(self, observation, committed=None, guide=None, whole_horizon=False):
        here = observation["state"][-1]
        return super().predict(observation, None if committed is None else committed + here, guide) - here


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
@pytest.mark.parametrize("seam", ["guide", "hold", "drop"])
@pytest.mark.parametrize("delay", [0, 130, 220])
def test_a_delta_is_applied_once_for_each_period(delay, seam, kind):
    changes = {"action_space": "joint_delta", "action_reference": "delta", "action_scale": 0.5, "ramp_time": 0}
    changes |= {"per_joint.elbow.scale": -2, "per_joint.elbow.offset": 9, "replan_steps": 5}
    world = World(Steps(), delay * MILLISECOND, kind=kind, lag=0.2, seam=seam, **changes).run(1)
    before = world.commands[-1]
    world.run(3)
    assert world.cause == "" and len(world.sent) > 5
    np.testing.assert_allclose(world.commands[-1] - before, 3 * np.array([0.1, -0.05, 0.1]), atol=1e-3)


def test_deltas_against_a_limit_do_not_pile_up():
    changes = {"action_space": "joint_delta", "action_reference": "delta", "per_joint.elbow.max": 0.1}
    world = World(Steps(), 100 * MILLISECOND, **changes).run(5)
    world.policy.speed = -0.2
    assert world.run(2).cause == "" and world.commands[-1][1] < 0


def test_a_gripper_stays_absolute_among_deltas():
    changes = {"action_space": "joint_delta", "action_reference": "delta", "per_joint.gripper.grips": True}
    world = World(Steps(), **changes).run(3)
    assert world.commands[-1][0] > 0.5 and world.commands[-1][2] == pytest.approx(0.02)


@pytest.mark.parametrize("continuous", [False, True])
def test_relative_joints_move_as_the_same_policy_does_in_absolute_ones(continuous):
    changes = {"lag": 0.2, "start": (0.0, 2.9, 0.0), "per_joint.elbow.scale": 2, "per_joint.elbow.offset": 1}
    absolute = World(Scripted(speed=0.4), 200 * MILLISECOND, **changes).run(4)
    changes |= {"wraps": ["elbow"] * continuous, "per_joint.elbow.continuous": continuous}
    relative = World(Relative(speed=0.4), 200 * MILLISECOND, action_reference="relative", **changes).run(4)
    assert absolute.cause == relative.cause == "" and absolute.commands[-1][1] > 3.4
    assert (relative.arm.positions[1] < 0) == continuous
    np.testing.assert_allclose(np.unwrap(relative.commands, axis=0), absolute.commands, atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [{"action_space": "joint_velocity"}, {"action_space": "end_effector_pose", "action_reference": "absolute"}],
)
def test_raw_rows_that_keep_their_meaning_are_held_as_they_were_sent(changes):
    bench = Bench(delay=250 * MILLISECOND, **changes).run(1.5)
    first, second = bench.publisher.commands
    committed, times = bench.policy.calls[1][1], first.stamp + first.offsets
    rows = np.searchsorted(times, second.stamp + PERIOD * np.arange(1, 4) - PERIOD // 2, side="right")
    np.testing.assert_array_equal(committed, first.positions[rows])


@pytest.mark.parametrize("space", ["joint_delta", "end_effector_pose", "end_effector_delta", "other"])
def test_raw_rows_whose_frame_may_differ_are_not_held(space):
    bench = Bench(delay=250 * MILLISECOND, action_space=space).run(2)
    assert [committed for _, committed in bench.policy.calls] == [None] * 3


def follow_one_action(action, seconds=0.1, **changes):
    """A hand that is wherever it was last sent, under a policy of one absolute action."""
    changes |= NO_FINGER | {"inputs.state.parts": PARTS[:2], "action_parts": PARTS[:2]}
    policy, publisher, now = Scripted(pose_spec(9, state=9)), Recorder(), START
    policy.tamper = lambda actions: np.tile(np.float32(action), (len(actions), 1))
    supervisor = Supervisor(make_hand(policy.spec, **changes), lambda: now, [publisher])
    supervisor.activate()
    for now in range(START, START + int(seconds * SECOND), 10 * MILLISECOND):
        supervisor.buffer.add_pose(
            "hand", now, "base", publisher.points[-1] if publisher.points else [0.4, 0, 0.3, 0, 0, 0, 1], now
        )
        supervisor.update()
        supervisor.stream()
        if request := supervisor.next_request():
            supervisor.finish(request.run(policy))
    return supervisor, publisher


@pytest.mark.parametrize(
    ("action", "cause", "words"),
    [
        ([0.4, 0, 0.3, 0, 0, 0, 0, 0, 0], Cause.POLICY, "no rotation"),
        ([0, 0, 0, 1, 0, 0, 0, 1, 0], Cause.FIRST_MOVE, "would move hand from (0.4, 0, 0.3) to (0, 0, 0)"),
        ([0.4, 0, 0.3, 0, 1, 0, -1, 0, 0], Cause.FIRST_MOVE, "would turn hand by 1.57 rad"),
    ],
)
def test_a_pose_that_is_far_off_or_no_pose_is_never_sent(action, cause, words):
    supervisor, publisher = follow_one_action(action)
    assert supervisor.status.stop.cause is cause and words in str(supervisor.status.stop) and publisher.points == []


def test_a_pose_that_the_box_holds_back_is_counted():
    supervisor, _ = follow_one_action([0.45, 0, 0.3, 1, 0, 0, 0, 1, 0], 3, **{"poses.hand.max": [0.42, 1, 1]})
    assert supervisor.status.stop is None and supervisor.status.clamps
