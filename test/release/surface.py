"""Describes whichever dpa_ros is imported, from outside. record.py runs it on the release, the tests on today's."""

import argparse
import importlib
import json
import lzma
import runpy
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

PROGRAMS = {"dpa": "dpa_ros.cli.main", "unet_bench": "dpa_ros.cli.unet_bench"}
LAUNCH_FILES = ("policy.launch.py", "pusht_sim.launch.py")
# Command lines that write JSON, run in the folder of the release's files.
_BENCH = "unet_bench --checkpoint converted --engines eager --device cpu --evals 2 --baseline-seconds 0.2 --mode"
EVALUATION = "dpa eval converted --episodes 4 --seed 3 --max-steps 12 --engines eager --steps 2 3 --device cpu"
EVALUATION += " --workers 0 --batch-size 1"
BENCHMARKS = {mode: f"{_BENCH} {mode}" for mode in ("inference-eval", "latency-eval", "policy-eval")}
TRAINING = "dpa train demos.npz trained --updates 3 --batch-size 2 --seed 5 --device cpu --save-every 0"
CHECKPOINTS = ("pretrained_model", "converted", "model.ckpt")
CHECKPOINTS += tuple(f"0.2.0/{name}" for name in ("arm", "hand", "transformer", "steady", "lerobot"))
# These run in the folder 0.2.0.
STEADY_EVALUATION = EVALUATION.replace("converted", "steady")
IMPROVING = "dpa train ../demos.npz improved --improve steady --rounds 1 --starts 1 --updates 3 --batch-size 2"
IMPROVING += " --device cpu --save-every 0"
REPLAYS = {
    "arm_as_it_ran": "dpa replay arm arm_run",
    "arm_with_other_steps": "dpa replay arm arm_run --samplers ddim --steps 2 4",
    "hand_as_it_ran": "dpa replay hand hand_run",
}


def unpack(files, folder):
    shutil.copytree(files, folder, dirs_exist_ok=True)
    for packed in list(folder.rglob("*.xz")):
        with lzma.open(packed) as source, packed.with_suffix("").open("wb") as target:
            shutil.copyfileobj(source, target)
        packed.unlink()


def recorded(name):
    return json.loads(Path(name).read_text())


def as_json(content):
    return json.loads(json.dumps(content))


def run(command_line):
    program, *arguments = command_line.split()
    return importlib.import_module(PROGRAMS[program]).main(arguments)


def observation(spec):
    """The same values with any numpy, which a random generator does not promise."""
    frames = {item.name: np.uint8(127 + 127 * waves(*spec.input_shape(item))) for item in spec.cameras}
    return frames | {item.name: 9 + 9 * waves(*spec.input_shape(item)) for item in spec.vectors}


def waves(*shape):
    return np.sin(1.7 * np.arange(np.prod(shape))).reshape(shape).astype(np.float32)


def actions(policy):
    return policy.predict(observation(policy.spec), waves(*policy.spec.noise_shape)).tolist()


def commands():
    """By command: its positional arguments in order, and each flag."""
    found = {}
    for program in PROGRAMS:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
            parse.side_effect = StopIteration
            try:
                run(program)
            except StopIteration:
                found |= _describe(program, parse.call_args.args[0])
    return found


def _describe(name, parser):
    found = {name: {}}
    for place, action in enumerate(parser._get_positional_actions()):
        if action.nargs == argparse.PARSER:
            for command, subparser in action.choices.items():
                found |= _describe(f"{name} {command}", subparser)
        else:
            found[name][f"argument {place + 1}"] = _usage(action)
    found[name] |= {flag: _usage(action) for action in parser._actions for flag in action.option_strings}
    return found


def _usage(action):
    default = action.default if isinstance(action.default, (str, int, float)) else None
    usage = {"values": action.nargs, "required": action.required or None, "default": default}
    usage["choices"] = action.choices and dict.fromkeys(map(str, action.choices), True)
    return {key: value for key, value in usage.items() if value not in (None, argparse.SUPPRESS)}


def launch_arguments(folder):
    """By file: each argument's default."""
    found = {}
    for name in LAUNCH_FILES:
        arguments = runpy.run_path(f"{folder}/{name}")["generate_launch_description"]().get_launch_arguments()
        found[name] = {
            item.name: item.default_value and "".join(part.text for part in item.default_value) for item in arguments
        }
    return found


def lacking(released, today, tolerance=0.0, place=""):
    """What `today` has lost or changed of `released`, which is JSON. It may have more keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        return [
            fault
            for key, value in released.items()
            for fault in (
                lacking(value, today[key], tolerance, f"{place}/{key}") if key in today else [f"{place}/{key} is gone"]
            )
        ]
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return lacking(dict(enumerate(released)), dict(enumerate(today)), tolerance, place)
    if type(released) is type(today) is float and abs(released - today) <= tolerance * max(1, abs(released)):
        return []
    same = type(released) is type(today) and released == today
    return [] if same else [f"{place} was {released!r}, and is {today!r}"]
