"""What every part of a spec is made with: the limits, and types that carry their bounds and their wording."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import field
from functools import cache
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from dpa_ros.errors import InputError

MAX_INPUTS = 64
MAX_IMAGE_SIDE = 4096
MAX_VECTOR_SIZE = 8192
MAX_HORIZON = 1024
MAX_OBS_STEPS = 64
_FLOAT32_MAX = 3.4e38
_WANTED = {bool: "true or false", int: "a whole number", str: "text", list: "a list"}


def whole(low: int, high: int, title: str | None = None) -> Meta:
    return Meta(ge=low, le=high, title=title, description=f"a whole number from {low} to {high}")


def listing(what: str, least: int = 1, most: int | None = None) -> Meta:
    return Meta(min_length=least, max_length=most, description=what)


Number = Annotated[float, Meta(gt=-_FLOAT32_MAX, lt=_FLOAT32_MAX, description="a finite number")]
Positive = Annotated[float, Meta(gt=0, lt=_FLOAT32_MAX, description="a positive number")]
Fraction = Annotated[float, Meta(gt=0, lt=1, description="a number between 0 and 1")]
# Whole numbers stay whole, since a checkpoint's fingerprint goes by how they are written.
Numbers = Annotated[tuple[Number | Annotated[int, whole(-(2**62), 2**62)], ...], listing("a list of finite numbers")]
Names = Annotated[tuple[str, ...], listing("a list of names", 0)]


def checked(name: str, value: object, kind: Any) -> Any:
    """`value` as that type, which is one of the above, a plain one, or either or None."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError):
        raise InputError(f"{name} must be {_meta(kind).description}, not {reprlib.repr(value)}") from None


def _meta(kind: Any) -> Meta:
    if get_origin(kind) is Annotated:
        return kind.__metadata__[-1]
    return Meta(description=_WANTED[kind]) if kind in _WANTED else _meta(get_args(kind)[0])


def added(default: Any) -> Any:
    """A field that the first release lacked. A file may leave it out, and at its default it changes no fingerprint."""
    return field(default=default, metadata={"added": True})


@cache
def value_types(part: type) -> dict[str, Any]:
    """Of the fields that hold values, and not other parts."""

    def holds_part(kind: Any) -> bool:
        return SpecPart in getattr(kind, "__mro__", ()) or any(map(holds_part, get_args(kind)))

    return {name: kind for name, kind in get_type_hints(part, include_extras=True).items() if not holds_part(kind)}


class SpecPart:
    """Base of the spec's dataclasses. Each field is checked against its type, and then `_check` says if they fit."""

    _owner = "the policy"

    def __post_init__(self) -> None:
        owner = self._owner.format_map(vars(self))
        for name, kind in value_types(cast(type, type(self))).items():
            value = msgspec.to_builtins(getattr(self, name), enc_hook=lambda array: array.tolist())
            checked(_meta(kind).title or f"the {name} of {owner}", value, kind)
        self._check()

    def _check(self) -> None:
        pass


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} {value!r} is not supported; use one of {', '.join(map(str, choices))}")
