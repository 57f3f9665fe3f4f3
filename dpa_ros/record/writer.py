"""The thread that writes a recording. Whoever hands it an entry never waits for it."""

from __future__ import annotations

import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dpa_ros.record.bag_folder import BagFolder
from dpa_ros.record.format import ChunkEntry, Entry, LossEntry, Message, StatusEntry
from dpa_ros.record.messages import encode, prepare_types, setup_message
from dpa_ros.util.clock import SECOND, nanoseconds

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

MAX_QUEUED_BYTES = 256_000_000
MAX_HELD_BYTES = 1_000_000_000
_ENTRY_BYTES = 2000  # of one with no picture, in memory
_AFTER_STOP = 2 * SECOND  # for the brake
_FLUSH_SECONDS = 1.0
_WORK_SECONDS, _PAUSE_SECONDS = 3e-4, 1e-4
_CLOSE_SECONDS = 10.0
_PROBLEM_SECONDS = 30.0  # for which a gap is shown, and not logged again
_TOO_SLOW, _FULL = "the disk or the processor was too slow", "the disk had no room"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Writer:
    def __init__(self, parent: Path, max_bytes: int, before_stop: float, clock: Callable[[], int]) -> None:
        """`clock` is the node's. The bag's own times are the wall's, which no simulator turns back."""
        self._bag = BagFolder(parent, max_bytes, prepare_types())
        self.path, self._clock = self._bag.path, clock
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._queue: deque[tuple[int, Entry, int]] = deque()
        self._bytes_put = self._bytes_taken = 0  # each belongs to one thread
        self._unqueued = self._unwritten = 0  # entries that are lost, likewise
        self._ending, self._gap, self._gap_until = "", "", 0.0
        self._attempt(self._bag.start)
        self.room = self._bag.limit()
        self._window, self._keeps_until = nanoseconds(before_stop), 0
        # Each entry's time, setup, messages and size. Every full garbage collection stops the node while it walks
        # all objects, but it leaves out plain tuples of bytes.
        self._held: deque[tuple[int, Message | None, tuple[Message, ...], int]] = deque()
        self._held_bytes, self._max_held = 0, min(MAX_HELD_BYTES, max_bytes * 3 // 4)
        self._has_cut_window = False
        self._setup: tuple[tuple[object, ...], Message] | None = None
        self._worked_since = self._flushed_at = 0.0
        self._wake, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="recorder", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str:
        """Why the recording has ended or has lately lost something, or nothing."""
        return self._ending or (self._gap if time.monotonic() < self._gap_until else "")

    def put(self, entry: Entry) -> None:
        if self._ending:
            return
        is_end = isinstance(entry, StatusEntry) and entry.is_end
        if self._bytes_put - self._bytes_taken > MAX_QUEUED_BYTES and not is_end:
            self._unqueued += 1
            return self._tell_gap(f"{_TOO_SLOW}; record to a faster disk, or raise replan_steps")
        now, size = self._epoch + time.monotonic_ns(), _size(entry)
        self._queue_loss(now)
        self._bytes_put += size
        self._queue.append((now, entry, size))
        # A chunk's commands have just gone, so this is when the node has the most time to spare.
        if is_end or isinstance(entry, ChunkEntry):
            self._wake.set()

    def close(self) -> None:
        self._queue_loss(self._epoch + time.monotonic_ns())
        self._is_closing = True
        self._wake.set()
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            logger.error("%s is still being written after %g s, so its end may be cut", self.path, _CLOSE_SECONDS)

    def _queue_loss(self, now: int) -> None:
        if self._unqueued:
            self._queue.append((now, LossEntry(self._clock(), self._unqueued, _TOO_SLOW), 0))
            self._unqueued = 0

    def _tell_gap(self, cause: str) -> None:
        if not self.problem:
            logger.warning("The recording in %s has gaps: %s", self.path, cause)
        self._gap, self._gap_until = f"has gaps: {cause}", time.monotonic() + _PROBLEM_SECONDS

    # ---- On its own thread ----

    def _serve(self) -> None:
        try:
            while not self._is_closing or self._queue:
                self._wake.wait(0 if self._is_closing else _FLUSH_SECONDS)
                self._wake.clear()
                self._work()
            if self._unwritten:
                self._write_stop(self._epoch + time.monotonic_ns(), ())
            self._attempt(self._bag.close)
        except Exception as error:
            is_disk = isinstance(error, OSError)
            cause = "its folder or file has gone" if isinstance(error, FileNotFoundError) else str(error)
            cure = "start the node again once it can be written" if is_disk else "please report this"
            self._ending = f"has ended: {cause}; {cure}"
            self._queue.clear()
            self._held.clear()
            self._bag.abandon_file()
            logger.error("The robot goes on, but the recording in %s %s", self.path, self._ending, exc_info=not is_disk)

    def _work(self) -> None:
        self._worked_since = time.monotonic()
        while self._queue:
            when, entry, size = self._queue.popleft()
            self._take(when, entry)
            self._bytes_taken += size
        if time.monotonic() >= self._flushed_at + _FLUSH_SECONDS / 2:
            self._flushed_at = time.monotonic()
            self._attempt(self._bag.flush)

    def _take(self, when: int, entry: Entry) -> None:
        setup = self._setup_of(entry) if isinstance(entry, ChunkEntry) else None
        messages = tuple(map(self._give_way, encode(entry)))
        if isinstance(entry, StatusEntry) and entry.is_end:
            self._keeps_until = when + _AFTER_STOP
            self._let_go(when)
            while self._held:
                self._write(*self._give_way(self._held.popleft())[:3])
            self._held_bytes = 0
            self._write_stop(when, messages)
        elif self._window and when > self._keeps_until:
            size = sum(len(data) + _ENTRY_BYTES // 4 for *_, data in messages)
            self._held.append((when, setup, messages, size))
            self._held_bytes += size
            self._let_go(when)
        else:
            self._write(when, setup, messages)

    def _write(self, when: int, setup: Message | None, messages: tuple[Message, ...]) -> None:
        loss = self._loss() if setup else ()  # noted once a chunk fits again
        if self._attempt(lambda: self._bag.write(when, setup, loss + messages)) and loss:
            self._unwritten = 0

    def _write_stop(self, when: int, messages: tuple[Message, ...]) -> None:
        for _ in range(2):  # the first may fail for what was buffered before it
            if self._attempt(lambda: self._bag.write_stop(when, self._loss() + messages)):
                self._unwritten = 0
                return

    def _loss(self) -> tuple[Message, ...]:
        return tuple(encode(LossEntry(self._clock(), self._unwritten, _FULL))) if self._unwritten else ()

    def _attempt(self, write: Callable[[], bool | None]) -> bool:
        """Whether there was room. A full disk ends nothing, since room may be made."""
        try:
            if write() is not False:
                return True
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self._bag.abandon_file()
        self._unwritten += 1
        self._tell_gap(f"{_FULL}; delete old runs, or set record to another disk")
        return False

    def _let_go(self, now: int) -> None:
        while self._held:
            age = now - self._held[0][0]
            if age <= self._window:
                if self._held_bytes <= self._max_held:
                    return
                if not self._has_cut_window:
                    self._has_cut_window = True
                    logger.warning(
                        "Only %.1f s before each stop are kept, since more would take over %.0f MB",
                        age / SECOND,
                        self._max_held / 1e6,
                    )
            self._held_bytes -= self._held.popleft()[-1]

    def _setup_of(self, chunk: ChunkEntry) -> Message:
        key = chunk.result.request.snapshot.robot, chunk.result.provenance
        if self._setup is None or self._setup[0] != key:
            self._setup = key, setup_message(*key)
        return self._setup[1]

    def _give_way(self, item: Item) -> Item:
        """Hands over the interpreter's lock, which the node would otherwise wait 5 ms for."""
        if time.monotonic() > self._worked_since + _WORK_SECONDS:
            time.sleep(_PAUSE_SECONDS)
            self._worked_since = time.monotonic()
        return item


def _size(entry: Entry) -> int:
    """About how much memory it keeps from being freed."""
    if not isinstance(entry, ChunkEntry):
        return _ENTRY_BYTES
    frames = (frame for frames in entry.result.request.snapshot.frames.values() for frame in frames)
    noise = 0 if entry.result.noise is None else entry.result.noise.nbytes
    return 10 * _ENTRY_BYTES + noise + sum(3 * frame.size[0] * frame.size[1] for frame in frames)
