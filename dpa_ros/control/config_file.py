"""Reading a robot's YAML file into flat parameter names."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dpa_ros.control.fields import declarations, suggestion
from dpa_ros.control.settings import Settings
from dpa_ros.errors import InputError
from dpa_ros.files import user_path

MAX_CONFIG_BYTES = 256 * 1024
_MAX_DEPTH = 12
_MAX_ENTRIES = 20_000
_EMPTY: tuple[object, ...] = ("", "~", "null", {})
_SECTION = "ros__parameters"
_GROUPS = {name.partition(".")[0] for name in declarations(Settings) if "." in name}
_NAMES = {*declarations(Settings), *_GROUPS}


def read_config(path: str | Path, node_name: str = "policy_node") -> dict[str, object]:
    """Takes a ROS parameter file or bare parameters. Files that it names are looked for beside it."""
    path = user_path(path)
    try:
        document = yaml.load(_text(path), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no parameters; `dpa init CHECKPOINT` writes a config to start from")
    entries = []
    for entry in _leaves(document, ()):
        entries.append(entry)
        if len(entries) > _MAX_ENTRIES or len(entry[0]) > _MAX_DEPTH:
            raise InputError(f"{path} has over {_MAX_ENTRIES} entries or {_MAX_DEPTH} levels; is it a robot's config?")
    values = _own_section([entry for entry in entries if not _is_blank(*entry)], node_name, path)
    for name, value in values.items():
        if value in _EMPTY:
            raise InputError(
                f"{name!r} in {path} has no value, and is no parameter{suggestion(name, declarations(Settings))}; "
                "write `name: value` with a space after the colon, and decimals with a point"
            )
    for name in ("checkpoint", "urdf"):
        if isinstance(value := values.get(name), str):
            beside = path.parent / user_path(value)
            # A checkpoint may also be a name or a hub id, and `pusht` stays the bundled one.
            if name == "urdf" or (value != "pusht" and beside.exists()):
                values[name] = str(beside)
    return values


class _Loader(yaml.BaseLoader):
    """Leaves values as text, so that joints called `y`, `no` or `01` keep their names, and refuses a double key."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    raise yaml.YAMLError(f"{key.value!r} is given twice, again on line {key.start_mark.line + 1}")
                seen.add(key.value)
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", {})
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise yaml.YAMLError(f"`<<` takes mappings, on line {node.start_mark.line + 1}")
            mapping = {**source, **mapping}
        return mapping


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over {MAX_CONFIG_BYTES // 1024} KiB, too large for a config; name the YAML file")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _leaves(tree: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(tree, dict) and tree and len(keys) <= _MAX_DEPTH:
        for key, branch in tree.items():
            yield from _leaves(branch, (*keys, str(key)))
    elif isinstance(tree, list):
        # Aliases can make a nested list too large to print in an error.
        yield keys, [item if isinstance(item, str) else None for item in tree]
    else:
        yield keys, {".inf": "inf", "-.inf": "-inf"}.get(tree.lower(), tree) if isinstance(tree, str) else tree


def _is_blank(keys: tuple[str, ...], value: Any) -> bool:
    """Whether this is a parameter or a heading that was left empty. In braces, `max:1.5` is a key with no value too."""
    if value not in _EMPTY:
        return False
    own = keys[keys.index(_SECTION) + 1 :] if _SECTION in keys else keys
    if len(own) == 2 and own[0] in _GROUPS:
        return not any(mark in own[1] for mark in ":=")
    words = ".".join(own).split(".")
    return not own or (words[0] if len(words) == 1 else f"{words[0]}.<name>.{words[-1]}") in _NAMES


def _own_section(entries: list[tuple[tuple[str, ...], Any]], node_name: str, path: Path) -> dict[str, object]:
    sections: dict[str, dict[str, object]] = {}
    full_names: dict[str, str] = {}
    bare: dict[str, object] = {}
    for keys, value in entries:
        if _SECTION in keys:
            split = keys.index(_SECTION)
            full_name = "/".join(keys[:split]).strip("/")
            node = full_name.rpartition("/")[2]
            if node in (node_name, "policy_node", "*", "**") and full_names.setdefault(node, full_name) != full_name:
                raise InputError(f"{path} is for both {full_names[node]} and {full_name}; give each a file of its own")
            section, name = sections.setdefault(node, {}), ".".join(keys[split + 1 :])
        else:
            section, name = bare, ".".join(keys)
        if name in section:
            raise InputError(f"{name!r} is given twice in {path}, nested and with dots; keep one")
        section[name] = value
    if not sections:
        return bare
    if bare:
        raise InputError(f"{next(iter(bare))!r} in {path} is outside `{_SECTION}`; indent it to lie under that")
    common = sections.pop("**", {}) | sections.pop("*", {})
    for name in (node_name, "policy_node"):
        if name in sections:
            return common | sections[name]
    if len(sections) > 1:
        raise InputError(f"{path} has parameters for {', '.join(sections)}, but none for {node_name}")
    return common | next(iter(sections.values()), {})
