"""Tensors that stay on disk until they are needed, and the usual ways in which a file is not what its name says."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from dpa_ros.errors import InputError


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]  # unless it is mapped, the result owns its memory, so the file may change


Tensors = dict[str, StoredTensor]
# Of DistributedDataParallel, DataParallel and AveragedModel; torch.compile; FSDP; and activation checkpointing.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def stored_weight(tensors: Tensors, key: str, axes: int) -> StoredTensor:
    """For an importer that reads the network's sizes off its weights."""
    if key not in tensors or len(tensors[key].shape) != axes:
        raise InputError(
            f"the weight {key} is missing or misshapen; "
            "check that the file is whole, and that its weights and settings come from one run"
        )
    return tensors[key]


def unwrapped(tensors: Tensors) -> Tensors:
    """Under the names that they had before PyTorch wrapped the model, or any of its parts, however often."""
    tensors = {key: tensor for key, tensor in tensors.items() if not re.fullmatch(r"(.*\.)?n_averaged", key)}
    plain = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    if len(plain) < len(tensors):
        raise InputError("it holds some weights twice, with and without a wrapper's prefix; save one model's alone")
    return plain


def reshaped(tensor: StoredTensor, *shape: int) -> StoredTensor:
    return StoredTensor(shape, lambda: tensor.read().reshape(shape))


def damaged(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is truncated or damaged ({error}); download or copy it again")


def check_file(path: Path) -> None:
    """Refuses what a failed download or clone leaves in a file's place."""
    if not path.is_file():
        raise InputError(f"{path.name} is missing; copy the whole checkpoint again")
    with path.open("rb") as file:
        start = file.read(512).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not path.stat().st_size:
        raise InputError(f"{path.name} is empty; download or copy it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    if start.startswith(b"<") and b"\0" not in start:  # a safetensors file may start with any byte
        raise InputError(
            f"{path.name} is an HTML page, probably an error or sign-in page that was saved in the file's place; "
            "download it again in a browser"
        )


@contextmanager
def open_safetensors(path: Path, *, mapped: bool = False) -> Iterator[Tensors]:
    check_file(path)
    try:
        with safe_open(path, "pt") as file:

            def read(key: str) -> torch.Tensor:
                # Only convolutions are worth mapping. A linear layer's rounding would depend on its place in the file.
                tensor = file.get_tensor(key)
                return tensor if mapped and tensor.ndim > 2 else tensor.clone()

            keys = file.keys()
            yield {key: StoredTensor(tuple(file.get_slice(key).get_shape()), partial(read, key)) for key in keys}
    except SafetensorError as error:
        raise damaged(path.name, error) from None
