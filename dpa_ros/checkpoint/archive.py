"""Reading what `torch.save` wrote, without running any of it and without touching tensors that are not needed."""

from __future__ import annotations

import io
import math
import pickle
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dpa_ros.checkpoint.tensors import StoredTensor, Tensors, check_file, damaged, unwrapped
from dpa_ros.errors import InputError

MAX_PICKLE_BYTES = 64 * 2**20
MAX_CONFIG_NODES = 100_000
MAX_CONFIG_DEPTH = 32
_MAX_AXES = 16
_MAX_EXTENT = 2**48
_CHUNK_BYTES = 2**20
_ENCRYPTED = 0x1  # among a zip entry's flags

_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "BoolStorage": torch.bool,
}
_TYPE_NAMES = ("dict", "list", "tuple", "int", "long", "float", "bool", "str", "unicode", "bytes", "object")
# Each of these is allowed only as an `_Inert`: nothing is imported, and nothing of that name runs.
_INERT_GLOBALS = {
    "omegaconf.dictconfig": ("DictConfig",),
    "omegaconf.listconfig": ("ListConfig",),
    "omegaconf.nodes": ("AnyNode", "StringNode", "IntegerNode", "FloatNode", "BooleanNode"),
    "omegaconf.base": ("ContainerMetadata", "Metadata"),
    "typing": ("Any", "Dict", "List"),
    "dill._dill": ("_load_type",),
    "_codecs": ("encode",),  # spells the bytes of nested pickles, which inference does not need
    # robomimic keeps its best scores as NumPy scalars.
    "numpy": ("dtype",),
    "numpy.core.multiarray": ("scalar",),
    "numpy._core.multiarray": ("scalar",),
    "builtins": _TYPE_NAMES,
    "__builtin__": _TYPE_NAMES,
}


class _Inert:
    """Takes any arguments, and keeps its pickled state as data."""

    state: object = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Storage(NamedTuple):
    record: zipfile.ZipInfo
    dtype: torch.dtype


# The C unpickler sizes its memo by an index that it reads, so one damaged byte can cost gigabytes.
class _Unpickler(pickle._Unpickler):
    def __init__(self, archive: zipfile.ZipFile, root: str, label: str) -> None:
        super().__init__(io.BytesIO(archive.read(f"{root}/data.pkl")))
        self._archive, self._root, self._label = archive, root, label

    def find_class(self, module: str, name: str) -> Any:
        if name in _INERT_GLOBALS.get(module, ()):
            return type(name, (_Inert,), {})  # a class of its own, since a pickle may set attributes on it
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "collections", "defaultdict" | "Counter":  # the second is in a learning rate schedule's state
                return lambda *factory: {}
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *flags: self._tensor(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *flags: tensor
        raise InputError(
            f"{self._label} asks for the global {f'{module}.{name}'!r}, which is not on the allow-list, because "
            "loading it could run code; save only state dicts and plain settings"
        )

    def persistent_load(self, key: Any) -> _Storage:
        _, dtype, record, *_ = key
        entry = self._archive.getinfo(f"{self._root}/data/{record}")
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("a tensor is packed as torch.save never packs one")
        return _Storage(entry, dtype)

    def _tensor(self, storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> StoredTensor:
        # An axis of length 0 or 1 hides its stride, and the other lengths, from the check of the span.
        is_possible = all(type(number) is int and 0 <= number < _MAX_EXTENT for number in (offset, *shape, *strides))
        if not is_possible or len(shape) > _MAX_AXES or math.prod(filter(None, shape)) >= _MAX_EXTENT:
            raise ValueError("a tensor has an impossible shape")
        count, stored = math.prod(shape), storage.record.file_size // storage.dtype.itemsize
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if count else 0
        if max(count, offset + span) > stored:
            raise ValueError("a tensor is larger than its data")
        return StoredTensor(tuple(shape), partial(self._read, storage, offset, span, shape, strides))

    def _read(
        self, storage: _Storage, offset: int, span: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> torch.Tensor:
        values = torch.empty(span, dtype=storage.dtype)
        target = values.view(torch.uint8).numpy().data
        with self._archive.open(storage.record) as file:
            file.seek(offset * storage.dtype.itemsize)
            for start in range(0, len(target), _CHUNK_BYTES):
                wanted = min(_CHUNK_BYTES, len(target) - start)
                if len(chunk := file.read(wanted)) < wanted:
                    raise EOFError("a tensor ends early")
                target[start : start + wanted] = chunk
        return values.as_strided(shape, strides)


@contextmanager
def open_archive(path: Path) -> Iterator[object]:
    """What the file holds, with a `StoredTensor` in each tensor's place."""
    check_file(path)
    with path.open("rb") as file:
        if not (start := file.read(200)).startswith(b"PK"):
            if start.isascii() and (text := " ".join(start.decode().split())).isprintable():
                raise InputError(
                    f"{path.name} is text, not a checkpoint; download or copy it again. It begins {text!r}"
                )
            raise InputError(
                f"{path.name} is not a checkpoint that dpa_ros reads: it is no zip archive, as torch.save has written "
                "since torch 1.6; if it is a compressed folder, unpack it first"
            )
        try:
            with zipfile.ZipFile(file) as archive:
                yield _unpickle(archive, path.name)
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError, OSError) as error:
            raise damaged(path.name, error) from None


def _unpickle(archive: zipfile.ZipFile, label: str) -> object:
    pickles = [record for record in archive.infolist() if record.filename.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise InputError(f"{label} is a zip archive that torch.save did not write; unpack it first")
    if pickles[0].file_size > MAX_PICKLE_BYTES:
        raise InputError(f"{label} holds over {MAX_PICKLE_BYTES // 2**20} MiB besides tensors; save it with less")
    try:
        return _Unpickler(archive, pickles[0].filename.partition("/")[0], label).load()
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise damaged(label, error) from None


def state_dict(values: object, label: str) -> Tensors:
    """`values` as a table of tensors, under the names that they had before PyTorch wrapped the model."""
    if not isinstance(values, dict) or not values:
        raise InputError(f"{label} is not a state dict; dpa_ros needs what `torch.save(nets.state_dict(), ...)` writes")
    if others := [key for key, value in values.items() if not (type(key) is str and isinstance(value, StoredTensor))]:
        raise InputError(
            f"{label} is not a state dict: its entry {others[0]!r} is no tensor; dpa_ros reads bare state dicts of "
            "the Diffusion Policy notebooks, Stanford workspaces with `cfg` and `state_dicts`, and robomimic's files"
        )
    return unwrapped(values)


def plain_config(tree: object) -> object:
    """A pickled OmegaConf tree as dicts, lists and scalars."""
    remaining = MAX_CONFIG_NODES

    def convert(node: object, depth: int) -> object:
        nonlocal remaining
        remaining -= 1
        if remaining < 0 or depth > MAX_CONFIG_DEPTH:
            raise InputError(
                f"cfg has over {MAX_CONFIG_NODES:,} entries or {MAX_CONFIG_DEPTH} levels, too many for a training "
                "config; the file is probably damaged"
            )
        if isinstance(node, _Inert) and isinstance(node.state, dict):
            node = node.state.get("_content", node.state.get("_val"))
        if isinstance(node, dict):
            return {key: convert(value, depth + 1) for key, value in node.items()}
        if isinstance(node, (list, tuple)):
            return [convert(value, depth + 1) for value in node]
        return node

    return convert(tree, 0)
