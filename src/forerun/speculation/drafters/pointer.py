"""Drafting with a pointer head, whose equations are in `models/pointer.py`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from forerun.backends.base import MAX_ROWS
from forerun.jit import jit
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import split_into_passes
from forerun.models.pointer import (
    LONG_MATCH_LENGTHS,
    PATTERN_BIT_COUNT,
    PATTERN_COUNT,
    ROOT_STATE_GAIN,
    PointerHead,
)
from forerun.sampling.top_tokens import find_top_tokens
from forerun.speculation.drafters.base import DrafterState, Proposal, ProposalRequest
from forerun.speculation.drafters.lookup import fill_context
from forerun.speculation.drafters.neural import NeuralDrafter

_CANDIDATES_PER_NODE = 8
_MAX_POINTER_DISTANCE = 4096  # Positions; it bounds the cost of a node in a long context.
_MIN_RELATIVE_LOGIT = -12.0  # A class this far below the best one gets a probability of 0.
_MIN_PROBABILITY = 1e-12
_CONTEXT_ROWS_PER_NODE = 4  # The positions that cost as much to project as a node does to expand.


class PointerDrafter(NeuralDrafter):
    name = "pointer"
    is_recurrent = True
    prior_weights = np.array([[0, 0, 0, 0], [0.2, 3.0, 1.2, 0.2]], np.float32)

    def __init__(self, head: PointerHead) -> None:
        self.head = head
        self.weight_bytes = head.weights.step_bytes
        self._column_by_frequent_token = {
            token: column for column, token in enumerate(head.weights.token_map.tolist())
        }

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> "_PointerState":
        return _PointerState(self.head, token_ids, cache, self._column_by_frequent_token)

    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]:
        proposals = []
        for request, weights in zip(requests, self._compute_probabilities(requests), strict=True):
            column_tokens = cast(_PointerState, request.state).column_tokens
            if request.allowed_tokens is not None:
                weights *= request.allowed_tokens[:, column_tokens]
                weights /= weights.sum(1, keepdims=True) + _MIN_PROBABILITY
            proposals.append(Proposal(*_select_candidates(weights, column_tokens)))
        return proposals

    def compute_logits(
        self, requests: Sequence[ProposalRequest], full_vocabulary: bool
    ) -> list[np.ndarray]:
        results = []
        for request, weights in zip(requests, self._compute_probabilities(requests), strict=True):
            probabilities = np.zeros((len(weights), len(self.head.weights.token_table)), np.float32)
            probabilities[:, cast(_PointerState, request.state).column_tokens] = weights
            results.append(np.log(probabilities + _MIN_PROBABILITY))
        return results

    def clear_caches(self, clear_learned_state: bool) -> None:
        """The keys are projected from the target's cache, so no prefix is cached."""

    def _compute_probabilities(self, requests: Sequence[ProposalRequest]) -> list[np.ndarray]:
        """Return [nodes, columns] for each request. Its state has the token of each column."""
        results = []
        row_counts = [len(request.node_indices) for request in requests]
        for pass_slice in split_into_passes(row_counts, MAX_ROWS):
            batch = [(cast(_PointerState, x.state), x) for x in requests[pass_slice]]
            inputs = np.concatenate([state.create_inputs(request) for state, request in batch])
            logits, projections = self.head.run_step(inputs)
            first_row = 0
            for state, request in batch:
                rows = slice(first_row, first_row + len(request.node_indices))
                results.append(state.mix_distributions(request, logits[rows], projections[rows]))
                first_row = rows.stop
        return results


class _PointerState(DrafterState):
    def __init__(
        self,
        head: PointerHead,
        token_ids: list[int],
        target_cache: SequenceKVCache,
        column_by_frequent_token: Mapping[int, int],
    ) -> None:
        self._head = head
        self.token_ids = token_ids
        self._target_cache = target_cache
        self._position_count = 0  # Positions with a key. `_tokens` has one more valid entry.
        self._tokens = np.zeros(0, np.int32)
        # Probabilities have a column for each frequent token, and then for the context's others.
        self.column_tokens = head.weights.token_map.astype(np.int32)
        self._column_by_frequent_token = column_by_frequent_token
        self._column_by_rare_token: dict[int, int] = {}
        self._columns = np.zeros(0, np.int32)  # of each entry of `_tokens`
        self._keys = np.zeros((head.config.key_size, 0), np.float32)  # [key_size, capacity]
        # By node index, the state that its children start from. The root's parent is -1.
        self._next_states: dict[int, np.ndarray] = {}

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes

    @property
    def backlog(self) -> int:
        missing_count = len(self.token_ids) - 1 - self._position_count
        return min(missing_count, _MAX_POINTER_DISTANCE) // _CONTEXT_ROWS_PER_NODE

    def create_inputs(self, request: ProposalRequest) -> np.ndarray:
        if self._position_count < len(self.token_ids) - 1:
            self._project_new_positions()
        state_size = self._head.config.state_size
        table = self._head.weights.token_table
        nodes = request.nodes[request.node_indices].tolist()
        return np.array([self._next_states[x[1]] + table[x[0], :state_size] for x in nodes])

    def mix_distributions(
        self, request: ProposalRequest, logits: np.ndarray, projections: np.ndarray
    ) -> np.ndarray:
        """Store each node's next state, and return its probabilities by column."""
        root_state = self._next_states[-1]
        next_states = projections[:, -len(root_state) :] + ROOT_STATE_GAIN * root_state
        self._next_states.update(zip(request.node_indices.tolist(), next_states, strict=True))
        return _mix_distributions(
            np.ascontiguousarray(logits),
            np.ascontiguousarray(projections),
            self._columns,
            self._keys,
            self._tokens[: self._position_count + 1],
            request.nodes,
            request.node_indices.astype(np.int32, copy=False),
            len(self.column_tokens),
        )

    def _assign_columns(self, tokens: list[int]) -> list[int]:
        """Return each token's column, after adding one for each token that has none."""
        frequent = self._column_by_frequent_token
        rare = self._column_by_rare_token
        new_tokens = [x for x in dict.fromkeys(tokens) if x not in frequent and x not in rare]
        if new_tokens:
            rare.update(zip(new_tokens, itertools.count(len(self.column_tokens))))
            self.column_tokens = np.append(self.column_tokens, np.array(new_tokens, np.int32))
        return [frequent[token] if token in frequent else rare[token] for token in tokens]

    def _project_new_positions(self) -> None:
        end = len(self.token_ids) - 1
        if len(self._tokens) <= end:
            padding = 2 * end - len(self._tokens)
            self._tokens = np.pad(self._tokens, (0, padding))
            self._columns = np.pad(self._columns, (0, padding))
            self._keys = np.pad(self._keys, ((0, 0), (0, padding)))
        new_tokens = self.token_ids[self._position_count :]
        self._tokens[self._position_count : end + 1] = new_tokens
        self._columns[self._position_count : end + 1] = self._assign_columns(new_tokens)
        state_size = self._head.config.state_size
        for start in range(max(self._position_count, end - _MAX_POINTER_DISTANCE), end, MAX_ROWS):
            slots = slice(start, min(start + MAX_ROWS, end))
            rows = self._head.project_features(self._target_cache.hidden_states, slots)
            token_keys = self._head.weights.token_table[self._tokens[1:][slots], state_size:]
            self._keys[:, slots] = (rows[:, state_size:] + token_keys).T
        self._next_states = {-1: rows[-1, :state_size].copy()}
        self._position_count = end


@jit
def _mix_distributions(
    logits: np.ndarray,
    projections: np.ndarray,
    columns: np.ndarray,
    keys: np.ndarray,
    tokens: np.ndarray,
    nodes: np.ndarray,
    node_indices: np.ndarray,
    column_count: int,
) -> np.ndarray:
    """One softmax over each row's `logits` and position scores, summed by token."""
    probabilities = np.zeros((len(logits), column_count), np.float32)
    start = max(len(tokens) - 1 - _MAX_POINTER_DISTANCE, 0)
    context = np.empty(LONG_MATCH_LENGTHS[-1], np.int32)
    for row in range(len(logits)):
        fill_context(tokens, nodes, node_indices[row], context)
        scores = _score_positions(projections[row], keys, tokens, context, start)
        weights = np.concatenate((scores, logits[row]))
        max_logit = weights.max()
        total = 0.0
        for index in range(len(weights)):
            difference = weights[index] - max_logit
            weights[index] = np.exp(difference) if difference > _MIN_RELATIVE_LOGIT else 0.0
            total += weights[index]
        if not total > 0:  # Overflow in the head or in the target's hidden states gives NaN.
            continue
        scale = np.float32(1 / total)
        for index in range(len(scores)):
            probabilities[row, columns[start + index + 1]] += scale * weights[index]
        class_weights = weights[len(scores) : -1]
        for column in range(len(class_weights)):
            probabilities[row, column] += scale * class_weights[column]
    return probabilities


@jit
def _score_positions(
    projection: np.ndarray, keys: np.ndarray, tokens: np.ndarray, context: np.ndarray, start: int
) -> np.ndarray:
    """Score the positions from `start` that have a next token. `context` is in reverse order."""
    pattern_biases = projection[len(keys) : len(keys) + PATTERN_COUNT]
    scores = np.empty(len(tokens) - 1 - start, np.float32)
    for index in range(len(scores)):
        scores[index] = pattern_biases[classify_match(tokens, start + index, context)]
    for channel in range(len(keys)):
        query = projection[channel]
        channel_keys = keys[channel, start:]
        for index in range(len(scores)):
            scores[index] += query * channel_keys[index]
    return scores


@jit
def classify_match(tokens: np.ndarray, position: int, context: np.ndarray) -> int:
    pattern = 0
    for offset in range(min(PATTERN_BIT_COUNT, position + 1)):
        pattern |= (tokens[position - offset] == context[offset]) << offset
    if pattern == 2**PATTERN_BIT_COUNT - 1:
        length = PATTERN_BIT_COUNT
        while length < min(len(context), position + 1):
            if tokens[position - length] != context[length]:
                break
            length += 1
        for long_length in LONG_MATCH_LENGTHS:
            pattern += length >= long_length
    return pattern


@jit
def _select_candidates(
    probabilities: np.ndarray, column_tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.empty((len(probabilities), _CANDIDATES_PER_NODE), np.int32)
    features = np.empty((len(probabilities), _CANDIDATES_PER_NODE, 4), np.float32)
    values = np.empty(_CANDIDATES_PER_NODE, np.float32)
    for row in range(len(probabilities)):
        find_top_tokens(probabilities[row], tokens[row], values)
        for rank, probability in enumerate(values):
            tokens[row, rank] = column_tokens[tokens[row, rank]] if probability > 0 else -1
            features[row, rank, 0] = 1.0
            features[row, rank, 1] = math.log1p(400 * probability) / 4
            features[row, rank, 2] = probability
            features[row, rank, 3] = -math.log(1.02 - probability)
    return tokens, features
