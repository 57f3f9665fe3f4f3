"""The services by which an operator or a program runs episodes."""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import rclpy.task
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from std_srvs.srv import Trigger

from dpa_ros.control.status import State
from dpa_ros.control.supervisor import Supervisor

logger = logging.getLogger(__name__)

_RESUME_SECONDS = {State.WAITING: 1.0, State.RUNNING: 10.0}  # for which a reply waits on the first chunk
_BRAKE_SECONDS = 10.0

_Reply = tuple[bool, str]  # its success and its message


class _Served(NamedTuple):
    supervisor: Supervisor
    catch_up: Callable[[], None]
    report: Callable[[], None]


class Services:
    """They last from the first `open` to the node's end: a destroyed service could not answer whoever still waits."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._served: _Served | None = None
        self._waits: dict[rclpy.task.Future, Callable[[], bool]] = {}
        self._uncreated = {
            "start": self._start,
            "end": self._end,
            "pause": self._pause,
            "resume": self._resume,
            "reset": self._reset,
        }

    def open(self, supervisor: Supervisor, catch_up: Callable[[], None], report: Callable[[], None]) -> None:
        """`catch_up` takes all that has arrived, and `report` tells the status. Call `answer` now and then."""
        self._served = _Served(supervisor, catch_up, report)
        while self._uncreated:
            self._create(*self._uncreated.popitem())

    def answer(self) -> None:
        for settled, is_settled in list(self._waits.items()):
            if self._served is None or is_settled():
                del self._waits[settled]
                settled.set_result(None)

    def close(self) -> None:
        self._served = None
        self.answer()

    def _create(self, name: str, handle: Callable[[Supervisor], Awaitable[_Reply]]) -> None:
        async def serve(_: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
            response.success, response.message = False, "the node is not configured; configure and activate it first"
            if self._served is not None:
                self._served.catch_up()  # for a reset, what is still queued belongs to the last episode
                response.success, response.message = await handle(self._served.supervisor)
                self._report()
            return response

        # Reentrant, since the timers must run while a reply waits.
        self._node.create_service(Trigger, f"~/{name}", serve, callback_group=ReentrantCallbackGroup())

    async def _start(self, supervisor: Supervisor) -> _Reply:
        refusal = supervisor.start()
        logger.info("Asked to start: %s", refusal or f"episode {supervisor.status.episode}")
        return not refusal, refusal or str(supervisor.status.episode)

    async def _end(self, supervisor: Supervisor) -> _Reply:
        supervisor.end()
        return await self._leave_the_arm(supervisor)

    async def _pause(self, supervisor: Supervisor) -> _Reply:
        supervisor.pause()
        return await self._leave_the_arm(supervisor)

    async def _leave_the_arm(self, supervisor: Supervisor) -> _Reply:
        """The reply waits for the brake, so that whoever asked may then command the arm."""
        deadline = time.monotonic() + _BRAKE_SECONDS
        await self._until(
            lambda: supervisor.state.is_in_charge or supervisor.has_left_the_arm() or time.monotonic() > deadline
        )
        if supervisor.state.is_in_charge:
            return False, f"{supervisor.state.value}, since it was asked to go on before the brake was over"
        if supervisor.status.is_commanding:
            return (
                False,
                f"{supervisor.state.value}, but the arm has not been seen to come to rest; check its controller",
            )
        return True, supervisor.state.value

    async def _resume(self, supervisor: Supervisor) -> _Reply:
        success, message = await self._go_on(supervisor)
        logger.info("Asked to resume: %s", message)
        return success, message

    async def _go_on(self, supervisor: Supervisor) -> _Reply:
        """Only the first chunk shows whether a cause has passed, so the reply waits for it."""
        asked, chunks, was_held = (
            time.monotonic(),
            supervisor.status.chunks,
            supervisor.state in (State.STOPPED, State.PAUSED),
        )
        if refusal := supervisor.resume():
            return False, f"still {supervisor.state.value}: {refusal}"
        if not was_held:
            return True, "was not stopped"
        await self._until(
            lambda: (
                supervisor.status.chunks > chunks
                or time.monotonic() - asked >= _RESUME_SECONDS.get(supervisor.state, 0)
            )
        )
        if stop := supervisor.status.stop:
            return False, f"still stopped: {stop}"
        if not supervisor.state.is_in_charge and supervisor.status.chunks == chunks:
            return False, f"{supervisor.state.value}, as it was asked to be before the first chunk"
        return (
            True,
            f"resumed, and waiting: {supervisor.status.waiting_for}"
            if supervisor.state is State.WAITING
            else "resumed",
        )

    async def _reset(self, supervisor: Supervisor) -> _Reply:
        refusal, robot = supervisor.reset(), supervisor.robot
        clock = "simulated" if robot.settings.use_sim_time else "real"
        sizes = "".join(f"; a camera of {item.size[1]}x{item.size[0]}" for item in robot.spec.cameras)
        episode = "new episode once start is called" if robot.settings.wait_for_start else "new episode"
        return not refusal, refusal or f"{episode}: a chunk every {robot.replan_steps} steps of {clock} time{sizes}"

    async def _until(self, is_settled: Callable[[], bool]) -> None:
        self._report()
        settled: rclpy.task.Future = rclpy.task.Future(executor=self._node.executor)
        self._waits[settled] = is_settled
        await settled

    def _report(self) -> None:
        if self._served is not None:
            self._served.report()
