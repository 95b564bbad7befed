"""Which requests fit in memory, and which sequences to preempt. Owners get equal shares."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from forerun.backends.state import count_duplicate_bytes
from forerun.engine.sequence import SequenceState
from forerun.kv_cache.group import CacheGroup
from forerun.kv_cache.prefix_index import count_common_prefix, may_extend_match


class Admission:
    """The sequences and the free bytes during one round of admission."""

    def __init__(
        self, sequences: Iterable[SequenceState], caches: CacheGroup, capacity: float
    ) -> None:
        self._caches = caches
        self._capacity = capacity
        self._estimate_bytes = caches.create_size_estimator()
        # Each owner's unpaused sequences, oldest first.
        self.running = defaultdict(list, group_by_owner(filter_unpaused(sequences)))
        self.measure_free_bytes()

    @property
    def sequence_count(self) -> int:
        return sum(map(len, self.running.values()))

    def measure_free_bytes(self) -> None:
        """Find what will be left once every running sequence has been prefilled."""
        prefill_bytes = sum(map(self._estimate_prefill_bytes, chain(*self.running.values())))
        self._active_bytes = self._caches.active_bytes
        self.free_bytes = self._capacity - self._active_bytes - prefill_bytes

    def add_sequence(self, sequence: SequenceState) -> None:
        self.running[sequence.owner].append(sequence)
        shared_bytes = self._caches.estimate_shared_bytes(len(sequence.cache))
        # Its blocks may have been evictable until now.
        restored_bytes = self._caches.active_bytes - self._active_bytes
        self._active_bytes += restored_bytes
        self.free_bytes -= restored_bytes
        self.free_bytes -= self._estimate_bytes(len(sequence.token_ids)) - shared_bytes

    def count_missing_bytes(self, request: SequenceState) -> float:
        missing_bytes = self._estimate_bytes(len(request.token_ids)) - self.free_bytes
        if missing_bytes <= 0:  # Finding a shared prefix is slower.
            return 0
        return self._estimate_unshared_bytes(request) - self.free_bytes

    def select_victims(self, request: SequenceState) -> list[SequenceState]:
        """Return the largest owner's sequences to preempt, newest first and never its oldest.

        If the owner of `request` already has sequences, preemption must free enough memory and
        leave the largest owner no smaller than it, so that two owners can't preempt each other
        in turn.
        """
        own_sequences = self.running[request.owner]
        candidates = [sequences for sequences in self.running.values() if len(sequences) > 1]
        largest = max(candidates, key=self._project_bytes, default=own_sequences)
        if largest is own_sequences:
            return []
        needed_bytes = self._estimate_unshared_bytes(request)
        own_bytes = self._project_bytes(own_sequences) + needed_bytes
        largest_bytes = self._project_bytes(largest)
        for kept_count in reversed(range(1, len(largest))):
            kept_bytes = self._project_bytes(largest[:kept_count])
            if own_sequences and kept_bytes < own_bytes:
                return []
            if needed_bytes < self.free_bytes + largest_bytes - kept_bytes:
                return largest[kept_count:][::-1]
        return [] if own_sequences else largest[:0:-1]

    def _estimate_unshared_bytes(self, request: SequenceState) -> float:
        """Excludes the longest prefix that a running sequence can share."""
        tokens = request.token_ids[:-1]
        shared_length = 0
        for sequence in self.running[request.owner]:
            cache = sequence.cache
            if may_extend_match(cache.tokens, tokens, shared_length):
                common_length = count_common_prefix(cache.tokens, tokens)
                shared_length = max(shared_length, cache.get_restorable_length(common_length))
        shared_bytes = self._caches.estimate_shared_bytes(shared_length)
        return self._estimate_bytes(len(request.token_ids)) - shared_bytes

    def _estimate_prefill_bytes(self, sequence: SequenceState) -> float:
        """Includes the drafters' caches, which are filled only once it decodes."""
        return max(self._estimate_bytes(len(sequence.token_ids)) - sequence.nbytes, 0)

    def _project_bytes(self, sequences: Sequence[SequenceState]) -> float:
        return _count_bytes(sequences) + sum(map(self._estimate_prefill_bytes, sequences))


def group_by_owner(sequences: Iterable[SequenceState]) -> dict[str, list[SequenceState]]:
    groups: dict[str, list[SequenceState]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.owner, []).append(sequence)
    return groups


def filter_unpaused(sequences: Iterable[SequenceState]) -> list[SequenceState]:
    return [sequence for sequence in sequences if not sequence.is_paused]


def _count_bytes(sequences: Collection[SequenceState]) -> int:
    """Counts each block that their KV caches share once."""
    duplicate_bytes = count_duplicate_bytes([sequence.cache.storage for sequence in sequences])
    return sum(sequence.nbytes for sequence in sequences) - duplicate_bytes


def select_victim(sequences: list[SequenceState]) -> SequenceState:
    """Return the largest owner's newest sequence.

    Each owner's oldest is preempted last, and the oldest overall never, so that one progresses.
    """
    groups = [group for group in group_by_owner(sequences).values() if len(group) > 1]
    return max(groups, key=_count_bytes, default=sequences)[-1]
