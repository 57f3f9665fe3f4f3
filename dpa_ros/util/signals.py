"""The signals that ask a command to end."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# A dropped ssh connection sends SIGHUP. nohup ignores it on purpose, and that choice stands.
_HANG_UP = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANG_UP)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[..., object]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def ending_as_ctrl_c() -> Iterator[None]:
    """In the block each ending signal raises `KeyboardInterrupt`, so that `finally` clauses run."""
    with handling(ENDING_SIGNALS, signal.default_int_handler):
        yield
