"""A configured policy node: the supervisor joined to topics, services, timers and the inference thread."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial

from rclpy.node import Node

from dpa_ros.config.changes import check_change, check_live
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.inference import ChunkResult, InferenceThread
from dpa_ros.control.outputs.publisher import Publisher
from dpa_ros.control.status import State
from dpa_ros.control.supervisor import Supervisor
from dpa_ros.policy import Policy
from dpa_ros.record.recorder import Recorder
from dpa_ros.ros.compat import take_clock
from dpa_ros.ros.policy.listener import Listener
from dpa_ros.ros.policy.publishers import Publishers
from dpa_ros.ros.policy.reporter import Reporter
from dpa_ros.ros.policy.services import Services
from dpa_ros.ros.policy.skills import Loader, Skills, warm_up
from dpa_ros.ros.process import steady_timer

logger = logging.getLogger(__name__)

_UPDATE_SECONDS = 0.02
_POLL_SECONDS = 0.2
_QUICK_SECONDS = 0.005  # of inference, for which the executor may stand still though it has a stream to pace
_CHECK_SECONDS = 0.002  # before a quick chunk is expected, at which the robot is checked
_OLDEST_CHECK_SECONDS = 0.005  # that a command may go by
_LAST_BRAKE_SECONDS = 3.0
_LAST_MESSAGE_SECONDS = 0.1


class PolicyRunner:
    def __init__(
        self, node: Node, services: Services, values: Mapping[str, object], policy: Policy, load: Loader
    ) -> None:
        """`values` are the flat parameters, `policy` is their `checkpoint`, and `load` loads the other skills."""
        self._node, self._clock, self._services, self._values = node, node.get_clock(), services, values
        self._pending: Future[ChunkResult] | None = None
        self._seconds = math.inf  # that the last chunk took
        # A simulation holds each chunk back until its own clock says that inference is over.
        self.delay: Callable[[Future[ChunkResult]], Future[ChunkResult]] = lambda pending: pending
        with ExitStack() as stack:
            self._finished = node.create_guard_condition(self._on_finished)
            stack.callback(node.destroy_guard_condition, self._finished)
            self._worker = InferenceThread()
            stack.callback(self._worker.close)
            self._worker.submit(partial(warm_up, policy)).result()
            self._skills = Skills(load, values, policy)
            stack.callback(self._skills.close)
            robot = self._skills.robot(values)

            self.publishers = Publishers(node, self._frame_id, self._stream)
            stack.callback(self.publishers.close)
            self.publishers.check(robot)
            own = robot.settings
            self._recorder = Recorder(own.record, own.record_max_size, own.record_before_stop, self._now)
            stack.callback(self._recorder.close)
            self.supervisor = Supervisor(robot, self._now, self._open_publishers(robot), time.monotonic_ns)
            self._reporter = Reporter(node, robot, self.supervisor.buffer, self._skills, self.supervisor.now)
            stack.callback(self._reporter.close)
            self._listener = Listener(node, robot, self.supervisor.buffer, self.supervisor.now, self._start_request)
            stack.callback(self._listener.close)
            services.open(self.supervisor, self._catch_up, self._report)
            stack.callback(services.close)
            for seconds, callback in ((_UPDATE_SECONDS, self._update), (_POLL_SECONDS, self.publishers.poll)):
                stack.callback(node.destroy_timer, steady_timer(node, seconds, callback))
            if own.use_sim_time and robot.is_limited:  # which may run faster than the steady timer
                stack.callback(node.destroy_timer, node.create_timer(_UPDATE_SECONDS, self._update))
            self.close = stack.pop_all().close

    def change(self, changes: Mapping[str, object]) -> None:
        """Takes new values of parameters, or raises `InputError` and changes nothing."""
        check_live(changes)
        values = {**self._values, **changes}
        robot = self._skills.robot(values)
        self._skills.check_free(changes, in_use=(self.supervisor.robot.settings.skill, robot.settings.skill))
        check_change(self.supervisor.robot, robot)
        self.publishers.check(robot)
        self._values = values
        self._catch_up()
        self.supervisor.change(robot, self._open_publishers)
        self._skills.renew(changes, values)
        self._report()
        logger.info("Set %s", ", ".join(f"{name} to {value}" for name, value in changes.items()))

    def deactivate(self) -> None:
        self._catch_up()
        self.supervisor.deactivate()
        self._report()

    def finish_braking(self) -> None:
        """Before `close`, when no timer will run again."""
        was_moving = self.supervisor.state is State.RUNNING or self.supervisor.status.is_commanding
        self.deactivate()
        end = time.monotonic() + _LAST_BRAKE_SECONDS
        stood, then = time.monotonic(), self.supervisor.now()
        while self.supervisor.status.is_commanding and (wall := time.monotonic()) < end:
            stood, then = (stood, then) if self.supervisor.now() == then else (wall, self.supervisor.now())
            if wall > stood + _LAST_MESSAGE_SECONDS * 3:  # simulated time stands still
                break
            time.sleep(min(_UPDATE_SECONDS, 1 / self.supervisor.robot.settings.stream_rate))
            take_clock(self._node)
            self._catch_up()
            self.supervisor.update()
            self.supervisor.stream()
            self._report()
        self.supervisor.let_go()
        if was_moving:
            time.sleep(_LAST_MESSAGE_SECONDS)  # a destroyed publisher takes its unsent messages with it

    def _update(self) -> None:
        self._on_finished()  # a guard condition can lose a trigger from another thread
        self._listener.drain()
        if self.supervisor.state is State.RUNNING:
            self._start_request()  # the executor puts its timers before a frame that is waiting
        if self.supervisor.state in (State.PAUSED, State.IDLE) and self.supervisor.status.is_commanding:
            self.publishers.poll()  # a teleoperator that starts now must be noticed before the brake is over
        self.publishers.read()
        self.supervisor.update()
        self._report()
        self._start_request()
        self._services.answer()

    def _stream(self) -> None:
        self.publishers.read()
        self.supervisor.stream()

    def _catch_up(self) -> None:
        self._listener.drain()
        self.publishers.poll()

    def _report(self) -> None:
        status = self.supervisor.status
        self.publishers.advertise(status.state.is_in_charge or status.is_commanding)
        self._reporter.update(status, self.supervisor.robot, self._recorder.problem)
        self._recorder.update(status, self.supervisor.sample)

    def _now(self) -> int:
        return self._clock.now().nanoseconds

    def _open_publishers(self, robot: RobotConfig) -> Sequence[Publisher]:
        return self._recorder.tapped(self.publishers.open(robot), robot)

    def _frame_id(self, pose: str) -> str:
        return self.supervisor.buffer.poses[pose].frame_id

    def _start_request(self) -> None:
        if self.supervisor.state is State.WAITING:
            self.publishers.advertise(True)
        if (request := self.supervisor.next_request()) is None:
            return self._prepare()
        asked_at = time.monotonic()
        pending = self._pending = self.delay(self._worker.submit(partial(request.run, self._policy)))
        pending.add_done_callback(lambda _: setattr(self, "_seconds", time.monotonic() - asked_at))
        # A quick chunk is waited for here, which keeps timers and the executor's own work out of its way.
        patience = _QUICK_SECONDS if self.publishers.has_stream else _UPDATE_SECONDS
        if self._seconds < patience:
            # Towards its end it only waits for the engine, so the robot is checked then, and not after it.
            wait([pending], self._seconds - _CHECK_SECONDS)
            checked_at = time.monotonic()
            self._check()
            if wait([pending], asked_at + patience - time.monotonic()).done:
                if time.monotonic() - checked_at > _OLDEST_CHECK_SECONDS:
                    self._check()
                self._finish(pending)
                return self._prepare()
        pending.add_done_callback(lambda _: self._finished.trigger())

    def _check(self) -> None:
        self.publishers.read()
        self.supervisor.check()

    def _prepare(self) -> None:
        if (preparation := self.supervisor.next_preparation()) is not None:
            self._worker.submit(partial(preparation.run, self._policy, lambda: self._pending is not None))

    @property
    def _policy(self) -> Policy:
        return self._skills.policy(self.supervisor.robot.settings.skill)

    def _on_finished(self) -> None:
        if self._pending is not None and self._pending.done():
            self._listener.drain()
            self._check()
            self._finish(self._pending)
            self._start_request()

    def _finish(self, pending: Future[ChunkResult]) -> None:
        result, self._pending = pending.result(), None
        event = self.supervisor.finish(result, is_checked=True)
        self._recorder.add_chunk(event, self.supervisor.status)
        self._reporter.add_chunk(event)
