"""Times are whole nanoseconds, so that stamps compare exactly. Settings and messages for people are in seconds."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SECOND = 1_000_000_000
MILLISECOND = 1_000_000
_SWITCH_SECONDS = 2e-4
_lock = threading.Lock()
_earlier_intervals: list[float] = []  # one for each block that is open, in any thread. The first is the usual one


def nanoseconds(seconds: float) -> int:
    return round(seconds * SECOND)


@contextmanager
def giving_way() -> Iterator[None]:
    """For long work beside the executor, which gives up the interpreter's lock in most calls and would wait 5 ms
    each time to get it back."""
    with _lock:
        _earlier_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_earlier_intervals.pop())
