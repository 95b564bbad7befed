"""Drafting with an EAGLE head, from the target's hidden states.

The head's slot i pairs the features at position i with token i + 1. Committed slots use the
target's hidden states, stored in its KV cache. A draft token uses the head's output at its parent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun.backends.base import Array, DeviceRows, Logits, Tensor
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.eagle import EagleHead, EagleInput
from forerun.speculation.drafters.base import DrafterState, ProposalRequest
from forerun.speculation.drafters.neural import (
    COMMON_TOKEN_COUNT,
    DeviceDrafter,
    NodeSlots,
    has_rare_tokens,
)

_MAX_INLINE_BACKLOG = 6  # A longer backlog gets separate prefill passes, which compute no logits.


class EagleDrafter(DeviceDrafter):
    is_recurrent = True

    def __init__(self, head: EagleHead, name: str = "eagle") -> None:
        self.name = name
        self.head = head
        self.weight_bytes = head.nbytes
        self.token_map = head.token_map
        self.prefix_cache = head.prefix_cache
        self.prefill_rows = head.backend.measure_capacity().limits.prefill_rows
        self.builds_on_device = head.backend.has_device_logits

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> _EagleDrafterState:
        return _EagleDrafterState(self, token_ids, cache)

    def compute_logits(
        self, requests: Sequence[ProposalRequest], full_vocabulary: bool
    ) -> Sequence[Logits]:
        logits_by_state = {}
        all_token_ids = (cast(_EagleDrafterState, request.state).token_ids for request in requests)
        needs_rare_ids = full_vocabulary or any(map(has_rare_tokens, all_token_ids))
        column_limit = None if needs_rare_ids else COMMON_TOKEN_COUNT
        for is_root in (True, False):
            group = [request for request in requests if (request.node_indices[0] == 0) == is_root]
            states = [cast(_EagleDrafterState, request.state) for request in group]
            inputs = [
                state.create_input(request.nodes, request.node_indices)
                for state, request in zip(states, group, strict=True)
            ]
            results = self.head.forward(inputs, is_root, column_limit)
            for state, request, (hidden_states, logits) in zip(states, group, results, strict=True):
                state.store_hidden_states(request.node_indices, hidden_states)
                logits_by_state[request.state] = logits[-len(request.node_indices) :]
        return [logits_by_state[request.state] for request in requests]

    def compute_device_logits(
        self, requests: Sequence[ProposalRequest], rows: Sequence[DeviceRows], parents: Tensor
    ) -> Sequence[Logits]:
        states = [cast(_EagleDrafterState, request.state) for request in requests]
        inputs = list(map(_EagleDrafterState.create_device_input, states, rows, parents))
        results = self.head.forward(inputs, False)
        for state, (hidden_states, _) in zip(states, results, strict=True):
            state.last_hidden_states = hidden_states
        return [logits for _, logits in results]

    def clear_caches(self, clear_learned_state: bool) -> None:
        self.prefix_cache.clear()


class _EagleDrafterState(DrafterState):
    def __init__(
        self, drafter: EagleDrafter, token_ids: list[int], target_cache: SequenceKVCache
    ) -> None:
        self._drafter = drafter
        self._head = drafter.head
        self.token_ids = token_ids
        self._target_cache = target_cache
        self.cache = drafter.prefix_cache.match_prefix(token_ids[1:], target_cache.owner)
        self._node_slots = NodeSlots()
        self._node_hidden_states: dict[int, Array] = {}  # [1, hidden_size] per expanded node.
        self.last_hidden_states: Array = None  # The head's output in its latest pass.

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    @property
    def backlog(self) -> int:
        return max(len(self.token_ids) - 2 - len(self.cache), 0)

    def create_input(self, nodes: np.ndarray, node_indices: np.ndarray) -> EagleInput:
        """`node_indices` holds either the root alone, or children of nodes already expanded."""
        if node_indices[0]:
            tokens, parent_slots = self._node_slots.assign_slots(
                nodes, node_indices, self.cache.next_slot
            )
            parents = nodes["parent"][node_indices].tolist()
            parent_hidden_states = [self._node_hidden_states[parent] for parent in parents]
            features = self._head.backend.concatenate(parent_hidden_states)
            return EagleInput(self.cache, tokens, parent_slots, [features])
        root_slot = len(self.token_ids) - 2
        self.cache.commit_accepted_tokens(())
        if len(self.cache) > root_slot:
            self.cache.truncate(root_slot)
        while root_slot - len(self.cache) > _MAX_INLINE_BACKLOG:
            end_slot = min(len(self.cache) + self._drafter.prefill_rows, root_slot)
            self._head.prefill_chunk(self._create_committed_input(end_slot))
        self._node_slots.assign_slots(nodes, node_indices, root_slot)
        return self._create_committed_input(root_slot + 1)

    def create_device_input(self, rows: DeviceRows, parents: Tensor) -> EagleInput:
        row_count = len(parents)
        root_slot = len(self.cache) - 1
        features = self.last_hidden_states[parents]
        return EagleInput(self.cache, [0] * row_count, [root_slot] * row_count, [features], rows)

    def store_hidden_states(self, node_indices: np.ndarray, hidden_states: Array) -> None:
        self.last_hidden_states = hidden_states[-len(node_indices) :]
        for row, node in enumerate(node_indices.tolist()):
            self._node_hidden_states[node] = self.last_hidden_states[row : row + 1]

    def release(self) -> None:
        self.cache.commit_accepted_tokens(())
        self._drafter.prefix_cache.insert_sequence(self.cache)

    def _create_committed_input(self, end_slot: int) -> EagleInput:
        """Return rows for the uncached slots before `end_slot`, with the target's features."""
        first_slot = len(self.cache)
        hidden_states = self._target_cache.hidden_states
        features = [
            hidden_states[layer][first_slot:end_slot] for layer in self._head.feature_layers
        ]
        tokens = self.token_ids[first_slot + 1 : end_slot + 1]
        return EagleInput(self.cache, tokens, None, features)
