"""Model-free drafting by prompt lookup and token recycling.

Prompt lookup proposes what followed the same n-gram earlier in the sequence. Token recycling
proposes what the target predicted after the same few tokens at any recently verified node: each
pass yields distributions at rejected draft tokens too, and a hash table keeps their top entries.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun.jit import jit
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.sampling.noise import hash_splitmix64
from forerun.sampling.top_tokens import insert_sorted
from forerun.speculation.candidates import MergeContext, merge_proposal, select_best_nodes
from forerun.speculation.draft_state import DraftState
from forerun.speculation.drafters.base import (
    Drafter,
    DrafterState,
    Proposal,
    ProposalRequest,
    VerificationResult,
)
from forerun.speculation.expansion import MAX_REQUEST_NODES, expand_all_nodes
from forerun.speculation.planner import DraftBudget

# The contexts that key the table. Bit i selects the token i positions before the last.
_CONTEXT_MASKS = np.array([0b0, 0b1, 0b10, 0b11, 0b111])
_TABLE_SIZE = 1 << 17
_TOKENS_PER_ENTRY = 8
_ENTRY_DTYPE = np.dtype(
    [
        ("key", np.uint64),
        ("update_count", np.int64),
        ("tokens", np.int32, _TOKENS_PER_ENTRY),
        ("probabilities", np.float32, _TOKENS_PER_ENTRY),
    ]
)
_MAX_MATCH_LENGTH = 24
_MAX_UNIGRAM_MATCHES = 10
_MAX_NGRAM_MATCHES = 24
_CANDIDATES_PER_NODE = 48
_SEEN_FLAG_COUNT = 1 << 16  # Flags for the tokens in a sequence, indexed by the id's low bits.

# Feature columns. The first `_SOURCE_COUNT` are probabilities: one per context mask, one from the
# alternatives to the last token, and one from those alternatives' successors. The next
# `_SOURCE_COUNT` are the same on a log scale.
_ALTERNATIVE_COLUMN = len(_CONTEXT_MASKS)
_SUCCESSOR_COLUMN = _ALTERNATIVE_COLUMN + 1
_SOURCE_COUNT = _SUCCESSOR_COLUMN + 1
_SOURCE_WEIGHTS = np.array([0.5, 1.0, 0.5, 1.0, 1.0, 0.0, 0.5], np.float32)
_TOTAL_COLUMN = 2 * _SOURCE_COUNT  # Match weight plus the weighted sources, on a log scale.
_MATCH_WEIGHT_COLUMN = _TOTAL_COLUMN + 1
_MATCH_LENGTH_COLUMN = _TOTAL_COLUMN + 2
_IS_LONGEST_MATCH_COLUMN = _TOTAL_COLUMN + 3
_IS_SEEN_COLUMN = _TOTAL_COLUMN + 4
_IS_REPEAT_COLUMN = _TOTAL_COLUMN + 5
_FEATURE_COUNT = _TOTAL_COLUMN + 6
# Fitted by maximum likelihood to SmolLM2-1.7B-Instruct's completions of Spec-Bench tuning prompts.
# fmt: off
_PRIOR_WEIGHTS = np.array([
    [-0.3, -1.1, -0.9, -0.5, -0.3, -2.5, -0.3,
      0.4,  1.4,  0.9, -0.1,  0.0,  2.3, -0.1,  3.3,  0.2, 0.8, 0.3,  0.7, -1.4],
    [ 0.0, -0.4,  0.1, -0.1, -0.3, -1.0, -0.2,
     -0.5,  0.4,  0.4,  0.3,  0.0,  1.7, -0.4,  1.0, -0.2, 0.0, 0.2, -0.1,  0.3],
], np.float32)
# fmt: on


class LookupDrafter(Drafter):
    name = "lookup"
    weight_bytes = 0
    prior_weights = _PRIOR_WEIGHTS

    def __init__(self) -> None:
        # One table per cache owner: a shared one would leak other users' text through timing.
        self.tables: dict[str, np.ndarray] = defaultdict(
            lambda: np.zeros(_TABLE_SIZE, _ENTRY_DTYPE)
        )

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> "_LookupDrafterState":
        return _LookupDrafterState(self.tables[cache.owner], token_ids)

    def propose_trees(self, batch: Sequence[DraftState], budget: DraftBudget) -> bool:
        has_expanded = False
        for draft_state in batch:
            if draft_state.sampler.grammar:  # Its masks are computed in Python.
                has_expanded |= expand_all_nodes(self, [draft_state], budget)
            else:
                state = cast(_LookupDrafterState, draft_state.drafter_states[budget.drafter_index])
                has_expanded |= state.expand_tree(draft_state, budget)
        return has_expanded

    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]:
        proposals = []
        for request in requests:
            state = cast(_LookupDrafterState, request.state)
            proposals.append(state.propose_children(request.nodes, request.node_indices))
        return proposals

    def clear_caches(self, clear_learned_state: bool) -> None:
        if clear_learned_state:
            self.tables.clear()


class _LookupDrafterState(DrafterState):
    def __init__(self, table: np.ndarray, token_ids: list[int]) -> None:
        self._table = table
        self._token_ids = token_ids
        self._token_buffer = np.empty(0, np.int32)
        self._token_array = self._token_buffer  # The prefix that holds `token_ids`.
        self._seen_flags = np.zeros(_SEEN_FLAG_COUNT, bool)

    def expand_tree(self, draft_state: DraftState, budget: DraftBudget) -> bool:
        self._sync_token_array()
        old_node_count = draft_state.node_count
        draft_state.node_count = _expand_tree(
            self._table,
            self._token_array,
            self._seen_flags,
            draft_state.create_merge_context(budget.drafter_index),
            old_node_count,
            budget.min_free_score,
            draft_state.max_depth,
        )
        return draft_state.node_count > old_node_count

    def propose_children(self, nodes: np.ndarray, node_indices: np.ndarray) -> Proposal:
        self._sync_token_array()
        tokens, features = _propose_children(
            self._table, self._token_array, self._seen_flags, nodes, node_indices
        )
        return Proposal(tokens, features)

    def observe_verification(self, result: VerificationResult) -> None:
        self._sync_token_array()
        _update_table(
            self._table,
            self._token_array,
            result.nodes,
            result.verified_indices,
            result.tokens,
            result.probabilities,
        )

    def _sync_token_array(self) -> None:
        length = len(self._token_ids)
        if len(self._token_array) == length:
            return
        if len(self._token_buffer) < length:
            self._token_buffer = np.resize(self._token_array, 2 * length)
        for position in range(len(self._token_array), length):
            token = self._token_ids[position]
            self._token_buffer[position] = token
            self._seen_flags[token % _SEEN_FLAG_COUNT] = True
        self._token_array = self._token_buffer[:length]


@jit
def _expand_tree(
    table: np.ndarray,
    token_ids: np.ndarray,
    seen_flags: np.ndarray,
    context: MergeContext,
    node_count: int,
    min_score: float,
    max_depth: int,
) -> int:
    """`expand_all_nodes` in one native call. Returns the new node count."""
    nodes, _, _, _, drafter_info, _ = context
    drafter_mask = 1 << drafter_info[0]
    while True:
        node_indices, _ = select_best_nodes(
            nodes[:node_count], min_score, max_depth, drafter_mask, 0, MAX_REQUEST_NODES
        )
        if not len(node_indices):
            return node_count
        tokens, features = _propose_children(table, token_ids, seen_flags, nodes, node_indices)
        node_count = merge_proposal(context, node_count, node_indices, tokens, features)


@jit
def fill_context(token_ids: np.ndarray, nodes: np.ndarray, node: int, context: np.ndarray) -> None:
    """Fill `context` with the tokens that end at `node`, in reverse order, padded with -1."""
    position = len(token_ids) - 1
    for i in range(len(context)):
        if node > 0:
            context[i] = nodes[node]["token"]
            node = nodes[node]["parent"]
        else:
            context[i] = token_ids[position] if position >= 0 else -1
            position -= 1


@jit
def _hash_context(context: np.ndarray, context_mask: int) -> np.uint64:
    key = hash_splitmix64(np.uint64(context_mask + 1))
    for offset in range(4):
        if context_mask >> offset & 1:
            key = hash_splitmix64(key + np.uint64(context[offset] + 1))
    return key


@jit
def _update_table(
    table: np.ndarray,
    token_ids: np.ndarray,
    nodes: np.ndarray,
    verified_indices: np.ndarray,
    tokens: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Merge each row's top tokens into a moving average of probabilities per context."""
    context = np.empty(_MAX_MATCH_LENGTH, np.int32)
    # The most probable nodes are merged last, so that they have the largest weight.
    for row in range(len(verified_indices) - 1, -1, -1):
        fill_context(token_ids, nodes, verified_indices[row], context)
        for context_mask in _CONTEXT_MASKS:
            key = _hash_context(context, context_mask)
            entry = table[key % np.uint64(len(table))]
            entry_tokens = entry["tokens"]
            averages = entry["probabilities"]
            entry["update_count"] = entry["update_count"] + 1 if entry["key"] == key else 1
            entry["key"] = key
            update_rate = max(1 / entry["update_count"], 0.15 if context_mask else 0.01)
            for i in range(_TOKENS_PER_ENTRY):
                averages[i] *= 1 - update_rate
            for i in range(tokens.shape[1]):
                token = tokens[row, i]
                index = 0
                while index < _TOKENS_PER_ENTRY - 1 and entry_tokens[index] != token:
                    index += 1
                is_present = entry_tokens[index] == token
                average = update_rate * probabilities[row, i] + averages[index] * is_present
                if average > averages[index]:
                    insert_sorted(entry_tokens[: index + 1], averages[: index + 1], token, average)


@jit
def _propose_children(
    table: np.ndarray,
    token_ids: np.ndarray,
    seen_flags: np.ndarray,
    nodes: np.ndarray,
    node_indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.full((len(node_indices), _CANDIDATES_PER_NODE), -1, np.int32)
    # The extra candidate row absorbs writes for tokens that do not fit.
    features = np.zeros((len(node_indices), _CANDIDATES_PER_NODE + 1, _FEATURE_COUNT), np.float32)
    context = np.empty(_MAX_MATCH_LENGTH, np.int32)
    for row in range(len(node_indices)):
        candidates = tokens[row]
        fill_context(token_ids, nodes, node_indices[row], context)
        _add_match_candidates(token_ids, context, candidates, features[row])
        for column in range(len(_CONTEXT_MASKS) - 1, -1, -1):
            key = _hash_context(context, _CONTEXT_MASKS[column])
            _add_table_candidates(table, key, 1.0, candidates, features[row], column)
        _add_alternative_candidates(table, context, candidates, features[row])
        candidate_count = _find_or_insert(candidates, -1)
        for index in range(candidate_count):
            token_features = features[row, index]
            total = token_features[_MATCH_WEIGHT_COLUMN]
            for source in range(_SOURCE_COUNT):
                if token_features[source] > 0:
                    token_features[_SOURCE_COUNT + source] = _to_log_scale(token_features[source])
                    total += _SOURCE_WEIGHTS[source] * token_features[source]
            token_features[_TOTAL_COLUMN] = _to_log_scale(total)
            token_features[_IS_SEEN_COLUMN] = seen_flags[candidates[index] % _SEEN_FLAG_COUNT]
            token_features[_IS_REPEAT_COLUMN] = candidates[index] == context[0]
    return tokens, features


@jit
def _to_log_scale(probability: float) -> float:
    return math.log(1 + 100 * probability) / 4


@jit
def _add_table_candidates(
    table: np.ndarray,
    key: np.uint64,
    weight: float,
    candidates: np.ndarray,
    features: np.ndarray,
    column: int,
) -> None:
    entry = table[key % np.uint64(len(table))]
    for i in range(_TOKENS_PER_ENTRY):
        if entry["key"] == key and weight * entry["probabilities"][i] > 0.005:
            index = _find_or_insert(candidates, entry["tokens"][i])
            features[index, column] += weight * entry["probabilities"][i]


@jit
def _add_alternative_candidates(
    table: np.ndarray, context: np.ndarray, candidates: np.ndarray, features: np.ndarray
) -> None:
    """Add the alternatives to the last token, and their successors: either often comes next."""
    key = _hash_context(context[1:], 0b11)
    entry = table[key % np.uint64(len(table))]
    total = 1e-6
    if entry["key"] == key:
        _add_table_candidates(table, key, 1.0, candidates, features, _ALTERNATIVE_COLUMN)
        alternatives = entry["tokens"]
        probabilities = entry["probabilities"]
        for i in range(4):
            total += probabilities[i] * (alternatives[i] != context[0])
        for i in range(4):
            if alternatives[i] != context[0]:
                successor_key = _hash_context(alternatives[i:], 0b1)
                weight = probabilities[i] / total
                _add_table_candidates(
                    table, successor_key, weight, candidates, features, _SUCCESSOR_COLUMN
                )


@jit
def _add_match_candidates(
    token_ids: np.ndarray, context: np.ndarray, candidates: np.ndarray, features: np.ndarray
) -> None:
    """Add the token after each n-gram of `token_ids` that matches `context`, most recent first."""
    unigram_count = 0
    ngram_count = 0
    total_weight = 0.0
    longest_length = 0
    longest_index = 0
    for end in range(len(token_ids) - 2, -1, -1):
        if token_ids[end] != context[0]:
            continue
        length = 1
        while (
            length < _MAX_MATCH_LENGTH
            and length <= end
            and token_ids[end - length] == context[length]
        ):
            length += 1
        unigram_count += length == 1
        ngram_count += length > 1
        if length == 1 and unigram_count > _MAX_UNIGRAM_MATCHES:
            continue
        index = _find_or_insert(candidates, token_ids[end + 1])
        features[index, _MATCH_LENGTH_COLUMN] = max(
            features[index, _MATCH_LENGTH_COLUMN], math.log(length)
        )
        features[index, _MATCH_WEIGHT_COLUMN] += length * length
        total_weight += length * length
        if length > longest_length:
            longest_length = length
            longest_index = index
        if ngram_count == _MAX_NGRAM_MATCHES:
            break
    if longest_length:
        for index in range(_CANDIDATES_PER_NODE):
            features[index, _MATCH_WEIGHT_COLUMN] /= total_weight
        features[longest_index, _IS_LONGEST_MATCH_COLUMN] = longest_length > 1


@jit
def _find_or_insert(candidates: np.ndarray, token: int) -> int:
    """Return the index of `token`, inserting it if absent; `len(candidates)` if it does not fit."""
    index = 0
    while index < len(candidates) and candidates[index] >= 0 and candidates[index] != token:
        index += 1
    if index < len(candidates):
        candidates[index] = token
    return index
