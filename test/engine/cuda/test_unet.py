"""Both CUDA engines against the PyTorch model."""

import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from emulated import engine_on, kernels_on
from factories import (
    random_model,
    random_noise,
    random_observation,
    random_spec,
    small_pusht_spec,
    small_spec,
    steady_sampler,
)
from guided import GUIDED_SPECS, assert_guided_like_eager

from dpa_ros.bench.models import seeded_observation, standard_model
from dpa_ros.engine import quantise
from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.pipeline import Pipeline
from dpa_ros.engine.cuda.unet import packing, tiling
from dpa_ros.engine.cuda.unet.loops import PersistentLoop, StagedLoop
from dpa_ros.engine.eager import EagerEngine
from dpa_ros.engine.plan import make_plan
from dpa_ros.errors import DeviceError, EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import make_schedule, unet_probe
from dpa_ros.spec import PRECISIONS, PREDICTIONS, SAMPLERS, ActionSpec, SamplerSpec, UnetSpec


@pytest.fixture(params=[StagedLoop, PersistentLoop], ids=["graph", "persistent"])
def loop(request):
    return request.param


@pytest.fixture(params=PRECISIONS)
def precision(request, monkeypatch):
    """These small models get int8 in all but their first and last layers, and are packed in several slabs."""
    monkeypatch.setattr(quantise, "LARGE", 700)
    monkeypatch.setattr(packing, "SLAB_WEIGHTS", 4000)
    return request.param


def no_actions(spec):
    return np.empty((0, spec.action_dim), np.float32)


def unet_error(kernels, loop, spec, precision="fp16"):
    model, observation, noise = random_model(spec), random_observation(spec), random_noise(spec)[:1]
    engine = engine_on(kernels, loop, model, unet_probe(40), precision=precision)
    assert any(stage.is_int8 for stage in engine.pipeline.stages.structs) == (precision == "int8")
    actual, model = engine.run(observation, noise, no_actions(spec)), quantise.dequantised(model, precision)
    inputs = {name: torch.tensor(values)[None] for name, values in observation.items()}
    exact = copy.deepcopy(model).double()(inputs, torch.tensor(noise).double()[None], unet_probe(40))[0].numpy()
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact - spec.action.offset)


def action_error(kernels, loop, spec, counts=(0,), model=None):
    """The largest distance from eager, over one chunk for each count of committed actions.

    The weights are ones that fp16 holds exactly, which leaves only the rounding of activations.
    """
    model, schedule, errors = model or random_model(spec).half().float(), make_schedule(spec.sampler), []
    engine, eager = engine_on(kernels, loop, model, schedule), EagerEngine(model, schedule, torch.device("cpu"))
    for seed, count in enumerate(counts):
        committed = np.random.default_rng(seed).uniform(-1, 1, (count, spec.action_dim)).astype(np.float32)
        arguments = random_observation(spec, seed), random_noise(spec, seed), committed
        errors.append((engine.run(*arguments) - eager.run(*arguments)) / spec.action.scale)
    return np.abs(errors).max()


def share_prologues(monkeypatch):
    guess = tiling.Tiling.nanoseconds
    monkeypatch.setattr(tiling.Tiling, "nanoseconds", lambda self, *given: (not self.tile.plain, guess(self, *given)))


def force_tile_shape(monkeypatch, shape):
    monkeypatch.setattr(tiling.Tiling, "nanoseconds", lambda self, *_: (self.tile != shape, self.jobs))


# This seed's GroupNorm has one channel a group, whose few values magnify fp16's rounding.
TINY_GROUPS = {10: 1.5e-2}


# The emulator is slow, so it takes the first few.
@pytest.mark.parametrize(("target", "seed"), [*product(["emulator"], range(8)), *product(["gpu"], range(40))])
def test_awkward_shapes_give_eagers_actions(target, loop, seed):
    assert action_error(kernels_on(target), loop, random_spec(seed), counts=[seed % 2]) < TINY_GROUPS.get(seed, 5e-3)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("kind", SAMPLERS)
def test_every_sampler_gives_eagers_actions(target, loop, kind, prediction):
    sampler = steady_sampler(kind, 4, prediction, clip=None)  # a clipped value would hide its error
    spec = small_spec(unet=UnetSpec((16,), groups=2, time_size=8), sampler=sampler)
    assert action_error(kernels_on(target), loop, spec, counts=[3]) < 5e-3


@pytest.mark.parametrize("kind", SAMPLERS)
def test_epsilon_on_the_cosine_schedule_is_as_exact_as_fp32_where_the_unet_rounds_nothing(target, loop, kind):
    sampler = SamplerSpec(kind, 5, prediction="epsilon", beta_schedule="squaredcos_cap_v2", clip=None)
    spec = small_spec(unet=UnetSpec((16,), groups=2, time_size=8), sampler=sampler)
    model = random_model(spec)
    model.unet.output.weight.zero_()  # the UNet's output is now its last bias, which stays in fp32
    growth = make_schedule(sampler).steps[0].clean_x  # unclipped, the sample grows by this much
    assert action_error(kernels_on(target), loop, spec, counts=[3], model=model) < 1e-5 * growth


@pytest.mark.parametrize(("width", "horizon", "warns"), [(8, 16, True), (16, 4, True), (16, 8, False)])
def test_tiny_groups_come_with_a_warning_about_fp16(target, width, horizon, warns, caplog):
    model = random_model(small_spec(unet=UnetSpec((width,), time_size=8), horizon=horizon, action_steps=2))
    Pipeline(model, unet_probe(0), kernels_on(target), StagedLoop)
    assert ("dpa verify" in caplog.text) == warns


@pytest.mark.parametrize(
    "shape", tiling.TILE_SHAPES, ids=lambda shape: "x".join(map(str, shape[:3])) + "p" * shape.plain
)
def test_every_tile_shape_is_within_tolerance_of_float64(target, loop, shape, precision, monkeypatch):
    """The first level needs several windows, and the second fits one. Between them are both kinds of resampling."""
    force_tile_shape(monkeypatch, shape)
    horizon = shape.window_rows + 4 if shape.window_rows > 4 else 4
    spec = small_spec(unet=UnetSpec((24, 16), time_size=8, groups=2), horizon=horizon, action_steps=2)
    assert unet_error(kernels_on(target), loop, spec, precision) < 2e-3


SHAPES = {
    "several-iterations-and-many-moments": (UnetSpec((296,), 1, groups=1), 16),
    "longest-kernel": (UnetSpec((16, 24), 15, groups=2), 10),
    "three-tap-passes": (UnetSpec((16, 24), 13, groups=2), 10),
    "more-groups-than-warps": (UnetSpec((80,), 3, groups=20), 6),
    "identity-of-a-concatenation": (UnetSpec((32, 16), 3, groups=4), 4),
    "one-row": (UnetSpec((64,), 5), 1),
}


@pytest.mark.parametrize("name", SHAPES)
def test_extreme_shapes_are_within_tolerance_of_float64(target, loop, name, precision):
    unet, horizon = SHAPES[name]
    action = ActionSpec((1.0,) * 16, (0.0,) * 16)  # a relative error over two values would be luck
    spec = small_spec(unet=replace(unet, time_size=8), action=action, horizon=horizon, action_steps=1, first_action=0)
    assert unet_error(kernels_on(target), loop, spec, precision) < 2e-3


@pytest.mark.parametrize("name", SHAPES)
def test_shared_prologues_are_within_tolerance_of_float64(target, loop, name, monkeypatch):
    share_prologues(monkeypatch)
    test_extreme_shapes_are_within_tolerance_of_float64(target, loop, name, "fp16")


@pytest.mark.parametrize(("target", "seed"), [*product(["emulator"], range(4)), *product(["gpu"], range(40))])
def test_shared_prologues_give_eagers_actions_on_awkward_shapes(target, loop, seed, monkeypatch):
    share_prologues(monkeypatch)
    test_awkward_shapes_give_eagers_actions(target, loop, seed)


def test_a_shared_prologue_of_several_slice_passes_and_k_steps(target, monkeypatch):
    share_prologues(monkeypatch)
    spec = small_spec(unet=UnetSpec((360,), 1, groups=9, time_size=8), horizon=4, action_steps=2)
    assert unet_error(kernels_on(target), PersistentLoop, spec) < 2e-3


@pytest.mark.parametrize("multiprocessors", [2, 24])  # jobs of many rows, and blocks with no other job
def test_a_shared_prologue_repeats_its_bits_over_steps_and_chunks(target, multiprocessors, monkeypatch):
    share_prologues(monkeypatch)
    spec = small_spec(unet=UnetSpec((16,), groups=2, time_size=8), sampler=SamplerSpec("ddpm", 3, prediction="sample"))
    kernels = kernels_on(target, multiprocessors=multiprocessors)
    assert action_error(kernels, PersistentLoop, spec) < 5e-3
    engine = engine_on(kernels, PersistentLoop, random_model(spec), make_schedule(spec.sampler))
    arguments = random_observation(spec), random_noise(spec), no_actions(spec)
    assert any(each.shared_prologues for each in engine.pipeline.stages.tilings)
    assert np.array_equal(engine.run(*arguments), engine.run(*arguments))


@pytest.mark.parametrize(("target", "seed"), [*product(["emulator"], range(3)), *product(["gpu"], range(20))])
def test_int8_gives_the_actions_of_its_reference_on_awkward_shapes(target, loop, seed, monkeypatch):
    monkeypatch.setattr(quantise, "LARGE", 1)
    spec = random_spec(seed)
    model, schedule = random_model(spec), make_schedule(spec.sampler)
    arguments = random_observation(spec), random_noise(spec), no_actions(spec)
    actual = engine_on(kernels_on(target), loop, model, schedule, precision="int8").run(*arguments)
    reference = EagerEngine(quantise.dequantised(model), schedule, torch.device("cpu")).run(*arguments)
    assert np.abs((actual - reference) / spec.action.scale).max() < TINY_GROUPS.get(seed, 5e-3)


@pytest.mark.parametrize("kilobytes", [36, 227])  # room for one packet, and for more slots than there are barriers
def test_slots_of_many_sizes_lap_the_ring(target, kilobytes, precision):
    spec = small_spec(unet=UnetSpec((80, 16), 1 if kilobytes > 99 else 5, 4, time_size=8), horizon=8, action_steps=2)
    kernels = kernels_on(target, multiprocessors=2)
    kernels.limits.shared_bytes = min(kernels.limits.shared_bytes, kilobytes << 10)
    assert unet_error(kernels, PersistentLoop, spec, precision) < 2e-3


def test_int8_halves_the_bytes_of_the_large_layers(target):
    model = random_model(small_spec(unet=UnetSpec((256,), time_size=8), horizon=4, action_steps=2))
    fp16, int8 = (
        Pipeline(model, unet_probe(0), kernels_on(target), StagedLoop, precision=each).stages for each in PRECISIONS
    )
    ratios = [fp16.weights[index].nbytes / int8.weights[index].nbytes for index in range(len(fp16.tilings))]
    assert ratios == [1, *[2] * (len(ratios) - 2), 1]


@pytest.mark.parametrize("multiprocessors", [None, 4, 20])
@pytest.mark.parametrize(("widths", "horizon"), [((256, 512, 1024), 16), ((256, 512), 64), ((64, 128), 1024)])
@pytest.mark.parametrize("stored", PRECISIONS)
def test_real_sizes_on_a_large_and_on_a_small_gpu(loop, widths, horizon, multiprocessors, stored):
    kernels = kernels_on("gpu")
    if multiprocessors:
        kernels.limits.multiprocessors = min(kernels.limits.multiprocessors, multiprocessors)
        kernels.limits.shared_bytes = 99 << 10
    assert unet_error(kernels, loop, small_spec(unet=UnetSpec(widths), horizon=horizon), stored) < 2e-3


def plan_without_weights(unet, horizon):
    with torch.device("meta"):
        return make_plan(DiffusionPolicy(small_spec(unet=unet, horizon=horizon)), [0])


@pytest.mark.parametrize("multiprocessors", [4, 20, 170])
@pytest.mark.parametrize(
    ("widths", "kernel", "horizon"), [((512, 1024, 2048), 5, 64), ((8192,) * 8, 15, 1024), ((8,) * 8, 1, 128)]
)
def test_any_unet_has_a_plan_for_any_gpu(widths, kernel, horizon, multiprocessors):
    limits = abi.DeviceLimits(multiprocessors=multiprocessors, shared_bytes=99 << 10)
    tilings = tiling.choose_tilings(plan_without_weights(UnetSpec(widths, kernel), horizon), limits, 0)
    room = limits.shared_bytes - tiling.ring_begin(sum(1 + len(each.shared_prologues) for each in tilings))
    assert all(max(each.packet_bytes, each.product_bytes) <= room for each in tilings)


def test_a_smaller_gpu_gets_wider_tiles():
    plan = plan_without_weights(UnetSpec((512, 1024, 2048)), 64)
    middle = [stage.name for stage in plan.stages].index("middle.block0.first")
    gpus = [abi.DeviceLimits(multiprocessors=count, shared_bytes=99 << 10) for count in (16, 64, 132)]
    tilings = [tiling.choose_tilings(plan, limits, PersistentLoop.handover_ns)[middle] for limits in gpus]
    assert [8 * each.tile_octets for each in tilings] == [64, 32, 16]


def test_the_number_of_committed_actions_may_change_between_chunks(target, loop):
    spec = small_spec(unet=UnetSpec((16,), time_size=8), sampler=SamplerSpec("ddpm", 3, prediction="sample"))
    assert action_error(kernels_on(target), loop, spec, counts=[3, 0, spec.future_steps]) < 5e-3


@pytest.mark.parametrize("spec", GUIDED_SPECS.values(), ids=GUIDED_SPECS)
def test_a_guide_gives_eagers_actions_and_leaves_no_trace(target, loop, spec):
    model, schedule = random_model(spec).half().float(), make_schedule(spec.sampler)
    assert_guided_like_eager(engine_on(kernels_on(target), loop, model, schedule), model)


def test_frames_go_all_the_way_to_actions(target, loop):
    assert action_error(kernels_on(target), loop, small_pusht_spec(unet=UnetSpec((16,), time_size=8))) < 5e-3


@pytest.mark.parametrize(("kind", "steps"), [("ddim", 10), ("ddpm", 100)])
def test_the_reference_policy_with_its_encoder_gives_eagers_actions(loop, kind, steps):
    kernels, model = kernels_on("gpu"), standard_model("reference")
    spec = replace(model.spec, sampler=SamplerSpec(kind, steps))
    schedule = make_schedule(spec.sampler)
    engine, eager = engine_on(kernels, loop, model, schedule), EagerEngine(model, schedule, kernels.device)
    chunks = [(seeded_observation(spec, seed), random_noise(spec, seed), no_actions(spec)) for seed in range(5)]
    errors = [np.abs(engine.run(*arguments) - eager.run(*arguments)).max() for arguments in chunks]
    # Untrained weights magnify rounding: at DDIM 10 a chunk is off by about 3e-3, and one in twenty by over 5e-3.
    assert np.median(errors) < 5e-3 and max(errors) < 1.5e-2


def test_repeats_give_the_same_bits(target, loop, precision):
    spec = small_spec(unet=UnetSpec((128, 256, 512) if target == "gpu" else (16,)))
    engine = engine_on(kernels_on(target), loop, random_model(spec), make_schedule(spec.sampler), precision=precision)
    arguments = random_observation(spec), random_noise(spec), no_actions(spec)
    first = engine.run(*arguments)
    engine.run(random_observation(spec, 1), random_noise(spec, 1), no_actions(spec))
    assert all(np.array_equal(engine.run(*arguments), first) for _ in range(1000 if target == "gpu" else 2))


def test_trials_of_both_loops_leave_no_trace(target):
    spec = small_spec(unet=UnetSpec((16,), time_size=8), sampler=SamplerSpec("ddpm", 5, prediction="sample"))
    engine = engine_on(kernels_on(target), PersistentLoop, random_model(spec), make_schedule(spec.sampler))
    arguments = random_observation(spec), random_noise(spec), no_actions(spec)
    first = engine.run(*arguments)
    if target == "gpu":
        assert min(engine.time_loops(PersistentLoop, StagedLoop)) > 0
    else:
        for loop in (PersistentLoop, StagedLoop):
            engine.pipeline.trial(loop)()
    assert np.array_equal(engine.run(*arguments), first)


def test_a_nan_reaches_the_actions_and_does_not_outlive_its_chunk(target, loop):
    spec = small_spec(unet=UnetSpec((16,), time_size=8))
    engine = engine_on(kernels_on(target), loop, random_model(spec), make_schedule(spec.sampler))
    broken = {"state": np.full((2, 5), np.nan, np.float32)}
    assert np.isnan(engine.run(broken, random_noise(spec), no_actions(spec))).all()
    assert np.isfinite(engine.run(random_observation(spec), random_noise(spec), no_actions(spec))).all()


def test_a_block_that_never_delivers_is_an_error_and_not_a_hang(target):
    spec = small_spec(unet=UnetSpec((32,), time_size=8), sampler=SamplerSpec("ddim", 2))
    kernels = kernels_on(target)
    pipeline = Pipeline(random_model(spec), make_schedule(spec.sampler), kernels, PersistentLoop)
    launch = pipeline.loop.launch

    def run():
        pipeline.enqueue_inputs()
        pipeline.enqueue_denoiser()
        if target == "gpu":
            torch.cuda.synchronize()
        return pipeline.read_actions()

    expected, stages, limit = run(), launch.referents["stages"], launch.chunk.spin_limit
    intact = stages.clone()
    stages[abi.Stage.n_tiles.offset] -= 1  # the first stage loses a job
    launch.chunk.spin_limit = limit if target == "gpu" else 512
    with pytest.raises(DeviceError, match="gave up waiting") as raised:
        run()
    assert not raised.value.needs_restart
    stages[:], launch.chunk.spin_limit = intact, limit
    assert np.array_equal(run(), expected)


def test_torchs_default_dtype_changes_nothing(target):
    spec = small_pusht_spec(unet=UnetSpec((16,), time_size=8), sampler=SamplerSpec("ddim", 1, prediction="sample"))
    model, schedule, results = random_model(spec), make_schedule(spec.sampler), []
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        try:
            engine = engine_on(kernels_on(target), StagedLoop, model, schedule)
            results.append(engine.run(random_observation(spec), random_noise(spec), no_actions(spec)))
        finally:
            torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(*results)
    assert np.isfinite(results).all()


def test_weights_beyond_fp16_are_refused(target):
    model = random_model(small_spec())
    model.unet.output.weight[0, 0, 0] = 1e6
    with pytest.raises(EngineUnavailableError, match="too large for fp16"):
        Pipeline(model, unet_probe(0), kernels_on(target), StagedLoop)
