"""All of a robot's links, as one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from dpa_ros.config.limits import Limits
from dpa_ros.config.pose_limits import PoseLimits
from dpa_ros.config.robot import RobotConfig
from dpa_ros.config.settings import ControllerSettings
from dpa_ros.control.gripper_link import GripperLink
from dpa_ros.control.link import Link
from dpa_ros.control.port import Port
from dpa_ros.control.readings import Reading
from dpa_ros.control.row_link import RowLink
from dpa_ros.control.shadow_link import ShadowLink
from dpa_ros.control.sharing import Sharing
from dpa_ros.control.stops import Cause, Stop
from dpa_ros.control.stream_link import StreamLink
from dpa_ros.control.targets import Targets
from dpa_ros.control.trajectory_link import TrajectoryLink
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.pose_series import PoseSeries

logger = logging.getLogger(__name__)

_LINKS: dict[str, Callable[[RobotConfig, ControllerSettings, Port], Link]] = {
    "trajectory": TrajectoryLink,
    "stream": StreamLink,
    "joint_state": StreamLink,
    "pose": StreamLink,
    "gripper_action": GripperLink,
}


class Links:
    def __init__(self, robot: RobotConfig, buffer: ObservationBuffer, ports: Sequence[Port]) -> None:
        """`ports` has one for each of `robot.outputs`."""
        self._buffer = buffer
        self._by_topic: dict[str, Link] = {}  # through shadow mode too, for where each left its controller
        self.renew(robot, ports)

    def renew(self, robot: RobotConfig, ports: Sequence[Port] | None = None) -> None:
        """For other limits, or other `ports`. Only while no link `is_commanding`."""
        self._robot = robot
        if ports is not None:
            self._ports = ports
            self._sharings = [Sharing(port, output.topic) for output, port in zip(robot.outputs, ports, strict=True)]
        self.all: list[Link] = []
        for output, port in zip(robot.outputs, self._ports, strict=True):
            link = _LINKS[output.type](robot, output, port) if robot.is_limited else RowLink(robot, port)
            if output.topic in self._by_topic:
                link.succeed(self._by_topic[output.topic])
            self._by_topic[output.topic] = link
            self.all.append(link)
        if robot.settings.shadow:
            self.all += [ShadowLink(robot, pose) for pose in robot.commanded_poses]
        self._streams = [link for link in self.all if isinstance(link, StreamLink)]
        limited: list[tuple[list[int], Limits | PoseLimits]]
        limited = [(list(range(len(robot.limits.joints))), robot.limits)] if robot.limits else []
        limited += [(robot.pose_columns(name), limits) for name, limits in robot.pose_limits.items()]
        self._tracked = [(columns, limits) for columns, limits in limited if np.isfinite(limits.tracking_error).any()]

    def hear(self, now: int) -> None:
        if not self._robot.is_limited:
            return
        pose, is_believed = self._buffer.pose(), self._buffer.believes_joints(now)
        for link in self.all:
            series = [self._buffer.columns[column] for column in link.columns]
            is_sound = not series[0].doubt(now) if isinstance(series[0], PoseSeries) else is_believed
            is_arriving = is_sound and all(item.stamps and item.is_arriving(now) for item in series)
            stamp = min(item.stamps[-1] for item in series) if is_arriving else 0
            link.hear(Reading(stamp, pose[link.columns], is_arriving), now)

    def watch(self, now: int) -> None:
        for link in self.all:
            link.watch(now)

    def stream(self, now: int) -> None:
        for link in self._streams:
            link.stream(now)

    def clock_jumped(self, jump: int, now: int) -> None:
        for link in self.all:
            link.clock_jumped(jump, now)

    def follow(self, targets: Targets, now: int) -> None:
        for link in self.all:
            link.follow(targets.select(link.columns), now)

    def brake(self, now: int) -> None:
        for link in self.all:
            try:
                link.brake(now)
            except Stop as refusal:  # its last curve ends at rest, and the other links must still brake
                logger.error("Could not brake, so the last chunk runs out: %s", refusal)

    def make_way(self, now: int) -> str:
        """Lets go of each controller that another node is commanding. Returns who is, or nothing."""
        found = [sharing.make_way(link, now) for sharing, link in zip(self._sharings, self.all, strict=False)]
        return "; ".join(filter(None, found))

    def forget(self) -> None:
        for link in {*self.all, *self._by_topic.values()}:
            link.forget()

    def resting(self, pose: np.ndarray) -> np.ndarray:
        """Where the next motion sets out from, for the measured `pose`."""
        command = pose.copy()
        for link in self.all:
            command[link.columns] = link.resting(pose[link.columns])
        return command

    def commanded(self, times: int | np.ndarray, otherwise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions and velocities. A joint that is not being commanded rests at `otherwise`, or keeps its grip."""
        position = np.broadcast_to(otherwise, (*np.shape(times), len(otherwise))).copy()
        velocity = np.zeros_like(position)
        for link in () if self._robot.settings.shadow else self.all:
            if (own := link.commanded(times)) is None:
                reading = otherwise[link.columns]
                position[..., link.columns] = np.where(link.grips, link.resting(reading), reading)
            else:
                position[..., link.columns], velocity[..., link.columns] = own
        return position, velocity

    def planned(self, times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """What the limits made of `wanted`, in shadow mode too."""
        planned = wanted.copy()
        for link in self.all:
            if (own := link.commanded(times)) is not None:
                planned[:, link.columns] = own[0]
        return planned

    def sent(self, times: np.ndarray, now: int) -> np.ndarray | None:
        """Rows of what the controllers had been told at past `times`. None if one of them is being told nothing."""
        rows = np.empty((len(times), len(self._buffer.columns)))
        for link in self.all:
            if (own := link.sent(times, now)) is None:
                return None
            rows[:, link.columns] = own
        return rows

    def check_tracking(self, now: int) -> None:
        if not self._tracked or self._robot.settings.shadow:
            return
        # Each reading is held against the command of its own moment, so a late one is still of use.
        pose, stamps = self._buffer.pose(), np.array(self._buffer.pose_stamps())
        commanded = pose.copy()
        for link in self.all:
            if (own := link.sent(stamps[link.columns] - link.stamp_lead, now)) is not None:
                commanded[link.columns] = own.diagonal()
        for columns, limits in self._tracked:
            if problem := limits.tracking_problem(pose[columns], commanded[columns]):
                raise Stop(Cause.TRACKING, problem)

    def check_publishers(self) -> None:
        if not self._robot.settings.allow_idle_publishers:
            for link in self.all:
                link.check_publishers()

    def obstacles(self, now: int) -> list[str]:
        return [obstacle for link in self.all if (obstacle := link.obstacle(now))]

    @property
    def are_commanding(self) -> bool:
        return any(link.is_commanding for link in self.all)

    @property
    def are_at_rest(self) -> bool:
        return all(link.is_at_rest for link in self.all)
