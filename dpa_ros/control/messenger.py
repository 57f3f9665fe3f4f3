"""Sends one motion's curves to a trajectory controller, in the form that its way of joining messages needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from dpa_ros.config.robot import RobotConfig
from dpa_ros.control import commands
from dpa_ros.control.curve import Curve, Motion
from dpa_ros.control.gate import Gate
from dpa_ros.control.port import Command, Joining
from dpa_ros.control.stops import Stop
from dpa_ros.control.targets import Targets
from dpa_ros.util.clock import MILLISECOND, nanoseconds

FIRST_TAKEOVER = 120 * MILLISECOND  # of a start from the reading, which the command may be a little away from
_OWN_SPLINE_TIME = 100 * MILLISECOND  # long enough to absorb a small error in where the controller is, or when
_GLIDE_SECONDS = (0.25, 0.5, 1, 2, 4, 8)
_GLIDE_COPIES = 4


@dataclass(frozen=True)
class Messenger:
    gate: Gate
    robot: RobotConfig
    joining: Joining
    is_controller: bool  # if not, any program may be listening, and it gets plain chunks
    may_lead_in: bool
    by_arrival: bool  # its messages have no stamp
    unplaced_until: int  # until this first takeover, only the controller knows where its command is

    def joins_by_itself(self, *, is_slowed: bool) -> bool:
        """Whether the controller reaches a moving curve by its own spline, where a lead-in would be a guess."""
        if self.joining is Joining.REPLAYS or (self.is_controller and not self.may_lead_in):
            return True
        return is_slowed and self.joining is Joining.FROM_COMMAND

    def send(
        self, curve: Curve, old: Curve, time: int, targets: Targets | None, copies: int, *, is_slowed: bool
    ) -> int:
        """The first message for `curve` that the gate passes. Returns until when the controller may be off the curve.

        The controller is on `old`. `targets` is what the curve follows, or None for a brake.
        """
        current, refusal = old.at(time), None
        is_unplaced = time <= self.unplaced_until - FIRST_TAKEOVER // 2
        by_itself = self.joins_by_itself(is_slowed=is_slowed) and current.velocity.any()
        leads_in = self.may_lead_in and not is_unplaced and not by_itself
        for command in self._choices(curve, time, targets, leads_in=leads_in, is_unplaced=is_unplaced):
            if self.by_arrival:
                command = replace(command, stamp=0, offsets=command.offsets + (command.stamp - time))
            try:
                self.gate.send(command, time, current, copies)
            except Stop as error:
                refusal = error
                continue
            return 0 if self.may_lead_in else (command.stamp or time) + int(command.offsets[0]) + self._delay
        assert refusal is not None
        raise refusal

    def glide(self, place: np.ndarray, pose: np.ndarray, current: Motion, time: int) -> int | None:
        """One point, so far ahead that it is within the limits both from `current` and from rest at `pose`.

        Returns when it is reached, or None if there is no such point.
        """
        rest = np.zeros((1, len(place)))
        for duration in map(nanoseconds, _GLIDE_SECONDS):
            command = Command(0, np.array([duration]), place[None], rest, rest)
            with suppress(Stop):
                self.gate.check(command, time, Motion(pose, rest[0], rest[0]))
                self.gate.send(command, time, current, _GLIDE_COPIES)
                return time + duration
        return None

    @property
    def _delay(self) -> int:
        return nanoseconds(self.robot.settings.max_command_delay)

    def _choices(
        self, curve: Curve, time: int, targets: Targets | None, *, leads_in: bool, is_unplaced: bool
    ) -> Iterator[Command]:
        # Only a controller that is known to skip what is past may be given a stamp or a lead-in that reaches back.
        skips_the_past = self.joining in (Joining.FROM_MEASURED, Joining.FROM_COMMAND) and not self.by_arrival
        stamp = targets.stamp if targets is not None and (skips_the_past or not self.is_controller) else time
        if leads_in:
            reach = nanoseconds(self.robot.settings.max_clock_skew) if skips_the_past else 0
            return commands.with_lead_in(curve, time, reach, stamp)
        if self.is_controller or targets is None:
            ahead = self.unplaced_until - time if is_unplaced else max(_OWN_SPLINE_TIME, 2 * self._delay)
            return commands.from_ahead(curve, time, ahead, stamp)
        return commands.at_rows(curve, time, targets.times[1:], self.robot.period, stamp)
