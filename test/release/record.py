"""Has the newest release write its part of files/: PYTHONPATH=RELEASE_CHECKOUT python test/release/record.py PART...

Stored files are a promise, so `files` only adds what is missing. Version 0.1.0's lie at the top, and later ones' in a
folder each. `interfaces` and `launch` replace their lists, since a release has all that the one before it had.
They need rclpy and launch_ros.
"""

import json
import lzma
import os
import re
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import program
import surface

import dpa_ros

RELEASE = Path(dpa_ros.__file__).parents[1]
FILES = Path(__file__).resolve().parent / "files"
LISTS = ("commands.json", "nodes.json", "launch.json")
STEPS = "policy_preprocessor.json"
sys.path.append(str(RELEASE / "test"))


def save(name, content):
    # The innermost lists and tables take a line each.
    text = re.sub(r"[\[{]\n[^\[\]{}]*[\]}]", lambda match: " ".join(match[0].split()), json.dumps(content, indent=1))
    Path(name).write_text(text + "\n")


def repeating(tensor, period):
    """Its first values over and over, so that a network of full size packs into kilobytes."""
    return tensor.flatten()[np.arange(tensor.numel()) % period].reshape(tensor.shape)


def write_native(name, spec):
    from factories import random_model

    from dpa_ros.checkpoint.native import save_native

    model = random_model(spec)
    model.load_state_dict({name: repeating(value, 53) for name, value in model.state_dict().items()})
    if name == "steady":  # its actions are the output's bias, so no rounding can change an episode
        model.unet.output.weight.zero_()
        model.unet.output.bias.copy_(model.unet.output.bias.new_tensor([0.1, -0.3]))
    save_native(model, Path(name))


def write_checkpoints():
    """Between them they use every field that version 2 of the native format added."""
    import checkpoint_writers as writers
    from factories import small_pusht_spec, small_spec, vector
    from pose_world import PARTS, hand_spec
    from robots import arm_spec

    from dpa_ros.checkpoint import load_model
    from dpa_ros.checkpoint.fingerprint import fingerprint
    from dpa_ros.spec import ActionSpec, EncoderSpec, ImageInput, SamplerSpec, TransformerSpec, UnetSpec, VitSpec

    arm, hand = arm_spec(), hand_spec()
    camera, state = arm.inputs
    write_native("arm", replace(
        arm,
        inputs=(replace(camera, region=(1, 2, 28, 30)), state),
        action=replace(arm.action, scale=(0.05,) * 3, anchor="state", anchored=(0, 1)),
        encoders=(EncoderSpec(width=16, levels=3, keypoints=4, outputs=6),),
        sampler=replace(arm.sampler, ddim_offset=1, ddim_ends_clean=False),
    ))  # fmt: skip
    meaning = {"parts": tuple(PARTS), "reference": "absolute"}
    vit = VitSpec(16, 2, 2, 32, 8, 16, patch_bias=True, epsilon=1e-6, quick_gelu=True)
    write_native("hand", replace(
        hand,
        inputs=(replace(camera, steps=1), replace(hand.inputs[1], spacing=0.5, **meaning)),
        action=replace(hand.action, **meaning),
        encoders=(vit,),
        by_input=True,
        usual_rate=10.0,
    ))  # fmt: skip
    write_native("transformer", small_spec(
        inputs=(ImageInput("camera", (32, 48)), replace(vector("state", 3), reference="relative", relative_to="arm")),
        encoders=(EncoderSpec(width=16, levels=3, pooling="weighted", positions=6),),
        unet=None,
        transformer=TransformerSpec(16, 2, 2, memory_layers=1),
    ))  # fmt: skip
    pixels = ActionSpec((256.0,) * 2, (256.0,) * 2)
    unet, sampler = UnetSpec((16,), 3, time_size=16), SamplerSpec("ddim", 2, prediction="sample")
    write_native("steady", small_pusht_spec(action=pixels, unet=unet, sampler=sampler, usual_rate=10.0))

    wrist = "observation.images.wrist"
    model = writers.network({"observation.state": 2, wrist: (40, 64, 0)}, encoders=[EncoderSpec(keypoints=4)])
    weights = {
        key: value if key.endswith("pos_grid") else repeating(value, 53).half()
        for key, value in writers.lerobot_weights(model).items()
    }
    config, statistics = writers.lerobot_config(model.spec), writers.lerobot_statistics(model.spec)
    steps = surface.recorded(writers.write_lerobot(Path("lerobot"), config, weights, statistics) / STEPS)["steps"]
    crop = {"crop_params_dict": {wrist: [7, 30, 70, 90]}, "resize_size": [40, 64]}
    save(f"lerobot/{STEPS}", {"steps": [{"registry_name": "image_crop_resize_processor", "config": crop}, *steps]})
    Path("lerobot/model.yaml").write_text(f"version: 1\nimage_size:\n  {wrist}: [96, 128]\n")

    found = {}
    for name in surface.CHECKPOINTS:
        policy = dpa_ros.load_policy(f"../{name}", False, "cpu")
        found[name] = program.later_main(policy, surface.observation, surface.waves)
        found[name]["fingerprint"] = fingerprint(load_model(f"../{name}"))
    save("checkpoints.json", found)


def write_configs():
    shutil.copy(RELEASE / "config" / "two_skills.yaml", ".")
    assert surface.run("dpa init hand init_hand.yaml") == 0
    text = Path("init_hand.yaml").read_text().replace(f"{Path.cwd()}/", "")
    topics = iter(range(9))
    Path("init_hand.yaml").write_text(re.sub(r"(?m) topic:$", lambda _: f" topic: topic_{next(topics)}", text))


def write_recordings():
    """With a stop, a reset, committed and guided rows, and limits that bind."""
    from recordings import RecordedPoseWorld, RecordedWorld

    arm, hand = (dpa_ros.load_policy(name, False, "cpu", "ddpm", 3, 7) for name in ("arm", "hand"))
    world = RecordedWorld(Path("runs"), arm, replan_steps=4, max_speed=0.2).run(1.2).stop_and_resume().run(0.8)
    world.loop.reset()
    world.run(1).close().rename("arm_run")
    far = {"poses.hand.max_first_move": 9, "poses.hand.max_first_turn": 9, "max_first_move": 9}
    RecordedPoseWorld(Path("runs"), hand, replan_steps=3, **far).run(1.5).close().rename("hand_run")
    for name, command in surface.REPLAYS.items():
        assert surface.run(f"{command} --json {name}.json") == 0


def write_training():
    from dpa_ros.pusht.train.learner import Learner

    def update(learner, *arguments, real=Learner.update):
        signal.raise_signal(signal.SIGINT)
        real(learner, *arguments)

    def state(learner, real=Learner.state):
        return {name: repeating(value, 7) for name, value in real(learner).items()}

    with mock.patch.multiple(Learner, update=update, state=state):
        assert surface.run(surface.IMPROVING) == 130
    shutil.rmtree("improved")


def write_results():
    from dpa_ros.pusht.evaluate.journal import Journal

    assert surface.run(f"{surface.STEADY_EVALUATION} --json evaluation.json --csv evaluation.csv") == 0
    for mode, command in surface.BENCHMARKS.items():
        assert surface.run(f"{command.replace('converted', 'steady')} --json {mode}.json") == 0

    def add(journal, *arguments, real=Journal.add):
        real(journal, *arguments)
        if journal.path.read_text().count("\n") == 5:
            raise KeyboardInterrupt

    with mock.patch.object(Journal, "add", add):
        assert surface.run(surface.STEADY_EVALUATION) == 130


def write_nodes():
    import nodes

    found = {}
    for name, command in nodes.NODES.items():
        with nodes.started(command) as probe:
            parameters = probe.parameters()
            probe.wait(lambda: False, 2)  # for discovery
            found[name] = {"parameters": parameters, **probe.graph()}
    save("nodes.json", found)


def record(parts):
    os.environ.update(DPA_CACHE="cache", ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST")
    with tempfile.TemporaryDirectory() as folder:
        surface.unpack(FILES, Path(folder))
        if "files" in parts:
            shutil.rmtree(own := Path(folder, dpa_ros.__version__), ignore_errors=True)
            own.mkdir()
            os.chdir(own)
            for write in (write_checkpoints, write_configs, write_recordings, write_training, write_results):
                write()
        os.chdir(folder)
        if "interfaces" in parts:
            save("commands.json", surface.commands())
            write_nodes()
        if "launch" in parts:
            save("launch.json", surface.launch_arguments(RELEASE / "launch"))
        for path in filter(Path.is_file, Path().rglob("*")):
            packed = path.suffix in (".safetensors", ".ckpt", ".mcap")
            target = FILES / f"{path}{'.xz' * packed}"
            if not target.exists() or path.name in LISTS:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(lzma.compress(path.read_bytes(), preset=1) if packed else path.read_bytes())


if __name__ == "__main__":
    record(sys.argv[1:])
