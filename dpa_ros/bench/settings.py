"""What `unet_bench` is asked to measure. No torch here, so that `--help` and a mistake answer at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dpa_ros.errors import InputError
from dpa_ros.spec import PRECISIONS

DEFAULT_EVALS = {"inference-eval": 100, "latency-eval": 100, "node-eval": 100, "policy-eval": 5}
ENCODINGS = ("rgb8", "jpeg", "yuyv")
MAX_EVALS = 1_000_000
# The UNet's widths, and the horizon.
MODEL_SIZES = {
    "reference": ((256, 512, 1024), 16),
    "wide": ((512, 1024, 2048), 16),
    "long": ((512, 1024, 2048), 64),
    "arm": ((512, 1024, 2048), 64),
    "umi": ((256, 512, 1024), 16),
}
MODELS = (*MODEL_SIZES, "transformer", "dit")
# By the type of device that they run on. `torch-graph` is an engine too: it has none of our kernels.
PEERS = {"cuda": ("torch-graph", "torch-compile"), "cpu": ("torch-compile", "onnxruntime")}
PEER_NAMES = tuple(dict.fromkeys(name for names in PEERS.values() for name in names))
COMPILED_PEERS = ("torch-compile", "onnxruntime")  # those that are no engine
MULTIPROCESSORS = "play a small card: all keep to so many, and our kernels to sm_80 and 99 KB (default: the whole GPU)"


def is_baseline(engine: str) -> bool:
    return engine == "eager" or engine in PEER_NAMES


@dataclass(frozen=True)
class BenchSettings:
    mode: str = "inference-eval"
    evals: int | None = None  # None takes the mode's default
    models: Sequence[str] = ()
    checkpoint: str | None = None
    accelerated: bool = True
    engines: Sequence[str] = ()  # none takes all that can run
    peers: bool = False
    device: str = "auto"
    threads: int | None = None  # None keeps torch's
    sampler: str | None = None
    steps: int | None = None
    seed: int = 0
    baseline_seconds: float = 20.0
    precisions: Sequence[str] = ("fp16",)
    task: str | None = None  # for policy-eval. The other modes draw its features, as they do an observation
    multiprocessors: int | None = None  # None takes the whole GPU
    # For node-eval.
    encodings: Sequence[str] = ("rgb8", "jpeg")
    camera_size: tuple[int, int] | None = None  # height and width; None takes the policy's
    joint_rate: float = 100.0
    parameters: Sequence[str] = ()  # the node's, each as NAME:=VALUE

    def __post_init__(self) -> None:
        if self.mode not in DEFAULT_EVALS:
            raise InputError(f"mode {self.mode!r} is unknown; use one of {', '.join(DEFAULT_EVALS)}")
        if not 1 <= self.count <= MAX_EVALS:
            raise InputError(f"evals must be from 1 to {MAX_EVALS:,}, not {self.evals}")
        if unknown := [name for name in self.models if name not in MODELS]:
            raise InputError(f"model {unknown[0]!r} is unknown; use one of {', '.join(MODELS)}, or a checkpoint")
        if unknown := [name for name in self.precisions if name not in PRECISIONS]:
            raise InputError(f"precision {unknown[0]!r} is unknown; use {' or '.join(PRECISIONS)}")
        if self.models and self.checkpoint:
            raise InputError("a model and a checkpoint were both given; choose one")
        if self.models and self.mode == "policy-eval":
            raise InputError(f"the {self.models[0]} model has random weights and cannot play; give a checkpoint")
        if self.mode in ("policy-eval", "node-eval") and (self.peers or set(self.engines) & set(COMPILED_PEERS)):
            raise InputError(f"{self.mode} has no peers; they run in inference-eval and latency-eval")
        if self.mode == "node-eval" and self.multiprocessors:
            raise InputError("node-eval cannot play a small card, since the node takes the whole GPU; use latency-eval")
        if not 1 <= self.joint_rate <= 2000:
            raise InputError(f"the joint rate must be from 1 to 2000 Hz, not {self.joint_rate:g}")
        if not self.accelerated and set(self.engines) - {"eager", *PEER_NAMES}:
            raise InputError("accelerated is false, but an accelerated engine was asked for; drop one of the two")
        if self.seed < 0:
            raise InputError(f"the seed must be a whole number from 0 up, not {self.seed}")
        if not self.baseline_seconds >= 0:
            raise InputError(f"the baselines' time must be 0 seconds or more, not {self.baseline_seconds}")

    @property
    def count(self) -> int:
        return DEFAULT_EVALS[self.mode] if self.evals is None else self.evals
