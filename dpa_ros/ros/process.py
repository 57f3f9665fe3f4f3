"""A node's process: starting ROS, logging through it, and ending tidily on a signal."""

from __future__ import annotations

import ctypes
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions
from rclpy.timer import Timer

from dpa_ros.errors import InputError
from dpa_ros.util.signals import ENDING_SIGNALS

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def keep_freed_memory() -> None:
    """glibc would give a frame's memory back to the kernel, and the next frame would take a page fault every 4 KiB."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


@contextmanager
def ros_session(arguments: Sequence[str] = ()) -> Iterator[None]:
    """rclpy's own signal handlers would close the context before a node could send its last brake."""
    try:
        rclpy.init(args=["dpa_ros", *arguments], signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise InputError(f"cannot start ROS with {' '.join(arguments) or 'this environment'}: {error}") from None
    try:
        yield
    finally:
        rclpy.try_shutdown()


@contextmanager
def logging_to(node: Node) -> Iterator[None]:
    """Sends the package's log through the node, and so to /rosout."""
    logger, handler = logging.getLogger("dpa_ros"), _RosHandler(node)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def steady_timer(node: Node, seconds: float, callback: Callable[[], None]) -> Timer:
    """Goes on while simulated time is paused."""
    return node.create_timer(seconds, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


class Spinner:
    """Spins one node. In its block, an ending signal raises `KeyboardInterrupt` between callbacks, never in one."""

    def __init__(self, node: Node) -> None:
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._signalled = False

    def __enter__(self) -> Spinner:
        self._handlers = [signal.signal(number, self._on_signal) for number in ENDING_SIGNALS]
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        # A terminal and a launch file each send a signal, and the second must not cut the tidying short.
        for number, handler in zip(ENDING_SIGNALS, self._handlers, strict=True):
            signal.signal(number, signal.SIG_IGN if self._signalled else handler)

    def spin_once(self, timeout: float = 0.1) -> None:
        self._executor.spin_once(timeout_sec=max(timeout, 0.0))
        if self._signalled:
            raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        self._signalled = True


class _RosHandler(logging.Handler):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy ties each call site to one severity.
        if record.levelno >= logging.ERROR:
            self._logger.error(self.format(record))
        elif record.levelno >= logging.WARNING:
            self._logger.warning(self.format(record))
        else:
            self._logger.info(self.format(record))
