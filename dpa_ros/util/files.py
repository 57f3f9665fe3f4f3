"""Writing files: refusing a bad place early, and never leaving half of one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dpa_ros.errors import InputError


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path as it was typed, with its `~` expanded."""
    try:
        return Path(given).expanduser()
    except RuntimeError:
        raise InputError(f"{given} is in no user's home folder; for your own, start with ~/") from None


def writable_file(given: str | os.PathLike[str], suffixes: Sequence[str] = ()) -> Path:
    """The absolute path, if `written_aside` could write it. Ask before the work whose result it is to hold."""
    typed = user_path(given)
    path = typed.resolve()
    if path.is_dir():
        raise InputError(f"cannot write {given}: it is a folder; name a file")
    if typed.exists() and not typed.is_file():  # /dev/stdout resolves to a name that does not exist
        raise InputError(f"cannot write {given}: it is a pipe or a device, which would be replaced; name a file")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"cannot write {given}; name a file that ends in {' or '.join(suffixes)}")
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


def cache_folder() -> Path:
    """Where built kernels and downloads are kept."""
    if chosen := os.environ.get("DPA_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpa_ros"
