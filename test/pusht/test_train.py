"""`dpa train`: reading demonstrations, batches, learning, and going on after an interruption."""

import logging
import os
import shutil
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dpa_ros import load_policy
from dpa_ros.cli.main import main
from dpa_ros.errors import DpaError, InputError
from dpa_ros.policy import Policy
from dpa_ros.pusht.sim.drawing import draw_image
from dpa_ros.pusht.sim.pusht import PushT
from dpa_ros.pusht.train import loop, recipe
from dpa_ros.pusht.train.batches import Batches
from dpa_ros.pusht.train.demos import Demos, load_demos
from dpa_ros.pusht.train.learner import Graphed, Learner
from dpa_ros.pusht.train.loop import train
from dpa_ros.pusht.train.recipe import TrainSettings, pusht_spec
from dpa_ros.spec import EncoderSpec, UnetSpec

CPU = torch.device("cpu")
BRIEF = TrainSettings(updates=3, batch_size=2)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def arrays():
    """Two episodes, in which the pusher heads for one point."""
    states = []
    for seed in (0, 1):
        world = PushT(seed)
        for _ in range(12):
            states.append(world.state)
            world.step([100, 300])
    return {"state": np.float32(states), "action": np.float32([[100, 300]] * 24), "episode_ends": np.array([12, 24])}


@pytest.fixture
def data(tmp_path, arrays):
    np.savez(tmp_path / "demos.npz", **arrays)
    return tmp_path / "demos.npz"


def tiny_spec(demos):
    spec = pusht_spec(demos)
    camera = replace(spec.cameras[0], crop=(16, 16))
    encoders, unet = (EncoderSpec(width=16, keypoints=4),), UnetSpec((32,), 3, time_size=16)
    return replace(spec, inputs=(camera, *spec.vectors), encoders=encoders, unet=unet, horizon=4, action_steps=2)


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(loop, "pusht_spec", tiny_spec)


def stopped():
    event = threading.Event()
    event.set()
    return event


def test_the_command_writes_a_policy_like_the_bundled_one(data, tmp_path, capsys):
    out = tmp_path / "runs" / "policy"
    assert main(["train", str(data), str(out), "--updates", "1", "--batch-size", "2", "--device", "cpu"]) == 0
    assert "100%" in capsys.readouterr().err
    assert list(out.parent.iterdir()) == [out]
    assert sum(path.stat().st_size for path in out.iterdir()) <= 15 * 2**20
    spec = load_policy(out, accelerated=False).spec
    assert [item.name for item in spec.inputs] == ["image", "agent_pos"]
    assert (spec.sampler.kind, spec.sampler.steps) == ("ddim", 10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("prediction", ["v_prediction", "epsilon"])
def test_the_average_learns_the_demonstrated_action(data, monkeypatch, device, prediction):
    monkeypatch.setattr(recipe, "learning_rate", lambda _, progress: 5e-3 * (1 - progress))
    monkeypatch.setattr(recipe, "BETAS", (0.8, 0.99))
    demos, device = load_demos(data), torch.device(device)
    spec = tiny_spec(demos)
    spec = replace(spec, sampler=replace(spec.sampler, prediction=prediction))
    learner = Learner(spec, Batches(demos, spec, 16, 0, device), 0, device)
    for update in range(100):
        learner.update(update, update / 100)
    policy = Policy(learner.average.cpu(), accelerated=False, device="cpu", seed=0)
    observation = {"image": demos.frames()[:2], "agent_pos": demos.state[:2, :2]}
    errors = np.abs(np.array([policy.predict(observation) for _ in range(5)]) - [100, 300])
    assert np.median(errors) < 25


def test_a_batch_holds_shifted_frames_with_their_positions_and_actions(data):
    demos = load_demos(data)
    demos = replace(demos, action=np.float32(np.arange(48).reshape(24, 2)))  # an action tells its step
    spec, frames, shifts = pusht_spec(demos), demos.frames(), set()
    batches = Batches(demos, spec, 12, 0, CPU)
    batches.draw(0)
    observation, actions = batches.gather()
    for images, positions, chunk in zip(*observation.values(), actions, strict=True):
        steps = np.rint((256 * chunk[:2, 0].numpy() + 256) / 2).astype(int)
        np.testing.assert_array_equal(positions, demos.state[steps, :2])
        seen = images[:, 6:90, 6:90].numpy()
        found = {(y, x) for y, x in np.ndindex(13, 13) if np.array_equal(seen, frames[steps, y : y + 84, x : x + 84])}
        assert found
        shifts |= found
    assert len(shifts) > 6


def test_workers_draw_the_same_frames(arrays):
    steps = np.arange(16_500) % 23  # enough for two workers
    recorded, drawn = np.zeros((3, 96, 96, 3), np.uint8), [draw_image(state) for state in arrays["state"]]
    before = os.times().children_user
    frames = Demos(arrays["state"][steps], arrays["action"][steps], np.array([len(steps)]), recorded).frames()
    assert os.times().children_user > before
    assert all(map(np.array_equal, frames, [*recorded, *(drawn[step] for step in steps[3:])]))
    assert len(frames) == len(steps)


def test_a_resumed_training_ends_with_the_weights_of_an_unbroken_one(data, tmp_path, tiny):
    demos = load_demos(data)
    train(demos, tmp_path / "whole", BRIEF, CPU)
    for updates in (1, 2):
        outcome = train(demos, tmp_path / "parts", BRIEF, CPU, stop=stopped())
        assert (outcome.finished, outcome.updates) == (False, updates)
    early = load_file(tmp_path / "parts" / "weights.safetensors")
    assert train(demos, tmp_path / "parts", BRIEF, CPU).finished
    whole, parts = (load_file(tmp_path / name / "weights.safetensors") for name in ("whole", "parts"))
    assert all(torch.equal(whole[name], parts[name]) for name in whole)
    assert not all(torch.equal(whole[name], early[name]) for name in whole)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_same_command_goes_on(data, tmp_path, tiny, monkeypatch, caplog, number):
    update = Learner.update

    def interrupted(self, index, progress):
        if index == 1:
            os.kill(os.getpid(), number)
        update(self, index, progress)

    monkeypatch.setattr(Learner, "update", interrupted)
    command = ["train", str(data), str(tmp_path / "out"), "--updates", "3", "--batch-size", "2", "--device", "cpu"]
    assert main(command) == 130
    assert main(command) == 0
    assert "Resuming after 2 updates" in caplog.text


def test_nothing_is_overwritten_or_mixed_unasked(data, tmp_path, tiny):
    demos, out = load_demos(data), tmp_path / "out"
    train(demos, out, BRIEF, CPU, stop=stopped())
    with pytest.raises(InputError, match="with seed 0, not 1"):
        train(demos, out, replace(BRIEF, seed=1), CPU)
    with pytest.raises(InputError, match="with data"):
        train(replace(demos, action=demos.action + 1), out, BRIEF, CPU)
    (tmp_path / "out.resume.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot resume"):
        train(demos, out, BRIEF, CPU)
    assert train(demos, out, BRIEF, CPU, overwrite=True).updates == 3
    with pytest.raises(InputError, match="--overwrite"):
        train(demos, out, BRIEF, CPU)


def test_a_place_that_cannot_be_written_is_refused_before_the_data_is_prepared(data, monkeypatch):
    monkeypatch.setattr(Demos, "with_mirror_images", lambda *_: pytest.fail("the data was prepared"))
    with pytest.raises(InputError, match="is not a folder"):
        train(load_demos(data), data / "policy", BRIEF, CPU)


def test_a_loss_that_diverges_leaves_the_last_save(data, tmp_path, tiny, monkeypatch):
    demos, out = load_demos(data), tmp_path / "out"
    train(demos, out, BRIEF, CPU, stop=stopped())
    saved = (out / "weights.safetensors").read_bytes()
    monkeypatch.setattr(Learner, "take_loss", lambda _: float("nan"))
    with pytest.raises(DpaError, match="loss became nan"):
        train(demos, out, BRIEF, CPU)
    assert (out / "weights.safetensors").read_bytes() == saved


def test_the_schedule_is_fitted_to_the_minutes(data, tmp_path, tiny):
    settings = TrainSettings(minutes=2)
    assert [settings.progress(10**9, seconds) for seconds in (0, 60, 500)] == [0, 0.5, 1]
    rates = [recipe.learning_rate(*point) for point in [(149, 0), (300, 0), (9000, 0.5), (18000, 1)]]
    assert rates == pytest.approx([5e-4, 1e-3, 5e-4, 0])
    outcome = train(load_demos(data), tmp_path / "out", TrainSettings(minutes=1e-9, batch_size=2), CPU)
    assert (outcome.finished, outcome.updates) == (True, 1)


@pytest.mark.parametrize("bad", [{"updates": 0}, {"minutes": float("nan")}, {"batch_size": 10**6}, {"seed": -1}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(InputError, match="must be"):
        TrainSettings(**bad)


@pytest.mark.parametrize("given", ["pusht.zip", "unpacked", "unpacked/pusht/replay.zarr"])
def test_reads_the_published_layout_and_uses_its_pictures(tmp_path, arrays, given):
    zarr = pytest.importorskip("zarr")
    images = np.random.default_rng(0).integers(0, 256, (24, 96, 96, 3))
    store = tmp_path / "unpacked" / "pusht" / "replay.zarr"
    version = {} if zarr.__version__.startswith("2") else {"zarr_format": 2}
    for name, values in (arrays | {"img": np.float32(images)}).items():
        path = f"{'meta' if name == 'episode_ends' else 'data'}/{name}"
        zarr.open_array(str(store), mode="w", path=path, shape=values.shape, dtype=values.dtype, **version)[:] = values
    shutil.make_archive(tmp_path / "pusht", "zip", tmp_path / "unpacked")
    demos = load_demos(tmp_path / given).with_mirror_images()
    np.testing.assert_array_equal(demos.state[:24], arrays["state"])
    assert demos.episode_ends.tolist() == [12, 24, 36, 48]
    np.testing.assert_array_equal(demos.frames(), [*images, *map(draw_image, demos.state[24:])])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": None}, "no array 'action'"),
        ({"state": np.ones((24, 2))}, r"shape \(steps, 5\)"),
        ({"action": np.full((23, 2), 9)}, "24 states and 23 actions"),
        ({"action": np.full((24, 2), np.nan)}, "NaN"),
        ({"action": np.full((24, 2), 0.5)}, "must be pixels"),
        ({"action": np.tile([9, -9], (24, 1))}, "50% of action is off the field"),
        ({"state": np.full((24, 5), 90)}, "in radians"),
        ({"episode_ends": np.array([12, 12])}, "episode_ends must be rising"),
        ({"episode_ends": np.array([{}], object)}, "cannot read"),
        ({"state": np.zeros((250_001, 5), np.uint8)}, "at most 250,000 steps"),
    ],
)
def test_bad_demonstrations_are_refused(tmp_path, arrays, changes, message):
    np.savez(tmp_path / "bad.npz", **{name: value for name, value in (arrays | changes).items() if value is not None})
    with pytest.raises(InputError, match=message):
        load_demos(tmp_path / "bad.npz")


def test_other_files_are_refused(tmp_path, data):
    data.write_bytes(data.read_bytes()[:200])
    for path, message in [(data, "cannot read"), (tmp_path, "no zarr"), (tmp_path / "absent", "does not exist")]:
        with pytest.raises(InputError, match=message):
            load_demos(path)


@needs_gpu
@pytest.mark.parametrize("capturable", [True, False])
def test_work_runs_once_a_call_with_or_without_a_graph(caplog, capturable):
    count = torch.zeros((), device="cuda")

    def work():
        count.add_(1)
        if not capturable and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not in a graph")

    caplog.set_level(logging.INFO, "dpa_ros")
    graphed = Graphed(work)
    for _ in range(7):
        graphed()
    assert count.item() == 7
    assert ("one CUDA graph" if capturable else "failed (not in a graph)") in caplog.text
