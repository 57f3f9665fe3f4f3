import logging

import numpy as np
import pytest
from factories import policy_on, random_model, random_noise, random_observation, small_pusht_spec, small_spec

from dpa_ros import Policy, load_policy
from dpa_ros.checkpoint.native import save_native
from dpa_ros.engine.select import ENGINES
from dpa_ros.errors import EngineUnavailableError, InputError

SPEC = small_spec()
MODEL, OBSERVATION, NOISE = random_model(SPEC), random_observation(SPEC), random_noise(SPEC)


def eager(model=MODEL, **options):
    return Policy(model, accelerated=False, **{"device": "cpu"} | options)


@pytest.fixture(scope="module", params=ENGINES)
def policy(request):
    return policy_on(request.param, MODEL, seed=3)


def test_load_policy_applies_its_arguments(tmp_path):
    save_native(MODEL, tmp_path)
    policy = load_policy(tmp_path, False, "cpu", "ddpm", 5, 0)
    assert (policy.engine_name, policy.spec.sampler.kind, policy.spec.noise_shape) == ("eager", "ddpm", (5, 16, 2))
    assert load_policy(str(tmp_path), accelerated=False).spec == SPEC


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "euler"}, "'euler' is not supported"),
        ({"steps": 0}, "sampling steps"),
        ({"steps": 101}, "more than the 100 training steps"),
        ({"steps": 2.5}, "whole number"),
        ({"device": "tpu"}, "'tpu' is unknown"),
        ({"device": "cuda:99"}, "is not there"),
        ({"engine": "warp"}, "'warp' is unknown.*eager"),
        ({"seed": -1}, "seed"),
        ({"seed": "one"}, "seed"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        eager(**options)


def test_a_fallback_says_why_and_an_engine_asked_for_by_name_raises(monkeypatch, caplog):
    def unavailable(*arguments, **options):
        raise EngineUnavailableError("no compiler")

    faster = [name for name in ENGINES if name != "eager"]
    for name in faster:
        monkeypatch.setitem(ENGINES, name, ENGINES[name]._replace(make=unavailable))
    with caplog.at_level(logging.INFO):
        assert Policy(MODEL, device="cpu").engine_name == "eager"
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert all(words in record.getMessage() for words in (*faster, "no compiler"))
    with pytest.raises(EngineUnavailableError, match="no compiler"):
        Policy(MODEL, engine=faster[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": None}, "lacks 'image'.*needs"),
        ({"image": np.zeros((2, 96, 96, 3), np.float32)}, "float32.*pass uint8"),
        ({"image": np.zeros((2, 3, 96, 96), np.uint8)}, r"\(2, 96, 96, 3\)"),
        ({"image": np.zeros((96, 96, 3), np.uint8)}, "observation steps"),
        ({"agent_pos": np.zeros(2)}, r"'agent_pos' has shape \(2,\); pass \(2, 2\)"),
        ({"agent_pos": [[0, np.nan], [0, 0]]}, "NaN"),
        ({"agent_pos": [[0, 1], [0]]}, "array of numbers"),
        ({"agent_pos": "left"}, "array of numbers"),
    ],
)
def test_bad_observations_are_named(change, message):
    spec = small_pusht_spec()
    observation = {name: value for name, value in (random_observation(spec) | change).items() if value is not None}
    with pytest.raises(InputError, match=message):
        eager(random_model(spec)).predict(observation)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise": NOISE[0]}, r"noise has shape \(16, 2\); pass \(1, 16, 2\)"),
        ({"noise": NOISE * np.inf}, "noise holds NaN or infinity"),
        ({"committed": np.zeros((3, 5))}, r"pass \(3, 2\)"),
        ({"committed": np.zeros((16, 2))}, "the horizon holds 15"),
        ({"committed": [[0, np.nan]]}, "committed holds NaN"),
        ({"guide": np.zeros((3, 5))}, r"guide has shape \(3, 5\); pass \(3, 2\)"),
        ({"committed": np.zeros((8, 2)), "guide": np.zeros((8, 2))}, "have 16 actions, but the horizon holds 15"),
        ({"guide": [[0, np.inf]]}, "guide holds NaN or infinity"),
    ],
)
def test_bad_noise_and_committed_actions_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        eager().predict(OBSERVATION, **arguments)


def test_lists_doubles_views_and_extra_inputs_are_taken():
    spec = small_pusht_spec()
    policy, observation, noise = eager(random_model(spec)), random_observation(spec), random_noise(spec)
    bgr = observation["image"][..., ::-1].copy()
    bgr.flags.writeable = False
    loose = {"image": bgr[..., ::-1], "agent_pos": observation["agent_pos"].tolist(), "unused": 1}
    np.testing.assert_array_equal(policy.predict(loose, noise.astype(np.float64)), policy.predict(observation, noise))


def test_a_chunk_is_the_start_of_the_whole_horizon(policy):
    chunk, whole = policy.predict(OBSERVATION, NOISE), policy.predict(OBSERVATION, NOISE, whole_horizon=True)
    assert (chunk.dtype, chunk.shape, whole.shape) == (np.float32, (8, 2), (15, 2))
    np.testing.assert_array_equal(chunk, whole[:8])


def test_committed_actions_come_back_exactly_and_steer_the_rest(policy):
    free = policy.predict(OBSERVATION, NOISE, whole_horizon=True)
    for count in (3, 1, 10, 15):
        committed = np.linspace(-0.7, 1.9, 2 * count, dtype=np.float32).reshape(count, 2)
        actions = policy.predict(OBSERVATION, NOISE, committed, whole_horizon=True)
        np.testing.assert_array_equal(actions[:count], committed)
        assert count == 15 or np.abs(actions - free)[count:].max() > 1e-2
    np.testing.assert_array_equal(policy.predict(OBSERVATION, NOISE, [], whole_horizon=True), free)


def test_the_returned_array_belongs_to_the_caller_and_the_arguments_stay_as_they_were(policy):
    observation, noise = random_observation(SPEC), random_noise(SPEC)
    first = policy.predict(observation, noise)
    kept = first.copy()
    policy.predict(random_observation(SPEC, seed=1))
    np.testing.assert_array_equal(first, kept)
    first[:] = 0
    np.testing.assert_array_equal(policy.predict(observation, noise), kept)
    np.testing.assert_equal((observation, noise), (OBSERVATION, NOISE))


def test_a_seed_fixes_the_sequence_of_chunks(policy):
    def two_chunks(seed=None):
        policy.reset(seed)
        return np.stack([policy.predict(OBSERVATION) for _ in range(2)])

    first = two_chunks()
    assert not np.array_equal(first[0], first[1])
    assert not np.array_equal(two_chunks(4), first)
    np.testing.assert_array_equal(two_chunks(), first)
    np.testing.assert_allclose(eager(seed=3).predict(OBSERVATION), first[0], atol=2e-2)


def test_no_seed_gives_fresh_noise():
    assert not np.array_equal(eager().predict(OBSERVATION), eager().predict(OBSERVATION))


def test_numpy_counts_are_taken_and_ragged_arrays_are_refused():
    policy = Policy(random_model(small_spec()), accelerated=False, steps=np.int64(2), threads=np.int32(1))
    observation = random_observation(policy.spec)
    assert policy.spec.sampler.steps == 2
    with pytest.raises(InputError, match="rows of different shapes"):
        policy.predict(observation, committed=[[1, 2], [3]])
    with pytest.raises(InputError, match=r"pass \(1, 2\)"):
        policy.predict(observation, committed=[1, 2])
