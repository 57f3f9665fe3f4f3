"""Reading the text files that describe a robot."""

from __future__ import annotations

import codecs
from pathlib import Path

from dpa_ros.errors import InputError


def read_text(path: Path, what: str, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is over {max_bytes // 1024} KiB, too large for a {what}; is it the right file?")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
