"""The commented config that `dpa init` writes."""

from __future__ import annotations

from collections.abc import Mapping

from dpa_ros.config.settings import JOINT_POSITION
from dpa_ros.init.config_text import DECLARED, ConfigText, as_yaml
from dpa_ros.init.demonstrations import Demonstrations
from dpa_ros.init.joints import grippers, write_per_joint
from dpa_ros.init.samplers import SamplerChoice
from dpa_ros.spec import ActionSpec, PolicySpec, VectorInput

_SHOWN_RANGES = 32
_REPLANNED_SHARE = 3 / 8  # of the horizon, which leaves the rest to cover inference


def config_template(
    checkpoint: str,
    spec: PolicySpec,
    known: Mapping[str, object],
    shown: Demonstrations | None = None,
    urdf: str = "",
    sampler: SamplerChoice | None = None,
    task: str | None = None,
) -> str:
    """`known` holds PushT's flat parameters, for a policy of PushT. What nothing tells is left empty."""
    text = ConfigText(
        "Fill in what is empty, then try it without moving anything:  dpa check THIS_FILE",
        "Run it in a ROS 2 workspace:  ros2 launch dpa_ros policy.launch.py config:=THIS_FILE",
        "Or after make or pip, with no ros2 command:  policy_node --ros-args -p config:=THIS_FILE",
    )
    stated = StatedPoses(spec)
    of_joints = shown if shown and shown.joints and not (known or stated) else None
    text.put("version", DECLARED["version"].default)
    text.put("checkpoint", checkpoint)
    if spec.text:
        tasks = shown.tasks if shown else ()
        if len(tasks) > 1:
            text.note(f"The data set has {len(tasks)} tasks, such as {as_yaml(tasks[:5])}.")
        text.explain("task", task or (tasks[0] if len(tasks) == 1 else None))
    text.note(f"It was saved with {spec.sampler.kind} and {spec.sampler.steps} steps. Fewer steps are faster.")
    if sampler:
        text.note(f"Measured {sampler.reason}.")
        text.propose("sampler", sampler.kind, "the fastest whose error has not grown")
        text.put("steps", sampler.steps)
    else:
        text.put("sampler", "ddim" if spec.sampler.kind == "ddpm" else spec.sampler.kind, active=False)
        text.put("steps", min(spec.sampler.steps, 10), active=False)
    text.gap()
    if shown:
        text.note(f"The data set {as_yaml(shown.place)} gave the rate, in Hz{', and the names' * bool(of_joints)}.")
        text.put("rate", shown.rate)
    elif spec.usual_rate:
        text.note("In Hz, as the code that trained it usually runs it. Its training data may have had another rate.")
        text.put("rate", spec.usual_rate)
    else:
        text.explain("rate", known.get("rate"))
    text.note(f"An action has {spec.action_dim} values. {_ranges(spec.action)}")
    if stated:
        stated.write_actions(text)
    elif of_joints:
        _write_joints(text, of_joints)
    else:
        _write_names(text, shown.action_names if shown else ())
        _write_actions(text, spec, known)
    text.gap()
    _write_inputs(text, spec, known, bool(stated), None if known else shown)
    text.gap()
    if stated:
        stated.write_outputs(text)
    else:
        if not known:
            _write_controllers(text, of_joints)
            text.gap()
        _write_limits(text, spec, known, of_joints, urdf)
    text.explain("urdf", urdf or "my_robot.urdf", active=bool(urdf))
    text.defaults("input_timeout", "actuator_delay", "shadow")
    return str(text)


def controllers_template(spec: PolicySpec, shown: Demonstrations | None) -> str:
    """What the config needs of ros2_control."""
    lines = [
        "controller_manager:",
        "  ros__parameters:",
        "    enforce_command_limits: true  # from Jazzy on: holds every command to the URDF's limits",
        "    joint_state_broadcaster: {type: joint_state_broadcaster/JointStateBroadcaster}",
    ]
    if StatedPoses(spec):
        return "\n".join(
            [*lines, "# docs/poses.md names the Cartesian and gripper controllers that take its commands."]
        )
    joints = as_yaml(shown.joints) if shown and shown.joints else "[]  # those of the config"
    return "\n".join(
        [
            *lines,
            "    arm_controller: {type: joint_trajectory_controller/JointTrajectoryController}",
            "arm_controller:  # its topic is /arm_controller/joint_trajectory",
            "  ros__parameters:",
            f"    joints: {joints}",
            "    command_interfaces: [position]",
            "    state_interfaces: [position]",
            "    interpolate_from_desired_state: true  # on Humble, write open_loop_control: true",
            *["# The base's controller must stop when its commands do, as with cmd_vel_timeout: 0.2"]
            * bool(shown and shown.base),
        ]
    )


def _write_joints(text: ConfigText, shown: Demonstrations) -> None:
    text.propose("action_space", JOINT_POSITION, "their names end in .pos")
    text.note("If your robot has other names for them, change them wherever they stand, and keep their order.")
    text.put("joints", shown.joints + shown.base)
    if shown.base:
        text.note("The last three are the base's. If an input takes them, a JointState must give their velocities.")
        text.put("action_parts", [*shown.joints, *(f"{name}.velocity" for name in shown.base)])
    text.defaults("joint_state_topics")


def _write_names(text: ConfigText, names: tuple[str, ...], depth: int = 0) -> None:
    if 0 < len(names) <= _SHOWN_RANGES:
        text.note(f"The data set calls them {as_yaml(names)}.", depth)


def _write_actions(text: ConfigText, spec: PolicySpec, known: Mapping[str, object]) -> None:
    for name in ("action_space", "joints"):
        text.explain(name, known.get(name))
    text.explain("joint_state_topics", known.get("joint_state_topics", DECLARED["joint_state_topics"].default))
    text.note("If the actions are poses, see docs/poses.md and config/example_hand.yaml.")


def _write_inputs(
    text: ConfigText,
    spec: PolicySpec,
    known: Mapping[str, object],
    is_stated: bool,
    shown: Demonstrations | None,
) -> None:
    text.put("inputs")
    for camera in spec.cameras:
        text.name(camera.name)
        height, width = camera.size
        text.note(f"A camera of {width}x{height}. A topic ending in /compressed carries JPEG or PNG.", 2)
        text.put("topic", "image" if known else None, 2)
        if shown and shown.base:
            text.note("By default LeRobot turns LeKiwi's front camera by 180 degrees, and its wrist's by 90.", 2)
        text.defaults("inputs.<name>.rotate", depth=2)
        if is_stale := bool(shown and camera.name in shown.stale_cameras):
            cure = f"write `image_size: [{height}, {width}]` in model.yaml, beside its weights"
            text.note(f"The checkpoint lists another size. To give it whole frames, as training did, {cure}.", 2)
        text.explain("inputs.<name>.fit", "stretch" if is_stale and camera.resize else "crop", 2)
        text.defaults("inputs.<name>.delay", depth=2)
        if is_stated:
            text.explain("inputs.<name>.mask", "mask.png", 2, active=False)
    for vector in spec.vectors:
        text.name(vector.name)
        text.note(f"{vector.size} values. {_ranges(vector)}", 2)
        if is_stated and vector.parts:
            for field in ("parts", "reference", "relative_to"):
                if value := getattr(vector, field):
                    text.put(field, value, 2)
            continue
        if shown and shown.joints and (joints := shown.joints_of(vector.name)):
            if joints == shown.joints and len(spec.vectors) == 1:
                text.note("It takes `joints` above, as the data set does.", 2)
            else:
                text.put("joints", joints, 2)
            continue
        if shown and (parts := shown.parts_of(vector.name)):
            text.put("parts", parts, 2)
            continue
        _write_names(text, shown.input_names[vector.name] if shown else (), 2)
        same = " Empty takes `joints` above." if len(spec.vectors) == 1 and vector.size == spec.action_dim else ""
        text.note(f"Name its joints, in the checkpoint's order, or else a Float64MultiArray topic.{same}", 2)
        text.put("joints", known.get(f"inputs.{vector.name}.joints"), 2)
        text.put("topic", "/my_vector", 2, active=False)


def _write_controllers(text: ConfigText, shown: Demonstrations | None) -> None:
    note, gripping = text.note, grippers(shown.joints if shown else ())
    note("Where commands go. Without this section, joint positions go to `action_chunk`, and others to `raw_chunk`.")
    text.put("controllers")
    text.put("arm", depth=1)
    note("Such as /arm_controller/joint_trajectory. A forward controller has the type `stream`.", 2)
    text.put("topic", depth=2)
    text.put("type", "trajectory", 2)
    if shown and shown.base:
        text.put("base", depth=1)
        note("Such as /base_controller/cmd_vel.", 2)
        text.put("topic", depth=2)
        text.put("type", "twist", 2)
        text.put("joints", shown.base, 2)
    fingers = as_yaml(gripping) if gripping else "[gripper]"
    note(f"gripper: {{topic: /gripper_controller/commands, type: stream, joints: {fingers}}}", 1)


def _write_limits(
    text: ConfigText, spec: PolicySpec, known: Mapping[str, object], shown: Demonstrations | None, urdf: str
) -> None:
    note = text.note
    if shown:
        write_per_joint(text, spec, shown, urdf)
    else:
        note("Units and limits of single joints: checkpoint value = joint value * scale + offset. For degrees:")
        text.put("per_joint", active=False)
        note("  elbow: {scale: 57.29578, offset: 0.0, min: -1.5, max: 1.5, max_speed: 2.0}")
        note("  gripper: {grips: true}  # keeps its grip through a stop")
    if known:
        note("PushT's pusher has no limits. With any other joints these defaults hold, though they are left out.")
    text.defaults("max_speed", "max_acceleration", "max_jerk", "max_first_move", active=not known)
    text.defaults("max_tracking_error", active=False)


def _ranges(statistics: ActionSpec | VectorInput) -> str:
    if statistics.low is None or statistics.high is None or statistics.size > _SHOWN_RANGES:
        return ""
    spans = (f"{low:.3g} to {high:.3g}" for low, high in zip(statistics.low, statistics.high, strict=True))
    return f"In training they ran from {', '.join(spans)}."


class StatedPoses:
    """The sections for a checkpoint that states its poses and their conventions. False for any other."""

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
