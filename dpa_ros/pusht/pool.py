"""Worker processes that each answer with their own copy of one callable. No torch, so they start quickly."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Generic, TypeVar

from dpa_ros.errors import DpaError

_MOST_DEFAULT_WORKERS = 16

Job = TypeVar("Job")
Answer = TypeVar("Answer")


def default_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_WORKERS)


class Pool(Generic[Job, Answer]):
    """With a `count` of 0 the work is done in this process."""

    def __init__(self, work: Callable[[Job], Answer], count: int) -> None:
        self._work = work
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        for _ in range(count):
            self._start_one()

    def map(self, jobs: Sequence[Job]) -> Iterator[Answer]:
        """The answers in order. Job n goes to worker n modulo the count, which may remember its earlier ones."""
        if not (count := len(self._connections)):
            yield from map(self._work, jobs)
            return
        try:
            for connection, job in zip(self._connections, jobs, strict=False):
                connection.send(job)
            for index in range(len(jobs)):
                connection = self._connections[index % count]
                answer = connection.recv()
                if index + count < len(jobs):
                    connection.send(jobs[index + count])
                yield answer
        except (EOFError, ConnectionError):
            raise DpaError(
                "a worker process died; free some memory (`dpa eval` takes fewer --workers), "
                "and run the same command to go on"
            ) from None

    def close(self) -> None:
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            process.wait()
            connection.close()

    def _start_one(self) -> None:
        # multiprocessing would import the caller's main module again, and its children would get Ctrl-C.
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._processes.append(process)
        self._connections.append(ours)
        ours.send(self._work)


def serve(descriptor: int) -> None:
    """A worker's whole life. It ends when the other side of its connection does."""
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        work = connection.recv()
        while True:
            connection.send(work(connection.recv()))
