"""The control loop and the mock controller with a recorder, joined as the node joins them."""

import math

from pose_world import PoseWorld
from robots import Bench, arm_spec
from world import World

from dpa_ros.record.reader import read_files, recording_files
from dpa_ros.record.recorder import Recorder


def small_policy(seed=0, spec=None, **options):
    """`dpa replay` is not told the seed of its noise, so only a recording can repeat it."""
    from factories import random_model  # here, since they import torch

    from dpa_ros.policy import Policy

    return Policy(random_model(spec or arm_spec(), seed), **{"accelerated": False, "seed": 7} | options)


class _Recorded:
    def __init__(self, folder, policy=None, megabytes=100, before_stop=0, *, flushes=False, **changes):
        """Unless it `flushes` by the wall's clock, as the node does, a file's blocks are the same in every run."""
        self.folder, self.results = folder, []
        self.recorder = Recorder(str(folder), megabytes, before_stop, self.clock)
        if folder and not flushes:
            self.recorder._writer._flushed_at = math.inf
        # Random weights may start anywhere in their range.
        super().__init__(policy, delay=40_000_000, **{"max_first_move": 1.5} | changes)
        finish = self.loop.finish

        def finish_and_record(result):
            self.recorder.add_due_rows(self.loop)
            finish(result)
            self.results.append(result)
            self.recorder.add_chunk(result, self.loop)

        self.loop.finish = finish_and_record

    def make_ports(self, robot):
        return self.recorder.tapped(super().make_ports(robot), robot)

    def frame(self, stamp=None, grey=0):
        super().frame(stamp, self._ticks % 256)

    def think(self):
        super().think()
        self.recorder.watch(self.loop)

    def stop_and_resume(self):
        self.camera_on = False
        self.run(1.5)
        assert self.cause
        self.camera_on = True
        self.run(0.3)
        assert self.loop.resume() == ""
        return self

    @property
    def bag(self):
        return max(self.folder.iterdir())

    def close(self):
        self.recorder.close()
        return self.bag


class RecordedBench(_Recorded, Bench):
    pass


class RecordedWorld(_Recorded, World):
    pass


class RecordedPoseWorld(_Recorded, PoseWorld):
    pass


def entries_of(bag, kind):
    return [entry for _, entry in read_files(recording_files(bag)) if isinstance(entry, kind)]
