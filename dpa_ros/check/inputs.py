"""Findings on the policy's inputs: their topics, stamps and rates, and their values against the training data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from dpa_ros.check.findings import FAIL, OK, WARN, Finding, Topic, outside_range
from dpa_ros.config.parts import Kind, value_names
from dpa_ros.config.robot import RobotConfig
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.series import Series
from dpa_ros.util.clock import SECOND

_SLOWEST_CAMERA = SECOND // 5  # from stamp to arrival
_LARGE_FRAME_PIXELS = 320 * 240  # an RGB frame beyond this may overflow Ubuntu's default socket buffer
_FURTHEST_TOOL = 10.0  # metres from its base


def input_topic(topic: Topic, frame_size: tuple[int, int] | None, small_buffer_cure: str) -> Finding:
    """`small_buffer_cure` is empty if this host's sockets have room for large frames."""
    if problem := topic.missing("publishes it", "start its driver"):
        return Finding(FAIL, topic.name, problem)
    published = "published best-effort" if topic.best_effort else "published reliably"
    may_be_large = frame_size is None or np.prod(frame_size) > _LARGE_FRAME_PIXELS
    if topic.wanted_type.endswith("/Image") and may_be_large and small_buffer_cure:
        trouble = f"large frames overflow the socket's buffer, and {'are lost' if topic.best_effort else 'come late'}"
        return Finding(WARN, topic.name, f"{published}, but {trouble}; {small_buffer_cure}")
    return Finding(OK, topic.name, published)


def timing(robot: RobotConfig, buffer: ObservationBuffer, rates: Mapping[Series, float], now: int) -> Iterator[Finding]:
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


def live_poses(robot: RobotConfig, buffer: ObservationBuffer) -> Iterator[Finding]:
    poses = {name: series for name, series in buffer.poses.items() if series.values}
    for series in poses.values():
        if (distance := np.linalg.norm(series.values[-1][:3])) > _FURTHEST_TOOL:
            cure = "a PoseStamped is in metres, and a checkpoint's other units go in the pose's `scale`"
            yield Finding(WARN, series.label, f"it is {distance:.3g} from its base; {cure}")
    for input_name, parts in robot.input_parts.items():
        if (other := robot.inputs[input_name].relative_to) not in poses:
            continue
        for name in dict.fromkeys(part.source for part in parts if part.source in poses):
            bases = {(own.base_xyz, own.base_rpy) for own in (robot.settings.poses[name], robot.settings.poses[other])}
            if poses[name].frame_id != poses[other].frame_id and len(bases) == 1:
                yield Finding(
                    WARN,
                    input_name,
                    f"{name} is in {poses[name].frame_id!r} and {other} in {poses[other].frame_id!r}, which are taken "
                    f"to be one frame; set poses.{other}.base_xyz and base_rpy",
                )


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
