"""Joint limits from a URDF file."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from dpa_ros.config.fields import suggestion
from dpa_ros.config.joint_names import spellings
from dpa_ros.config.text_file import read_text
from dpa_ros.errors import InputError
from dpa_ros.util.files import user_path

MAX_URDF_BYTES = 16 * 2**20
_MAX_DEPTH = 64
_EXPAND = "expand a xacro file with `xacro` first"
_LIMIT_TAGS = ("limit", "safety_controller")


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


class _Tags(HTMLParser):
    """An XML parser refuses a whole file for `--` in a comment or `&` in a plugin, which ROS's own reader passes."""

    CDATA_CONTENT_ELEMENTS = RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc, assignment, unused-ignore]

    def __init__(self) -> None:
        super().__init__()
        self.open = [Element("")]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        del self.open[_MAX_DEPTH:]
        self.open.append(SubElement(self.open[-1], tag, {name: (value or "").strip() for name, value in attrs}))

    def handle_endtag(self, tag: str) -> None:
        for depth in range(len(self.open) - 1, 0, -1):
            if self.open[depth].tag == tag:
                del self.open[depth:]
                return


class _Urdf:
    def __init__(self, path: str | Path) -> None:
        self._path, tags = user_path(path), _Tags()
        text = read_text(self._path, "URDF", MAX_URDF_BYTES)
        try:
            tags.feed(text)
        except (AssertionError, ValueError) as error:  # the parser's ways to refuse
            raise InputError(f"cannot read the URDF {self._path}: {error!r:.200}") from None
        robot = tags.open[0].find(".//robot")
        if robot is None or robot in tags.open:
            raise InputError(f"cannot read the URDF {self._path}: it has no whole <robot> element; is it cut short?")
        self._joints: dict[str, list[Element]] = {}
        # Only the robot's own children: <ros2_control> and <transmission> hold <joint> elements too.
        for joint in robot.findall("joint"):
            self._joints.setdefault(joint.get("name", ""), []).append(joint)
        self._is_xacro = any(element.tag.startswith("xacro:") for element in robot.iter())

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
        macros = [child for child in joint if child.tag.startswith("xacro:")]
        hidden = any(inner.tag in _LIMIT_TAGS or "limit" in inner.tag for macro in macros for inner in macro.iter())
        if "$" in kind or hidden or (macros and limit is None):
            raise InputError(f"{self.about(joint)} leaves its limits to xacro; {_EXPAND}")
        limit = Element("limit") if limit is None else limit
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
