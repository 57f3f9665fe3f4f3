"""Each small kernel beside the PyTorch code that it replaces, on the same seeded inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpa_ros.engine.cuda import abi
from dpa_ros.engine.cuda.library import Kernels
from dpa_ros.engine.cuda.unet.tiling import ceil_div
from dpa_ros.engine.cuda.vision.conv2d import from_channels_last, to_channels_last
from dpa_ros.engine.cuda.vision.encoder import FusedConvNorm, FusedKeypointHead, FusedStem, Preprocessor
from dpa_ros.engine.eager import full_float32
from dpa_ros.model.encoder import ConvNorm, KeypointHead, preprocess
from dpa_ros.model.schedule import Step
from dpa_ros.spec import ImageInput

Layer = TypeVar("Layer", bound=nn.Module)


@dataclass(frozen=True)
class KernelCase:
    name: str
    kernel: Callable[[], Tensor]
    pytorch: Callable[[], Tensor]
    to_pytorch: Callable[[Tensor], Tensor] = Tensor.detach  # from the kernel's layout; not timed

    def error(self) -> float:
        return mean_relative_error(self.to_pytorch(self.kernel()), self.pytorch())


def mean_relative_error(values: Tensor, expected: Tensor) -> float:
    return float((values.double() - expected.double()).abs().mean() / expected.double().abs().mean())


def _random(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device) for shape in shapes]


def _seeded(layer: Layer, device: torch.device) -> Layer:
    layer.to(device).eval().requires_grad_(False)
    weights = list(layer.parameters())
    for weight, values in zip(weights, _random(device, *(weight.shape for weight in weights)), strict=True):
        weight.copy_(values * weight[0].numel() ** -0.5)
    return layer


def _sides(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def scheduler_case(kernels: Kernels, shape: tuple[int, ...], step: Step) -> KernelCase:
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

    name = f"scheduler step, {_sides(shape)} (no engine runs it)"
    return KernelCase(name, kernel, lambda: step.apply(x, y, previous, noise)[0])


def preprocess_case(kernels: Kernels, camera: ImageInput) -> KernelCase:
    frames = _random(kernels.device, (2, *camera.shape))[0].mul(64).add(128).clamp(0, 255).byte()
    scale, offset = torch.tensor([camera.scale, camera.offset], device=kernels.device)
    fused = Preprocessor(camera, kernels)
    name = f"preprocessing, {_sides(camera.size)} to {_sides(camera.cropped_size)}"
    pytorch = partial(preprocess, frames, camera, scale, offset)
    return KernelCase(name, lambda: fused(frames)[:, :, : camera.cropped_size[1], :3], pytorch, from_channels_last)


def layer_case(
    kernels: Kernels,
    shape: tuple[int, int, int, int],
    outputs: int,
    filter_size: int,
    stride: int,
    norm: str = "group",
    *,
    in_half: bool = False,
) -> KernelCase:
    """A convolution, its norm, the residual and ReLU, on an input of (N, C, H, W). `in_half` is the reference's."""
    images, inputs, rows, columns = shape
    layer = _seeded(ConvNorm(inputs, outputs, filter_size, stride, norm), kernels.device)
    output_shape = (images, outputs, ceil_div(rows, stride), ceil_div(columns, stride))
    x, residual = _random(kernels.device, shape, output_shape)
    x += 0.5  # so that the groups have a mean to remove
    fused = FusedConvNorm(layer, residual[:, 0].numel(), kernels)
    kernel = partial(fused, to_channels_last(x), to_channels_last(residual))
    if in_half:
        x, residual = _in_half(layer, x, residual)

    def pytorch() -> Tensor:
        with full_float32():
            return F.relu(layer(x) + residual)

    name = f"encoder layer, {norm} norm, {filter_size}x{filter_size}, {_sides(shape)} to {_sides(output_shape)}"
    return KernelCase(name, kernel, pytorch, from_channels_last)


def stem_case(
    kernels: Kernels, shape: tuple[int, int, int, int], outputs: int, norm: str, *, in_half: bool = False
) -> KernelCase:
    layer, (x,) = _seeded(ConvNorm(3, outputs, 7, 2, norm), kernels.device), _random(kernels.device, shape)
    x += 0.5
    kernel = partial(FusedStem(layer, kernels), to_channels_last(x))
    x = _in_half(layer, x)[0] if in_half else x

    def pytorch() -> Tensor:
        with full_float32():
            return F.max_pool2d(F.relu(layer(x)), 3, 2, 1)

    return KernelCase(f"stem and max pool, {norm} norm, {_sides(shape)}", kernel, pytorch, from_channels_last)


def _in_half(layer: ConvNorm, *tensors: Tensor) -> list[Tensor]:
    layer.half()
    layer.conv.weight.data = layer.conv.weight.to(memory_format=torch.channels_last)
    return [tensor.to(torch.half, memory_format=torch.channels_last) for tensor in tensors]


def keypoint_case(kernels: Kernels, shape: tuple[int, int, int, int], keypoints: int) -> KernelCase:
    head = _seeded(KeypointHead(shape[1], keypoints), kernels.device)
    x, features = _random(kernels.device, shape, (shape[0], 2 * keypoints))
    fused = partial(FusedKeypointHead(head, kernels), to_channels_last(x), features)

    def kernel() -> Tensor:
        fused()
        return features

    return KernelCase(f"keypoint head, {_sides(shape)}", kernel, partial(head, x))


def film_case(kernels: Kernels, size: int, conditioning_octets: int, steps: int) -> KernelCase:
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

    return KernelCase(f"FiLM vectors, {steps} steps", kernel, lambda: table + weight @ F.mish(conditioning).half())
