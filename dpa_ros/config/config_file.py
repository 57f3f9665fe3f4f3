"""Reading a robot's YAML file into flat parameter names."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from dpa_ros.config.fields import declarations, is_name, read_file, suggestion
from dpa_ros.config.settings import NodeSettings
from dpa_ros.errors import InputError
from dpa_ros.util.files import user_path
from dpa_ros.util.text import one_line

logger = logging.getLogger(__name__)

MAX_CONFIG_BYTES = 256 * 1024
OWN_PARAMETERS = ("start_type_description_service", "qos_overrides.")  # rclpy declares these on every node
_MAX_DEPTH = 12
_MAX_ENTRIES = 20_000
_SECTION = "ros__parameters"
_NODE = "policy_node"
_DECLARED = declarations(NodeSettings)
_GROUPS = {name.partition(".")[0] for name in _DECLARED if "." in name}
_FILES = re.compile(r"urdf|record|inputs\..+\.mask|(skills\..+\.)?checkpoint")
# Those whose description says what it means to leave them empty.
_MAY_BE_BLANK = re.compile(
    r"sampler|engine|record|task|(inputs|controllers)\..+\.joints|skills\..+\.(checkpoint|task)"
    r"|per_joint\..+\.action_reference"
)

Entries = list[tuple[tuple[str, ...], Any]]  # each value with the keys that lead to it


def read_config(path: str | Path, node: str | None = None) -> dict[str, object]:
    """Takes a ROS parameter file or bare parameters. Files that it names are looked for beside it.

    `node` is the full name of the node that it is read for; None takes the one that the file names, and "" the one
    that it names in the root namespace. A blank that must be filled in is None, which `parse` refuses unless a value
    is laid over it.
    """
    path = user_path(path)
    sections = _sections(_read_entries(path), path)
    own = {name: _parameters(sections[name], path) for name in _matching(list(sections), node, path)}
    for first, later in combinations(own, 2):
        # From Jazzy on ROS lets the later section win, and before it the one that names the node.
        if later.endswith("*") and not first.endswith("*"):
            for name in (name for name, value in own[first].items() if own[later].get(name, value) != value):
                raise InputError(f"{name!r} in {path} differs under {first} and {later}; move {later} to the top")
    values = {name: value for section in own.values() for name, value in section.items()}
    for name, value in values.items():
        if _FILES.fullmatch(name) and isinstance(value, str) and value:
            beside = path.parent / user_path(value)
            # A checkpoint may also be a name or a hub id, and `pusht` stays the bundled one.
            is_here = beside.exists() or (path.parent / value.partition("/")[0]).is_dir()
            if (value != "pusht" and is_here) if name.endswith("checkpoint") else is_name(value):
                values[name] = str(beside.absolute())
    return values


class _Loader(yaml.BaseLoader):
    """Leaves values as text, so that joints called `y`, `no` or `01` keep their names, and refuses a double key."""

    def construct_scalar(self, node: Any) -> Any:
        if node.style is None and "\N{NO-BREAK SPACE}" in node.value:
            raise yaml.YAMLError(f"replace the one on line {node.start_mark.line + 1} with a plain space")
        return None if node.style is None and node.value.lower() in ("", "~", "null") else node.value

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


def _read_entries(path: Path) -> Entries:
    data = read_file(path, "config", MAX_CONFIG_BYTES)
    try:
        document = yaml.load(data, _Loader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text at byte {error.position}; save it as UTF-8") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = "has no-break spaces, as from a web page" if "\N{NO-BREAK SPACE}".encode() in data else ""
        raise InputError(f"{path} {cause and f'{cause}, and '}is not valid YAML: {one_line(error)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no parameters; `dpa init CHECKPOINT` writes a config to start from")
    entries = []
    for entry in _leaves(document, ()):
        entries.append(entry)
        if len(entries) > _MAX_ENTRIES or len(entry[0]) > _MAX_DEPTH:
            raise InputError(f"{path} has over {_MAX_ENTRIES} entries or {_MAX_DEPTH} levels; is it a robot's config?")
    return entries


def _leaves(tree: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(tree, dict) and tree and len(keys) <= _MAX_DEPTH:
        for key, branch in tree.items():
            yield from _leaves(branch, (*keys, str(key)))
    elif isinstance(tree, list):
        # Aliases can make a nested list too large to print in an error.
        yield keys, [item if isinstance(item, str) else None for item in tree]
    else:
        yield keys, None if tree == {} else tree


def _sections(entries: Entries, path: Path) -> dict[str, Entries]:
    """By the nodes that each is for, as the file spells that. Bare parameters are for every node."""
    sections: dict[str, Entries] = {}
    for keys, value in entries:
        if _SECTION in keys[:-1]:
            split = keys.index(_SECTION)
            sections.setdefault(re.sub("/+", "/", "/".join(keys[:split])), []).append((keys[split + 1 :], value))
    for keys, value in entries if sections else ():
        if _SECTION not in keys and (value is not None or keys[-1] in _DECLARED):
            raise InputError(f"{'.'.join(keys)!r} in {path} is outside `{_SECTION}`; indent it to lie under that")
    return sections or {"/**": [(keys, value) for keys, value in entries if _SECTION not in keys]}


def _matching(sections: list[str], node: str | None, path: Path) -> list[str]:
    """Those that ROS would give the node. If none of them names it, a plain `policy_node` serves in any namespace."""
    if not node:
        named = [name for name in sections if not name.endswith("*") and (node is None or "/" not in name.strip("/"))]
        # With a section for every node, those of other names are taken to be other nodes'.
        named = [name for name in named if name.rpartition("/")[2] == _NODE] or named * (named == sections)
        if len(named) > 1 and _NODE not in named:
            raise InputError(f"{path} is for both {named[0]} and {named[1]}; give each a file of its own")
        node = "/" + (named[0] if len(named) == 1 else _NODE).lstrip("/").replace("**", "any").replace("*", "any")

    def matches(name: str) -> bool:
        words = name.strip("/").split("/")
        pattern = "".join({"*": r"/\w+", "**": r"(/\w+)*"}.get(word, f"/{re.escape(word)}") for word in words)
        return name.count("**") <= _MAX_DEPTH and bool(re.fullmatch(pattern, node))

    is_named = any(matches(name) and not name.endswith("*") for name in sections)
    own = [name for name in sections if matches(name) or (not is_named and name in ("", _NODE))]
    if not own:
        cure = "mend the section's name, or the node's namespace"
        raise InputError(f"{path} has parameters for {', '.join(sections)}, but none for {node}; {cure}")
    if others := [name for name in sections if name not in own and name.endswith(("*", _NODE))]:
        logger.info("This node is %s, so it leaves out what %s has under %s", node, path, ", ".join(others))
    return own


def _parameters(entries: Entries, path: Path) -> dict[str, object]:
    """Refuses what would be lost without a word. In braces, `max:1.5` is a key with no value."""
    values: dict[str, object] = {}
    for keys, value in entries:
        name = ".".join(keys)
        group, *rest = name.split(".")
        if value is None and (f"{group}.<name>.{rest[-1]}" if len(rest) > 1 else name) not in _DECLARED:
            if not keys or (group in _GROUPS and len(keys) <= 2 and not re.search(r"[:=]|^\d+$", keys[-1])):
                continue  # a heading with nothing under it
            raise InputError(
                f"{name!r} in {path} has no value, and is no parameter; write `name: value` with a space after the "
                f"colon, and decimals with a point{suggestion(name, _DECLARED)}"
            )
        if name in values:
            raise InputError(f"{name!r} is given twice in {path}, nested and with dots; keep one")
        is_dumped = name.startswith(OWN_PARAMETERS) or (name, value) == ("config", "")  # by `ros2 param dump`
        if not is_dumped and (value is not None or not _MAY_BE_BLANK.fullmatch(name)):
            values[name] = value
    # Configs from `dpa init` before 0.3 say that this blank, with nothing beside it, means no controller.
    if [item for item in values.items() if item[0].startswith("controllers.arm.")] == [("controllers.arm.topic", None)]:
        del values["controllers.arm.topic"]
    return values
