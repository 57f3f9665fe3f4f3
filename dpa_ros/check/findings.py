"""What `dpa check` concludes from a few seconds of listening, each finding with its cure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dpa_ros.config.actions import scale_of
from dpa_ros.config.fields import suggestion
from dpa_ros.config.parts import Kind, value_names
from dpa_ros.config.pose_limits import apart
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.series import Series
from dpa_ros.util.clock import SECOND

OK, WARN, FAIL = "ok", "warn", "FAIL"
_RANGE_MARGIN = 0.1  # of the training range's width
_FASTEST_JOINT = 10.0  # radians a second
_SLOWEST_CAMERA = SECOND // 5  # from stamp to arrival
_LARGE_FRAME_PIXELS = 160_000  # an RGB frame beyond this overflows Fast DDS's default shared memory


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
    peer_types: Sequence[str]  # one for each publisher of an input, or subscriber of a command
    best_effort: bool = False
    needs_durability: bool = False
    publishers: Sequence[str] = ()  # the nodes that publish on a command topic
    alternatives: Sequence[str] = ()  # other topics of the wanted type


def input_topic(topic: Topic, frame_size: tuple[int, int] | None) -> Finding:
    if problem := _missing(topic, "publishes it", "start its driver"):
        return Finding(FAIL, topic.name, problem)
    if not topic.best_effort:
        return Finding(OK, topic.name, "published reliably")
    if topic.wanted_type.endswith("/Image") and (frame_size is None or np.prod(frame_size) > _LARGE_FRAME_PIXELS):
        cure = "give its driver the Fast DDS profile config/fastdds.xml, as that file says, or use its compressed topic"
        return Finding(WARN, topic.name, f"published best-effort, which loses large frames; {cure}")
    return Finding(OK, topic.name, "published best-effort")


def command_topic(topic: Topic, controller: ControllerSettings | None, its_joints: Sequence[str] | None) -> Finding:
    """`its_joints` is the subscriber's `joints` parameter, if it has one."""
    if problem := _missing(topic, "listens to it", "start the controller"):
        return Finding(FAIL, topic.name, problem)
    if topic.publishers:
        others = " and ".join(topic.publishers[:3])
        cure = "end that, or for a teleoperator set allow_idle_publishers"
        return Finding(FAIL, topic.name, f"it is already published by {others}, and the node must be alone; {cure}")
    if topic.needs_durability:
        return Finding(FAIL, topic.name, "its subscriber asks for transient-local durability; make it volatile")
    if controller is not None and its_joints is not None:
        arrange = sorted if controller.type == "trajectory" else list
        if arrange(its_joints) != arrange(controller.joints):
            return Finding(
                FAIL,
                topic.name,
                f"the controller has the joints {', '.join(its_joints)}, but would be sent "
                f"{', '.join(controller.joints)}; list its joints, in its order, under `controllers`",
            )
    if controller is not None and controller.type != "trajectory":
        return Finding(
            OK, topic.name, "has a subscriber; a controller that takes a stream does not tell whether it is active"
        )
    return Finding(OK, topic.name, "has a subscriber")


def inputs(robot: RobotConfig, buffer: ObservationBuffer, rates: Mapping[Series, float], now: int) -> Iterator[Finding]:
    """Stamps, joint names, rates and resolutions."""
    yield from (Finding(FAIL, "input", problem) for problem in buffer.problems(now))
    if buffer.drops:
        reason = buffer.last_malformed or "their stamps were repeated, out of order or ahead of this clock"
        yield Finding(WARN, "input", f"{buffer.drops} messages were dropped ({reason}); mend their publisher")
    slowest_joint = sorted(buffer.joints.values(), key=rates.__getitem__)[:1]
    for series in (*buffer.topic_series, *slowest_joint):
        if not series.problem(now):
            rate, needed = rates[series], robot.settings.rate
            if rate < 0.85 * needed:
                cure = "raise its rate, or mend what loses its messages"
                yield Finding(WARN, series.label, f"{rate:.0f} Hz, below the policy's {needed:g} Hz; {cure}")
            else:
                yield Finding(OK, series.label, f"{rate:.0f} Hz")
    # A camera may be slow, but joint states are not, so theirs is the lag that shows a skewed clock.
    for series in sorted([*buffer.joints.values(), *buffer.poses.values()], key=lambda state: -state.lag)[:1]:
        if series.lag > robot.settings.max_clock_skew * SECOND and not series.problem(now):
            yield Finding(WARN, series.label, series.lateness)
    for camera in robot.spec.cameras:
        series, (height, width) = buffer.cameras[camera.name], camera.size
        if series.lag > _SLOWEST_CAMERA and not series.problem(now):
            yield Finding(WARN, series.label, series.lateness)
        if series.values and (size := series.values[-1].size) != camera.size:
            text = f"{size[1]}x{size[0]} is fitted to {width}x{height} by `fit: {robot.inputs[camera.name].fit}`"
            if abs(size[1] * height / (size[0] * width) - 1) < 0.01:
                yield Finding(OK, series.label, text)
            else:
                yield Finding(WARN, series.label, f"{text}; the shapes differ, so choose the fit used in training")


def training_ranges(robot: RobotConfig, observation: Mapping[str, np.ndarray]) -> Iterator[Finding]:
    for item in robot.spec.vectors:
        if item.low is None or item.high is None:
            yield Finding(OK, item.name, "the checkpoint holds no training range to compare with")
            continue
        parts = robot.input_parts[item.name]
        names = value_names(parts) or [f"value {index}" for index in range(item.size)]
        if outside := outside_range(names, observation[item.name][-1], item.low, item.high):
            stated = "the order of the joints and their scale and offset"
            if any(part.kind is Kind.POSE for part in parts):
                stated = "its parts, their rotation's form, its reference and the tool offset"
            is_joint = [part.kind is Kind.JOINT for part in parts for _ in value_names([part])] or False
            of_joints = np.where(is_joint, observation[item.name][-1], item.low)
            level = FAIL if outside_range(names, of_joints, item.low, item.high) else WARN
            yield Finding(level, item.name, f"{outside}; check {stated}, or move the robot")
        else:
            yield Finding(OK, item.name, "within the training range")


def outside_range(names: Sequence[str], values: np.ndarray, lows: Sequence[float], highs: Sequence[float]) -> str:
    """Names the values that training never came near, or nothing."""
    outside = [
        f"{name} is {value:.3g}, where training saw {low:.3g} to {high:.3g}"
        for name, value, low, high in zip(names, values, lows, highs, strict=True)
        if low < high and not low - _RANGE_MARGIN * (high - low) <= value <= high + _RANGE_MARGIN * (high - low)
    ]
    return "; ".join(outside[:8])


def limits(robot: RobotConfig) -> Iterator[Finding]:
    for name, own in robot.pose_limits.items():
        if np.isinf([own.low, own.high]).any():
            yield Finding(WARN, "limits", f"{name} has no closed workspace box; set poses.{name}.min and max")
        else:
            yield Finding(OK, "limits", f"{name} has a box, and limits on its speeds and accelerations")
    if (bounds := robot.limits) is None:
        return
    joints = np.array(bounds.joints)
    kinds = (
        (
            "position",
            np.isinf([bounds.low, bounds.high]).any(axis=0) & ~bounds.continuous,
            "urdf, or per_joint min and max",
        ),
        ("speed", np.isinf(bounds.speed), "a finite max_speed"),
        ("acceleration", np.isinf(bounds.acceleration), "a finite max_acceleration"),
        ("jerk", np.isinf(bounds.jerk), "a finite max_jerk"),
    )
    lacks = [f"no {kind} limits for {', '.join(joints[free])}; set {cure}" for kind, free, cure in kinds if free.any()]
    yield from (Finding(WARN, "limits", text) for text in lacks)
    if not lacks:
        but = ", but for the position of a continuous one" if bounds.continuous.any() else ""
        yield Finding(OK, "limits", f"every joint has position, speed, acceleration and jerk limits{but}")
    if problem := units_problem(robot):
        yield Finding(WARN, "limits", problem)


def units_problem(robot: RobotConfig) -> str:
    """The training range shows wrong units even where the first move does not: a policy starts near what it reads."""
    action, bounds = robot.spec.action, robot.limits
    if bounds is None or action.low is None or action.high is None:
        return ""
    parts = {part.source: part for part in robot.action_parts}
    spans = np.subtract(action.high, action.low)
    moved = [
        spans[parts[j].columns.start] * scale_of(robot.settings, robot.action_parts, parts[j]) for j in bounds.joints
    ]
    room = bounds.high - bounds.low
    # With no limits, a joint is taken to be in radians, unless its speed limit says otherwise.
    room = np.where(np.isinf(room) & (bounds.speed <= _FASTEST_JOINT), 2 * np.pi, room)
    if not len(wide := np.array(bounds.joints)[np.abs(moved / robot.units(bounds.joints).scale) > 3 * room]):
        return ""
    return (
        f"training moved {', '.join(wide)} far beyond the limits, or over three turns in radians; "
        "for other units, such as degrees, set per_joint scale"
    )


def first_move(robot: RobotConfig, measured: np.ndarray, target: np.ndarray) -> Finding:
    """Both are rows of targets."""
    if problem := robot.first_move_problem(measured, target):
        return Finding(FAIL, "first move", problem)
    moves = [f"{np.abs(target - measured)[: len(robot.settings.joints)].max():.3g}"] if robot.commands_joints else []
    for name in robot.commanded_poses:
        distance, angle = apart(*(row[robot.pose_columns(name)] for row in (measured, target)))
        moves.append(f"{distance:.3g} m and {angle:.3g} rad for {name}")
    return Finding(OK, "first move", f"at most {', and '.join(moves)} from the measured pose")


def latency(robot: RobotConfig, input_age: float, inference: float, engine: str) -> Finding:
    """The next chunk must be computed, and arrive, while this one still runs."""
    period, total = robot.period / SECOND, input_age + inference + robot.settings.actuator_delay
    length = robot.spec.future_steps * period
    limit = (length - period) / 2
    budget = min(max(length - robot.replan_steps * period, period), limit)
    text = (
        f"{1e3 * total:.0f} ms from stamp to command ({1e3 * inference:.0f} ms of it inference, on {engine}), "
        f"with a budget of {1e3 * budget:.0f} ms"
    )
    if total <= budget:
        return Finding(OK, "latency", text)
    cure = "try `sampler: ddim` with `steps: 10`, or a GPU" if inference > input_age else "find what delays the inputs"
    return Finding(WARN if total <= limit else FAIL, "latency", f"{text}; {cure}")


def _missing(topic: Topic, verb: str, start: str) -> str:
    if topic.wanted_type in topic.peer_types:
        return ""
    if topic.peer_types:
        found = ", ".join(sorted(set(topic.peer_types)))
        return f"it carries {found}, not {topic.wanted_type}; name another topic, or set its `transport` or `type`"
    others = f"; others of its type: {', '.join(topic.alternatives[:8])}" if topic.alternatives else ""
    hint = suggestion(topic.name, topic.alternatives) or others
    return f"nothing {verb}; {start}, and check the name and ROS_DOMAIN_ID{hint}"
