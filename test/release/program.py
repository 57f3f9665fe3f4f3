"""A user's program, written against versions 0.1.0 and 0.2.0. Never edit it to make a test pass."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

import dpa_ros
from dpa_ros import Policy, load_policy
from dpa_ros.errors import DeviceError, DpaError, EngineBrokenError, EngineUnavailableError, InputError

STATISTICS = "scale offset low high size"
FIELDS = {
    "spec": "obs_steps horizon action_steps first_action inpaint action_dim step_features conditioning_size channels "
    "noise_shape future_steps",
    "camera": "name size encoder scale offset resize antialias crop shape resized_size cropped_size crop_origin",
    "vector": f"name shape {STATISTICS}",
    "action": STATISTICS,
    "encoder": "depth width norm keypoints channels features",
    "unet": "widths kernel_size groups time_size film_scale",
    "sampler": "kind steps train_steps prediction beta_schedule beta_start beta_end clip draws",
}


def describe(spec):
    def read(kind, part):
        return {name: getattr(part, name) for name in FIELDS[kind].split()}

    return read("spec", spec) | {
        "inputs": [[item.name, spec.feature_size(item)] for item in spec.inputs],
        "cameras": [read("camera", item) for item in spec.cameras],
        "vectors": [read("vector", item) for item in spec.vectors],
        "encoders": [read("encoder", item) for item in spec.encoders],
        "action": read("action", spec.action),
        "normalised": spec.action.normalise(np.ones(spec.action_dim)).tolist(),
        "unet": read("unet", spec.unet),
        "sampler": read("sampler", spec.sampler),
    }


def raised(call):
    try:
        call()
    except DpaError as error:
        kinds = (InputError, EngineUnavailableError, DeviceError, ValueError, RuntimeError)
        return [kind.__name__ for kind in kinds if isinstance(error, kind)]


def main(checkpoint, observe):
    """Returns everything that it saw."""
    policy = load_policy(checkpoint, False, "cpu", "ddpm", 4, 7)
    by_name = load_policy(
        source=Path(checkpoint),
        accelerated=True,
        device="cpu",
        sampler="dpm++",
        steps=3,
        seed=7,
        engine="eager",
        threads=1,
    )
    spec, observation = policy.spec, observe(policy.spec)
    noise = np.full(spec.noise_shape, 0.25, np.float32)
    first, second = policy.predict(observation), policy.predict(observation)
    policy.reset()
    again = policy.predict(observation)
    policy.reset(8)
    reseeded = policy.predict(observation)
    policy.reset(seed=8)
    committed = first[:2]
    chunks = {
        "first": first,
        "second": second,
        "again": again,
        "reseeded": reseeded,
        "by name": by_name.predict(observation),
        "given noise": policy.predict(observation, noise),
        "committed": policy.predict(observation, noise, committed),
        "whole": policy.predict(observation=observation, noise=noise, committed=committed, whole_horizon=True),
    }
    fault = DeviceError("lost", needs_restart=True)
    return {
        "is a policy": isinstance(policy, Policy),
        "has a version": isinstance(dpa_ros.__version__, str),
        "engines": [policy.engine_name, by_name.engine_name],
        "spec": describe(spec),
        "default inputs": {item.name: item.shape for item in load_policy(accelerated=False).spec.inputs},
        "chunks": {name: {"dtype": chunk.dtype.name, "rows": chunk.tolist()} for name, chunk in chunks.items()},
        "errors": {
            "no checkpoint": raised(lambda: load_policy("./absent")),
            "no input": raised(lambda: policy.predict({})),
            "wrong device": raised(lambda: load_policy(checkpoint, device="cpu", engine="cuda-graph")),
            "device": [fault.needs_restart, str(fault), isinstance(fault, DpaError), isinstance(fault, RuntimeError)],
        },
    }


def later_main(policy, observe, waves):
    """What version 0.2.0 added."""
    spec, observation = policy.spec, observe(policy.spec)
    noise = waves(*spec.noise_shape)
    first = policy.predict(observation, noise, whole_horizon=True)
    shorter = replace(spec, action_steps=2, sampler=replace(spec.sampler, kind="ddpm", steps=2))
    return {
        "spec": asdict(spec),
        "sizes": [spec.feature_shape, [[spec.steps_of(item), spec.input_shape(item)] for item in spec.inputs]],
        "regions": [[item.region_origin, item.region_size] for item in spec.cameras],
        "denoiser": asdict(spec.denoiser),
        "origin": spec.action.origin(observation).tolist(),
        "replaced": [shorter.action_steps, shorter.noise_shape, shorter == spec, len({spec, replace(spec)})],
        "refused": raised(lambda: replace(spec, horizon=0)),
        "no such precision": raised(lambda: load_policy(precision="int4")),
        "broken is unavailable": issubclass(EngineBrokenError, EngineUnavailableError),
        "chunks": {
            "first": first.tolist(),
            "guided": policy.predict(observation, -noise, first[:2], guide=first[2:5]).tolist(),
        },
    }
