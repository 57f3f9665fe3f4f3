"""From a task's words to features, by CLIP's tokenizer and text tower. It runs once for a task, on the CPU."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dpa_ros.errors import InputError
from dpa_ros.model.vit import VitBlock
from dpa_ros.spec import TextSpec
from dpa_ros.util.text import one_line

logger = logging.getLogger(__name__)

TASK_INPUT = "encoded task"
MAX_TASK_LENGTH = 10_000  # characters


class TextEncoder(nn.Module):
    read_tokenizer: Callable[[], str]  # the text of its tokenizer.json. Whoever loads the weights sets it

    def __init__(self, spec: TextSpec) -> None:
        super().__init__()
        self.spec = spec
        self.vocabulary = nn.Parameter(0.02 * torch.randn(spec.vocabulary, spec.width))
        self.positions = nn.Parameter(0.02 * torch.randn(spec.positions, spec.width))
        self.blocks = nn.ModuleList(VitBlock(spec) for _ in range(spec.depth))
        self.norm = nn.LayerNorm(spec.width, spec.epsilon)
        self.project = nn.Linear(spec.width, spec.features)

    @cached_property
    def tokenizer_text(self) -> str:
        return self.read_tokenizer()

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError("a policy that takes a task needs tokenizers; run `pip install tokenizers`") from None
        text = self.tokenizer_text
        try:
            # A file keeps the padding and the truncation with which it was last used.
            tokenizer: Any = Tokenizer.from_str(json.dumps(json.loads(text) | {"padding": None, "truncation": None}))
            tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on
        except Exception as error:  # the library raises nothing more particular
            raise InputError(f"the tokenizer is damaged ({one_line(error)}); download or copy it again") from None
        if (size := tokenizer.get_vocab_size()) != self.spec.vocabulary:
            raise InputError(
                f"the tokenizer has {size} tokens, and the weights are for {self.spec.vocabulary}; "
                "use the tokenizer of the CLIP model that it was trained with"
            )
        return tokenizer

    def uncut_tokens(self, task: str) -> list[int]:
        """With the start and end tokens, and no padding. Raises `InputError` for a task that cannot be encoded."""
        spec = self.spec
        if not isinstance(task, str) or len(task) > MAX_TASK_LENGTH or task.encode(errors="replace").decode() != task:
            raise InputError(f"the task must be Unicode text of at most {MAX_TASK_LENGTH:,} characters")
        tokens = self._tokenizer.encode(task).ids
        if len(tokens) > spec.positions and not (spec.truncates and spec.length <= spec.positions):
            raise InputError(f"the task has {len(tokens)} tokens, and the policy reads {spec.positions}; shorten it")
        return tokens

    def tokens(self, task: str) -> list[int]:
        spec, tokens = self.spec, self.uncut_tokens(task)
        if spec.truncates and len(tokens) > spec.length:
            logger.warning("The task has %d tokens, so it is cut to %d, as in training", len(tokens), spec.length)
            tokens = [*tokens[: spec.length - 1], tokens[-1]]
        return tokens

    def forward(self, tokens: Tensor, is_padding: bool = False) -> Tensor:
        """(tokens,) to the last one's features. Padding attends to nothing, not even to itself."""
        x = (self.vocabulary[tokens] + self.positions[: len(tokens)])[None]
        for block in cast(list[VitBlock], self.blocks):
            x = block.feed_forward(x + block.join.bias) if is_padding else block(x, causal=True)
        return self.project(self.norm(x[0, -1]))

    def as_input(self, task: str, obs_steps: int) -> dict[str, np.ndarray]:
        """What a model `without_text` needs beside an observation."""
        return {TASK_INPUT: np.tile(self.encode(task), (obs_steps, 1))}

    @torch.inference_mode()
    def encode(self, task: str) -> np.ndarray:
        """CLIP reads the first end token's row. Padding is end tokens too, so on the left it hides the task."""
        tokens = self.tokens(task)
        if self.spec.pads_left and len(tokens) < self.spec.length:
            return self(torch.tensor(tokens[-1:]), is_padding=True).numpy()
        return self(torch.tensor(tokens[: tokens.index(tokens[-1]) + 1])).numpy()
