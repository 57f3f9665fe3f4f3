"""A fine-tuned LeRobot run lists its base's camera size, which its training never read."""

import json

import pytest

pytest.importorskip("av")
pytest.importorskip("pyarrow")

from checkpoint_writers import lerobot_config, lerobot_statistics, lerobot_weights, network, write_lerobot
from dataset_writer import CAMERA, SIZE, STATE, write_dataset

from dpa_ros.checkpoint import load_model
from dpa_ros.cli.main import main
from dpa_ros.errors import InputError
from dpa_ros.spec import EncoderSpec

MODEL = network({STATE: 3, CAMERA: (*SIZE, 0)}, 3, [EncoderSpec(keypoints=4)])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    write_dataset(root := tmp_path_factory.mktemp("data"), lengths=(9,), camera="image")
    return root


@pytest.fixture(params=[{"resize_shape": [24, 32]}, {"crop_shape": [20, 20]}], ids=["resize", "crop"])
def stale(request, tmp_path):
    config = lerobot_config(MODEL.spec) | request.param | {"num_inference_steps": 1}
    config["input_features"][CAMERA]["shape"] = [3, 24, 24]
    return write_lerobot(tmp_path / "run", config, lerobot_weights(MODEL, (1, 1)), lerobot_statistics(MODEL.spec))


def test_a_data_set_that_is_named_gives_the_size(stale, dataset, tmp_path, capsys, caplog):
    def replayed():
        assert main(["replay", str(stale), str(dataset), "--engines", "eager", "--json", str(tmp_path / "a.json")]) == 0
        return json.loads((tmp_path / "a.json").read_text())["variants"][0]["joints"]

    found = replayed()
    assert "at 48x32, as the data set has it" in caplog.text and "cut to its centre" not in caplog.text
    assert main(["init", str(stale), "-", "--dataset", str(dataset)]) == 0
    text = capsys.readouterr().out
    assert "A camera of 48x32" in text and "[32," in text
    assert ('fit: "stretch"' in text) == bool(load_model(stale).spec.cameras[0].resize)
    (stale / "model.yaml").write_text("image_size: [32, 48]")
    assert replayed() == found


def test_the_runs_own_data_set_gives_the_size_unless_the_settings_file_does(stale, dataset):
    assert load_model(stale).spec.cameras[0].size == (24, 24)
    (stale / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "me/arm", "root": str(dataset)}}))
    assert load_model(stale).spec.cameras[0].size == SIZE
    (stale / "model.yaml").write_text(f"image_size: {{{CAMERA}: [64, 96]}}")
    assert load_model(stale).spec.cameras[0].size == (64, 96)
    (stale / "model.yaml").write_text("image_size: {observation.images.tpo: [64, 96]}")
    with pytest.raises(InputError, match=f"did you mean {CAMERA}"):
        load_model(stale)
