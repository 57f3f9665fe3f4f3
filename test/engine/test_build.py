"""The cache of built kernels."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from dpa_ros.engine import build
from dpa_ros.engine.build import CSRC, Recipe, build_library, load_library
from dpa_ros.engine.cpu.library import cpu_recipe
from dpa_ros.engine.cuda.library import SOURCES
from dpa_ros.errors import EngineBrokenError, EngineUnavailableError


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    monkeypatch.setenv("DPA_CACHE", str(tmp_path / "a cache's $folder"))
    source = tmp_path / "some: sources" / "answer.cpp"
    source.parent.mkdir()
    source.write_text('extern "C" int answer() { return 1; }')
    return Recipe("test", "g++", (source,), ("-fPIC",))


def test_a_library_is_built_once_for_its_sources_headers_and_flags(recipe, tmp_path):
    source = recipe.sources[0]
    near, far, forced = source.with_name("near.h"), tmp_path / "far.cuh", tmp_path / "forced.h"
    source.write_text('#include "near.h"\n')
    near.write_text('#pragma once\n#include "../far.cuh"\n')
    far.write_text('#pragma once\n#include "some: sources/near.h"\nForced answer;\n')
    forced.write_text("using Forced = int;\n")
    recipe = replace(recipe, forced_headers=(forced,))
    first = build_library(recipe)
    built = first.stat().st_mtime_ns
    source.with_name("unused.h").write_text("int other;")
    assert build_library(recipe) == first and first.stat().st_mtime_ns == built
    libraries = {first, build_library(replace(recipe, flags=("-fPIC", "-O1")))}
    for path in (source, near, far, forced):
        path.write_text(path.read_text() + "// changed")
        libraries.add(build_library(recipe))
    assert set(first.parent.iterdir()) == libraries and len(libraries) == 6


def test_those_who_start_together_share_one_build(recipe, caplog):
    with caplog.at_level(logging.INFO), ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(build_library, [recipe] * 3))) == 1
    assert caplog.text.count("Building") == 1


def test_each_library_is_keyed_on_its_own_folder_and_the_shared_header():
    for folder, recipe in {"cpu": cpu_recipe("avx2", "g++"), "cuda": Recipe("sm_90", "nvcc", SOURCES, ())}.items():
        own = [path for path in (CSRC / folder).rglob("*") if path.suffix in (".h", ".cuh", ".cpp", ".cu")]
        assert set(map(Path.resolve, build._files_read(recipe))) == set(map(Path.resolve, [*own, CSRC / "dpa.h"]))


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[: len(whole) // 2], lambda whole: b"", lambda whole: whole[:4096].ljust(len(whole), b"\0")],
    ids=["cut short", "empty", "zeroed"],
)
def test_a_damaged_library_is_built_again(recipe, damage, caplog):
    library = build_library(recipe)
    damaged = damage(library.read_bytes())
    library.write_bytes(damaged)
    library = build_library(recipe)
    assert library.read_bytes() != damaged and "is damaged" in caplog.text
    assert list(library.parent.iterdir()) == [library] and load_library(library).answer() == 1


def test_a_failed_build_names_the_cause_and_leaves_only_its_log(recipe):
    recipe.sources[0].write_text("int answer = question;")
    with pytest.raises(EngineBrokenError, match=r"question.*\.log$"):
        build_library(recipe)
    assert [path.suffix for path in Path(os.environ["DPA_CACHE"], "kernels").iterdir()] == [".log"]


def test_a_library_that_builds_but_does_not_load_is_broken(recipe):
    recipe.sources[0].write_text("extern int nowhere; int* answer = &nowhere;")
    with pytest.raises(EngineBrokenError, match="nowhere"):
        load_library(build_library(recipe))


def test_a_cache_that_cannot_be_written_is_no_fault_of_the_kernels(recipe, monkeypatch):
    monkeypatch.setenv("DPA_CACHE", str(recipe.sources[0]))
    with pytest.raises(EngineUnavailableError, match="DPA_CACHE") as caught:
        build_library(recipe)
    assert caught.type is EngineUnavailableError
