"""The sections of `dpa init`'s config for a checkpoint that states its poses and their conventions."""

from __future__ import annotations

from dpa_ros.init.config_text import ConfigText
from dpa_ros.spec import PolicySpec

_REPLANNED_SHARE = 3 / 8  # of the horizon, which leaves the rest to cover inference


class StatedPoses:
    """False for any other checkpoint."""

    def __init__(self, spec: PolicySpec) -> None:
        self._spec = spec
        observed = [part for item in spec.vectors for part in item.parts]
        others = [item.relative_to for item in spec.vectors if item.relative_to]
        self._moved_hands, self._moved_fingers = _sources(list(spec.action.parts))
        hands, self._fingers = _sources([*spec.action.parts, *observed])
        self._hands, self._hands_see_each_other = list(dict.fromkeys(hands + others)), bool(others)

    def __bool__(self) -> bool:
        return bool(self._moved_hands and self._spec.action.reference)

    def write_actions(self, text: ConfigText) -> None:
        spec = self._spec
        text.note("The checkpoint states its conventions, which docs/poses.md explains.")
        text.put("action_space", "end_effector_pose")
        text.put("action_parts", spec.action.parts)
        text.put("action_reference", spec.action.reference)
        if spec.action_steps == spec.future_steps:
            text.note("Control periods between chunks.")
            text.put("replan_steps", max(round(_REPLANNED_SHARE * spec.future_steps), 1))
        text.note("Each gripper's joint. Throughout this file, write the name that your JointState gives it.")
        text.put("joints", self._fingers)
        text.defaults("joint_state_topics")
        text.gap()
        text.put("poses")
        for hand in self._hands:
            text.name(hand)
            text.note("A PoseStamped of the link that the Cartesian controller moves.", 2)
            text.put("topic", depth=2)
            text.note("Calibrate these two. In UMI's data the point is between the fingertips, with the wrist", 2)
            text.note("camera's axes: x right, y down, z forward.", 2)
            shared_frame = ("base_xyz", "base_rpy") if self._hands_see_each_other else ()
            limits = ("max_speed", "max_angular_speed", "max_first_move", "max_first_turn")
            own = ("tool_xyz", "tool_rpy", *shared_frame, "delay", *limits)
            text.defaults(*(f"poses.<name>.{name}" for name in own), depth=2)
            text.explain("poses.<name>.min", [0.2, -0.4, 0.1], 2, active=False)
            text.explain("poses.<name>.max", [0.7, 0.4, 0.7], 2, active=False)

    def write_outputs(self, text: ConfigText) -> None:
        text.put("controllers")
        for hand in self._moved_hands:
            text.name(hand)
            text.put("type", "pose", 2)
            text.put("pose", hand, 2)
            text.note("Such as /cartesian_controller/target_pose.", 2)
            text.put("topic", depth=2)
        for finger in self._moved_fingers:
            text.name(finger)
            text.put("type", "gripper_action", 2)
            text.put("joints", [finger], 2)
            text.note("The action's name, such as /gripper_controller/gripper_cmd.", 2)
            text.put("topic", depth=2)
        text.gap()
        text.put("per_joint")
        for finger in self._fingers:
            text.name(finger)
            text.note("The opening in metres = joint value * scale + offset. For one finger of two, the scale is 2.", 2)
            text.put("scale", 1.0, 2)
            text.put("offset", 0.0, 2)
            text.explain("per_joint.<name>.min", 0.0, 2, active=False)
            text.explain("per_joint.<name>.max", 0.08, 2, active=False)


def _sources(parts: list[str]) -> tuple[list[str], list[str]]:
    """The poses and the joints that they name."""
    poses = dict.fromkeys(part.rpartition(".")[0] for part in parts if "." in part)
    return list(poses), list(dict.fromkeys(part for part in parts if "." not in part))
