from pathlib import Path

import pytest

from dpa_ros.files import cache_folder, written_aside


def test_the_file_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "new" / "video.mp4"
    with written_aside(path) as aside:
        aside.write_text("whole")
        assert (aside.suffix, path.exists()) == (".mp4", False)
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "whole")]


def test_an_interruption_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), written_aside(path) as aside:
        aside.write_text("ha")
        raise KeyboardInterrupt
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize(
    ("chosen", "xdg", "folder"),
    [("", "", "/home/a/.cache/dpa_ros"), ("", "/xdg", "/xdg/dpa_ros"), ("~/kept", "/xdg", "/home/a/kept")],
)
def test_where_the_cache_is(chosen, xdg, folder, monkeypatch):
    for name, value in {"HOME": "/home/a", "DPA_CACHE": chosen, "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    assert cache_folder() == Path(folder)
