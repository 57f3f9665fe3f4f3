import json
import re
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from functools import partial

import bag_writer as bags
import numpy as np
import pytest
import yaml
import zstandard
from bag_writer import INPUTS, LEAD, SPEEDS, write_bag
from factories import random_model
from mcap.writer import CompressionType, IndexType, Writer
from pose_world import HAND, hand_spec
from robots import ARM, MOBILE, arm_spec, driving, make_arm

from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.errors import InputError
from dpa_ros.replay.bag import open_bag
from dpa_ros.replay.bag_files import Bag
from dpa_ros.replay.source import open_source

WHOLE = [0, 0.8, 1.6, 2.4, 3.2]


def read(bag, spec=None, **changes):
    source = open_bag(Bag(bag), make_arm(spec, **changes))
    return list(source.episodes[0].samples()), source.gaps


def samples_of(bag, spec=None, **changes):
    return read(bag, spec, **changes)[0]


def assert_whole(bag):
    samples, gaps = read(bag)
    assert [sample.time for sample in samples] == pytest.approx(WHOLE) and not gaps
    np.testing.assert_allclose(samples[2].actions, positions(samples[2]))


def positions(sample, first_row=1):
    return SPEEDS * (sample.time + (first_row + np.arange(len(sample.actions)))[:, None] / 10)


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
@pytest.mark.parametrize("as_file", [False, True])
def test_observations_are_the_nodes_and_later_readings_stand_in_for_actions(tmp_path, caplog, storage, as_file):
    bag = write_bag(tmp_path / "bag", storage=storage)
    units = {"per_joint.elbow.scale": 100, "per_joint.elbow.offset": 7}
    samples = samples_of(next(bag.glob("bag*")) if as_file else bag, **units)
    assert [sample.time for sample in samples] == pytest.approx([0, 0.8, 1.6, 2.4, 3.2])
    assert [len(sample.actions) for sample in samples] == [15, 15, 15, 15, 7]
    for sample in samples[1:]:
        frame = round(sample.time * 20)
        assert sample.observation["camera"][:, 5, 5].tolist() == [[200, 0, frame - 2], [200, 0, frame]]
        state = SPEEDS * (sample.time + np.array([[-0.1], [0]]))
        np.testing.assert_allclose(sample.observation["state"], state * [1, 100, 1] + [0, 7, 0])
        np.testing.assert_allclose(sample.actions, positions(sample) * [1, 100, 1] + [0, 7, 0])
    assert "later readings stand in for shoulder, elbow, gripper" in caplog.text


@pytest.mark.parametrize(
    ("kind", "rate", "make", "first_row"),
    [
        ("trajectory", 2, bags.trajectory, 1),
        ("stream", 100, bags.array, 0),
        ("joint_state", 100, partial(bags.joint_state, lead=LEAD), 0),
    ],
)
def test_actions_are_the_controllers_commands(tmp_path, caplog, kind, rate, make, first_row):
    bag = write_bag(tmp_path / "bag", INPUTS | {"/arm/in": (rate, make)})
    for sample in samples_of(bag, **{"controllers.arm.topic": "arm/in", "controllers.arm.type": kind})[1:]:
        np.testing.assert_allclose(sample.actions, positions(sample, first_row) + LEAD, atol=4e-4)
    assert not caplog.text


def test_deltas_are_written_as_the_policy_gives_them(tmp_path):
    deltas = {"action_space": "joint_delta", "action_reference": "delta", "controllers.arm.topic": "arm"}
    for sample in samples_of(write_bag(tmp_path / "bag"), **deltas)[:4]:
        np.testing.assert_allclose(sample.actions, np.tile(SPEEDS / 10, (15, 1)))


@pytest.mark.parametrize("is_stamped", [False, True])
def test_a_bases_velocities_are_its_twists(tmp_path, is_stamped):
    def twist(seconds):
        vectors = (bags.new("geometry_msgs/Vector3", *values) for values in ((seconds, 9.0, 0.0), (0.0, 0.0, -0.4)))
        message = bags.new("geometry_msgs/Twist", *vectors)
        return bags.new("geometry_msgs/TwistStamped", bags.header(seconds), message) if is_stamped else message

    sample = samples_of(write_bag(tmp_path / "bag", INPUTS | {"/cmd_vel": (100, twist)}), driving().spec, **MOBILE)[1]
    np.testing.assert_allclose(sample.actions[:2], [[-0.018, 0.8, -0.4], [-0.02, 0.9, -0.4]], rtol=0.02)
    with pytest.raises(InputError, match="no commands on cmd_vel"):
        read(write_bag(tmp_path / "other"), driving().spec, **MOBILE)


def test_a_pose_takes_its_commands_and_a_gripper_its_readings(tmp_path):
    def finger(seconds):
        return bags.new("sensor_msgs/JointState", bags.header(seconds), ["finger"], np.array([0.03]), *[bags.NONE] * 2)

    topics = {"/pose": (50, bags.pose), "/arm/target_frame": (50, partial(bags.pose, lead=LEAD))}
    bag = write_bag(tmp_path / "bag", INPUTS | topics | {"/joint_states": (50, finger)})
    assert open_bag(Bag(bag), make_arm(hand_spec(), **HAND)).columns[-1] == "finger"
    sample = samples_of(bag, hand_spec(), **HAND)[1]
    np.testing.assert_allclose(sample.actions[0], [0.408 + LEAD, 0, 0.3, 1, 0, 0, 0, 0.03], atol=3e-4)


def test_a_namespace_and_a_compressed_topic_are_found(tmp_path, caplog):
    topics = {"/cell/a/image/compressed": (20, bags.compressed), "/cell/a/joint_states": INPUTS["/joint_states"]}
    samples = samples_of(write_bag(tmp_path / "bag", topics | {"/other/joint_states": (1, bags.joint_state)}))
    assert samples[1].observation["camera"][1, 0, 0].tolist() == [200, 0, 16]
    assert "/cell/a/image/compressed is read in its place" in caplog.text


def test_a_simulators_bag_goes_by_its_clock(tmp_path):
    bag = write_bag(tmp_path / "bag", INPUTS | {"/clock": (100, bags.clock)}, logged=lambda seconds: 5e8 + seconds / 3)
    assert len(samples_of(bag, use_sim_time=True)) == 5
    with pytest.raises(InputError, match=r"behind this node's clock.*use_sim_time"):
        samples_of(bag)


def test_nothing_is_made_up_across_an_outage(tmp_path):
    joints = (50, lambda seconds: None if 1.25 < seconds < 3 else bags.joint_state(seconds))
    samples = samples_of(write_bag(tmp_path / "bag", INPUTS | {"/joint_states": joints}))
    assert [(sample.time, len(sample.actions)) for sample in samples] == [(0, 12), (0.8, 4), (3, 9), (3.8, 1)]


def test_malformed_messages_are_counted_and_left_out(tmp_path, caplog):
    def command(seconds):
        message = bags.array(seconds)
        message.data = {1: np.array([1.0]), 2: np.full(3, np.nan)}.get(seconds, message.data)
        return message

    bag = write_bag(tmp_path / "bag", INPUTS | {"/arm": (50, command)})
    samples = samples_of(bag, **{"controllers.arm.topic": "arm", "controllers.arm.type": "stream"})
    assert all(np.abs(sample.actions).max() < 0.2 for sample in samples) and "2 of the bag's messages" in caplog.text


@pytest.mark.parametrize(
    ("topics", "changes", "words"),
    [
        (INPUTS, {"inputs.camera.topic": "top"}, "no message on /top; in the config, name one of /image"),
        ({"/image": INPUTS["/image"]}, {}, "no sensor_msgs/msg/JointState at all"),
        (INPUTS | {"/image": (1, bags.array)}, {}, "/image in the bag is a std_msgs/msg/Float64MultiArray"),
        ({f"/{arm}{topic}": own for arm in "ab" for topic, own in INPUTS.items()}, {}, "under both /a and /b"),
        (INPUTS, {"joints": ["shoulder", "elbo", "gripper"]}, "did you mean 'elbow'"),
        (INPUTS, {"action_space": "other"}, "go to raw_chunk"),
    ],
)
def test_a_bag_that_does_not_fit_the_config_says_why(tmp_path, topics, changes, words):
    with pytest.raises(InputError, match=words):
        samples_of(write_bag(tmp_path / "bag", topics, seconds=1), **changes)


def test_what_cannot_be_compared_is_counted_with_its_cause_and_is_never_complete(tmp_path, capsys):
    camera = (20, lambda seconds: None if 1.7 < seconds < 5 or seconds > 6 else bags.image(seconds))
    bag = write_bag(tmp_path / "bag", INPUTS | {"/image": camera}, seconds=12)
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(ARM))
    save_native(random_model(arm_spec()), tmp_path / "policy")
    words = [tmp_path / "policy", bag, "--config", tmp_path / "arm.yaml", "--json", tmp_path / "found.json"]
    assert main(["replay", *map(str, words), "--engines", "eager"]) == 0
    found, text = json.loads((tmp_path / "found.json").read_text()), capsys.readouterr().out
    assert (found["chunks"], [gap["chunks"] for gap in found["gaps"]], found["complete"]) == (5, [3, 6], False)
    assert "3 chunks were left out: from 2.4 to 4.8 s of the bag, image (input camera) has been silent" in text
    assert "a part only: 5 of 14 chunks" in text


@pytest.mark.parametrize("skew", [-0.08, 0.3])
@pytest.mark.parametrize(("kind", "rate", "make"), [("stream", 100, bags.array), ("trajectory", 2, bags.trajectory)])
def test_commands_keep_their_readings_when_the_recorders_clock_is_not_the_robots(
    tmp_path, caplog, skew, kind, rate, make
):
    bag = write_bag(tmp_path / "bag", INPUTS | {"/arm": (rate, make)}, logged=lambda seconds: seconds + skew)
    samples = samples_of(bag, **{"controllers.arm.topic": "arm", "controllers.arm.type": kind})
    for sample in samples[1:]:
        np.testing.assert_allclose(sample.actions, positions(sample, int(kind == "trajectory")) + LEAD, atol=4e-4)
    assert len(samples) == 5 and ("0.30 s behind the bag's clock" in caplog.text) == (skew > 0)


def test_trajectories_follow_readings_that_go_by_their_arrival(tmp_path):
    bag = write_bag(tmp_path / "bag", INPUTS | {"/arm": (2, bags.trajectory)}, logged=lambda seconds: seconds + 90)
    arrival = {"inputs.camera.stamp": "arrival", "inputs.state.stamp": "arrival", "controllers.arm.topic": "arm"}
    sample = samples_of(bag, **arrival)[2]
    np.testing.assert_allclose(sample.actions[0], sample.observation["state"][-1] + SPEEDS / 10 + LEAD, atol=1e-6)


@pytest.mark.parametrize("skew", [-30, 30])
def test_commands_on_another_clock_are_not_paired_with_the_readings(tmp_path, skew):
    bag = write_bag(tmp_path / "bag", INPUTS | {"/arm": (2, partial(bags.trajectory, skew=skew))})
    with pytest.raises(InputError, match=r"arm are stamped .30.00 s from the readings' clock; synchronise"):
        samples_of(bag, **{"controllers.arm.topic": "arm"})


@pytest.mark.parametrize("compression", ["none", "file", "message", "storage"])
@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_split_and_compressed_bags_are_read_whatever_became_of_their_metadata(tmp_path, storage, compression):
    compression = "none" if (storage, compression) == ("sqlite3", "storage") else compression
    bag = write_bag(tmp_path / "bag", storage=storage, compression=compression, files=11).rename(tmp_path / "take #2?")
    assert_whole(bag)
    (bag / "metadata.yaml").write_text("")
    assert_whole(bag)
    (bag / "metadata.yaml").unlink()
    assert_whole(bag)


def test_files_that_other_tools_left_beside_the_bags_own_are_not_read_twice(tmp_path):
    bag = write_bag(tmp_path / "bag", compression="file", files=2)
    played = zstandard.decompress((bag / "bag_1.mcap.zstd").read_bytes())
    for name, data in {"bag_1.mcap": played[:9000], "recovered.mcap": played, "._bag_0.mcap": b"mac"}.items():
        (bag / name).write_bytes(data)
    assert_whole(bag)


@pytest.mark.parametrize(
    "options",
    [{"use_chunking": False}, {"index_types": IndexType.CHUNK}, {"compression": CompressionType.LZ4, "chunk_size": 1}],
    ids=["fastwrite", "no message index", "by topic"],
)
def test_mcaps_presets_and_any_order_of_an_indexed_file_are_read(tmp_path, options):
    messages = bags.messages_of()
    writer, channels = Writer(str(tmp_path / "one.mcap"), **options), {}
    writer.start("ros2")
    for topic, kind, time, data in sorted(messages) if "chunk_size" in options else messages:
        if topic not in channels:
            channels[topic] = writer.register_channel(topic, "cdr", writer.register_schema(kind, "ros2msg", b""))
        writer.add_message(channels[topic], time, data, time)
    writer.finish()
    assert_whole(tmp_path / "one.mcap")


def test_what_a_killed_recorder_left_in_sqlites_log_is_read(tmp_path):
    bag = write_bag(tmp_path / "bag", seconds=1, storage="sqlite3")
    with closing(sqlite3.connect(bag / "bag_0.db3")) as database:
        numbers = dict(database.execute("SELECT name, id FROM topics"))
        database.execute("PRAGMA journal_mode = WAL")
        rows = [(numbers[topic], time, data) for topic, _, time, data in bags.messages_of()[70:]]
        database.executemany("INSERT INTO messages (topic_id, timestamp, data) VALUES (?, ?, ?)", rows)
        database.commit()
        shutil.copytree(bag, tmp_path / "killed")
    assert_whole(tmp_path / "killed")


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("layout", "damage", "words"),
    [
        ({}, cut, "bag_1.mcap is cut short"),
        ({"compression": "file"}, cut, "bag_1.mcap.zstd is cut short"),
        ({"storage": "sqlite3"}, cut, "bag_1.db3 is damaged .*sqlite3's `.recover`"),
        ({}, lambda file: file.write_text(""), "bag_1.mcap is empty"),
        ({}, lambda file: file.write_text("version https://git-lfs"), "neither MCAP nor SQLite; copy it again"),
        ({}, lambda file: file.unlink(), "bag_1.mcap is missing; copy the whole folder"),
    ],
)
def test_a_bad_file_names_its_own_cure_and_the_others_are_compared(tmp_path, layout, damage, words):
    damage(next(write_bag(tmp_path / "bag", seconds=8, files=3, **layout).glob("bag_1.*")))
    samples, gaps = read(tmp_path / "bag")
    assert re.search(words, next(iter(gaps))) and samples[0].time == 0 and samples[-1].time > 7


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_what_came_before_a_cut_is_compared(tmp_path, storage):
    topics = INPUTS | {"/image": (20, partial(bags.image, size=(120, 160)))}
    cut(file := next(write_bag(tmp_path / "bag", topics, storage=storage).glob("bag*")))
    samples, gaps = read(file)
    assert 2 <= len(samples) < 5 and len(gaps) == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("old.bag", "rosbags-convert"),
        ("metadata.yaml", "no .mcap or .db3 file"),
        ("a.db3", "can be read: a.db3 is empty"),
    ],
)
def test_what_is_no_bag_names_its_cure(tmp_path, name, words):
    (tmp_path / name).touch()
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(ARM))
    with pytest.raises(InputError, match=words):
        open_source(str(tmp_path / name), arm_spec(), str(tmp_path / "arm.yaml"))


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_longer_bag_is_not_kept_in_memory(tmp_path, storage):
    topics = {"/image": (10, partial(bags.image, size=(240, 320))), "/joint_states": (10, bags.joint_state)}
    bag = write_bag(tmp_path / "bag", topics, seconds=20, storage=storage)
    (episode,) = open_bag(Bag(bag), make_arm()).episodes
    tracemalloc.start()
    try:
        assert sum(1 for _ in episode.samples()) == 25
        assert tracemalloc.get_traced_memory()[1] < next(bag.glob("bag*")).stat().st_size / 4
    finally:
        tracemalloc.stop()
