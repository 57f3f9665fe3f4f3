"""Reading a checkpoint's settings, so that a missing, mistyped or unknown one is refused by its full name."""

from __future__ import annotations

import difflib
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml

from dpa_ros.checkpoint.tensors import check_file, damaged
from dpa_ros.errors import InputError
from dpa_ros.spec.base import MAX_VECTOR_SIZE, Names, Number, Numbers, checked, listing, whole
from dpa_ros.util.text import one_line

MAX_JSON_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20  # PyYAML takes seconds for each
_Size = Annotated[int, whole(1, MAX_VECTOR_SIZE)]  # small enough to allocate
_REQUIRED: Any = object()


class Config:
    """One table of settings. A getter with no default insists on its key; one whose default is None allows null."""

    def __init__(self, values: object, name: str, separator: str = ".") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{name} must be a table of settings, not {reprlib.repr(values)}")
        self.name = name
        self._values: dict[str, Any] = {str(key): value for key, value in values.items()}
        self._prefix = name + separator
        self._asked: set[str] = set()

    @classmethod
    def read(cls, path: Path) -> Config:
        """From a JSON or YAML file."""
        if is_json := path.suffix == ".json":
            check_file(path)
        if path.stat().st_size > (limit := MAX_JSON_BYTES if is_json else MAX_YAML_BYTES):
            raise InputError(f"{path.name} is over {limit // 2**20} MiB, too large to be a policy's settings")
        try:
            values = json.loads(path.read_bytes()) if is_json else yaml.load(path.read_bytes(), _YamlLoader)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            language = "JSON" if is_json else "YAML"
            raise InputError(f"{path.name} is not valid {language} ({one_line(error)}); mend or replace it") from None
        return cls({} if values is None else values, path.name, ": ")

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def names(self) -> list[str]:
        return list(self._values)

    def full_name(self, key: str) -> str:
        return self._prefix + key

    def fill_in(self, defaults: Mapping[str, object]) -> dict[str, object]:
        """Gives each absent or null setting its default, and returns those that needed it."""
        filled = {key: value for key, value in defaults.items() if key not in self}
        self._values |= filled
        return filled

    def accept(self, aliases: Mapping[str, str]) -> None:
        """Takes each alias for the setting that it stands for."""
        for alias, key in aliases.items():
            if alias in self:
                if key in self:
                    raise InputError(f"{self.full_name(alias)} and {key} are the same setting; keep one")
                self._values[key] = self._values.pop(alias)

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        self._asked.add(key)
        if key not in self._values and default is _REQUIRED:
            raise InputError(f"{self.full_name(key)} is missing; add it")
        value = self._values.get(key, default)
        if isinstance(value, str) and value.startswith("${"):
            raise InputError(
                f"{self.full_name(key)} is the unresolved reference {reprlib.repr(value)}; "
                "call OmegaConf.resolve on the config, and save the checkpoint again"
            )
        return value

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        return checked(self.full_name(key), self.value(key, default), kind | None if default is None else kind)

    def flag(self, key: str, default: Any = _REQUIRED) -> bool:
        return self.get(key, bool, default)

    def integer(self, key: str, default: Any = _REQUIRED) -> int:
        return self.get(key, int, default)

    def size(self, key: str) -> int:
        return self.get(key, _Size)

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        return self.get(key, Number, default)

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        return self.get(key, str, default)

    def numbers(self, key: str) -> tuple[float, ...]:
        return self.get(key, Numbers)

    def texts(self, key: str) -> tuple[str, ...]:
        return self.get(key, Names)

    def sizes(self, key: str, count: int | None = None, default: Any = _REQUIRED) -> Any:
        """A tuple of `count` sizes. An explicit null is None if there is a default."""
        what = f"a list of {count or 'one or more'} whole number{'s' * (count != 1)} from 1 to {MAX_VECTOR_SIZE}"
        kind: Any = Annotated[tuple[_Size, ...], listing(what, count or 1, count)]
        return self.get(key, kind if default is _REQUIRED else kind | None, default)

    def choice(self, key: str, choices: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.value(key, default)
        if value not in list(choices):
            shown = repr(value) if isinstance(value, str) else reprlib.repr(value)
            raise InputError(
                f"{self.full_name(key)} = {shown} is not supported; dpa_ros runs {' or '.join(map(repr, choices))}"
            )
        return value

    def table(self, key: str, default: Any = _REQUIRED) -> Config:
        return Config(self.value(key, default), self.full_name(key))

    def tables(self, key: str) -> list[Config]:
        return [Config(item, f"{self.full_name(key)}[{index}]") for index, item in enumerate(self.get(key, list))]

    def ignore(self, *keys: str) -> None:
        self._asked.update(keys)

    def insist(self, only_values: Mapping[str, object]) -> None:
        """Refuses each of these options unless it is absent or has the one value that is implemented."""
        for key, value in only_values.items():
            self.choice(key, [value], value)

    def refuse_unknown(self, harmless: Iterable[str] = ()) -> None:
        """Refuses any setting that no getter has asked for, unless it is null or known not to affect the actions."""
        known = self._asked.union(harmless)
        for key in self._values:
            if key in self and key not in known:
                guess = difflib.get_close_matches(key, sorted(known), n=1, cutoff=0.75)
                cure = f"did you mean {guess[0]}?" if guess else "remove it only if it has no effect on inference"
                raise InputError(f"{self.full_name(key)} is not an option that dpa_ros implements; {cure}")


def read_text(path: Path) -> str:
    """A tokenizer's file."""
    check_file(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over {MAX_JSON_BYTES // 2**20} MiB, too large to be CLIP's tokenizer")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise damaged(str(path), error) from None


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"{key.value} is set a second time on line {key.start_mark.line + 1}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        """PyYAML takes 016 for octal."""
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else super().construct_yaml_int(node)


_YamlLoader.add_constructor("tag:yaml.org,2002:int", _YamlLoader.construct_yaml_int)
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?\d+$"), list("-+0"))

# PyYAML takes 1e-4 and -.5 for text.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*[eE][-+]?\d+|\.\d+([eE][-+]?\d+)?)$"), list("-+.0123456789")
)
