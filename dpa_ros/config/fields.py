"""Settings as dataclass fields: one declaration gives the ROS parameter, the config check and the reference page.

Names are flat, as in ROS. A group of settings is repeated for each name that the user gives it:
`per_joint.elbow.scale` is the field `scale` of the entry `elbow` in the group `per_joint`.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dpa_ros.errors import InputError
from dpa_ros.util.files import user_path

T = TypeVar("T")
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_OTHER_TYPE = re.compile(
    r"true|false|yes|no|on|off|null|none|[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|\.inf|\.nan)", re.IGNORECASE
)


class ReadOnce(str):
    """A file's path that keeps what was first read from it, so that a running node does not depend on the disk."""

    data: bytes | None = None


@dataclass(frozen=True)
class Declaration:
    default: Any
    description: str
    bounds: tuple[float, float] | None = None
    choices: tuple[Any, ...] = ()
    is_address: bool = False  # a path or a topic: any text would pass for one, `false` too

    @property
    def allowed(self) -> str:
        return "{:.10g} to {:.10g}".format(*self.bounds) if self.bounds else ", ".join(map(str, self.choices))

    def field(self) -> Any:
        return dataclasses.field(default=self.default, metadata={"declaration": self})

    def checked(self, name: str, value: object) -> Any:
        """`value` in the declared type. `10` serves for `10.0`, and so does the text that a launch file passes."""
        if isinstance(self.default, tuple):
            return self._checked_list(name, value)
        kind = type(self.default)
        if (converted := _converted(value, kind)) is None or (converted == "" and self.default):
            raise InputError(f"{name} must be {_WANTED[kind]}, not {value!r}")
        if self.bounds and not self.bounds[0] <= converted <= self.bounds[1]:
            raise InputError(f"{name} must be from {self.allowed}, not {value!r}")
        if self.choices and (converted := kind(str(converted).lower())) not in (*self.choices, self.default):
            hint = suggestion(converted, self.choices) if kind is str else ""
            raise InputError(f"{name} must be one of {self.allowed}, not {value!r}{hint}")
        if self.is_address and not is_name(converted):
            raise InputError(f"{name} must be a path or a name, not {value!r}; give one, or leave {name} out")
        return value if isinstance(value, ReadOnce) else converted

    def _checked_list(self, name: str, value: object) -> tuple[Any, ...]:
        """A default of one number stands for a list of any length. ROS has no empty list, and shows one as ['']."""
        is_list, count = isinstance(value, (list, tuple, array)), len(self.default)
        kind = type(self.default[0]) if count else str
        items = [_converted(item, kind) for item in (value if is_list else [value])]  # type: ignore[attr-defined]
        if kind is float:
            if None in items or not items or count not in (1, len(items)):
                raise InputError(
                    f"{name} must be a list of {count if count > 1 else 'one or more'} numbers, not {value!r}"
                )
        elif items == [""]:
            return ()
        elif not all(items) or ((self.is_address or not is_list) and not all(map(is_name, items))):
            raise InputError(f"{name} must be a list of names, such as [a, b], not {value!r}")
        return tuple(items)


def setting(default: T, description: str, bounds: tuple[float, float] | None = None, choices: Iterable[T] = ()) -> T:
    return Declaration(default, description, bounds, tuple(choices)).field()


def address(default: T, description: str) -> T:
    """A path or a topic."""
    return Declaration(default, description, is_address=True).field()


def group(entry: type[T]) -> Mapping[str, T]:
    return dataclasses.field(default_factory=dict, metadata={"entry": entry})


def declarations(kind: Any) -> dict[str, Declaration]:
    """By name, with `<name>` standing for a group's entry."""
    found = _plain(kind)
    for prefix, entry in _groups(kind).items():
        found |= {f"{prefix}.<name>.{name}": declaration for name, declaration in _plain(entry).items()}
    return found


def parse(kind: type[T], values: Mapping[str, object]) -> T:
    """Checks flat `values` against the declarations of `kind`, and fills in the defaults."""
    if blanks := [name for name, value in values.items() if value is None]:
        raise InputError(
            f"the config leaves {', '.join(blanks)} empty; a blank is never taken for a default, so fill in each"
        )
    plain, groups = _plain(kind), _groups(kind)
    given: dict[str, Any] = {}
    entries: dict[str, dict[str, dict[str, Any]]] = {prefix: {} for prefix in groups}
    for name, value in values.items():
        prefix, entry, field = _split(name)
        if name in plain:
            given[name] = plain[name].checked(name, value)
        elif prefix in groups and entry and (declaration := _plain(groups[prefix]).get(field)):
            entries[prefix].setdefault(entry, {})[field] = declaration.checked(name, value)
        else:
            raise InputError(f"there is no parameter {name!r}{_nearest(kind, name) or '; see docs/reference.md'}")
    for prefix, named in entries.items():
        given[prefix] = {entry: groups[prefix](**fields) for entry, fields in named.items()}
    return kind(**given)


def flatten(settings: Any) -> Iterator[tuple[str, Any, Declaration]]:
    for name, declaration in _plain(settings).items():
        yield name, getattr(settings, name), declaration
    for prefix in _groups(settings):
        for entry, fields in getattr(settings, prefix).items():
            for name, value, declaration in flatten(fields):
                yield f"{prefix}.{entry}.{name}", value, declaration


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def check_known(where: str, names: Iterable[str], known: Sequence[str], what: str) -> None:
    for name in names:
        if name not in known:
            listed = ", ".join(dict.fromkeys(known)) or "none"
            raise InputError(f"{where} names {name!r}, but {what} are {listed}{suggestion(name, known)}")


def is_name(text: str) -> bool:
    """False for what its writer meant as a number, a truth value or nothing."""
    return not _OTHER_TYPE.fullmatch(text)


def read_file(path: str | Path, what: str, max_bytes: int) -> bytes:
    """A file that a setting names."""
    if isinstance(path, ReadOnce) and path.data is not None:
        return path.data
    try:
        with user_path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is over {max_bytes // 1024} KiB, too large for a {what}; is it the right file?")
    if isinstance(path, ReadOnce):
        path.data = data
    return data


def _converted(value: Any, kind: type) -> Any:
    """None if it is no value of that kind."""
    if kind is str:  # ROS reads the joint `1` as a number
        return str(value).strip() if isinstance(value, str) or type(value) is int else None
    with suppress(msgspec.ValidationError, ValueError, OverflowError):
        if isinstance(value, str):  # YAML has more ways to write a number than JSON, such as .5 and .inf
            value = value.strip() if kind is bool else float(value.lower().replace(".inf", "inf"))
        converted: Any = msgspec.convert(float(value) if isinstance(value, float) else value, kind, strict=False)
        return None if math.isnan(converted) else converted
    return None


def _plain(kind: Any) -> dict[str, Declaration]:
    return {f.name: f.metadata["declaration"] for f in dataclasses.fields(kind) if "declaration" in f.metadata}


def _groups(kind: Any) -> dict[str, Any]:
    return {f.name: f.metadata["entry"] for f in dataclasses.fields(kind) if "entry" in f.metadata}


def _split(name: str) -> tuple[str, str, str]:
    # An entry's name may hold dots of its own, as `observation.images.top` does.
    prefix, _, rest = name.partition(".")
    entry, _, field = rest.rpartition(".")
    return prefix, entry, field


def _nearest(kind: Any, name: str) -> str:
    prefix, entry, field = _split(name)
    if prefix in _groups(kind) and entry:
        fields = _plain(_groups(kind)[prefix])
        close = difflib.get_close_matches(field, list(fields), n=1)
        return f"; did you mean {f'{prefix}.{entry}.{close[0]}'!r}?" if close else f"; use one of {', '.join(fields)}"
    return suggestion(name, (known.replace("<name>", entry or field or "<name>") for known in declarations(kind)))
