"""Drafting with a block drafter: one pass gives a distribution for every depth of the tree."""

import time
from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun.backends.base import Array, Logits
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.dflash import DFlashHead
from forerun.speculation.draft_state import DraftState
from forerun.speculation.drafters.base import DrafterState, Proposal, ProposalRequest
from forerun.speculation.drafters.neural import COMMON_TOKEN_COUNT, NeuralDrafter, has_rare_tokens
from forerun.speculation.expansion import expand_all_nodes, measure_backlogs
from forerun.speculation.planner import DraftBudget


class DFlashDrafter(NeuralDrafter):
    name = "dflash"

    def __init__(self, head: DFlashHead) -> None:
        self.head = head
        self.weight_bytes = head.nbytes
        self.token_map = head.token_map
        config = head.config
        self.max_depth = config.block_size - (0 if config.samples_from_anchor else 1)

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> "_DFlashState":
        return _DFlashState(self.head, token_ids, cache)

    def propose_trees(self, batch: Sequence[DraftState], budget: DraftBudget) -> bool:
        """One charged pass for a block of the planner's depth, and then free expansion."""
        batch = [state for state in batch if state.max_depth > 0]
        states = [cast(_DFlashState, x.drafter_states[budget.drafter_index]) for x in batch]
        if not states:
            return False
        if all(state.has_current_block for state in states):
            depth = min(len(state.block_logits) for state in states)
            return expand_all_nodes(self, batch, budget, depth)

        max_depth = min(self.max_depth, max(state.max_depth for state in batch))
        coverage = sum(state.compute_coverage(budget.min_score, max_depth) for state in batch)
        backlogs, amortized_backlog = measure_backlogs(batch, budget)
        depth = budget.choose_block_depth(
            len(batch) - np.asarray(coverage), len(batch), sum(backlogs), amortized_backlog
        )
        if not depth:
            return False
        start_time = time.perf_counter()
        self._compute_blocks(states, False, depth)
        has_expanded = expand_all_nodes(self, batch, budget, depth)
        budget.record_cost(depth * len(batch), max(backlogs), time.perf_counter() - start_time)
        return has_expanded

    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]:
        """Without a Markov head or a grammar, all nodes of one depth have the same children."""
        states = [cast(_DFlashState, request.state) for request in requests]
        has_masks = any(request.allowed_tokens is not None for request in requests)
        has_blocks = all(state.has_current_block for state in states)
        if self.head.config.markov_rank or has_masks or not has_blocks:
            return super().propose_children(requests)
        proposals = []
        for state, request in zip(states, requests, strict=True):
            state.block_proposal = state.block_proposal or self.create_proposal(state.block_logits)
            depths = request.nodes["depth"][request.node_indices]
            rows = (array.take(depths, axis=0, mode="clip") for array in state.block_proposal)
            proposals.append(Proposal(*rows))
        return proposals

    def compute_logits(
        self, requests: Sequence[ProposalRequest], full_vocabulary: bool
    ) -> list[Logits]:
        """Only a root costs a pass. A node reads the block's row for its depth."""
        states = [cast(_DFlashState, request.state) for request in requests]
        if stale_states := [state for state in states if not state.has_current_block]:
            self._compute_blocks(stale_states, full_vocabulary, self.max_depth)
        results = []
        for state, request in zip(states, requests, strict=True):
            nodes = request.nodes[request.node_indices]
            logits = state.block_logits[nodes["depth"].clip(max=len(state.block_logits) - 1)]
            if self.head.config.markov_rank:
                tokens = nodes["token"].tolist()
                logits += self.head.compute_markov_bias(state.cache, tokens, logits.shape[1])
            results.append(logits)
        return results

    def clear_caches(self, clear_learned_state: bool) -> None:
        self.head.prefix_cache.clear()

    def _compute_blocks(
        self, states: list["_DFlashState"], full_vocabulary: bool, depth: int
    ) -> None:
        head = self.head
        while chunks := [state.get_context_chunk() for state in states if state.uncached_count]:
            head.extend_contexts(chunks)
        column_count = head.config.draft_vocabulary_size
        needs_rare_ids = full_vocabulary or any(has_rare_tokens(s.token_ids) for s in states)
        if self.token_map is None and not needs_rare_ids:
            column_count = min(column_count, COMMON_TOKEN_COUNT)
        roots = [(state.cache, state.token_ids[-1]) for state in states]
        batch_logits = head.compute_block_logits(roots, depth, column_count)
        for state, logits in zip(states, batch_logits, strict=True):
            state.block_logits = logits
            state.block_proposal = None
            state.block_position = len(state.token_ids)


class _DFlashState(DrafterState):
    """The drafter's slot i holds the keys and values of the target's features at position i."""

    def __init__(
        self, head: DFlashHead, token_ids: list[int], target_cache: SequenceKVCache
    ) -> None:
        self._head = head
        self._target_cache = target_cache
        self.token_ids = token_ids
        self.cache = head.prefix_cache.match_prefix(token_ids, target_cache.owner)
        self.block_logits: Logits = np.empty((0, 0), np.float32)  # [depth, columns]
        self.block_proposal: Proposal | None = None  # one row for each of `block_logits`
        self.block_position = 0  # that the first row of `block_logits` predicts

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    @property
    def uncached_count(self) -> int:
        return len(self.token_ids) - 1 - len(self.cache)

    @property
    def backlog(self) -> int:
        # A context row runs only `fc` and the key and value projections.
        return self.uncached_count // 8

    @property
    def has_current_block(self) -> bool:
        return self.block_position == len(self.token_ids)

    def get_context_chunk(self) -> tuple[SequenceKVCache, list[int], list[Array]]:
        start = len(self.cache)
        slots = slice(start, start + min(self.uncached_count, self._head.limits.prefill_rows))
        hidden_states = self._target_cache.hidden_states
        features = [hidden_states[layer][slots] for layer in self._head.config.feature_layers]
        return self.cache, self.token_ids[slots], features

    def release(self) -> None:
        self._head.prefix_cache.insert_sequence(self.cache)
