"""Every parameter of `policy_node`, declared once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dpa_ros.config.fields import address, group, setting
from dpa_ros.spec import ALL_SAMPLERS, MAX_HORIZON, MAX_TRAIN_STEPS, PRECISIONS

CONFIG_VERSION = 1
JOINT_POSITION, JOINT_VELOCITY = "joint_position", "joint_velocity"
ACTION_SPACES = (JOINT_POSITION, "joint_delta", JOINT_VELOCITY, "end_effector_pose", "end_effector_delta", "other")
ABSOLUTE = "absolute"
ACTION_REFERENCES = (ABSOLUTE, "relative", "relative_base", "delta", "delta_tool", "delta_observed")
SEAMS = ("guide", "hold", "drop", "replace")
ACCELERATION_PER_SPEED = 8
JERK_PER_ACCELERATION = 100
MAX_SEED = 2**31 - 1
_XYZ = (0.0, 0.0, 0.0)
_UNSET_XYZ = (math.inf,) * 3
_POSITIVE = (1e-6, math.inf)
DEFAULT_SKILL = "default"


@dataclass(frozen=True)
class InputSettings:
    topic: str = address("", "A camera's topic, or a vector's Float64MultiArray topic. A lone camera takes `image`.")
    transport: str = setting(
        "auto",
        "Image or CompressedImage. `auto` takes CompressedImage if the topic ends in `/compressed`.",
        choices=("auto", "raw", "compressed"),
    )
    fit: str = setting(
        "crop",
        "How a picture of another shape is fitted: cut to its centre, stretched, or padded with black. "
        "`exact` drops any other resolution.",
        choices=("crop", "stretch", "pad", "exact"),
    )
    rotate: int = setting(
        0, "Degrees by which each frame is turned clockwise, before it is fitted and masked.", choices=(0, 90, 180, 270)
    )
    mask: str = address(
        "",
        "A PNG or JPEG that is black where each frame must be painted black, as UMI paints its gripper. "
        "It has the camera's size or the checkpoint's.",
    )
    joints: tuple[str, ...] = setting((), "The joints whose positions make up a vector, in the checkpoint's order.")
    delay: float = setting(0.0, "Seconds from capture to a frame's stamp, or to a Float64MultiArray's arrival.", (0, 5))
    stamp: str = setting(
        "header",
        "`arrival` stamps each message as it comes, for a driver whose own stamps are wrong.",
        choices=("header", "arrival"),
    )
    parts: tuple[str, ...] = setting(
        (), "What makes up a vector, in the checkpoint's order: `hand.position`, `finger`, `elbow.velocity` and so on."
    )
    reference: str = setting(
        ABSOLUTE,
        "What its poses are measured from: the newest pose, along the tool's axes (`relative`) or the base's "
        "(`relative_base`), or the pose at the episode's `start`, along the tool's.",
        choices=(ABSOLUTE, "relative", "relative_base", "start"),
    )
    relative_to: str = setting("", "Another arm's pose, for `reference` to take in place of each pose's own.")


@dataclass(frozen=True)
class SourceSettings:
    topic: str = address("", "Where it is published.")
    delay: float = setting(0.0, "Seconds from a measurement to its stamp.", (0, 5))
    stamp: str = setting("header", "As an input's `stamp`.", choices=("header", "arrival"))


@dataclass(frozen=True)
class ArraySettings:
    topic: str = address("", "A Float64MultiArray topic.")
    size: int = setting(1, "How many values it has.", (1, 4096))
    delay: float = setting(0.0, "Seconds from a measurement to its arrival.", (0, 5))


@dataclass(frozen=True)
class PoseSettings(SourceSettings):
    scale: float = setting(1.0, "Checkpoint position = metres * scale. 1000 gives it millimetres.", _POSITIVE)
    tool_xyz: tuple[float, ...] = setting(_XYZ, "The point that the policy moves, in the measured link's frame.")
    tool_rpy: tuple[float, ...] = setting(_XYZ, "That point's axes, as a URDF's roll, pitch and yaw.")
    base_xyz: tuple[float, ...] = setting(
        _XYZ, "For `relative_to`: where its `frame_id` lies in a frame that the arms share."
    )
    base_rpy: tuple[float, ...] = setting(_XYZ, "That frame's axes, as a URDF's roll, pitch and yaw.")
    min: tuple[float, ...] = setting((-math.inf,) * 3, "The box's lowest x, y and z, for the measured link.")
    max: tuple[float, ...] = setting((math.inf,) * 3, "The box's highest x, y and z.")
    max_speed: float = setting(0.25, "Metres a second.", (1e-6, 1000))
    max_angular_speed: float = setting(1.0, "Radians a second.", (1e-6, 1000))
    max_acceleration: float = setting(
        0.0, f"Metres a second squared. 0 takes {ACCELERATION_PER_SPEED} times `max_speed`.", (0, 1e6)
    )
    max_angular_acceleration: float = setting(
        0.0, f"Radians a second squared. 0 takes {ACCELERATION_PER_SPEED} times `max_angular_speed`.", (0, 1e6)
    )
    max_first_move: float = setting(0.1, "Refuse a first action this many metres from the measured pose.", _POSITIVE)
    max_first_turn: float = setting(0.5, "Refuse a first action this many radians from the measured pose.", _POSITIVE)
    max_tracking_error: float = setting(
        0.1, "The command keeps within this many metres of the measured pose.", _POSITIVE
    )
    max_angular_tracking_error: float = setting(0.5, "The command keeps within this many radians of it.", _POSITIVE)
    position_tolerance: float = setting(0.002, "Metres that count as no distance.", (1e-6, 1))
    angular_tolerance: float = setting(0.01, "Radians that count as no turn.", (1e-6, 1))
    start_xyz: tuple[float, ...] = setting(_UNSET_XYZ, "Where the measured link goes as each episode starts.")
    start_rpy: tuple[float, ...] = setting(_UNSET_XYZ, "How it is turned there, as a URDF's roll, pitch and yaw.")


@dataclass(frozen=True)
class JointSettings:
    scale: float = setting(1.0, "Checkpoint value = joint value * scale + offset. 57.29578 gives it degrees.")
    offset: float = setting(0.0, "Added after `scale`, in the checkpoint's units.")
    input_scale: float = setting(
        0.0, "`scale` for the inputs, if training read the joint in other units than it commanded. 0 takes `scale`."
    )
    input_offset: float = setting(0.0, "Added after `input_scale`, in place of `offset`.")
    min: float = setting(-math.inf, "The lowest position to command, in the joints' units.")
    max: float = setting(math.inf, "The highest position to command, in the joints' units.")
    max_speed: float = setting(0.0, "`max_speed` for this joint. 0 takes the common one.", (0, math.inf))
    max_acceleration: float = setting(0.0, "`max_acceleration` for this joint. 0 takes the common one.", (0, math.inf))
    max_jerk: float = setting(0.0, "`max_jerk` for this joint. 0 takes the common one.", (0, math.inf))
    max_first_move: float = setting(0.0, "`max_first_move` for this joint. 0 takes the common one.", (0, math.inf))
    max_tracking_error: float = setting(
        0.0, "`max_tracking_error` for this joint. 0 takes the common one.", (0, math.inf)
    )
    position_tolerance: float = setting(0.0, "`position_tolerance` for this joint. 0 takes the common one.", (0, 1e6))
    start: float = setting(math.inf, "Where the joint goes as each episode starts. `.inf` leaves it where it is.")
    continuous: bool = setting(False, "An angle in radians that wraps, as a URDF's continuous joint does.")
    grips: bool = setting(
        False,
        "The joint presses on what it holds. A stop keeps its command, so that nothing is dropped, "
        "and the common `max_first_move` and `max_tracking_error` leave it out.",
    )
    action_reference: str = setting(
        "",
        "`action_reference` for this joint. Empty is `absolute` beside a pose or if it grips, or else the common one.",
        choices=(ABSOLUTE, "relative", "delta"),
    )


@dataclass(frozen=True)
class ControllerSettings:
    topic: str = address("", "Where the controller listens.")
    type: str = setting(
        "trajectory",
        "JointTrajectory chunks for joint_trajectory_controller; a Float64MultiArray `stream` for a forward one; "
        "a `joint_state` or a PoseStamped `pose` stream; a `twist` stream for a mobile base, whose joints are "
        "its forward, sideways (if any) and turning velocities; or goals for a gripper's action server.",
        choices=("trajectory", "stream", "joint_state", "pose", "twist", "gripper_action"),
    )
    joints: tuple[str, ...] = setting((), "Its joints, in its own order. Empty takes all that no other one names.")
    lead_in: bool = setting(
        True,
        "Begin each trajectory at the reference that the controller reports. Without it, the controller must start "
        "each from its last command.",
    )
    limited_by_driver: bool = setting(
        False, "The driver limits its own commands, so the controller manager need not `enforce_command_limits`."
    )
    pose: str = setting("", "For type `pose`: which of `poses` it moves.")
    threshold: float = setting(
        math.inf, "For a gripper: a target above this goes to the joint's `max`, and any other to its `min`."
    )
    effort: float = setting(0.0, "For a gripper: each goal's greatest effort. To some servers 0 is no force.", (0, 1e6))


@dataclass(frozen=True)
class SkillSettings:
    checkpoint: str = address("", "Another checkpoint to keep loaded, for `skill` to name. Empty unloads it.")
    task: str = setting("", "Its instruction, or empty if it takes none. Skills may differ in this alone.")


@dataclass(frozen=True)
class NodeSettings:
    config: str = address("", "A YAML file of these parameters. Those given directly win over it.")
    version: int = setting(CONFIG_VERSION, "The config format's version.", (1, CONFIG_VERSION))
    autostart: bool = setting(True, "Configure and activate at start.")
    use_sim_time: bool = setting(False, "Take the time from `/clock`.")
    shadow: bool = setting(False, "Compute everything and command nothing.")
    wait_for_start: bool = setting(False, "Stay idle once active, until `~/start` is called.")
    episode_duration: float = setting(
        0.0, "Seconds for which the policy runs in each episode. 0 runs it until the episode is ended.", (0, math.inf)
    )
    allow_idle_publishers: bool = setting(
        False, "Let other nodes, such as a teleoperator, keep publishers on the command topics while the policy runs."
    )

    checkpoint: str = address("pusht", "A name, a path, or `hf://owner/name` on the hub.")
    task: str = setting("", "The instruction for `checkpoint`, in the words of its training data. Empty gives none.")
    skill: str = setting(DEFAULT_SKILL, f"Which of `skills` runs. `{DEFAULT_SKILL}` is `checkpoint`.")
    accelerated: bool = setting(True, "Take the fastest engine that can run here; if false, `eager`.")
    engine: str = setting("", "Insist on this engine, and fail if it cannot run.")
    precision: str = setting("fp16", "How the UNet's large layers are stored.", choices=PRECISIONS)
    device: str = setting("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.")
    threads: int = setting(0, "For the `cpu` engine. 0 takes as many as PyTorch does.", (0, 256))
    sampler: str = setting("", "Empty keeps the checkpoint's.", choices=ALL_SAMPLERS)
    steps: int = setting(0, "Denoising steps a chunk. 0 keeps the checkpoint's.", (0, MAX_TRAIN_STEPS))
    seed: int = setting(-1, "Seeds the noise, at the start and at each reset. -1 takes a fresh seed.", (-1, MAX_SEED))

    rate: float = setting(0.0, "The rate of the training data, in Hz. Required, except for PushT.", (0, 1000))
    action_space: str = setting(
        "",
        "What the actions mean. Required, except for PushT. All but `other` can go to controllers.",
        choices=ACTION_SPACES,
    )
    action_parts: tuple[str, ...] = setting(
        (), "What makes up an action, in the checkpoint's order: `hand.position`, `finger`, `x.velocity` and so on."
    )
    action_reference: str = setting(
        "",
        "What actions are measured from: the observed pose, along the tool's axes (`relative`) or the base's; "
        "or the previous target, along the base's axes (`delta`) or the tool's. `delta_observed` is `delta` with "
        "each chunk's first step from the observed pose. `joint_position` and `joint_velocity` may leave it out.",
        choices=ACTION_REFERENCES,
    )
    action_scale: tuple[float, ...] = setting(
        (1.0,), "Multiplies the actions that are not absolute: one number, or one for each part."
    )
    joints: tuple[str, ...] = setting((), "The robot's joints, in the checkpoint's order. Required if any is used.")
    joint_state_topics: tuple[str, ...] = address(("joint_states",), "The JointState topics that carry the joints.")

    speed: float = setting(1.0, "The highest pace. 0.25 plays the policy at a quarter of its speed.", (0.001, 1))
    seam: str = setting(
        "hold",
        "How a chunk takes over: `hold` keeps the committed actions inside the sampler, "
        "`guide` also pulls later ones towards the old chunk, "
        "`drop` only skips expired points, `replace` starts at its first point however late.",
        choices=SEAMS,
    )
    replan_steps: int = setting(
        0, "Control periods between chunks. 0 takes the checkpoint's action steps.", (0, MAX_HORIZON)
    )
    actuator_delay: float = setting(0.0, "Seconds by which commands are sent ahead of their time.", (0, 5))
    max_command_delay: float = setting(
        0.05,
        "Seconds within which a command reaches its controller. A new chunk takes over that much later.",
        (0.02, 1),
    )
    stream_rate: float = setting(
        100.0, "Commands a second to a controller of type `stream`, `joint_state`, `pose` or `twist`.", (1, 1000)
    )

    input_timeout: float = setting(0.5, "Stop when an input's newest stamp is this many seconds old.", (0.01, 600))
    inference_timeout: float = setting(10.0, "Stop when one chunk has taken this many seconds.", (0.1, 3600))
    max_clock_skew: float = setting(0.1, "Seconds by which a stamp may be ahead of this node's clock.", (0, 5))
    urdf: str = address("", "A URDF file with position and speed limits. Of two limits, the tighter holds.")
    max_speed: float = setting(
        1.0,
        "Joints' units a second. A URDF can lower it, not raise it. "
        "Set live, at launch or on the command line, it also caps the joints that have their own.",
        _POSITIVE,
    )
    max_acceleration: float = setting(
        0.0, f"Joints' units a second squared. 0 takes {ACCELERATION_PER_SPEED} times each `max_speed`.", (0, math.inf)
    )
    max_jerk: float = setting(
        0.0,
        f"Joints' units a second cubed. 0 takes {JERK_PER_ACCELERATION} times each `max_acceleration`.",
        (0, math.inf),
    )
    max_first_move: float = setting(
        0.5, "Refuse a first action this far from the measured position, in the joints' units.", _POSITIVE
    )
    max_tracking_error: float = setting(
        0.3, "The plan slows to keep each command within this of its joint, in the joints' units.", _POSITIVE
    )
    position_tolerance: float = setting(
        0.01, "A distance that counts as none, in the joints' units. Keep it above the readings' noise.", (1e-6, 1e6)
    )
    stall_timeout: float = setting(
        1.0, "Stop when a joint or a controller has kept the plan from going on for this many seconds.", (0.1, 600)
    )
    ramp_time: float = setting(0.5, "Seconds over which the speed limits rise from zero as motion starts.", (0, 60))

    record: str = address("", "A folder in which each run is recorded as a ROS 2 bag. Empty records nothing.")
    record_max_size: float = setting(4000.0, "Megabytes that a run's bag may take. Its oldest files then go.", (1, 1e9))
    record_before_stop: float = setting(
        0.0, "Keep only this many seconds before each stop or other end of a motion. 0 keeps everything.", (0, 3600)
    )

    inputs: Mapping[str, InputSettings] = group(InputSettings)
    poses: Mapping[str, PoseSettings] = group(PoseSettings)
    wrenches: Mapping[str, SourceSettings] = group(SourceSettings)
    arrays: Mapping[str, ArraySettings] = group(ArraySettings)
    per_joint: Mapping[str, JointSettings] = group(JointSettings)
    controllers: Mapping[str, ControllerSettings] = group(ControllerSettings)
    skills: Mapping[str, SkillSettings] = group(SkillSettings)

    def joint(self, name: str) -> JointSettings:
        return self.per_joint.get(name, JointSettings())
