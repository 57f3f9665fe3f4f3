"""Where the node's settings come from: ROS's parameter files, the config, the command line and live changes."""

import time

import pytest

pytest.importorskip("rclpy")

import rclpy
from dit_writer import TASK, Dit
from rclpy.parameter import Parameter
from robots import ARM, JOINTS

from dpa_ros.config.config_file import read_config
from dpa_ros.ros.policy.node import PolicyNode, given_as_cap

SECTIONS = ["/**", "/*", "/arm/**", "/arm/*", "/*/policy_node", "/**/arm/*", "/**/policy_node", "/policy_node"]
OWN_LIMIT = "max_speed: 1.0, per_joint: {elbow: {max_speed: 2.0}}"


def change(rig, **values):
    (result,) = rig.node.set_parameters([Parameter(name, value=value) for name, value in values.items()])
    assert result.successful, result.reason
    rig.step(3, camera=False, joints=False)
    return rig.node.runner.supervisor.robot


def refusal(rig, name, value):
    """Why it cannot be set, once no skill is loading."""
    deadline = time.monotonic() + 20
    while "still loading" in (reason := rig.node.set_parameters([Parameter(name, value=value)])[0].reason):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return reason


@pytest.mark.parametrize("namespace", ["", "/arm", "/cell/arm"])
def test_sections_are_those_that_ros_takes(rig, tmp_path, namespace):
    sections = [*SECTIONS, "arm/policy_node", "/arm/other"]
    (path := tmp_path / "robot.yaml").write_text(
        "\n".join(f"{name}: {{ros__parameters: {{p{index}: 1}}}}" for index, name in enumerate(sections))
    )
    options = {"context": rig.context, "cli_args": ["--ros-args", "--params-file", str(path)]}
    options |= {"namespace": namespace, "automatically_declare_parameters_from_overrides": True}
    node = rig.add(rclpy.create_node("policy_node", **options))
    taken = {name for name in node.get_parameters_by_prefix("") if name.startswith("p")}
    if len(taken) < 3:
        pytest.skip("this rclpy knows no wildcard but /**")
    assert set(read_config(path, f"{namespace}/policy_node")) == taken


def test_a_given_max_speed_caps_every_joint_and_raising_it_gives_their_own_back(rig, tmp_path):
    (path := tmp_path / "robot.yaml").write_text(f"{{{OWN_LIMIT}}}")
    assert rig.start(config=str(path), max_speed=0.2, wait_for_start=True)
    assert rig.node.runner.supervisor.robot.limits.speed.tolist() == [0.2] * 3
    assert change(rig, max_speed=3.0).limits.speed.tolist() == [3, 2, 3]
    assert change(rig, max_speed=0.1).limits.speed.tolist() == [0.1] * 3


def test_a_max_speed_beside_the_joints_own_in_one_parameter_file_is_no_cap(tmp_path):
    for name, text in {"robot": OWN_LIMIT, "launch": "max_speed: 0.2"}.items():
        (tmp_path / name).write_text(f"/**: {{ros__parameters: {{{text}}}}}")
    robot, launch = (["--params-file", str(tmp_path / name)] for name in ("robot", "launch"))
    assert not given_as_cap(robot, "/policy_node")
    assert given_as_cap(robot + launch, "/policy_node") and given_as_cap([*robot, "-p", "max_speed:=1"], "/policy_node")


def test_a_live_change_finds_the_urdf_as_it_was_when_the_node_was_configured(rig, tmp_path):
    limit = '<joint name="{}" type="revolute"><limit lower="-1" upper="0.3"/></joint>'
    (urdf := tmp_path / "arm.urdf").write_text(f"<robot>{''.join(map(limit.format, JOINTS))}</robot>")
    assert rig.start(urdf=str(urdf), wait_for_start=True)
    urdf.write_text(urdf.read_text().replace("0.3", "3"))
    assert change(rig, episode_duration=5.0).limits.high.tolist() == [0.3] * 3
    text = urdf.read_text()
    urdf.unlink()
    assert change(rig, shadow=True).limits.high.tolist() == [0.3] * 3
    urdf.write_text(text)
    rig.node.trigger_deactivate(), rig.node.trigger_cleanup(), rig.node.trigger_configure()
    assert rig.node.runner.supervisor.robot.limits.high.tolist() == [3] * 3


def test_each_skill_has_a_task_of_its_own_which_can_change_while_it_is_loaded(rig, tmp_path):
    folder = str(Dit(tmp_path, cameras=(), step={"truncation": False}).folder)
    values = ARM | {"checkpoint": folder, "task": TASK, "accelerated": False, "steps": 1, "wait_for_start": True}
    values |= {"skills.put.checkpoint": folder, "skills.put.task": "Put it down", "use_sim_time": True}
    given = [Parameter(name, value=value) for name, value in values.items()]
    rig.node = rig.add(PolicyNode(parameter_overrides=given, **rig.options))
    rig.callback(rig.node.release)
    assert rig.node.start() and change(rig, task="Pick it up").settings.task == "Pick it up"
    assert change(rig, skill="put").settings.task == "Put it down"
    assert change(rig, **{"skills.put.task": "Drop it"}).settings.task == "Drop it"
    assert "set `skills.put.task`" in refusal(rig, "skills.put.task", "")
    for name in ("skills.put.task", "task"):  # in use, and not
        assert "shorten it" in refusal(rig, name, "x" * 200) and "10,000" in refusal(rig, name, "x" * 10_001)
    assert [rig.node.get_parameter(name).value for name in ("skills.put.task", "task")] == ["Drop it", "Pick it up"]
    assert rig.node.runner.supervisor.robot.settings.task == "Drop it"

    change(rig, **{"skills.late.checkpoint": folder})
    assert "set `skills.late.task`" in refusal(rig, "skill", "late")
    change(rig, **{"skills.late.task": "Wave"})
    assert not refusal(rig, "skill", "late") and change(rig, skill="late").settings.task == "Wave"
