"""Reading a robot's YAML file into flat parameter names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dpa_ros.config.fields import declarations, suggestion
from dpa_ros.config.settings import NodeSettings
from dpa_ros.config.text_file import read_text
from dpa_ros.errors import InputError
from dpa_ros.util.files import user_path
from dpa_ros.util.text import one_line

MAX_CONFIG_BYTES = 256 * 1024
_MAX_DEPTH = 12
_MAX_ENTRIES = 20_000
_EMPTY: tuple[object, ...] = ("", "~", "null", {})
_SECTION = "ros__parameters"
_GROUPS = {name.partition(".")[0] for name in declarations(NodeSettings) if "." in name}
_NAMES = {*declarations(NodeSettings), *_GROUPS}


def read_config(path: str | Path, node_name: str = "policy_node") -> dict[str, object]:
    """Takes a ROS parameter file or bare parameters. Files that it names are looked for beside it."""
    path = user_path(path)
    text = read_text(path, "config", MAX_CONFIG_BYTES).replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no parameters; `dpa init CHECKPOINT` writes a config to start from")
    entries = []
    for entry in _leaves(document, ()):
        entries.append(entry)
        if len(entries) > _MAX_ENTRIES or len(entry[0]) > _MAX_DEPTH:
            raise InputError(f"{path} has over {_MAX_ENTRIES} entries or {_MAX_DEPTH} levels; is it a robot's config?")
    values = _own_section(entries, node_name, path)
    masks = [name for name in values if name.startswith("inputs.") and name.endswith(".mask")]
    checkpoints = [name for name in values if name.rpartition(".")[2] == "checkpoint"]  # the skills' too
    for name in (*checkpoints, "urdf", "record", *masks):
        if isinstance(value := values.get(name), str):
            beside = path.parent / user_path(value)
            # A checkpoint may also be a name or a hub id, and `pusht` stays the bundled one.
            if name not in checkpoints or (value != "pusht" and beside.exists()):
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


def _leaves(tree: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(tree, dict) and tree and len(keys) <= _MAX_DEPTH:
        for key, branch in tree.items():
            yield from _leaves(branch, (*keys, str(key)))
    elif isinstance(tree, list):
        # Aliases can make a nested list too large to print in an error.
        yield keys, [item if isinstance(item, str) else None for item in tree]
    else:
        yield keys, {".inf": "inf", "-.inf": "-inf"}.get(tree.lower(), tree) if isinstance(tree, str) else tree


def _split(keys: tuple[str, ...]) -> tuple[str | None, tuple[str, ...]]:
    """The full name of the node whose section holds a parameter, if any does, and the parameter's own keys."""
    if _SECTION not in keys:
        return None, keys
    split = keys.index(_SECTION)
    return "/".join(keys[:split]).strip("/"), keys[split + 1 :]


def _check_section(entries: list[tuple[tuple[str, ...], Any]], full_name: str | None, path: Path) -> None:
    """Refuses what would be lost without a word. In braces, `max:1.5` is a key with no value."""
    seen = set()
    for keys, value in entries:
        node, own = _split(keys)
        if node != full_name or not own:
            continue
        name = ".".join(own)
        if value not in _EMPTY:
            if name in seen:
                raise InputError(f"{name!r} is given twice in {path}, nested and with dots; keep one")
            seen.add(name)
        elif not _may_be_empty(own):
            raise InputError(
                f"{name!r} in {path} has no value, and is no parameter; write `name: value` with a space after the "
                f"colon, and decimals with a point{suggestion(name, declarations(NodeSettings))}"
            )


def _may_be_empty(keys: tuple[str, ...]) -> bool:
    """Whether they name a parameter or a heading."""
    words = ".".join(keys).split(".")
    if words[0] in _GROUPS and len(keys) <= 2:
        return not re.search(r"[:=]|^\d+$", keys[-1])
    return (words[0] if len(words) == 1 else f"{words[0]}.<name>.{words[-1]}") in _NAMES


def _own_section(entries: list[tuple[tuple[str, ...], Any]], node_name: str, path: Path) -> dict[str, object]:
    sections: dict[str, dict[str, object]] = {}
    full_names: dict[str, str] = {}
    bare = {}
    for keys, value in (entry for entry in entries if entry[1] not in _EMPTY):
        full_name, own = _split(keys)
        if full_name is None:
            bare[".".join(own)] = value
            continue
        node = full_name.rpartition("/")[2]
        if full_names.setdefault(node, full_name) != full_name and node in (node_name, "policy_node", "*", "**"):
            raise InputError(f"{path} is for both {full_names[node]} and {full_name}; give each a file of its own")
        sections.setdefault(node, {})[".".join(own)] = value
    if not sections:
        _check_section(entries, None, path)
        return bare
    if bare:
        raise InputError(f"{next(iter(bare))!r} in {path} is outside `{_SECTION}`; indent it to lie under that")
    common = [node for node in ("**", "*") if node in sections]
    named = [node for node in sections if node not in common]
    chosen = [node for node in (node_name, "policy_node") if node in named][:1] or named
    if len(chosen) > 1:
        raise InputError(f"{path} has parameters for {', '.join(named)}, but none for {node_name}")
    values: dict[str, object] = {}
    for node in (*common, *chosen):
        _check_section(entries, full_names[node], path)
        values |= sections[node]
    return values
