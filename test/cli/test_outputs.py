"""No output option replaces a file that is not an earlier output of its kind."""

import runpy
import shutil
from pathlib import Path

import cv2
import pytest
from PIL import Image
from release import surface

_EVAL = "dpa eval steady --episodes 1 --max-steps 2 --engines eager --workers 0"
_BENCH = "unet_bench --checkpoint steady --mode latency-eval --engines eager --evals 1"
_REPLAY = "dpa replay arm arm_run"
OUTPUTS = {
    "evaluation.json": f"{_EVAL} --json",
    "evaluation.csv": f"{_EVAL} --csv",
    "latency-eval.json": f"{_BENCH} --json",
    "arm_as_it_ran.json": f"{_REPLAY} --json",
    "init_hand.yaml": "dpa init steady --overwrite",
    "new.gif": f"{_EVAL} --video",
    "new.mp4": f"{_EVAL} --video",
    "new.pdf": f"{_EVAL} --plot",
    "new.svg": f"{_BENCH} --plot",
    "new.png": f"{_REPLAY} --plot",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    surface.unpack(Path(__file__).parents[1] / "release/files/0.2.0", folder := tmp_path_factory.mktemp("outputs"))
    return folder


@pytest.mark.usefixtures("brief_latency")
@pytest.mark.parametrize("name", OUTPUTS)
def test_only_an_earlier_output_of_its_kind_is_replaced(name, stored, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(stored)
    monkeypatch.setenv("DPA_CACHE", str(tmp_path / "cache"))
    if "--plot" in OUTPUTS[name]:
        pytest.importorskip("matplotlib")
    path = tmp_path / name
    command = f"{OUTPUTS[name]} {path}".replace(f"--overwrite {path}", f"{path} --overwrite")
    Image.new("RGB", (8, 8)).save(photo := tmp_path / "photo.gif")
    others = [other for other in OUTPUTS if other != name and not other.startswith("new")]
    by_hand = Path(__file__).parents[2] / "config/example_arm.yaml"
    for other in (photo, by_hand, "two_skills.yaml", "steady/policy.json", "steady/weights.safetensors", *others):
        shutil.copy(other, path)
        assert surface.run(command) == 1 and "so it is kept" in capsys.readouterr().err
        assert path.read_bytes() == Path(other).read_bytes()

    path.write_bytes(b"")  # as mktemp leaves it
    assert surface.run(command) == 0
    first = path.stat().st_ino
    assert surface.run(command) == 0 and path.stat().st_ino != first
    if "--video" in command:
        assert cv2.VideoCapture(str(path)).read()[0] if name.endswith("mp4") else Image.open(path).n_frames > 1


@pytest.mark.parametrize("command", ["delay_study.py --json", "accuracy_study.py demos.npz wide --json"])
def test_the_studies_keep_another_file_too(command, tmp_path, monkeypatch, capsys):
    script, *options = command.split()
    (config := tmp_path / "robot.yaml").write_text("rate: 30")
    monkeypatch.setattr("sys.argv", [script, *options, str(config)])
    assert runpy.run_path(str(Path(__file__).parents[2] / "scripts" / script))["main"]() == 1
    assert "so it is kept" in capsys.readouterr().err and config.read_text() == "rate: 30"
