"""The native decoder: a transformer implemented over a backend's ops."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from forerun.backends.base import (
    Array,
    Backend,
    DeviceCapacity,
    Logits,
    Ops,
    Program,
    Rows,
    SequenceMetadata,
    Weight,
)
from forerun.backends.state import SequenceStorage
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.architecture import Architecture, Layer
from forerun.models.base import CausalModel, SequenceInput, split_into_passes


@dataclass(frozen=True)
class Weights:
    embedding: Weight
    positions: Weight | None
    layers: Sequence[Layer]
    final_norm: Weight
    head: Weight


class LogitsProvider(Protocol):
    def compute_logits(self, sequence_inputs: Sequence[SequenceInput]) -> Sequence[Logits]: ...


class Model(CausalModel):
    """A model on the native decoder. Returned arrays are valid until that method's next call."""

    def __init__(self, architecture: Architecture, backend: Backend, weights: Weights) -> None:
        self.architecture = architecture
        self.backend = backend
        self.weights = weights
        self.vocabulary_size = architecture.vocabulary_size
        self.context_length = architecture.context_length
        self.long_rope_threshold = architecture.long_rope_threshold
        self.nbytes = backend.nbytes
        self.speculation_support = "trees"
        self.limits = backend.measure_capacity().limits
        self.layers = range(len(weights.layers))
        # KV caches store the input of these layers. One past the last layer means its output.
        self.feature_layers: set[int] = set()
        self.early_exit_runner: LogitsProvider | None = None  # Computes the logits if set.
        hidden_size = architecture.hidden_size

        def compile_layers(
            layers: range, feature_layers: tuple[int, ...], return_hidden_states: bool
        ) -> Program:
            input_sizes = [hidden_size] if layers.start > 0 else []
            run_layers = partial(
                _run_layers, architecture, weights, layers, feature_layers, return_hidden_states
            )
            return backend.compile(run_layers, *input_sizes)

        def compile_head(vocabulary_size: int) -> Program:
            return backend.compile(
                partial(_run_head, architecture, weights, vocabulary_size), hidden_size
            )

        self._compile_layers = functools.cache(compile_layers)
        self._compile_head = functools.cache(compile_head)
        self._compile_layers(self.layers, (), True)
        self._compile_head(self.vocabulary_size)

    @property
    def has_device_logits(self) -> bool:
        return self.backend.has_device_logits and not self.early_exit_runner

    def measure_capacity(self) -> DeviceCapacity:
        return self.backend.measure_capacity()

    def create_kv_storage(self) -> SequenceStorage:
        return self.backend.create_kv_storage()

    def forward(
        self, sequence_inputs: Sequence[SequenceInput], return_hidden_states: bool = True
    ) -> Array:
        """Run one pass and return the last layer's hidden states, [rows, hidden_size].

        They precede the final norm. Without `return_hidden_states`, the last layer only writes
        the KV cache.
        """
        batch = [
            (sequence_input.cache, self.allocate_slots(sequence_input))
            for sequence_input in sequence_inputs
        ]
        hidden_states = self.run_layers(
            batch, self.layers, return_hidden_states=return_hidden_states
        )
        for cache, metadata in batch:
            cache.mark_computed(metadata)
        return hidden_states

    def run_layers(
        self,
        batch: Sequence[tuple[SequenceKVCache, SequenceMetadata]],
        layers: range,
        *x: Array,
        return_hidden_states: bool = True,
    ) -> Array:
        """Run `layers` on allocated rows. `x` is their input, unless `layers` starts at 0."""
        end_offsets = list(itertools.accumulate(len(metadata.tokens) for _, metadata in batch))
        if not 0 < end_offsets[-1] <= self.limits.max_rows:
            raise ValueError(
                f"a forward pass takes 1 to {self.limits.max_rows} rows, got {end_offsets[-1]}"
            )
        feature_layers = tuple(
            layer_index
            for layer_index in self.feature_layers
            if layer_index in layers or layer_index == layers.stop == self.layers.stop
        )
        program = self._compile_layers(
            layers, feature_layers, return_hidden_states or layers.stop in feature_layers
        )
        hidden_states, *features = program([metadata for _, metadata in batch], *x)
        for layer_index, rows in zip(feature_layers, features, strict=True):
            for (cache, metadata), end in zip(batch, end_offsets, strict=True):
                cache.store_hidden_states(
                    layer_index, metadata.first_slot, rows[end - len(metadata.tokens) : end]
                )
        return hidden_states

    def project_logits_to_host(
        self, hidden_states: Array, vocabulary_size: int | None = None
    ) -> np.ndarray:
        """Return the result of `project_logits` as a NumPy array."""
        return np.asarray(self.project_logits(hidden_states, vocabulary_size))

    def project_logits(self, hidden_states: Array, vocabulary_size: int | None = None) -> Logits:
        """Project the last layer's hidden states to float32 logits, [rows, vocabulary_size].

        A `vocabulary_size` below the model's selects the lowest token ids.
        """
        vocabulary_size = vocabulary_size or self.vocabulary_size
        logits = self._compile_head(vocabulary_size)((), hidden_states)[0]
        return self.backend.as_logits(logits[:, :vocabulary_size])

    def compute_logits(
        self, sequence_inputs: Sequence[SequenceInput], vocabulary_size: int | None = None
    ) -> Sequence[Logits]:
        row_counts = [len(sequence_input.tokens) for sequence_input in sequence_inputs]
        *earlier_batches, last_batch = (
            sequence_inputs[pass_slice]
            for pass_slice in split_into_passes(row_counts, self.limits.max_rows)
        )
        copied_logits = [
            logits.copy()
            for batch in earlier_batches
            for logits in self._compute_pass_logits(batch, vocabulary_size)
        ]
        return [*copied_logits, *self._compute_pass_logits(last_batch, vocabulary_size)]

    def prefill_chunk(self, sequence_input: SequenceInput) -> None:
        if self.early_exit_runner:
            super().prefill_chunk(sequence_input)
        else:
            self.forward([sequence_input], return_hidden_states=False)

    def _compute_pass_logits(
        self, sequence_inputs: Sequence[SequenceInput], vocabulary_size: int | None
    ) -> Sequence[Logits]:
        if self.early_exit_runner:
            return self.early_exit_runner.compute_logits(sequence_inputs)
        end_offsets = itertools.accumulate(
            len(sequence_input.tokens) for sequence_input in sequence_inputs
        )
        logit_counts = [sequence_input.logit_count for sequence_input in sequence_inputs]
        hidden_states = self.forward(sequence_inputs, any(logit_counts))
        if not any(logit_counts):  # The copy synchronizes, since the caller may be timing the pass.
            return split_rows(self.backend.to_numpy(hidden_states[:1, :1]), logit_counts)
        if sum(logit_counts) < len(hidden_states):
            parts = [
                hidden_states[end - logit_count : end]
                for end, logit_count in zip(end_offsets, logit_counts, strict=True)
            ]
            hidden_states = self.backend.concatenate(parts)
        return split_rows(self.project_logits(hidden_states, vocabulary_size), logit_counts)


def split_rows(rows: Array, row_counts: Sequence[int]) -> list[Array]:
    if len(row_counts) == 1 and row_counts[0] == len(rows):
        return [rows]
    offsets = [0, *itertools.accumulate(row_counts)]
    return [rows[start:end] for start, end in itertools.pairwise(offsets)]


def _run_layers(
    architecture: Architecture,
    weights: Weights,
    layers: range,
    feature_layers: tuple[int, ...],
    return_hidden_states: bool,
    ops: Ops,
    x: Rows = None,
) -> list[Rows]:
    if x is None:
        x = ops.embed(weights.embedding, weights.positions, scale=architecture.embedding_scale)
    features = {}
    for index in layers:
        if index in feature_layers:
            features[index] = x
        layer = weights.layers[index]
        if return_hidden_states or index < layers[-1]:
            x = layer.forward(ops, x)
        else:
            layer.write_cache(ops, x)
    return [x, *(features.get(index, x) for index in feature_layers)]


def _run_head(
    architecture: Architecture, weights: Weights, vocabulary_size: int, ops: Ops, x: Rows
) -> list[Rows]:
    logits = ops.linear(
        x,
        weights.head,
        input_norm=weights.final_norm,
        scale=architecture.logit_scale,
        softcap=architecture.logit_softcap,
        output_count=vocabulary_size,
    )
    return [logits]
