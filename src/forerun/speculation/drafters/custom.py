"""Adapts a user's object with `propose_continuations` to the drafter protocol."""

import copy
import logging
import operator
from collections.abc import Sequence
from itertools import islice
from typing import Protocol, cast, runtime_checkable

import numpy as np

from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.sampling.settings import MAX_DEPTH
from forerun.speculation.draft_state import DraftState, trace_draft_tokens
from forerun.speculation.drafters.base import Drafter, DrafterState, Proposal, ProposalRequest
from forerun.speculation.expansion import expand_all_nodes
from forerun.speculation.planner import DraftBudget

_logger = logging.getLogger("forerun")
_MAX_CONTINUATIONS = 16


@runtime_checkable
class ContinuationProposer(Protocol):
    def propose_continuations(self, token_ids: Sequence[int]) -> Sequence[Sequence[int]]:
        """Return likely continuations of `token_ids`, most likely first."""


class CustomDrafter(Drafter):
    weight_bytes = 0
    # Features: a constant, whether it is a first child, and whether its parent is a draft token.
    prior_weights = np.array([[5.0, 1.5, 1.0], [2.0, 0.5, 0.5]], np.float32)

    def __init__(self, proposer: ContinuationProposer, vocabulary_size: int) -> None:
        if isinstance(proposer, type):
            raise TypeError(f"draft takes an instance of {proposer.__name__}, not the class")
        self.name = type(proposer).__name__
        self.vocabulary_size = vocabulary_size
        try:
            self.proposer = copy.deepcopy(proposer)
        except Exception as error:
            message = f"each sequence needs a copy of the drafter {self.name}, but deepcopy raised"
            raise TypeError(f"{message} {error!r}") from error

    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> "_CustomDrafterState":
        return _CustomDrafterState(self, token_ids)

    def propose_trees(self, batch: Sequence[DraftState], budget: DraftBudget) -> bool:
        return expand_all_nodes(self, batch, budget)

    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]:
        proposals = []
        for request in requests:
            children = cast(_CustomDrafterState, request.state).get_children()
            tokens = np.full((len(request.node_indices), _MAX_CONTINUATIONS), -1, np.int32)
            for row, node in enumerate(request.node_indices.tolist()):
                node_children = children.get(tuple(trace_draft_tokens(request.nodes, node)), {})
                tokens[row, : len(node_children)] = list(node_children)
            features = np.ones((*tokens.shape, 3), np.float32)
            features[:, 1:, 1] = 0
            features[request.node_indices == 0, :, 2] = 0
            proposals.append(Proposal(tokens, features))
        return proposals

    def clear_caches(self, clear_learned_state: bool) -> None:
        """Only the sequences' copies have state."""


class _CustomDrafterState(DrafterState):
    def __init__(self, drafter: CustomDrafter, token_ids: list[int]) -> None:
        self._drafter = drafter
        self._token_ids = token_ids
        self._proposer: ContinuationProposer | None = None
        self._has_failed = False
        self._proposed_length = 0
        self._children: dict[tuple[int, ...], dict[int, None]] = {}

    def get_children(self) -> dict[tuple[int, ...], dict[int, None]]:
        """Return the next tokens, best first, of each prefix of this step's continuations."""
        if self._proposed_length != len(self._token_ids):
            self._proposed_length = len(self._token_ids)
            self._children = {}
            for tokens in self._request_continuations():
                for depth, token in enumerate(tokens):
                    self._children.setdefault(tokens[:depth], {})[token] = None
        return self._children

    def _request_continuations(self) -> list[tuple[int, ...]]:
        """A drafter can't change the output, so its failure must not end the request."""
        if self._has_failed:
            return []
        try:
            if self._proposer is None:
                self._proposer = copy.deepcopy(self._drafter.proposer)
            continuations = self._proposer.propose_continuations(list(self._token_ids))
            return _parse_continuations(continuations, self._drafter.vocabulary_size)
        except Exception:
            self._has_failed = True
            message = "The drafter %s failed; this sequence continues without it"
            _logger.warning(message, self._drafter.name, exc_info=True)
            return []


def _parse_continuations(
    continuations: Sequence[Sequence[int]], vocabulary_size: int
) -> list[tuple[int, ...]]:
    try:
        parsed = [
            tuple(map(operator.index, islice(tokens, MAX_DEPTH)))
            for tokens in islice(continuations, _MAX_CONTINUATIONS)
        ]
    except TypeError as error:
        raise TypeError("propose_continuations must return a list of lists of token ids") from error
    for tokens in parsed:
        for token in tokens:
            if not 0 <= token < vocabulary_size:
                raise ValueError(f"token id {token} is outside the vocabulary of {vocabulary_size}")
    return parsed
