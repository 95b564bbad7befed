"""The model interface of the generator, and its implementation for `LLM`."""

import operator
from typing import Any, Protocol

import torch

from forerun.engine.caller_driven import CallerDrivenBatch
from forerun.llm import LLM
from forerun.stepwise.alignment import AlignLeft, Alignment, AlignRight


class ModelAdapter(Protocol):
    def initialize(self, prompt_tokens: list[list[int]]) -> None:
        """Start a new generation, discarding any previous state."""

    def supports_alignment(self, alignment: Alignment) -> bool: ...

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map all token ids so far [B, n] to logits [B, T, V]; only the last position is used."""


class ForerunAdapter:
    """Speculates internally: a token in the last verified tree needs no new forward pass."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._prompts: list[list[int]] = []
        self._batch: CallerDrivenBatch | None = None
        self._column_count = 0

    @property
    def passes(self) -> int:
        """The number of target model forward passes, excluding prefill."""
        return self._batch.pass_count if self._batch else 0

    def initialize(self, prompt_tokens: list[list[int]]) -> None:
        if self._batch:
            self._batch.close()
        self._prompts = prompt_tokens
        self._batch = None

    def supports_alignment(self, alignment: Alignment) -> bool:
        return isinstance(alignment, AlignLeft | AlignRight)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._batch is None:
            # Left-aligned prompts are truncated to `start` tokens; right-aligned ones all fit.
            self._batch = self._llm.create_caller_driven_batch(self._prompts, start=inputs.shape[1])
        elif inputs.shape[1] == self._column_count + 1:
            self._batch.append_tokens(inputs[:, -1].tolist())
        else:
            raise ValueError(
                f"inputs has {inputs.shape[1]} columns, expected {self._column_count + 1}: "
                "each call must add one column; call `initialize` to restart"
            )
        self._column_count = inputs.shape[1]
        return torch.from_numpy(self._batch.compute_logits())[:, None]


def to_model_adapter(model: LLM | ModelAdapter) -> ModelAdapter:
    if isinstance(model, LLM):
        return ForerunAdapter(model)
    for method in ("initialize", "supports_alignment", "__call__"):
        if not hasattr(model, method):
            raise TypeError(
                f"model must be an LLM or a ModelAdapter: {type(model).__name__} has no `{method}`"
            )
    return model


def parse_input_ids(input_ids: Any) -> list[list[int]]:
    try:
        rows = [[operator.index(token) for token in row] for row in input_ids]
    except TypeError:
        raise TypeError("input_ids must be a list of lists of token ids, or a 2-D tensor") from None
    if not rows or not all(rows):
        raise ValueError("input_ids must have at least one row, with at least one token per row")
    if min(map(min, rows)) < 0:
        raise ValueError("input_ids contains a negative token id")
    return rows
