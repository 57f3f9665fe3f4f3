"""Joint limits from a URDF file."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree

from dpa_ros.config.fields import read_file, suggestion
from dpa_ros.config.joint_names import spellings
from dpa_ros.errors import InputError

MAX_URDF_BYTES = 16 * 2**20
_EXPAND = "expand a xacro file with `xacro` first"
_LIMIT_TAGS = ("limit", "safety_controller")
# Flaws that lose nothing, and that ROS's own reader passes: `--` in a comment, `&` in a plugin, a stray byte.
_HARMLESS = re.compile("^(WAR|NS)_|HYPHEN|ENTITY|NAME_REQUIRED|RESERVED_XML|ENCODING|INVALID_CHAR|DOCUMENT_END")
Element = Any  # lxml's


class UrdfLimits(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    speed: float = math.inf
    continuous: bool = False


def read_limits(path: str | Path, joints: Sequence[str], bounded: Collection[str] = ()) -> dict[str, UrdfLimits]:
    """A joint that neither turns freely nor has a range is refused, unless the config has `bounded` it."""
    urdf = _Urdf(path)
    found = {}
    for name in joints:
        limits = urdf.limits(joint := urdf.joint(name))
        if not limits.low < limits.high:
            if name not in bounded:
                raise InputError(
                    f"{urdf.about(joint)} has the type {joint.get('type', '')!r} and no range to move in; make it "
                    f"revolute or prismatic with <limit lower upper>, or set per_joint.{name}.min and max"
                )
            limits = UrdfLimits(speed=limits.speed)
        found[name] = limits
    return found


def continuous_joints(path: str | Path, joints: Sequence[str]) -> set[str]:
    """Those of `joints` that the file calls continuous. It need not have them all."""
    urdf = _Urdf(path)
    return {name for name in joints if any(joint.get("type") == "continuous" for joint in urdf.named(name))}


class _Urdf:
    def __init__(self, path: str | Path) -> None:
        self._path = path
        parser = etree.XMLParser(recover=True, resolve_entities=False, no_network=True)
        data, robot = read_file(path, "URDF", MAX_URDF_BYTES), None
        with suppress(etree.XMLSyntaxError):
            robot = etree.fromstring(data, parser)
        # The parser stops reporting after a hundred flaws, so it cannot be left to notice the end.
        if robot is not None and (robot.tag != "robot" or b"</robot" not in data.replace(b"\0", b"")):
            raise InputError(f"cannot read the URDF {path}: it has no whole <robot> element; is it cut short?")
        flaws = (flaw for flaw in parser.error_log if not _HARMLESS.search(flaw.type_name))
        if (flaw := next(flaws, None)) or robot is None:
            cause = f"{' '.join(flaw.message.split())}, on line {flaw.line}" if flaw else "it is not saved in UTF-8"
            raise InputError(f"cannot read the URDF {path}: {cause}; mend that")
        self._joints: dict[str, list[Element]] = {}
        # Only the robot's own children: <ros2_control> and <transmission> hold <joint> elements too.
        for joint in robot.findall("joint"):
            self._joints.setdefault(joint.get("name", "").strip(), []).append(joint)
        self._is_xacro = any(map(_is_macro, robot.iter("*")))

    def named(self, name: str) -> list[Element]:
        return next((self._joints[spelt] for spelt in spellings(name) if spelt in self._joints), [])

    def joint(self, name: str) -> Element:
        if not (found := self.named(name)):
            hint = f"; {_EXPAND}" if self._is_xacro else suggestion(name, self._joints)
            hint = hint or f"; its joints are {', '.join(map(repr, list(self._joints)[:12])) or 'none'}"
            raise InputError(f"the URDF {self._path} has no joint {name!r}{hint}")
        if len({self._own_limits(joint) for joint in found}) > 1:
            raise InputError(f"{self.about(found[0])} is there {len(found)} times, with different limits; keep one")
        return found[0]

    def about(self, joint: Element) -> str:
        return f"the joint {joint.get('name')!r} in the URDF {self._path}"

    def limits(self, joint: Element) -> UrdfLimits:
        """A mimic joint with no range of its own has that of the joint that it follows."""
        own, mimic = self._own_limits(joint), joint.find("mimic")
        if mimic is None or (own.low < own.high and not own.continuous) or not self.named(mimic.get("joint", "")):
            return own
        leader = self._own_limits(self.joint(mimic.attrib["joint"]))
        factor, offset = self._number(joint, mimic, "multiplier", 1), self._number(joint, mimic, "offset", 0)
        if leader.continuous or not leader.low < leader.high or not factor:
            return own
        low, high = sorted(factor * end + offset for end in (leader.low, leader.high))
        return UrdfLimits(low, high, min(own.speed, abs(factor) * leader.speed))

    def _own_limits(self, joint: Element) -> UrdfLimits:
        """With `low` not below `high` if the file gives the joint no range."""
        kind, limit = joint.get("type", "revolute"), joint.find("limit")
        macros = list(filter(_is_macro, joint.iterchildren("*")))
        hidden = any(inner.tag in _LIMIT_TAGS or "limit" in inner.tag for macro in macros for inner in macro.iter("*"))
        if "$" in kind or hidden or (macros and limit is None):
            raise InputError(f"{self.about(joint)} leaves its limits to xacro; {_EXPAND}")
        limit = etree.Element("limit") if limit is None else limit
        # CAD exporters write 0 where nothing was entered.
        speed = abs(self._number(joint, limit, "velocity", 0)) or math.inf
        if kind == "continuous":
            return UrdfLimits(speed=speed, continuous=True)
        if kind not in ("revolute", "prismatic"):
            return UrdfLimits(0, 0, speed)
        low, high = self._number(joint, limit, "lower", 0), self._number(joint, limit, "upper", 0)
        if (safety := joint.find("safety_controller")) is not None:
            soft_low = self._number(joint, safety, "soft_lower_limit", -math.inf)
            soft_high = self._number(joint, safety, "soft_upper_limit", math.inf)
            if max(low, soft_low) < min(high, soft_high):
                low, high = max(low, soft_low), min(high, soft_high)
        return UrdfLimits(low, high, speed)

    def _number(self, joint: Element, element: Element, attribute: str, default: float) -> float:
        text = element.get(attribute, str(default))
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if math.isnan(number):
            cure = _EXPAND if "$" in text else "write a plain number, with a decimal point"
            raise InputError(f"{self.about(joint)} has {attribute}={text[:40]!r}, which is no number; {cure}")
        return number


def _is_macro(element: Element) -> bool:
    return element.prefix == "xacro" or element.tag.startswith("xacro:")  # the latter, if the prefix is not declared
