"""The states of control: it waits for inputs and controllers, runs chunks, and brakes when it cannot go on.

Use it from one thread. Only the `run` of a request or a preparation belongs on another.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpa_ros.config.changes import needs_rest
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.clock import RobotClock
from dpa_ros.control.inference import ChunkRequest, ChunkResult, Preparation
from dpa_ros.control.outputs.group import Outputs
from dpa_ros.control.outputs.publisher import Publisher
from dpa_ros.control.pacer import Pacer
from dpa_ros.control.scheduler import Scheduler
from dpa_ros.control.start_move import StartMove
from dpa_ros.control.status import Cause, Ending, FatalStop, Pace, Restart, State, Status, Stop
from dpa_ros.control.waypoints import Plan, Waypoints
from dpa_ros.errors import DeviceError
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.observe.snapshot import DamagedFrameError
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

logger = logging.getLogger(__name__)

_LAST_MESSAGE_TIME = 150 * MILLISECOND  # a publisher that is closed takes its unsent messages with it
_DISCOVERY_TIME = SECOND  # for new publishers to find their controllers
_STILL_BUSY = "inference is still busy with the last chunk"


class ChunkEvent(NamedTuple):
    result: ChunkResult
    plan: Plan | None  # None if the chunk was not used
    asked: Waypoints | None  # its rows before any limit, each with the time at which it is expected
    time: int  # when its commands had been sent
    clamped: str  # the joint or pose that it sent beyond its position limits, if any


class PositionSample(NamedTuple):
    """The robot at one time of a motion, as rows of positions."""

    robot: RobotConfig
    time: int
    asked: np.ndarray | None  # None unless the policy runs
    commanded: np.ndarray
    measured: np.ndarray
    measured_at: int


@dataclass
class _Episode:
    """One attempt at a task. Pauses, stops and switches of skill happen within it."""

    number: int = 0
    is_open: bool = False
    ending: Ending | Cause | None = None
    owes_start_move: bool = True
    duration: int = 0  # for which the policy has run


class _Change(NamedTuple):
    robot: RobotConfig
    open_publishers: Callable[[RobotConfig], Sequence[Publisher]]
    needs_rest: bool


class Supervisor:
    def __init__(
        self,
        robot: RobotConfig,
        clock: Callable[[], int],
        publishers: Sequence[Publisher],
        steady: Callable[[], int] | None = None,
    ) -> None:
        self.robot = robot
        self.buffer = ObservationBuffer(robot)
        self._clock = RobotClock(clock, steady, self.buffer, simulated=robot.settings.use_sim_time)
        self.now = self._clock.now
        self._scheduler = Scheduler(robot, self.buffer)
        self._outputs = Outputs(robot, self.buffer, self.now, publishers)
        self._pacer = Pacer(robot, self._outputs, self.buffer)
        self.state = State.INACTIVE
        self._stop: Stop | None = None
        self._fatal: FatalStop | None = None
        self._episode = _Episode()
        self._starts_episode = True  # the next chunk does
        self._requested_at: int | None = None  # while inference is busy
        self._chunks = self._updated_at = self._prepared_at = 0
        self._start_move: StartMove  # while the state is MOVING_TO_START
        self._change: _Change | None = None  # asked for, and not yet in force
        self._changed_at = -_DISCOVERY_TIME  # when it braked for a change, or opened other publishers
        self._unhindered_at: int | None = None  # in a rest after which it goes on by itself

    # ---- What it tells ----

    @property
    def status(self) -> Status:
        state, settings = self.state, self.robot.settings
        return Status(
            state,
            self._stop,
            self._waiting_for() if state is State.WAITING else "",
            self._episode.number,
            self._episode.ending,
            not settings.shadow and (state.is_moving or self._outputs.are_commanding),
            settings.shadow,
            settings.skill,
            self._pacer.pace if state.is_moving else Pace(),
            self._chunks,
            self._scheduler.clamps,
        )

    def sample(self) -> PositionSample | None:
        """None unless the robot is being moved, or is coming to rest."""
        now, buffer = self.now(), self.buffer
        if not self.robot.action_parts or (not self.state.is_moving and self._outputs.are_at_rest):
            return None
        if not np.isfinite(measured := buffer.positions()).all():
            return None
        asked = None if self._scheduler.is_first else self._scheduler.asked_at(self._pacer.timeline.phase(now))
        return PositionSample(
            self.robot, now, asked, self._outputs.commanded(now, now)[0], measured, buffer.positions_stamp()
        )

    # ---- What people ask of it. Each returns why it cannot, or nothing ----

    def activate(self) -> str:
        """Goes on with an episode that deactivating interrupted."""
        if self._fatal is not None:
            return str(self._fatal)
        if not (self._episode.is_open or self.robot.settings.wait_for_start):
            self._open_episode()
        self._enter(State.WAITING if self._episode.is_open else State.IDLE)
        return ""

    def deactivate(self) -> None:
        self._notice_jump()
        if self.robot.settings.wait_for_start:
            self.end()
        self._halt(State.INACTIVE)

    def let_go(self) -> None:
        """When nothing more will be called, be the brake over or not. Whatever takes velocities is sent zero."""
        self._outputs.forget()

    def start(self) -> str:
        """A new episode, in place of any that is under way."""
        self._notice_jump()
        if self.state is State.INACTIVE:
            return "the node is inactive; activate it first"
        if refusal := str(self._fatal or "") or self._other_publisher():
            return refusal
        self._halt(State.WAITING)
        self._open_episode()
        return ""

    def end(self, ending: Ending = Ending.REQUEST) -> None:
        self._notice_jump()
        if self._episode.is_open:
            self._episode.is_open, self._episode.ending = False, self._stop.cause if self._stop else ending
        if self.state is not State.INACTIVE and self._fatal is None:
            self._halt(State.IDLE)

    def pause(self) -> None:
        """In any other state the arm is free already."""
        self._notice_jump()
        if self.state.is_in_charge:
            self._halt(State.PAUSED)

    def resume(self) -> str:
        self._notice_jump()
        if self.state is State.IDLE:
            return "no episode is under way; call start"
        if self.state not in (State.STOPPED, State.PAUSED):
            return ""
        if self._fatal is not None:
            return str(self._fatal)
        if self._requested_at is not None and self.state is State.STOPPED:
            return f"{_STILL_BUSY}; try again, or restart the node if it hangs"
        now = self.now()
        self._outputs.read(now)
        obstacles = [] if 0 <= now - self._changed_at < _DISCOVERY_TIME else self._obstacles(now)
        if refusal := self._other_publisher() or "; ".join(self.buffer.problems(now) or obstacles):
            return refusal
        self._enter(State.WAITING)
        return ""

    def reset(self) -> str:
        """For a world that has started afresh: a new episode, unless those wait for `start`."""
        self._notice_jump()
        if self._fatal is not None:
            return str(self._fatal)
        # On `action_chunk`, a simulator that resets would take a brake for the new episode's first chunk.
        if not self.robot.settings.controllers:
            self._outputs.forget()
        if self.robot.settings.wait_for_start:
            self.end()
        else:
            self._halt(State.INACTIVE if self.state is State.INACTIVE else State.WAITING)
            self._open_episode()
        self.buffer.clear()
        return ""

    def change(self, robot: RobotConfig, open_publishers: Callable[[RobotConfig], Sequence[Publisher]]) -> None:
        """To a robot that `check_change` has passed. It is `self.robot` after some later `update`.

        No spline is ever held to two sets of limits: the robot first brakes under the old ones.
        """
        self._notice_jump()
        robot.joint_names = self.robot.joint_names  # which has learnt the drivers' spellings
        self._change = _Change(robot, open_publishers, needs_rest(self.robot, robot))
        self._pacer.speed = robot.settings.speed  # which need not wait for inference
        if self._change.needs_rest and self._is_under_way:
            self._halt(State.WAITING)
            self._changed_at = self.now()
            if not (self.robot.settings.shadow or robot.settings.shadow):  # to leave shadow mode is to start
                self._unhindered_at = self.now()

    # ---- What its owner calls, after adding what has arrived to the buffer ----

    def update(self) -> None:
        """Call it every 20 ms or so, in every state: a brake may need sending again."""
        self._clock.tick()
        with self._stopping():
            now = self._check()
            self._outputs.update(now)
            if self.state.is_moving:
                self._pacer.update(now)
        with self._stopping():
            self._apply_change(self.now())
            self._advance_episode(self.now())

    def has_left_the_arm(self) -> bool:
        """Whether the brake is over, and none of its points can still overwrite another commander's."""
        return not self._outputs.are_commanding and self._outputs.have_delivered(self.now())

    def stream(self) -> None:
        """Call it at the stream rate."""
        with self._stopping():
            self._check_clock()
            self._yield_control()
        with self._stopping():  # the brake's first point is due too
            self._outputs.stream(self.now())

    def next_request(self) -> ChunkRequest | None:
        """One if a chunk is due. Its result must come back through `finish`."""
        with self._stopping():
            self._check_clock()
            self._check_finite()
        if self.state not in (State.WAITING, State.RUNNING) or self._requested_at is not None or self._change:
            return None
        now, stamp, pacer = self.now(), self.buffer.newest_stamp(), self._pacer
        if stamp is None or stamp > now + self._max_skew or not self._scheduler.is_due(stamp, pacer.timeline):
            return None
        if self.buffer.problems(now) or (self.state is State.WAITING and not self._can_start()):
            return None
        if self._scheduler.is_first:
            pacer.begin(stamp + self._scheduler.head_start)
        self.state, self._requested_at = State.RUNNING, now
        request = self._scheduler.request(
            stamp, pacer.takeover(now), pacer.timeline, self._outputs.resting(), starts_episode=self._starts_episode
        )
        pacer.hold = request.phase + self._scheduler.overlap
        return request

    def next_preparation(self) -> Preparation | None:
        """One for each observation between chunks, if the next chunk will soon be due."""
        if self.state is not State.RUNNING or self._requested_at is not None:
            return None
        if (newest := self.buffer.newest_stamp()) is None or newest == self._prepared_at:
            return None
        self._prepared_at, timeline, snapshots = newest, self._pacer.timeline, self.buffer.snapshots
        for stamp in self.buffer.coming_stamps(newest):
            if self._scheduler.is_due(stamp, timeline):
                decoding = snapshots.decoder.start(snapshots.older_frames(stamp, timeline.rewind(stamp)))
                return Preparation(decoding, snapshots.decoder.pictures)
        return None

    def check(self) -> None:
        """Stops the robot if it must not go on."""
        with self._stopping():
            self._check()

    def finish(self, result: ChunkResult, *, is_checked: bool = False) -> ChunkEvent:
        """`is_checked` says that `check` ran a moment ago, and that the buffer has got nothing since."""
        plan = None
        if is_checked:
            self._notice_jump()
        else:
            self.check()
        self._requested_at = self._pacer.hold = None
        with self._stopping():
            plan = self._adopt(result)
        if self.state is State.RUNNING and self._scheduler.is_first:  # its frame was damaged, or the arm has moved
            self._enter(State.WAITING)
        if plan is None:
            return ChunkEvent(result, None, None, self.now(), "")
        asked = Waypoints(self._pacer.expected_times(), self._scheduler.asked.positions)
        return ChunkEvent(result, plan, asked, self.now(), self._scheduler.clamped)

    def _adopt(self, result: ChunkResult) -> Plan | None:
        """Of a chunk that a stop has abandoned, only what would spoil the next one counts."""
        request, actions, now = result.request, result.actions, self.now()
        if isinstance(actions, DeviceError) and actions.needs_restart:
            raise FatalStop(Cause.DEVICE, f"CUDA error: {actions}; restart the node to clear it")
        if isinstance(actions, DamagedFrameError):
            self.buffer.remove_frame(actions, now)
            return None
        # No other chunk begins while this one is made, so if it runs, it has not stopped since it asked.
        if self.state is not State.RUNNING:
            return None
        if isinstance(actions, DeviceError):
            raise Stop(Cause.DEVICE, f"CUDA error: {actions}")
        if isinstance(actions, Exception):
            raise Stop(Cause.POLICY, f"inference failed: {type(actions).__name__}: {actions}")
        if not np.isfinite(actions).all():
            raise Stop(Cause.POLICY, "the policy gave NaN or infinity; try `dpa verify` on the checkpoint")
        if self.robot.settings.shadow:  # nothing follows, so each chunk sets out from the reading
            self._outputs.forget(of_other_modes=False)
        elif self._scheduler.is_first and self._hindrance(now):
            return None
        self._pacer.catch_up(now)
        takeover = self._pacer.takeover(now)
        command = self._outputs.commanded(takeover, now)[0] if self.robot.velocity_actions else None
        rows = self._scheduler.waypoints(request, actions, takeover, self._pacer.timeline, command)
        self._starts_episode = False  # not for a refused first move, after which the robot is put elsewhere
        self._chunks += 1
        return self._pacer.follow(request.stamp, rows, now)

    # ---- Episodes and changes ----

    def _open_episode(self) -> None:
        self._episode, self._starts_episode = _Episode(self._episode.number + 1, is_open=True), True

    def _advance_episode(self, now: int) -> None:
        episode, elapsed, self._updated_at = self._episode, max(now - self._updated_at, 0), now
        if self.state is State.RUNNING:
            episode.duration += elapsed * (not episode.owes_start_move)
            episode.owes_start_move = False
            if 0 < self.robot.settings.episode_duration <= episode.duration / SECOND:
                self.end(Ending.DURATION)
        elif self.state is State.WAITING and self._owes_start_move and not (self._change or self._hindrance(now)):
            self._start_move = move = StartMove(self.robot, self.buffer.positions(), self._outputs.resting(), now)
            self.state, self._outputs.only = State.MOVING_TO_START, move.is_moved
            self._pacer.begin(now)
            self._pacer.follow(now, move.waypoints, now)
        elif self.state is State.MOVING_TO_START:
            have_grippers_ended = self._start_move.have_grippers_ended(self.buffer.positions(), now)
            if have_grippers_ended and self._pacer.has_arrived(now - 2 * self._outputs.spacing):
                episode.owes_start_move = False
                self._rest(now)

    @property
    def _is_under_way(self) -> bool:
        """A rest that nobody asked for counts: trouble in it is a stop, or the robot would move once that passed."""
        return self.state.is_moving or self._unhindered_at is not None

    @property
    def _owes_start_move(self) -> bool:
        return (
            self._episode.owes_start_move and self.robot.start_positions is not None and not self.robot.settings.shadow
        )

    def _apply_change(self, now: int) -> None:
        if (change := self._change) is None or self._requested_at is not None:
            return
        old, new = self.robot, change.robot
        if change.needs_rest:
            closes_publishers = new.settings.shadow and not old.settings.shadow
            if self._outputs.are_commanding or (closes_publishers and 0 <= now - self._changed_at < _LAST_MESSAGE_TIME):
                return
            self._outputs.configure(new, None if new.outputs == old.outputs else change.open_publishers(new))
            self._changed_at = now
        self._starts_episode |= new.settings.skill != old.settings.skill
        self._scheduler.change(new)
        self.buffer.change(new)
        self.robot = self._pacer.robot = new
        self._change = None

    # ---- Starts ----

    @property
    def _max_skew(self) -> int:
        return nanoseconds(self.robot.settings.max_clock_skew)

    def _waiting_for(self) -> str:
        now, stamp = self.now(), self.buffer.newest_stamp()
        if hindrance := self._hindrance(now):
            return hindrance
        if self._requested_at is not None:
            return f"{_STILL_BUSY}; restart the node if it hangs"
        if self._change is not None:
            return "a moment's rest, to change the limits or shadow"
        if stamp is not None and stamp > now + self._max_skew:
            return f"the inputs are stamped {(stamp - now) / SECOND:.2f} s ahead of /clock"
        return "the next observation"

    def _hindrance(self, now: int) -> str:
        """Why no motion may start, or nothing."""
        if trouble := "; ".join(self.buffer.problems(now)) or self._outputs.yield_control(now):
            return trouble
        if obstacles := "; ".join(self._obstacles(now)) or self.buffer.unsteady(now):
            return obstacles
        return "" if self._outputs.are_at_rest else "the arm is still moving"

    def _obstacles(self, now: int) -> list[str]:
        return self._outputs.obstacles(now) or list(filter(None, [self._outputs.tracking_problem(now)]))

    def _can_start(self) -> bool:
        with self._stopping():
            return not (self._hindrance(self._check()) or self._owes_start_move)
        return False

    # ---- Stops ----

    def _check(self) -> int:
        """Raises `Stop` if the robot must not go on. Returns the time."""
        self._check_clock()
        now, settings = self.now(), self.robot.settings
        self._outputs.read(now)
        self._yield_control()
        self._check_finite()
        if self.state.is_in_charge:
            self._outputs.check_publishers()
        if self._is_under_way and (problems := self.buffer.problems(now)):
            raise Stop(Cause.INPUT, "; ".join(problems))
        if self.state.is_moving:
            if self._clock.stall > nanoseconds(settings.input_timeout):
                raise self._stalled()
            if problem := self._outputs.tracking_problem(now):
                raise Stop(Cause.TRACKING, problem)
            if self._requested_at is not None and now - self._requested_at > nanoseconds(settings.inference_timeout):
                cure = "if it is only slow, use fewer steps or raise that"
                raise Stop(
                    Cause.LATE, f"inference has outlasted inference_timeout ({settings.inference_timeout:g} s); {cure}"
                )
        elif self._unhindered_at is not None:
            if not (obstacles := self._obstacles(now)):
                self._unhindered_at = now
            elif now > self._unhindered_at + _DISCOVERY_TIME:
                raise Stop(Cause.CONTROLLER if self._outputs.obstacles(now) else Cause.TRACKING, "; ".join(obstacles))
        return now

    def _stalled(self) -> Stop:
        cure = "give it more processor time, and look for swapping"
        return Stop(Cause.LATE, f"the node itself stood still for {self._clock.stall / SECOND:.2f} s; {cure}")

    def _yield_control(self) -> None:
        if (other := self._outputs.yield_control(self.now())) and self._is_under_way:
            raise Stop(Cause.OTHER_PUBLISHER, f"{other}; call pause before another node takes over")

    def _other_publisher(self) -> str:
        try:
            self._outputs.check_publishers()
        except Stop as stop:
            return str(stop)
        return ""

    def _check_finite(self) -> None:
        if (problem := self.buffer.take_not_finite()) and self._is_under_way:
            raise Stop(Cause.INPUT, problem)

    def _notice_jump(self) -> None:
        """For a call between two ticks. A brake that went by the jumped clock would begin elsewhere on its spline."""
        with self._stopping():
            self._check_clock()

    def _check_clock(self) -> None:
        if not (jump := self._clock.take_jump()):
            return
        self.buffer.clear()
        self._outputs.clock_jumped(jump, self.now())
        if self.robot.settings.use_sim_time:
            self._outputs.forget()
            if self._is_under_way:
                self._halt(State.WAITING)
        elif self._is_under_way:
            raise Stop(Cause.CLOCK, f"the clock jumped {'back' if jump < 0 else 'ahead'} by {abs(jump) / SECOND:.2f} s")

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except Restart as reason:
            logger.warning("Setting out again from rest, since %s", reason)
            self._rest(self.now())
        except FatalStop as stop:
            self._fatal = stop
            self._halt(State.STOPPED, stop)
        except Stop as stop:
            if not self.state.is_in_charge:  # the first cause is the one to tell, whatever befalls its brake
                self._halt(self.state, self._stop)
            elif stop.cause in (Cause.INPUT, Cause.CONTROLLER) and self._clock.stall:  # then everything seems silent
                self._halt(State.STOPPED, self._stalled())
            else:
                self._halt(State.STOPPED, stop)

    def _rest(self, now: int) -> None:
        self._halt(State.WAITING)
        self._unhindered_at = now

    def _halt(self, state: State, stop: Stop | None = None) -> None:
        self._enter(state, stop)
        now = self.now()
        self._outputs.read(now)
        self._outputs.yield_control(now)
        self._outputs.brake(now)

    def _enter(self, state: State, stop: Stop | None = None) -> None:
        self.state, self._stop, self._unhindered_at, self._outputs.only = state, stop, None, None
        self._scheduler.clear()
        self._pacer.begin(self.now())
