"""The model's sampler in five or six kernels a step, where `DiffusionPolicy.denoise` takes sixteen.

The noise, the guide, committed actions and inpainting are all known before the loop. So they are folded into tables,
and a step's next sample is a constant plus weighted copies of its terms. Where a value is held, the weights are 0.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dpa_ros.model.schedule import Schedule
from dpa_ros.spec import PolicySpec

Predictor = Callable[[Tensor, int], Tensor]  # the denoiser's output, from the sample and the step's index
# The normalised actions, from the features, the noise, the committed actions, the guide, and which rows are committed.
Loop = Callable[[Tensor, Tensor, Tensor, tuple[Tensor, Tensor], Tensor], Tensor]


class FoldedSampler:
    def __init__(self, spec: PolicySpec, schedule: Schedule, device: torch.device) -> None:
        self._spec, self._schedule, self._steps = spec, schedule, schedule.steps

        def column(name: str, *last: float) -> Tensor:
            return torch.tensor([*(getattr(step, name) for step in self._steps), *last], device=device)[:, None, None]

        self._next_clean, self._next_noise = column("next_clean"), column("next_noise")[: schedule.draws]
        self._known_signal, self._known_noise = column("known_signal", 1.0), column("known_noise", 0.0)

    def __call__(
        self,
        predict: Predictor,
        features: Tensor,
        noise: Tensor,
        committed: Tensor,
        guide: tuple[Tensor, Tensor],
        is_committed: Tensor,
    ) -> Tensor:
        """As `DiffusionPolicy.denoise`, with no batch axis. `committed` runs to the end of the horizon."""
        actions, (guided, pull) = slice(self._spec.action_dim), guide
        free, held = self._held(features, noise[0], committed, is_committed)
        constants, clean_weights = torch.zeros_like(held[1:]), self._next_clean * free
        constants[: len(self._next_noise)] = self._next_noise * noise[1:]
        constants[:, :, actions] += pull[:, :, None] * guided
        constants = torch.addcmul(held[1:], free, constants)
        clean_weights[:, :, actions] -= pull[:, :, None] * free[:, actions]

        x, previous = torch.addcmul(held[0], free, noise[0]), torch.zeros_like(free)
        deferred = self._schedule.deferred
        for index, step in enumerate(self._steps):
            y = predict(x, index)
            clean = (step.clean_x * x).add_(y, alpha=step.clean_y).clamp_(-step.clip, step.clip)
            if deferred:
                call = index % len(deferred)
                constants[index - call + len(deferred) - 1].addcmul_(free, y, value=deferred[call])
            result = torch.addcmul(constants[index], clean_weights[index], clean)
            for weight, term in ((step.next_x, x), (step.next_y, y), (step.next_previous, previous)):
                if weight:
                    result.addcmul_(free, term, value=weight)
            x, previous = result, clean
        return x[:, actions]

    def _held(self, features: Tensor, start: Tensor, committed: Tensor, is_committed: Tensor) -> tuple[Tensor, Tensor]:
        """1 where a value is free and 0 where it is held; and the held values before each step, and after the last."""
        spec, free = self._spec, torch.ones_like(start)
        held = start.new_zeros(len(self._steps) + 1, *start.shape)
        rows, actions = slice(spec.first_action, None), slice(spec.action_dim)
        free[rows, actions].masked_fill_(is_committed, 0)
        known = self._known_signal * committed + self._known_noise * start[rows, actions]
        held[:, rows, actions] = known.masked_fill_(~is_committed, 0)
        if spec.inpaint:
            free[: spec.obs_steps, spec.action_dim :].zero_()
            held[:, : spec.obs_steps, spec.action_dim :] = features
        return free, held
