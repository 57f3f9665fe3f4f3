"""The table of coefficients, against diffusers' schedulers."""

import numpy as np
import pytest
import torch

from dpa_ros.model.schedule import make_schedule
from dpa_ros.spec import BETA_SCHEDULES, PREDICTIONS, SAMPLERS, SamplerSpec


def toy_unet(x, timestep):
    return torch.tanh(x.roll(1, -1) + 0.5 * x) * 1.3 + timestep / 1000


def our_sample(spec, seed):
    generator, schedule = torch.Generator().manual_seed(seed), make_schedule(spec)
    x = torch.randn(1, 8, 3, generator=generator)
    clean = torch.zeros_like(x)
    for timestep, step in zip(schedule.timesteps, schedule.steps, strict=True):
        noise = torch.randn(x.shape, generator=generator) if step.next_noise else None
        x, clean = step.apply(x, toy_unet(x, timestep), clean, noise)
    return schedule.timesteps, x


def their_sample(spec, seed):
    diffusers = pytest.importorskip("diffusers")
    options = {
        "num_train_timesteps": spec.train_steps,
        "beta_schedule": spec.beta_schedule,
        "prediction_type": spec.prediction,
    }
    if spec.kind == "dpm++":
        scheduler = diffusers.DPMSolverMultistepScheduler(**options, timestep_spacing="trailing")
        if spec.clip:  # this scheduler has no plain clipping
            convert = scheduler.convert_model_output
            scheduler.convert_model_output = lambda *args, **kw: convert(*args, **kw).clamp(-spec.clip, spec.clip)
    else:
        kind = diffusers.DDPMScheduler if spec.kind == "ddpm" else diffusers.DDIMScheduler
        scheduler = kind(**options, clip_sample=bool(spec.clip), clip_sample_range=spec.clip or 1)
    scheduler.set_timesteps(spec.steps)
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1, 8, 3, generator=generator)
    for timestep in scheduler.timesteps:
        x = scheduler.step(toy_unet(x, int(timestep)), timestep, x, generator=generator).prev_sample
    return tuple(scheduler.timesteps.tolist()), x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("beta_schedule", BETA_SCHEDULES)
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("kind", SAMPLERS)
def test_agrees_with_diffusers(kind, prediction, beta_schedule):
    cases = [(1, 100, 1.0), (2, 100, 1.0), (7, 100, None), (16, 100, 1.5), (50, 50, 1.0), (10, 1000, 1.0)]
    for seed, (steps, train_steps, clip) in enumerate(cases):
        spec = SamplerSpec(kind, steps, train_steps, prediction, beta_schedule, clip=clip)
        (our_timesteps, ours), (their_timesteps, theirs) = our_sample(spec, seed), their_sample(spec, seed)
        assert our_timesteps == their_timesteps
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * max(1, theirs.abs().max()), err_msg=str(spec))


@pytest.mark.parametrize("seed", range(40))
def test_any_legal_schedule_is_finite_and_draws_what_the_spec_says(seed):
    rng = np.random.default_rng(seed)
    train_steps = int(rng.choice([1, 2, 7, 100, 1000, 10_000]))
    spec = SamplerSpec(
        str(rng.choice(SAMPLERS)),
        int(rng.integers(1, min(train_steps, 200) + 1)),
        train_steps,
        str(rng.choice(PREDICTIONS)),
        str(rng.choice(BETA_SCHEDULES)),
        beta_start=float(rng.choice([1e-9, 1e-4, 1e-2])),
        beta_end=float(rng.choice([0.02, 0.5])),
    )
    schedule = make_schedule(spec)
    assert np.isfinite(schedule.table()).all()
    assert schedule.draws == spec.draws
    assert list(schedule.timesteps) == sorted(set(schedule.timesteps) & set(range(train_steps)), reverse=True)
