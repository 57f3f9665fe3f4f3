"""The pipeline of `torch-graph`, which denoises on PyTorch's kernels."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dpa_ros.engine.backends import PYTORCH, backends_of
from dpa_ros.engine.cuda.base_pipeline import BasePipeline
from dpa_ros.engine.cuda.half import InHalf, UnetInHalf
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.plan import unrounded_layer_size
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.schedule import Schedule

# The normalised actions, from the features, the noise, the committed actions, the guide, and which rows are committed.
Loop = Callable[[Tensor, Tensor, Tensor, tuple[Tensor, Tensor], Tensor], Tensor]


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
    """The modulations stay before the loop, and in fp32."""
    body = model.denoiser.get_submodule("body")
    return plain_loop(model, schedule, device, copy.deepcopy(model.denoiser, {id(body): InHalf(body, device)}))
