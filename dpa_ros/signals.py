"""The signals that ask a command to end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

# A dropped ssh connection sends SIGHUP. nohup ignores it on purpose, and that choice stands.
_HANG_UP = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANG_UP)


@contextmanager
def ending_as_ctrl_c() -> Iterator[None]:
    """In the block each of them raises `KeyboardInterrupt`, so that `finally` clauses run."""
    previous = {number: signal.signal(number, signal.default_int_handler) for number in ENDING_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
