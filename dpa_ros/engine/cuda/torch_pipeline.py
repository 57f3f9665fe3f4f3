"""The pipeline of `torch-graph`, which denoises on PyTorch's kernels."""

from __future__ import annotations

import copy
from typing import cast

import torch
from torch import Tensor, nn

from dpa_ros.engine.backends import PYTORCH, backends_of
from dpa_ros.engine.cuda.base_pipeline import BasePipeline
from dpa_ros.engine.cuda.folded_sampler import FoldedSampler, Loop
from dpa_ros.engine.cuda.half import InHalf, UnetInHalf
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.plan import unrounded_layer_size
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.dit import Dit
from dpa_ros.model.schedule import Schedule


class TorchPipeline(BasePipeline):
    backend = PYTORCH

    def __init__(
        self, model: DiffusionPolicy, schedule: Schedule, device: torch.device, kernels: Kernels | None = None
    ) -> None:
        """`kernels` are for the encoders."""
        super().__init__(model, schedule, device, kernels)
        self._loop: Loop = (backends_of(model.denoiser).pytorch or plain_loop)(model, schedule, device)
        self._rows, action = torch.arange(model.spec.future_steps, device=device)[:, None], model.spec.action
        self._scale, self._offset = torch.tensor([action.scale, action.offset], dtype=torch.float32, device=device)

    def _denoise(self) -> None:
        inputs = self._inputs
        guide, is_committed = (inputs["guide"], inputs["guide_weights"]), self._rows < inputs["committed_count"]
        actions = self._loop(self._features.by_step, inputs["noise"], inputs["committed"], guide, is_committed)
        torch.addcmul(self._offset, actions, self._scale, out=self._outputs["actions"])


def plain_loop(
    model: DiffusionPolicy, schedule: Schedule, device: torch.device, denoiser: nn.Module | None = None
) -> Loop:
    """The model's own sampler, around any denoiser."""
    replaced = {id(model.denoiser): denoiser or InHalf(model.denoiser, device), id(model.encoders): nn.ModuleList()}
    own = copy.deepcopy(model, replaced).to(device)

    def loop(features: Tensor, noise: Tensor, committed: Tensor, guide: tuple[Tensor, Tensor], held: Tensor) -> Tensor:
        return own.denoise(features[None], noise[None], schedule, committed[None], guide, held)[0]

    return loop


def unet_loop(model: DiffusionPolicy, schedule: Schedule, device: torch.device) -> Loop:
    return plain_loop(model, schedule, device, UnetInHalf(model.denoiser, device, unrounded_layer_size(model.spec)))


def dit_loop(model: DiffusionPolicy, schedule: Schedule, device: torch.device) -> Loop:
    """The modulations are taken before the loop and in fp32, since every step would repeat their rounding."""
    dit, sample = cast(Dit, model.denoiser), FoldedSampler(model.spec, schedule, device)
    by_time, body = dit.by_time(torch.tensor(schedule.timesteps)).to(device), InHalf(dit.body, device)
    own = copy.deepcopy(dit, {id(dit.body): nn.Identity()}).to(device)

    def loop(features: Tensor, noise: Tensor, committed: Tensor, guide: tuple[Tensor, Tensor], held: Tensor) -> Tensor:
        modulations = (by_time + own.by_conditioning(features.view(1, -1))).split(1, dim=2)
        return sample(lambda x, index: body(x[None], modulations[index])[0], features, noise, committed, guide, held)

    return loop
