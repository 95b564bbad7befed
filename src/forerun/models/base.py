"""The model interface that the engine uses, for native and transformers models alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from forerun.backends.base import (
    MAX_ROWS,
    BatchLimits,
    DeviceCapacity,
    DeviceRows,
    Logits,
    SequenceMetadata,
)
from forerun.backends.state import SequenceStorage
from forerun.kv_cache.manager import KVCacheManager
from forerun.kv_cache.prefix_cache import PrefixCache
from forerun.kv_cache.sequence_cache import SequenceKVCache

PREFILL_CHUNK_SIZE = BatchLimits().prefill_rows  # Supported by every backend.


class SequenceInput(NamedTuple):
    """New rows for one sequence. See `SequenceKVCache.allocate_slots`."""

    cache: SequenceKVCache
    tokens: Sequence[int]
    parents: Sequence[int] | None = None
    logit_count: int = 0  # Number of trailing rows that need logits.
    exit_threshold: float | None = None  # Minimum confidence to use an exit head's logits.
    device_rows: DeviceRows | None = None  # Device-built values of the trailing placeholder rows.


def split_into_passes(row_counts: Sequence[int], max_rows: int = MAX_ROWS) -> Iterator[slice]:
    """Yield slices of consecutive sequences whose `row_counts` fit in one forward pass."""
    start_index = 0
    total_row_count = 0
    for index, row_count in enumerate(row_counts):
        if total_row_count and total_row_count + row_count > max_rows:
            yield slice(start_index, index)
            start_index = index
            total_row_count = 0
        total_row_count += row_count
    if total_row_count:
        yield slice(start_index, len(row_counts))


class CausalModel(ABC):
    vocabulary_size: int
    context_length: int
    nbytes: int  # Size of the weights that one forward pass reads.
    # The draft structure that one forward pass can verify.
    speculation_support: Literal["trees", "chains", "nothing"]
    limits = BatchLimits()
    # LongRoPE: every position of a sequence with more tokens uses the long frequencies.
    long_rope_threshold: int | None = None

    @cached_property
    def cache_manager(self) -> KVCacheManager:
        return KVCacheManager(self.create_kv_storage(), self.long_rope_threshold)

    @cached_property
    def drafter_prefix_caches(self) -> list[PrefixCache]:
        """A drafter with KV caches adds its own, so that they share this model's memory budget."""
        return []

    @property
    def has_device_logits(self) -> bool:
        """Whether `compute_logits` leaves logits on the device and accepts device-built rows."""
        return False

    def measure_capacity(self) -> DeviceCapacity:
        return DeviceCapacity()

    def create_kv_cache(self) -> SequenceKVCache:
        """Return an empty cache, which the caller must release."""
        return self.cache_manager.create_cache()

    @abstractmethod
    def create_kv_storage(self) -> SequenceStorage:
        """Return empty storage with pools of its own."""

    @abstractmethod
    def compute_logits(
        self, sequence_inputs: Sequence[SequenceInput], vocabulary_size: int | None = None
    ) -> Sequence[Logits]:
        """Return float32 logits, [logit_count, vocabulary_size], for each sequence input.

        `vocabulary_size` defaults to the model's. The arrays are valid until the next call.
        """

    def prefill(self, cache: SequenceKVCache, token_ids: Sequence[int]) -> None:
        """Compute and commit the tokens of `token_ids[:-1]` that `cache` lacks."""
        cache.select_rope(len(token_ids))
        chunk_size = self.limits.prefill_rows
        while tokens := token_ids[len(cache) : min(len(cache) + chunk_size, len(token_ids) - 1)]:
            self.prefill_chunk(SequenceInput(cache, tokens))
            cache.commit_accepted_tokens(token_ids)

    def prefill_chunk(self, sequence_input: SequenceInput) -> None:
        """Run rows that need no logits. Unlike `compute_logits`, it need not synchronize."""
        self.compute_logits([sequence_input])

    def allocate_slots(self, sequence_input: SequenceInput) -> SequenceMetadata:
        """Allocate and validate the rows. Native kernels do no bounds checks after this."""
        if not sequence_input.tokens:
            raise ValueError("sequence_input.tokens is empty")
        metadata = sequence_input.cache.allocate_slots(
            sequence_input.tokens, sequence_input.parents, sequence_input.device_rows
        )
        if not 0 <= min(metadata.tokens) <= max(metadata.tokens) < self.vocabulary_size:
            raise ValueError(f"a token id is outside the vocabulary of {self.vocabulary_size}")
        if max(metadata.positions) >= self.context_length:
            raise ValueError(
                f"the text is longer than the model's context of {self.context_length}"
            )
        return metadata
