"""Replaying a training update as one CUDA graph: a small model otherwise waits on Python between its kernels."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch

from dpa_ros.engine.cuda.graphs import capture, rehearse

logger = logging.getLogger(__name__)

# cuDNN picks its algorithms and the optimizer makes its state in these, which a capture would not allow.
_PLAIN_CALLS = 3


class Graphed:
    """Runs `work` once a call. It must read and write only tensors that stay in place, and never wait for the GPU."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._calls == _PLAIN_CALLS:
            self._graph = self._capture()
        if self._calls < _PLAIN_CALLS:
            rehearse(self._work, self._stream)
        elif self._graph is None:
            self._work()
        else:
            self._graph.replay()
        self._calls += 1

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        try:
            graph = capture(self._work, self._stream)
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            logger.warning("Training with plain updates, which are slower: the CUDA graph's capture failed (%s)", cause)
            return None
        logger.info("Each update is one CUDA graph")
        return graph
