"""Damages small checkpoints of every family. Each must load, or raise `InputError`.

`python test/fuzz_checkpoints.py SECONDS [FIRST_SEED]` goes on for longer than the tests do, and prints what it finds.
"""

import collections
import io
import json
import logging
import math
import pickle
import pickletools
import random
import struct
import sys
import tempfile
import time
import traceback
import zipfile
from contextlib import suppress
from pathlib import Path

import checkpoint_writers as write
import torch
from dit_writer import Dit
from family_writers import robomimic_payload, transformer_policy, transformer_weights, write_robomimic
from umi_writer import write_umi

from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import save_native
from dpa_ros.errors import InputError
from dpa_ros.spec import EncoderSpec, TransformerSpec, UnetSpec

ODD_VALUES = (
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        3,
        7,
        64,
        4096,
        8192,
        10**9,
        10**400,
        0.0,
        0.5,
        -1e38,
        1e-300,
        math.nan,
        math.inf,
    ),
    *("", "x", "${a}", "\ud800", "../x", [], [[]], [0], [1, 2], [-1, 5], [None], ["x"], [4096] * 3, {}, {"x": 1}),
)
FAMILIES = ("notebook", "stanford", "transformer", "robomimic", "umi", "lerobot", "lerobot-early", "native")
WITH_CAMERAS = ("stanford-camera", "robomimic-camera", "lerobot-camera", "dit")
_SCALARS = ("BININT", "BININT1", "BININT2", "BINFLOAT", "BINUNICODE", "NONE", "NEWTRUE", "NEWFALSE")


def write_sample(family, folder):
    """Returns what to load."""
    kind, _, variant = family.partition("-")
    path, encoders = folder / "model.ckpt", [EncoderSpec(keypoints=32)] * (variant == "camera")
    camera = {"observation.image": (40, 40, 0)} if encoders else {}
    if kind == "dit":
        written = Dit(folder)
        written.clip.rename(written.folder / written.clip.name)
        return written.folder
    if kind == "umi":
        return write_umi(path)
    if kind == "notebook":
        torch.save(write.notebook_weights(write.network({"obs": 5})), path)
        return path
    if kind == "stanford":
        model = write.network({"obs": 3} | camera, encoders=encoders)
        return write.write_stanford(
            path, write.stanford_policy(model.spec), model=_small(write.stanford_weights(model))
        )
    if kind == "robomimic":
        payload = robomimic_payload(write.network({"obs": 3} | camera, 3, encoders, UnetSpec((8,))))
        _small(payload["model"]["ema"])
        payload["obs_normalization_stats"] = {"obs": {"offset": [[0.0] * 3], "scale": [[2.0] * 3]}}
        crop = {
            "obs_randomizer_class": "CropRandomizer",
            "obs_randomizer_kwargs": {"crop_height": 35, "crop_width": 36},
        }
        payload["config"]["observation"]["encoder"]["rgb"] |= crop
        return write_robomimic(path, payload)
    if kind == "lerobot":
        model = write.network({"observation.state": 3} | camera | {"observation.environment_state": 2}, 2, encoders)
        parts = write.lerobot_config(model.spec), write.lerobot_weights(model), write.lerobot_statistics(model.spec)
        write.write_lerobot(folder, *parts, "early" if variant == "early" else "current")
        if variant != "early":
            _add_steps(folder)
        return folder
    model = write.network({"obs": 3}, unet=None, transformer=TransformerSpec(8, 1, 2))
    if kind == "native":
        save_native(model, folder)
        return folder
    return write.write_stanford(path, transformer_policy(model.spec), model=transformer_weights(model))


def _small(weights):
    """Large tensors share one storage, so that the file is quick to write again."""
    pool = max(weights.values(), key=lambda tensor: tensor.numel()).flatten()
    weights |= {key: pool[: each.numel()].view(each.shape) for key, each in weights.items() if each.numel() > 9999}
    return weights


def _add_steps(folder):
    added = {
        "relative_actions": {"enabled": True, "exclude_joints": ["b"], "action_names": ["a", "b"]},
        "image_crop_resize": {"crop_params_dict": {"observation.image": [1, 2, 30, 30]}, "resize_size": [40, 40]},
    }
    for name, steps in (("pre", added), ("post", {"absolute_actions": {"enabled": True}})):
        pipeline = json.loads((path := folder / f"policy_{name}processor.json").read_text())
        pipeline["steps"][1:1] = [{"registry_name": f"{key}_processor", "config": steps[key]} for key in steps]
        path.write_text(json.dumps(pipeline))


def _damaged_bytes(data, rng):
    """Near either end, where the formats keep their structure."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 4])):
        place = rng.randrange(min(len(data), rng.choice([200, 5000, 50_000]))) * rng.choice([1, -1])
        data[place] = rng.choice([0, 255, rng.randrange(256), data[place] ^ 1 << rng.randrange(8)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def _damaged_json(text, rng):
    places, root = [], json.loads(text)
    pending = [root]
    for node in pending:
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            pending += [node[key]] if isinstance(node[key], (dict, list)) else []
    node, key = rng.choice(places)
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return json.dumps(root)


def _damaged_pickle(data, rng):
    """One value becomes another, in a pickle that is still whole. Most are in tensors' headers, so ends count more."""
    operations = list(pickletools.genops(data))
    scalars = [index for index, (code, _, _) in enumerate(operations) if code.name in _SCALARS]
    texts = [index for index in scalars if str(operations[index][1]).startswith('{"')]
    index = rng.choice(rng.choice([scalars, scalars[:200], texts or scalars[:400], scalars[-80:]]))
    _, old, start = operations[index]
    value = _damaged_json(old, rng) if index in texts else rng.choice(ODD_VALUES)
    return data[:start] + pickletools.optimize(pickle.dumps(value, 2))[2:-1] + data[operations[index + 1][2] :]


def _damaged_file(name, data, rng):
    if rng.random() < 0.2:
        return _damaged_bytes(data, rng)
    if name.endswith(".json"):
        return _damaged_json(data, rng).encode()
    if name.endswith(".safetensors"):
        end = 8 + struct.unpack("<Q", data[:8])[0]
        if rng.random() < 0.5:
            return data[:end] + _damaged_bytes(data[end:], rng)
        header = _damaged_json(data[8:end], rng).encode()
        return struct.pack("<Q", len(header)) + header + data[end:]
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        damage = rng.choice([_damaged_pickle] * 3 + [_damaged_bytes])
        for entry in old.namelist():
            new.writestr(entry, damage(old.read(entry), rng) if entry.endswith("data.pkl") else old.read(entry))
    return result.getvalue()


def load_damaged(source, seed):
    """Damages one file, loads, and mends the file again. Returns whether it loaded."""
    rng = random.Random(seed)
    files = sorted(file for file in source.rglob("*.*") if file.suffix != ".txt") if source.is_dir() else [source]
    (path,) = rng.choices(
        files, [1 if file.suffix == ".json" else min(0.3, 1e6 / file.stat().st_size) for file in files]
    )
    whole = path.read_bytes()
    path.write_bytes(_damaged_file(path.name, whole, rng))
    try:
        with suppress(InputError):
            load_model(source)
            return True
        return False
    finally:
        path.write_bytes(whole)


def main(seconds, seed=0):
    logging.disable()
    outcomes, spent = collections.Counter(), dict.fromkeys(FAMILIES + WITH_CAMERAS, 0.0)
    with tempfile.TemporaryDirectory() as root:
        sources = {family: write_sample(family, Path(tempfile.mkdtemp(dir=root))) for family in spent}
        while sum(spent.values()) < seconds:
            family, start, seed = min(spent, key=spent.get), time.process_time(), seed + 1
            try:
                outcome = "loaded" if load_damaged(sources[family], seed) else "refused"
            except Exception as error:
                ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "/dpa_ros/" in frame.filename]
                outcome = f"{type(error).__name__} at {[f'{Path(f.filename).name}:{f.lineno}' for f in ours[-2:]]}"
                if outcome not in outcomes:
                    print(family, seed, outcome, ascii(error)[:200], flush=True)
            outcomes[outcome] += 1
            spent[family] += (taken := time.process_time() - start)
            if taken > 3:
                print(family, seed, f"took {taken:.1f} s", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
