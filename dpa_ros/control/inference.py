"""One chunk's work, which runs off the thread that reads the robot's messages."""

from __future__ import annotations

import atexit
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from dpa_ros.control.actions import Origin
from dpa_ros.observe.snapshot import DamagedFrameError, Decoding, Snapshot
from dpa_ros.spec import Provenance

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_CLOSE_SECONDS = 5.0


class Predictor(Protocol):
    """The part of `Policy` that a chunk's request uses."""

    task: str | None

    def reset(self) -> None: ...

    def predict(
        self,
        observation: Mapping[str, np.ndarray],
        *,
        committed: np.ndarray | None,
        guide: np.ndarray | None,
        whole_horizon: bool,
    ) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class ChunkRequest:
    stamp: int
    snapshot: Snapshot
    starts_episode: bool
    phase: int = 0  # the plan's time at the stamp
    origin: Origin | None = None  # what the answer's actions are measured from
    committed: np.ndarray | None = None  # in the checkpoint's units
    guide: np.ndarray | None = None  # the old chunk's actions after the committed ones

    def run(self, policy: Predictor) -> ChunkResult:
        """Never raises: whatever goes wrong must reach the supervisor, which stops the robot."""
        provenance = getattr(policy, "_provenance", None)
        try:
            observation = self.snapshot.decode()
            if task := self.snapshot.robot.settings.task:
                policy.task = task  # skills may share a policy
            if self.starts_episode:
                policy.reset()
            start = time.perf_counter()
            actions = policy.predict(observation, committed=self.committed, guide=self.guide, whole_horizon=True)
            seconds = time.perf_counter() - start
            return ChunkResult(self, actions, observation, seconds, getattr(policy, "_last_noise", None), provenance)
        except Exception as error:
            return ChunkResult(self, error, provenance=provenance)


@dataclass(frozen=True)
class Preparation:
    """Work on the frames that the next chunk is expected to have as its older steps.

    It only fills caches. A wrong guess costs time, and never changes what a chunk sees or gives.
    """

    decoding: Decoding
    pictures: Mapping[str, np.ndarray]

    def run(self, policy: Predictor, is_too_late: Callable[[], bool]) -> None:
        """On the thread that runs the chunks."""
        encode = getattr(policy, "_encode_ahead", None)
        for camera, changed in self.decoding.items():
            with suppress(DamagedFrameError):  # the chunk will find that, and report it
                for step in changed.result():
                    if encode and not is_too_late():
                        encode(camera, step, self.pictures[camera][step])


@dataclass(frozen=True)
class ChunkResult:
    request: ChunkRequest
    actions: np.ndarray | Exception
    observation: dict[str, np.ndarray] = field(default_factory=dict)
    predict_seconds: float = 0.0
    # For a recording, where the predictor tells them.
    noise: np.ndarray | None = None
    provenance: Provenance | None = None


class InferenceThread:
    """A daemon. Python waits for a ThreadPoolExecutor at exit, so a hung GPU would leave only SIGKILL."""

    def __init__(self, job: str = "Inference") -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=job, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((call, future))
        return future

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            job = self._thread.name
            logger.error("%s is still running after %g s, and is left behind; restart the node", job, _CLOSE_SECONDS)
            atexit.register(self._exit_at_once)

    def _exit_at_once(self) -> None:
        """PyTorch aborts if the interpreter shuts down under it."""
        if self._thread.is_alive():
            os._exit(1)

    def _serve(self) -> None:
        for call, future in iter(self._tasks.get, None):
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
