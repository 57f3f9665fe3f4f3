"""Settings as dataclass fields: one declaration gives the ROS parameter, the config check and the reference page.

Names are flat, as in ROS. A group of settings is repeated for each name that the user gives it:
`per_joint.elbow.scale` is the field `scale` of the entry `elbow` in the group `per_joint`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from dpa_ros.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Declaration:
    default: Any
    description: str
    bounds: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()

    @property
    def allowed(self) -> str:
        if self.bounds:
            return "{:.10g} to {:.10g}".format(*self.bounds)
        return ", ".join(self.choices)

    def checked(self, name: str, value: object) -> Any:
        """`value` in the declared type. `10` serves for `10.0`, and so does the text that a launch file passes."""
        if isinstance(self.default, tuple) and self.default and isinstance(self.default[0], float):
            return _numbers(name, value, len(self.default))
        converted = _converted(value, type(self.default))
        if converted is None:
            raise InputError(f"{name} must be {_WANTED[type(self.default)]}, not {value!r}")
        if self.bounds and not self.bounds[0] <= converted <= self.bounds[1]:
            raise InputError(f"{name} must be from {self.allowed}, not {value!r}")
        if self.choices and (converted := converted.lower()) not in (*self.choices, self.default):
            hint = suggestion(converted, self.choices)
            raise InputError(f"{name} must be one of {self.allowed}, not {value!r}{hint}")
        return converted


def setting(default: T, description: str, bounds: tuple[float, float] | None = None, choices: Iterable[str] = ()) -> T:
    declaration = Declaration(default, description, bounds, tuple(choices))
    return dataclasses.field(default=default, metadata={"declaration": declaration})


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


_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list of names"}


def _numbers(name: str, value: object, count: int) -> tuple[float, ...]:
    """A default of one number stands for a list of any length."""
    items = value if isinstance(value, (list, tuple, array)) else [value]
    numbers = tuple(
        _converted(item.lower().replace(".inf", "inf") if isinstance(item, str) else item, float) for item in items
    )
    if None in numbers or not numbers or count not in (1, len(numbers)):
        raise InputError(f"{name} must be a list of {count if count > 1 else 'one or more'} numbers, not {value!r}")
    return numbers


def _converted(value: Any, kind: type) -> Any:
    if kind is bool:
        return {"true": True, "false": False}.get(str(value).strip().lower())
    if kind is tuple:
        items = [_converted(item, str) for item in (value if isinstance(value, (list, tuple)) else [value])]
        return None if None in items else tuple(item for item in items if item)
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        return None
    if kind is str:
        return str(value).strip()
    with contextlib.suppress(ValueError, OverflowError):
        number = float(value)
        if kind is float and not math.isnan(number):
            return number
        if kind is int and number.is_integer():
            return int(number)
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
