"""Self-speculative drafting with the target's first layers and an exit head.

Draft tokens are written to the target's KV cache, so verification resumes from the exit layer.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import SequenceInput
from forerun.models.early_exit_runner import EarlyExitRunner
from forerun.speculation.drafters.base import DrafterState, ProposalRequest
from forerun.speculation.drafters.neural import NeuralDrafter, NodeSlots


class EarlyExitDrafter(NeuralDrafter):
    name = "exit"

    def __init__(self, runner: EarlyExitRunner) -> None:
        layer_count = len(runner.model.layers)
        # Every tree level runs these layers, so a shallow exit is faster unless it is inaccurate.
        self._head = min(runner.heads, key=lambda head: abs(head.layer - layer_count / 4))
        self._runner = runner
        self.token_map = self._head.token_map
        self.weight_bytes = runner.model.nbytes * self._head.layer // layer_count + 1

    def create_state(
        self, token_ids: list[int], cache: SequenceKVCache
    ) -> "_EarlyExitDrafterState":
        return _EarlyExitDrafterState(cache)

    def compute_logits(
        self, requests: Sequence[ProposalRequest], full_vocabulary: bool
    ) -> list[np.ndarray]:
        inputs = []
        for request in requests:
            state = cast(_EarlyExitDrafterState, request.state)
            inputs.append(state.create_input(request.nodes, request.node_indices))
        return self._runner.compute_draft_logits(inputs, self._head)

    def clear_caches(self, clear_learned_state: bool) -> None:
        """This drafter has no caches of its own."""


class _EarlyExitDrafterState(DrafterState):
    def __init__(self, cache: SequenceKVCache) -> None:
        self._cache = cache
        self._node_slots = NodeSlots()

    def create_input(self, nodes: np.ndarray, node_indices: np.ndarray) -> SequenceInput:
        tokens, parent_slots = self._node_slots.assign_slots(
            nodes, node_indices, self._cache.next_slot
        )
        return SequenceInput(self._cache, tokens, parent_slots, len(node_indices))
