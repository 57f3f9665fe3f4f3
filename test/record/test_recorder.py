"""What the node's side of a recording takes from the control loop."""

import json
import sys

import cv2
import numpy as np
import pytest
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from recordings import PERIOD, RecordedWorld, entries_of, numbers, small_policy
from robots import JOINTS, Scripted, arm_spec, make_arm

from dpa_ros.config.fields import parse
from dpa_ros.config.settings import NodeSettings
from dpa_ros.control.outputs.publisher import ControllerInfo
from dpa_ros.errors import InputError
from dpa_ros.record.format import ACTIONS, StatusEntry, topic_under
from dpa_ros.record.messages import input_topics
from dpa_ros.record.recorder import Recorder
from dpa_ros.replay.bag_files import Bag
from dpa_ros.replay.recording_entries import DueRow, RecordedChunk
from dpa_ros.spec import ImageInput


def decoded(bag):
    """By topic, through a decoder that shares no code with the writer's."""
    found = {}
    for file in Bag(bag).files:
        with file.open("rb") as stream:
            reader = make_reader(stream, validate_crcs=True, decoder_factories=[DecoderFactory()])
            for _, channel, _, message in reader.iter_decoded_messages():
                found.setdefault(channel.topic, []).append(message)
    return found


def test_another_decoder_finds_what_was_given_and_sent_and_the_stop(tmp_path):
    world = RecordedWorld(tmp_path, small_policy(), max_speed=50, seam="guide").run(2).stop_and_resume()
    found = decoded(world.close())

    assert len(found["/dpa/chunk"]) == len(world.results) >= 3
    last = world.results[-1]
    picture = cv2.imdecode(np.frombuffer(found["/dpa/camera/camera"][-1].data, np.uint8), cv2.IMREAD_COLOR)
    np.testing.assert_array_equal(picture[..., ::-1], last.observation["camera"][-1])
    assert list(found["/dpa/row_times"][-1].data) == world.events[-1].asked.times[1:].tolist()
    for topic, values in {
        "/dpa/vector/state": last.observation["state"],
        "/dpa/committed": last.request.committed,
        "/dpa/guide": last.request.guide,
        "/dpa/noise": last.noise,
        "/dpa/actions": last.actions,
    }.items():
        assert list(found[topic][-1].data) == values.ravel().tolist()
        assert [size.size for size in found[topic][-1].layout.dim] == list(values.shape)
    for message, command in zip(found["/dpa/sent/arm"], world.messages, strict=True):
        assert message.joint_names == list(JOINTS)
        assert [list(point.positions) for point in message.points] == command.positions.tolist()
    (stop,) = (message.status[0] for message in found["/dpa/state"] if message.status[0].level)
    facts = {"state": "stopped", "cause": "input", "episode": "1", "pace": "1.0", "pace_reason": ""}
    assert {pair.key: pair.value for pair in stop.values} == facts
    assert "silent" in stop.message
    setup = json.loads(found["/dpa/setup"][0].data, parse_constant=pytest.fail)
    assert parse(NodeSettings, setup["config"]) == world.supervisor.robot.settings
    assert setup["limits"]["speed"] == [50] * 3 and setup["provenance"]["engine"] == "eager"
    assert all(topic.startswith("/dpa/") for topic in found)


def test_a_stream_is_recorded_point_by_point(tmp_path):
    world = RecordedWorld(tmp_path, kind="stream").run(1)
    points = [list(message.position) for message in decoded(world.close())["/dpa/sent/arm"]]
    assert len(points) > 50 and points == np.array(world.messages).tolist()


def test_no_command_is_recorded_while_none_is_sent(tmp_path):
    world = RecordedWorld(tmp_path, kind="stream")
    world.until(lambda: world._pending).info = ControllerInfo()  # its controller goes while the first chunk is made
    bag = world.run(0.5).close()
    assert not entries_of(bag, RecordedChunk)[0].waypoints() and not world.messages and not entries_of(bag, DueRow)


def test_recording_changes_no_command(tmp_path):
    recorded, plain = (RecordedWorld(folder, small_policy(seed=1)) for folder in (tmp_path, ""))
    for world in (recorded, plain):
        world.run(2).recorder.close()
    assert np.ptp(plain.commands) > 0.01
    np.testing.assert_array_equal(recorded.commands, plain.commands)


def test_any_end_of_a_motion_keeps_what_came_before_it(tmp_path):
    world = RecordedWorld(tmp_path, before_stop=3600).run(1)
    world.supervisor.deactivate()
    assert len(numbers(world.run(0.1).close())) == len(world.results) > 0
    assert not numbers(RecordedWorld(tmp_path, before_stop=3600).run(1).close())


def test_a_status_is_recorded_when_it_changes_and_each_second_of_a_motion(tmp_path):
    ticks = iter(range(0, 10**10, PERIOD))
    recorder = Recorder(str(tmp_path), 1, 0, ticks.__next__)
    for pace in [1] * 15 + [0.501, 0.499, 1]:
        recorder.add_status("running", 1, "", "", True, pace, "speed")
    for _ in range(20):
        recorder.add_status("stopped", 1, "input", "silence", False, 0, "speed")
    recorder.close()
    found = [
        (each.stamp // PERIOD, each.pace, each.pace_reason) for each in entries_of(*tmp_path.iterdir(), StatusEntry)
    ]
    assert found == [(0, 1, ""), (10, 1, ""), (15, 0.5, "speed"), (17, 1, ""), (18, 1, "")]


def test_a_chunk_that_failed_keeps_its_inputs(tmp_path):
    policy = Scripted()
    policy.tamper = lambda actions: 1 / 0
    bag = RecordedWorld(tmp_path, policy).run(1).close()
    (chunk,) = entries_of(bag, RecordedChunk)
    assert chunk.array(ACTIONS) is None and chunk.array("/dpa/camera/camera").shape == (2, 32, 32, 3)
    assert entries_of(bag, StatusEntry)[-1].cause == "policy"


def test_runs_of_one_second_do_not_share_a_bag(tmp_path):
    for _ in range(3):
        Recorder(str(tmp_path / "new" / "é b"), 1, 0, int).close()
    assert [len(Bag(bag).files) for bag in (tmp_path / "new" / "é b").iterdir()] == [1, 1, 1]


def test_what_prevents_a_recording_is_told_with_its_cure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="set record to a folder"):
        Recorder(str(tmp_path / "file"), 1, 0, int)
    monkeypatch.setitem(sys.modules, "mcap", None)
    with pytest.raises(InputError, match=r"need mcap.*pip install"):
        Recorder(str(tmp_path), 1, 0, int)
    Recorder("", 1, 0, int).close()


def test_any_name_gets_a_legal_topic_of_its_own():
    assert topic_under("/dpa/sent", "~/3d cam__é/left_arm") == "/dpa/sent/n3d/cam/left_arm"
    cameras = [ImageInput(name, (32, 32)) for name in ("a.b", "a/b")]
    robot = make_arm(
        arm_spec(inputs=(*cameras, arm_spec().inputs[1])), **{"inputs.a.b.topic": "x", "inputs.a/b.topic": "y"}
    )
    assert len(set(input_topics(robot).values())) == 3
