import zipfile

import checkpoint_writers
import pytest
import torch
from fuzz_checkpoints import FAMILIES, WITH_CAMERAS, load_damaged, write_sample
from safetensors.torch import save_file

from dpa_ros.checkpoint import load_model
from dpa_ros.errors import InputError


@pytest.mark.parametrize("family", FAMILIES + WITH_CAMERAS)
def test_a_damaged_file_loads_or_gets_an_input_error(family, tmp_path):
    source = write_sample(family, tmp_path)
    load_model(source)
    loaded = [load_damaged(source, seed) for seed in range(20 if family in FAMILIES else 4)]
    assert not all(loaded)


def test_an_absurd_stride_along_an_axis_of_length_one(tmp_path):
    torch.save({"weight": torch.zeros(1).as_strided((1,), (77,))}, tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as old, zipfile.ZipFile(tmp_path / "model.ckpt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"KM\x85", b"\x8a\x09" + b"\x01" * 9 + b"\x85"))
    with pytest.raises(InputError, match="impossible shape"):
        load_model(tmp_path / "model.ckpt")


@pytest.mark.parametrize("family", ["notebook", "stanford-camera", "transformer", "robomimic", "umi", "lerobot-early"])
def test_the_prefixes_of_pytorchs_wrappers_change_nothing(family, tmp_path, monkeypatch):
    def wrapped(content):
        """Each part compiled, the whole compiled and distributed, and then averaged."""
        if not isinstance(content, dict):
            return content
        if not content or not all(map(torch.is_tensor, content.values())):
            return {key: wrapped(value) for key, value in content.items()}
        inner = {key.replace(".", "._orig_mod.", 1): value for key, value in content.items()}
        return {f"module._orig_mod.module.{key}": value for key, value in inner.items()} | {"n_averaged": torch.ones(1)}

    plain = load_model(write_sample(family, tmp_path))
    monkeypatch.setattr(torch, "save", lambda content, path, save=torch.save: save(wrapped(content), path))
    monkeypatch.setattr(checkpoint_writers, "save_file", lambda content, path: save_file(wrapped(content), path))
    source = write_sample(family, tmp_path)
    assert b"module._orig_mod" in (source / "model.safetensors" if source.is_dir() else source).read_bytes()
    loaded = load_model(source)
    assert loaded.spec == plain.spec
    checkpoint_writers.assert_same_weights(loaded, plain)
