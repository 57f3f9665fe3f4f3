"""The one table from a network's type to what runs it. What our kernels do not know runs in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.dit import Dit
from dpa_ros.model.encoder import Encoder
from dpa_ros.model.pooling import Pooling
from dpa_ros.model.transformer import Transformer
from dpa_ros.model.unet import Unet
from dpa_ros.model.vit import Vit

KERNELS, PYTORCH = "on our kernels", "in PyTorch"


class Backends(NamedTuple):
    """Each takes what the ResNet's takes, for an encoder, or what the UNet's takes, for a denoiser."""

    cpu: Callable[..., Any] | None = None  # on our C++ kernels
    cuda: Callable[..., Any] | None = None  # on our CUDA kernels
    pytorch: Callable[..., Any] | None = None  # on PyTorch's in a CUDA graph, if there is a better way than `InHalf`


@functools.cache
def _table() -> dict[type[nn.Module], Backends]:
    # Imported here, since a denoiser's pipeline looks its encoders up in this table.
    from dpa_ros.engine.cpu.denoiser import Denoiser
    from dpa_ros.engine.cpu.encoder import CameraEncoder
    from dpa_ros.engine.cuda.half import VitInHalf, vit_with_our_norms
    from dpa_ros.engine.cuda.pipeline import Pipeline
    from dpa_ros.engine.cuda.torch_pipeline import dit_loop, unet_loop
    from dpa_ros.engine.cuda.transformer.pipeline import TransformerPipeline
    from dpa_ros.engine.cuda.vision.encoder import FusedEncoder

    return {
        Encoder: Backends(cpu=CameraEncoder, cuda=FusedEncoder),
        Vit: Backends(cuda=vit_with_our_norms, pytorch=VitInHalf),
        Unet: Backends(cpu=Denoiser, cuda=Pipeline, pytorch=unet_loop),
        Transformer: Backends(cuda=TransformerPipeline),
        Dit: Backends(cuda=TransformerPipeline, pytorch=dit_loop),
    }


def backends_of(network: nn.Module) -> Backends:
    """By its exact type, since a subclass may compute anything."""
    return _table().get(type(network), Backends())


def denoiser_kernels(model: DiffusionPolicy, kind: Literal["cpu", "cuda"]) -> Callable[..., Any]:
    if make := getattr(backends_of(model.denoiser), kind):
        return make
    raise EngineUnavailableError(f"there are no kernels for the denoiser, a {type(model.denoiser).__name__}")


def resnet_placement(encoder: Encoder) -> str:
    return f"{KERNELS}, then pooled {PYTORCH}" if isinstance(encoder.head, Pooling) else KERNELS


def describe_placement(cameras: Mapping[str, str], denoiser: str) -> str:
    """For the log, from each camera's back end and the denoiser's."""
    parts: dict[str, list[str]] = {}
    for name, backend in cameras.items():
        parts.setdefault(backend, []).append(f"the encoder of {name!r}")
    parts.setdefault(denoiser, []).append("the denoiser")
    return "; ".join(f"{backend}: {', '.join(names)}" for backend, names in parts.items())
