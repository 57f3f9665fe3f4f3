"""The download cache, and the checkpoints that are published on Google Drive."""

from __future__ import annotations

import logging
import zipfile
from pathlib import Path

from dpa_ros.errors import InputError
from dpa_ros.util.files import cache_folder
from dpa_ros.util.text import one_line

logger = logging.getLogger(__name__)

# Each name's file and Drive id.
DRIVE_FILES = {
    "pusht-notebook": ("pusht_vision_100ep.ckpt", "1XKpfNSlwYMGaF5CncoFaLKCDTWoLAHf1"),
    "pusht-notebook-state": ("pusht_state_100ep.ckpt", "1mHDr_DEZSdiGo9yecL50BBQYzR8Fjhl_"),
}
_TIMEOUT_SECONDS = 30


def download_folder() -> Path:
    return cache_folder().absolute() / "downloads"


def from_drive(name: str) -> Path:
    """The cached file, downloaded first if need be."""
    file_name, drive_id = DRIVE_FILES[name]
    target = download_folder() / file_name
    if target.exists():
        return target
    by_hand = f"get it in a browser from https://drive.google.com/uc?id={drive_id} and save it as {target}"
    try:
        import gdown
        from filelock import FileLock  # which gdown brings
    except ImportError:
        raise InputError(f"it is not cached, and gdown is not installed; pip install gdown, or {by_hand}") from None

    logger.info("Downloading %s", target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{file_name}.lock")):  # two processes would append to the same partial file
        if target.exists():
            return target
        # gdown keeps its own partial file, but would give an error page the final name.
        unchecked = target.with_name(f".{file_name}.unchecked")
        try:
            gdown.download(id=drive_id, output=str(unchecked), resume=True, use_cookies=False, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # its own errors, those of requests, and whatever a changed page causes
            raise InputError(
                f"Google Drive did not deliver {file_name} ({one_line(error)}); try again to resume, or {by_hand}"
            ) from None
        if not zipfile.is_zipfile(unchecked):
            unchecked.unlink()
            raise InputError(f"Google Drive sent something other than {file_name}; try again later, or {by_hand}")
        unchecked.replace(target)
    return target
