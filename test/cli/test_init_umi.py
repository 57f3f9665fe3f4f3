"""The config that `dpa init` writes for UMI needs only its topics, and makes the inputs that UMI's own code makes."""

import numpy as np
import pytest
from pose_robots import as_nine, as_pose, matrix
from robots import PERIOD, START, flat_frame
from scipy.spatial.transform import Rotation
from umi_writer import Umi, initial_config

from dpa_ros.checkpoint import load_model
from dpa_ros.cli.main import main
from dpa_ros.config.robot import make_robot_config
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND


def robot_for(umi, folder):
    path = umi.write(folder / "latest.ckpt")
    return make_robot_config(initial_config(path, folder), load_model(path).spec)


def truth(arm, time):
    seconds = (time - START) / (10 * PERIOD)
    turn = Rotation.from_rotvec([0, 0.3 * seconds, 0]) * Rotation.from_rotvec([2, arm, 0.5])
    return matrix([0.4 + 0.1 * seconds, 0.5 * arm, 0.3], turn)


@pytest.mark.parametrize("arms", [1, 2])
def test_each_input_gets_its_own_steps_and_reference(tmp_path, arms):
    umi = Umi(arms=arms, steps={"camera0_rgb": 3, "robot0_eef_pos": 4, "robot0_gripper_width": 1})
    umi.inputs["camera0_rgb"]["down_sample_steps"], umi.inputs["robot0_eef_pos"]["down_sample_steps"] = 1.5, 18
    robot = robot_for(umi, tmp_path)
    assert (robot.period, robot.replan_steps, robot.settings.action_reference) == (PERIOD, 6, "relative")
    assert [each.type for each in robot.controllers] == ["pose"] * arms + ["gripper_action"] * arms
    buffer = ObservationBuffer(robot)
    for tick in range(201):
        now = START + tick * 10 * MILLISECOND
        for arm in range(arms):
            buffer.add_pose(f"robot{arm}", now, "base", as_pose(truth(arm, now)).tolist(), now)
            buffer.add_joints("joint_states", now, [f"robot{arm}_gripper"], [0.02 + 0.01 * arm], now)
            buffer.add_frame(f"camera{arm}_rgb", now, lambda grey=tick: flat_frame(grey), now)
        if not tick:
            buffer.snapshot(now, starts_episode=True)
    observed = buffer.snapshot(now).decode()

    def seen(origin, periods, arm=0):
        return np.array([as_nine(np.linalg.inv(origin) @ truth(arm, now - ago * PERIOD)) for ago in periods])

    expected = {
        "robot0_eef_pos": seen(truth(0, now), (18, 12, 6, 0))[:, :3],
        "robot0_eef_rot_axis_angle": seen(truth(0, now), (1, 0))[:, 3:],
        "robot0_gripper_width": [[0.02]],
    }
    if arms == 1:
        expected["robot0_eef_rot_axis_angle_wrt_start"] = seen(truth(0, START), (1, 0))[:, 3:]
    else:
        expected["robot1_eef_pos_wrt0"] = seen(truth(0, now), (1, 0), arm=1)[:, :3]
        expected["robot0_eef_rot_axis_angle_wrt1"] = seen(truth(1, now), (1, 0))[:, 3:]
    for name, values in expected.items():
        np.testing.assert_allclose(observed[name], values, atol=1e-6, err_msg=name)
    assert observed["camera0_rgb"][:, 0, 0, 0].tolist() == [190, 195, 200]
    assert {name: values.shape for name, values in observed.items()} == umi.observation_shapes()


@pytest.mark.parametrize(
    ("stored", "reference"), [("rel", "relative_base"), (None, "relative_base"), ("abs", "absolute")]
)
def test_the_pose_representation_is_the_checkpoints(tmp_path, stored, reference):
    umi = Umi(arms=2)
    umi.task["pose_repr"] = {"obs_pose_repr": stored, "action_pose_repr": stored} if stored else {}
    robot = robot_for(umi, tmp_path)
    assert robot.settings.action_reference == robot.inputs["robot1_eef_pos"].reference == reference
    assert robot.inputs["robot1_eef_pos_wrt0"].reference == "relative"


def test_a_converted_checkpoint_gets_the_same_config(tmp_path):
    path, native = Umi().write(tmp_path / "latest.ckpt"), tmp_path / "native"
    assert main(["convert", str(path), str(native)]) == 0
    assert initial_config(native, tmp_path) == initial_config(path, tmp_path) | {"checkpoint": str(native)}
