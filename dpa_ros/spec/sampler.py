"""How noise is turned into actions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

from dpa_ros.errors import InputError
from dpa_ros.spec.base import Fraction, Positive, SpecPart, added, check_choice, checked, whole

SAMPLERS = ("ddpm", "ddim", "dpm++")  # for diffusion
FLOW_SAMPLERS = ("euler", "rk4")
ALL_SAMPLERS = SAMPLERS + FLOW_SAMPLERS
FLOW = "flow_matching"  # as a prediction: the velocity on a straight path from noise at time 0 to the actions at 1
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
        check_choice("the sampler", self.kind, ALL_SAMPLERS)
        check_choice("the prediction type", self.prediction, (*PREDICTIONS, FLOW))
        check_choice("the beta schedule", self.beta_schedule, BETA_SCHEDULES)
        objective, kinds = ("flow matching", FLOW_SAMPLERS) if self.is_flow else ("diffusion", SAMPLERS)
        if self.kind not in kinds:
            raise InputError(
                f"the sampler {self.kind!r} is not supported for a policy that was trained by {objective}; "
                f"use one of {', '.join(kinds)}"
            )
        if self.steps > self.train_steps and not self.is_flow:
            raise InputError(
                f"{self.steps} sampling steps are more than the {self.train_steps} training steps; "
                f"use at most {self.train_steps}"
            )
        stride = self.train_steps // self.steps if self.kind == "ddim" else self.train_steps
        checked(f"with {self.steps} steps, DDIM's steps_offset", self.ddim_offset, Annotated[int, whole(0, stride - 1)])

    def chosen(self, kind: str | None, steps: int | None) -> SamplerSpec:
        """With a user's choices. None keeps the checkpoint's."""
        return replace(self, kind=kind or self.kind, steps=self.steps if steps is None else steps)

    @property
    def is_flow(self) -> bool:
        """If so, the training steps, the betas and the clip play no part."""
        return self.prediction == FLOW

    @property
    def draws(self) -> int:
        """How often the sampler draws noise after the starting sample."""
        return self.steps - 1 if self.kind == "ddpm" else 0
