"""Each small kernel beside the PyTorch code that it replaces, on the same seeded inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.encoder import FusedConvNorm, Preprocessor, max_pool
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.model.encoder import ConvNorm, preprocess
from dpa_ros.model.schedule import Step
from dpa_ros.spec import ImageInput


@dataclass(frozen=True)
class Twins:
    name: str
    kernel: Callable[[], Tensor]
    pytorch: Callable[[], Tensor]

    def error(self) -> float:
        expected = self.pytorch().clone()  # first, since a kernel may work in place
        return mean_relative_error(self.kernel(), expected)


def mean_relative_error(values: Tensor, expected: Tensor) -> float:
    return float((values.double() - expected.double()).abs().mean() / expected.double().abs().mean())


def _random(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device) for shape in shapes]


def _sides(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def scheduler_twins(kernels: Kernels, shape: tuple[int, ...], step: Step) -> Twins:
    x, y, previous, noise, result = _random(kernels.device, *[shape] * 5)
    launch = abi.SchedulerLaunch(
        sample=x,
        prediction=y,
        previous_clean=previous if step.next_previous else None,
        noise=noise if step.next_noise else None,
        next=result,
        count=x.numel(),
        step=tuple(step),
    )

    def kernel() -> Tensor:
        kernels.launch("scheduler", launch)
        return result

    return Twins(f"scheduler step, {_sides(shape)}", kernel, lambda: step.apply(x, y, previous, noise)[0])


def preprocess_twins(kernels: Kernels, camera: ImageInput) -> Twins:
    frames = _random(kernels.device, (2, *camera.shape))[0].mul(64).add(128).clamp(0, 255).byte()
    scale, offset = torch.tensor([camera.scale, camera.offset], device=kernels.device)
    fused = Preprocessor(camera, kernels)
    name = f"preprocessing, {_sides(camera.size)} to {_sides(camera.cropped_size)}"
    return Twins(name, lambda: fused(frames)[:, :3], lambda: preprocess(frames, camera, scale, offset).half())


def norm_twins(kernels: Kernels, shape: tuple[int, int, int, int]) -> Twins:
    channels = shape[1]
    x, residual, weight, bias = _random(kernels.device, shape, shape, (channels,), (channels,))
    x, residual = (values.add(0.5).half().contiguous(memory_format=torch.channels_last) for values in (x, residual))
    layer = ConvNorm(4, channels, 1, 1, "group")
    layer.norm.load_state_dict({"weight": weight, "bias": bias})
    fused, weight, bias = FusedConvNorm(layer, kernels), weight.half(), bias.half()
    return Twins(
        f"GroupNorm, residual, ReLU, {_sides(shape)}",
        lambda: fused.finish(x, residual),
        lambda: F.relu(F.group_norm(x, channels // 16, weight, bias) + residual),
    )


def pool_twins(kernels: Kernels, shape: tuple[int, int, int, int]) -> Twins:
    x = _random(kernels.device, shape)[0].half().contiguous(memory_format=torch.channels_last)
    return Twins(f"max pool, {_sides(shape)}", lambda: max_pool(x, kernels), lambda: F.max_pool2d(x, 3, 2, 1))


def film_twins(kernels: Kernels, size: int, conditioning_octets: int, steps: int) -> Twins:
    inputs = 8 * conditioning_octets
    weight, conditioning, table, film = _random(kernels.device, (size, inputs), (inputs,), (steps, size), (steps, size))
    weight = (weight * inputs**-0.5).half()
    launch = abi.FilmLaunch(
        weight=weight,
        conditioning=conditioning,
        table=table,
        film=film,
        size=size,
        steps=steps,
        conditioning_octets=conditioning_octets,
    )

    def kernel() -> Tensor:
        kernels.launch("film", launch)
        return film

    return Twins(f"FiLM vectors, {steps} steps", kernel, lambda: table + weight @ F.mish(conditioning).half())
