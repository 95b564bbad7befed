"""Creates one model's KV caches, and accounts for their memory."""

from collections.abc import Callable, Collection

from forerun.backends.paged_storage import PAGE_SIZE
from forerun.backends.state import SequenceStorage
from forerun.kv_cache.sequence_cache import SequenceKVCache


class KVCacheManager:
    def __init__(self, storage: SequenceStorage, long_rope_threshold: int | None = None) -> None:
        """`storage` is empty. Every cache takes its blocks from that storage's pools."""
        self.layout = storage.layout
        self.pools = [state.pool for state in storage.paged_states]
        self.active_caches: set[SequenceKVCache] = set()  # neither released nor evictable
        self._storage = storage
        self._long_rope_threshold = long_rope_threshold

    @property
    def active_bytes(self) -> int:
        """Bytes of the active caches, with each shared block counted once."""
        unpaged_bytes = sum(
            cache.storage.unpaged_bytes + cache.hidden_state_bytes for cache in self.active_caches
        )
        return unpaged_bytes + sum(pool.active_bytes for pool in self.pools)

    def create_cache(self) -> SequenceKVCache:
        return SequenceKVCache(self._storage.fork(0), self._long_rope_threshold, self.active_caches)

    def create_size_estimator(self) -> Callable[[int], float]:
        """Return a function from a cache's length to its bytes.

        Hidden states and transformers' caches are extrapolated from the active caches.
        """
        recurrent_bytes = self.layout.recurrent_bytes
        measured_bytes = sum(
            cache.hidden_state_bytes + (0 if recurrent_bytes else cache.storage.unpaged_bytes)
            for cache in self.active_caches
        )
        bytes_per_token = measured_bytes / max(sum(map(len, self.active_caches)), PAGE_SIZE)

        def estimate_bytes(length: int) -> float:
            paged_bytes = sum(state.estimate_bytes(length) for state in self._storage.paged_states)
            return length and paged_bytes + recurrent_bytes + bytes_per_token * length

        return estimate_bytes

    def estimate_shared_bytes(self, length: int) -> int:
        """Return the bytes of the full pages of a cache of `length`."""
        full_length = length - length % PAGE_SIZE
        return sum(state.estimate_bytes(full_length) for state in self._storage.paged_states)

    def release_orphans(self, kept_caches: Collection[SequenceKVCache]) -> None:
        """Release all active memory except `kept_caches`. An interrupt may have lost its owner."""
        for cache in self.active_caches.difference(kept_caches):
            cache.release()
        kept_tables = {state.table for cache in kept_caches for state in cache.storage.paged_states}
        for pool in self.pools:
            for table in pool.tables - kept_tables:
                if not table.is_evictable:
                    pool.release_table(table)
