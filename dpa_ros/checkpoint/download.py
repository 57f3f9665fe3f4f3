"""Checkpoints on Google Drive and on the Hugging Face Hub: only the files that inference reads, kept in the cache."""

from __future__ import annotations

import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

from dpa_ros.checkpoint import native
from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers import lerobot, lerobot_dit
from dpa_ros.checkpoint.importers.lerobot_processors import POSTPROCESSOR_NAME, PREPROCESSOR_NAME, state_file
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
HUB_SCHEME = "hf://"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors", ".json", ".yaml", ".yml")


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

    logger.warning("Downloading %s from Google Drive", target)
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


def is_hub_id(source: str) -> bool:
    """Whether a bare `source` means the hub: it reads as `owner/name[@revision]`, and no `owner` lies here."""
    is_path = source.endswith(_FILE_SUFFIXES) or os.path.lexists(source.partition("/")[0])
    return bool(_HUB_ID.fullmatch(source)) and not is_path


def require_explicit_hub(source: str) -> None:
    """For whatever moves a robot: a path that is missing must not become a stranger's weights."""
    if is_hub_id(source):
        raise InputError(
            f"the checkpoint {source} does not exist here; mend the path or, if it is on the Hugging Face Hub, "
            f"write {HUB_SCHEME}{source}"
        )


def hub_file(repository: str, name: str) -> Path | None:
    """One cached file of any model, downloaded first if need be. None if `repository` is no hub id, or lacks it."""
    if not is_hub_id(repository):
        return None
    with _explained("try again"):
        for cache in (download_folder(), None):
            if cached := _from_cache(repository, None, cache, name):
                return cached
        logger.warning("Downloading %s of %s from the Hugging Face Hub", name, repository)
        return _download(repository, None, name)


def from_hub(hub_id: str) -> Path:
    """The cached folder, downloaded first if need be."""
    if not _HUB_ID.fullmatch(hub_id):
        raise InputError(f"that is no hub id; write {HUB_SCHEME}owner/name, or {HUB_SCHEME}owner/name@revision")
    # Where a failed download tells the user to put the files. Version 0.1.0 kept its own there.
    plain_folder = download_folder() / quote(hub_id.replace("/", "--", 1), safe="@")
    if plain_folder.exists():
        return plain_folder
    repository, _, revision = hub_id.partition("@")
    with _explained(f"try again, or put the files of https://huggingface.co/{repository} in {plain_folder}"):
        weights = _cached(repository, revision or None) or _download_checkpoint(repository, revision or None)
    if weights is None:
        raise InputError(
            f"the hub's repository holds no whole checkpoint at its top: {lerobot.CONFIG_NAME}, "
            f"{lerobot.WEIGHTS_NAME} and the processors' files; fetch it with `hf download`, and give its path"
        )
    logger.info("Taking %s from the Hugging Face Hub, as cached in %s", hub_id, weights.parent)
    return weights.parent


@contextmanager
def _explained(cure: str) -> Iterator[None]:
    try:
        from huggingface_hub import errors
    except ImportError:
        raise InputError("it is no path here, and the hub needs huggingface_hub; pip install huggingface_hub") from None
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between huggingface_hub's versions
        why = f"the hub did not deliver it ({one_line(error.__cause__ or error)}); {cure}"
        if isinstance(error, errors.GatedRepoError):
            why = "the hub's repository is gated; ask for access on its page, then run `hf auth login`"
        elif isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            why = "the hub has no such repository; check the spelling, or run `hf auth login` if it is private"
        elif isinstance(error, errors.RevisionNotFoundError):
            why = "the hub's repository has no such revision; check what follows the @"
        raise InputError(f"it is no path here, and {why}") from None


def _gather(get: Callable[[str], Path | None]) -> Path | None:
    """Asks `get` for each file of a checkpoint, the weights last. Returns those, or None if a file is absent."""
    if (config := get(lerobot.CONFIG_NAME)) is None:
        if (config := get(native.CONFIG_NAME)) is None:
            return None
        return get(native.WEIGHTS_NAME) if "text" not in Config.read(config) or get(native.TOKENIZER_NAME) else None
    settings = Config.read(config)
    if lerobot.policy_type(settings) == lerobot.DIT:  # which refuses another model, before its gigabytes
        get(lerobot_dit.TOKENIZER_FILE)
    if lerobot.is_early(settings):
        get(lerobot.TRAINING_CONFIG_NAME)
    for name in (PREPROCESSOR_NAME, POSTPROCESSOR_NAME):
        steps = Config.read(pipeline).tables("steps") if (pipeline := get(name)) else []
        if not all(get(file) for file in map(state_file, steps) if file):
            return None
    return get(lerobot.WEIGHTS_NAME)


def _cached(repository: str, revision: str | None) -> Path | None:
    """The weights of a whole copy in our cache, or else in the one that LeRobot and `hf download` fill."""
    if weights := _gather(partial(_from_cache, repository, revision, download_folder())):
        return weights
    weights = _gather(partial(_from_cache, repository, revision, None))
    # LeRobot fetches the weights apart from the processors, so the statistics may be yet to come.
    return weights if weights and (weights.name == native.WEIGHTS_NAME or lerobot.has_statistics(weights)) else None


def _from_cache(repository: str, revision: str | None, cache: Path | None, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name, cache, revision)
    return Path(found) if isinstance(found, str) else None


def _download_checkpoint(repository: str, revision: str | None) -> Path | None:
    """All its files come from one commit."""

    def get(name: str) -> Path | None:
        nonlocal revision
        if path := _download(repository, revision, name):
            revision = path.parents[name.count("/")].name  # a snapshot's folder is named after its commit
        return path

    logger.warning("Downloading the checkpoint %s from the Hugging Face Hub", repository)
    return _gather(get)


def _download(repository: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision, cache_dir=download_folder()))
    except errors.LocalEntryNotFoundError:
        raise  # an EntryNotFoundError too, though it means that the hub was not reached
    except errors.EntryNotFoundError:
        return None
