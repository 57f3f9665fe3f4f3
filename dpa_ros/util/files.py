"""Writing files: refusing a bad place early, never replacing somebody else's, and never leaving half of one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dpa_ros.errors import InputError

MARK = "Made by dpa_ros"  # in each plot and video, which nothing else tells from a user's own
_END_BYTES = 2**16


class FileKind(NamedTuple):
    name: str
    pattern: str  # which the start or the end of every such file matches
    suffixes: tuple[str, ...] = ()  # with none, any name will do

    def holds(self, path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(_END_BYTES)
            file.seek(max(path.stat().st_size - _END_BYTES, len(start)))
            return bool(re.search(self.pattern.encode(), start + file.read(), re.DOTALL))


_REPORT = r'\A\s*\{\s*"format_version":.*'
BENCHMARK_JSON = FileKind("benchmark's report", _REPORT + '"benchmark":')
EVALUATION_JSON = FileKind("report of dpa eval", _REPORT + '"noise_seed":')
REPLAY_JSON = FileKind("report of dpa replay", _REPORT + '"variants":')
STANDIN_JSON = FileKind("report of dpa standin", _REPORT + '"environment":.*"latency":')
EPISODES_CSV = FileKind(
    "table of dpa eval", r"\Aengine,sampler,sampler_steps,seed,score,success,steps(,precision)?\r?\n"
)
ROBOT_CONFIG = FileKind("config from dpa init", r"\A#[^\n]*dpa check THIS_FILE")
PLOT = FileKind("plot from dpa_ros", MARK, (".png", ".svg", ".pdf"))
VIDEO = FileKind("video from dpa_ros", MARK, (".gif", ".mp4"))


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path as it was typed, with its `~` expanded."""
    try:
        return Path(given).expanduser()
    except RuntimeError:
        raise InputError(f"{given} is in no user's home folder; for your own, start with ~/") from None


def writable_file(given: str | os.PathLike[str], kind: FileKind | None = None) -> Path:
    """The absolute path, if `written_aside` could write it. Ask before the work whose result it is to hold.

    A file that a user names has a `kind`, and replaces only an earlier file of that kind, or an empty one.
    """
    typed = user_path(given)
    path = typed.resolve()
    if path.is_dir():
        raise InputError(f"cannot write {given}: it is a folder; name a file")
    if typed.exists() and not typed.is_file():  # /dev/stdout resolves to a name that does not exist
        raise InputError(f"cannot write {given}: it is a pipe or a device, which would be replaced; name a file")
    if kind and kind.suffixes and path.suffix.lower() not in kind.suffixes:
        raise InputError(f"cannot write {given}; name a file that ends in {' or '.join(kind.suffixes)}")
    if kind and path.exists() and path.stat().st_size and not kind.holds(path):
        raise InputError(f"{given} is there and is no {kind.name}, so it is kept; name another file, or delete it")
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {given}: {folder} is not a folder that you can write to; name another place")
    return path


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a sibling path with the same suffix, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        yield aside
        with aside.open("rb") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def save_report(path: Path, version: int, content: Mapping[str, object]) -> None:
    with written_aside(path) as aside:
        aside.write_text(json.dumps({"format_version": version, **content}, indent=2) + "\n", encoding="utf-8")


def save_figure(figure: Any, path: Path) -> None:
    with written_aside(path) as aside:
        figure.savefig(aside, dpi=110, metadata={"Title": MARK})


def cache_folder() -> Path:
    """Where built kernels and downloads are kept."""
    if chosen := os.environ.get("DPA_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpa_ros"
