"""Check how far each engine's actions are from plain PyTorch's.

Each engine that runs here gets the same observations and noise as eager, which is plain PyTorch. Errors are in
normalised units, where an action's range is about -1 to 1. Beside each error stand two yardsticks: how far eager's own
actions move with another noise and, on a GPU, with PyTorch's default arithmetic.

The tolerance is 0.005, and 0.05 in int8. By default an int8 engine must also stay within 0.005 of eager on the same
rounded weights, which tells a fault from what the rounding costs.

It exits with 1 past the tolerance, or if an engine is broken: its kernels fail to build, load or run.
"""

from __future__ import annotations

import argparse
import copy
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dpa_ros.cli import arguments
from dpa_ros.errors import DeviceError, EngineBrokenError, EngineUnavailableError, InputError
from dpa_ros.spec import ALL_SAMPLERS, PRECISIONS, PolicySpec, VectorInput

if TYPE_CHECKING:
    import torch

    from dpa_ros.model.diffusion_policy import DiffusionPolicy

TOLERANCES = {"fp16": 5e-3, "int8": 5e-2}
MAX_CHUNKS = 100
_PATCH = 16
_TASK = "pick up the block"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=arguments.CHECKPOINT)
    add("--source", help=f"take the observations from {arguments.SOURCE} (default: make them up)")
    add("--config", metavar="FILE", help=arguments.BAG_CONFIG)
    add("--engine", help=f"check only this one of {arguments.FAST_ENGINES}, and fail if it cannot run")
    add("--precision", choices=PRECISIONS, default="fp16", help=arguments.PRECISION)
    add("--device", default="auto", help=arguments.DEVICE)
    add("--sampler", choices=ALL_SAMPLERS, help=arguments.SAMPLER)
    add("--steps", type=int, metavar="N", help=arguments.STEPS)
    add("--task", help=f"{arguments.TASK} (default: the source's first, or a made-up one)")
    add("--chunks", type=int, default=3, metavar="N", help="observations to try (default: %(default)s)")
    add("--tolerance", type=float, help="the largest error that passes (default: by the precision)")


def run(args: argparse.Namespace) -> int:
    from dpa_ros.checkpoint import load_checkpoint
    from dpa_ros.engine.devices import resolve_device
    from dpa_ros.engine.quantise import dequantised
    from dpa_ros.engine.select import ENGINES
    from dpa_ros.policy import Policy, check_task
    from dpa_ros.replay.lerobot.training import take_frame_sizes

    if not 1 <= args.chunks <= MAX_CHUNKS:
        raise InputError(f"--chunks must be from 1 to {MAX_CHUNKS}, not {args.chunks}")
    tolerance = TOLERANCES[args.precision] if args.tolerance is None else args.tolerance
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance must be a number from 0 up, not {args.tolerance}")
    names = [name for name in ENGINES if name != "eager"]
    if args.engine is not None and args.engine not in names:
        raise InputError(f"--engine {args.engine!r} is not one to check against eager; use one of {', '.join(names)}")
    if args.config and args.source is None:
        raise InputError("--config says what a bag's topics are; name the bag with --source")
    take_frame_sizes(checkpoint := load_checkpoint(args.checkpoint), args.source)
    model = checkpoint.model
    check_task(model, args.task, is_needed=False)
    observations, own_task = _observations(model.spec, args)
    if model.text:
        print(f"Task: {(task := own_task if args.task is None else args.task)!r}")
        encoded, model = model.text.as_input(task, model.spec.obs_steps), model.without_text()
        observations = [{**observation, **encoded} for observation in observations]

    def ready(engine: str, model: DiffusionPolicy = model) -> Policy:
        precision = "fp16" if engine == "eager" else args.precision
        return Policy(model, True, args.device, args.sampler, args.steps, 0, engine=engine, precision=precision)

    def chunks(policy: Policy, noise: np.ndarray) -> np.ndarray:
        pairs = zip(observations, noise, strict=True)
        return np.stack([policy.predict(*pair, whole_horizon=True) for pair in pairs])

    eager = ready("eager")
    spec = eager.spec
    noise, other_noise = np.random.default_rng(0).standard_normal((2, len(observations), *spec.noise_shape), np.float32)
    exact = chunks(eager, noise)
    if not np.isfinite(exact).all():
        raise InputError("eager itself gives NaN or infinity, so the checkpoint is at fault; try an earlier one")
    yardsticks = f"another noise: {_error(spec, chunks(eager, other_noise), exact):.1e}"
    del eager  # an engine may need its memory
    has_rounded = args.precision == "int8" and args.tolerance is None
    rounded = chunks(ready("eager", dequantised(model)), noise) if has_rounded else None
    if (device := resolve_device(args.device)).type == "cuda":
        default = _with_default_arithmetic(model, spec, observations, noise, device)
        yardsticks += f", PyTorch's default: {_error(spec, default, exact):.1e}"
    passed = []
    for name in [args.engine] if args.engine else names:
        try:
            actions = chunks(ready(name), noise)
        except (EngineUnavailableError, DeviceError) as error:
            failed = bool(args.engine) or isinstance(error, (EngineBrokenError, DeviceError))
            print(f"{name:<16} {'FAILED' if failed else 'skipped'}: {error}")
            passed += [False] if failed else []
            continue
        worst, beside = _error(spec, actions, exact), ""
        passed.append(worst <= tolerance)  # NaN fails
        if rounded is not None:
            own = _error(spec, actions, rounded)
            passed[-1] &= own <= TOLERANCES["fp16"]
            beside = f"from the same rounded weights: {own:.1e} (tolerance {TOLERANCES['fp16']:g}); "
        print(
            f"{name:<16} {'ok' if passed[-1] else 'FAILED'}: largest error {worst:.1e} "
            f"(tolerance {tolerance:g}), or {np.abs(actions - exact).max():.2g} in the checkpoint's units; "
            f"{beside}{yardsticks}"
        )
    if not passed:
        print("Only eager runs here, so nothing was compared.")
    return 0 if all(passed) else 1


def _error(spec: PolicySpec, actions: np.ndarray, exact: np.ndarray) -> float:
    """The largest, in normalised units."""
    scale = np.abs(spec.action.scale)
    # One float32 step is a large share of the range of a joint that barely moved, and no engine's fault.
    past_rounding = np.maximum(np.abs(actions - exact) - np.spacing(np.abs(exact)), 0)
    return float(np.max(past_rounding / np.where(scale == 0, 1, scale)))


def _with_default_arithmetic(
    model: DiffusionPolicy,
    spec: PolicySpec,
    observations: Sequence[Mapping[str, np.ndarray]],
    noise: np.ndarray,
    device: torch.device,
) -> np.ndarray:
    """The actions that a plain PyTorch program gets. Unlike `eager`, it lets cuDNN round to TF32."""
    import torch

    from dpa_ros.model.schedule import make_schedule

    def batch(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values[None], device=device)

    model, schedule, actions = copy.deepcopy(model).to(device), make_schedule(spec.sampler), []
    with torch.inference_mode():
        for observation, draws in zip(observations, noise, strict=True):
            inputs = {name: batch(values) for name, values in observation.items()}
            chunk = model(inputs, batch(draws), schedule)[0, spec.first_action :].cpu().numpy()
            actions.append(chunk + spec.action.origin(observation))
    return np.stack(actions)


def _observations(spec: PolicySpec, args: argparse.Namespace) -> tuple[Sequence[Mapping[str, np.ndarray]], str]:
    """And a task that goes with them."""
    if args.source is None:
        return [_observation(spec, seed) for seed in range(args.chunks)], _TASK
    from dpa_ros.replay.source import open_source, pick_samples

    source = open_source(args.source, spec, args.config)
    samples = pick_samples(source, args.chunks)
    print(f"Observations: {len(samples)} from the {source.kind}")
    return [sample.observation for sample in samples], samples[0].task or _TASK


def _observation(spec: PolicySpec, seed: int) -> dict[str, np.ndarray]:
    """Patches of colour, and values that drift slowly within their training range."""
    rng, observation = np.random.default_rng(seed), {}
    for item in spec.inputs:
        if isinstance(item, VectorInput):
            share = rng.uniform(0.1, 0.9, item.size) + rng.uniform(-0.01, 0.01, spec.input_shape(item))
            if item.low is None:
                observation[item.name] = (2 * share - 1 - item.offset) / np.where(item.scale, item.scale, 1)
            else:
                observation[item.name] = item.low + share * (np.array(item.high) - item.low)
        else:
            rows, columns = (np.arange(side) // _PATCH for side in item.size)
            colours = rng.integers(0, 256, (spec.steps_of(item), rows[-1] + 1, columns[-1] + 1, 3), np.uint8)
            observation[item.name] = colours[:, rows][:, :, columns]
    return observation
