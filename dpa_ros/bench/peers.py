"""Other ways to make the same policy fast, as engines, so that they are timed exactly as ours are."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpa_ros.bench.models import seeded_observation
from dpa_ros.engine.cuda.graphs import capture, rehearse
from dpa_ros.engine.cuda.small_gpu import new_stream
from dpa_ros.engine.eager import EagerEngine
from dpa_ros.engine.matrix_products import as_matrix_products
from dpa_ros.engine.select import Engine
from dpa_ros.errors import EngineUnavailableError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.dit import Dit
from dpa_ros.model.guide import Guide
from dpa_ros.model.schedule import Schedule, make_schedule


def peer_dtype(device: torch.device) -> torch.dtype:
    """Half precision is slower than single on most CPUs."""
    return torch.float16 if device.type == "cuda" else torch.float32


def prepare_peer(name: str, model: DiffusionPolicy, device: torch.device) -> Callable[[Schedule], Engine]:
    """Converts the model's networks once, and returns what makes an engine for a schedule."""
    peer = in_onnx_runtime(model) if name == "onnxruntime" else _compiled(model, device)
    return partial(_GraphedEngine if device.type == "cuda" else EagerEngine, peer, device=device)


class PeerPolicy:
    """What latency-eval needs of a `Policy`. It is spared the checks of its input."""

    def __init__(
        self, name: str, model: DiffusionPolicy, device: torch.device, sampler: str | None, steps: int | None
    ) -> None:
        chosen = model.spec.sampler.chosen(sampler, steps)
        self.spec = replace(model.spec, sampler=chosen)
        self._engine = prepare_peer(name, model, device)(make_schedule(chosen))
        self._nothing_committed = np.empty((0, self.spec.action_dim), np.float32)
        self.reset()

    def reset(self) -> None:
        self._random = np.random.default_rng(0)

    def predict(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        noise = self._random.standard_normal(self.spec.noise_shape, np.float32)
        actions = self._engine.run(observation, noise, self._nothing_committed)
        return actions[self.spec.first_action :][: self.spec.action_steps]


@contextmanager
def peer_failures_reported() -> Iterator[None]:
    """Compilers and exporters fail in many ways, none of which should cost the user the other rows."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except EngineUnavailableError:
        raise
    except Exception as error:
        raise EngineUnavailableError(f"it failed with {type(error).__name__}: {str(error)[:300]}") from error


def _compiled(model: DiffusionPolicy, device: torch.device) -> DiffusionPolicy:
    """The fastest PyTorch that we know: channels-last encoders, and the UNet's convolutions as matrix products."""
    torch.compiler.reset()  # or earlier models would count towards its limit on recompiling
    # Freezing lets the CPU backend pack its weights ahead of time, as our engines do.
    compiled = partial(torch.compile, dynamic=False, fullgraph=True, options={"freezing": device.type == "cpu"})
    peer, dtype = copy.deepcopy(model), peer_dtype(device)
    for index, encoder in enumerate(peer.encoders):
        peer.encoders[index] = _ChannelsLast(encoder, dtype)
    # A diffusion transformer's modulations stay out of the loop, as they do in our engines.
    owner, name = (peer.denoiser, "body") if isinstance(peer.denoiser, Dit) else (peer, peer.denoiser_name)
    denoiser = compiled(as_matrix_products(owner.get_submodule(name)).to(device, dtype))
    owner.add_module(name, _InPrecision(denoiser, dtype))
    if model.spec.cameras:
        peer.features = compiled(peer.features)  # type: ignore[method-assign]
    return peer.to(device)


class _ChannelsLast(nn.Module):
    def __init__(self, encoder: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self._convert: dict[str, Any] = {"dtype": dtype, "memory_format": torch.channels_last}
        self._encoder = encoder.to(**self._convert)

    def forward(self, images: Tensor) -> Tensor:
        return self._encoder(images.to(**self._convert)).float()


class _InPrecision(nn.Module):
    """Calls a converted UNet in its precision. The sample and the sampler stay in float32."""

    def __init__(self, forward: Callable[..., Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self._forward, self._dtype = forward, dtype

    def forward(self, sample: Tensor, *others: Tensor) -> Tensor:
        # Strides that changed between steps would compile the UNet again, in the middle of a capture.
        sample = sample.to(self._dtype, memory_format=torch.contiguous_format, copy=True)
        return self._forward(sample, *others[:-1], others[-1].to(self._dtype)).float()


class _GraphedEngine:
    """A whole chunk of compiled kernels, captured as one CUDA graph."""

    name = "torch-compile"

    def __init__(self, model: DiffusionPolicy, schedule: Schedule, device: torch.device) -> None:
        spec = model.spec
        self._model = model  # the graph reads its weights
        self._inputs = {
            name: torch.tensor(each[None], device=device) for name, each in seeded_observation(spec).items()
        }
        self._noise = torch.zeros(1, 1 + schedule.draws, spec.horizon, spec.channels, device=device)
        stream = new_stream(device)

        @torch.no_grad()
        def chunk(steps: Schedule) -> None:
            self._actions = model(self._inputs, self._noise, steps)[0].contiguous()

        # Compiling and tuning cannot be captured, so a few steps run first.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            rehearse(partial(chunk, Schedule(schedule.timesteps[:3], schedule.steps[:3])), stream)
            self._graph = capture(partial(chunk, schedule), stream)

    def run(
        self,
        observation: Mapping[str, np.ndarray],
        noise: np.ndarray,
        committed: np.ndarray,
        guide: Guide | None = None,
    ) -> np.ndarray:
        assert not len(committed) and not guide, "the graph was captured without committed actions or a guide"
        for name, values in observation.items():
            self._inputs[name][0].copy_(torch.from_numpy(values))
        self._noise[0].copy_(torch.from_numpy(noise))
        self._graph.replay()
        return self._actions.cpu().numpy()


def in_onnx_runtime(model: DiffusionPolicy) -> DiffusionPolicy:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise EngineUnavailableError("it is not installed; pip install onnx onnxruntime")
    networks = (model.denoiser, *model.encoders)
    return copy.deepcopy(model, {id(network): _OnnxRuntime(network) for network in networks})


class _OnnxRuntime(nn.Module):
    """Exports a network when it first meets inputs of a shape: cameras that share an encoder may differ in size."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self._network = network
        self._sessions: dict[tuple[torch.Size, ...], Any] = {}

    def forward(self, *inputs: Tensor) -> Tensor:
        if (shapes := tuple(tensor.shape for tensor in inputs)) not in self._sessions:
            self._sessions[shapes] = self._export(inputs)
        session = self._sessions[shapes]
        feed = {entry.name: inputs[int(entry.name.removeprefix("input"))].numpy() for entry in session.get_inputs()}
        return torch.from_numpy(session.run(None, feed)[0])

    @torch.inference_mode(False)  # which cannot be traced
    def _export(self, inputs: tuple[Tensor, ...]) -> Any:
        import onnxruntime

        example, names = tuple(tensor.clone() for tensor in inputs), [f"input{index}" for index in range(len(inputs))]
        # The tracing exporter is the one that every supported torch has.
        has_dynamo = "dynamo" in inspect.signature(torch.onnx.export).parameters
        exporter: dict[str, Any] = {"dynamo": False} if has_dynamo else {}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next network
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder) / "network.onnx")
            torch.onnx.export(self._network, example, path, input_names=names, opset_version=17, **exporter)
            return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
