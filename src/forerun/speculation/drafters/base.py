"""The drafter protocol. A drafter affects only speed, never the generated tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from forerun.kv_cache.sequence_cache import SequenceKVCache

if TYPE_CHECKING:
    from forerun.speculation.draft_state import DraftState
    from forerun.speculation.planner import DraftBudget

# A candidate in a tree. Node 0 is the root, the last committed token; parents precede children.
# Drafters read the first three fields. The others are internal to the speculator.
NODE_DTYPE = np.dtype(
    [
        ("token", np.int32),
        ("parent", np.int32),
        ("depth", np.int32),
        ("source", np.int32),  # Index of the drafter that proposed it first.
        ("expanded_mask", np.int32),  # One bit per drafter that has proposed children for it.
        ("last_child", np.int32),  # The most recently added child, or -1.
        ("previous_sibling", np.int32),  # The parent's previously added child, or -1.
        ("has_forced_child", np.int32),  # Whether a grammar allows only one next token.
        ("probability", np.float32),  # Probability of acceptance, given that of its parent.
        ("score", np.float32),  # Probability that the whole path to it is accepted.
        ("miss_probability", np.float32),  # Probability that `model_free_token` is wrong.
        ("model_free_token", np.int32),  # The model-free drafters' top next token, or -1.
        ("has_neural_children", np.int32),  # Whether a neural drafter has expanded it.
    ]
)


class VerificationResult(NamedTuple):
    """The target's predictions at the verified nodes of a tree."""

    nodes: np.ndarray  # NODE_DTYPE
    verified_indices: np.ndarray  # The node index of each row of the pass.
    tokens: np.ndarray  # [rows, k]: the target's most probable next tokens.
    probabilities: np.ndarray  # [rows, k]


class DrafterState:
    """A drafter's state for one sequence."""

    @property
    def nbytes(self) -> int:
        """The size of the drafter's own KV cache."""
        return 0

    @property
    def backlog(self) -> int:
        """The number of rows that the drafter must process before its next proposal."""
        return 0

    def observe_verification(self, result: VerificationResult) -> None:
        """Called after each target pass, before tokens are committed."""

    def release(self) -> None:
        """Called when the sequence has finished."""


class ProposalRequest(NamedTuple):
    state: DrafterState
    nodes: np.ndarray  # NODE_DTYPE. Append-only until the next tokens are committed.
    # The nodes to propose children for. A node's ancestors precede it, in this request or in an
    # earlier one.
    node_indices: np.ndarray
    allowed_tokens: np.ndarray | None = None  # bool [node_indices, vocabulary], with a grammar.


class Proposal(NamedTuple):
    # int32 [node_indices, k], padded with -1. A neural drafter lists its top token first.
    tokens: np.ndarray
    features: np.ndarray  # float32 [node_indices, k, features]


def compute_probability_features(probabilities: np.ndarray) -> np.ndarray:
    """Return a neural drafter's features: a constant, and the probability on two scales."""
    features = np.ones((*probabilities.shape, 3), np.float32)
    features[..., 1] = np.log1p(probabilities * 400) / 4
    features[..., 2] = probabilities
    return features


class Drafter(ABC):
    name: str
    # Bytes of weights read per call. Zero marks a model-free drafter, which expands every
    # high-scoring node; others run only when the planner expects a net gain.
    weight_bytes: int
    # [2, features]: initial weights from features to log-odds, updated online by the speculator.
    # Row 0 applies to nodes that no neural drafter has expanded, and row 1 to the others.
    prior_weights: np.ndarray
    supports_branching = True  # Whether it can draft trees, or only chains.
    builds_on_device = False  # Whether it is a `DeviceDrafter` whose logits stay on the device.

    @abstractmethod
    def create_state(self, token_ids: list[int], cache: SequenceKVCache) -> DrafterState:
        """`token_ids` is shared with the sequence, which appends committed tokens to it.

        `cache` is the target's KV cache. At each proposal it holds `token_ids[:-1]`.
        """

    @abstractmethod
    def propose_trees(self, batch: Sequence[DraftState], budget: DraftBudget) -> bool:
        """Add candidates to each sequence's pool, within `budget`. Returns whether it added any.

        Drafters take turns until no neural one adds any, so each can extend the others' nodes.
        """

    @abstractmethod
    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]:
        """The hook of `expansion`'s helpers, and of trees and chains of a configured shape."""

    @abstractmethod
    def clear_caches(self, clear_learned_state: bool) -> None:
        """Drop cached prefixes and, if `clear_learned_state`, the statistics learned so far."""
