"""What real drivers send: angles that wrap, wrong stamps, wrong readings, and two sources for one joint."""

import math

import numpy as np
import pytest
from robots import JOINTS, START, arm_spec, flat_frame, make_arm

from dpa_ros.check import findings, inputs
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.spec import VectorInput
from dpa_ros.util.clock import MILLISECOND, SECOND

TICK = 10 * MILLISECOND
WHEEL = {"inputs.state.joints": ["shoulder", "elbow", "wheel"]}


class Driver:
    """Feeds a buffer in ticks of 10 ms, and keeps every problem that it had."""

    def __init__(self, spec=None, **changes):
        self.robot = make_arm(spec, **changes)
        self.buffer, self.now, self.problems = ObservationBuffer(self.robot), START, []

    def joint(self, position, name="elbow", topic="joint_states", stamp=None):
        self.buffer.add_joints(topic, self.now if stamp is None else stamp, [name], [position], self.now)

    def frame(self, stamp=None, grey=0):
        self.buffer.add_frame("camera", self.now if stamp is None else stamp, lambda: flat_frame(grey), self.now)

    def run(self, ticks, each_tick, *, leaving="elbow"):
        """`each_tick` speaks for the joint or the camera that this is `leaving` out."""
        for tick in range(ticks):
            self.now += TICK
            for name in self.robot.read_joints:
                if name != leaving:
                    self.joint(0.0, name)
            if leaving != "camera":
                self.frame()
            each_tick(tick)
            self.problems += self.buffer.problems(self.now)
        return self


def wrapped(angle, turn, low):
    return (angle - low) % turn + low


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(("turn", "low"), [(math.tau, -math.pi), (math.tau, 0), (360, -180), (360, 0)])
def test_no_value_lies_between_the_sides_of_a_wrap(turn, low, marked):
    spec = arm_spec(inputs=(*arm_spec().inputs, VectorInput("tool", (1.0,) * 2, (0.0,) * 2)))
    driver = Driver(spec, **WHEEL, **{"inputs.tool.topic": "tool", "per_joint.wheel.continuous": marked})
    random, seen = np.random.default_rng(0), []

    def send(tick):
        angle = wrapped(low + random.normal(0, turn / 500), turn, low)
        driver.joint(angle, "wheel")
        driver.buffer.add_array("tool", [angle, 0.01 * tick], driver.now)
        if tick > 20:
            vectors = driver.buffer.snapshot(driver.now - random.integers(TICK)).vectors
            seen.append([vectors["state"][:, 2], vectors["tool"][:, 0]])

    assert not driver.run(200, send, leaving="wheel").problems
    assert np.abs(np.array(seen) - low - turn / 2).min() > 0.49 * turn and np.ptp(seen) > 0.99 * turn


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([0.5, 0.5, 0.5, 0.5], [-0.5, -0.51, -0.49, -0.5], [0.5, 0.5, 0.5, 0.5]),
        ([3.1, 1.5, 0, 0], [-3.1, 1.1, 0, 0], [3.1, 1.5, 0, 0]),
        ([-0.1, 3.0, 100, 0], [0.1, 3.4, 120, 0], [-0.05, 3.1, 105, 0]),
    ],
    ids=["quaternion", "angles", "motion"],
)
def test_a_vector_flips_as_a_whole(before, after, expected):
    spec = arm_spec(inputs=(VectorInput("tool", (1.0,) * 4, (0.0,) * 4),), encoders=())
    buffer = ObservationBuffer(make_arm(spec, **{"inputs.tool.topic": "tool"}))
    for now, values in ((START, before), (START + 4 * TICK, after)):
        buffer.add_array("tool", values, now)
        buffer.add_joints("joint_states", now, JOINTS, [0.0] * 3, now)
    np.testing.assert_allclose(buffer.snapshot(START + TICK).vectors["tool"][-1], expected)


def test_a_continuous_joint_may_wrap_but_not_leap():
    driver = Driver(**{"per_joint.elbow.continuous": True})
    assert not driver.run(100, lambda tick: driver.joint(3.1414 if tick % 2 else -3.1415)).problems
    assert driver.buffer.positions()[1] == 3.1414
    assert "jumps by 1.14" in driver.run(1, lambda _: driver.joint(-2.0)).buffer.unsteady(driver.now)


def test_an_unmarked_wrap_names_its_cure():
    driver = Driver()
    assert "`continuous`" in driver.run(2, lambda tick: driver.joint((3.14, -3.14)[tick])).buffer.unsteady(driver.now)


WRONG_STAMPS = {
    "zero": lambda now: 0,
    "constant": lambda now: START,
    "ahead": lambda now: now + 3 * SECOND,
    "behind": lambda now: now - 700 * MILLISECOND,
    "uptime": lambda now: now - START + SECOND,
    "backwards": lambda now: 2 * START - now,
}


@pytest.mark.parametrize("settings", [{}, {"use_sim_time": True}])
@pytest.mark.parametrize("fault", WRONG_STAMPS)
@pytest.mark.parametrize(("source", "name"), [("camera", "camera"), ("elbow", "state")])
def test_wrong_stamps_name_a_cure_that_works(source, name, fault, settings):
    def run(**cure):
        driver = Driver(**settings, **cure)
        send = driver.frame if source == "camera" else lambda stamp: driver.joint(0.0, stamp=stamp)
        return driver.run(100, lambda _: send(WRONG_STAMPS[fault](driver.now)), leaving=source)

    broken, cured = run(), run(**{f"inputs.{name}.stamp": "arrival"})
    assert f"set inputs.{name}.stamp to arrival" in broken.buffer.problems(broken.now)[0]
    assert not cured.problems and not cured.buffer.drops and cured.buffer.newest_stamp() == cured.now


def test_a_camera_too_late_to_be_matched_is_named_within_a_long_timeout():
    driver = Driver(input_timeout=5)
    driver.run(400, lambda _: driver.frame(driver.now - 3 * SECOND), leaving="camera")
    assert "image (input camera) is stamped 3.00 s behind" in driver.buffer.problems(driver.now)[0]


def test_check_warns_of_a_camera_that_is_late_but_within_the_timeout():
    driver = Driver()
    driver.run(100, lambda _: driver.frame(driver.now - 300 * MILLISECOND), leaving="camera")
    found = inputs.timing(driver.robot, driver.buffer, dict.fromkeys(driver.buffer.series, 100), driver.now)
    (warning,) = (finding for finding in found if finding.level != findings.OK)
    assert "0.30 s behind" in warning.text and "inputs.camera.stamp" in warning.text


def test_delay_brings_stamps_back_from_the_future_and_hides_no_silence():
    driver = Driver(**{"inputs.camera.delay": 2})
    assert not driver.run(50, lambda _: driver.frame(driver.now + 2 * SECOND), leaving="camera").problems
    assert driver.buffer.newest_stamp() == driver.now
    assert "silent" in driver.run(65, lambda _: None, leaving="camera").problems[0]


def test_of_frames_that_arrive_in_one_tick_of_the_clock_the_last_counts():
    driver = Driver(**{"inputs.camera.stamp": "arrival"})
    driver.run(1, lambda _: [driver.frame(0, grey) for grey in (1, 2, 3)], leaving="camera")
    assert driver.buffer.snapshot(driver.now).decode()["camera"][-1, 0, 0, 0] == 3 and not driver.buffer.drops


@pytest.mark.parametrize("before", ["nothing", "NaN", "clear", "gap"])
def test_a_wrong_reading_is_caught_whatever_came_before(before):
    driver = Driver()
    driver.run(10, lambda _: driver.joint(0.1))
    if before == "NaN":
        driver.joint(math.nan)
    elif before == "clear":
        driver.buffer.joints["elbow"].clear()
    elif before == "gap":
        driver.run(200, lambda _: None)
    assert "(joint elbow) jumps by 0.9" in driver.run(5, lambda _: driver.joint(1.0)).buffer.unsteady(driver.now)
    assert driver.buffer.positions()[1] != 1
    assert driver.run(6, lambda _: driver.joint(1.0)).buffer.positions()[1] == 1 and not driver.buffer.unsteady(
        driver.now
    )


@pytest.mark.parametrize("every", [1, 3])
def test_a_joint_that_is_moved_far_faster_than_its_limit_is_believed(every):
    driver, path = Driver(max_speed=0.1), 1 - np.cos(np.arange(300) / 40)

    def send(tick):
        if tick % every == 0:
            driver.joint(path[tick])
            assert abs(driver.buffer.positions()[1] - path[tick]) < 0.05

    assert not driver.run(300, send).problems


def test_an_arm_that_was_moved_during_an_outage_is_soon_believed():
    driver = Driver()
    driver.run(1, lambda _: driver.joint(0.1)).run(200, lambda _: None).run(25, lambda _: driver.joint(1.0))
    assert not driver.buffer.problems(driver.now)


@pytest.mark.parametrize("topic", ["joint_states", "other"])
@pytest.mark.parametrize("every", [1, 10, 100])
@pytest.mark.parametrize("shift", [0, MILLISECOND, -3 * TICK, -START], ids=["equal", "between", "late", "far behind"])
@pytest.mark.parametrize("speed", [0, 0.1])
def test_two_sources_that_disagree_by_less_than_a_leap(topic, every, shift, speed):
    driver = Driver(joint_state_topics=["joint_states", "other"])

    def send(tick):
        driver.joint(0.06 + speed * tick / 100)
        if tick % every == 0:
            driver.joint(0.0, topic=topic, stamp=driver.now + shift)

    driver.run(2 * max(every, 20) + 2, send).problems.clear()
    assert len(driver.run(150, send).problems) == 150
    assert all(word in driver.problems[0] for word in ("disagree about the joint elbow", "joint_states", topic))
    driver.run(160, lambda _: driver.joint(0.06))
    assert not driver.buffer.problems(driver.now)


@pytest.mark.parametrize("seed", range(40))
def test_a_late_relay_is_no_disagreement(seed):
    random = np.random.default_rng(seed)
    driver = Driver(joint_state_topics=["joint_states", "other"], **{"per_joint.elbow.continuous": True})
    every, relayed_every, late = random.choice([1, 2, 5]), random.choice([1, 3, 10]), random.integers(0, 16)
    topic, keeps_stamps, pace = random.choice(["joint_states", "other"]), seed % 2, random.uniform(1, 8)
    sent = []

    def send(tick):
        if tick % every == 0 and (not sent or random.random() > 0.1):
            angle = math.pi + math.sin(pace * tick / 100) / pace + random.normal(0, 0.002)  # at the speed limit
            sent.append((driver.now, wrapped(angle, math.tau, -math.pi)))
            driver.joint(sent[-1][1])
        if tick % relayed_every == 0 and (old := [item for item in sent if item[0] <= driver.now - late * TICK]):
            driver.joint(old[-1][1], topic=topic, stamp=old[-1][0] if keeps_stamps else driver.now + MILLISECOND)

    assert not driver.run(400, send).problems


def test_one_stray_reading_is_no_second_source():
    driver = Driver()
    assert not driver.run(200, lambda tick: driver.joint(0.2 * (tick == 50))).problems


@pytest.mark.parametrize("publishers", [1, 2])
def test_a_joint_in_unknown_units_may_flicker_if_it_has_one_publisher(publishers):
    driver = Driver(**WHEEL)
    driver.buffer.publishers["joint_states"] = publishers
    driver.run(100, lambda tick: driver.joint(50 + tick % 2, "wheel"), leaving="wheel")
    assert bool(driver.problems) == (publishers == 2)
