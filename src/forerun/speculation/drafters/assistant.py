"""Drafting with Gemma 4's assistant, which needs no prefill since it has no KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun.backends.base import Array, Logits, SequenceMetadata
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.assistant import AssistantHead
from forerun.models.base import split_into_passes
from forerun.models.model import split_rows
from forerun.speculation.drafters.base import DrafterState, ProposalRequest
from forerun.speculation.drafters.neural import NeuralDrafter


class AssistantDrafter(NeuralDrafter):
    name = "assistant"
    is_recurrent = True
    normalizes_over_top_k = True

    def __init__(self, head: AssistantHead) -> None:
        self.head = head
        self.weight_bytes = head.nbytes

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> _AssistantState:
        return _AssistantState(self.head, token_ids, cache)

    def compute_logits(
        self, requests: Sequence[ProposalRequest], full_vocabulary: bool
    ) -> list[Logits]:
        """Gemma's frequent tokens include high ids, so the whole vocabulary is always scored."""
        row_counts = [len(request.node_indices) for request in requests]
        results = []
        for pass_slice in split_into_passes(row_counts):
            node_states = [
                (cast(_AssistantState, request.state), request.nodes, node)
                for request in requests[pass_slice]
                for node in request.node_indices.tolist()
            ]
            inputs = [state.create_input(nodes, node) for state, nodes, node in node_states]
            next_states, logits = self.head.forward(*zip(*inputs, strict=True))
            for row, (state, _, node) in enumerate(node_states):
                state.hidden_states[node] = next_states[row : row + 1]
            results += split_rows(logits, row_counts[pass_slice])
        return results

    def clear_caches(self, clear_learned_state: bool) -> None:
        """It has none."""


class _AssistantState(DrafterState):
    def __init__(
        self, head: AssistantHead, token_ids: list[int], target_cache: SequenceKVCache
    ) -> None:
        self._head = head
        self.token_ids = token_ids
        self._target_cache = target_cache
        self.hidden_states: dict[int, Array] = {}  # The input of each expanded node's children.

    def create_input(self, nodes: np.ndarray, node: int) -> tuple[SequenceMetadata, Array]:
        token, parent, *_ = nodes[node].item()
        cache = self._target_cache
        row = cache.create_query_row(token)
        if node:
            return row, self.hidden_states[parent]
        features = cache.hidden_states[self._head.feature_layer][len(cache) - 1 : len(cache)]
        return row, self._head.compute_root_state(features)
