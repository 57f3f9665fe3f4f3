"""Builds sources under csrc/ into a shared library with ninja, once, and keeps it in the cache."""

from __future__ import annotations

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from dpa_ros.errors import EngineBrokenError, EngineUnavailableError
from dpa_ros.util.files import cache_folder

CSRC = Path(__file__).resolve().parents[1] / "csrc"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    name: str
    compiler: str
    sources: tuple[Path, ...]
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    forced_headers: tuple[Path, ...] = ()  # included before each source


def build_library(recipe: Recipe) -> Path:
    """The built library's path. Raises `EngineBrokenError` if the compiler fails.

    Loading a damaged library kills the process, so a file's name ends in a checksum, which is checked first.
    """
    try:
        cache, stem = cache_folder() / "kernels", f"{recipe.name}-{_fingerprint(recipe)}"

        def path_for(file: Path) -> Path:
            return cache / f"{stem}-{_checksum(file.read_bytes())}.so"

        def whole() -> Path | None:
            return next((file for file in cache.glob(f"{stem}-*.so") if file == path_for(file)), None)

        if library := whole():
            return library
        for needed in (cache, locks := cache.with_name("locks")):
            needed.mkdir(parents=True, exist_ok=True)
        # Processes that start together share one build. It is made aside and renamed, so none loads half a file.
        with FileLock(locks / stem), tempfile.TemporaryDirectory(dir=cache) as folder:
            if library := whole():
                return library
            for damaged in cache.glob(f"{stem}-*.so"):
                logger.warning("%s is damaged", damaged)
                damaged.unlink()
            logger.info("Building the %s kernels; this happens once", recipe.name)
            built = _run_ninja(recipe, Path(folder), cache / f"{stem}.log")
            return built.replace(path_for(built))
    except OSError as error:
        raise EngineUnavailableError(
            f"the {recipe.name} kernels cannot be built: {error}; check the compiler, or point DPA_CACHE at a "
            "folder you can write to"
        ) from error


def load_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise EngineBrokenError(f"the kernels do not load ({error}); delete {path} to rebuild") from error


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _fingerprint(recipe: Recipe) -> str:
    version = subprocess.run([recipe.compiler, "--version"], capture_output=True, check=False).stdout
    files = [(path.name, _checksum(path.read_bytes())) for path in _files_read(recipe)]
    return _checksum(repr((version, platform.machine(), recipe.flags, recipe.link_flags, files)).encode())


def _files_read(recipe: Recipe) -> list[Path]:
    """The sources, and every header that they reach through a quoted #include."""
    files = [*recipe.sources, *recipe.forced_headers]
    for file in files:  # which grows as headers are found
        for name in _INCLUDE.findall(file.read_bytes()):
            header = (file.parent / name.decode()).resolve()
            if header.is_file() and header not in files:
                files.append(header)
    return files


def _run_ninja(recipe: Recipe, folder: Path, log: Path) -> Path:
    def command(*words: str) -> str:
        return shlex.join([recipe.compiler, *words]).replace("$", "$$")

    objects = [f"{source.stem}.o" for source in recipe.sources]
    flags = [*recipe.flags, *(word for header in recipe.forced_headers for word in ("-include", str(header)))]
    lines = ["rule run", "  command = $line"]
    for source, target in zip(recipe.sources, objects, strict=True):
        lines += [f"build {target}: run", f"  line = {command(*flags, '-c', str(source), '-o', target)}"]
    lines += [f"build library.so: run {' '.join(objects)}"]
    lines += [f"  line = {command('-shared', *objects, *recipe.link_flags, '-o', 'library.so')}"]
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")

    result = subprocess.run([_ninja()], cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        output = result.stdout + result.stderr
        log.write_text(output, encoding="utf-8")
        causes = [line.strip() for line in output.splitlines() if "error" in line.lower() or "fatal" in line.lower()]
        raise EngineBrokenError(
            f"building the {recipe.name} kernels failed ({causes[0][:200] if causes else 'no message'}); see {log}"
        )
    return folder / "library.so"


def _ninja() -> str:
    """The wheel's ninja is found even when its environment is not on the PATH."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    if found := shutil.which("ninja", path=os.pathsep.join(filter(None, [BIN_DIR, os.environ.get("PATH")]))):
        return found
    raise EngineUnavailableError("ninja is not installed; run `pip install ninja`")
