"""`load_policy` and `Policy`: a spec, a model and an engine behind `predict()`."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dpa_ros.checkpoint import load_checkpoint
from dpa_ros.checkpoint.fingerprint import fingerprint
from dpa_ros.checkpoint.pitfalls import warn_of_sampler
from dpa_ros.engine.cpu.engine import CpuEngine
from dpa_ros.engine.cuda.engine import GraphEngine
from dpa_ros.engine.select import INT8_ENGINES, device_for, fastest_engine, make_engine
from dpa_ros.errors import InputError
from dpa_ros.model.diffusion_policy import DiffusionPolicy
from dpa_ros.model.guide import make_guide
from dpa_ros.model.schedule import make_schedule
from dpa_ros.spec import PRECISIONS, ImageInput, Provenance, VectorInput

MAX_THREADS = 256

logger = logging.getLogger(__name__)


def load_policy(
    source: str | os.PathLike[str] = "pusht",
    accelerated: bool = True,
    device: str = "auto",
    sampler: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    *,
    engine: str | None = None,
    threads: int | None = None,
    precision: str = "fp16",
    task: str | None = None,
) -> Policy:
    """Loads a checkpoint and readies an engine for it.

    Args:
        source: A name (`pusht` is the bundled policy), a path, or `hf://owner/name` on the hub.
        accelerated: Take the fastest engine that can run here; if false, `eager`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        sampler: `ddpm`, `ddim` or `dpm++`, or for flow matching `euler` or `rk4`; None keeps the checkpoint's.
        steps: Denoising steps per chunk; None keeps the checkpoint's.
        seed: Seeds the noise; None takes a fresh seed.
        engine: Insist on this engine, and raise if it cannot run.
        task: The instruction, for a policy that takes one. `Policy.task` changes it.
        threads: How many threads the `cpu` engine uses; None takes as many as PyTorch does.
        precision: `fp16`, or `int8` for the UNet's large layers, which halves the bytes that a step reads.
    """
    is_on_cpu = device_for(engine, str(device)).type == "cpu"
    model, _, weights_path = load_checkpoint(source, mapped=True)
    check_task(model, task)
    policy = Policy(
        model,
        accelerated,
        device,
        sampler,
        steps,
        seed,
        engine=engine,
        threads=threads,
        precision=precision,
        task=task,
    )
    policy._provenance = replace(policy._provenance, weights=str(weights_path.resolve()))
    # Every other engine has copied all that it needs. This one goes on reading the model, and a mapped file may change.
    if is_on_cpu and policy.engine_name == "eager" and weights_path.suffix == ".safetensors":
        for weight in model.parameters():
            weight.data = weight.clone()
    return policy


class MissingTaskError(InputError):
    """For a caller that takes the task under another name."""


def check_task(model: DiffusionPolicy | Policy, task: str | None, *, is_needed: bool = True) -> None:
    if task and not model.spec.text:
        raise InputError("this policy takes no task, since it was trained without language; leave the task out")
    if task is None and model.spec.text and is_needed:
        raise MissingTaskError(
            "this policy needs a task: the instruction, in the words of its training data. Give it as the parameter "
            "`task`, or as --task to a command"
        )
    if task and (encoder := model._text if isinstance(model, Policy) else model.text):
        encoder.uncut_tokens(task)


class _Task(NamedTuple):
    text: str | None
    inputs: dict[str, np.ndarray]  # what the engine is given for it


class Policy:
    """Turns observations into action chunks. Use it from one thread at a time."""

    def __init__(
        self,
        model: DiffusionPolicy,
        accelerated: bool = True,
        device: str = "auto",
        sampler: str | None = None,
        steps: int | None = None,
        seed: int | None = None,
        *,
        engine: str | None = None,
        threads: int | None = None,
        precision: str = "fp16",
        task: str | None = None,
    ) -> None:
        steps, threads = _plain(steps), _plain(threads)
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
            raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
        if precision not in PRECISIONS:
            raise InputError(f"precision {precision!r} is unknown; use {' or '.join(PRECISIONS)}")
        chosen = model.spec.sampler.chosen(sampler, steps)
        self.spec = replace(model.spec, sampler=chosen)
        warn_of_sampler(model, chosen)
        self._text, self._task = model.text, _Task(None, {})
        self.task = task
        self._last_noise: np.ndarray | None = None  # of the last `predict`
        self._seed = seed
        self.reset()

        schedule, target = make_schedule(chosen), device_for(engine, str(device))
        self._schedule, identity = schedule, fingerprint(model)
        model = model.without_text()
        if engine is not None:
            self._engine, reason = make_engine(engine, model, schedule, target, threads, precision), ""
        elif accelerated:
            self._engine, reason = fastest_engine(model, schedule, target, threads, precision)
        else:
            self._engine, reason = make_engine("eager", model, schedule, target), "accelerated is false"
        level = logging.WARNING if reason and accelerated else logging.INFO
        is_int8 = precision == "int8" and self.engine_name in INT8_ENGINES
        details = (" in int8" if is_int8 else "") + (f" ({reason})" if reason else "")
        logger.log(level, "Running the %s engine%s", self.engine_name, details)
        if precision == "int8" and not is_int8:
            logger.warning(
                "%s has no int8, so it runs with floating-point weights, as it does for fp16", self.engine_name
            )
        self._provenance = Provenance(
            weights="",
            fingerprint=identity,
            engine=self.engine_name,
            precision="int8" if is_int8 else "fp16",
            device=str(target),
            threads=threads if threads and self.engine_name == "cpu" else torch.get_num_threads(),
            sampler=chosen.kind,
            steps=chosen.steps,
        )

    @property
    def engine_name(self) -> str:
        return self._engine.name

    @property
    def task(self) -> str | None:
        """The instruction, if `spec.text` says that it takes one. Setting another encodes it, for every later chunk."""
        return self._task.text

    @task.setter
    def task(self, task: str | None) -> None:
        check_task(self, task, is_needed=self.task is not None)
        if self._text and task is not None and task != self.task:
            self._task = _Task(task, self._text.as_input(task, self.spec.obs_steps))

    def reset(self, seed: int | None = None) -> None:
        """Restarts the noise from `seed`, or from the seed that the policy was loaded with."""
        seed = self._seed if seed is None else seed
        try:
            self._random = np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise InputError(f"the seed must be a whole number from 0 up, not {seed!r}") from None

    def predict(
        self,
        observation: Mapping[str, np.ndarray],
        noise: np.ndarray | None = None,
        committed: np.ndarray | None = None,
        *,
        guide: np.ndarray | None = None,
        whole_horizon: bool = False,
    ) -> np.ndarray:
        """Returns a new float32 array (action_steps, action_dim), in the checkpoint's units.

        Args:
            observation: Each input by name, oldest first: uint8 RGB (steps, H, W, 3) or floats (steps, n).
            noise: `spec.noise_shape`: the starting sample, then each of the sampler's draws. None draws it.
            committed: (n, action_dim) leading actions that the robot is bound to. They come back unchanged.
            guide: (m, action_dim) the old chunk's actions after the committed ones. The new ones part from them gently.
            whole_horizon: Return `spec.future_steps` rows, to the end of the horizon.
        """
        spec, task = self.spec, self._task
        check_task(self, task.text)
        inputs = {item.name: self._checked_input(item, observation) for item in spec.inputs} | task.inputs
        committed, guide = self._checked_actions("committed", committed), self._checked_actions("guide", guide)
        if (count := len(committed) + len(guide)) > spec.future_steps:
            subject = "committed and guide have" if len(guide) else "committed has"
            raise InputError(f"{subject} {count} actions, but the horizon holds {spec.future_steps}")
        offsets, guided = committed, guide
        if spec.action.anchored:
            origin = spec.action.origin(inputs)
            offsets, guided = committed - origin, guide - origin
        held = spec.action.normalise(offsets).astype(np.float32) if len(offsets) else offsets
        pull = make_guide(spec, self._schedule, len(held), spec.action.normalise(guided)) if len(guided) else None
        if noise is None:
            noise = self._random.standard_normal(spec.noise_shape, dtype=np.float32)
        else:
            noise = _checked_floats("noise", noise, spec.noise_shape)
        self._last_noise = noise

        actions = self._engine.run(inputs, noise, held, pull)[spec.first_action :]
        if spec.action.anchored:
            actions += origin
        if len(held):
            actions[: len(held)] = committed  # exactly, not through normalising and back
        return actions if whole_horizon else actions[: spec.action_steps]

    def _encode_ahead(self, camera: str, step: int, picture: np.ndarray) -> None:
        """Saves the next `predict` some time if it has that picture at that step, and changes none of its bits."""
        if isinstance(self._engine, CpuEngine | GraphEngine):
            self._engine.encode_ahead(camera, step, picture)

    def _checked_actions(self, name: str, actions: np.ndarray | None) -> np.ndarray:
        if actions is None or not (actions := _array(name, actions)).size:
            return np.empty((0, self.spec.action_dim), np.float32)
        return _checked_floats(name, actions, (len(actions) if actions.ndim > 1 else 1, self.spec.action_dim))

    def _checked_input(self, item: ImageInput | VectorInput, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        if item.name not in observation:
            needed = [entry.name for entry in self.spec.inputs]
            raise InputError(f"the observation lacks {item.name!r}: it has {list(observation)} and needs {needed}")
        shape = self.spec.input_shape(item)
        if isinstance(item, VectorInput):
            return _checked_floats(f"input {item.name!r}", observation[item.name], shape)
        frames = _array(f"input {item.name!r}", observation[item.name])
        if frames.dtype != np.uint8 or frames.shape != shape:
            raise InputError(
                f"input {item.name!r} is {frames.dtype} {frames.shape}; pass uint8 RGB frames {shape}, "
                "that is (observation steps, height, width, 3)"
            )
        return frames


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.integer) else number


def _array(name: str, values: np.ndarray) -> np.ndarray:
    try:
        return np.ascontiguousarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of different shapes; pass one array") from None


def _checked_floats(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.ascontiguousarray(values, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers with shape {shape}") from None
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}; pass {shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity; pass finite values")
    return array
