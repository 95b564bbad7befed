"""Runs passes of the target model, so that the step loop knows neither devices nor early exit."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.base import Logits
from forerun.backends.device_decoding import PendingSummary
from forerun.engine.forward_batch import ForwardBatch
from forerun.errors import InputValueError
from forerun.models.base import CausalModel


class BatchHandle(NamedTuple):
    """A pass that may still be running."""

    logits: Sequence[Logits]
    summaries: Sequence[PendingSummary] = ()
    start_time: float | None = None  # None if its duration says nothing about a full pass's cost


class BatchOutput(NamedTuple):
    logits: Sequence[Logits]  # of each entry; valid until the model's next pass
    seconds: float | None


class ModelRunner:
    """For a model whose logits are on the host."""

    supports_device_trees = False

    def __init__(self, model: CausalModel) -> None:
        self._model = model

    def launch_batch(self, batch: ForwardBatch) -> BatchHandle:
        start_time = time.perf_counter()
        logits = self._model.compute_logits([entry.sequence_input for entry in batch.entries])
        return BatchHandle(logits, (), start_time)

    def wait_for_output(self, handle: BatchHandle) -> BatchOutput:
        for summary in handle.summaries:
            summary.wait_for_results()
        seconds = None if handle.start_time is None else time.perf_counter() - handle.start_time
        return BatchOutput(handle.logits, seconds)

    def resolve_exit_threshold(self, early_exit: float | bool) -> float | None:
        """Return the confidence threshold that the `early_exit` setting stands for."""
        if early_exit is not False:
            raise InputValueError("early_exit needs exit heads; give them to `load` as `draft`")
        return None


class EarlyExitModelRunner(ModelRunner):
    """For a model with exit heads, whose passes may skip layers."""

    def __init__(self, model: CausalModel, default_threshold: float | None) -> None:
        super().__init__(model)
        self._default_threshold = default_threshold

    def launch_batch(self, batch: ForwardBatch) -> BatchHandle:
        # Rows that an early-exit drafter has begun skip layers too.
        runs_every_layer = any(
            len(rows.cache.pending) < len(rows.tokens) and not rows.exit_threshold
            for rows in (entry.sequence_input for entry in batch.entries)
        )
        handle = super().launch_batch(batch)
        return handle if runs_every_layer else BatchHandle(handle.logits)

    def resolve_exit_threshold(self, early_exit: float | bool) -> float | None:
        if early_exit is True and not self._default_threshold:
            raise InputValueError("these exit heads have no threshold of their own; give a number")
        if early_exit is False:
            return None
        return self._default_threshold if early_exit is True else float(early_exit)
