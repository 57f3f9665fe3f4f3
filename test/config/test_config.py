"""Configs as people write them, and the errors that they get."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import yaml
from factories import random_model, small_pusht_spec, vector
from robots import ARM, EXAMPLE, ROOT, arm_spec, example_spec, make_arm

from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.config.config_file import read_config
from dpa_ros.config.fields import flatten, parse
from dpa_ros.config.robot import make_robot_config
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import InputError
from dpa_ros.spec import ActionSpec, ImageInput

BODY = "rate: 10  # Hz, café\njoints: [y, no, 01]\nmax_speed: 1e-1\nper_joint:\n  y: {max: .inf}\n"
URDF = """
<?xml version="1.0"?>
<robot name="arm">
  <joint name="shoulder" type="revolute"><limit lower="-1" upper="2" velocity="3" effort="1"/></joint>
  <joint name="elbow" type="continuous"><limit velocity="0" effort="1"/></joint>
  <joint name="gripper" type="prismatic"><limit upper="0.04" velocity="0.2" effort="1"/></joint>
  <ros2_control name="arm"><joint name="shoulder"/></ros2_control>
</robot>
"""


def under(*keys):
    lines = BODY.splitlines()
    for key in reversed(keys):
        lines = [f"{key}:", *(f"  {line}" for line in lines)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "data",
    [
        BODY.encode(),
        BODY.encode("utf-8-sig"),
        BODY.encode("utf-16"),
        BODY.replace("\n", "\r\n").encode(),
        under("policy_node", "ros__parameters").encode(),
        under("/**", "ros__parameters").encode(),
        under("robot", "renamed", "ros__parameters").encode(),
        (under("/arm/policy_node", "ros__parameters") + "\nother:\n  ros__parameters: {gain: 1}").encode(),
        (under("/**", "ros__parameters") + "\npolicy_node:\ncamera:\n  ros__parameters: {prefix: ''}").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "robot.yaml").write_bytes(data)
    settings = parse(NodeSettings, read_config(tmp_path / "robot.yaml"))
    assert (settings.rate, settings.joints, settings.max_speed) == (10.0, ("y", "no", "01"), 0.1)
    assert type(settings.rate) is float and settings.per_joint["y"].max == math.inf


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "holds no parameters"),
        ("rate: 10\nrate: 30", "given twice, again on line 2"),
        ("per_joint: {elbow: {min:-1.5, max:1.5}}", "'per_joint.elbow.min:-1.5' .* space after the colon"),
        ("per_joint: {elbow: {max=1.5}}", "has no value"),
        ("per_joint: {elbow.max:1.5}", "has no value"),
        ("per_joint: {elbow: {max_speed: 0,2}}", "decimals with a point"),
        ("policy_node: {ros__parameters: {rate: 10, per_joint: {elbow.max: 1,5}}}", "has no value"),
        ("shadwo:", "did you mean 'shadow'"),
        ("per_joint: {elbow: {max: 1}}\nper_joint.elbow.max: 2", "given twice .* nested and with dots"),
        ("per_joint: {elbow: {<<: degrees}}", "`<<` takes mappings"),
        ("inputs:\n\tcamera: 1", "not valid YAML"),
        ("policy_node:\n  ros__parameters:\n    rate: 1\n  shadow: true", "outside `ros__parameters`"),
        ("#" * 300_000, "too large"),
        ("rate:\N{NO-BREAK SPACE}10", "has no-break spaces.* line 1"),
        ("rate: 10  # caf\udce9", "not UTF-8 text at byte 15; save it as UTF-8"),
        ("a: {ros__parameters: {rate: 1}}\nb: {ros__parameters: {rate: 1}}", "both a and b"),
        ("policy_node: {ros__parameters: {rate: 1}}\n/**: {ros__parameters: {rate: 2}}", r"move /\*\* to the top"),
        ("[" * 5000, "not valid YAML"),
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(40)), "levels"),
    ],
    ids=lambda value: value[:20],
)
def test_broken_files_are_refused(tmp_path, text, reason):
    (tmp_path / "robot.yaml").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(InputError, match=reason):
        read_config(tmp_path / "robot.yaml")


def test_merged_mappings_and_empty_parameters(tmp_path):
    text = """
sampler:
inputs:
  observation.images.top:
  observation.state: {joints: }
controllers:
per_joint.elbow:
per_joint:
  a: &degrees {scale: 57, max: 9}
  b: &narrow {max: 1, min: -1}
  c: {<<: [*narrow, *degrees], min: 0}
"""
    (tmp_path / "robot.yaml").write_text(text)
    joint = parse(NodeSettings, read_config(tmp_path / "robot.yaml")).per_joint["c"]
    assert (joint.scale, joint.min, joint.max) == (57, 0, 1)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("per_joint: {elbow: {scale: }}", "leaves per_joint.elbow.scale empty"),
        ("shadow: ~\nurdf:\ncheckpoint: null", "leaves shadow, urdf, checkpoint empty"),
        ("inputs: {camera: {topic: }}", "leaves inputs.camera.topic empty"),
        ("controllers: {arm: {topic: , type: trajectory}}", "leaves controllers.arm.topic empty"),
        ("max_speed: {}", "leaves max_speed empty"),
        ("max_speed: ''", "must be a number"),
        ("max_speed: true", "must be a number"),
        ("checkpoint: ''", "must be text"),
        ("record: false", "record must be a path"),
        ("record: 1", "record must be a path"),
        ("urdf: None", "urdf must be a path"),
        *((f"record: {number}", "record must be a path") for number in ("1e3", ".5", ".inf", "-.NaN")),
        ("inputs: {camera: {mask: off}}", "mask must be a path"),
        ("inputs: {camera: {rotate: 45}}", "one of 0, 90, 180, 270"),
        ("controllers: {arm: {topic: no}}", "topic must be a path or a name"),
        ("joints: 6", "list of names"),
        ("joints: [a, ~, b]", "list of names"),
        ("joint_state_topics: [true]", "list of names"),
    ],
)
def test_a_blank_or_a_wrong_type_is_never_a_default_a_path_or_a_name(tmp_path, text, reason):
    (tmp_path / "robot.yaml").write_text(text)
    with pytest.raises(InputError, match=reason):
        parse(NodeSettings, read_config(tmp_path / "robot.yaml"))


def test_numbers_as_yaml_and_launch_files_write_them():
    given = {"rate": "1e1", "speed": ".5", "steps": "10.", "seed": 3.0, "max_speed": ".INF", "shadow": "True"}
    settings = parse(NodeSettings, given | {"joints": [1, 2]})
    assert [getattr(settings, name) for name in given] == [10, 0.5, 10, 3, math.inf, True]
    assert type(settings.steps) is type(settings.seed) is int and settings.joints == ("1", "2")


def test_a_choice_may_be_in_capitals():
    assert parse(NodeSettings, {"sampler": "DDIM"}).sampler == "ddim"


def test_files_are_found_beside_the_config(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "a.yaml").write_text("checkpoint: model\nurdf: arm.urdf")
    (tmp_path / "b.yaml").write_text("checkpoint: someone/policy")
    assert read_config(tmp_path / "a.yaml") == {"checkpoint": f"{tmp_path}/model", "urdf": f"{tmp_path}/arm.urdf"}
    assert read_config(tmp_path / "b.yaml") == {"checkpoint": "someone/policy"}
    (tmp_path / "c.yaml").write_text("skills: {a: {checkpoint: model}, b: {checkpoint: someone/policy}}")
    assert list(read_config(tmp_path / "c.yaml").values()) == [f"{tmp_path}/model", "someone/policy"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"shadwo": True}, "did you mean 'shadow'"),
        ({"per_joint.elbow.scael": 2}, "did you mean 'per_joint.elbow.scale'"),
        ({"input.camera.topic": "a"}, "did you mean 'inputs.camera.topic'"),
        ({"inputs.camra.topic": "a"}, "did you mean 'camera'"),
        ({"per_joint.elbwo.min": 0}, "did you mean 'elbow'"),
        ({"action_space": "joint_positions"}, "did you mean 'joint_position'"),
        ({"rate": "fast"}, "rate must be a number"),
        ({"rate": math.nan}, "rate must be a number"),
        ({"steps": 2.5}, "whole number"),
        ({"shadow": "maybe"}, "true or false"),
        ({"input_timeout": -1}, "from 0.01 to 600"),
        ({"version": 2}, "version must be"),
        ({"joints": ["a", "b"], "inputs.state.topic": "s"}, "an action has 3 values"),
        ({"joints": ["a", "b", "a"]}, "'a' 2 times"),
        ({"inputs.state.joints": ["a"]}, "the input takes 3"),
        ({"per_joint.elbow.scale": 0}, "other than 0"),
        ({"per_joint.elbow.min": 1, "per_joint.elbow.max": 0}, "no room"),
        ({"replan_steps": 16}, "only 15 steps"),
        ({"actuator_delay": 2}, "longer than a chunk"),
        ({"controllers.a.topic": "a", "controllers.a.joints": ["elbow"]}, "'shoulder' goes to 0 controllers"),
        ({"controllers.a.topic": "a", "controllers.b.topic": "b"}, "goes to 2 controllers"),
        ({"controllers.a.topic": "a", "action_space": "joint_delta"}, "never sent as joint commands"),
    ],
)
def test_mistakes_are_named(changes, reason):
    with pytest.raises(InputError, match=reason):
        make_arm(**changes)


RAW = {"action_space": "other"}
SERVED = {"controllers.arm.topic": "a", "controllers.hand.topic": "b", "controllers.hand.joints": ["gripper"]}


@pytest.mark.parametrize(
    ("base", "name", "value"),
    [
        *((RAW, name, 0.25) for name in ("max_speed", "max_jerk", "max_first_move", "max_tracking_error", "ramp_time")),
        *((RAW, f"per_joint.elbow.{name}", 0.25) for name in ("min", "max", "max_speed", "max_acceleration")),
        (RAW, "action_scale", 2),
        (RAW, "action_reference", "relative"),
        (RAW | {"inputs.state.topic": "state"}, "per_joint.elbow.scale", 2),
        ({"inputs.state.topic": "state"}, "per_joint.elbow.input_scale", 2),
        ({"inputs.state.joints": ["shoulder", "elbow", "neck"]}, "per_joint.neck.max", 2),
        ({}, "stream_rate", 50),
        ({"engine": "cpu"}, "accelerated", False),
        ({}, "inputs.state.rotate", 90),
        ({}, "inputs.state.mask", "mask.png"),
        ({}, "inputs.camera.reference", "relative"),
        ({}, "wrenches.wrist.topic", "wrench"),
        (SERVED | {"controllers.hand.type": "gripper_action"}, "per_joint.gripper.max_speed", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_would_do_nothing_is_refused(base, name, value):
    make_arm(**base)
    with pytest.raises(InputError, match=f"^{name} would do nothing"):
        make_arm(**base, **{name: value})


def test_undecoded_actions_may_be_called_absolute_so_that_a_seam_holds_them():
    assert make_arm(**RAW, action_reference="absolute").action_parts == ()


def test_limits_that_state_nothing_are_taken_for_any_robot():
    assert make_arm(**RAW, max_speed=1, max_first_move=0.5, max_tracking_error=math.inf).limits is None


@pytest.mark.parametrize("missing", ARM)
def test_rate_joints_and_action_space_are_never_guessed(missing):
    with pytest.raises(InputError, match=f"must state {missing} "):
        make_robot_config({name: value for name, value in ARM.items() if name != missing}, arm_spec())


def test_pusht_needs_no_config_but_a_robot_of_its_shape_does():
    robot = make_robot_config({}, small_pusht_spec())
    assert robot.settings.rate == 10 and np.isinf(robot.limits.speed).all() and np.isinf(robot.limits.low).all()
    with pytest.raises(InputError, match="must state rate"):
        make_robot_config({"joints": ["pan", "tilt"]}, small_pusht_spec())


def test_a_robot_whose_joints_have_pushts_names_keeps_its_limits():
    pusher = {"joints": ["pusher_x", "pusher_y"]}
    gantry = make_robot_config(pusher | {"controllers.gantry.topic": "gantry/commands"}, small_pusht_spec())
    in_metres = replace(small_pusht_spec(), action=ActionSpec((0.3, 0.3), (0.0, 0.0)))
    for robot in (gantry, make_robot_config(pusher, in_metres)):
        assert robot.limits.speed.tolist() == [1, 1] and robot.limits.first_move.tolist() == [0.5, 0.5]


def test_limits_from_a_urdf_and_the_config(tmp_path):
    (urdf := tmp_path / "arm.urdf").write_text(URDF)
    limits = make_arm(urdf=str(urdf), **{"per_joint.shoulder.max": 1.5, "per_joint.gripper.max_speed": 9}).limits
    assert limits.low.tolist() == [-1, -math.inf, 0] and limits.high.tolist() == [1.5, math.inf, 0.04]
    assert limits.speed.tolist() == [1, 1, 0.2]


@pytest.mark.parametrize(("max_speed", "expected"), [(0.1, [0.1, 0.1, 0.1]), (5, [3, 5, 0.2])])
def test_a_urdf_never_lifts_max_speed(tmp_path, max_speed, expected):
    (urdf := tmp_path / "arm.urdf").write_text(URDF)
    assert make_arm(urdf=str(urdf), max_speed=max_speed).limits.speed.tolist() == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [(URDF.replace('"elbow"', '"elbow1"'), "'elbow1'"), (URDF.replace('"-1"', '"${-pi}"'), "xacro"), ("<a", "read")],
    ids=["joint", "xacro", "xml"],
)
def test_an_unusable_urdf(tmp_path, text, reason):
    (urdf := tmp_path / "arm.urdf").write_text(text)
    with pytest.raises(InputError, match=reason):
        make_arm(urdf=str(urdf))


def test_the_shipped_configs_fit_their_checkpoints():
    arm, gripper = make_robot_config(read_config(EXAMPLE), example_spec()).controllers
    assert len(arm.joints) == 5 and gripper.joints == ("gripper",)
    assert make_robot_config(read_config(ROOT / "config" / "pusht.yaml"), small_pusht_spec()).settings.use_sim_time


def test_init_writes_a_config_that_works_once_filled_in(tmp_path, capsys):
    odd = 'observation.images.a "b": #c'
    spec = arm_spec(inputs=(ImageInput(odd, (32, 32)), vector("state", 3)))
    save_native(random_model(spec), tmp_path / "policy")
    command = ["init", str(tmp_path / "policy"), str(config := tmp_path / "robot.yaml")]
    assert main(command) == 0
    with pytest.raises(InputError, match=r"leaves rate, action_space, joints, inputs.* empty"):
        make_robot_config(read_config(config), spec)

    text = config.read_text()
    for name, value in ARM.items():
        text = re.sub(f"(?m)^    {name}:$", f"    {name}: {value}", text)
    config.write_text(text := text.replace("topic:\n", "topic: top\n"))
    assert make_robot_config(read_config(config), spec).inputs[odd].topic == "top"
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err and config.read_text() == text


def test_a_plain_section_serves_in_any_namespace_unless_another_names_the_node(tmp_path):
    sections = {"/sim/**": "max_speed: 10", "policy_node": "rate: 1", "/left/policy_node": "steps: 2"}
    (config := tmp_path / "arms.yaml").write_text(
        "\n".join(f"{name}: {{ros__parameters: {{{line}}}}}" for name, line in sections.items())
    )
    assert read_config(config) == read_config(config, "/right/renamed") == {"rate": "1"}
    assert read_config(config, "/sim/policy_node") == {"rate": "1", "max_speed": "10"}
    assert read_config(config, "/left/policy_node") == {"steps": "2"}
    config.write_text("/left/policy_node: {ros__parameters: {rate: 1}}")
    with pytest.raises(InputError, match="none for /right/policy_node"):
        read_config(config, "/right/policy_node")


def test_what_ros2_param_dump_writes_is_a_config(tmp_path):
    settings = make_arm(**{"controllers.arm.topic": "arm", "per_joint.elbow.max": 2.0}).settings
    shown = {name: list(value) or [""] if isinstance(value, tuple) else value for name, value, _ in flatten(settings)}
    shown |= {"start_type_description_service": True, "qos_overrides": {"/clock": {"subscription": {"depth": 1}}}}
    (config := tmp_path / "dump.yaml").write_text(yaml.dump({"/policy_node": {"ros__parameters": shown}}))
    values = read_config(config, "/policy_node")
    assert "config" not in values and make_robot_config(values, arm_spec()).settings == settings
