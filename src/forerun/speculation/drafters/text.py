"""Drafting with a model that has another tokenizer, by way of the text.

The draft model keeps a tree of its own tokens. Each node of the target's tree maps to the path that
encodes the same text. The draft model's predictions near that path are continuations in bytes, and
the first target token of each is a candidate.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import CausalModel
from forerun.sampling.settings import MAX_DEPTH
from forerun.sampling.top_tokens import find_best_tokens
from forerun.speculation.draft_state import DraftState, trace_draft_tokens
from forerun.speculation.drafters.base import (
    NODE_DTYPE,
    Drafter,
    DrafterState,
    Proposal,
    ProposalRequest,
    compute_probability_features,
)
from forerun.speculation.drafters.draft_model import ModelDrafter
from forerun.speculation.drafters.text_codec import PromptTranslator, TextCodec
from forerun.speculation.expansion import expand_planned_nodes
from forerun.speculation.planner import DraftBudget

_PREDICTIONS_PER_ROW = 8
_CANDIDATES_PER_NODE = 8
_MAX_ROWS_PER_PASS = 128  # Of one sequence. A target token can take many draft tokens.
# Later text may change the encoding of this many last draft tokens: at least one character.
_MAX_TAIL_LENGTH = 4
# The weight of a continuation that the target would have merged into the node's own token.
_MERGED_WEIGHT = 0.02
_MIN_REVISED_PROBABILITY = 0.05  # of such continuations, for the node's parent to be revised
_ROW_DTYPE = np.dtype(NODE_DTYPE.descr[:3])

type _Path = tuple[int, ...]  # Draft tokens after the draft model's root.


class _Prediction(NamedTuple):
    token: int
    text: bytes
    probability: float


class TextDrafter(Drafter):
    name = "model"
    prior_weights = ModelDrafter.prior_weights

    def __init__(
        self,
        model: CausalModel,
        target: CausalModel,
        target_codec: TextCodec,
        draft_codec: TextCodec,
    ) -> None:
        self.model_drafter = ModelDrafter(model, target, shares_ids=False)
        self.weight_bytes = model.nbytes
        self.target_vocabulary_size = target.vocabulary_size
        self.target_codec = target_codec
        self.draft_codec = draft_codec
        self.prompt_translator = PromptTranslator(target_codec, draft_codec)

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> _TextDrafterState:
        return _TextDrafterState(self, token_ids, cache)

    def propose_trees(self, batch: Sequence[DraftState], budget: DraftBudget) -> bool:
        """A pass may show that "2" is followed by "0", and so that its parent should have "20"."""
        if not expand_planned_nodes(self, batch, budget, is_recurrent=False):
            return False
        for draft_state in batch:
            state = cast(_TextDrafterState, draft_state.drafter_states[budget.drafter_index])
            if state.outdated_nodes:
                node_indices = np.array(sorted(state.outdated_nodes), np.int32)
                request = draft_state.create_proposal_request(budget.drafter_index, node_indices)
                proposal = state.create_proposal(request.nodes, node_indices)
                draft_state.merge_proposal(budget.drafter_index, request, proposal)
                state.outdated_nodes.clear()
        return True

    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]:
        states = [cast(_TextDrafterState, request.state) for request in requests]
        model_requests = {
            state: model_request
            for state, request in zip(states, requests, strict=True)
            if (model_request := state.add_rows(request.nodes, request.node_indices))
        }
        if model_requests:
            batch_logits = self.model_drafter.compute_logits([*model_requests.values()], False)
            for state, logits in zip(model_requests, batch_logits, strict=True):
                state.store_predictions(*find_best_tokens(logits, _PREDICTIONS_PER_ROW, False))
        return [
            state.create_proposal(request.nodes, request.node_indices)
            for state, request in zip(states, requests, strict=True)
        ]

    def clear_caches(self, clear_learned_state: bool) -> None:
        self.model_drafter.clear_caches(clear_learned_state)


class _TextDrafterState(DrafterState):
    """The committed text is `_stable_ids` and then `_tail`. The last stable id is the root."""

    def __init__(self, drafter: TextDrafter, token_ids: list[int], cache: SequenceKVCache) -> None:
        self._target_codec = drafter.target_codec
        self._draft_codec = drafter.draft_codec
        self._target_vocabulary_size = drafter.target_vocabulary_size
        self._token_ids = token_ids
        self._synced_length = len(token_ids)
        self._stable_ids: list[int] = []
        self._tail = b""
        prompt = self._target_codec.decode_tokens(token_ids)
        self._append_text(drafter.prompt_translator.translate_prompt(prompt))
        self._model_state = drafter.model_drafter.create_state(self._stable_ids, cache)
        # One cache per sequence: a shared one would leak other users' text through timing.
        self._encode_for_target = functools.lru_cache(4096)(self._target_codec.encode_text)
        self._reset_tree()

    @property
    def nbytes(self) -> int:
        return self._model_state.nbytes

    @property
    def backlog(self) -> int:
        self._sync_text()
        return self._model_state.backlog

    def add_rows(self, nodes: np.ndarray, node_indices: np.ndarray) -> ProposalRequest | None:
        """Return the draft model's request for the rows that the nodes' paths lack, if any."""
        if node_indices[0] == 0:
            self._sync_text()
            self._reset_tree()
        first_row = len(self._predictions)
        for node in node_indices.tolist():
            text = self._tail + self._target_codec.decode_tokens(trace_draft_tokens(nodes, node))
            path = self._path_by_node[node] = self._encode_path(text)
            if len(path) > min(MAX_DEPTH, first_row + _MAX_ROWS_PER_PASS - len(self._rows)):
                continue
            for depth in range(1, len(path) + 1):
                if path[:depth] not in self._row_by_path:
                    parent_row = self._row_by_path[path[: depth - 1]]
                    self._row_by_path[path[:depth]] = len(self._rows)
                    self._rows.append((path[depth - 1], parent_row, depth))
        if len(self._rows) == first_row:
            return None
        row_indices = np.arange(first_row, len(self._rows))
        return ProposalRequest(self._model_state, np.array(self._rows, _ROW_DTYPE), row_indices)

    def store_predictions(self, tokens: np.ndarray, probabilities: np.ndarray) -> None:
        """Store the top tokens, [rows, k], of the rows that `add_rows` last returned."""
        for row in zip(tokens.tolist(), probabilities.tolist(), strict=True):
            self._predictions.append(
                [
                    _Prediction(token, self._draft_codec.decode_token(token), probability)
                    for token, probability in zip(*row, strict=True)
                    if probability > 0
                ]
            )

    def create_proposal(self, nodes: np.ndarray, node_indices: np.ndarray) -> Proposal:
        rankings = [self._rank_children(nodes, node) for node in node_indices.tolist()]
        shape = len(rankings), max(1, *map(len, rankings))
        tokens = np.full(shape, -1, np.int32)
        probabilities = np.zeros(shape, np.float32)
        for row, ranking in enumerate(rankings):
            tokens[row, : len(ranking)] = list(ranking)
            probabilities[row, : len(ranking)] = list(ranking.values())
        return Proposal(tokens, compute_probability_features(probabilities))

    def release(self) -> None:
        self._sync_text()
        self._model_state.release()

    def _reset_tree(self) -> None:
        self._rows = [(self._stable_ids[-1], -1, 0)]  # of `_ROW_DTYPE`
        self._row_by_path: dict[_Path, int] = {(): 0}
        self._predictions: list[list[_Prediction]] = []  # by row
        self._path_by_node: dict[int, _Path] = {}
        self._children_by_node: dict[int, list[int]] = {}  # the tokens proposed so far
        self.outdated_nodes: set[int] = set()

    def _sync_text(self) -> None:
        if new_tokens := self._token_ids[self._synced_length :]:
            self._append_text(self._target_codec.decode_tokens(new_tokens))
            self._synced_length = len(self._token_ids)

    def _append_text(self, text: bytes) -> None:
        token_ids = self._draft_codec.encode_text(self._tail + text)
        if not self._stable_ids:  # The root must exist, even if the prompt has no text.
            self._stable_ids.append(token_ids.pop(0) if token_ids else 0)
        pieces = list(map(self._draft_codec.decode_token, token_ids[-_MAX_TAIL_LENGTH:]))
        pieces = pieces[_find_tail_start(pieces) :]
        self._stable_ids += token_ids[: len(token_ids) - len(pieces)]
        self._tail = b"".join(pieces)

    def _encode_path(self, text: bytes) -> _Path:
        """Some tokenizers merge newlines only at the end of a text, so a letter is appended."""
        if text.endswith(b"\n"):
            return tuple(self._draft_codec.encode_text(text + b"a")[:-1])
        return tuple(self._draft_codec.encode_text(text))

    def _rank_children(self, nodes: np.ndarray, node: int) -> dict[int, float]:
        """Return the probabilities of the best next target tokens and of earlier proposals."""
        token, parent, *_ = nodes[node].item()
        token_text = self._target_codec.decode_token(token)
        continuations = self._list_continuations(self._path_by_node[node])
        weights: dict[int, float] = defaultdict(float)
        merged_weight = 0.0
        for text, weight in continuations.items():
            next_tokens = self._encode_for_target(text)
            # A tokenizer may have added tokens that its model lacks.
            if not next_tokens or next_tokens[0] >= self._target_vocabulary_size:
                continue
            is_merged = not _is_word_boundary(token_text, text) and (
                self._encode_for_target(token_text + text)[:1] != [token]
            )
            weights[next_tokens[0]] += weight * (_MERGED_WEIGHT if is_merged else 1)
            merged_weight += weight * is_merged
        is_merge_likely = merged_weight > _MIN_REVISED_PROBABILITY * sum(continuations.values())
        if is_merge_likely and parent in self._path_by_node:
            self.outdated_nodes.add(parent)
        total = sum(weights.values()) or 1.0
        children = sorted(weights, key=weights.__getitem__, reverse=True)[:_CANDIDATES_PER_NODE]
        ranking = {x: weights[x] / total for x in children + self._children_by_node.get(node, [])}
        self._children_by_node[node] = list(ranking)
        return ranking

    def _list_continuations(self, path: _Path) -> dict[bytes, float]:
        """Return likely texts after that of `path`, with unnormalized probabilities.

        The text may end inside a longer token that a prefix of `path` predicts (token healing).
        """
        continuations: dict[bytes, float] = defaultdict(float)
        if path not in self._row_by_path:
            return continuations
        self._collect_continuations(path, b"", 1.0, continuations)
        path_probability = 1.0  # of `path[depth:]`
        for depth in reversed(range(len(path))[-_MAX_TAIL_LENGTH:]):
            predictions = self._predictions[self._row_by_path[path[:depth]]]
            probabilities = {token: probability for token, _, probability in predictions}
            unlisted_probability = max(min(probabilities.values(), default=0) / 2, 1e-6)
            path_probability *= probabilities.get(path[depth], unlisted_probability)
            suffix = self._draft_codec.decode_tokens(path[depth:])
            for token, text, probability in predictions:
                if len(text) > len(suffix) and text.startswith(suffix):
                    weight = probability / path_probability
                    remainder = text[len(suffix) :]
                    longer_path = (*path[:depth], token)
                    self._collect_continuations(longer_path, remainder, weight, continuations)
        return continuations

    def _collect_continuations(
        self, path: _Path, text: bytes, weight: float, continuations: dict[bytes, float]
    ) -> None:
        """Extend `text`, which ends where `path` does, until its first target token is decided."""
        row = self._row_by_path.get(path)
        if row is None or len(self._encode_for_target(text)) > 1:
            continuations[text] += weight
            return
        for token, next_text, probability in self._predictions[row]:
            if _is_word_boundary(text, next_text):
                continuations[text] += weight * probability
            else:
                self._collect_continuations(
                    (*path, token), text + next_text, weight * probability, continuations
                )


def _is_word_boundary(left: bytes, right: bytes) -> bool:
    """Whether a space follows other text. Few tokenizers have a token that spans that."""
    return right.startswith(b" ") and bool(left[-1:].strip())


def _find_tail_start(pieces: list[bytes]) -> int:
    """Return the index of the last piece that starts whitespace, or else a character."""
    for index in reversed(range(1, len(pieces))):
        if pieces[index][:1].isspace() and not pieces[index - 1][-1:].isspace():
            return index
    is_continuation = (b"\x80" <= piece[:1] < b"\xc0" for piece in pieces)
    return next((index for index, flag in enumerate(is_continuation) if not flag), 0)
