"""Checkpoints on the Hugging Face Hub: only the files that inference reads, all from one commit.

`hf_hub_download` throws a partial file away when it is interrupted, and asks the server even about a cached one.
So huggingface_hub finds and transfers each file, and the partial files and the cache are kept here.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, urlsplit

from dpa_ros.checkpoint import lerobot, native
from dpa_ros.checkpoint.config import read_config
from dpa_ros.checkpoint.download import download_folder, one_line, sole_writer
from dpa_ros.checkpoint.lerobot_statistics import POSTPROCESSOR_NAME, PREPROCESSOR_NAME, state_file
from dpa_ros.errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors", ".json", ".yaml", ".yml")


def is_hub_id(source: str) -> bool:
    """Whether `source` reads as `owner/name` or `owner/name@revision`."""
    return bool(_HUB_ID.fullmatch(source)) and not source.endswith(_FILE_SUFFIXES)


def from_hub(hub_id: str) -> Path:
    """The cached folder, downloaded first if need be."""
    target = download_folder() / quote(hub_id.replace("/", "--", 1), safe="@")
    if target.exists():
        return target
    if importlib.util.find_spec("huggingface_hub") is None:
        raise InputError("it is no path here, and a hub id needs huggingface_hub; pip install huggingface_hub")
    repository, _, revision = hub_id.partition("@")
    try:
        if snapshot := _in_shared_cache(repository, revision or None):
            return snapshot
        with sole_writer(target):
            if not target.exists():
                _Download(repository, revision or None, target).run()
    except InputError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between huggingface_hub's versions
        raise InputError(f"it is no path here, and {_explain(error, repository, target)}") from None
    return target


def _explain(error: Exception, repository: str, target: Path) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the hub's repository is gated; ask for access on its page, then run `hf auth login`"
    if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
        return "the hub has no such repository; check the spelling, or run `hf auth login` if it is private"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub's repository has no such revision; check what follows the @"
    return (
        f"the hub did not deliver it ({one_line(error)}); try again to resume, or put the files of "
        f"https://huggingface.co/{repository} in {target}"
    )


def _gather(get: Callable[[str], Path | None]) -> Path | None:
    """Asks `get` for each file of a checkpoint, and returns the weights, or None if something is not there."""
    if (config := get(lerobot.CONFIG_NAME)) is None:
        return get(native.CONFIG_NAME) and get(native.WEIGHTS_NAME)
    settings = read_config(config)
    lerobot.check_policy_type(settings)  # before gigabytes of some other model
    if lerobot.is_early(settings):
        get(lerobot.TRAINING_CONFIG_NAME)
    for name in (PREPROCESSOR_NAME, POSTPROCESSOR_NAME):
        steps = read_config(pipeline).tables("steps") if (pipeline := get(name)) else []
        if not all(get(file) for file in map(state_file, steps) if file):
            return None
    return get(lerobot.WEIGHTS_NAME)


def _in_shared_cache(repository: str, revision: str | None) -> Path | None:
    """The folder that LeRobot or `hf download` has already fetched, if it is whole."""
    from huggingface_hub import try_to_load_from_cache

    def get(name: str) -> Path | None:
        found = try_to_load_from_cache(repository, name, revision=revision)
        return Path(found) if isinstance(found, str) else None

    weights = _gather(get)
    # LeRobot fetches the weights apart from the processors, so the statistics may be yet to come.
    whole = weights and (weights.name == native.WEIGHTS_NAME or lerobot.has_statistics(weights))
    return weights.parent if weights and whole else None


class _Download:
    def __init__(self, repository: str, revision: str | None, target: Path) -> None:
        self._repository, self._revision, self._target = repository, revision, target
        self._aside = target.with_name(f".{target.name}.partial")

    def run(self) -> None:
        if _gather(self._get) is None:
            shutil.rmtree(self._aside, ignore_errors=True)
            raise InputError(
                f"the hub's repository holds no whole checkpoint at its top: {lerobot.CONFIG_NAME}, "
                f"{lerobot.WEIGHTS_NAME} and the processors' files; fetch it with `hf download`, and give its path"
            )
        for stale in self._aside.glob("*.part"):
            stale.unlink()
        self._aside.rename(self._target)

    def _get(self, name: str) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers

        path, url = self._aside / name, hf_hub_url(self._repository, name, revision=self._revision)
        path.unlink(missing_ok=True)  # an earlier attempt may have seen another commit
        try:
            remote = get_hf_file_metadata(url)
        except errors.EntryNotFoundError:
            return None
        if not (remote.commit_hash and remote.etag and remote.size is not None):
            raise OSError(f"{urlsplit(url).netloc} does not answer as a hub does; check the proxy and HF_ENDPOINT")
        self._revision = remote.commit_hash

        headers = build_hf_headers()
        if urlsplit(remote.location).netloc != urlsplit(url).netloc:
            headers.pop("authorization", None)  # the token is for the hub, not for its storage
        self._aside.mkdir(exist_ok=True)
        part = self._aside / f"{quote(remote.etag, safe='')}.part"
        with part.open("ab") as file:
            if file.tell() < remote.size:
                http_get(
                    remote.location,
                    file,
                    resume_size=file.tell(),
                    headers=headers,
                    expected_size=remote.size,
                    displayed_filename=name,
                )
            file.flush()
            os.fsync(file.fileno())
        # A large file's tag is its SHA-256.
        if part.stat().st_size != remote.size or (len(remote.etag) == 64 and _sha256(part) != remote.etag):
            part.unlink()
            raise OSError(f"{name} arrived damaged")
        return part.replace(path)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
