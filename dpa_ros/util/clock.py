"""Times are whole nanoseconds, so that stamps compare exactly. Settings and messages for people are in seconds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

SECOND = 1_000_000_000
MILLISECOND = 1_000_000
_SWITCH_SECONDS = 2e-4


def nanoseconds(seconds: float) -> int:
    return round(seconds * SECOND)


@contextmanager
def giving_way() -> Iterator[None]:
    """For long work beside the executor, which gives up the interpreter's lock in most calls and would wait 5 ms
    each time to get it back."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
