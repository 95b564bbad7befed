"""The model runner for logits that stay on a device, which also samples from them."""

from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from forerun.backends.base import DeviceRows
from forerun.backends.device_decoding import PendingSummary, SamplingInput, launch_summary
from forerun.backends.logits import DeviceLogits
from forerun.backends.out_of_memory import translate_out_of_memory
from forerun.engine.forward_batch import BatchEntry, ForwardBatch
from forerun.engine.model_runner import BatchHandle, ModelRunner
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import CausalModel, SequenceInput
from forerun.speculation.speculator import RECYCLED_TOKEN_COUNT

_NO_PATHS = np.empty((0, 0), np.int64)


class _Row(NamedTuple):
    """A launched row of plain decoding."""

    logits: DeviceLogits
    summary: PendingSummary
    row_index: int  # in `summary`


class _LookaheadRow(NamedTuple):
    row: _Row
    slot: int
    previous_logits: DeviceLogits  # whose sample is the row's token


class DeviceModelRunner(ModelRunner):
    """In plain decoding, launches the next pass before its tokens have reached the host.

    The device then never waits for Python. A row that no later batch asks for is harmless: it only
    wrote a KV slot past its sequence's end.
    """

    supports_device_trees = True

    def __init__(self, model: CausalModel) -> None:
        super().__init__(model)
        self._lookahead_rows = WeakKeyDictionary[SequenceKVCache, _LookaheadRow]()
        with translate_out_of_memory("a pass", "load with weights='int8'"):
            _capture_graphs(model)

    def launch_batch(self, batch: ForwardBatch) -> BatchHandle:
        rows = [self._claim_lookahead_row(entry.sequence_input) for entry in batch.entries]
        self._lookahead_rows.clear()
        if not batch.is_plain_decoding and not any(rows):
            return self._launch_and_sample(batch)

        new_entries = [entry for entry, row in zip(batch.entries, rows, strict=True) if not row]
        new_handle = BatchHandle([])
        if new_entries:
            new_handle = self._launch_and_sample(ForwardBatch(new_entries))
        new_logits = iter(new_handle.logits)
        logits = [row.logits if row else next(new_logits) for row in rows]
        summaries = [*{row.summary for row in rows if row}, *new_handle.summaries]
        if batch.is_plain_decoding:
            new_rows = iter(_list_rows(new_handle))
            self._launch_lookahead(batch.entries, [row or next(new_rows) for row in rows])
        return BatchHandle(logits, summaries)

    def _launch_and_sample(self, batch: ForwardBatch) -> BatchHandle:
        handle = super().launch_batch(batch)
        parts = []
        sampling_inputs = []
        for entry, logits in zip(batch.entries, handle.logits, strict=True):
            if entry.tree:
                parts.append(cast(DeviceLogits, logits))
                sampling_inputs.append(
                    _create_sampling_input(entry, entry.tree.paths, entry.tree.device_rows)
                )
        if not parts:
            return handle
        summary = launch_summary(parts, RECYCLED_TOKEN_COUNT, sampling_inputs)
        return handle._replace(summaries=[summary])

    def _claim_lookahead_row(self, sequence_input: SequenceInput) -> _Row | None:
        cache = sequence_input.cache
        lookahead = self._lookahead_rows.get(cache)
        if lookahead is None or lookahead.slot != cache.next_slot:
            return None
        summary = lookahead.previous_logits.summary
        if summary is None or summary.sampled_tokens.tolist() != sequence_input.tokens:
            return None
        cache.set_draft_tokens(sequence_input.tokens, None)
        return lookahead.row

    def _launch_lookahead(self, entries: list[BatchEntry], rows: list[_Row]) -> None:
        sequence_inputs = []
        sampling_inputs = []
        previous_logits = []
        for entry, row in zip(entries, rows, strict=True):
            if len(entry.sequence.token_ids) + 1 >= entry.sequence.max_tree_length:
                continue
            device_rows = row.summary.get_sampled_row(row.row_index)
            sampling_input = _create_sampling_input(entry, _NO_PATHS, device_rows)
            if sampling_input is None:  # Its token is unknown until the host has sampled it.
                return
            cache = entry.sequence_input.cache
            parents = [cache.next_slot - 1]
            sequence_inputs.append(SequenceInput(cache, [0], parents, 1, device_rows=device_rows))
            sampling_inputs.append(sampling_input)
            previous_logits.append(row.logits)
        if not sequence_inputs:
            return
        logits = cast(list[DeviceLogits], self._model.compute_logits(sequence_inputs))
        handle = BatchHandle(logits, [launch_summary(logits, 1, sampling_inputs)])
        for sequence_input, row, previous in zip(
            sequence_inputs, _list_rows(handle), previous_logits, strict=True
        ):
            cache = sequence_input.cache
            self._lookahead_rows[cache] = _LookaheadRow(row, cache.next_slot - 1, previous)


def _capture_graphs(model: CausalModel) -> None:
    """Run a pass of each size that has a graph, so that no request waits for its capture.

    The largest is first, and the others reuse its memory. Each row is a child of the first, since
    a chain might exceed the model's context.
    """
    for row_count in reversed(model.limits.graph_row_counts):
        parents = [-1] + [0] * (row_count - 1)
        with model.create_kv_cache() as cache:
            model.compute_logits([SequenceInput(cache, [0] * row_count, parents, row_count)])


def _create_sampling_input(
    entry: BatchEntry, paths: np.ndarray, device_rows: DeviceRows | None
) -> SamplingInput | None:
    """Return None if only the host can choose the entry's tokens."""
    sequence = entry.sequence
    if not sequence.samples_next_token:
        return None
    return sequence.sampler.create_device_input(paths, device_rows)


def _list_rows(handle: BatchHandle) -> list[_Row]:
    """`handle` has one row of device logits for each entry."""
    return [
        _Row(cast(DeviceLogits, logits), handle.summaries[0], row_index)
        for row_index, logits in enumerate(handle.logits)
    ]
