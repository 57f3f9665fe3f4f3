"""Noise schedules, and every sampler as one table of coefficients.

DDPM, DDIM and DPM-Solver++(2M), with any prediction type, and flow matching's Euler and RK4 all take the same step,
once for each call of the denoiser. With x the sample and y the denoiser's output:

    clean = clamp(clean_x * x + clean_y * y)
    next  = next_x * x + next_y * y + next_clean * clean + next_previous * (last step's clean) + next_noise * noise

So the engines hold one small formula, and only this file knows the samplers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpa_ros.spec import SamplerSpec


class Step(NamedTuple):
    """One row of the table. `StepCoefficients` in csrc/dpa.h has the same fields in the same order."""

    clean_x: float = 0.0
    clean_y: float = 0.0
    clip: float = math.inf
    next_x: float = 0.0
    next_y: float = 0.0
    next_clean: float = 0.0
    next_previous: float = 0.0
    next_noise: float = 0.0  # if not 0, step i uses row i + 1 of the noise
    # A committed action enters this step's UNet call as known_signal * action + known_noise * starting noise.
    known_signal: float = 1.0
    known_noise: float = 0.0

    def apply(self, x: Tensor, y: Tensor, previous_clean: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the next sample and the clean estimate."""
        clean = (self.clean_x * x + self.clean_y * y).clamp(-self.clip, self.clip)
        result = self.next_clean * clean
        terms = ((self.next_x, x), (self.next_y, y), (self.next_previous, previous_clean), (self.next_noise, noise))
        for weight, term in terms:
            if weight and term is not None:
                result = result.add(term, alpha=weight)
        return result, clean


@dataclass(frozen=True)
class Schedule:
    timesteps: tuple[Any, ...]  # whole numbers for diffusion, and fractions for flow matching
    steps: tuple[Step, ...]
    # For a solver that takes several rows for one of its steps: the weight of each row's y in a sum, which is added
    # to the sample after the last. Only that row's `clean` is an estimate of the actions.
    deferred: tuple[float, ...] = ()

    @property
    def draws(self) -> int:
        return sum(step.next_noise != 0 for step in self.steps)

    def ends_step(self, index: int) -> bool:
        return (index + 1) % max(len(self.deferred), 1) == 0

    def table(self) -> np.ndarray:
        return np.array(self.steps, np.float32)


def signal_powers(spec: SamplerSpec) -> Tensor:
    """The running product of 1 - beta, in float32 as it was in training."""
    count = spec.train_steps
    if spec.beta_schedule == "linear":
        betas = torch.linspace(spec.beta_start, spec.beta_end, count)
    elif spec.beta_schedule == "scaled_linear":
        betas = torch.linspace(spec.beta_start**0.5, spec.beta_end**0.5, count) ** 2
    else:
        curve = np.cos((np.arange(count + 1) / count + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = torch.tensor(np.minimum(1 - curve[1:] / curve[:-1], 0.999), dtype=torch.float32)
    return torch.cumprod(1 - betas, dim=0)


def make_schedule(spec: SamplerSpec) -> Schedule:
    if spec.is_flow:
        return _flow_schedule(spec)
    if spec.kind == "dpm++":
        # Few steps are the point of this solver, so none is spent at timestep 0 ("trailing" spacing).
        timesteps = [round(spec.train_steps * (1 - i / spec.steps)) - 1 for i in range(spec.steps)]
    else:
        offset = spec.ddim_offset if spec.kind == "ddim" else 0
        timesteps = [offset + i * (spec.train_steps // spec.steps) for i in reversed(range(spec.steps))]
    # A long linear schedule underflows float32, and a tiny first beta rounds away.
    powers = signal_powers(spec)[[*timesteps, 0]].double().clamp(1e-30, 1 - 1e-9).tolist()
    if spec.ddim_ends_clean or spec.kind != "ddim":
        powers[-1] = 1.0
    return Schedule(tuple(timesteps), tuple(_make_step(spec, powers, index) for index in range(spec.steps)))


def _flow_schedule(spec: SamplerSpec) -> Schedule:
    """At time t the sample is t * actions + (1 - t) * noise, and y is its velocity."""
    # How far into a step each call is. RK4 gets there from the step's start, along the velocity of the call before.
    reaches, stride = (0.0, 0.5, 0.5, 1.0) if spec.kind == "rk4" else (0.0,), 1 / spec.steps
    times, rows = [], []
    for index, call in product(range(spec.steps), range(len(reaches))):
        times.append(time := (index + reaches[call]) / spec.steps)
        row = Step(next_x=1.0, next_previous=-stride * reaches[call], known_signal=time, known_noise=1 - time)
        if call + 1 < len(reaches):  # `clean` hands y on, so that the next row can take its move back
            rows.append(row._replace(clean_y=1.0, next_y=stride * reaches[call + 1]))
        else:
            rows.append(row._replace(clean_x=1.0, clean_y=1 - time, next_y=0.0 if call else stride))
    deferred = tuple(stride * share / 6 for share in (1, 2, 2, 1)) if spec.kind == "rk4" else ()
    return Schedule(tuple(times), tuple(rows), deferred)


def unet_probe(timestep: int) -> Schedule:
    """A one-step schedule whose result is the UNet's own output, to measure an engine's error."""
    return Schedule((timestep,), (Step(next_y=1.0),))


def _make_step(spec: SamplerSpec, powers: list[float], index: int) -> Step:
    power, next_power = powers[index], powers[index + 1]
    signal, noise = math.sqrt(power), math.sqrt(1 - power)
    next_signal, next_noise = math.sqrt(next_power), math.sqrt(1 - next_power)
    # The clean sample and the noise, each as weights on (x, y).
    (clean_x, clean_y), (epsilon_x, epsilon_y) = {
        "epsilon": ((1 / signal, -noise / signal), (0.0, 1.0)),
        "sample": ((0.0, 1.0), (1 / noise, -signal / noise)),
        "v_prediction": ((signal, -noise), (noise, signal)),
    }[spec.prediction]
    step = Step(clean_x, clean_y, spec.clip or math.inf, known_signal=signal, known_noise=noise)

    if next_power == 1:
        return step._replace(next_clean=1.0)
    if spec.kind == "ddim":
        return step._replace(next_x=next_noise * epsilon_x, next_y=next_noise * epsilon_y, next_clean=next_signal)
    if spec.kind == "ddpm":
        beta = max(1 - power / next_power, 1e-20)
        return step._replace(
            next_x=math.sqrt(1 - beta) * (1 - next_power) / (1 - power),
            next_clean=next_signal * beta / (1 - power),
            next_noise=math.sqrt(beta * (1 - next_power) / (1 - power)),
        )
    # DPM-Solver++(2M) extrapolates the clean estimate along the log of the signal-to-noise ratio.
    stride = _log_snr(next_power) - _log_snr(power)
    last_stride = _log_snr(power) - _log_snr(powers[index - 1]) if index else 0.0
    weight = -next_signal * math.expm1(-stride)
    slope = stride / (2 * last_stride) if last_stride else 0.0
    return step._replace(next_x=next_noise / noise, next_clean=weight * (1 + slope), next_previous=-weight * slope)


def _log_snr(power: float) -> float:
    return 0.5 * math.log(power / (1 - power))
