"""What becomes of a recording's entries, on disks that are small, slow, full or gone."""

import errno
import gc
import os
import resource
import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml
from recordings import LARGE, MadeUpRun, entries_of, numbers
from robots import arm_spec
from rosbags.highlevel import AnyReader

from dpa_ros.errors import InputError
from dpa_ros.observe.images import CompressedFrame, RawFrame
from dpa_ros.record import bag_folder, messages, writer
from dpa_ros.record.format import MEASURED, LossEntry, StatusEntry
from dpa_ros.record.recorder import Recorder
from dpa_ros.replay.bag_files import Bag, Gap
from dpa_ros.replay.recording_entries import RecordedChunk
from dpa_ros.replay.source import open_source


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def causes(bag):
    return [status.cause for status in entries_of(bag, StatusEntry) if status.cause]


def wait_until(is_done):
    end = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < end
        time.sleep(0.01)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Makes tmp_path a disk of 4 MB, of which `others` have some. It keeps the `most` that was ever used."""
    own = SimpleNamespace(total=4_000_000, others=0, most=0)

    def usage(_):
        own.most = max(own.most, used := size_of(tmp_path))
        return SimpleNamespace(total=own.total, free=max(own.total - own.others - used, 0))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return own


def test_a_full_bag_loses_its_oldest_files_and_its_metadata_stays_true(tmp_path, caplog):
    bag = MadeUpRun(tmp_path, megabytes=2).chunks(40).close()
    assert 1.2e6 < size_of(bag) <= 2e6 and numbers(bag) == list(range(numbers(bag)[0], 41))
    assert caplog.text.count("record_max_size") == 1

    with AnyReader([bag]) as reader:
        stored = [(connection.topic, connection.msgtype, when) for connection, when, _ in reader.messages()]
    times = [when for *_, when in stored]
    assert times == sorted(set(times))
    # What rosbag2 requires of version 5.
    information = yaml.safe_load((bag / "metadata.yaml").read_text())["rosbag2_bagfile_information"]
    names = [file.name for file in Bag(bag).files]
    counts = Counter((topic, kind) for topic, kind, _ in stored)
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
def test_a_bag_is_never_larger_than_its_bound(tmp_path, disk, caplog, spec, megabytes):
    MadeUpRun(tmp_path, spec, megabytes).chunks(40).close()
    assert 0.5e6 * megabytes < disk.most <= 1e6 * megabytes and "raise" not in caplog.text


def test_a_bound_too_small_for_two_chunks_is_passed_with_a_warning(tmp_path, caplog):
    bag = MadeUpRun(tmp_path, megabytes=0.2).chunks(9).close()
    assert numbers(bag)[-2:] == [8, 9] and size_of(bag) < 0.7e6 and caplog.text.count("raise record_max_size") == 1


def test_run_after_run_leaves_room_and_keeps_its_stop(tmp_path, disk, caplog):
    runs = []
    for _ in range(6):
        runs.append(MadeUpRun(tmp_path).chunks(30).stop())
        assert causes(runs[-1].close()) == ["input"] and size_of(tmp_path) < 0.95 * disk.total
    assert 1.3e6 < size_of(runs[0].bag) < disk.total / 2 and "MB that its disk spares" in caplog.text
    assert [numbers(run.bag)[-1] for run in runs[:2]] == [30, 30] and not runs[1].writer.problem
    assert not numbers(runs[-1].bag) and "no room; delete old runs" in runs[-1].writer.problem
    with pytest.raises(InputError, match="its last stop was: the camera is silent"):
        open_source(str(runs[-1].bag), LARGE)


def test_when_others_fill_the_disk_it_goes_on_in_its_own_room(tmp_path, disk):
    run = MadeUpRun(tmp_path).chunks(12).stop()
    wait_until(lambda: causes(run.bag))
    disk.others = disk.total - (before := size_of(tmp_path))
    kept = numbers(run.chunks(20).stop().close())
    assert len(kept) >= 6 and kept[-1] == 32 and causes(run.bag) and size_of(tmp_path) <= before


def test_it_records_again_once_room_is_made(tmp_path, disk):
    disk.others = disk.total - 100_000
    run = MadeUpRun(tmp_path).chunks(3).stop()
    wait_until(lambda: causes(run.bag))
    disk.others = 0
    assert numbers(run.chunks(2).close()) == [4, 5]
    assert list(open_source(str(run.bag), LARGE).gaps) == [
        "3 chunks, commands or readings are missing: the disk had no room"
    ]


def test_after_a_write_that_fails_it_goes_on_in_a_new_file(tmp_path):
    run, before = MadeUpRun(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, before[1]))
    try:
        bag = run.chunks(20).stop().close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert 10 <= len(numbers(bag)) < 20 and causes(bag) == ["input"] and "no room" in run.writer.problem
    assert "cut short" in entries_of(bag, Gap)[0].sentence


def test_a_disk_with_no_room_for_a_folder_lets_the_node_start(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert "has not begun: the disk has no room" in Recorder(str(tmp_path), 1, 0, int).problem


def test_a_folder_that_has_gone_is_told_though_nothing_is_being_written(tmp_path, caplog):
    recorder = Recorder(str(tmp_path / "runs"), 1, 0, int)
    assert not recorder.problem
    shutil.rmtree(tmp_path / "runs")
    wait_until(lambda: recorder.problem)
    assert recorder.problem.startswith("has ended: its folder or file has gone")
    recorder.close()
    assert "The robot goes on" in caplog.text and not (tmp_path / "runs").exists()


def test_a_stuck_disk_holds_up_nothing_and_the_gap_is_told(tmp_path, monkeypatch, caplog):
    run, is_free, usage = MadeUpRun(tmp_path), threading.Event(), shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: is_free.wait(60) and usage(path))
    monkeypatch.setattr(writer, "MAX_QUEUED_BYTES", 300_000)
    assert "too slow" in run.chunks(10).stop().writer.problem
    is_free.set()
    assert numbers(run.close()) == [1, 2, 3] and causes(run.bag) == ["input"]
    assert [loss.entries for loss in entries_of(run.bag, LossEntry)] == [7] and caplog.text.count("has gaps") == 1


@pytest.mark.parametrize("sent", ["raw", "jpeg", "jpeg in rgb order", "larger jpeg"])
def test_frames_are_compressed_without_loss(tmp_path, sent):
    size = (240, 320) if "larger" in sent else (120, 160)
    picture = cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), size[::-1])
    jpeg = cv2.imencode(".jpg", picture)[1].tobytes()
    frame = CompressedFrame(jpeg, "rgb8; jpeg compressed rgb8" * ("rgb" in sent))
    run = MadeUpRun(tmp_path).chunks(frame=RawFrame(picture.tobytes(), "bgr8", *size, 0) if sent == "raw" else frame)
    (chunk,) = entries_of(run.close(), RecordedChunk)
    np.testing.assert_array_equal(chunk.observation()["camera"], run.snapshot.decode_aside()["camera"])
    stored = chunk.messages["/dpa/camera/camera"][0]
    assert len(stored.data) < 120 * 160 * 3 / 2 and stored.format == ("jpeg" if sent == "jpeg" else "png")


def test_it_can_keep_only_the_seconds_around_a_stop(tmp_path, monkeypatch):
    runs = []
    clock = SimpleNamespace(time_ns=time.time_ns, monotonic=time.monotonic, sleep=time.sleep)
    clock.monotonic_ns = lambda: runs[0].now if runs else 0
    monkeypatch.setattr(writer, "time", clock)
    runs.append(MadeUpRun(tmp_path, arm_spec(), before_stop=1))
    assert numbers(runs[0].chunks(30).stop().chunks(30).close()) == list(range(20, 51))


def test_a_window_too_large_for_the_bag_is_shortened_with_a_warning(tmp_path, caplog):
    kept = numbers(MadeUpRun(tmp_path, megabytes=1, before_stop=3600).chunks(20).stop().close())
    assert 3 <= len(kept) <= 6 and kept[-1] == 20 and caplog.text.count("before each stop are kept") == 1


def test_what_waits_for_a_stop_gives_the_garbage_collector_nothing_to_walk(tmp_path):
    def tracked():
        for _ in range(3):  # each sets aside one more level of tuples
            gc.collect()
        return len(gc.get_objects())

    run = MadeUpRun(tmp_path, before_stop=3600)
    before = tracked()
    for _ in range(2000):
        run.point(MEASURED, [0, 0, 0])
    run.close()
    assert tracked() < before + 1000


def test_a_kill_loses_only_what_is_not_yet_flushed(tmp_path):
    run = MadeUpRun(tmp_path / "runs", arm_spec()).chunks(3)
    wait_until(lambda: numbers(run.bag) == [1, 2, 3])
    killed = shutil.copytree(run.bag, tmp_path / "killed")
    run.close()
    source = open_source(str(killed), arm_spec())
    assert source.episodes[0].length == 3 and "cut short" in next(iter(source.gaps))


def test_a_file_cut_or_damaged_anywhere_gives_whole_chunks_and_says_so(tmp_path):
    (file,) = Bag(MadeUpRun(tmp_path).chunks(10).close()).files
    pictures = [chunk.observation()["camera"] for chunk in entries_of(file, RecordedChunk)]
    whole, counts = file.read_bytes(), set()
    for place in np.random.default_rng(0).integers(200, len(whole) * 0.95, 12).tolist():
        flipped = whole[:place] + bytes([whole[place] ^ 255]) + whole[place + 1 :]
        for data, word in ((whole[:place], "cut short"), (flipped, "damaged")):
            file.write_bytes(data)
            chunks, gaps = entries_of(file, RecordedChunk), entries_of(file, Gap)
            counts.add(len(chunks))
            assert all(word in gap.sentence for gap in gaps) and (gaps or len(chunks) == 10)
            for chunk, picture in zip(chunks, pictures, strict=False):
                np.testing.assert_array_equal(chunk.observation()["camera"], picture)
    assert len(counts) > 2


@pytest.mark.parametrize("module", [bag_folder, messages.names], ids=["in the file", "in the setup"])
def test_a_later_version_is_refused(tmp_path, monkeypatch, module):
    with monkeypatch.context() as patch:
        patch.setattr(module, "FORMAT_VERSION", 3)
        bag = MadeUpRun(tmp_path).chunks().close()
    with pytest.raises(InputError, match=r"version '?3.*upgrade"):
        open_source(str(bag), LARGE)
