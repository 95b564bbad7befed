"""The caches of a target model and its drafters, which share one memory budget."""

from collections.abc import Callable, Collection, Sequence

from forerun.kv_cache.prefix_cache import PrefixCache
from forerun.kv_cache.sequence_cache import SequenceKVCache


class CacheGroup:
    """Each shared block is counted once."""

    def __init__(self, target: PrefixCache, drafters: Sequence[PrefixCache]) -> None:
        self._prefix_caches = [*drafters, target]  # cheapest to recompute first
        self.managers = [prefix_cache.manager for prefix_cache in self._prefix_caches]

    @property
    def active_bytes(self) -> int:
        return sum(manager.active_bytes for manager in self.managers)

    @property
    def evictable_bytes(self) -> int:
        return sum(prefix_cache.nbytes for prefix_cache in self._prefix_caches)

    def create_size_estimator(self) -> Callable[[int], float]:
        """Return a function from a sequence's length to the bytes of all its caches."""
        estimators = [manager.create_size_estimator() for manager in self.managers]
        return lambda length: sum(estimate_bytes(length) for estimate_bytes in estimators)

    def estimate_shared_bytes(self, length: int) -> int:
        """Return the bytes that a fork of the target's cache at `length` never has to copy."""
        return self.managers[-1].estimate_shared_bytes(length)

    def evict_prefixes(self, max_bytes: float) -> None:
        """Evict until `evictable_bytes` is at most `max_bytes`."""
        for prefix_cache in self._prefix_caches:
            excess_bytes = self.evictable_bytes - max_bytes
            if excess_bytes <= 0:
                return
            prefix_cache.evict_entries(prefix_cache.nbytes - excess_bytes)

    def release_orphans(self, kept_caches: Collection[SequenceKVCache]) -> None:
        for manager in self.managers:
            manager.release_orphans(kept_caches)
