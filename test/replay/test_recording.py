import json
from dataclasses import replace

import bag_writer
import numpy as np
import pytest
import torch
import yaml
from factories import random_model
from machine import need_engine
from pose_world import Reaching, hand_spec
from recordings import (
    LARGE,
    PERIOD,
    MadeUpRun,
    RecordedBench,
    RecordedMobile,
    RecordedPoseWorld,
    RecordedWorld,
    entries_of,
)
from robots import ARM, START, Scripted, arm_spec, driving, make_arm

from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.errors import InputError
from dpa_ros.mock.controllers import CYCLE
from dpa_ros.policy import Policy, load_policy
from dpa_ros.record.format import ASKED, COMMANDED, StatusEntry
from dpa_ros.replay.bag_files import Bag
from dpa_ros.replay.recording_entries import DueRow, RecordedChunk
from dpa_ros.replay.source import open_source, pick_samples
from dpa_ros.spec import ActionSpec, ImageInput


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for name, seed, spec in (("a", 0, arm_spec()), ("b", 1, arm_spec()), ("short", 0, arm_spec(horizon=12))):
        save_native(random_model(spec, seed), folder / name)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, saved):
    """With another sampler than the checkpoint's, a stop, and a reset."""
    policy = load_policy(saved / "a", accelerated=False, device="cpu", sampler="ddpm", steps=3, seed=7)
    world = (
        RecordedWorld(tmp_path_factory.mktemp("runs"), policy, replan_steps=4, seam="guide")
        .run(1.5)
        .stop_and_resume()
        .run(2)
    )
    world.supervisor.reset()
    world.run(2).close()
    return world


@pytest.fixture
def replay(tmp_path, capsys):
    def call(*arguments, status=0):
        assert main(["replay", *map(str, arguments), "--json", str(tmp_path / "found.json")]) == status
        return json.loads((tmp_path / "found.json").read_text()), capsys.readouterr().out

    return call


def test_with_no_options_a_recording_gives_the_same_bits(run, saved, replay):
    found, text = replay(saved / "a", run.bag)
    assert any(result.request.guide is not None for result in run.results)
    assert found["variants"][0]["identical_chunks"] == found["chunks"] == len(run.results) > 10
    assert [episode["episode"] for episode in found["variants"][0]["episodes"]] == [1, 2]
    (stop,), (made,) = found["recording"]["stops"], found["recording"]["makers"]
    assert (stop["cause"], stop["episode"]) == ("input", 1) and 1.9 < stop["time"] < 2.1
    assert made["provenance"]["weights"] == str(saved / "a" / "weights.safetensors")
    assert "bit for bit" in text and "differ" not in text and "(input): image (input camera) has been silent" in text


@pytest.mark.parametrize(
    ("checkpoint", "options", "cause"),
    [
        ("b", ["--samplers", "ddpm", "--steps", 3], "(changed: checkpoint)"),
        ("short", [], "(changed: checkpoint, sampler, steps)"),
        ("a", ["--steps", 5], "(changed: steps)"),
        ("a", ["--engines", "cpu"], "(changed: engine)"),
        ("a", ["--precision", "int8"], "(changed: engine, precision)"),
    ],
)
def test_any_change_shows_what_it_would_have_changed(run, saved, replay, request, checkpoint, options, cause):
    if "engine" in cause:
        request.getfixturevalue("cpu_kernels")
        options = [*options, "--device", "cpu"]
    found, text = replay(saved / checkpoint, run.bag, *options)
    (variant,) = found["variants"]
    assert variant["identical_chunks"] == 0 and cause in text
    assert [joint["name"] for joint in variant["joints"]] == ARM["joints"]
    assert variant["error_share"] > 0 and (variant["error_share"] < 0.01) == ("engine" in cause)


@pytest.mark.parametrize("engine", ["cuda-persistent", "cuda-graph", "torch-graph"])
def test_a_gpus_engine_repeats_its_recording(tmp_path, saved, replay, engine):
    need_engine(engine)
    policy = load_policy(saved / "a", engine=engine, seed=7)
    world = RecordedWorld(tmp_path / "runs", policy, replan_steps=2, seam="guide").run(3)
    found, _ = replay(saved / "a", world.close())
    assert any(result.request.guide is not None for result in world.results)
    assert found["variants"][0]["identical_chunks"] == found["chunks"] == len(world.results) > 5


def test_the_cpu_engine_repeats_a_recording_that_starts_in_mid_episode(tmp_path, saved, replay, cpu_kernels):
    policy = load_policy(saved / "a", engine="cpu", device="cpu", precision="int8", seed=7)
    world = RecordedWorld(tmp_path / "runs", policy, megabytes=0.3, replan_steps=2).run(6)
    found, text = replay(saved / "a", world.close())
    assert 5 < found["variants"][0]["identical_chunks"] == found["chunks"] < len(world.results) - 5
    assert "(changed: engine, precision)" in replay(saved / "a", world.bag, "--engines", "eager")[1]
    first, second, third, *_ = Bag(world.bag).files
    assert f"all before {first.name} is missing" in text and not found["complete"]
    alone, text = replay(saved / "a", second)
    assert alone["variants"][0]["identical_chunks"] == len(entries_of(second, RecordedChunk)) > 0
    assert "missing" not in text
    second.unlink()
    assert f"{second.name} is missing; copy" in replay(saved / "a", world.bag)[1]
    (world.bag / "metadata.yaml").unlink()
    assert f"between {first.name} and {third.name} is missing; copy" in replay(saved / "a", world.bag)[1]


@pytest.mark.parametrize(
    ("kind", "spacing", "changes"),
    [
        (RecordedWorld, 1, {"shadow": True}),
        (RecordedWorld, 1, {"action_reference": "delta", "kind": "stream", "max_first_move": 9}),
        (RecordedPoseWorld, 1, {"shadow": True}),
        (RecordedPoseWorld, 1.5, {"action_reference": "relative", "inputs.state.reference": "relative"}),
    ],
    ids=["shadow", "deltas", "poses in shadow", "relative poses between frames"],
)
def test_every_kind_of_run_gives_the_same_bits(tmp_path, replay, kind, spacing, changes):
    spec = arm_spec() if kind is RecordedWorld else hand_spec()
    spec = replace(spec, inputs=tuple(replace(item, spacing=spacing) for item in spec.inputs))
    save_native(random_model(spec), tmp_path / "policy")
    if kind is RecordedPoseWorld:
        changes = changes | {"poses.hand.max_first_move": 9, "poses.hand.max_first_turn": 9, "max_first_move": 9}
    policy = load_policy(tmp_path / "policy", accelerated=False, device="cpu", seed=7)
    world = kind(tmp_path / "runs", policy, replan_steps=2, **changes).run(1.5)
    found, text = replay(tmp_path / "policy", world.close())
    assert (f"{len(world.results)} chunks were made in shadow mode" in text) == ("shadow" in changes)
    assert found["variants"][0]["identical_chunks"] == found["chunks"] == len(world.results) > 5


def test_naming_the_recordings_engine_keeps_its_threads(run, saved, replay, monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    replay(saved / "a", run.bag, "--engines", "eager", "--episodes", 2)
    assert asked == [run.results[0].provenance.threads]


def test_episodes_and_stops_are_numbered_and_timed_as_the_node_did(tmp_path, saved, replay):
    policy = Scripted(speed=0.02)
    world = RecordedWorld(tmp_path / "runs", policy, megabytes=0.3, replan_steps=1).run(0.5)
    world.supervisor.start()
    world.run(4).change(**{"skill": "wipe", "skills.wipe.checkpoint": "b"}).run(0.5)
    policy.tamper = lambda actions: actions + 2  # which is refused as a first move, too
    world.until(lambda: not world._pending).stop_and_resume().run(1).supervisor.start()
    world.info = replace(world.info, other_publisher="a rival")
    found, text = replay(saved / "a", world.run(0.1).close(), "--engines", "eager")
    assert [episode["episode"] for episode in found["variants"][0]["episodes"]] == [2]
    stops = found["recording"]["stops"]
    assert [(stop["cause"], stop["episode"]) for stop in stops] == [
        ("input", 2),
        ("first_move", 2),
        ("other_publisher", 3),
    ]
    start = next(result.request.stamp for result in world.results[1:] if result.request.starts_episode)
    stopped = next(state.stamp for state in entries_of(world.bag, StatusEntry) if state.cause)
    assert stops[0]["time"] == pytest.approx((stopped - start) / 1e9) and stops[0]["time"] > 4
    assert "Stopped in episode 3, before any chunk" in text


def test_episodes_in_order_take_one_pass_and_any_other_order_gives_the_same(tmp_path, monkeypatch):
    world = RecordedBench(tmp_path, Scripted(speed=0.01), megabytes=2, max_speed=np.inf, replan_steps=1)
    for _ in range(9):
        world.run(0.7).supervisor.start()
    episodes, passes, messages = open_source(str(world.close()), arm_spec()).episodes, [], Bag.messages
    monkeypatch.setattr(Bag, "messages", lambda bag: passes.append(bag) or messages(bag))

    def greys(episode):
        return [sample.observation["camera"][-1, 0, 0, 0] for sample in episode.samples()]

    own = list(map(greys, episodes))
    assert np.concatenate(own).tolist() == [
        result.request.snapshot.decode()["camera"][-1, 0, 0, 0] for result in world.results
    ]
    assert len(passes) == 1 and len(episodes) == 9
    for index in np.random.default_rng(0).integers(len(episodes), size=12):
        assert greys(episodes[index]) == own[index]


def test_the_observation_that_gave_nan_is_run_again(tmp_path, saved, replay, monkeypatch):
    world = RecordedWorld(tmp_path / "runs", load_policy(saved / "a", accelerated=False, device="cpu", seed=7)).run(1)
    predict, seen = (
        Policy.predict,
        {result.observation["state"].astype(np.float32).tobytes() for result in world.results},
    )

    def broken(policy, observation, *rest, **options):
        is_new = observation["state"].astype(np.float32).tobytes() not in seen
        return predict(policy, observation, *rest, **options) * np.float32(np.nan if is_new else 1)

    with monkeypatch.context() as patch:
        patch.setattr(Policy, "predict", broken)
        found, text = replay(saved / "a", world.run(1).close(), status=1)
    assert found["variants"][0]["not_finite_chunks"] == found["skipped_chunks"] == 1 and "(policy)" in text
    assert "FAILED" not in replay(saved / "a", world.bag)[1]
    assert len(pick_samples(open_source(str(world.bag), arm_spec()), 99)) == len(world.results)


def test_a_cut_recording_is_replayed_and_says_so(saved, replay, tmp_path):
    (whole,) = Bag(MadeUpRun(tmp_path / "runs", arm_spec()).chunks(45).close()).files
    (tmp_path / "cut.mcap").write_bytes(whole.read_bytes()[:-30_000])
    found, text = replay(saved / "a", tmp_path / "cut.mcap", "--engines", "eager", "--steps", 1)
    assert 0 < found["chunks"] < 45
    assert "cut.mcap is cut short" in text and "a part only" in text and not found["complete"]


@pytest.mark.parametrize("kind", ["trajectory", "stream"])
def test_it_tells_a_slowed_path_from_a_changed_one(tmp_path, kind):
    limits = {"per_joint.elbow.max_speed": 0.1, "per_joint.gripper.max": 0.05}
    world = RecordedWorld(tmp_path, Scripted(speed=0.3), kind=kind, lag=0.1, **limits).run(4)
    bag = world.close()
    shoulder, elbow, gripper = open_source(str(bag), arm_spec()).summary.motion
    assert shoulder.asked_speed == pytest.approx(0.3, rel=0.01) and 0.09 < elbow.sent_speed <= 0.101
    assert shoulder.changed == elbow.changed == 0 and 0.008 < shoulder.arm_error < 0.012  # it lags by 0.1 s
    assert gripper.changed > gripper.rows / 2 and 0.1 < gripper.largest_change < 0.3
    rows = entries_of(bag, DueRow)
    given = [world.commands[(row.stamp - START) // CYCLE] for row in rows]  # by the controller to the arm
    assert len(rows) > 30
    np.testing.assert_allclose([row.commanded for row in rows], given, atol=0.012)


def test_a_pose_is_judged_by_its_position_and_its_rotation(tmp_path):
    policy = Reaching(velocity=(0.005, 0, 0), spin=(0, 0, 1))
    bag = RecordedPoseWorld(tmp_path, policy, **{"poses.hand.max_angular_speed": 0.3}).run(3).close()
    _, position, rotation = open_source(str(bag), hand_spec()).summary.motion
    assert (position.name, position.changed) == ("hand.position", 0)
    assert rotation.asked_speed > 0.99 and rotation.sent_speed <= 0.301 and rotation.changed == 0


@pytest.mark.parametrize("kind", ["rows", "shadow", "gripper"])
def test_rows_that_no_limit_touched_are_not_blamed_on_the_limits(tmp_path, kind):
    if kind == "gripper":
        world, spec = RecordedPoseWorld(tmp_path, Reaching(), replan_steps=3), hand_spec()
        world.policy.tamper = lambda rows: rows + np.outer(np.arange(len(rows)), np.eye(8)[7]).astype(np.float32) / 500
    else:
        changes = {"max_speed": np.inf} if kind == "rows" else {"shadow": True, "max_speed": 50}
        world, spec = RecordedBench(tmp_path, Scripted(speed=0.05), replan_steps=3, **changes), arm_spec()
    moved = open_source(str(world.run(2).close()), spec).summary.motion
    assert [each.changed for each in moved] == [0] * 3 and moved[0].rows > 15


def test_a_base_is_judged_by_the_velocities_that_it_was_sent(tmp_path):
    bag = RecordedMobile(tmp_path, driving()).run(3).close()
    elbow, x, theta = open_source(str(bag), driving().spec).summary.motion
    assert (x.asked_speed, x.sent_speed, theta.sent_speed) == pytest.approx((0.2, 0.2, 0.4), rel=0.05)
    assert x.changed == 0 and x.arm_error is None and elbow.arm_error < 0.01


def test_in_shadow_mode_no_speed_is_taken_across_a_seam(tmp_path):
    """Each chunk sets out from an arm that has not moved."""
    bag = RecordedWorld(tmp_path, Scripted(speed=0.3), shadow=True).run(3).close()
    moved = open_source(str(bag), arm_spec()).summary.motion[0]
    assert moved.asked_speed == pytest.approx(0.3, rel=0.01) and 0.29 < moved.sent_speed <= 1


def test_a_slowed_run_is_told_with_its_reasons(tmp_path, saved, replay):
    world = RecordedWorld(tmp_path / "runs", Scripted(speed=0.4), speed=0.25).run(4)
    bag = world.change(speed=1.0, max_speed=0.2).run(5).close()
    text = replay(saved / "a", bag, "--engines", "eager")[1]
    assert "The limits shaped" not in text and "s by speed, to a pace of 0.2" in text and "s by limits" in text
    sample = list(open_source(str(bag), arm_spec()).episodes[0].samples())[1]
    assert np.diff(sample.row_times)[:5] == pytest.approx(0.4, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_stamped_late_now_and_then_shows_no_speed_that_was_not_sent(tmp_path, seed):
    run, random = MadeUpRun(tmp_path).running().chunks(), np.random.default_rng(seed)
    for position in (0, 0.07):  # as a stream's points may be read off
        run.now += PERIOD
        run.point(ASKED, [position, 0, 0])
        run.point(COMMANDED, [position, 0, 0])
    for made in run.now + np.arange(200) * PERIOD // 10:
        run.now = made + random.integers(PERIOD // 10)
        run.point("/dpa/sent/arm", [0.5 * (made - START) / 1e9, 0, 0])
    assert 0.47 < open_source(str(run.close()), LARGE).summary.motion[0].sent_speed <= 0.5


def test_each_chunk_keeps_its_task(tmp_path):
    run = MadeUpRun(tmp_path / "runs", arm_spec(), task="pick").chunks()
    run.robot = make_arm(arm_spec(), task="wipe")
    (episode,) = open_source(str(run.chunks().close()), arm_spec()).episodes
    assert [sample.task for sample in episode.samples()] == ["pick", "wipe"]


def test_a_grippers_goals_have_no_speed(tmp_path):
    policy = Reaching()
    policy.tamper = lambda rows: np.column_stack([rows[:, :7], 0.07 * (np.arange(len(rows)) % 4 > 1)])
    finger, position, _ = open_source(
        str(RecordedPoseWorld(tmp_path, policy).run(2).close()), hand_spec()
    ).summary.motion
    assert finger.asked_speed > 0.5 and finger.sent_speed is None and position.sent_speed > 0


def test_the_report_says_who_made_the_motion(tmp_path, saved, replay):
    for end, words in ((9, "The motion was the policy's"), (0.05, "The limits shaped the motion")):
        bag = RecordedWorld(tmp_path / str(end), Scripted(speed=0.3), **{"per_joint.elbow.max": end}).run(2).close()
        assert words in replay(saved / "a", bag, "--engines", "eager")[1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"inputs": (ImageInput("top", (32, 32)),)}, r"takes top \(2, 32, 32, 3\), but the recording has camera"),
        ({"action": ActionSpec((1.0,), (0.0,))}, "have 1 values, but the recording's have 3"),
    ],
)
def test_a_checkpoint_of_other_shapes_is_refused(run, changes, words):
    with pytest.raises(InputError, match=words):
        open_source(str(run.bag), arm_spec(**changes))


def test_an_empty_recording_and_a_folder_of_runs_say_what_to_give(tmp_path, run):
    with pytest.raises(InputError, match="no chunk"):
        open_source(str(RecordedWorld(tmp_path).close()), arm_spec())
    with pytest.raises(InputError, match=f"the newest is {run.bag}"):
        open_source(str(run.folder), arm_spec())


@pytest.mark.parametrize("layout", [{"storage": "sqlite3", "compression": "file"}, {"compression": "message"}], ids=str)
def test_a_recording_that_rosbag2_converted_and_split_gives_the_same_bits(run, saved, replay, tmp_path, layout):
    bag = bag_writer.store(tmp_path / "converted", list(Bag(run.bag).messages()), files=7, **layout)
    found, _ = replay(saved / "a", bag)
    assert found["variants"][0]["identical_chunks"] == len(run.results) and found["complete"]


def test_any_bag_is_replayed_with_a_config(tmp_path, saved, replay):
    bag = bag_writer.write_bag(tmp_path / "bag", storage="sqlite3")
    with pytest.raises(InputError, match="--config"):
        open_source(str(bag), arm_spec())
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(ARM))
    found, _ = replay(saved / "a", bag, "--config", tmp_path / "arm.yaml", "--engines", "eager")
    ranges = [joint["recorded_range"] for joint in found["variants"][0]["joints"]]
    assert found["chunks"] == 5 and ranges == pytest.approx(3.8 * np.abs(bag_writer.SPEEDS))
