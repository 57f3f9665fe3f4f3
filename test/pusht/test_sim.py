"""PushT's physics, pictures and inputs, on their own and against the recorded demonstrations."""

import math

import cv2
import numpy as np
import pytest
from factories import small_pusht_spec, small_spec, vector

from dpa_ros.config.pusht import Quantity, is_pusht, match_inputs
from dpa_ros.errors import InputError
from dpa_ros.pusht.evaluate.rollout import observe
from dpa_ros.pusht.sim.drawing import draw_image, draw_picture
from dpa_ros.pusht.sim.geometry import BLOCK_RECTANGLES, GOAL_POSE, coverage, mirror_points, mirror_states, to_field
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.sim.score import EpisodeResult, summary_line
from dpa_ros.spec import ActionSpec, ImageInput


@pytest.fixture(scope="module")
def recorded(shared):
    return {name: dict(np.load(shared / "pusht" / f"{name}.npz")) for name in ("demos", "frames", "reference")}


def random_states(count, low=0, high=512):
    return np.random.default_rng(0).uniform([low] * 4 + [0], [high] * 4 + [math.tau], (count, 5))


def test_replays_the_demonstrations(recorded):
    demos, world, faithful = recorded["demos"], PushT(), 0
    starts = demos["episode_ends"][:-1]
    for states, actions in zip(np.split(demos["state"], starts), np.split(demos["action"], starts), strict=True):
        world.restore(states[0])
        replayed = []
        for action in actions[:-1]:
            world.step(action)
            replayed.append(world.state)
        faithful += np.linalg.norm((replayed - states[1:])[:, 2:4], axis=1).max() < 1
    assert faithful >= 204


def test_draws_the_recorded_frames(recorded):
    drawn = np.array([draw_image(state) for state in recorded["demos"]["state"][recorded["frames"]["index"]]])
    errors = np.abs(drawn.astype(float) - recorded["frames"]["frames"]).mean(axis=(1, 2, 3))
    assert np.median(errors) <= 0.2
    assert errors.max() < 0.45  # what a block 2 px off gives


def test_gives_the_reference_starts_and_coverages(recorded):
    reference = recorded["reference"]
    starts = [PushT(int(seed)).state for seed in reference["seeds"]]
    np.testing.assert_allclose(starts, reference["start_state"], atol=1e-9)
    poses = recorded["demos"]["state"][reference["coverage_index"], 2:].astype(float)
    np.testing.assert_allclose([coverage(pose) for pose in poses], reference["coverage"], atol=1e-9)


def test_a_seed_fixes_the_start():
    x, y = np.random.default_rng(7).integers(50, 450, 2)
    assert PushT(7).state[:2].tolist() == [x, y]
    assert PushT(7).state.tolist() == PushT(7).state.tolist() != PushT(8).state.tolist()


def test_a_push_through_the_centre_moves_the_block_straight_and_it_does_not_coast():
    world = PushT()
    world.restore([256, 100, 256, 200, 0])
    for _ in range(20):
        world.step([256, 250])
    np.testing.assert_allclose(world.state, [256, 250, 256, 265, 0], atol=0.2)
    pose = world.state[2:]
    world.step([256, 100])
    np.testing.assert_allclose(world.state[2:], pose, atol=0.01)


def test_mirroring_leaves_the_task_as_it_is():
    world, mirrored = PushT(), PushT()
    start = np.array([200, 150, 240, 230, 0.5])
    world.restore(start)
    mirrored.restore(mirror_states(start))
    for target in np.linspace([200, 150], [260, 260], 10):
        world.step(target)
        mirrored.step(mirror_points(target))
    assert np.abs(world.state - start)[2:4].max() > 5
    np.testing.assert_allclose(mirrored.state, mirror_states(world.state), atol=1e-3)
    assert mirrored.coverage == pytest.approx(world.coverage, abs=1e-5)


def test_coverage_agrees_with_counting_pixels():
    def mask(pose):
        image = np.zeros((2048, 2048), np.uint8)
        return cv2.fillPoly(image, list(np.rint(4 * to_field(BLOCK_RECTANGLES, pose)).astype(np.int32)), 1) > 0

    goal = mask(GOAL_POSE)
    for pose in [GOAL_POSE, (20, 20, 0), *random_states(15, 200, 320)[:, 2:]]:
        assert coverage(pose) == pytest.approx((mask(pose) & goal).sum() / goal.sum(), abs=0.01)


def test_an_episode_ends_on_success_or_after_its_steps_and_keeps_its_best_score():
    world = PushT(3, max_steps=30)
    world.restore([50, 50, *GOAL_POSE])
    world.step([50, 50])
    assert world.done
    assert world.result == EpisodeResult(3, 1.0, True, 1)

    world.restore([150, 150, 259, 259, math.pi / 4])
    first = world.coverage
    while not world.done:
        world.step([150, 150] if world.steps == 0 else [330, 330])
    assert world.coverage < first
    assert world.result == EpisodeResult(3, pytest.approx(first / 0.95), False, 30)


def test_bad_seeds_and_targets_are_refused():
    with pytest.raises(InputError, match="seed"):
        PushT(-1)
    with pytest.raises(InputError, match="finite"):
        PushT().step([math.nan, 0])


def test_summary_line():
    results = [EpisodeResult(0, 1.0, True, 90), EpisodeResult(1, 0.5, False, 300)]
    assert summary_line(results) == "mean score 0.750, success 1/2 (50 %)"
    assert summary_line([]) == "no episode finished"


@pytest.mark.parametrize("size", [96, 84, 37])
def test_the_image_is_the_whole_field_resized(size):
    for state in [*random_states(40, -100, 612), np.array([1e12, -1e12, -900, -900, 0])]:
        whole = cv2.resize(draw_picture(state), (size, size), interpolation=cv2.INTER_LINEAR)
        assert np.abs(draw_image(state, size).astype(int) - whole).max() <= 1


def test_the_picture_has_each_thing_in_its_place_and_colour():
    state = np.array([100, 400, 400, 60, 0])
    picture = draw_picture(state, chunk=np.array([[300.0, 450.0], [1e30, math.nan]]))
    colours = {(100, 400): (78, 126, 255), (400, 75): (143, 163, 184), (246, 266): (144, 238, 144)}
    colours |= {(5, 250): (211, 211, 211), (300, 450): (220, 40, 40), (50, 50): (255, 255, 255)}
    assert {(x, y): tuple(picture[y, x]) for x, y in colours} == colours
    assert (draw_picture(state, caption="seed 1") != draw_picture(state)).any()


def test_inputs_are_matched_by_shape_whatever_their_names():
    inputs = (ImageInput("top", (64, 64)), vector("a", 2), vector("b", 5), vector("c", 16), vector("d", 20))
    spec, state = small_pusht_spec(inputs=inputs), np.array([10, 20, 200, 300, math.pi / 2])
    assert list(match_inputs(spec).values()) == list(Quantity)
    seen = observe(spec, state)
    np.testing.assert_array_equal(seen["top"], draw_image(state, 64))
    assert seen["a"].tolist() == seen["d"][-2:].tolist() == [10, 20]
    assert seen["b"].tolist() == state.tolist()
    np.testing.assert_allclose(seen["c"][:2], [200, 240])
    np.testing.assert_allclose(seen["d"][:2], [200 - 90.041, 309.27])


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (small_spec(action=ActionSpec((1.0,) * 7, (0.0,) * 7)), "7 values"),
        (small_spec(inputs=(vector("joints", 6),)), "'joints' has shape"),
        (small_spec(inputs=(vector("a", 2), vector("b", 2))), "second pusher"),
        (small_pusht_spec(inputs=(ImageInput("wrist", (48, 64)),)), "'wrist' has shape"),
    ],
)
def test_another_robots_policy_is_refused(spec, reason):
    assert not is_pusht(spec)
    with pytest.raises(InputError, match=reason):
        match_inputs(spec)
