"""Everything that the engine holds for one sequence: tokens, sampler, caches and output."""

from abc import ABC, abstractmethod
from collections import deque

from forerun.backends.base import Logits
from forerun.clock import clock
from forerun.engine.results import Chunk, Stats
from forerun.engine.trace import Tracer
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.sampling.sampler import Sampler
from forerun.speculation.draft_state import DraftState
from forerun.speculation.tree import Tree

_MAX_UNREAD_CHUNKS = 32  # that a stream may run ahead of its reader


class SequenceState(ABC):
    cache: SequenceKVCache  # exists only while the scheduler has admitted the sequence

    def __init__(self, prompt_ids: list[int], sampler: Sampler, max_length: int) -> None:
        """`max_length` includes the prompt."""
        self.token_ids = list(prompt_ids)
        # What `token_ids` is known to grow into. Passes verify those tokens in place of a draft.
        self.forced_ids: list[int] = []
        self.sampler = sampler
        self.max_length = max_length
        self.stats = Stats(len(prompt_ids))
        self.output_queue: deque[Chunk | BaseException] = deque()
        self.is_done = False  # finished, failed or canceled; any thread may set it
        self.has_backpressure = False  # whether it pauses while `output_queue` is unread
        self.owner = ""  # requests of different owners share no cached prefixes
        self.exit_threshold: float | None = None  # for early exit
        self.draft_state: DraftState | None = None
        self.tree_group = object()  # sequences with the same one share their draft trees
        self.tracer = Tracer() if sampler.settings.trace else None
        self._start_time = clock.read_seconds()

    @abstractmethod
    def accept_tokens(self, tree: Tree, logits: Logits) -> None:
        """Take a pass's result. `logits` is valid only during the call."""

    @property
    @abstractmethod
    def samples_next_token(self) -> bool:
        """Whether `sampler` chooses the next token, which a device or a drafter can reproduce."""

    @property
    def retains_tree(self) -> bool:
        """Whether more tokens of the last tree may yet be accepted, so its KV must be kept."""
        return False

    @property
    def nbytes(self) -> int:
        """Bytes of the target's cache and the drafters' caches."""
        drafter_states = self.draft_state.drafter_states if self.draft_state else ()
        return self.cache.nbytes + sum(state.nbytes for state in drafter_states)

    @property
    def uncached_count(self) -> int:
        """Tokens that the target has yet to run: 1 while decoding."""
        return len(self.token_ids) - len(self.cache)

    @property
    def forced_count(self) -> int:
        """Tokens of `forced_ids` that have yet to be appended."""
        return max(len(self.forced_ids) - len(self.token_ids), 0)

    @property
    def max_tree_length(self) -> int:
        """The length that accepting drafts may reach. They must not cross LongRoPE's threshold."""
        max_length = min(self.max_length, self.cache.max_length)
        if guidance := self.sampler.guidance:
            threshold = self.cache.long_rope_threshold
            return min(max_length, guidance.compute_max_length(len(self.token_ids), threshold))
        return max_length

    @property
    def is_decoding(self) -> bool:
        return self.stats.new_tokens > 0 and self.uncached_count == 1

    @property
    def is_paused(self) -> bool:
        return self.has_backpressure and len(self.output_queue) >= _MAX_UNREAD_CHUNKS

    def get_forced_tokens(self, max_count: int) -> list[int]:
        """Return the next forced tokens whose logits are needed."""
        start = len(self.token_ids)
        end = min(start + max_count, self.max_tree_length - 1)
        return self.forced_ids[start : max(start, end)]

    def detach_caches(self) -> None:
        """Callers may keep a sequence for its output, long after its caches are needed."""
        self.draft_state = None
        del self.cache

    def fail(self, error: BaseException) -> None:
        self.output_queue.append(error)
        self.is_done = True
