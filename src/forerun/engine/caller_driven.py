"""Sequences whose tokens the caller chooses from full logits, for its own decoding loop.

If the caller's token is in the last verified tree, its logits are already available. Otherwise the
sequence is scheduled like any other. Greedy rows of a batch join other rows' passes to decode ahead
of the caller, so each advances at its own rate; a mismatch rolls the row back.
"""

import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np

from forerun.backends.base import Logits
from forerun.engine.scheduler import Scheduler
from forerun.engine.sequence import SequenceState
from forerun.engine.synchronized import SynchronizedEngine
from forerun.sampling.rejection_sampling import DraftSample, verify_draft_token
from forerun.sampling.sampler import Sampler
from forerun.speculation.tree import Tree

_MAX_LOOKAHEAD = 32  # tokens that a row may decode ahead of the caller
_MIN_GREEDY_STREAK = 16  # consecutive argmax tokens required to resume lookahead


class CallerDrivenSequence(SequenceState):
    """`token_ids` holds the caller's tokens, followed by any lookahead tokens."""

    def __init__(
        self, prompt_ids: list[int], start: int | None, sampler: Sampler, context_length: int
    ) -> None:
        """The caller appends the tokens of `prompt_ids` from `start` itself."""
        max_length = len(prompt_ids) + (sampler.settings.max_tokens or context_length)
        super().__init__(prompt_ids[:start], sampler, min(max_length, context_length + 1))
        self.forced_ids = prompt_ids
        self.length = len(self.token_ids)  # of the caller's tokens
        # Logits and draft sample after token_ids[:length], token_ids[:length + 1], ...
        self.pending_outputs: deque[tuple[np.ndarray, DraftSample | None]] = deque()
        self.can_look_ahead = False
        self._greedy_streak = _MIN_GREEDY_STREAK
        self._tree = Tree.from_chain([])
        self._tree_logits = np.empty(0)
        self._tree_row: int | None = None  # of token_ids[-1]

    @property
    def samples_next_token(self) -> bool:
        return False

    @property
    def retains_tree(self) -> bool:
        return self._tree_row is not None

    @property
    def is_paused(self) -> bool:
        return self._tree_row is not None

    def accept_tokens(self, tree: Tree, logits: Logits) -> None:
        self._tree = tree
        self._tree_logits = np.array(logits)
        self._move_to_row(0)

    def append_token(self, token: int, scheduler: Scheduler) -> None:
        logits, _ = self.pending_outputs.popleft()
        if self.can_look_ahead and self.length >= len(self.forced_ids):
            self._greedy_streak = self._greedy_streak + 1 if token == logits.argmax() else 0
        if len(self.token_ids) == self.length:
            self._follow_tree(token)
        elif self.token_ids[self.length] != token:
            self.pending_outputs.clear()
            self._tree_row = None
            self.token_ids[self.length :] = [token]
            scheduler.roll_back(self)
        self.length += 1
        self.stats.new_tokens += 1

    def decode_ahead(self) -> None:
        """Append the likely tokens until one leaves the tree, which schedules the sequence."""
        is_greedy = self.can_look_ahead and self._greedy_streak >= _MIN_GREEDY_STREAK
        if not is_greedy or not 0 < len(self.pending_outputs) <= _MAX_LOOKAHEAD:
            return
        while self._tree_row is not None and len(self.token_ids) < self.max_length - 1:
            if self.forced_count:
                self._follow_tree(self.forced_ids[len(self.token_ids)])
            else:
                self._follow_tree(int(self._tree_logits[self._tree_row].argmax()))

    def _follow_tree(self, token: int) -> None:
        assert self._tree_row is not None
        self.token_ids.append(token)
        self._move_to_row(self._tree.find_child(self._tree_row, token))

    def _move_to_row(self, row: int | None) -> None:
        self._tree_row = row
        if row is not None:
            self.pending_outputs.append((self._tree_logits[row], self._tree.get_draft_sample(row)))


class CallerDrivenBatch:
    """The rows of `forerun.stepwise` or `forerun.hf`. They end when it is closed or dropped."""

    def __init__(
        self,
        synchronized_engine: SynchronizedEngine,
        prompts: Sequence[list[int]],
        samplers: Sequence[Sampler],
        start: int | None = None,
    ) -> None:
        """Rows start from their prompts' first `start` tokens. `samplers` affect only drafting."""
        self._synchronized_engine = synchronized_engine
        model = synchronized_engine.engine.model
        self._rows = [
            CallerDrivenSequence(prompt, start, sampler, model.context_length)
            for prompt, sampler in zip(prompts, samplers, strict=True)
        ]
        self._cancel_rows = weakref.finalize(self, _cancel_sequences, self._rows)
        # On other models, a rollback would recompute the whole reply.
        has_cheap_rollback = (
            model.speculation_support != "nothing"
            and not model.cache_manager.layout.needs_snapshots
        )
        self._allows_lookahead = has_cheap_rollback and len(self._rows) > 1
        self._has_started = False
        self.pass_count = 0  # excluding prefill
        for row in self._rows:
            row.tree_group = self._rows[0].tree_group
            synchronized_engine.engine.submit(row)

    def compute_logits(self) -> np.ndarray:
        """Return next-token logits, [rows, vocabulary]. A finished row repeats its last logits."""
        while waiting_rows := [row for row in self._rows if not row.pending_outputs]:
            with self._synchronized_engine.acquire_engine() as engine:
                for row in waiting_rows:
                    if row.is_done:
                        raise _get_failure(row)
                for row in self._rows:
                    if not row.is_done:
                        row.decode_ahead()
                engine.step()
            self.pass_count += self._has_started
        self._has_started = True
        return np.stack([row.pending_outputs[0][0] for row in self._rows])

    def verify_draft_token(self, row_index: int, probabilities: np.ndarray) -> int | None:
        """Return a row's next token by rejection sampling, or None if it has no draft sample."""
        row = self._rows[row_index]
        draft_sample = row.pending_outputs[0][1]
        if draft_sample is None:
            return None
        return verify_draft_token(probabilities, draft_sample, row.sampler.seed, row.length)

    def append_tokens(self, tokens: Sequence[int | None]) -> None:
        """`tokens` holds each row's next token, or None if the row has finished."""
        # Rows that have always had the same tokens, such as guidance's branches, share trees.
        groups: dict[object, list[CallerDrivenSequence]] = {}
        with self._synchronized_engine.acquire_engine() as engine:
            for row, token in zip(self._rows, tokens, strict=True):
                if token is None:
                    row.is_done = True
                    continue
                key = row if row.length < len(row.forced_ids) else (row.tree_group, token)
                groups.setdefault(key, []).append(row)
                row.append_token(token, engine.scheduler)
            for group in groups.values():
                tree_group = object()
                can_look_ahead = self._allows_lookahead and len(group) == 1
                for row in group:
                    row.tree_group = tree_group
                    row.can_look_ahead = can_look_ahead and not row.sampler.settings.temperature

    def close(self) -> None:
        self._cancel_rows()
        with self._synchronized_engine.acquire_engine() as engine:
            engine.scheduler.release_finished()


def _cancel_sequences(sequences: Sequence[SequenceState]) -> None:
    """The garbage collector may call it during a step, so the scheduler releases the caches."""
    for sequence in sequences:
        sequence.is_done = True


def _get_failure(sequence: SequenceState) -> BaseException:
    errors = (output for output in sequence.output_queue if isinstance(output, BaseException))
    return next(errors, ValueError("the batch is closed"))
