"""Recordings: of the control loop and the mock controller, joined as the node joins them, or made up by hand."""

from types import MappingProxyType

import numpy as np
from pose_world import PoseWorld
from robots import JOINTS, START, Bench, Mobile, Scripted, arm_spec, make_arm
from world import World

from dpa_ros.control.inference import ChunkRequest, ChunkResult
from dpa_ros.control.waypoints import Waypoints
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.images import RawFrame
from dpa_ros.record.format import ChunkEntry, PointEntry, StatusEntry
from dpa_ros.record.recorder import Recorder
from dpa_ros.record.writer import Writer
from dpa_ros.replay.bag_files import Bag
from dpa_ros.replay.recording_entries import RecordedChunk, read_entries
from dpa_ros.spec import ImageInput

PERIOD = 100_000_000
LARGE = arm_spec(inputs=(ImageInput("camera", (120, 160)), arm_spec().inputs[1]))  # 0.12 MB a chunk


def small_policy(seed=0, spec=None, **options):
    """`dpa replay` is not told the seed of its noise, so only a recording can repeat it."""
    from factories import random_model  # here, since they import torch

    from dpa_ros.policy import Policy

    return Policy(random_model(spec or arm_spec(), seed), **{"accelerated": False, "seed": 7} | options)


class _Recorded:
    no_limits = MappingProxyType({"max_speed": 100, "max_tracking_error": np.inf})

    def __init__(self, folder, policy=None, megabytes=100, before_stop=0, **changes):
        self.folder, self.results = folder, []
        self.recorder = Recorder(str(folder), megabytes, before_stop, self.clock)
        # Random weights may start anywhere in their range, and go to and fro in it, which limits would slow.
        wide = {"max_first_move": 1.5} | (dict(self.no_limits) if not isinstance(policy, Scripted | None) else {})
        super().__init__(policy, delay=40_000_000, **wide | changes)
        finish = self.supervisor.finish

        def finish_and_record(result):
            self.results.append(result)
            self.recorder.add_chunk(event := finish(result), self.supervisor.status)
            return event

        self.supervisor.finish = finish_and_record

    def make_publishers(self, robot):
        return self.recorder.tapped(super().make_publishers(robot), robot)

    def frame(self, stamp=None, grey=0):
        super().frame(stamp, self._ticks % 256)

    def think(self):
        super().think()
        self.recorder.update(self.supervisor.status, self.supervisor.sample)

    def stop_and_resume(self):
        self.camera_on = False
        self.run(1.5)
        assert self.cause
        self.camera_on = True
        self.run(0.3)
        assert self.supervisor.resume() == ""
        return self

    @property
    def bag(self):
        return max(self.folder.iterdir())

    def close(self):
        self.recorder.close()
        return self.bag


class RecordedMobile(_Recorded, Mobile):
    pass


class RecordedBench(_Recorded, Bench):
    pass


class RecordedWorld(_Recorded, World):
    pass


class RecordedPoseWorld(_Recorded, PoseWorld):
    no_limits = MappingProxyType(
        {f"poses.hand.max_{kind}{limit}": 100 for kind in ("", "angular_") for limit in ("speed", "tracking_error")}
    )


class MadeUpRun:
    """Entries for the writer, with no control loop. Its frames are noise, which no compression shrinks."""

    def __init__(self, folder, spec=LARGE, megabytes=100, before_stop=0, **changes):
        self.robot, self.now, self.count = make_arm(spec, **changes), START, 0
        self.writer = Writer(folder, round(megabytes * 1e6), before_stop, lambda: self.now)
        self.bag = self.writer.path

    def chunks(self, count=1, frame=None, path=None, pace=1):
        """`path` has where the command is, and then each row. The clock goes on by a period before each."""
        spec = self.robot.spec
        size, rows = spec.cameras[0].size, spec.future_steps
        path = np.zeros((rows + 1, 3)) if path is None else path
        for _ in range(count):
            self.now, self.count = self.now + PERIOD, self.count + 1
            shown = frame or RawFrame(np.random.default_rng(self.count).bytes(3 * size[0] * size[1]), "rgb8", *size, 0)
            buffer = ObservationBuffer(self.robot)
            buffer.add_frame("camera", self.now, lambda shown=shown: shown, self.now)
            buffer.add_joints("joint_states", self.now, JOINTS, [0.0] * 3, self.now)
            self.snapshot, offsets = buffer.snapshot(self.now), round(PERIOD / pace) * np.arange(rows + 1)
            result = ChunkResult(ChunkRequest(self.now, self.snapshot, self.count == 1), path[1:].astype(np.float32))
            asked = Waypoints(self.now + offsets, path)
            self.writer.put(ChunkEntry(self.count, 1, START + PERIOD, result, asked, self.now))
        return self

    def point(self, topic, position):
        self.writer.put(PointEntry(topic, JOINTS, self.now, np.array(position, float)))

    def running(self, pace=1.0, reason=""):
        self.writer.put(StatusEntry(self.now, 1, "running", "", "", pace, reason))
        return self

    def stop(self):
        self.writer.put(StatusEntry(self.now, 1, "stopped", "input", "the camera is silent", 1.0, "", is_end=True))
        return self

    def close(self):
        self.writer.close()
        return self.bag


def entries_of(bag, kind):
    return [entry for entry in read_entries(Bag(bag)) if isinstance(entry, kind)]


def numbers(bag):
    return [chunk.number for chunk in entries_of(bag, RecordedChunk)]
