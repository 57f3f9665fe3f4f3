"""Which controller moves each joint and each pose."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations

from dpa_ros.config.fields import check_known
from dpa_ros.config.limits import Limits
from dpa_ros.config.settings import ControllerSettings, NodeSettings
from dpa_ros.errors import InputError

# By the number of a base's joints, where each is in a twist's linear and angular x, y and z.
TWIST_AXES = {2: [0, 5], 3: [0, 1, 5]}


def wire_controllers(settings: NodeSettings, poses: Sequence[str]) -> tuple[ControllerSettings, ...]:
    """Each with its joints, or its pose, filled in."""
    named = settings.controllers or ({} if poses else {"default": ControllerSettings("action_chunk", lead_in=False)})
    claimed = {joint for controller in named.values() for joint in controller.joints}
    rest = tuple(joint for joint in settings.joints if joint not in claimed)
    controllers = []
    for name, controller in named.items():
        where = f"controllers.{name}"
        if controller.type == "pose":
            controller = replace(controller, pose=controller.pose or (poses[0] if len(poses) == 1 else ""))
            if not (controller.topic and controller.pose) or controller.joints:
                raise InputError(f"{where} needs a topic and a pose of action_parts, and takes no joints")
            check_known(f"{where}.pose", [controller.pose], poses, "the poses in action_parts")
        else:
            check_known(f"{where}.joints", controller.joints, settings.joints, "the joints")
            if controller.type != "twist":  # whose joints' order is what they mean
                controller = replace(controller, joints=controller.joints or rest)
            if controller.pose:
                raise InputError(f"{where} has a pose, so it needs `type: pose`")
            if not (controller.topic and controller.joints):
                raise InputError(f"{where} needs a topic and at least one joint")
        _check_gripper(where, controller)
        controllers.append(controller)
    counts = Counter(moved for controller in controllers for moved in controller.joints or [controller.pose])
    for moved in (*poses, *settings.joints):
        if counts[moved] != 1:
            cure = (
                f"give exactly one `type: pose` and `pose: {moved}`" if moved in poses else "list it under exactly one"
            )
            raise InputError(f"{moved!r} goes to {counts[moved]} controllers; {cure}")
    _check_topics(settings, poses)
    return tuple(controllers)


def sent_as_velocities(controllers: Sequence[ControllerSettings], velocities: Collection[str]) -> set[str]:
    """Of the joints whose actions are `velocities`. Other controllers are sent the positions that those lead to."""
    sent: set[str] = set()
    for controller in (item for item in controllers if item.type in ("stream", "twist")):
        topic, positions = controller.topic, [joint for joint in controller.joints if joint not in velocities]
        if controller.type == "twist" and (positions or len(controller.joints) not in TWIST_AXES):
            raise InputError(
                f"{topic} takes a twist, so its joints must be the base's [x, theta] or [x, y, theta], "
                "each as `<joint>.velocity` in action_parts"
            )
        if 0 < len(positions) < len(controller.joints):
            raise InputError(
                f"{topic} would be sent the position of {positions[0]} among velocities; give each kind a controller"
            )
        sent.update(() if positions else controller.joints)
    return sent


def _check_topics(settings: NodeSettings, poses: Sequence[str]) -> None:
    """A second arm's lines are often copied from the first's, and its first command would be the first arm's pose."""
    topics = {f"poses.{name}": settings.poses[name].topic for name in poses}
    for name, controller in settings.controllers.items():
        if controller.type in ("pose", "gripper_action"):
            topics[f"controllers.{name}"] = controller.topic
    for (first, topic), (second, other) in combinations(topics.items(), 2):
        if topic == other:
            raise InputError(f"{first} and {second} both have the topic {topic}; give each its own")


def _check_gripper(where: str, controller: ControllerSettings) -> None:
    if controller.type != "gripper_action":
        if controller.threshold != math.inf or controller.effort:
            raise InputError(f"{where} has a threshold or an effort, which are for `type: gripper_action`")
    elif len(controller.joints) != 1:
        raise InputError(f"{where} is a gripper's action server, so {where}.joints must name one joint")


def check_threshold(controller: ControllerSettings, limits: Limits) -> None:
    """`limits` are its joint's. With a threshold outside them, the gripper would never open, or never close."""
    threshold, joint, low, high = controller.threshold, limits.joints[0], limits.low[0], limits.high[0]
    if not math.isfinite(high - low):
        raise InputError(f"the threshold of {controller.topic} chooses between per_joint.{joint}.min and max; set both")
    if not low <= threshold < high:
        raise InputError(
            f"the threshold of {controller.topic} is {threshold:g}, but {joint} moves from {low:g} to {high:g}; "
            "put it between them, in the joint's units and not the checkpoint's"
        )
