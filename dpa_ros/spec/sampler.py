"""How noise is turned into actions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from dpa_ros.errors import InputError
from dpa_ros.spec.base import Fraction, Positive, SpecPart, added, check_choice, checked, whole

SAMPLERS = ("ddpm", "ddim", "dpm++")
PREDICTIONS = ("epsilon", "sample", "v_prediction")
BETA_SCHEDULES = ("squaredcos_cap_v2", "linear", "scaled_linear")
MAX_TRAIN_STEPS = 10_000


@dataclass(frozen=True)
class SamplerSpec(SpecPart):
    _owner = "the sampler"
    kind: str = "ddpm"
    steps: Annotated[int, whole(1, MAX_TRAIN_STEPS, "the number of sampling steps")] = 100
    train_steps: Annotated[int, whole(1, MAX_TRAIN_STEPS, "the number of training steps")] = 100
    prediction: str = "epsilon"
    beta_schedule: str = "squaredcos_cap_v2"
    beta_start: Fraction = 1e-4
    beta_end: Fraction = 0.02
    clip: Positive | None = 1.0  # bound on the clean estimate
    ddim_offset: int = added(0)  # to each of DDIM's timesteps
    ddim_ends_clean: bool = added(True)  # if not, DDIM's last step leaves the noise of timestep 0

    def _check(self) -> None:
        check_choice("the sampler", self.kind, SAMPLERS)
        check_choice("the prediction type", self.prediction, PREDICTIONS)
        check_choice("the beta schedule", self.beta_schedule, BETA_SCHEDULES)
        if self.steps > self.train_steps:
            raise InputError(
                f"{self.steps} sampling steps are more than the {self.train_steps} training steps; "
                f"use at most {self.train_steps}"
            )
        stride = self.train_steps // self.steps if self.kind == "ddim" else self.train_steps
        checked(f"with {self.steps} steps, DDIM's steps_offset", self.ddim_offset, Annotated[int, whole(0, stride - 1)])

    @property
    def draws(self) -> int:
        """How often the sampler draws noise after the starting sample."""
        return self.steps - 1 if self.kind == "ddpm" else 0
