"""`dpa init` and the node tell PushT from a robot of the same shapes."""

import numpy as np
import pytest
from dit_writer import Dit
from factories import random_model, small_pusht_spec, small_spec

from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.config.config_file import read_config
from dpa_ros.config.robot import make_robot_config
from dpa_ros.errors import InputError
from dpa_ros.spec import ActionSpec

PAN_AND_TILT = {"rate": 30, "action_space": "joint_position", "joints": ["pan", "tilt"]}


def written(folder, spec):
    save_native(random_model(spec), folder / "policy")
    assert main(["init", str(folder / "policy"), str(folder / "robot.yaml")]) == 0
    return read_config(folder / "robot.yaml")


def motion_limits(robot):
    return np.array([robot.limits.speed, robot.limits.acceleration, robot.limits.jerk, robot.limits.first_move])


@pytest.mark.parametrize(
    "spec", [small_pusht_spec(), small_spec(action=small_pusht_spec().action)], ids=["image", "state"]
)
def test_init_fills_in_all_of_pusht_and_it_stays_unlimited(tmp_path, spec):
    robot = make_robot_config(written(tmp_path, spec), spec)
    assert robot.inputs == make_robot_config({}, spec).inputs and np.isinf(motion_limits(robot)).all()


def test_a_config_written_for_pusht_has_limits_once_its_joints_are_renamed(tmp_path):
    values = written(tmp_path, small_pusht_spec()) | PAN_AND_TILT | {"inputs.agent_pos.joints": ["pan", "tilt"]}
    assert np.isfinite(motion_limits(make_robot_config(values, small_pusht_spec()))).all()


@pytest.mark.parametrize(("reach", "centre"), [(1.5, 0), (90, 0), (180, 180), (20, 250)])
def test_init_leaves_a_two_joint_robot_to_be_filled_in_and_limits_it(tmp_path, reach, centre):
    spec = small_pusht_spec(action=ActionSpec((reach,) * 2, (centre,) * 2))
    values = written(tmp_path, spec)
    assert values["rate"] is values["joints"] is None and {"max_acceleration", "max_jerk"} <= set(values)
    values |= PAN_AND_TILT | {"inputs.image.topic": "camera", "controllers.arm.topic": "arm"}
    assert np.isfinite(motion_limits(make_robot_config(values, spec))).all()


@pytest.mark.parametrize(
    "values",
    [
        {"joints": ["pan", "tilt"]},
        {"controllers.head.topic": "head_controller/joint_trajectory"},
        {"inputs.agent_pos.joints": ["pan", "tilt"]},
        {"per_joint.pan.max": 1},
        {"urdf": "head.urdf"},
    ],
    ids=str,
)
def test_a_config_that_names_another_robot_gets_nothing_of_pushts(values):
    with pytest.raises(InputError, match="must state rate"):
        make_robot_config(values, small_pusht_spec())


def test_pusht_may_name_its_own_joints_and_topic():
    values = {"controllers.pusher.topic": "action_chunk", "per_joint.pusher_x.max": 400}
    assert np.isinf(motion_limits(make_robot_config(values, small_pusht_spec()))).all()


def test_a_policy_that_takes_a_task_is_given_it_or_has_it_left_empty(tmp_path):
    command = ["init", str(Dit(tmp_path, cameras=()).folder), str(path := tmp_path / "robot.yaml"), "--overwrite"]
    assert main(command) == 0 and "\n    task:\n" in path.read_text() and "task" not in read_config(path)
    assert main([*command, "--task", "lift: the #1 cube"]) == 0 and read_config(path)["task"] == "lift: the #1 cube"
