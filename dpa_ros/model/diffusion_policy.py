"""Diffusion Policy: observations to features, then noise to actions. One class serves every checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dpa_ros.model.dit import Dit
from dpa_ros.model.encoder import make_encoder, preprocess
from dpa_ros.model.schedule import Schedule
from dpa_ros.model.text import TASK_INPUT, TextEncoder
from dpa_ros.model.transformer import Transformer
from dpa_ros.model.unet import Unet
from dpa_ros.spec import DitSpec, ImageInput, PolicySpec, UnetSpec, VectorInput


class Affine(nn.Module):
    """Statistics from the spec, as buffers that follow the model's device but stay out of its weights."""

    scale: Tensor
    offset: Tensor

    def __init__(self, scale: Sequence[float], offset: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("scale", scale), ("offset", offset)):
            # An explicit device keeps them real when the weights are first built on "meta".
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32, device="cpu"), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.scale.dtype) * self.scale + self.offset


def _make_denoiser(spec: PolicySpec) -> nn.Module:
    if isinstance(kind := spec.denoiser, UnetSpec):
        return Unet(kind, spec.channels, spec.conditioning_size)
    if isinstance(kind, DitSpec):
        return Dit(kind, spec.horizon, spec.channels, spec.conditioning_size)
    return Transformer(kind, spec.horizon, spec.channels, 0 if spec.inpaint else spec.obs_steps, spec.step_features)


class DiffusionPolicy(nn.Module):
    unet: Unet  # only if that is its denoiser

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        self.normalisers = nn.ModuleList(Affine(item.scale, item.offset) for item in spec.inputs)
        self.encoders = nn.ModuleList(map(make_encoder, spec.encoders))
        self.denoiser_name = "unet" if spec.transformer is None else "transformer"  # begins its weights' keys
        self.add_module(self.denoiser_name, _make_denoiser(spec))
        self.unnormalise = Affine(spec.action.scale, spec.action.offset)
        self.text = TextEncoder(spec.text) if spec.text else None

    @property
    def denoiser(self) -> nn.Module:
        return self.get_submodule(self.denoiser_name)

    def without_text(self) -> DiffusionPolicy:
        """What the engines run: the same networks, with the task's features as one more input, `TASK_INPUT`."""
        if (text := self.spec.text) is None:
            return self
        task = VectorInput(TASK_INPUT, (1.0,) * text.features, (0.0,) * text.features)
        with torch.device("meta"):
            model = DiffusionPolicy(replace(self.spec, inputs=(*self.spec.inputs, task), text=None))
        model.encoders = self.encoders
        model.add_module(self.denoiser_name, self.denoiser)
        return model.eval()

    def features(self, observation: Mapping[str, Tensor]) -> Tensor:
        """Raw inputs, each (B, its steps, ...), to (B, *feature_shape)."""
        parts = []
        for item, normaliser in zip(self.spec.inputs, self.normalisers, strict=True):
            values = observation[item.name]
            if isinstance(item, ImageInput):
                assert isinstance(normaliser, Affine)
                images = preprocess(values.flatten(0, 1), item, normaliser.scale, normaliser.offset)
                parts.append(self.encoders[item.encoder](images).unflatten(0, values.shape[:2]))
            else:
                parts.append(normaliser(values))
        return torch.cat([part.reshape(len(part), self.spec.feature_shape[0], -1) for part in parts], dim=-1)

    def denoise(
        self,
        features: Tensor,
        noise: Tensor,
        schedule: Schedule,
        committed: Tensor | None = None,
        guide: tuple[Tensor, Tensor] | None = None,
        is_committed: Tensor | None = None,
    ) -> Tensor:
        """Runs the sampler, and returns normalised actions (B, horizon, action_dim).

        `noise` is (B, 1 + draws, horizon, channels). `committed` is (B, n, action_dim), normalised.
        `guide` is the actions and the weights of a `Guide`.
        `is_committed` (n, 1) says which rows of `committed` count, for a CUDA graph, in which n cannot change.
        """
        spec = self.spec
        conditioning = features.flatten(1)[:, : spec.conditioning_size]
        start = noise[:, 0]
        count = 0 if committed is None else committed.shape[1]
        held = (slice(None), slice(spec.first_action, spec.first_action + count), slice(spec.action_dim))
        x, clean = start.clone(), torch.zeros_like(start)

        def hold(x: Tensor, actions: Tensor) -> None:
            x[held] = actions if is_committed is None else torch.where(is_committed, actions, x[held])

        predict, outputs = self._predictor(schedule.timesteps, conditioning), list[Tensor]()
        for index, step in enumerate(schedule.steps):
            if spec.inpaint:
                x[:, : spec.obs_steps, spec.action_dim :] = features
            if committed is not None:
                hold(x, step.known_signal * committed + step.known_noise * start[held])
            y = predict(x, index)
            x, clean = step.apply(x, y, clean, noise[:, index + 1] if step.next_noise else None)
            if schedule.deferred:
                outputs.append(schedule.deferred[len(outputs)] * y)
                if schedule.ends_step(index):
                    x, outputs = sum(outputs, x), []
            if guide is not None:
                actions, weights = guide
                x[:, :, : spec.action_dim] += weights[index, :, None] * (actions - clean[:, :, : spec.action_dim])
        if committed is not None:
            hold(x, committed)
        return x[:, :, : spec.action_dim]

    def _predictor(self, timesteps: Sequence[float], conditioning: Tensor) -> Callable[[Tensor, int], Tensor]:
        if isinstance(denoiser := self.denoiser, Dit):
            return denoiser.begin(timesteps, conditioning)
        return lambda x, index: denoiser(x, torch.full((len(x),), timesteps[index], device=x.device), conditioning)

    def forward(
        self,
        observation: Mapping[str, Tensor],
        noise: Tensor,
        schedule: Schedule,
        committed: Tensor | None = None,
        guide: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Actions over the whole horizon, in the checkpoint's units."""
        return self.unnormalise(self.denoise(self.features(observation), noise, schedule, committed, guide))
