from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_writers import network, stanford_policy, stanford_weights, write_stanford
from factories import random_model, random_noise, random_observation, small_pusht_spec, small_spec

from dpa_ros import load_policy
from dpa_ros.checkpoint import load_model
from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli import verify
from dpa_ros.cli.main import main
from dpa_ros.engine import select
from dpa_ros.engine.eager import EagerEngine
from dpa_ros.engine.quantise import dequantised
from dpa_ros.errors import DeviceError, EngineUnavailableError
from dpa_ros.spec import ActionSpec, SamplerSpec, UnetSpec, VectorInput


@pytest.fixture
def stanford(tmp_path):
    model = network({"obs": 3})
    return str(write_stanford(tmp_path / "latest.ckpt", stanford_policy(model.spec), model=stanford_weights(model)))


@pytest.fixture
def native(tmp_path):
    save_native(random_model(small_pusht_spec()), tmp_path / "native")
    return str(tmp_path / "native")


def test_inspect_says_what_goes_in_and_comes_out(stanford, native, capsys):
    assert main(["inspect", stanford]) == main(["inspect", native]) == 0
    printed = capsys.readouterr().out
    for words in (
        "Stanford workspace checkpoint",
        "obs: 3 values, float (2, 3)",
        "[2] -2 to 6 in training",
        "8 actions of 2 values, float32 (8, 2): rows 1 to 8 of a horizon of 16",
        "[1] 0 to 10 in training",
        "DDIM, 4 steps (trained with 100)",
        "M parameters",
        "uint8 (2, 96, 96, 3), from 0 to 255",
        "centre-cropped to 84 x 84",
        "range not stored; typically 0 to 512",
    ):
        assert words in printed


def test_inspect_shows_a_name_as_text(tmp_path, capsys):
    save_native(random_model(small_spec(inputs=(VectorInput("größe\x1b[2J", (1.0,), (0.0,)),))), tmp_path)
    main(["inspect", str(tmp_path)])
    assert "größe\\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["convert", "out"]])
def test_a_bad_checkpoint_gives_one_line_and_writes_nothing(command, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.ckpt").write_text("<html></html>")
    assert main([command[0], "page.ckpt", *command[1:]]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "HTML page" in line
    assert [path.name for path in tmp_path.iterdir()] == ["page.ckpt"]


def test_convert_keeps_the_actions_and_overwrites_only_when_told(stanford, tmp_path, capsys):
    def actions(source):
        policy = load_policy(source, accelerated=False, device="cpu", seed=0)
        return policy.predict(random_observation(policy.spec))

    out = str(tmp_path / "out")
    assert main(["convert", stanford, out]) == 0
    assert main(["convert", stanford, out, "--fp16"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    np.testing.assert_array_equal(actions(out), actions(stanford))
    assert main(["convert", out, out, "--fp16", "--overwrite"]) == 0
    assert 0 < np.abs(actions(out) - actions(stanford)).max() < 0.2
    assert main(["convert", stanford, stanford, "--overwrite"]) == 1
    assert main(["convert", stanford, f"{stanford}/inside"]) == 1
    assert "is not a folder that you can write to" in capsys.readouterr().err


def test_verify_passes_the_engines_that_run_here(native, capsys):
    assert main(["verify", native]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert all(any(line.startswith(name) for line in lines) for name in select.ENGINES if name != "eager")


@pytest.fixture
def faulty_engine(monkeypatch):
    """Leaves eager, and one engine whose actions pass through a fault."""

    def install(fault):
        def make(*arguments, **options):
            eager = EagerEngine(*arguments)
            return SimpleNamespace(name="faulty", run=lambda *inputs: fault(eager.run(*inputs)))

        for name in set(select.ENGINES) - {"eager"}:
            monkeypatch.setitem(select.ENGINES, name, select.ENGINES[name]._replace(make=make))

    return install


def fail(error):
    def fault(actions):
        raise error

    return fault


@pytest.mark.parametrize(
    ("fault", "options", "status", "words"),
    [
        (lambda actions: actions + 0.02, [], 0, "ok: largest error 4.0e-03"),
        (lambda actions: actions + 0.03, [], 1, "FAILED: largest error 6.0e-03"),
        (lambda actions: actions + 0.03, ["--tolerance", "0.01"], 0, "ok"),
        (lambda actions: actions * np.nan, [], 1, "FAILED: largest error nan"),
        (fail(DeviceError("fell off the bus", needs_restart=True)), [], 1, "FAILED: fell off the bus"),
        (fail(EngineUnavailableError("no compiler")), [], 0, "nothing was compared"),
    ],
)
def test_verify_fails_past_the_tolerance(fault, options, status, words, stanford, faulty_engine, capsys):
    faulty_engine(fault)
    assert main(["verify", stanford, "--device", "cpu", *options]) == status
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(("fault", "options", "status"), [(0, [], 0), (0.01, [], 1), (0, ["--tolerance=0.005"], 1)])
def test_verify_allows_int8_its_rounding_and_no_fault_of_that_size(fault, options, status, tmp_path, monkeypatch):
    def make(model, schedule, device, **_):
        eager = EagerEngine(dequantised(model), schedule, device)
        return SimpleNamespace(name="cpu", run=lambda *inputs: eager.run(*inputs) + fault * np.array(action.scale))

    model = random_model(small_spec(unet=UnetSpec((128, 128)), sampler=SamplerSpec("ddim", 3, prediction="sample")))
    action = model.spec.action
    save_native(model, tmp_path)
    monkeypatch.setitem(select.ENGINES, "cpu", select.ENGINES["cpu"]._replace(make=make))
    assert main(["verify", str(tmp_path), "--engine=cpu", "--precision=int8", *options]) == status


def test_verify_tells_how_far_another_noise_moves_the_actions(stanford, faulty_engine, capsys):
    faulty_engine(lambda actions: actions)
    assert main(["verify", stanford, "--device", "cpu", "--chunks", "1"]) == 0
    policy = load_policy(stanford, accelerated=False, device="cpu", seed=0)
    first, second = (policy.predict(verify._observation(policy.spec, 0), whole_horizon=True) for _ in range(2))
    moved = np.max(np.abs(first - second) / policy.spec.action.scale)
    assert moved > 0.01 and capsys.readouterr().out.endswith(f"; another noise: {moved:.1e}\n")


def test_verifys_default_arithmetic_runs_the_same_chunk(native, capsys):
    policy = load_policy(native, accelerated=False, device="cpu")
    observation, noise = verify._observation(policy.spec, 0), random_noise(policy.spec)
    device = select.resolve_device("auto")
    (actions,) = verify._with_default_arithmetic(load_model(native), policy.spec, [observation], noise[None], device)
    assert verify._error(policy.spec, actions, policy.predict(observation, noise, whole_horizon=True)) < 5e-2
    main(["verify", native, "--chunks", "1"])
    assert ("PyTorch's default: " in capsys.readouterr().out) == (device.type == "cuda")


@pytest.mark.parametrize("option", ["--chunks=0", "--tolerance=nan", "--engine=warp", "--steps=101"])
def test_verify_refuses_bad_options(option, stanford, capsys):
    assert main(["verify", stanford, option]) == 1
    assert option.partition("=")[2] in capsys.readouterr().err


def test_verify_allows_the_rounding_of_a_joint_that_barely_moved(tmp_path, faulty_engine):
    save_native(random_model(small_spec(action=ActionSpec((1e-5, 1e-5), (3.0, -3.0)))), tmp_path)
    faulty_engine(lambda actions: np.nextafter(actions, np.float32(4)))
    assert main(["verify", str(tmp_path), "--device", "cpu"]) == 0
    faulty_engine(lambda actions: actions + 1e-6)
    assert main(["verify", str(tmp_path), "--device", "cpu"]) == 1


def test_convert_names_a_home_folder_that_does_not_exist(stanford, capsys):
    assert main(["convert", stanford, "~my_policy"]) == 1
    assert "~my_policy" in capsys.readouterr().err
