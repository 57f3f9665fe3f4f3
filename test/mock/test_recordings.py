"""The mock robot, fed the messages that the real joint_trajectory_controller received, gives the same reference."""

import numpy as np
import pytest

from dpa_ros.mock.controllers import CYCLE
from dpa_ros.mock.hardware import Arm
from dpa_ros.mock.trajectory_controller import TrajectoryController, TrajectoryMessage
from dpa_ros.util.clock import SECOND

JOINTS = ("first", "second")


def nanoseconds(seconds):
    return np.round(np.asarray(seconds) * SECOND).astype(np.int64) + 100 * SECOND


def messages(recording):
    """Each with the time at which the controller got it, which its `time_from_start` shows to within a sample."""
    times = nanoseconds(recording["time"])
    drops = np.flatnonzero(np.diff(recording["time_from_start"]) < 0)
    ends = np.cumsum(recording["points"])
    columns = zip(recording["heard"], recording["stamp"], ends, recording["points"], strict=True)
    for received, stamp, end, count in columns:
        rows = slice(end - count, end)
        offsets = nanoseconds(recording["point_time"][rows]) - nanoseconds(0)
        points = offsets, recording["point_position"][rows], recording["point_velocity"][rows]
        arrival = nanoseconds(received)
        for drop in drops[np.abs(recording["time"][drops] - received) < 0.04]:
            arrival = np.clip(arrival, times[drop] + 1, times[drop + 1])
        yield int(arrival), TrajectoryMessage(JOINTS, int(nanoseconds(stamp)), *points)


def replay(recording, lag, **options):
    """The reference and the positions at each sample. Only the first positions are taken from the recording."""
    times = nanoseconds(recording["time"]).tolist()
    waiting = list(messages(recording))
    controller = TrajectoryController(Arm(JOINTS, recording["measured_position"][0], lag), times[0] - CYCLE, **options)
    samples = []
    for time in times:
        cycles = max(round((time - controller.time) / CYCLE), 1)  # some were not recorded
        for now in np.linspace(controller.time, time, cycles + 1, dtype=np.int64)[1:].tolist():
            while waiting and waiting[0][0] <= now:
                arrival, message = waiting.pop(0)
                controller.receive(message, arrival)
            if not controller.active:
                controller.activate()
            controller.cycle(now)
        samples.append([*controller.reference[:2], controller.arm.positions])
    return np.array(samples).transpose(1, 0, 2)


@pytest.mark.parametrize(
    ("name", "lag", "options", "usual", "worst"),
    [
        ("holds", 0, {}, 1e-5, 3e-3),
        ("from_desired_state", 0.05, {"from_desired_state": True}, 1e-5, 5e-4),
        ("lost_chunks", 0.05, {}, 1e-5, 1e-4),
        ("half_speed", 0.05, {"scaling": 0.5}, 3e-3, 3e-3),
        ("activated_late", 0.05, {}, 1e-5, 1e-4),
    ],
)
def test_the_mock_robot_gives_the_recorded_reference(shared, name, lag, options, usual, worst):
    """Where samples are missing, the cycle that took a message is unknown, and a cycle is worth 0.002 rad."""
    recording = dict(np.load(shared / "controller" / f"{name}.npz"))
    position, velocity, pose = replay(recording, lag, **options)
    error = np.abs(position - recording["reference_position"])
    assert np.percentile(error, 90) < usual and error.max() < worst
    assert np.percentile(np.abs(velocity - recording["reference_velocity"]), 90) < 10 * usual
    assert np.abs(pose - recording["measured_position"]).max() < 0.02
