"""The control loop's states: it waits for inputs and controllers, runs chunks, and stops when anything is wrong.

Use it from one thread. Only `ChunkRequest.run` belongs on another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from dpa_ros.config.changes import needs_rest
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.chunks import Chunks
from dpa_ros.control.episode import Ending, Episode
from dpa_ros.control.inference import ChunkRequest, ChunkResult
from dpa_ros.control.links import Links
from dpa_ros.control.planner import Planner
from dpa_ros.control.port import Port
from dpa_ros.control.robot_clock import RobotClock
from dpa_ros.control.start_move import StartMove
from dpa_ros.control.stops import Cause, FatalStop, Stop
from dpa_ros.observe.buffer import ObservationBuffer
from dpa_ros.util.clock import MILLISECOND, SECOND, nanoseconds

_JUST_HEARD = 5 * MILLISECOND
_SETTLING_TIME = 150 * MILLISECOND  # for old links' last messages to leave, and for new ones to see if the arm rests
_LEARNING_TIME = SECOND  # for new links to find their controllers
_STILL_BUSY = "inference is still busy with the last chunk"


class State(Enum):
    INACTIVE = "inactive"
    IDLE = "idle"  # between episodes
    WAITING = "waiting"
    MOVING_TO_START = "moving_to_start"
    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"


MOVING = (State.RUNNING, State.MOVING_TO_START)


class _Change(NamedTuple):
    robot: RobotConfig
    open_ports: Callable[[RobotConfig], Sequence[Port]]
    needs_rest: bool


class ControlLoop:
    def __init__(
        self,
        robot: RobotConfig,
        clock: Callable[[], int],
        ports: Sequence[Port],
        steady: Callable[[], int] | None = None,
    ) -> None:
        self.robot = robot
        self.buffer = ObservationBuffer(robot)
        self.planner = Planner(robot)
        self.links = Links(robot, self.buffer, ports)
        self._clock = RobotClock(clock, steady, self.buffer, simulated=robot.settings.use_sim_time)
        self.now = self._clock.now
        self.chunks = Chunks(robot, self.buffer, self.planner, self.links, self.now)
        self.state = State.INACTIVE
        self.stop: Stop | None = None  # why, while the state is STOPPED
        self.episode = Episode()
        self._max_skew = nanoseconds(robot.settings.max_clock_skew)
        self._fatal: FatalStop | None = None
        self._heard_at = 0
        self._start_move: StartMove  # while the state is MOVING_TO_START
        self._change: _Change | None = None  # asked for, and not yet in force
        self._unsettled_at = -_LEARNING_TIME
        self._unhindered_at: int | None = None  # in a rest after which it goes on by itself

    # ---- What people ask of it. Each returns why it cannot, or nothing ----

    def activate(self) -> str:
        """Goes on with an episode that deactivating interrupted."""
        if self._fatal is not None:
            return str(self._fatal)
        if not (self.episode.is_open or self.robot.settings.wait_for_start):
            self._open_episode()
        self._enter(State.WAITING if self.episode.is_open else State.IDLE)
        return ""

    def deactivate(self) -> None:
        if self.robot.settings.wait_for_start:
            self.end()
        self._halt(State.INACTIVE)

    def start(self) -> str:
        """A new episode, in place of any that is under way."""
        if self.state is State.INACTIVE:
            return "the node is inactive; activate it first"
        if refusal := str(self._fatal or "") or self._rival():
            return refusal
        self._halt(State.WAITING)
        self._open_episode()
        return ""

    def end(self, ending: Ending = Ending.REQUEST) -> None:
        self.episode.end(ending if self.stop is None else self.stop.cause)
        if self.state is not State.INACTIVE and self._fatal is None:
            self._halt(State.IDLE)

    def pause(self) -> None:
        """In any other state the arm is free already."""
        if self.is_in_charge:
            self._halt(State.PAUSED)

    def resume(self) -> str:
        if self.state is State.IDLE:
            return "no episode is under way; call start"
        if self.state not in (State.STOPPED, State.PAUSED):
            return ""
        if self._fatal is not None:
            return str(self._fatal)
        if self.chunks.request is not None and self.state is State.STOPPED:
            return f"{_STILL_BUSY}; try again, or restart the node if it hangs"
        now = self.now()
        self.links.hear(now)
        obstacles = [] if 0 <= now - self._unsettled_at < _LEARNING_TIME else self.links.obstacles(now)
        if refusal := self._rival() or "; ".join(self.buffer.problems(now) or obstacles):
            return refusal
        self._enter(State.WAITING)
        return ""

    def reset(self) -> str:
        """For a world that has started afresh: a new episode, unless those wait for `start`."""
        if self._fatal is not None:
            return str(self._fatal)
        # On `action_chunk`, a simulator that resets would take a brake for the new episode's first chunk.
        if not self.robot.settings.controllers:
            self.links.forget()
        if self.robot.settings.wait_for_start:
            self.end()
        else:
            self._halt(State.INACTIVE if self.state is State.INACTIVE else State.WAITING)
            self._open_episode()
        self.buffer.clear()
        return ""

    def change(self, robot: RobotConfig, open_ports: Callable[[RobotConfig], Sequence[Port]]) -> None:
        """To a robot that `check_change` has passed. It is `self.robot` after some later `watch`.

        No curve is ever held to two sets of limits: the robot first brakes under the old ones.
        """
        robot.joint_names = self.robot.joint_names  # which has learnt the drivers' spellings
        self._change = _Change(robot, open_ports, needs_rest(self.robot, robot))
        if self._change.needs_rest and self._is_under_way:
            self._halt(State.WAITING)
            self._unsettled_at = self.now()
            if not (self.robot.settings.shadow or robot.settings.shadow):  # to leave shadow mode is to start
                self._unhindered_at = self.now()

    @property
    def is_in_charge(self) -> bool:
        """Whether the node moves the robot, or will as soon as it can."""
        return self.state in (*MOVING, State.WAITING)

    @property
    def is_commanding(self) -> bool:
        """Whether the node is moving the robot, or still braking it."""
        return not self.robot.settings.shadow and (self.state in MOVING or self.links.are_commanding)

    def waiting_for(self) -> str:
        now = self.now()
        if hindrance := self._hindrance(now):
            return hindrance
        if self.chunks.request is not None:
            return f"{_STILL_BUSY}; restart the node if it hangs"
        stamp = self.buffer.newest_stamp()
        if stamp is not None and stamp > now + self._max_skew:
            return f"the inputs are stamped {(stamp - now) / SECOND:.2f} s ahead of /clock"
        return "no new moment that every input covers"

    # ---- What its owner calls, after adding what has arrived to the buffer ----

    def watch(self) -> None:
        """Call it every 20 ms or so, in every state: a brake may need sending again."""
        with self._stopping():
            self._make_way()
            self.links.watch(self._check())
        with self._stopping():
            self._apply_change(self.now())
            self._advance_episode(self.now())

    def hear(self) -> None:
        """Takes the controllers' newest evidence. Done during a quick inference, it saves `finish` the time."""
        self._heard_at = self.now()
        self.links.hear(self._heard_at)

    def stream(self) -> None:
        """Call it at the stream rate."""
        with self._stopping():
            self._check_clock()
            self._make_way()
        with self._stopping():  # the brake's first point is due too
            self.links.stream(self.now())

    def next_request(self) -> ChunkRequest | None:
        """One if a chunk is due. Its result must come back through `finish`."""
        with self._stopping():
            self._check_clock()
            self._check_finite()
        if self.state not in (State.WAITING, State.RUNNING) or self.chunks.request is not None or self._change:
            return None
        now, stamp, due = self.now(), self.buffer.newest_stamp(), self.planner.due()
        if stamp is None or stamp > now + self._max_skew or (due is not None and stamp < due):
            return None
        if self.buffer.problems(now) or (self.state is State.WAITING and not self._can_start()):
            return None
        self.state = State.RUNNING
        return self.chunks.begin(stamp, now)

    def finish(self, result: ChunkResult) -> None:
        with self._stopping():
            self._check(has_heard=0 <= self.now() - self._heard_at <= _JUST_HEARD)
        with self._stopping():
            # No other chunk begins while this one is made, so a loop that runs has not stopped since it asked.
            self.chunks.finish(result, is_wanted=self.state is State.RUNNING)
        if self.state is State.RUNNING and self.planner.targets is None:  # the first chunk's frame was damaged
            self._enter(State.WAITING)

    # ---- Episodes and changes ----

    def _open_episode(self) -> None:
        self.episode, self.chunks.starts_episode = Episode(self.episode.number + 1), True

    def _advance_episode(self, now: int) -> None:
        self.episode.count(now, is_running=self.state is State.RUNNING)
        if self.state is State.RUNNING and 0 < self.robot.settings.episode_duration <= self.episode.seconds:
            self.end(Ending.DURATION)
        if self.state is State.WAITING and self._owes_start_move and not (self._change or self._hindrance(now)):
            self._start_move = StartMove(self.robot, self.links, self.buffer.pose(), now)
            self.state = State.MOVING_TO_START
        if self.state is State.MOVING_TO_START and self._start_move.advance(self.buffer.pose(), now):
            self.episode.owes_start_move = False
            self._halt(State.WAITING)
            self._unhindered_at = now

    @property
    def _is_under_way(self) -> bool:
        """A rest that nobody asked for counts: trouble in it is a stop, or the robot would move once that passed."""
        return self.state in MOVING or self._unhindered_at is not None

    @property
    def _owes_start_move(self) -> bool:
        return self.episode.owes_start_move and self.robot.start_pose is not None and not self.robot.settings.shadow

    def _apply_change(self, now: int) -> None:
        if (change := self._change) is None or self.chunks.request is not None:
            return
        old, new = self.robot, change.robot
        if change.needs_rest:
            if self.links.are_commanding or self._is_settling(now):
                return
            self.links.renew(new, None if new.outputs == old.outputs else change.open_ports(new))
            self._unsettled_at = now
        self.chunks.change(new, has_rested=change.needs_rest)
        self.buffer.change(new)
        self.robot, self._change = new, None

    def _is_settling(self, now: int) -> bool:
        # Plain rows need no rest, and a simulator that takes them may hold its clock until the next.
        closes_ports = self._change is not None and self._change.robot.settings.shadow
        return (self.robot.is_limited or closes_ports) and 0 <= now - self._unsettled_at < _SETTLING_TIME

    # ---- Starts ----

    def _hindrance(self, now: int) -> str:
        """Why no motion may start, or nothing."""
        if self._is_settling(now):
            return "a moment's rest, to change the limits or shadow"
        if trouble := "; ".join(self.buffer.problems(now)) or self.links.make_way(now):
            return trouble
        return "; ".join(self.links.obstacles(now)) or ("" if self.links.are_at_rest else "the arm is still moving")

    def _can_start(self) -> bool:
        with self._stopping():
            return not (self._hindrance(self._check()) or self._owes_start_move)
        return False

    # ---- Stops ----

    def _check(self, *, has_heard: bool = False) -> int:
        """Raises `Stop` if the robot must not go on. Returns the time."""
        self._check_clock()
        if not has_heard:
            self.hear()
        now = self.now()
        self._check_finite()
        if self.is_in_charge:
            self.links.check_publishers()
        if self._is_under_way and (problems := self.buffer.problems(now)):
            raise Stop(Cause.INPUT, "; ".join(problems))
        if self.state in MOVING:
            self.links.check_tracking(now)
        elif self._unhindered_at is not None:
            if not (obstacles := self.links.obstacles(now)):
                self._unhindered_at = now
            elif now > self._unhindered_at + _LEARNING_TIME:
                raise Stop(Cause.CONTROLLER, "; ".join(obstacles))
        if self.state is State.RUNNING:
            self.chunks.check_lateness(now)
        return now

    def _make_way(self) -> None:
        if (other := self.links.make_way(self.now())) and self._is_under_way:
            raise Stop(Cause.OTHER_PUBLISHER, f"{other}; call pause before another node takes over")

    def _rival(self) -> str:
        try:
            self.links.check_publishers()
        except Stop as stop:
            return str(stop)
        return ""

    def _check_finite(self) -> None:
        if (problem := self.buffer.take_not_finite()) and self._is_under_way:
            raise Stop(Cause.INPUT, problem)

    def _check_clock(self) -> None:
        if not (jump := self._clock.take_jump()):
            return
        self.buffer.clear()
        if self.robot.settings.use_sim_time:
            self.links.forget()
            return self._halt(State.WAITING) if self._is_under_way else None
        self.links.clock_jumped(jump, self.now())
        if self._is_under_way:
            raise Stop(Cause.CLOCK, f"the clock jumped {'back' if jump < 0 else 'ahead'} by {abs(jump) / SECOND:.2f} s")

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except FatalStop as stop:
            self._fatal = stop
            self._halt(State.STOPPED, stop)
        except Stop as stop:
            if self.is_in_charge:
                self._halt(State.STOPPED, stop)
            else:  # the first cause is the one to tell, and a brake's own trouble does not stop an inactive node
                self._halt(self.state, self.stop)

    def _halt(self, state: State, stop: Stop | None = None) -> None:
        self._enter(state, stop)
        now = self.now()
        self.links.hear(now)
        self.links.make_way(now)
        self.links.brake(now)

    def _enter(self, state: State, stop: Stop | None = None) -> None:
        self.state, self.stop, self._unhindered_at = state, stop, None
        self.chunks.clear()
