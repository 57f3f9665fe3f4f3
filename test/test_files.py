import os
import sys
from pathlib import Path

import pytest

from dpa_ros.errors import InputError
from dpa_ros.util.clock import giving_way
from dpa_ros.util.files import PLOT, cache_folder, writable_file, written_aside


def test_a_writable_file_may_be_in_a_new_folder_which_is_not_made_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert writable_file("~/new/a.PNG", PLOT) == tmp_path / "new" / "a.PNG"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (".", "it is a folder"),
        ("a.txt", "ends in .png"),
        ("pipe", "it is a pipe"),
        ("file/new/a.png", "file is not a folder"),
    ],
)
def test_a_bad_place_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message):
        writable_file(tmp_path / name, PLOT)


def test_threads_that_give_way_in_any_order_leave_the_switch_interval_as_it_was():
    usual, first, second = sys.getswitchinterval(), giving_way(), giving_way()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert sys.getswitchinterval() < usual
    second.__exit__(None, None, None)
    assert sys.getswitchinterval() == usual


def test_a_mistyped_home_is_refused():
    with pytest.raises(InputError, match="start with ~/"):
        writable_file("~results.json")


def test_a_read_only_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # a mode would not stop root
    with pytest.raises(InputError, match="that you can write to"):
        writable_file(tmp_path / "a.json")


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
