"""Writing a config with comments. Depths count from `ros__parameters`."""

from __future__ import annotations

import json
import math
import textwrap

from dpa_ros.config.fields import declarations
from dpa_ros.config.settings import NodeSettings
from dpa_ros.util.text import printable

DECLARED = declarations(NodeSettings)


class ConfigText:
    def __init__(self, *heading: str) -> None:
        self._lines = [*(f"# {line}" for line in heading), "policy_node:", "  ros__parameters:"]

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def gap(self) -> None:
        self._lines.append("")

    def note(self, text: str, depth: int = 0) -> None:
        indent = "  " * (depth + 2) + "# "
        self._lines.extend(textwrap.wrap(printable(text), 116, initial_indent=indent, subsequent_indent=indent))

    def put(self, key: str, value: object = None, depth: int = 0, *, active: bool = True) -> None:
        self._lines.append(f"{'  ' * (depth + 2)}{'' if active else '# '}{key}: {as_yaml(value)}".rstrip())

    def propose(self, key: str, value: object, reason: str, depth: int = 0) -> None:
        self.put(key, value, depth)
        self._lines[-1] += f"  # proposal: {reason}"

    def name(self, name: str) -> None:
        """Opens an entry of a group. A checkpoint may call it anything."""
        self.put(as_yaml(name), depth=1)

    def explain(self, name: str, value: object, depth: int = 0, *, active: bool = True) -> None:
        declaration = DECLARED[name]
        self.note(declaration.description + (f" One of {declaration.allowed}." if declaration.choices else ""), depth)
        self.put(name.rpartition(".")[2], value, depth, active=active)

    def defaults(self, *names: str, depth: int = 0, active: bool = True) -> None:
        for name in names:
            self.explain(name, DECLARED[name].default, depth, active=active)


def as_yaml(value: object) -> str:
    """YAML has more line breaks than JSON knows of, so JSON's own escapes are not enough."""
    if value is None:
        return ""
    return ".inf" if value == math.inf else printable(json.dumps(value, ensure_ascii=False))
