"""`dpa init`, `inspect` and `verify` take from a data set what the user would otherwise type."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
import yaml
from checkpoint_writers import lerobot_config, lerobot_statistics, lerobot_weights, write_lerobot
from dataset_writer import CAMERA, NAMES, RATE, STATE, arm_spec, change_info, write_dataset
from dit_writer import Dit
from factories import random_model, vector

from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.config.config_file import read_config
from dpa_ros.config.robot import make_robot_config
from dpa_ros.errors import InputError
from dpa_ros.policy import Policy
from dpa_ros.spec import ActionSpec, SamplerSpec

SPEC = arm_spec(camera=False)
JOINTS = ["pan", "lift", "gripper"]
DEGREES = 57.29578


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "home"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")


def write_run(folder, root="data/reach"):
    weights = folder / "outputs/reach/checkpoints/000100/pretrained_model"
    write_lerobot(weights, lerobot_config(SPEC), lerobot_weights(random_model(SPEC)), lerobot_statistics(SPEC))
    (weights / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "me/reach", "root": root}}))
    return folder / "outputs/reach"


def init(folder, *options, root="data/reach"):
    assert main(["init", str(write_run(folder, root)), "robot.yaml", "--overwrite", *map(str, options)]) == 0
    return read_config("robot.yaml") | {"controllers.arm.topic": "arm"}, (folder / "elsewhere/robot.yaml").read_text()


def filled_in(values):
    return make_robot_config({name: 1 if value is None else value for name, value in values.items()}, SPEC)


def swings(sizes, hertz=0.5, frames=90):
    return np.sin(2 * np.pi * hertz * np.arange(frames)[:, None] / RATE) * sizes


def demonstrate(folder, *episodes, **options):
    return write_dataset(folder / "data/reach", camera=None, actions=list(episodes), **options)


def write_urdf(folder, **ranges):
    joint = '<joint name="{}" type="revolute"><limit lower="{}" upper="{}"/></joint>'
    ranges = {"pan": (-2, 2), "lift": (-1, 3), "gripper": (-0.2, 1.8)} | ranges
    (path := folder / "arm.urdf").write_text(
        f"<robot>{''.join(joint.format(name, *ends) for name, ends in ranges.items() if ends)}</robot>"
    )
    return path


def units_in_force(values):
    """Each joint's scale and offset, or None where the scale is left empty."""
    own = [(values[f"per_joint.{joint}.scale"], values.get(f"per_joint.{joint}.offset", 0)) for joint in JOINTS]
    return [scale and (float(scale), float(offset)) for scale, offset in own]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("unit", [1, DEGREES])
def test_only_topics_are_left_to_type_and_the_demonstrations_fit_the_proposals(tmp_path, version, unit):
    slow, quick = swings([1.9, 0.05, 0.2]), swings([0.7, 0.01, 0.2], hertz=2)
    own = np.array([unit, unit, 1])
    demonstrate(tmp_path, own * slow, own * quick, own * slow[:1], version=version)
    values, text = init(tmp_path, "--urdf", write_urdf(tmp_path))
    robot = make_robot_config(values, SPEC)
    assert (robot.settings.rate, list(robot.settings.joints)) == (RATE, JOINTS)
    assert robot.units(JOINTS).scale.tolist() == own.tolist() and robot.limits.grips.tolist() == [False, False, True]
    speeds = np.abs(np.diff(quick, axis=0)).max(0) * RATE
    assert (speeds <= robot.limits.speed).all() and (robot.limits.speed[[0, 2]] < 1.3 * speeds[[0, 2]]).all()
    assert (np.abs(np.diff(quick, 2, axis=0)).max(0) * RATE**2 <= robot.limits.acceleration).all()
    assert "per_joint.lift.max_speed" not in values and robot.limits.high.tolist() == [2, 3, 1.8]
    guessed = [line for line in text.splitlines() if line.startswith(" " * 8) and line.strip()[0] != "#"]
    assert sum("# proposal" in line for line in guessed) == 9 == len(guessed) - 2  # but for the controller's
    assert 0.2 * speeds[0] < robot.limits.tracking_error[0] < 0.3 * speeds[0] and robot.limits.tracking_error[1] == 0.3


def as_lerobot_reads(ticks, calibrations, *, degrees):
    """By the formulas of its MotorsBus, with the last motor a gripper."""
    low, high = np.transpose(calibrations)
    share = (np.clip(ticks.round(), low, high) - low) / (high - low)
    arm = (ticks.round() - (low + high) / 2) * 360 / 4095 if degrees else 200 * share - 100
    return np.column_stack([arm[:, :-1], 100 * share[:, -1]])


TICKS, CALIBRATIONS = 2048 + swings([150, 90, 200], 0.13, 400), [(745, 3350), (800, 3297), (1700, 3003)]
IN_DEGREES, IN_PERCENT, STROKE = (DEGREES, 0), [(50, 0), (50, -50)], (50, 10)


@pytest.mark.parametrize(
    ("robot_type", "actions", "expected"),
    [
        ("so101_follower", as_lerobot_reads(TICKS, CALIBRATIONS, degrees=True), [IN_DEGREES, IN_DEGREES, STROKE]),
        ("so_follower", as_lerobot_reads(TICKS, CALIBRATIONS, degrees=False), [*IN_PERCENT, STROKE]),
        ("koch_follower", np.abs(swings([130, 40, 40])).clip(max=100), [*IN_PERCENT, STROKE]),
        ("so101_follower", np.abs(swings([105, 40, 40])), [IN_DEGREES, IN_DEGREES, STROKE]),
        ("so101_follower", np.abs(swings([95, 40, 40])), [None, None, STROKE]),
        ("so101_follower", np.abs(swings([1.5, 1, 1])), [(1, 0)] * 3),
        ("openarm_follower", np.abs(swings([95, 40, 40])), [IN_DEGREES] * 3),
        ("mine", np.abs(swings([105, 40, 40])), [IN_DEGREES, IN_DEGREES, None]),
        ("mine", np.abs(swings([300, 40, 40])), [None, IN_DEGREES, None]),
        (None, np.abs(swings([95, 40, 40])), [None] * 3),
        (None, swings([2000, 900, 800]), [None] * 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_units_are_in_force_only_where_the_data_settles_them(tmp_path, robot_type, actions, expected):
    change_info(demonstrate(tmp_path, actions.astype(np.float32)), robot_type=robot_type)
    values, _ = init(tmp_path, "--urdf", write_urdf(tmp_path))
    assert units_in_force(values) == expected
    for joint in (joint for joint, units in zip(JOINTS, expected, strict=True) if units is None):
        assert f"per_joint.{joint}.max_speed" not in values
        with pytest.raises(InputError, match=f"per_joint.{joint}.scale.* empty"):
            make_robot_config(values, SPEC)


@pytest.mark.parametrize(
    ("calibration", "is_on_ticks", "expected"),
    [((0, 4095), True, 31.83099), ((745, 3350), True, 50), ((0, 4095), False, None)],
)
def test_a_wrist_in_percent_may_be_calibrated_over_a_whole_turn(tmp_path, calibration, is_on_ticks, expected):
    actions = as_lerobot_reads(TICKS, [CALIBRATIONS[0], calibration, CALIBRATIONS[2]], degrees=False)
    if not is_on_ticks:
        actions = np.abs(swings([130, 40, 40])).clip(max=100)
    root = demonstrate(tmp_path, actions.astype(np.float32), names=["pan.pos", "wrist_roll.pos", "gripper.pos"])
    change_info(root, robot_type="so_follower")
    scale = init(tmp_path, "--urdf", write_urdf(tmp_path, wrist_roll=(-2, 2)))[0]["per_joint.wrist_roll.scale"]
    assert (scale and float(scale)) == expected


def test_a_percentage_is_left_empty_without_that_joints_range(tmp_path, caplog):
    change_info(demonstrate(tmp_path, np.abs(swings([105, 40, 40]))), robot_type="so101_follower")
    for options in ((), ("--urdf", write_urdf(tmp_path, gripper=None))):
        values, text = init(tmp_path, *options)
        assert units_in_force(values) == [IN_DEGREES, IN_DEGREES, None] and "with a --urdf" in text
    assert "has no joint 'gripper'" in caplog.text


def test_the_controllers_yaml_is_printed_for_the_configs_joints(tmp_path, capsys):
    demonstrate(tmp_path, swings([1, 1, 1]))
    init(tmp_path)
    printed = yaml.safe_load(capsys.readouterr().out.split("\n\n")[1])
    manager, arm = (printed[name]["ros__parameters"] for name in ("controller_manager", "arm_controller"))
    assert (
        manager["enforce_command_limits"] is arm["interpolate_from_desired_state"] is True and arm["joints"] == JOINTS
    )
    assert main(["init", str(tmp_path / "outputs/reach"), "-"]) == 0
    assert list(yaml.safe_load(text := capsys.readouterr().out)) == ["policy_node"] and "enforce_command_limits" in text


@pytest.mark.parametrize(("sound_from", "expected"), [(3, ["dpm++", "3"]), (10, ["dpm++", "10"]), (50, ["ddpm", "50"])])
def test_the_fastest_sampler_whose_error_has_not_grown_is_proposed(tmp_path, monkeypatch, sound_from, expected):
    """With too few steps the rows are as near to the demonstrations, but jitter."""

    def predict(policy, observation):
        sampler, rows = policy.spec.sampler, np.arange(policy.spec.action_steps)[:, None]
        error = {"ddpm": 1, "ddim": 33 / 32, "dpm++": 65 / 64}[sampler.kind] * (
            1 if sampler.steps >= sound_from else -1
        ) ** rows
        return observation[STATE][-1] + rows * [1, 0, -2] + 0.5 + error

    monkeypatch.setattr(Policy, "predict", predict)
    save_native(random_model(arm_spec(sampler=SamplerSpec("ddpm", 50))), tmp_path / "policy")
    root = write_dataset(tmp_path / "data")
    assert main(["init", str(tmp_path / "policy"), "robot.yaml", "--dataset", str(root)]) == 0
    assert [read_config("robot.yaml")[name] for name in ("sampler", "steps")] == expected


@pytest.mark.parametrize(("euler_from", "expected"), [(3, ["euler", "3"]), (20, ["rk4", "3"])])
def test_a_flow_saved_with_rk4_gets_the_fewest_calls_of_the_network(tmp_path, monkeypatch, euler_from, expected):
    def predict(policy, observation):
        sampler, rows = policy.spec.sampler, np.arange(policy.spec.action_steps)[:, None]
        return observation[STATE][-1] + rows * [1, 0, -2] + 9 * (sampler.kind == "euler" and sampler.steps < euler_from)

    monkeypatch.setattr(Policy, "predict", predict)
    dit = Dit(tmp_path, cameras=(), objective="flow_matching", integration_method="rk4", num_integration_steps=10)
    root = write_dataset(tmp_path / "data", camera=None)
    assert main(["init", str(dit.folder), "robot.yaml", "--dataset", str(root)]) == 0
    assert [read_config("robot.yaml")[name] for name in ("sampler", "steps")] == expected


def test_lekiwis_base_gets_its_velocities_and_a_controller_of_its_own(tmp_path):
    spec = arm_spec(inputs=(vector(STATE, 5),), encoders=(), action=ActionSpec((1.0,) * 5, (0.0,) * 5))
    save_native(random_model(spec), tmp_path / "policy")
    names = ["arm_elbow_flex.pos", "arm_gripper.pos", "x.vel", "y.vel", "theta.vel"]
    change_info(root := demonstrate(tmp_path, swings([105, 40, 0.2, 0, 90]), names=names), robot_type="lekiwi_client")
    assert main(["init", str(tmp_path / "policy"), "robot.yaml", "--dataset", str(root)]) == 0
    values = read_config("robot.yaml")
    parts = ["arm_elbow_flex", "arm_gripper", "x.velocity", "y.velocity", "theta.velocity"]
    assert values["action_parts"] == values[f"inputs.{STATE}.parts"] == parts
    assert (values["controllers.base.type"], values["controllers.base.joints"]) == ("twist", ["x", "y", "theta"])
    proposed = {"theta.scale": DEGREES, "theta.max_speed": 2, "x.max_speed": 0.25}
    assert {name: float(values[f"per_joint.{name}"]) for name in proposed} == proposed
    filled = {"controllers.arm.topic": "arm/joint_trajectory", "controllers.base.topic": "cmd_vel"}
    robot = make_robot_config(values | filled | {"per_joint.arm_gripper.scale": 50}, spec)
    assert robot.open_loop_joints == {"x", "y", "theta"} and robot.limits.speed[2:].tolist() == [0.25, 1, 2]


def test_the_task_is_the_data_sets(tmp_path):
    root = write_dataset(tmp_path / "data", camera=None)
    assert main(["init", str(Dit(tmp_path, cameras=()).folder), "robot.yaml", "--dataset", str(root)]) == 0
    assert read_config("robot.yaml")["task"] == "reach"


def test_a_wrap_or_a_nan_in_one_episode_raises_no_limit(tmp_path):
    clean = swings([110.0, 5, 5])
    wrapped, holed = clean.copy(), clean.copy()
    wrapped[40:, 0] -= 280
    holed[7] = np.nan
    demonstrate(tmp_path, clean, wrapped, holed)
    values, text = init(tmp_path)
    assert float(values["per_joint.pan.max_speed"]) == 7.5 and "in 1 of the episodes" in text


@pytest.mark.parametrize(
    ("root", "place"),
    [
        ("data/reach", "data/reach"),
        ("here", "elsewhere/here"),
        ("{tmp}/far", "far"),
        (None, "home/me/reach"),
        (None, "home/hub/datasets--me--reach/snapshots/1f0e"),
    ],
)
def test_the_runs_data_set_is_found_wherever_lerobot_keeps_it(tmp_path, root, place):
    write_dataset(tmp_path / place, camera=None)
    values, text = init(tmp_path, root=root and root.format(tmp=tmp_path))
    assert values["joints"] == JOINTS and place in "".join(text.replace("#", "").split())


@pytest.mark.parametrize("is_of_another_robot", [False, True])
def test_with_no_data_set_that_fits_it_says_so_and_leaves_the_blanks(tmp_path, caplog, capsys, is_of_another_robot):
    if is_of_another_robot:
        demonstrate(tmp_path, swings([1, 1]), names=NAMES[:2])
    values, text = init(tmp_path)
    assert values["rate"] is values["joints"] is values["action_space"] is None and "proposal" not in text
    reason = "has 2 values" if is_of_another_robot else "me/reach is not in data/reach (from here"
    assert reason in caplog.text and "--dataset" in caplog.text
    assert main(["init", str(tmp_path / "outputs/reach"), "-", "--dataset", str(tmp_path / "data/reach")]) == 1
    assert ("has 2 values" if is_of_another_robot else "is no LeRobot data set") in capsys.readouterr().err


@pytest.mark.parametrize("lacks", ["pyarrow", "data"])
def test_without_the_episodes_it_still_takes_rate_and_names(tmp_path, monkeypatch, caplog, lacks):
    root, find_spec = write_dataset(tmp_path / "mine", camera=None), importlib.util.find_spec
    shutil.rmtree(root / lacks, ignore_errors=True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != lacks and find_spec(name, *rest))
    values, _ = init(tmp_path, "--dataset", root)
    assert values["joints"] == JOINTS and "per_joint.pan.max_speed" not in values
    assert "Proposing no speed limits" in caplog.text and lacks in caplog.text


@pytest.mark.parametrize(
    ("state_names", "key", "expected"),
    [
        (["lift.pos", "neck.pos", "pan.pos"], "joints", ["lift", "neck", "pan"]),
        (["pan.pos", "pan.vel", "lift.torque"], "parts", ["pan", "pan.velocity", "lift.effort"]),
    ],
)
def test_a_state_that_is_not_the_actions_joints_gets_its_own_list(tmp_path, state_names, key, expected):
    demonstrate(tmp_path, swings([90, 90, 90]), state_names=state_names)
    values, _ = init(tmp_path)
    assert values[f"inputs.{STATE}.{key}"] == expected and filled_in(values).input_parts[STATE]


@pytest.mark.parametrize("names", [["pan.pos", "x.vel", "y.vel"], ["a.pos", "a.pos", "b.pos"], ["x", "y", "z"], None])
def test_names_that_are_not_all_joint_positions_give_only_the_rate(tmp_path, names):
    change_info(demonstrate(tmp_path, swings([1, 1, 1]), names=names), fps=12.5)
    values, text = init(tmp_path)
    assert values["rate"] == "12.5" and values["joints"] is values["action_space"] is None
    assert (json.dumps(names) in text) == bool(names)


@pytest.mark.parametrize("suffix", [".pos", ""])
@pytest.mark.parametrize(
    "joints",
    [["no", "01", "a: [b #c"], ["épaule", "\U0001f9be", 'grip"\\'], ["a\nshadow: 1", "b\x85c\x7f", "grip\u2028x: 1"]],
    ids=["yaml", "unicode", "breaks"],
)
def test_names_and_paths_stay_text(tmp_path, joints, suffix):
    root = tmp_path / "a\u2028b: #c"
    write_dataset(root, camera=None, names=[joint + suffix for joint in joints])
    values, text = init(tmp_path, "--dataset", root)
    assert values["shadow"] == "false" and "x" not in values
    parameters = yaml.safe_load(text)["policy_node"]["ros__parameters"]
    assert parameters["joints"] == (list(parameters["per_joint"]) if suffix else None)
    assert not suffix or list(filled_in(values).settings.joints) == joints


def test_inspect_prints_names_in_place_of_numbers(tmp_path, capsys):
    run = str(write_run(tmp_path))
    assert main(["inspect", run]) == 0 and capsys.readouterr().out.count("[1] -2 to 6 in training") == 2
    write_dataset(tmp_path / "data/reach", camera=None, state_names=["a", "b\x1b", "c"])
    assert main(["inspect", run]) == 0
    printed = capsys.readouterr().out
    assert "lift.pos: -2 to 6" in printed and r"b\x1b: -2 to 6" in printed and "at 30 Hz" in printed
    assert "[1]" not in printed


def test_verify_takes_its_observations_from_all_over_the_source(tmp_path, monkeypatch, capsys):
    save_native(random_model(arm_spec()), tmp_path / "policy")
    root, seen, predict = write_dataset(tmp_path / "data"), [], Policy.predict

    def watched(policy, observation, *rest, **options):
        seen.append((observation[STATE][-1, 1] / 10, observation[CAMERA][-1, 0, 0, 1] // 60))
        return predict(policy, observation, *rest, **options)

    monkeypatch.setattr(Policy, "predict", watched)
    assert main(["verify", str(tmp_path / "policy"), "--source", str(root), "--device", "cpu"]) == 0
    assert seen[:3] == [(0, 0), (1, 1), (2, 2)] and "3 from the LeRobot data set" in capsys.readouterr().out
