"""What the findings of `dpa check` are made of. Each names its cure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpa_ros.config.fields import suggestion

OK, WARN, FAIL = "ok", "warn", "FAIL"
_RANGE_MARGIN = 0.1  # of the training range's width


@dataclass(frozen=True)
class Finding:
    level: str
    subject: str
    text: str

    def __str__(self) -> str:
        line = f"{self.level:<5}{self.subject}: {self.text}"
        return "".join(letter if letter.isprintable() else " " for letter in line)


@dataclass(frozen=True)
class Topic:
    """One of the config's topics, as the graph shows it."""

    name: str
    wanted_type: str
    endpoint_types: Sequence[str]  # one for each publisher of an input, or subscriber of a command
    best_effort: bool = False
    needs_durability: bool = False
    publishers: Sequence[str] = ()  # the nodes that publish on a command topic
    alternatives: Sequence[str] = ()  # other topics of the wanted type

    def missing(self, verb: str, start: str) -> str:
        if self.wanted_type in self.endpoint_types:
            return ""
        if self.endpoint_types:
            found = ", ".join(sorted(set(self.endpoint_types)))
            return f"it carries {found}, not {self.wanted_type}; name another topic, or set its `transport` or `type`"
        others = f"; others of its type: {', '.join(self.alternatives[:8])}" if self.alternatives else ""
        hint = suggestion(self.name, self.alternatives) or others
        return f"nothing {verb}; {start}, and check the name and ROS_DOMAIN_ID{hint}"


def outside_range(names: Sequence[str], values: np.ndarray, lows: Sequence[float], highs: Sequence[float]) -> str:
    """Names the values that training never came near, or nothing."""
    outside = [
        f"{name} is {value:.3g}, where training saw {low:.3g} to {high:.3g}"
        for name, value, low, high in zip(names, values, lows, highs, strict=True)
        if low < high and not low - _RANGE_MARGIN * (high - low) <= value <= high + _RANGE_MARGIN * (high - low)
    ]
    return "; ".join(outside[:8])
