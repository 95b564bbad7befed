"""The KV cache of one sequence: its committed tokens, followed by a tree of draft tokens."""

import sys
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from forerun.backends.base import Array, DeviceRows, SequenceMetadata, resize_rows
from forerun.backends.state import SequenceStorage


class SequenceKVCache:
    """Slot i holds position i of the committed tokens. Draft tokens fill the following slots.

    Only `release`, or the end of a `with` statement, frees its blocks.
    """

    def __init__(
        self,
        storage: SequenceStorage,
        long_rope_threshold: int | None = None,
        active_caches: "set[SequenceKVCache] | None" = None,
    ) -> None:
        """The cache and its forks are in `active_caches` while they hold unevictable memory."""
        self.storage = storage
        self.long_rope_threshold = long_rope_threshold
        self.uses_long_rope = False
        self._active_caches = set() if active_caches is None else active_caches
        self.tokens: list[int] = []  # Committed tokens.
        self._draft_tokens: list[tuple[int, int, int]] = []  # (parent slot, token, position)
        self._parent_slots = np.zeros(0, np.int32)
        self.owner = ""  # Isolation key: cached data is never shared between owners.
        # Feature layer index -> that layer's input, [slots, hidden_size].
        self.hidden_states: dict[int, Array] = {}
        # Partially computed slot -> (number of layers run, hidden states after those layers).
        self.pending: dict[int, tuple[int, Array]] = {}
        self.exit_layer = 0  # With exit heads, the number of layers run for the latest logits.
        # Length -> what receives this cache, and a fork of that length, once that is committed.
        self.snapshot_callbacks: dict[int, Callable[[SequenceKVCache, SequenceKVCache], None]] = {}
        # Remains set after an interrupt or an error, and the next commit then empties the cache.
        self._is_inconsistent = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def next_slot(self) -> int:
        """The next free slot."""
        return len(self.tokens) + len(self._draft_tokens)

    @property
    def nbytes(self) -> int:
        """Includes the blocks that it shares with other caches."""
        return self.storage.nbytes + self.hidden_state_bytes

    @property
    def hidden_state_bytes(self) -> int:
        return sum(states.nbytes for states in self.hidden_states.values())

    @property
    def max_length(self) -> int:
        """The length that a sequence may reach before its cache must be recomputed."""
        if self.long_rope_threshold is None or self.uses_long_rope:
            return sys.maxsize
        return self.long_rope_threshold + 1

    def needs_long_rope(self, token_count: int) -> bool:
        return self.long_rope_threshold is not None and token_count > self.long_rope_threshold

    def select_rope(self, token_count: int) -> None:
        """Empty the cache if a sequence of `token_count` needs LongRoPE's other frequencies."""
        if self.needs_long_rope(token_count) != self.uses_long_rope:
            self.release()
            self.uses_long_rope = not self.uses_long_rope

    def allocate_slots(
        self,
        tokens: Sequence[int],
        parents: Sequence[int] | None = None,
        device_rows: DeviceRows | None = None,
    ) -> SequenceMetadata:
        """Allocate slots for new rows, which join the cache only with `mark_computed`.

        Each of `parents` is the slot of the last committed token, a draft token or an earlier new
        row. By default the rows form a chain after the committed tokens.
        """
        first_slot = self.next_slot
        committed_length = len(self.tokens)
        if parents is None:
            parents = [committed_length - 1, *range(first_slot, first_slot + len(tokens) - 1)]
        positions = [committed_length - 1, *(position for _, _, position in self._draft_tokens)]
        for slot, parent_slot in enumerate(parents, first_slot):
            if not committed_length - 1 <= parent_slot < slot or (parent_slot < 0 < slot):
                raise ValueError(f"{parent_slot=} is invalid for {slot=} at {committed_length=}")
            positions.append(positions[parent_slot - committed_length + 1] + 1)
        end_slot = first_slot + len(tokens)
        if end_slot > len(self._parent_slots):
            self._parent_slots = np.resize(self._parent_slots, 2 * end_slot)
        self._parent_slots[first_slot:end_slot] = parents
        new_positions = positions[-len(tokens) :]
        if not self.uses_long_rope and self.needs_long_rope(max(new_positions) + 1):
            if first_slot:
                raise ValueError(
                    f"position={max(new_positions)} is past long_rope_threshold="
                    f"{self.long_rope_threshold}, but the cached keys use the short frequencies"
                )
            self.uses_long_rope = True
        self._active_caches.add(self)
        # A pass updates recurrent states in place.
        self._is_inconsistent = self.storage.layout.recurrent_bytes > 0
        self.storage.reserve_slots(first_slot, end_slot)
        return SequenceMetadata(
            self.storage,
            first_slot,
            tokens,
            new_positions,
            self._parent_slots,
            device_rows,
            self.uses_long_rope,
        )

    def create_query_row(self, token: int) -> SequenceMetadata:
        """Describe a row that attends from the last committed slot. It must write no KV."""
        slot = len(self.tokens) - 1
        self.storage.reserve_slots(self.next_slot, self.next_slot)  # updates the page tables
        return SequenceMetadata(
            self.storage, slot, [token], [slot], self._parent_slots, None, self.uses_long_rope
        )

    def mark_computed(self, metadata: SequenceMetadata) -> None:
        parents = self._parent_slots[metadata.first_slot :][: len(metadata.tokens)].tolist()
        # Device-built tokens are unknown on the host, and -1 matches no accepted token.
        tokens = [-1] * len(parents) if metadata.device_rows else metadata.tokens
        self._draft_tokens += zip(parents, tokens, metadata.positions, strict=True)
        self._is_inconsistent = False

    def set_draft_tokens(self, tokens: Sequence[int], parents: Sequence[int] | None) -> None:
        """Replace all draft tokens, once their values have been copied from the device."""
        self._draft_tokens = []
        self.mark_computed(self.allocate_slots(tokens, parents))

    def store_hidden_states(self, layer_index: int, first_slot: int, rows: Array) -> None:
        """Store `rows` as the input of layer `layer_index` for the slots from `first_slot`."""
        hidden_states = self.hidden_states.get(layer_index, rows[:0])
        end_slot = first_slot + len(rows)
        if len(hidden_states) < end_slot:
            hidden_states = resize_rows(hidden_states, end_slot * 3 // 2)
            self.hidden_states[layer_index] = hidden_states
        hidden_states[first_slot:end_slot] = rows

    def commit_accepted_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """Commit the draft tokens that match `token_ids[:-1]` and discard the others.

        `token_ids` is the whole sequence. Its last token is excluded because the next pass needs
        its logits. Returns the slots of the accepted tokens before compaction.

        The cache becomes empty if it is inconsistent, or if `select_rope` requires it.
        """
        if self._is_inconsistent:
            self.release()
        if token_ids:
            self.select_rope(len(token_ids))
        committed_length = len(self.tokens)
        kept_slots = []
        last_slot = committed_length - 1
        for slot, (parent, token, position) in enumerate(self._draft_tokens, committed_length):
            if (
                parent == last_slot
                and position < len(token_ids) - 1
                and token == token_ids[position]
            ):
                kept_slots.append(slot)
                last_slot = slot
        if self._draft_tokens:
            self._commit_path(kept_slots)
        return kept_slots

    def commit_chain(self) -> None:
        """Commit all draft tokens, which must form a chain."""
        self._commit_path(list(range(len(self.tokens), self.next_slot)))

    def _commit_path(self, kept_slots: list[int]) -> None:
        committed_length = len(self.tokens)
        tokens = [self._draft_tokens[slot - committed_length][1] for slot in kept_slots]
        for length in list(self.snapshot_callbacks):
            count = length - committed_length
            is_chain = 0 < count <= len(kept_slots) and kept_slots[count - 1] == length - 1
            if is_chain and length <= min(self.pending, default=length):
                snapshot = self._fork_prefix(self.tokens + tokens[:count])
                self.snapshot_callbacks.pop(length)(self, snapshot)
        self._is_inconsistent = True
        self._compact_slots(kept_slots)
        self.tokens += tokens
        self.storage.release_expired_pages(min([len(self.tokens), *self.pending]))
        self._is_inconsistent = False

    def reuse_draft_slots(self, tokens: Sequence[int], parents: Sequence[int]) -> list[int]:
        """Discard the draft tokens, but move those that match new rows to the first free slots.

        `parents` are numbered as if the cache had no draft tokens. Returns the row indices in
        the order in which to allocate them.
        """
        committed_length = len(self.tokens)
        draft_slots = {
            draft[:2]: slot for slot, draft in enumerate(self._draft_tokens, committed_length)
        }
        slot_by_row = {-1: committed_length - 1}
        for row, (parent, token) in enumerate(zip(parents, tokens, strict=True)):
            parent_and_token = (slot_by_row.get(parent - committed_length, -2), token)
            if parent_and_token in draft_slots:
                slot_by_row[row] = draft_slots.pop(parent_and_token)
        order = sorted(range(len(tokens)), key=lambda row: slot_by_row.get(row, self.next_slot))
        self._compact_slots([slot_by_row[row] for row in order if row in slot_by_row])
        return order

    def _compact_slots(self, kept_slots: list[int]) -> None:
        """Move `kept_slots` to directly after the committed tokens, and clear the draft tokens."""
        committed_length = len(self.tokens)
        self._draft_tokens = []
        self.storage.commit_slots(kept_slots, committed_length)
        if kept_slots and kept_slots[-1] != committed_length + len(kept_slots) - 1:
            for hidden_states in self.hidden_states.values():
                # Row by row, because indexing with a list would synchronize with the device.
                for new_slot, slot in enumerate(kept_slots, committed_length):
                    if new_slot < slot < len(hidden_states):
                        hidden_states[new_slot] = hidden_states[slot]
        if self.pending:
            new_slots = {slot: slot for slot in self.pending if slot < committed_length}
            new_slots |= {
                slot: new_slot for new_slot, slot in enumerate(kept_slots, committed_length)
            }
            self.pending = {
                new_slots[slot]: entry for slot, entry in self.pending.items() if slot in new_slots
            }

    def trace_path(self, metadata: SequenceMetadata, slot: int) -> tuple[list[int], list[int]]:
        """Return the token ids from position 0 to `slot`, and the uncommitted slots among them.

        `metadata` describes rows that are allocated but not yet computed.
        """
        tokens = [*(token for _, token, _ in self._draft_tokens), *metadata.tokens]
        path = []
        while slot >= len(self):
            path.append(slot)
            slot = int(self._parent_slots[slot])
        return self.tokens + [tokens[slot - len(self)] for slot in reversed(path)], path[::-1]

    def get_restorable_length(self, length: int) -> int:
        """Return the length of the longest prefix, up to `length`, that `fork` can restore.

        A windowed layer has released its early keys, and a recurrent one has only its last state.
        """
        length = min(length, len(self.tokens), *self.pending)
        if self._is_inconsistent or length < self.storage.min_restorable_length:
            return 0
        return length

    def fork(self, length: int) -> "SequenceKVCache":
        """Return a new cache with the first `get_restorable_length(length)` tokens."""
        return self._fork_prefix(self.tokens[: self.get_restorable_length(length)])

    def truncate(self, length: int) -> None:
        """Keep only the first `get_restorable_length(length)` tokens."""
        length = self.get_restorable_length(length)
        self._is_inconsistent = True
        storage = self.storage
        self.storage = storage.fork(length)
        storage.release()
        self._forget_tokens(length)
        self._is_inconsistent = False

    def mark_evictable(self) -> None:
        """Count the cache as a cached prefix. It must not be written again."""
        self.storage.mark_evictable()
        self._active_caches.discard(self)

    def release(self) -> None:
        """Free the storage. The cache is then empty, and may be used or released again."""
        self._is_inconsistent = True
        self._forget_tokens(0)
        self.hidden_states = {}
        self.storage.release()
        self._active_caches.discard(self)
        self._is_inconsistent = False

    def _forget_tokens(self, first_index: int) -> None:
        self.tokens = self.tokens[:first_index]
        self._draft_tokens = []
        self.pending = {}

    def _fork_prefix(self, tokens: list[int]) -> "SequenceKVCache":
        storage = self.storage.fork(len(tokens))
        forked_cache = SequenceKVCache(storage, self.long_rope_threshold, self._active_caches)
        forked_cache.owner = self.owner
        if tokens:
            self._active_caches.add(forked_cache)
            forked_cache.tokens = tokens
            forked_cache.uses_long_rope = self.uses_long_rope
            forked_cache.hidden_states = {
                layer_index: resize_rows(states, len(tokens))
                for layer_index, states in self.hidden_states.items()
            }
        return forked_cache
