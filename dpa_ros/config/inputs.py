"""What the config says feeds each of a checkpoint's inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dpa_ros.config.fields import check_known
from dpa_ros.config.parts import Kind, Part, joint_parts, read_parts, sources_of
from dpa_ros.config.settings import ABSOLUTE, ArraySettings, InputSettings, NodeSettings, SourceSettings
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput, PolicySpec, VectorInput

# Manufacturers' data sheets and teach pendants give millimetres and degrees.
_LARGEST_OFFSETS = {
    "tool_xyz": (3, "metres"),
    "base_xyz": (50, "metres"),
    "tool_rpy": (7, "radians"),
    "base_rpy": (7, "radians"),
}


def wire_inputs(settings: NodeSettings, spec: PolicySpec) -> dict[str, InputSettings]:
    """Each with its defaults filled in."""
    check_known("inputs", settings.inputs, [item.name for item in spec.inputs], "the checkpoint's inputs")
    _check_sources(settings)
    cameras = {item.name: _camera(item, settings, spec) for item in spec.cameras}
    return cameras | {item.name: _vector(item, settings, spec) for item in spec.vectors}


def _camera(item: ImageInput, settings: NodeSettings, spec: PolicySpec) -> InputSettings:
    source = settings.inputs.get(item.name, InputSettings())
    if source.joints or source.parts:
        raise InputError(f"inputs.{item.name} is a camera, and takes a topic in place of joints or parts")
    if not source.topic and len(spec.cameras) > 1:
        raise InputError(f"the checkpoint has several cameras; set inputs.{item.name}.topic")
    by_name = "compressed" if source.topic.endswith("/compressed") else "raw"
    transport = by_name if source.transport == "auto" else source.transport
    return replace(source, topic=source.topic or "image", transport=transport)


def _vector(item: VectorInput, settings: NodeSettings, spec: PolicySpec) -> InputSettings:
    source = settings.inputs.get(item.name, InputSettings())
    if source.topic and source.joints:
        raise InputError(f"inputs.{item.name} has both a topic and joints; keep one")
    if source.parts and (source.topic or source.joints):
        raise InputError(f"inputs.{item.name} has both parts and {'a topic' if source.topic else 'joints'}; keep one")
    if not (source.topic or source.joints or source.parts):
        if len(spec.vectors) > 1 or item.size != len(settings.joints):
            raise InputError(
                f"nothing feeds the input {item.name!r} ({item.size} values); set inputs.{item.name}.joints or parts, "
                f"or inputs.{item.name}.topic for a Float64MultiArray"
            )
        source = replace(source, joints=settings.joints)
    if source.joints and len(source.joints) != item.size:
        raise InputError(f"inputs.{item.name}.joints names {len(source.joints)}, but the input takes {item.size}")
    if source.joints and source.delay:
        raise InputError(f"inputs.{item.name}.delay is for topics; joints go by their stamps, so remove it")
    if source.parts and source.delay:
        raise InputError(f"inputs.{item.name}.delay is for topics; give it to the pose, wrench or array that is late")
    return replace(source, stamp="arrival") if source.topic else source  # a Float64MultiArray has no stamp


def input_parts(item: VectorInput, source: InputSettings, settings: NodeSettings) -> tuple[Part, ...]:
    """Empty for an input that is one Float64MultiArray."""
    where = f"inputs.{item.name}"
    parts = (
        read_parts(f"{where}.parts", source.parts, settings, item.size) if source.parts else joint_parts(source.joints)
    )
    if source.reference != ABSOLUTE and not sources_of(parts, Kind.POSE):
        raise InputError(f"{where}.reference is for poses, and {where}.parts names none")
    if source.relative_to:
        check_known(f"{where}.relative_to", [source.relative_to], list(settings.poses), "the poses")
        if source.reference == ABSOLUTE:
            raise InputError(f"{where} has relative_to, so set its reference too, such as `relative`")
    return parts


def _check_sources(settings: NodeSettings) -> None:
    groups: dict[str, Mapping[str, SourceSettings | ArraySettings]] = {
        "poses": settings.poses,
        "wrenches": settings.wrenches,
        "arrays": settings.arrays,
    }
    names = Counter([*settings.joints, *settings.poses, *settings.wrenches, *settings.arrays])
    for group, sources in groups.items():
        for name, source in sources.items():
            if not source.topic:
                raise InputError(f"{group}.{name} needs a topic")
            if names[name] > 1:
                raise InputError(f"{group}.{name} shares its name with another source or a joint; rename it")
    for name, own in settings.poses.items():
        if not np.isfinite([own.scale, *own.tool_xyz, *own.tool_rpy, *own.base_xyz, *own.base_rpy]).all():
            raise InputError(f"poses.{name} needs a finite scale, tool and base")
        for setting, (most, unit) in _LARGEST_OFFSETS.items():
            if abs(largest := max(getattr(own, setting), key=abs)) > most:
                raise InputError(f"poses.{name}.{setting} is in {unit}, and {largest:g} is too many; convert it")
