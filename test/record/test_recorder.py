import gc
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from pose_world import Reaching
from recordings import RecordedPoseWorld, RecordedWorld, entries_of, small_policy
from robots import JOINTS, ROOT, Scripted, arm_spec, make_arm
from rosbags.highlevel import AnyReader

from dpa_ros.config.fields import parse
from dpa_ros.config.settings import NodeSettings
from dpa_ros.control.port import Peer
from dpa_ros.errors import InputError
from dpa_ros.record import bag_folder, writer
from dpa_ros.record.entries import PointEntry
from dpa_ros.record.format import ACTIONS, topic_under
from dpa_ros.record.messages import input_topics
from dpa_ros.record.reader import DueRow, Gap, RecordedChunk, RecordedState, recording_files
from dpa_ros.record.recorder import Recorder
from dpa_ros.spec import ImageInput
from dpa_ros.util.clock import MILLISECOND

LARGE = arm_spec(inputs=(ImageInput("camera", (120, 160)), arm_spec().inputs[1]))


def numbers(bag):
    return [chunk.number for chunk in entries_of(bag, RecordedChunk)]


def decoded(bag):
    """By topic, through a decoder that shares no code with the writer's."""
    found = {}
    for file in recording_files(bag):
        with file.open("rb") as stream:
            reader = make_reader(stream, validate_crcs=True, decoder_factories=[DecoderFactory()])
            for _, channel, _, message in reader.iter_decoded_messages():
                found.setdefault(channel.topic, []).append(message)
    return found


def wait_until(is_done):
    end = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < end
        time.sleep(0.01)


@pytest.fixture
def steady_with(monkeypatch):
    """Puts the writer's steady clock on a world's time."""

    def put(world):
        own = SimpleNamespace(time_ns=time.time_ns, monotonic=time.monotonic, sleep=time.sleep)
        own.monotonic_ns = lambda: world.now
        monkeypatch.setattr(writer, "time", own)
        world.recorder._writer._epoch = 0
        return world

    return put


def test_another_decoder_finds_what_was_given_and_sent_and_the_stop(tmp_path):
    world = RecordedWorld(tmp_path, small_policy(), max_speed=0.5).run(2).stop_and_resume()
    found = decoded(world.close())

    assert len(found["/dpa/chunk"]) == len(world.results) >= 3
    last = world.results[-1]
    assert bytes(found["/dpa/camera/camera"][-1].data) == last.observation["camera"][-1].tobytes()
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
    assert {pair.key: pair.value for pair in stop.values} == {"state": "stopped", "cause": "input", "episode": "1"}
    assert "silent" in stop.message
    setup = json.loads(found["/dpa/setup"][0].data, parse_constant=pytest.fail)
    assert parse(NodeSettings, setup["config"]) == world.loop.robot.settings
    assert setup["limits"]["speed"] == [0.5] * 3 and setup["provenance"]["engine"] == "eager"
    assert all(topic.startswith("/dpa/") for topic in found)


def test_a_stream_is_recorded_point_by_point(tmp_path):
    world = RecordedWorld(tmp_path, kind="stream").run(1)
    points = [list(message.position) for message in decoded(world.close())["/dpa/sent/arm"]]
    assert len(points) > 50 and points == np.array(world.messages).tolist()


def stall(world, seconds):
    """The node stands still, and the first thing that it does afterwards is to take a chunk. Returns when it began."""
    began, world.think = world.now, lambda: None
    world.run(seconds)
    del world.think
    world.loop.finish(world.loop.next_request().run(world.policy))
    return began


def rows_due(world, after, seconds):
    """Less the last 20 ms, over which a stream's next point makes its step."""
    rows = entries_of(world.close(), DueRow)
    found = [row for row in rows if 0 < row.stamp - after <= (1000 * seconds - 20) * MILLISECOND]
    assert len(found) >= 4
    return rows, found


def test_through_a_stall_a_streams_recorded_command_is_the_last_point_sent(tmp_path):
    world = RecordedWorld(tmp_path, Scripted(speed=0.5), kind="stream", max_speed=0.3, replan_steps=4).run(1.4)
    last = world.until(lambda: not world._pending).messages[-1]
    began = stall(world, 0.5)
    rows, stalled = rows_due(world.run(1), began, 0.5)
    np.testing.assert_allclose([row.commanded for row in stalled], [last] * len(stalled), atol=1e-9)
    speeds = np.diff([row.commanded[0] for row in rows]) / np.diff([row.stamp for row in rows]) * 1e9
    assert not world.cause and 0.29 < np.abs(speeds).max() <= 0.301


def test_through_a_stall_a_grippers_recorded_command_is_the_last_goal_sent(tmp_path):
    policy = Reaching()
    policy.tamper = lambda rows: np.column_stack([rows[:, :7], np.linspace(0, 0.07, len(rows))])
    world = RecordedPoseWorld(tmp_path, policy, replan_steps=4, seam="drop").run(1.4)
    _, last = world.until(lambda: not world._pending).gripper.goals[-1]
    _, stalled = rows_due(world, stall(world, 0.5), 0.5)
    assert [row.commanded[0] for row in stalled] == [last] * len(stalled)


def test_no_command_is_recorded_while_a_link_sends_none(tmp_path):
    world = RecordedWorld(tmp_path, kind="stream")
    world.until(lambda: world._pending).peer = Peer()  # its controller goes while the first chunk is made
    bag = world.run(0.5).close()
    assert entries_of(bag, RecordedChunk)[0].is_used and not world.messages and not entries_of(bag, DueRow)


def test_recording_changes_no_command(tmp_path):
    recorded, plain = (RecordedWorld(folder, small_policy(seed=1)) for folder in (tmp_path, ""))
    for world in (recorded, plain):
        world.run(2).recorder.close()
    assert np.ptp(plain.commands) > 0.01
    np.testing.assert_array_equal(recorded.commands, plain.commands)


def test_a_full_bag_loses_its_oldest_files_and_its_metadata_stays_true(tmp_path, caplog):
    world = RecordedWorld(tmp_path, Scripted(LARGE, 0.02), megabytes=2, replan_steps=1).run(5)
    bag = world.close()
    kept = numbers(bag)
    assert 1.2e6 < sum(file.stat().st_size for file in bag.iterdir()) <= 2e6
    assert kept == list(range(kept[0], len(world.results) + 1)) and kept[0] > 20
    assert caplog.text.count("record_max_size") == 1

    with AnyReader([bag]) as reader:
        heard = [(connection.topic, connection.msgtype, when) for connection, when, _ in reader.messages()]
    times = [when for *_, when in heard]
    assert times == sorted(set(times))
    # What rosbag2 requires of version 5.
    information = yaml.safe_load((bag / "metadata.yaml").read_text())["rosbag2_bagfile_information"]
    names = [file.name for file in recording_files(bag)]
    counts = Counter((topic, kind) for topic, kind, _ in heard)
    files, topics = information.pop("files"), information.pop("topics_with_message_count")
    assert information == {
        "version": 5,
        "storage_identifier": "mcap",
        "relative_file_paths": names,
        "starting_time": {"nanoseconds_since_epoch": times[0]},
        "duration": {"nanoseconds": times[-1] - times[0]},
        "message_count": len(times),
        "compression_format": "",
        "compression_mode": "",
    }
    assert [file["path"] for file in files] == names and sum(file["message_count"] for file in files) == len(times)
    usual = {"serialization_format": "cdr", "offered_qos_profiles": ""}
    assert topics == [
        {"topic_metadata": {"name": topic, "type": kind} | usual, "message_count": count}
        for (topic, kind), count in counts.items()
    ]


@pytest.mark.parametrize(("spec", "megabytes"), [(arm_spec(), 0.3), (LARGE, 0.5), (LARGE, 1)], ids=["small", "4", "8"])
def test_a_bag_is_never_larger_than_its_bound(tmp_path, monkeypatch, caplog, spec, megabytes):
    sizes, make_room = [], bag_folder.BagFolder._make_room

    def measured(bag):
        sizes.append(sum(file.stat().st_size for file in bag.path.iterdir()))
        make_room(bag)

    monkeypatch.setattr(bag_folder.BagFolder, "_make_room", measured)
    RecordedWorld(tmp_path, Scripted(spec, 0.02), megabytes=megabytes, replan_steps=1).run(4).close()
    assert 0.6e6 * megabytes < max(sizes) <= 1e6 * megabytes and "raise" not in caplog.text


def test_a_bound_too_small_for_two_chunks_is_passed_with_a_warning(tmp_path, caplog):
    world = RecordedWorld(tmp_path, Scripted(LARGE, 0.02), megabytes=0.2, replan_steps=1).run(1)
    assert 1 <= len(numbers(world.close())) <= 2 and caplog.text.count("raise record_max_size") == 1


def test_finishing_a_file_gives_way_to_the_node(tmp_path, monkeypatch):
    intervals = []
    sys.setswitchinterval(5e-3)  # Python's own
    monkeypatch.setattr(bag_folder.BagFolder, "_make_room", lambda _: intervals.append(sys.getswitchinterval()))
    RecordedWorld(tmp_path, Scripted(LARGE, 0.02), megabytes=0.5).run(1).close()
    assert max(intervals) < 1e-3 < sys.getswitchinterval()


def test_what_waits_for_a_stop_gives_the_garbage_collector_nothing_to_walk(tmp_path):
    def tracked():
        for _ in range(3):  # each sets aside one more level of tuples
            gc.collect()
        return len(gc.get_objects())

    own, before = writer.Writer(tmp_path, 10**9, 3600, int), tracked()
    for stamp in range(2000):
        own.put(PointEntry("/dpa/measured", JOINTS, stamp, np.zeros(3)))
    own.close()
    assert len(own._held) == 2000 and tracked() < before + 1000


@pytest.mark.parametrize("ending", ["stop", "deactivate"])
def test_it_can_keep_only_the_seconds_before_a_motion_ends(tmp_path, steady_with, ending):
    world = steady_with(RecordedWorld(tmp_path, Scripted(speed=0.02), before_stop=1, replan_steps=2)).run(4)
    if ending == "stop":
        world.stop_and_resume()
    else:
        world.loop.deactivate()
        world.run(1).loop.activate()
    bag = world.run(5).close()
    end = next(entry.stamp for entry in entries_of(bag, RecordedState) if entry.state in ("stopped", "inactive"))
    kept = [chunk.stamp - end for chunk in entries_of(bag, RecordedChunk)]
    assert -1.1e9 <= kept[0] < -0.7e9 and kept[-1] <= 2e9
    assert len(kept) < len(world.results) / 2


def test_a_window_too_large_for_the_bag_is_shortened_with_a_warning(tmp_path, caplog):
    world = RecordedWorld(tmp_path, Scripted(LARGE, 0.02), megabytes=1, before_stop=3600, replan_steps=1)
    kept = numbers(world.run(3).stop_and_resume().close())
    assert 3 <= len(kept) <= 6 and kept[-1] == len(world.results)
    assert caplog.text.count("before each stop are kept") == 1


def test_a_stuck_disk_holds_up_nothing_and_the_gap_is_told(tmp_path, monkeypatch, caplog, steady_with):
    is_free, write = threading.Event(), bag_folder.BagFolder.write
    monkeypatch.setattr(bag_folder.BagFolder, "write", lambda *given: is_free.wait(60) and write(*given))
    monkeypatch.setattr(writer, "MAX_QUEUED_BYTES", 300_000)
    world = steady_with(RecordedWorld(tmp_path, Scripted(speed=0.02), replan_steps=2)).run(3).stop_and_resume()
    assert len(world.recorder._writer._queue) < 150 and len(world.results) > 14
    is_free.set()
    bag = world.close()
    assert 0 < len(numbers(bag)) < 8
    assert [entry.cause for entry in entries_of(bag, RecordedState) if entry.cause] == ["input"]
    assert "too slow" in entries_of(bag, Gap)[0].sentence
    assert caplog.text.count("The recording has gaps") == 1


def test_a_disk_that_takes_no_more_loses_only_the_tail(tmp_path, caplog):
    world = RecordedWorld(tmp_path, Scripted(LARGE, 0.02), replan_steps=1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, before[1]))
    try:
        world.run(3).recorder.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not world.cause and caplog.text.count("The recording ends here") == 1
    kept = numbers(world.bag)
    assert kept == list(range(1, len(kept) + 1)) and 8 <= len(kept) < len(world.results)
    assert "cut short" in entries_of(world.bag, Gap)[0].sentence


def test_a_kill_loses_only_the_tail(tmp_path):
    script = (
        "import sys, time\n"
        "from recordings import RecordedWorld\n"
        "world = RecordedWorld(sys.argv[1], flushes=True).run(2)\n"
        "print(len(world.results), flush=True); time.sleep(100)"
    )
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'test'}"}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE, env=environment) as process:
        try:
            count, (bag,) = int(process.stdout.readline()), tmp_path.iterdir()
            wait_until(lambda: len(numbers(bag)) == count)
        finally:
            process.send_signal(signal.SIGKILL)
    assert numbers(bag) == [1, 2, 3] and "cut short" in entries_of(bag, Gap)[0].sentence


def test_a_file_cut_or_damaged_anywhere_gives_whole_chunks_and_says_so(tmp_path):
    world = RecordedWorld(tmp_path, Scripted(LARGE, 0.02), replan_steps=2).run(2)
    (file,) = recording_files(world.close())
    whole, random, counts = file.read_bytes(), np.random.default_rng(0), set()
    for place in random.integers(200, len(whole) * 0.95, 12).tolist():
        flipped = whole[:place] + bytes([whole[place] ^ 255]) + whole[place + 1 :]
        for data, word in ((whole[:place], "cut short"), (flipped, "damaged")):
            file.write_bytes(data)
            chunks = entries_of(file, RecordedChunk)
            counts.add(len(chunks))
            assert all(word in gap.sentence for gap in entries_of(file, Gap))
            assert entries_of(file, Gap) or len(chunks) == len(world.results)
            for chunk, result in zip(chunks, world.results, strict=False):
                np.testing.assert_array_equal(chunk.array(ACTIONS), result.actions)
    assert len(counts) > 2


def test_a_chunk_that_failed_keeps_its_inputs(tmp_path):
    policy = Scripted()
    policy.tamper = lambda actions: 1 / 0
    bag = RecordedWorld(tmp_path, policy).run(1).close()
    (chunk,) = entries_of(bag, RecordedChunk)
    assert chunk.array(ACTIONS) is None and chunk.array("/dpa/camera/camera").shape == (2, 32, 32, 3)
    assert entries_of(bag, RecordedState)[-1].cause == "policy"


def test_runs_of_one_second_do_not_share_a_bag(tmp_path):
    for _ in range(3):
        Recorder(str(tmp_path / "new" / "é b"), 1, 0, int).close()
    assert [len(recording_files(bag)) for bag in (tmp_path / "new" / "é b").iterdir()] == [1, 1, 1]


def test_what_prevents_a_recording_is_told_with_its_cure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="set record to a folder"):
        Recorder(str(tmp_path / "file"), 1, 0, int)
    monkeypatch.setitem(sys.modules, "mcap", None)
    with pytest.raises(InputError, match=r"need mcap.*pip install"):
        Recorder(str(tmp_path), 1, 0, int)
    Recorder("", 1, 0, int).close()


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(bag_folder, "FORMAT_VERSION", 2)
        bag = RecordedWorld(tmp_path).close()
    with pytest.raises(InputError, match=r"version '2'.*upgrade"):
        recording_files(bag)


def test_any_name_gets_a_legal_topic_of_its_own():
    assert topic_under("/dpa/sent", "~/3d cam__é/left_arm") == "/dpa/sent/n3d/cam/left_arm"
    cameras = [ImageInput(name, (32, 32)) for name in ("a.b", "a/b")]
    robot = make_arm(
        arm_spec(inputs=(*cameras, arm_spec().inputs[1])), **{"inputs.a.b.topic": "x", "inputs.a/b.topic": "y"}
    )
    assert len(set(input_topics(robot).values())) == 3
