"""Drafting with a smaller model, in its own token ids."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun.backends.base import DeviceRows, Logits, Tensor
from forerun.errors import ModelError
from forerun.kv_cache.prefix_cache import PrefixCache
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import CausalModel, SequenceInput
from forerun.speculation.drafters.base import DrafterState, ProposalRequest
from forerun.speculation.drafters.neural import (
    COMMON_TOKEN_COUNT,
    DeviceDrafter,
    NodeSlots,
    has_rare_tokens,
)

# The draft model's context is a long sequence's prefix, which holds the instructions, and its
# suffix. The lookup drafter covers the middle. The context is truncated again once it has doubled.
_MAX_PREFIX_LENGTH = 64
_MAX_INLINE_BACKLOG = 16  # A longer backlog gets separate prefill passes.


class ModelDrafter(DeviceDrafter):
    name = "model"
    normalizes_over_top_k = True
    prior_weights = np.array([[0, 0, 0], [1.1, 3.1, 1.7]], np.float32)

    def __init__(self, model: CausalModel, target: CausalModel, shares_ids: bool = True) -> None:
        """Without `shares_ids`, only a `TextDrafter` may call it."""
        if model.speculation_support == "nothing" or model.context_length < 4:
            raise ModelError(
                "a draft model needs a cache that supports rollback, and context_length >= 4"
            )
        self.model = model
        # Crossing LongRoPE's threshold would invalidate the cache in the middle of a tree.
        self.context_length = min(model.context_length, model.long_rope_threshold or sys.maxsize)
        self.weight_bytes = model.nbytes
        self.supports_branching = model.speculation_support == "trees"
        # The smaller the draft model is relative to the target, the more tokens it may prefill.
        prefill_budget = min(max(20 * target.nbytes // self.weight_bytes, 256), 2048)
        self.window_length = min(prefill_budget, self.context_length // 2)
        self.prefix_cache = PrefixCache(model.cache_manager)
        target.drafter_prefix_caches.append(self.prefix_cache)
        self._vocabulary_size = model.vocabulary_size
        if shares_ids:  # The two vocabularies may be padded to different sizes.
            self._vocabulary_size = min(model.vocabulary_size, target.vocabulary_size)
        # A quarter of the context is reserved for draft tokens, and a tree may have 25 levels.
        self.builds_on_device = model.has_device_logits and self.context_length >= 100

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> _ModelDrafterState:
        return _ModelDrafterState(self, token_ids, cache.owner)

    def compute_logits(
        self, requests: Sequence[ProposalRequest], full_vocabulary: bool
    ) -> Sequence[Logits]:
        states = [cast(_ModelDrafterState, request.state) for request in requests]
        inputs = [
            state.create_input(request.nodes, request.node_indices)
            for state, request in zip(states, requests, strict=True)
        ]
        if full_vocabulary or any(state.has_rare_tokens for state in states):
            return self.model.compute_logits(inputs, self._vocabulary_size)
        return self.model.compute_logits(inputs, min(COMMON_TOKEN_COUNT, self._vocabulary_size))

    def compute_device_logits(
        self, requests: Sequence[ProposalRequest], rows: Sequence[DeviceRows], parents: Tensor
    ) -> Sequence[Logits]:
        states = [cast(_ModelDrafterState, request.state) for request in requests]
        inputs = list(map(_ModelDrafterState.create_device_input, states, rows))
        return self.model.compute_logits(inputs, self._vocabulary_size)

    def clear_caches(self, clear_learned_state: bool) -> None:
        self.prefix_cache.clear()


class _ModelDrafterState(DrafterState):
    def __init__(self, drafter: ModelDrafter, token_ids: list[int], owner: str) -> None:
        self._drafter = drafter
        self._model = drafter.model
        self._token_ids = token_ids
        self._prompt_length = len(token_ids) - 1  # Drafting starts after the first new token.
        self._owner = owner
        self._max_context_length = min(2 * drafter.window_length, drafter.context_length * 3 // 4)
        self._context: list[int] = []  # `token_ids` after truncation, as the draft model sees it.
        self._synced_length = 0  # How many of `token_ids` have been appended to `_context`.
        self._cache: SequenceKVCache | None = None
        self.has_rare_tokens = False
        self._node_slots = NodeSlots()

    @property
    def nbytes(self) -> int:
        return 0 if self._cache is None else self._cache.nbytes

    @property
    def backlog(self) -> int:
        unsynced_count = max(len(self._token_ids) - self._synced_length - 1, 0)
        return min(unsynced_count, self._drafter.window_length)

    def create_input(self, nodes: np.ndarray, node_indices: np.ndarray) -> SequenceInput:
        """Return rows for any uncached context tokens, followed by the requested nodes."""
        includes_root = node_indices[0] == 0
        if includes_root:
            self._sync_context()
        cache = self._cache
        assert cache is not None
        context_tokens = self._context[len(cache) : -1] if includes_root else []
        context_parents = list(range(len(cache) - 1, len(cache) + len(context_tokens) - 1))
        max_depth = self._drafter.context_length - len(self._context)
        node_tokens, node_parents = self._node_slots.assign_slots(
            nodes, node_indices, cache.next_slot + len(context_tokens), max_depth
        )
        tokens = [*context_tokens, *map(self._replace_unknown_token, node_tokens)]
        return SequenceInput(cache, tokens, context_parents + node_parents, len(node_indices))

    def create_device_input(self, rows: DeviceRows) -> SequenceInput:
        assert self._cache is not None
        row_count = len(rows.tokens)
        root_slot = len(self._context) - 1
        return SequenceInput(
            self._cache, [0] * row_count, [root_slot] * row_count, row_count, device_rows=rows
        )

    def release(self) -> None:
        if self._cache is not None:
            new_tokens = self._token_ids[self._synced_length :]
            self._context += map(self._replace_unknown_token, new_tokens)
            self._commit_context(self._cache)
            self._drafter.prefix_cache.insert_sequence(self._cache)

    def _sync_context(self) -> None:
        """Append newly committed tokens, then truncate the context and prefill it if needed."""
        new_tokens = self._token_ids[self._synced_length :]
        self._context += map(self._replace_unknown_token, new_tokens)
        self._synced_length = len(self._token_ids)
        self.has_rare_tokens = has_rare_tokens(self._token_ids)

        window_length = self._drafter.window_length
        prefix_length = min(_MAX_PREFIX_LENGTH, window_length // 4)
        suffix_length = window_length - prefix_length
        if self._cache is None:
            self._cache = self._drafter.prefix_cache.match_prefix(
                self._context[: self._drafter.context_length],
                self._owner,
                prompt_length=self._prompt_length,
            )
        self._commit_context(self._cache)
        uncached_count = len(self._context) - len(self._cache)
        if len(self._context) > self._max_context_length or uncached_count > window_length:
            self._context = self._context[:prefix_length] + self._context[-suffix_length:]
            self._cache.truncate(prefix_length)
        if len(self._context) - len(self._cache) > _MAX_INLINE_BACKLOG:
            self._model.prefill(self._cache, self._context)

    def _commit_context(self, cache: SequenceKVCache) -> None:
        """Until it is truncated, the context may be longer than the model's."""
        cache.commit_accepted_tokens(self._context[: self._drafter.context_length])

    def _replace_unknown_token(self, token: int) -> int:
        return token if token < self._model.vocabulary_size else 0
