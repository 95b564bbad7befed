"""Decides which requests take part in a pass, within the memory for their caches.

Owners share the batch, the prefill rows and the cache budget equally. Requests of one owner start
in order of arrival, except that others may start while a long prompt is being prefilled.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import chain, islice, zip_longest

from forerun.engine.admission import Admission, filter_unpaused, group_by_owner, select_victim
from forerun.engine.sequence import SequenceState
from forerun.kv_cache.group import CacheGroup
from forerun.kv_cache.prefix_cache import PrefixCache
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import CausalModel

_ADMISSION_FRACTION = 0.85  # of the budget, so that an admitted request isn't soon preempted
_MAX_PREFILLS = 4  # of one owner at a time, not counting much shorter prompts
_QUEUE_SCAN_LIMIT = 256  # queued requests of one owner that a step examines
_PREFIX_PROBE_LENGTH = 16  # tokens compared to detect a prefix that is about to be cached


class Scheduler:
    """An interrupt may occur at any line. A request is therefore added to its next container
    before it is removed from the last, and duplicates are dropped at admission."""

    def __init__(self, model: CausalModel) -> None:
        # Bytes of all caches, prefix caches included. A request that needs more by itself fails.
        self.max_bytes = model.measure_capacity().cache_bytes
        self.budget = self.max_bytes  # active bytes above which requests wait or are preempted
        self.prefix_cache = PrefixCache(model.cache_manager)
        self.caches = CacheGroup(self.prefix_cache, model.drafter_prefix_caches)
        self.waiting: deque[SequenceState] = deque()  # new arrivals; any thread may append
        # By owner, least recently admitted first.
        self._queues: OrderedDict[str, deque[SequenceState]] = OrderedDict()
        self._sequences: dict[SequenceState, None] = {}  # oldest first
        self._limits = model.limits
        # Prefix reuse requires a KV cache that can be truncated.
        self._can_reuse_prefixes = model.speculation_support != "nothing"

    @property
    def load(self) -> tuple[int, int, int]:
        """Requests running, requests waiting, and the bytes of all caches."""
        waiting_count = len(self.waiting) + sum(map(len, self._queues.values()))
        cache_bytes = self.caches.active_bytes + self.caches.evictable_bytes
        return len(self._sequences), waiting_count, cache_bytes

    def schedule_batch(self) -> list[SequenceState]:
        """Return the sequences of the next pass, with no draft tokens left in their KV caches."""
        self.release_finished()
        while self.waiting:
            request = self.waiting[0]
            self._queues.setdefault(request.owner, deque()).append(request)
            self.waiting.popleft()
        for sequence in self._sequences:
            if sequence.retains_tree:
                continue
            sequence.cache.commit_accepted_tokens(sequence.token_ids)
            if not sequence.cache.tokens:  # as after LongRoPE's switch
                _release_draft_state(sequence)
        self._enforce_budget()
        if self._queues:
            self._admit_queued()
        by_owner = group_by_owner(filter_unpaused(self._sequences))
        round_robin = filter(None, chain.from_iterable(zip_longest(*by_owner.values())))
        return list(islice(round_robin, self._limits.max_sequences))

    def release_finished(self) -> None:
        for sequence in [sequence for sequence in self._sequences if sequence.is_done]:
            sequence.cache.commit_accepted_tokens(sequence.token_ids)
            if self._can_reuse_prefixes:
                self.prefix_cache.insert_sequence(sequence.cache)
            self._remove_sequence(sequence)

    def roll_back(self, sequence: SequenceState) -> None:
        """Replace the caches of a sequence whose `token_ids` have been shortened or edited."""
        if sequence in self._sequences:
            _release_draft_state(sequence)
            old_cache = sequence.cache
            sequence.cache = self._match_prefix(sequence, [old_cache], len(sequence.token_ids))
            old_cache.release()

    def fail_all_requests(self, error: Exception) -> None:
        arrivals = [self.waiting.popleft() for _ in range(len(self.waiting))]
        requests = [*self._sequences, *chain.from_iterable(self._queues.values()), *arrivals]
        self._sequences = {}
        self._queues.clear()
        for request in requests:
            request.fail(error)
        self.discard_drafts()

    def discard_drafts(self) -> None:
        """After an interrupt, release all but the running sequences' own KV caches."""
        for sequence in self._sequences:
            sequence.draft_state = None
        self.caches.release_orphans([sequence.cache for sequence in self._sequences])

    def _enforce_budget(self) -> None:
        budget = min(self.budget, self.max_bytes)
        active_bytes = self.caches.active_bytes
        if active_bytes > budget:
            self._release_paused_caches(active_bytes - budget)
            sequences = filter_unpaused(self._sequences)
            while len(sequences) > 1 and self.caches.active_bytes > budget:
                victim = select_victim(sequences)
                sequences.remove(victim)
                self._preempt(victim)
            if sequences and self.caches.active_bytes > self.max_bytes:
                self._fail_oversized(sequences[0])
            active_bytes = self.caches.active_bytes
        self.caches.evict_prefixes(self.max_bytes - active_bytes)

    def _release_paused_caches(self, byte_count: float) -> None:
        """Free `byte_count` if possible, oldest first. A stream that resumes is prefilled again."""
        paused = [sequence for sequence in self._sequences if sequence.is_paused]
        target_bytes = self.caches.active_bytes - byte_count
        for sequence in paused:
            if sequence.cache.nbytes and self.caches.active_bytes > target_bytes:
                _release_caches(sequence)

    def _preempt(self, sequence: SequenceState) -> None:
        """Free a sequence's KV caches. Its prompt and completion will be prefilled again."""
        self._queues.setdefault(sequence.owner, deque()).appendleft(sequence)
        self._remove_sequence(sequence)

    def _remove_sequence(self, sequence: SequenceState) -> None:
        _release_caches(sequence)
        del self._sequences[sequence]
        sequence.detach_caches()

    def _fail_oversized(self, sequence: SequenceState) -> None:
        message = (
            f"the KV cache needs more than the {self.max_bytes / 2**20:,.1f} MiB available to it "
            f"after {len(sequence.cache)} tokens; shorten the prompt, lower max_tokens, or make "
            "more memory available (weights='int8', the container's limit, or serve's --cache-gb)"
        )
        sequence.fail(MemoryError(message))
        self._remove_sequence(sequence)

    def _admit_queued(self) -> None:
        """Admit one request at a time, each from the owner with the fewest sequences."""
        capacity = _ADMISSION_FRACTION * min(self.budget, self.max_bytes)
        admission = Admission(self._sequences, self.caches, capacity)
        heap = [
            (len(admission.running[owner]), order, owner)
            for order, owner in enumerate(self._queues)
        ]
        heapq.heapify(heap)
        max_sequence_count = self._limits.max_sequences
        fair_sequence_count = max(max_sequence_count // len(admission.running), 1)
        while heap:
            _, order, owner = heapq.heappop(heap)
            running = admission.running[owner]
            queue = self._queues[owner]
            while queue and not self._is_pending(queue[0]):
                queue.popleft()
            if not queue:
                del self._queues[owner]
                continue
            # An owner below its share enters a full batch, and `schedule_batch` omits other
            # owners' sequences.
            if (
                len(running) >= fair_sequence_count
                and admission.sequence_count >= max_sequence_count
            ):
                continue
            index = self._select_request(queue, admission)
            if index is not None:
                self._start_sequence(queue[index], running)
                admission.add_sequence(queue[index])
                del queue[index]
                self._queues.move_to_end(owner)
                heapq.heappush(heap, (len(running), order, owner))
            elif not running:
                return  # Freed memory is reserved for it, or others' arrivals would starve it.

    def _is_pending(self, request: SequenceState) -> bool:
        return not request.is_done and request not in self._sequences

    def _select_request(self, queue: deque[SequenceState], admission: Admission) -> int | None:
        """Return the index in one owner's `queue` of a request that can start now."""
        request = queue[0]
        prefills = [other for other in admission.running[request.owner] if other.uncached_count > 1]
        if sum(other.uncached_count - 1 for other in prefills) >= self._limits.prefill_rows:
            return self._select_concurrent_prefill(queue, prefills, admission)
        # Samples of one prompt wait for its prefill, and then share it.
        if self._can_reuse_prefixes and any(
            other.uncached_count > _PREFIX_PROBE_LENGTH and other.token_ids == request.token_ids
            for other in prefills
        ):
            return None
        return 0 if self._free_memory_for(request, admission) else None

    def _free_memory_for(self, request: SequenceState, admission: Admission) -> bool:
        """Return whether `request` fits, after releasing paused caches and preempting."""
        missing_bytes = admission.count_missing_bytes(request)
        if missing_bytes > 0:
            self._release_paused_caches(missing_bytes)
            admission.measure_free_bytes()
            missing_bytes = admission.count_missing_bytes(request)
        if missing_bytes > 0:
            for sequence in admission.select_victims(request):
                admission.running[sequence.owner].remove(sequence)
                self._preempt(sequence)
                admission.measure_free_bytes()
                missing_bytes = admission.count_missing_bytes(request)
        return missing_bytes <= 0 or not admission.sequence_count

    def _select_concurrent_prefill(
        self, queue: deque[SequenceState], prefills: list[SequenceState], admission: Admission
    ) -> int | None:
        """Return the index in `queue` of a request to start beside its owner's `prefills`."""
        uncached_counts = [sequence.uncached_count for sequence in prefills]
        # A short wait may yield a cached prefix.
        if max(uncached_counts) <= 2 * self._limits.prefill_rows:
            return None
        # A long prompt may be a cached conversation, so a few of any length start as well.
        accepts_any_length = len(prefills) < _MAX_PREFILLS
        short_length = min(uncached_counts) // 2
        for index, request in enumerate(islice(queue, _QUEUE_SCAN_LIMIT)):
            if not accepts_any_length and len(request.token_ids) > short_length:
                continue
            if not self._is_pending(request) or _is_awaiting_prefix(request, prefills):
                continue
            if admission.count_missing_bytes(request) <= 0:
                return index
            accepts_any_length = False  # or later requests could starve this one
        return None

    def _start_sequence(self, request: SequenceState, running: list[SequenceState]) -> None:
        running_caches = [sequence.cache for sequence in running]
        request.cache = self._match_prefix(request, running_caches, request.stats.prompt_tokens)
        request.draft_state = None
        if not request.stats.new_tokens:
            request.stats.cached_tokens = len(request.cache)
        self._sequences[request] = None

    def _match_prefix(
        self, sequence: SequenceState, running_caches: list[SequenceKVCache], prompt_length: int
    ) -> SequenceKVCache:
        sources = running_caches if self._can_reuse_prefixes else []
        return self.prefix_cache.match_prefix(
            sequence.token_ids, sequence.owner, sources, prompt_length
        )


def _release_draft_state(sequence: SequenceState) -> None:
    if sequence.draft_state:
        sequence.draft_state.release()
        sequence.draft_state = None


def _release_caches(sequence: SequenceState) -> None:
    _release_draft_state(sequence)
    sequence.sampler.release_caches()
    sequence.cache.release()


def allocate_prefill_rows(
    sequences: Iterable[SequenceState], free_row_count: int
) -> dict[SequenceState, int]:
    """Divide `free_row_count` equally between owners, passing on what an owner doesn't need.

    Half of an owner's rows go to its oldest prompt, so that it always progresses, and the rest
    to those with the fewest tokens left. Sequences with no rows are omitted.
    """
    groups = list(group_by_owner(sequences).values())
    groups.sort(key=lambda group: sum(sequence.uncached_count for sequence in group))
    row_counts: dict[SequenceState, int] = {}
    for index, group in enumerate(groups):
        share = free_row_count // (len(groups) - index)
        free_row_count -= share
        reserved_row_count = min(group[0].uncached_count, share // 2)
        share -= reserved_row_count
        for sequence in sorted(group, key=lambda sequence: sequence.uncached_count):
            share += reserved_row_count if sequence is group[0] else 0
            if row_count := min(sequence.uncached_count, share):
                row_counts[sequence] = row_count
                share -= row_count
        free_row_count += share
    return row_counts


def _is_awaiting_prefix(request: SequenceState, prefills: list[SequenceState]) -> bool:
    """Whether a running prefill is about to cache tokens that `request` could reuse."""
    for sequence in prefills:
        probe = slice(len(sequence.cache), len(sequence.cache) + _PREFIX_PROBE_LENGTH)
        if request.token_ids[probe] == sequence.token_ids[probe]:
            return True
    return False
