"""The guide, through the real sampler, with a denoiser that is exact for two ways round an obstacle."""

import numpy as np
import pytest
import torch
from factories import random_model, random_observation, small_spec

from dpa_ros.model.guide import make_guide
from dpa_ros.model.schedule import make_schedule, signal_powers
from dpa_ros.policy import Policy
from dpa_ros.spec import FLOW, PREDICTIONS, ActionSpec, DitSpec, SamplerSpec

# The robot goes forward by one row a period, and the action is its place to the left or right.
ROWS = torch.arange(16.0)
COMMITTED, OVERLAP = 4, 7  # as at 400 ms of delay, replanning every 8 steps
SWERVE, SEEDS = 0.5, 400
WOBBLE = 0.04**2 * (torch.exp(-((ROWS[:, None] - ROWS) ** 2) / 18) + 0.01 * torch.eye(16))  # a way's covariance


class TwoWays(torch.nn.Module):
    """The best denoiser for paths that swerve, to either side, round an elliptic obstacle at row `centre`."""

    def __init__(self, sampler, centre, length):
        super().__init__()
        self.prediction, self.powers = sampler.prediction, signal_powers(sampler)
        self.centre, self.length = centre, length
        self.left = SWERVE * torch.exp(-(((ROWS - centre) / length) ** 2) / 2)

    def forward(self, sample, timesteps, conditioning):
        x, time = sample[..., 0], timesteps[0]
        is_flow = self.prediction == FLOW
        signal, noise = (time, 1 - time) if is_flow else (self.powers[time].sqrt(), (1 - self.powers[time]).sqrt())
        precision = torch.linalg.inv(signal**2 * WOBBLE + noise**2 * torch.eye(16))
        way = torch.tanh(signal * x @ precision @ self.left)[:, None] * self.left
        clean = way + signal * (x - signal * way) @ precision @ WOBBLE
        epsilon = noise * (x - signal * way) @ precision
        outputs = {"sample": clean, "epsilon": epsilon, "v_prediction": signal * epsilon - noise * clean}
        return (outputs | {FLOW: clean - epsilon})[self.prediction][..., None]

    def share_that_hits(self, paths):
        rows = np.linspace(0, 15, 151)
        sideways = np.array([np.interp(rows, ROWS, path) for path in paths[..., 0]])
        return (np.hypot((rows - self.centre) / self.length, sideways / (SWERVE / 2)) < 1).any(axis=1).mean()


def hits_by_seam(sampler, centre, length):
    """The old chunk goes left. With no seam at all, a sampler of few steps still hits the obstacle now and then."""
    networks = {"unet": None, "transformer": DitSpec(8, 1, 2, 4)}
    spec = small_spec(action=ActionSpec((1.0,), (0.0,)), horizon=16, first_action=0, sampler=sampler, **networks)
    model, schedule, random = random_model(spec), make_schedule(sampler), torch.Generator().manual_seed(centre)
    model.transformer = world = TwoWays(sampler, centre, length)
    old = (world.left + torch.randn(SEEDS, 16, generator=random) @ torch.linalg.cholesky(WOBBLE).T)[..., None]
    noise = torch.randn(SEEDS, *spec.noise_shape, generator=random)
    call = torch.zeros(SEEDS, spec.obs_steps, spec.conditioning_size), noise, schedule

    guides = [make_guide(spec, schedule, COMMITTED, path[COMMITTED:OVERLAP].numpy()) for path in old]
    actions, weights = torch.tensor(np.array([guide.actions for guide in guides])), torch.tensor(guides[0].weights)
    held = model.denoise(*call, old[:, :COMMITTED])
    paths = {
        "no seam": model.denoise(*call),
        "hold": held,
        "cross-fade": held + weights[-1, :, None] * (old - held),
        "guide": model.denoise(*call, old[:, :COMMITTED], (actions, weights)),
    }
    return {seam: world.share_that_hits(path.numpy()) for seam, path in paths.items()}


@pytest.mark.parametrize("length", [1.5, 3])
@pytest.mark.parametrize(("kind", "steps"), [("ddim", 10), ("ddpm", 100), ("dpm++", 10)])
def test_a_guided_path_keeps_clear_of_an_obstacle_that_hold_and_a_cross_fade_hit(kind, steps, length):
    sampler = SamplerSpec(kind, steps, prediction="v_prediction")
    hits = {centre: hits_by_seam(sampler, centre, length) for centre in range(3, 11)}
    worst = {seam: max(place[seam] for place in hits.values()) for seam in hits[3]}
    assert worst["hold"] > 0.25 and worst["cross-fade"] > 0.25
    assert not any(hits[centre]["guide"] for centre in range(3, OVERLAP + 1))
    assert worst["guide"] <= worst["no seam"] + 1 / SEEDS < 0.02


@pytest.mark.parametrize(("kind", "steps"), [("euler", 10), ("euler", 100), ("rk4", 8)])
def test_the_guide_steers_flow_matching_too(kind, steps):
    hits = [hits_by_seam(SamplerSpec(kind, steps, prediction=FLOW), centre, 3) for centre in (4, 6, 8)]
    worst = {seam: max(place[seam] for place in hits) for seam in hits[0]}
    assert min(worst["hold"], worst["cross-fade"]) > 0.25 and worst["guide"] < 0.02


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_no_guided_path_hits_an_obstacle_at_the_seam_whatever_the_network_predicts(prediction):
    assert hits_by_seam(SamplerSpec("ddim", 10, prediction=prediction), 5, 3)["guide"] == 0


def test_one_step_is_a_cross_fade_in_the_checkpoints_units_over_a_quarter_of_the_horizon():
    spec = small_spec(action=ActionSpec((30.0, 2.0), (100.0, -5.0)), horizon=16, sampler=SamplerSpec("dpm++", 1))
    policy, observation = Policy(random_model(spec), accelerated=False, device="cpu"), random_observation(spec)
    noise, old = np.ones(spec.noise_shape), np.linspace((80, -6), (120, -4), spec.future_steps)
    held = policy.predict(observation, noise, old[:2], whole_horizon=True)
    guided = policy.predict(observation, noise, old[:2], guide=old[2:], whole_horizon=True)
    shares = np.array([0, 0, 0.5706, 0.2871, 0.1145, 0.0258, *[0] * 9])[:, None]
    np.testing.assert_allclose(guided, held + shares * (old - held), atol=0.005)
