"""Reuses the KV caches of earlier sequences for prompts that share a prefix with them.

An entry is a fork of a sequence's cache, and shares its blocks. Windowed and recurrent layers can't
restore an arbitrary prefix, so on those models a sequence also leaves snapshots: entries at the
lengths from which later prompts are likely to continue.
"""

from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from forerun.backends.paged_storage import PAGE_SIZE
from forerun.kv_cache.manager import KVCacheManager
from forerun.kv_cache.prefix_index import (
    PrefixIndex,
    compute_block_keys,
    count_common_prefix,
    may_extend_match,
)
from forerun.kv_cache.sequence_cache import SequenceKVCache

# A chat template may render this many of a prompt's last tokens differently in the next turn.
GENERATION_PROMPT_LENGTH = 32
_MIN_SNAPSHOT_COUNT = 4  # a shared prefix, two near the end of a prompt, and one after its reply
_MAX_ENTRY_COUNT = 1024


class PrefixCache:
    """Entries are evicted least recently used first.

    Recurrent states have a budget of their own, of the same size. The last finished sequence may
    exceed the budgets until the next one starts, for the next turn of a chat.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self.manager = manager
        self.budget = 128 << 20  # bytes
        # Each entry's bytes outside the pools, least recently used first.
        self._entries = OrderedDict[SequenceKVCache, int]()
        self._index = PrefixIndex()
        self._unpaged_bytes = 0
        # For each running cache, the entry that it was restored from, and then its snapshots.
        self._ancestors = WeakKeyDictionary[SequenceKVCache, list[SequenceKVCache]]()
        self._is_updating = False  # remains set after an interrupt

    @property
    def nbytes(self) -> int:
        """The bytes that evicting every entry would free."""
        return self._unpaged_bytes + sum(pool.evictable_bytes for pool in self.manager.pools)

    def match_prefix(
        self,
        token_ids: list[int],
        owner: str = "",
        running: Sequence[SequenceKVCache] = (),
        prompt_length: int | None = None,
    ) -> SequenceKVCache:
        """Return a new cache with the longest prefix of `token_ids[:-1]` that an entry or a
        `running` cache of the same `owner` can restore. The caller must release it.

        The cache saves snapshots near `prompt_length`, by default `len(token_ids)`.
        """
        self._clear_if_interrupted()
        cache = self.manager.create_cache()
        cache.owner = owner
        cache.select_rope(len(token_ids))
        tokens = token_ids[:-1]
        keys = compute_block_keys(tokens, owner, cache.uses_long_rope)
        entry, length = self._index.find_longest_match(keys)
        source = entry
        known_length = self._index.count_known_tokens(keys)
        for other in running:
            is_compatible = other.owner == owner and other.uses_long_rope == cache.uses_long_rope
            if not is_compatible or not may_extend_match(other.tokens, tokens, length):
                continue
            common_length = count_common_prefix(other.tokens, tokens)
            known_length = max(known_length, common_length)
            if other.get_restorable_length(common_length) > length:
                source = other
                length = other.get_restorable_length(common_length)
        if source is not None:
            cache = source.fork(length)
        if entry is not None:
            self._ancestors[cache] = [entry]
            # Earlier pages are shared with other entries, any of which could have matched.
            if length > (len(entry) - 1) // PAGE_SIZE * PAGE_SIZE:
                self._entries.move_to_end(entry)
        if self.manager.layout.needs_snapshots:
            prompt_length = len(token_ids) if prompt_length is None else prompt_length
            self._plan_snapshots(cache, prompt_length, known_length)
        self._enforce_budgets()
        return cache

    def insert_sequence(self, cache: SequenceKVCache) -> None:
        """Add an entry for a finished sequence, and release `cache`."""
        self._clear_if_interrupted()
        entry = cache.fork(len(cache))
        cache.release()
        if not entry.tokens:
            return
        prefixes = [
            ancestor
            for ancestor in self._ancestors.pop(cache, [])
            if ancestor in self._entries and _is_prefix(ancestor, entry)
        ]
        for prefix in prefixes:
            if entry.storage.min_restorable_length <= prefix.storage.min_restorable_length:
                self._remove_entry(prefix)
        self._add_entry(entry)
        self._enforce_budgets(protected_entries=[*prefixes, entry])

    def evict_entries(self, max_bytes: float) -> None:
        """Evict until `nbytes` is at most `max_bytes`."""
        self._clear_if_interrupted()
        while self._entries and self.nbytes > max_bytes:
            self._remove_entry(next(iter(self._entries)))

    def clear(self) -> None:
        self._is_updating = True
        for entry in self._entries:
            entry.release()
        self._entries.clear()
        self._index = PrefixIndex()
        self._unpaged_bytes = 0
        self._is_updating = False

    def _plan_snapshots(
        self, cache: SequenceKVCache, prompt_length: int, known_length: int
    ) -> None:
        lengths = [prompt_length - 1 - GENERATION_PROMPT_LENGTH, prompt_length - 1]
        # Two prompts that share a prefix, such as a system prompt, predict a third.
        if len(cache) + PAGE_SIZE <= known_length < lengths[0]:
            lengths.insert(0, known_length)
        cache.snapshot_callbacks = {
            length: self._insert_snapshot for length in lengths if length > len(cache)
        }

    def _insert_snapshot(self, cache: SequenceKVCache, snapshot: SequenceKVCache) -> None:
        self._clear_if_interrupted()
        self._add_entry(snapshot)
        self._ancestors.setdefault(cache, []).append(snapshot)
        self._enforce_budgets(protected_entries=self._ancestors[cache])

    def _enforce_budgets(self, protected_entries: Sequence[SequenceKVCache] = ()) -> None:
        """The last few of `protected_entries` become the most recently used, and are kept."""
        protected_count = 0
        for entry in protected_entries[-_MIN_SNAPSHOT_COUNT:]:
            if entry in self._entries:
                self._entries.move_to_end(entry)
                protected_count += 1
        recurrent_bytes = 0  # the same for every entry
        if self._entries and self.manager.layout.recurrent_bytes:
            recurrent_bytes = next(iter(self._entries)).storage.unpaged_bytes
        max_entry_count = _MAX_ENTRY_COUNT
        if recurrent_bytes:
            snapshot_count = max(self.budget // recurrent_bytes, _MIN_SNAPSHOT_COUNT)
            max_entry_count = min(max_entry_count, snapshot_count)
        while len(self._entries) > protected_count and (
            len(self._entries) > max_entry_count
            or self.nbytes - len(self._entries) * recurrent_bytes > self.budget
        ):
            self._remove_entry(next(iter(self._entries)))

    def _add_entry(self, entry: SequenceKVCache) -> None:
        self._is_updating = True
        self._entries[entry] = entry.storage.unpaged_bytes + entry.hidden_state_bytes
        self._unpaged_bytes += self._entries[entry]
        self._index.add_cache(entry)
        entry.mark_evictable()
        self._is_updating = False

    def _remove_entry(self, entry: SequenceKVCache) -> None:
        self._is_updating = True
        self._index.remove_cache(entry)
        entry.release()
        self._unpaged_bytes -= self._entries.pop(entry)
        self._is_updating = False

    def _clear_if_interrupted(self) -> None:
        if self._is_updating:
            self.clear()


def _is_prefix(first: SequenceKVCache, second: SequenceKVCache) -> bool:
    is_same_rope = first.uses_long_rope == second.uses_long_rope
    return is_same_rope and first.tokens == second.tokens[: len(first)]
