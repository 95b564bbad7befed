"""Runs a model in stages between exit heads, deferring deeper layers until they are needed.

A partially computed row is in its cache's `pending`. A later slot has never run more layers than
an earlier one, so the rows that a stage must run are a contiguous suffix and share one pass.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forerun.backends.base import Array, Logits, SequenceMetadata
from forerun.errors import ModelError, UnsupportedModelError
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import PREFILL_CHUNK_SIZE, SequenceInput, split_into_passes
from forerun.models.exit_heads import ExitHead
from forerun.models.model import Model, split_rows

_AllocatedSequence = tuple[SequenceKVCache, SequenceMetadata]


class EarlyExitRunner:
    def __init__(
        self, model: Model, heads: Sequence[ExitHead], threshold: float | None = None
    ) -> None:
        """Take over `model.compute_logits`. `heads` must be sorted by layer."""
        # Early exit commits rows before all layers have run them, which needs a slot for each.
        if model.architecture.layer_states.recurrent_bytes:
            raise UnsupportedModelError(
                "early exit (exit heads and `layers:E`) is not implemented for recurrent layers"
            )
        if model.early_exit_runner:
            raise ModelError("a model takes one set of exit heads, or one `layers:E`")
        self.model = model
        self.heads = heads
        self.threshold = threshold
        model.early_exit_runner = self

    def compute_draft_logits(
        self, sequence_inputs: Sequence[SequenceInput], head: ExitHead
    ) -> list[np.ndarray]:
        """Run the rows up to `head`, cache them as draft tokens, and return the head's logits."""
        batch = [
            (sequence_input.cache, self.model.allocate_slots(sequence_input))
            for sequence_input in sequence_inputs
        ]
        self._run_layers(batch, range(head.layer))
        for cache, metadata in batch:
            cache.mark_computed(metadata)
        row_counts = [len(sequence_input.tokens) for sequence_input in sequence_inputs]
        logits = []
        for pass_slice in split_into_passes(row_counts):
            rows = [
                row
                for cache, metadata in batch[pass_slice]
                for row in _get_pending_hidden_states(cache, metadata.first_slot)
            ]
            pass_logits = head.compute_logits(self.model.backend.concatenate(rows)).copy()
            logits += split_rows(pass_logits, row_counts[pass_slice])
        return logits

    def compute_logits(self, sequence_inputs: Sequence[SequenceInput]) -> list[Logits]:
        """Return each input's logits, skipping the layers that a row has already run.

        They come from the first head that reaches `exit_threshold`, or else from the full model.
        """
        model = self.model
        layer_count = model.layers.stop
        sequence_inputs, row_orders = zip(*map(_reuse_draft_rows, sequence_inputs), strict=True)
        batch = [
            (sequence_input.cache, model.allocate_slots(sequence_input))
            for sequence_input in sequence_inputs
        ]
        has_threshold = any(sequence_input.exit_threshold for sequence_input in sequence_inputs)
        heads = {head.layer: head for head in self.heads if has_threshold}
        pending_depths = (depth for cache, _ in batch for depth, _ in cache.pending.values())
        stage_ends = {*heads, layer_count, *pending_depths}
        logits: dict[int, Logits] = {}
        active_indices = list(range(len(sequence_inputs)))
        start_layer = 0
        for end_layer in sorted(stage_ends):
            self._run_layers([batch[i] for i in active_indices], range(start_layer, end_layer))
            undecided_indices = [
                i for i in active_indices if sequence_inputs[i].exit_threshold and i not in logits
            ]
            if end_layer in heads and undecided_indices:
                logits |= self._try_exit(
                    heads[end_layer], {i: sequence_inputs[i] for i in undecided_indices}
                )
            # The deferred rows must still fit in one pass.
            active_indices = [
                i
                for i in active_indices
                if i not in logits or len(batch[i][0].pending) >= PREFILL_CHUNK_SIZE
            ]
            start_layer = end_layer

        full_depth_indices = [
            i for i in active_indices if i not in logits and sequence_inputs[i].logit_count
        ]
        if full_depth_indices:
            slots = {
                i: [batch[i][1].first_slot + row for row in row_orders[i]]
                for i in full_depth_indices
            }
            rows = [
                batch[i][0].pending[slot][1]
                for i in full_depth_indices
                for slot in slots[i][-sequence_inputs[i].logit_count :]
            ]
            final_logits = model.project_logits(model.backend.concatenate(rows))
            logit_counts = [sequence_inputs[i].logit_count for i in full_depth_indices]
            logits |= zip(full_depth_indices, split_rows(final_logits, logit_counts), strict=True)
        for i, (cache, metadata) in enumerate(batch):
            if i in active_indices:
                cache.pending = {}
            if i in full_depth_indices:
                cache.exit_layer = layer_count
            cache.mark_computed(metadata)
        return [logits.get(i, np.empty((0, 0))) for i in range(len(sequence_inputs))]

    def _try_exit(
        self, head: ExitHead, sequence_inputs: dict[int, SequenceInput]
    ) -> dict[int, np.ndarray]:
        """Return the last row's logits for each input whose `exit_threshold` the head reaches."""
        rows = [
            sequence_input.cache.pending[max(sequence_input.cache.pending)][1]
            for sequence_input in sequence_inputs.values()
        ]
        exit_logits = {}
        head_logits = head.compute_logits(self.model.backend.concatenate(rows))
        for (index, sequence_input), logits in zip(
            sequence_inputs.items(), head_logits, strict=True
        ):
            if (
                sequence_input.exit_threshold
                and head.compute_confidence(logits) >= sequence_input.exit_threshold
            ):
                expanded_logits = head.expand_to_vocabulary(logits, self.model.vocabulary_size)
                exit_logits[index] = expanded_logits[None]
                sequence_input.cache.exit_layer = head.layer
        return exit_logits

    def _run_layers(self, batch: Sequence[_AllocatedSequence], layers: range) -> None:
        """Run `layers` on the allocated and earlier rows that have reached `layers.start`."""
        waiting_batch = []
        for cache, metadata in batch:
            waiting_metadata = _find_waiting_rows(cache, metadata, layers.start)
            if waiting_metadata:
                waiting_batch.append((cache, waiting_metadata))
        row_counts = [len(metadata.tokens) for _, metadata in waiting_batch]
        concatenate = self.model.backend.concatenate
        for pass_slice in split_into_passes(row_counts, self.model.limits.max_rows):
            pass_batch = waiting_batch[pass_slice]
            input_rows = [
                row
                for cache, metadata in pass_batch
                for row in _get_pending_hidden_states(cache, metadata.first_slot)
            ]
            inputs = [concatenate(input_rows)] if layers.start else []
            hidden_states = concatenate([self.model.run_layers(pass_batch, layers, *inputs)])
            parts = split_rows(hidden_states, [len(metadata.tokens) for _, metadata in pass_batch])
            for (cache, metadata), rows in zip(pass_batch, parts, strict=True):
                # One update, so that an interrupt cannot separate hidden states from their depth.
                cache.pending |= {
                    metadata.first_slot + i: (layers.stop, rows[i : i + 1])
                    for i in range(len(rows))
                }


def _reuse_draft_rows(sequence_input: SequenceInput) -> tuple[SequenceInput, list[int]]:
    """Return the input with its drafted rows first, and each original row's new index."""
    cache = sequence_input.cache
    committed_length = len(cache)
    if sequence_input.parents is None or cache.next_slot == committed_length:
        return sequence_input, list(range(len(sequence_input.tokens)))
    order = cache.reuse_draft_slots(sequence_input.tokens, sequence_input.parents)
    new_indices = np.argsort(order).tolist()
    slots = [committed_length - 1, *(committed_length + index for index in new_indices)]
    parents = [slots[sequence_input.parents[row] - committed_length + 1] for row in order]
    tokens = [sequence_input.tokens[row] for row in order]
    return sequence_input._replace(tokens=tokens, parents=parents), new_indices


def _find_waiting_rows(
    cache: SequenceKVCache, metadata: SequenceMetadata, depth: int
) -> SequenceMetadata | None:
    """Return the rows up to the end of `metadata` that have run exactly `depth` layers."""
    new_slots = range(metadata.first_slot, metadata.first_slot + len(metadata.tokens))
    depths = dict.fromkeys(new_slots, 0) | {slot: entry[0] for slot, entry in cache.pending.items()}
    first_slot = min(
        (slot for slot, slot_depth in depths.items() if slot_depth == depth), default=None
    )
    if first_slot is None:
        return None
    earlier_slots = range(first_slot, metadata.first_slot)
    skipped_count = max(first_slot - metadata.first_slot, 0)
    tokens = [
        *cache.tokens[earlier_slots.start : earlier_slots.stop],
        *metadata.tokens[skipped_count:],
    ]
    return replace(
        metadata,
        first_slot=first_slot,
        tokens=tokens,
        positions=[*earlier_slots, *metadata.positions[skipped_count:]],
    )


def _get_pending_hidden_states(cache: SequenceKVCache, first_slot: int) -> list[Array]:
    return [cache.pending[slot][1] for slot in sorted(cache.pending) if slot >= first_slot]
