"""Finds the cached sequence that shares the longest restorable prefix with a prompt."""

import bisect
import hashlib
import operator
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, count
from typing import NamedTuple

from forerun.backends.paged_storage import PAGE_SIZE
from forerun.kv_cache.sequence_cache import SequenceKVCache


class BlockKey(NamedTuple):
    prefix_hash: bytes  # of the salt and all earlier blocks
    tokens: tuple[int, ...]  # fewer than `PAGE_SIZE` only in a sequence's last block


class _Posting(NamedTuple):
    tokens: tuple[int, ...]
    cache_id: int  # breaks ties in the sort order
    cache: SequenceKVCache


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest common prefix of two token sequences."""
    differences = compress(count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


def may_extend_match(first: Sequence[int], second: Sequence[int], length: int) -> bool:
    """Whether the common prefix could be longer than `length`, tested in constant time."""
    return length < min(len(first), len(second)) and first[length] == second[length]


def compute_block_keys(tokens: Sequence[int], owner: str, uses_long_rope: bool) -> list[BlockKey]:
    prefix_hash = hashlib.sha256(ascii((owner, uses_long_rope)).encode()).digest()
    keys = []
    for start in range(0, len(tokens), PAGE_SIZE):
        block_tokens = tuple(tokens[start : start + PAGE_SIZE])
        keys.append(BlockKey(prefix_hash, block_tokens))
        prefix_hash = hashlib.sha256(prefix_hash + array("q", block_tokens).tobytes()).digest()
    return keys


class PrefixIndex:
    """A chained hash finds the whole blocks of a match, and a binary search the tokens after them.

    A cache is posted under each block in which it has a restorable length.
    """

    def __init__(self) -> None:
        self._postings: dict[bytes, list[_Posting]] = {}  # by prefix hash; sorted
        self._cache_counts: Counter[bytes] = Counter()  # by prefix hash, restorable or not
        self._keys: dict[SequenceKVCache, list[BlockKey]] = {}

    def add_cache(self, cache: SequenceKVCache) -> None:
        self._keys[cache] = compute_block_keys(cache.tokens, cache.owner, cache.uses_long_rope)
        self._cache_counts.update(key.prefix_hash for key in self._keys[cache])
        for prefix_hash, posting in self._list_postings(cache):
            bisect.insort(self._postings.setdefault(prefix_hash, []), posting)

    def remove_cache(self, cache: SequenceKVCache) -> None:
        """Call before releasing `cache`."""
        for prefix_hash, posting in self._list_postings(cache):
            postings = self._postings[prefix_hash]
            del postings[bisect.bisect_left(postings, posting)]
            if not postings:
                del self._postings[prefix_hash]
        for prefix_hash, _ in self._keys.pop(cache):
            self._cache_counts[prefix_hash] -= 1
            if not self._cache_counts[prefix_hash]:
                del self._cache_counts[prefix_hash]

    def find_longest_match(self, keys: list[BlockKey]) -> tuple[SequenceKVCache | None, int]:
        """Return a cache, and the length of the prefix that it can restore."""
        for block_index in reversed(range(len(keys))):
            prefix_hash, tokens = keys[block_index]
            postings = self._postings.get(prefix_hash, [])
            start = block_index * PAGE_SIZE
            best_cache = None
            best_length = start
            # The common prefix only shrinks with the distance from the insertion point.
            middle = bisect.bisect_left(postings, (tokens,))
            for indices in range(middle, len(postings)), reversed(range(middle)):
                for other_tokens, _, cache in map(postings.__getitem__, indices):
                    common_length = start + count_common_prefix(tokens, other_tokens)
                    if common_length <= best_length:
                        break
                    length = cache.get_restorable_length(common_length)
                    if length > best_length:
                        best_cache = cache
                        best_length = length
            if best_cache is not None:
                return best_cache, best_length
        return None, 0

    def count_known_tokens(self, keys: list[BlockKey]) -> int:
        """Return the length of the leading whole blocks that a cache has, restorable or not."""
        known_count = sum(key.prefix_hash in self._cache_counts for key in keys[1:])
        return known_count * PAGE_SIZE

    def _list_postings(self, cache: SequenceKVCache) -> Iterator[tuple[bytes, _Posting]]:
        first_block = max(cache.storage.min_restorable_length - 1, 0) // PAGE_SIZE
        for prefix_hash, tokens in self._keys[cache][first_block:]:
            yield prefix_hash, _Posting(tokens, id(cache), cache)
