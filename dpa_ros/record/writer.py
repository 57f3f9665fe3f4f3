"""The thread that writes a recording. Whoever hands it an entry never waits for it."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from dpa_ros.record.bag_folder import BagFolder
from dpa_ros.record.entries import ChunkEntry, Entry, LossEntry, StatusEntry
from dpa_ros.record.format import Message
from dpa_ros.record.messages import encode, prepare_types, setup_message
from dpa_ros.util.clock import SECOND, nanoseconds

logger = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 256_000_000
MAX_HELD_BYTES = 1_000_000_000
_ENTRY_BYTES = 2000  # of one with no picture, in memory
_AFTER_STOP = 2 * SECOND  # for the brake
_FLUSH_SECONDS = 1.0
_WORK_SECONDS, _PAUSE_SECONDS = 3e-4, 1e-4
_CLOSE_SECONDS = 10.0
_WARNING_TIME = 30 * SECOND


class Writer:
    def __init__(self, parent: Path, max_bytes: int, before_stop: float, clock: Callable[[], int]) -> None:
        """`clock` is the node's. The bag's own times are the wall's, which no simulator turns back."""
        self._bag = BagFolder(parent, max_bytes, prepare_types())
        self.path, self._clock = self._bag.path, clock
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._queue: deque[tuple[int, Entry, int]] = deque()
        self._bytes_put = self._bytes_taken = 0  # each belongs to one thread
        self._lost = self._next_warning = 0
        self._window, self._keeps_until = nanoseconds(before_stop), 0
        # Each entry's time, setup, messages and size. Every full garbage collection stops the node while it walks
        # all objects, but it leaves out plain tuples of bytes.
        self._held: deque[tuple[int, Message | None, tuple[Message, ...], int]] = deque()
        self._held_bytes, self._max_held = 0, min(MAX_HELD_BYTES, max_bytes * 3 // 4)
        self._has_cut_window = False
        self._setup: tuple[tuple[object, ...], Message] | None = None
        self._worked_since = self._flushed_at = 0.0
        self._wake, self._is_closing, self._has_failed = threading.Event(), False, False
        self._thread = threading.Thread(target=self._serve, name="recorder", daemon=True)
        self._thread.start()

    def put(self, entry: Entry) -> None:
        if self._has_failed:
            return
        now, size, queued = self._epoch + time.monotonic_ns(), _size(entry), self._bytes_put - self._bytes_taken
        # A full queue still has room for a stop.
        if queued > MAX_QUEUED_BYTES and not isinstance(entry, StatusEntry):
            self._lost += 1
            if now >= self._next_warning:
                self._next_warning = now + _WARNING_TIME
                logger.warning("The recording has gaps, since %s is too slow; record to a faster disk", self.path)
            return
        self._note_loss(now)
        self._bytes_put += size
        self._queue.append((now, entry, size))
        # A chunk's commands have just gone, so this is when the node has the most time to spare.
        if isinstance(entry, (ChunkEntry, StatusEntry)):
            self._wake.set()

    def close(self) -> None:
        self._note_loss(self._epoch + time.monotonic_ns())
        self._is_closing = True
        self._wake.set()
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            logger.error("%s is still being written after %g s, so its end may be cut", self.path, _CLOSE_SECONDS)

    def _note_loss(self, now: int) -> None:
        if self._lost:
            self._queue.append((now, LossEntry(self._clock(), self._lost), 0))
            self._lost = 0

    # ---- On its own thread ----

    def _serve(self) -> None:
        try:
            while not self._is_closing or self._queue:
                self._wake.wait(0 if self._is_closing else _FLUSH_SECONDS)
                self._wake.clear()
                self._work()
            self._bag.close()
        except Exception as error:
            self._has_failed = True
            self._queue.clear()
            self._held.clear()
            self._bag.abandon()
            is_disk = isinstance(error, OSError)
            logger.error(
                "The recording ends here: %s. The robot goes on, and %s keeps what came before. %s",
                error,
                self.path,
                "Make room, and start the node again" if is_disk else "Please report this",
                exc_info=not is_disk,
            )

    def _work(self) -> None:
        self._worked_since = time.monotonic()
        while self._queue:
            when, entry, size = self._queue.popleft()
            self._pause_if_due()
            self._take(when, entry)
            self._bytes_taken += size
        if time.monotonic() >= self._flushed_at + _FLUSH_SECONDS / 2:
            self._flushed_at = time.monotonic()
            self._bag.flush()

    def _take(self, when: int, entry: Entry) -> None:
        setup = self._setup_of(entry) if isinstance(entry, ChunkEntry) else None
        is_end = isinstance(entry, StatusEntry) and entry.is_end
        if is_end:
            self._keeps_until = when + _AFTER_STOP
            self._let_go(when)
            while self._held:
                self._write(*self._held.popleft()[:3])
            self._held_bytes = 0
        if self._window and when > self._keeps_until:
            self._hold(when, setup, encode(entry))
        else:
            self._write(when, setup, encode(entry))
        if is_end:
            self._bag.flush(to_disk=True)

    def _write(self, when: int, setup: Message | None, messages: Iterable[Message]) -> None:
        self._bag.begin(when)
        if setup is not None:
            self._bag.write_setup(setup, when)
        for message in messages:
            self._pause_if_due()
            self._bag.write(message, when)
            self._pause_if_due()

    def _hold(self, when: int, setup: Message | None, messages: Iterable[Message]) -> None:
        kept = []
        for topic, kind, data in messages:
            kept.append((topic, kind, bytes(data)))
            self._pause_if_due()
        size = sum(len(data) + _ENTRY_BYTES // 4 for *_, data in kept)
        self._held.append((when, setup, tuple(kept), size))
        self._held_bytes += size
        self._let_go(when)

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
        key = chunk.result.provenance, chunk.robot
        if self._setup is None or self._setup[0] != key:
            self._setup = key, setup_message(chunk)
        return self._setup[1]

    def _pause_if_due(self) -> None:
        """Hands over the interpreter's lock, which the node would otherwise wait 5 ms for."""
        if time.monotonic() > self._worked_since + _WORK_SECONDS:
            time.sleep(_PAUSE_SECONDS)
            self._worked_since = time.monotonic()


def _size(entry: Entry) -> int:
    """About how much memory it keeps from being freed."""
    if not isinstance(entry, ChunkEntry):
        return _ENTRY_BYTES
    frames = (frame for frames in entry.result.request.snapshot.frames.values() for frame in frames)
    noise = 0 if entry.result.noise is None else entry.result.noise.nbytes
    return 10 * _ENTRY_BYTES + noise + sum(3 * frame.size[0] * frame.size[1] for frame in frames)
