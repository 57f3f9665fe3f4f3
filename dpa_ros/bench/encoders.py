"""`dpa bench kernels --device cpu`: the cpu engine's encoders beside ONNX Runtime's."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch

from dpa_ros.bench.models import seeded_observation
from dpa_ros.bench.peers import in_onnx_runtime, peer_failures_reported
from dpa_ros.bench.report import Report
from dpa_ros.bench.timing import describe_hardware, relative_error
from dpa_ros.engine.backends import backends_of
from dpa_ros.engine.cpu.encoder import CameraEncoder
from dpa_ros.engine.cpu.library import ThreadPool, load_cpu_library
from dpa_ros.errors import EngineUnavailableError, InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.encoder import Encoder, preprocess
from dpa_ros.util.text import Column, format_seconds, progress_bar

OURS, PEER = "cpu", "onnxruntime"
TOLERANCE = 3e-3
ROUNDS = 15
COLUMNS = (
    Column("engine", "engine"),
    Column("error", "error", "{:.1e}".format),
    Column("median_seconds", "median", format_seconds),
    Column("least_seconds", "least", format_seconds),
    Column("speed", "speed", "{:.2f}x".format),
)


@torch.no_grad()
def encoder_report(model: DiffusionPolicy, name: str) -> Report:
    spec = model.spec
    if not spec.cameras:
        raise InputError(f"{name} has no camera, so no encoder to time; unet_bench times its UNet")
    if not all(backends_of(encoder).cpu for encoder in model.encoders):
        raise InputError(f"{name} has an encoder that runs in PyTorch; unet_bench --mode latency-eval times its chunks")
    report = Report("encoders", f"The encoders of {name}", describe_hardware(torch.device("cpu")), COLUMNS)
    observation = seeded_observation(spec)
    images = [
        preprocess(torch.tensor(observation[each.name]), each, torch.tensor(each.scale), torch.tensor(each.offset))
        for each in spec.cameras
    ]
    images = [each.contiguous() for each in images]

    def encode_images(policy: DiffusionPolicy) -> np.ndarray:
        features = [policy.encoders[camera.encoder](x) for camera, x in zip(spec.cameras, images, strict=True)]
        return np.concatenate([each.numpy() for each in features], axis=1)

    library = load_cpu_library()
    pool = ThreadPool(library, torch.get_num_threads())
    ours = {
        camera.name: CameraEncoder(
            library, pool, cast(Encoder, model.encoders[camera.encoder]), camera, spec.steps_of(camera)
        )
        for camera in spec.cameras
    }
    calls: dict[str, Callable[[], np.ndarray]] = {
        OURS: lambda: np.concatenate([encode(observation[camera]) for camera, encode in ours.items()], axis=1)
    }
    try:
        with peer_failures_reported():
            peer = partial(encode_images, in_onnx_runtime(model))
            peer()  # exports it
        calls[PEER] = peer
    except EngineUnavailableError as error:
        report.notes.append(f"{PEER} cannot run: {error}")

    exact = encode_images(model)
    errors = {engine: relative_error(call(), exact) for engine, call in calls.items()}
    seconds = _time_in_turn(calls)
    for engine, times in seconds.items():
        median = float(np.median(times))
        speed = float(np.median(seconds[PEER])) / median if PEER in seconds else None
        report.rows.append(
            {
                "engine": engine,
                "error": errors[engine],
                "median_seconds": median,
                "least_seconds": min(times),
                "speed": speed,
            }
        )
    if not errors[OURS] <= TOLERANCE:
        report.failures.append(f"{OURS} is off by more than {TOLERANCE:g}")
    report.notes += [
        f"A call encodes {spec.obs_steps} frames of every camera. The engines take turns, for {ROUNDS} calls each.",
        f"{OURS} starts from the cameras' bytes; {PEER} is handed frames that are already resized and normalised.",
        "Error is that of the features, relative to PyTorch's. OMP_NUM_THREADS sets the threads of both.",
    ]
    return report


def _time_in_turn(calls: dict[str, Callable[[], np.ndarray]]) -> dict[str, list[float]]:
    """So that whatever else the machine does slows them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in progress_bar(iterable=range(ROUNDS), desc="encoders", leave=False, delay=1, disable=None):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return seconds
