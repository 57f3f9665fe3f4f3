"""A configured policy node: the control loop joined to topics, services, timers and the inference thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial

from rclpy.node import Node

from dpa_ros.config.changes import check_change, check_live
from dpa_ros.config.robot import RobotConfig
from dpa_ros.control.inference import ChunkRequest, ChunkResult, InferenceThread
from dpa_ros.control.loop import ControlLoop, State
from dpa_ros.control.port import Port
from dpa_ros.policy import Policy
from dpa_ros.record.recorder import Recorder
from dpa_ros.ros.compat import take_clock
from dpa_ros.ros.policy.listener import Listener
from dpa_ros.ros.policy.outputs import Outputs
from dpa_ros.ros.policy.reporter import Reporter
from dpa_ros.ros.policy.services import Services
from dpa_ros.ros.policy.skills import Loader, Skills, warm_up
from dpa_ros.ros.process import steady_timer

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.02
_POLL_SECONDS = 0.2
_QUICK_SECONDS = 0.005  # of inference, for which the executor may stand still
_LAST_BRAKE_SECONDS = 3.0
_LAST_MESSAGE_SECONDS = 0.1


class PolicyRunner:
    def __init__(
        self, node: Node, services: Services, values: Mapping[str, object], policy: Policy, load: Loader
    ) -> None:
        """`values` are the flat parameters, `policy` is their `checkpoint`, and `load` loads the other skills."""
        self._node, self._clock, self._services, self._values = node, node.get_clock(), services, values
        self._pending: Future[ChunkResult] | None = None
        self._started = threading.Semaphore(0)
        with ExitStack() as stack:
            self._finished = node.create_guard_condition(self._on_finished)
            stack.callback(node.destroy_guard_condition, self._finished)
            self._worker = InferenceThread()
            stack.callback(self._worker.close)
            self._worker.submit(partial(warm_up, policy)).result()
            self._skills = Skills(load, values, policy)
            stack.callback(self._skills.close)
            robot = self._skills.robot(values)

            self.outputs = Outputs(node, self._frame_id, self._stream)
            stack.callback(self.outputs.close)
            self.outputs.check(robot)
            own = robot.settings
            self._recorder = Recorder(own.record, own.record_max_size, own.record_before_stop, self._now)
            stack.callback(self._recorder.close)
            self.loop = ControlLoop(robot, self._now, self._open_ports(robot), time.monotonic_ns)
            self._reporter = Reporter(node, self.loop, self._skills)
            stack.callback(self._reporter.close)
            self._listener = Listener(node, robot, self.loop.buffer, self.loop.now, self._start_request)
            stack.callback(self._listener.close)
            services.open(self.loop, self._catch_up, self._report)
            stack.callback(services.close)
            for seconds, callback in ((_WATCH_SECONDS, self._watch), (_POLL_SECONDS, self.outputs.poll)):
                stack.callback(node.destroy_timer, steady_timer(node, seconds, callback))
            self.close = stack.pop_all().close

    def change(self, changes: Mapping[str, object]) -> None:
        """Takes new values of parameters, or raises `InputError` and changes nothing."""
        check_live(changes)
        values = {**self._values, **changes}
        robot = self._skills.robot(values)
        self._skills.check_free(changes, in_use=(self.loop.robot.settings.skill, robot.settings.skill))
        check_change(self.loop.robot, robot)
        self.outputs.check(robot)
        self._values = values
        self._catch_up()
        self.loop.change(robot, self._open_ports)
        self._skills.renew(changes, values)
        self._report()
        logger.info("Set %s", ", ".join(f"{name} to {value}" for name, value in changes.items()))

    def deactivate(self) -> None:
        self._catch_up()
        self.loop.deactivate()
        self._report()

    def finish_braking(self) -> None:
        """Before `close`, when no timer will run again."""
        was_moving = self.loop.state is State.RUNNING or not self.loop.links.are_at_rest
        self.deactivate()
        end = time.monotonic() + _LAST_BRAKE_SECONDS
        stood, then = time.monotonic(), self.loop.now()
        while was_moving and not self.loop.links.are_at_rest and (wall := time.monotonic()) < end:
            stood, then = (stood, then) if self.loop.now() == then else (wall, self.loop.now())
            if wall > stood + _LAST_MESSAGE_SECONDS * 3:  # simulated time stands still
                break
            time.sleep(min(_WATCH_SECONDS, 1 / self.loop.robot.settings.stream_rate))
            take_clock(self._node)
            self._catch_up()
            self.loop.watch()
            self.loop.stream()
            self._report()
        if was_moving:
            time.sleep(_LAST_MESSAGE_SECONDS)  # a destroyed publisher takes its unsent messages with it

    def _watch(self) -> None:
        self._on_finished()  # a guard condition can lose a trigger from another thread
        self._listener.drain()
        if self.loop.state in (State.PAUSED, State.IDLE) and self.loop.is_commanding:
            self.outputs.poll()  # a teleoperator that starts now must be heard before the brake is over
        self.outputs.overhear()
        self.loop.watch()
        self._report()
        self._start_request()
        self._services.answer()

    def _stream(self) -> None:
        self.outputs.overhear()
        self.loop.stream()

    def _catch_up(self) -> None:
        self._listener.drain()
        self.outputs.poll()

    def _report(self) -> None:
        self._reporter.update()
        self._recorder.watch(self.loop)

    def _now(self) -> int:
        return self._clock.now().nanoseconds

    def _open_ports(self, robot: RobotConfig) -> Sequence[Port]:
        return self._recorder.tapped(self.outputs.open(robot), robot)

    def _frame_id(self, pose: str) -> str:
        return self.loop.buffer.poses[pose].frame_id

    def _start_request(self) -> None:
        if (request := self.loop.next_request()) is None:
            return
        policy = self._skills.policy(self.loop.robot.settings.skill)
        pending = self._pending = self._worker.submit(partial(self._infer, request, policy))
        # Hands over the interpreter's lock, which the executor would keep while it rebuilds its wait set.
        self._started.acquire()
        # A turn of the executor costs about as much as a quick chunk, so such a one is waited for here.
        if (seconds := self.loop.chunks.predict_times) and seconds[-1] < _QUICK_SECONDS:
            self.loop.hear()
            if wait([pending], _QUICK_SECONDS).done:
                return self._finish(pending)
        pending.add_done_callback(lambda _: self._finished.trigger())

    def _infer(self, request: ChunkRequest, policy: Policy) -> ChunkResult:
        self._started.release()
        return request.run(policy)

    def _on_finished(self) -> None:
        if self._pending is not None and self._pending.done():
            self._listener.drain()
            self._finish(self._pending)
            self._start_request()

    def _finish(self, pending: Future[ChunkResult]) -> None:
        result, self._pending = pending.result(), None
        self._recorder.add_due_rows(self.loop)
        self.loop.finish(result)
        self._recorder.add_chunk(result, self.loop)
        self._reporter.show(result)
