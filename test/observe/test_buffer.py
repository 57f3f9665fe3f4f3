"""Observations go by stamp and by name, however the messages come."""

import cv2
import numpy as np
import pytest
from robots import JOINTS, PERIOD, START, Bench, Scripted, arm_spec, flat_frame

from dpa_ros.control.status import State
from dpa_ros.observe.images import CompressedFrame, RawFrame
from dpa_ros.spec import ImageInput, VectorInput
from dpa_ros.util.clock import MILLISECOND, SECOND


def observation(bench):
    return bench.buffer.snapshot(bench.buffer.newest_stamp()).decode()


@pytest.mark.parametrize("replan_steps", [1, 3, 8])
def test_frames_are_a_period_apart_with_a_30_hz_camera(replan_steps):
    bench = Bench(Scripted(speed=0), replan_steps=replan_steps, max_speed=np.inf)
    for index in range(90):
        bench.now = START + index * SECOND // 30
        bench.joints()
        bench.frame(grey=index)
        bench.think()
    first, *later = (call[0]["camera"][:, 0, 0, 0].tolist() for call in bench.policy.calls)
    assert first == [0, 0]  # the first frame stands in for earlier ones
    assert later == [[index - 3, index] for index in range(3 * replan_steps, 90, 3 * replan_steps)]


@pytest.mark.parametrize("delay", [0, 0.04])
def test_state_is_interpolated_to_the_frames_capture(delay):
    bench = Bench(**{"inputs.camera.delay": delay})
    for milliseconds in range(0, 400, 7):
        bench.now = START + milliseconds * MILLISECOND
        bench.joints(positions=[milliseconds, 0.0, 0.0])
    bench.frame(START + 150 * MILLISECOND)
    bench.frame(START + 250 * MILLISECOND)
    np.testing.assert_allclose(observation(bench)["state"][:, 0], np.array([150, 250]) - 1000 * delay)


def test_a_frame_waits_for_the_state_to_reach_it():
    bench = Bench()
    bench.joints(START - 10 * MILLISECOND)
    bench.frame()
    assert bench.supervisor.next_request() is None
    bench.joints(START + 10 * MILLISECOND)
    assert bench.supervisor.next_request().stamp == START


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_split_and_extra_joints_give_the_same_chunk(seed):
    values = {"shoulder": 0.1, "elbow": 0.2, "gripper": -0.1, "wheel": float("nan"), "lamp": 9.0}
    plain, mixed, random = Bench(), Bench(), np.random.default_rng(seed)
    plain.joints(positions=[values[name] for name in JOINTS])
    for names in np.split(random.permutation(list(values)), sorted(random.integers(0, 6, 2))):
        mixed.joints(names=names.tolist(), positions=[values[name] for name in names])
    for bench in (plain, mixed):
        bench.frame()
        bench.think()
    np.testing.assert_array_equal(plain.sent[0].rows.positions, mixed.sent[0].rows.positions)


def test_scale_and_offset_apply_both_ways():
    units = {"per_joint.elbow.scale": 57.29578, "per_joint.gripper.scale": -100, "per_joint.gripper.offset": 100}
    bench = Bench(Scripted(speed=1.0), ramp_time=0, max_speed=5, **units)
    bench.joint_positions = np.array([0.1, 0.5, 0.25])
    bench.run(0.01)
    np.testing.assert_allclose(bench.policy.calls[0][0]["state"][-1], [0.1, 28.64789, 75])
    np.testing.assert_allclose(bench.sent[0].rows.positions[1], [0.2, 0.5 + 0.1 / 57.29578, 0.249], atol=1e-6)


def test_cameras_and_arrays_reach_their_own_inputs():
    inputs = (ImageInput("left", (32, 32)), ImageInput("right", (8, 8)), VectorInput("force", (1.0,) * 2, (0.0,) * 2))
    topics = {f"inputs.{item.name}.topic": item.name for item in inputs}
    bench = Bench(Scripted(arm_spec(inputs=inputs)), **topics)
    for tick in range(30):
        bench.now += 10 * MILLISECOND
        bench.joints()
        bench.buffer.add_array("force", [tick, -tick], bench.now)
        if tick % 3 < 2:  # the cameras are not synchronised
            name, frame = [("left", flat_frame(tick)), ("right", flat_frame(100 + tick))][tick % 3]
            bench.buffer.add_frame(name, bench.now, lambda frame=frame: frame, bench.now)
    seen = observation(bench)
    assert seen["left"][:, 0, 0, 0].tolist() == [18, 27]
    assert seen["right"].shape == (2, 8, 8, 3) and seen["right"][:, 0, 0, 0].tolist() == [116, 128]
    np.testing.assert_allclose(seen["force"], [[17, -17], [27, -27]])


def test_only_the_frames_used_are_decoded(monkeypatch):
    decoded, rgb = [], RawFrame.rgb
    monkeypatch.setattr(RawFrame, "rgb", lambda frame: decoded.append(frame) or rgb(frame))
    bench = Bench().run(3)
    assert bench.buffer.cameras["camera"].received == 100
    assert len(decoded) == 2 * len(bench.sent) - 1


def test_history_stays_small_at_any_rate():
    bench = Bench()
    for _ in range(5000):
        bench.now += MILLISECOND
        bench.frame()
        bench.joints()
    assert len(bench.buffer.cameras["camera"].values) < 170
    assert len(bench.buffer.joints["elbow"].values) < 1700


@pytest.mark.parametrize(
    ("stamp", "diagnosis"),
    [
        (lambda now: 0, "zero stamps"),
        (lambda now: now + 3 * SECOND, "3.00 s ahead of this node's clock"),
        (lambda now: now - 3 * SECOND, "3.00 s behind this node's clock"),
    ],
)
def test_bad_stamps_are_diagnosed_and_nothing_moves(stamp, diagnosis):
    bench = Bench()
    bench.camera_on = False
    bench.run(1, lambda: bench.frame(stamp(bench.now)))
    assert bench.supervisor.state is State.WAITING and not bench.sent
    assert diagnosis in bench.supervisor.status.waiting_for and "image" in bench.supervisor.status.waiting_for


def test_one_wild_stamp_does_not_block_the_stream():
    bench = Bench(Scripted(speed=0)).run(1)
    bench.frame(bench.now + 1000 * SECOND)
    bench.frame(bench.now - SECOND)
    assert bench.run(2).supervisor.state is State.RUNNING and bench.buffer.drops == 2


def test_waiting_names_the_topic_and_a_misspelt_joint():
    bench = Bench()
    assert "no message from image" in bench.supervisor.status.waiting_for
    bench.joints(names=["shoulder", "elbow_1", "gripper"])
    assert (
        "(joint elbow)" in bench.supervisor.status.waiting_for
        and "did you mean 'elbow_1'" in bench.supervisor.status.waiting_for
    )


def test_malformed_messages_are_dropped_and_counted():
    bench = Bench().run(1)
    bench.buffer.add_frame("camera", bench.now, lambda: CompressedFrame(b""), bench.now)
    bench.joints(positions=[0.0])
    assert bench.run(1).supervisor.state is State.RUNNING
    assert bench.buffer.malformed == {"image": 1, "joint_states": 1} and bench.buffer.drops == 2


def test_a_frame_that_fails_to_decode_gives_way_to_its_neighbour():
    bench = Bench(max_speed=np.inf).run(0.79)
    damaged = cv2.imencode(".png", np.zeros((32, 32), np.uint8))[1].tobytes()[:40]
    bench.now += 20 * MILLISECOND
    bench.buffer.add_frame("camera", bench.now, lambda: CompressedFrame(damaged), bench.now)
    bench.run(0.1)
    assert bench.buffer.malformed == {"image": 1} and len(bench.sent) == 2 and not bench.cause


def test_fit_exact_refuses_another_resolution():
    bench = Bench(**{"inputs.camera.fit": "exact"})
    bench.buffer.add_frame("camera", bench.now, lambda: flat_frame(0, (48, 64)), bench.now)
    assert "64x48" in bench.supervisor.status.waiting_for


def test_paused_simulated_time_trips_nothing():
    bench = Bench(use_sim_time=True).run(1)
    for _ in range(500):
        bench.frame()
        bench.joints()
        bench.think()
    assert bench.run(1).supervisor.state is State.RUNNING and not bench.cause


def test_rewound_simulated_time_starts_afresh():
    bench = Bench(use_sim_time=True).run(2)
    old, bench.now = bench.now, START - 5 * SECOND
    bench.think()
    bench.frame(old)  # still on its way when the clock went back
    count = len(bench.sent)
    bench.run(0.1)
    assert bench.supervisor.state is State.RUNNING and bench.sent[count].stamp < START - 5 * SECOND + PERIOD
    assert bench.policy.calls[count][1] is None


def test_a_real_clock_that_jumps_back_stops_the_robot():
    bench = Bench().run(1)
    bench.now -= 5 * SECOND
    bench.think()
    assert "jumped back" in bench.cause
