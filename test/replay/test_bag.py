import tracemalloc
from functools import partial

import bag_writer as bags
import numpy as np
import pytest
from bag_writer import INPUTS, LEAD, SPEEDS, write_bag
from pose_world import HAND, hand_spec
from robots import make_arm

from dpa_ros.errors import InputError
from dpa_ros.replay.bag import open_bag


def samples_of(bag, spec=None, **changes):
    (episode,) = open_bag(bag, make_arm(spec, **changes)).episodes
    return list(episode.samples())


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


def test_a_pose_takes_its_commands_and_a_gripper_its_readings(tmp_path):
    def finger(seconds):
        return bags.new("sensor_msgs/JointState", bags.header(seconds), ["finger"], np.array([0.03]), *[bags.NONE] * 2)

    topics = {"/pose": (50, bags.pose), "/arm/target_frame": (50, partial(bags.pose, lead=LEAD))}
    bag = write_bag(tmp_path / "bag", INPUTS | topics | {"/joint_states": (50, finger)})
    assert open_bag(bag, make_arm(hand_spec(), **HAND)).columns[-1] == "finger"
    sample = samples_of(bag, hand_spec(), **HAND)[1]
    np.testing.assert_allclose(sample.actions[0], [0.408 + LEAD, 0, 0.3, 1, 0, 0, 0, 0.03], atol=3e-4)


def test_a_namespace_and_a_compressed_twin_are_found(tmp_path, caplog):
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


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_bag_that_was_cut_names_the_cure(tmp_path, storage):
    bag = write_bag(tmp_path / "bag", storage=storage)
    file = next(bag.glob("bag*"))
    file.write_bytes(file.read_bytes()[:300_000])
    with pytest.raises(InputError, match="ros2 bag reindex"):
        samples_of(bag)


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_longer_bag_is_not_kept_in_memory(tmp_path, storage):
    topics = {"/image": (10, partial(bags.image, size=(240, 320))), "/joint_states": (10, bags.joint_state)}
    bag = write_bag(tmp_path / "bag", topics, seconds=20, storage=storage)
    (episode,) = open_bag(bag, make_arm()).episodes
    tracemalloc.start()
    try:
        assert sum(1 for _ in episode.samples()) == 25
        assert tracemalloc.get_traced_memory()[1] < next(bag.glob("bag*")).stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_a_path_that_sqlite_misreads_is_told_as_the_cause(tmp_path):
    bag = write_bag(tmp_path / "bag", storage="sqlite3").rename(tmp_path / "take #2")
    with pytest.raises(InputError, match="out of its path"):
        open_bag(bag, make_arm())
