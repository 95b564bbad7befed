"""Base classes for drafters that compute logits."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from forerun.backends.base import DeviceRows, Logits
from forerun.backends.device_decoding import (
    DeviceTree,
    NoiseKeys,
    TreeDrafter,
    TreeSize,
    create_tree_drafter,
)
from forerun.backends.logits import Tensor
from forerun.sampling.top_tokens import apply_mask, find_best_tokens
from forerun.speculation.draft_state import DraftState
from forerun.speculation.drafters.base import (
    Drafter,
    Proposal,
    ProposalRequest,
    compute_probability_features,
)
from forerun.speculation.expansion import expand_planned_nodes
from forerun.speculation.planner import DraftBudget

# Frequent tokens have low ids, so a draft LM head may compute only this many logits.
COMMON_TOKEN_COUNT = 32768
_RECENT_TOKEN_COUNT = 64
_RARE_TOKEN_THRESHOLD = 5
_CANDIDATES_PER_NODE = 8


def has_rare_tokens(token_ids: Sequence[int]) -> bool:
    """Whether high ids are frequent among the recent tokens, as they are in some languages."""
    recent_tokens = token_ids[-_RECENT_TOKEN_COUNT:]
    return sum(token >= COMMON_TOKEN_COUNT for token in recent_tokens) >= _RARE_TOKEN_THRESHOLD


class NeuralDrafter(Drafter):
    is_recurrent = False  # Whether a node must be expanded in a later call than its parent.
    prior_weights = np.array([[0, 0, 0], [0.2, 3.0, 1.7]], np.float32)
    # Whether to normalize probabilities over the top k candidates only. For an accurate model this
    # is a close approximation, and it saves a softmax over the vocabulary.
    normalizes_over_top_k = False
    token_map: np.ndarray | None = None  # The token of each logit column, or -1 for no token.

    @abstractmethod
    def compute_logits(
        self, requests: Sequence[ProposalRequest], full_vocabulary: bool
    ) -> Sequence[Logits]:
        """Return logits at each requested node. Without `full_vocabulary`, rare ids may be cut."""

    def propose_trees(self, batch: Sequence[DraftState], budget: DraftBudget) -> bool:
        return expand_planned_nodes(self, batch, budget, self.is_recurrent)

    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]:
        batch_logits = self.compute_logits(requests, full_vocabulary=False)
        return [
            self.create_proposal(logits, request.allowed_tokens)
            for request, logits in zip(requests, batch_logits, strict=True)
        ]

    def create_proposal(self, logits: Logits, masks: np.ndarray | None = None) -> Proposal:
        """Return each row's top tokens among those that `masks` allows."""
        if masks is not None:
            if self.token_map is not None:
                masks = masks[:, self.token_map]
            rows = zip(np.asarray(logits), masks, strict=True)
            logits = np.stack([apply_mask(row, mask, -1e30) for row, mask in rows])
        tokens, probabilities = self._select_top_tokens(
            logits, _CANDIDATES_PER_NODE, exact=not self.normalizes_over_top_k
        )
        return Proposal(tokens, compute_probability_features(probabilities))

    def compute_top_tokens(
        self, requests: Sequence[ProposalRequest], count: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the top `count` next tokens at each requested node, and their probabilities."""
        batch_logits = self.compute_logits(requests, full_vocabulary=True)
        return [self._select_top_tokens(logits, count, exact=True) for logits in batch_logits]

    def compute_vocabulary_logits(self, requests: Sequence[ProposalRequest]) -> list[np.ndarray]:
        """Return logits indexed by token id, up to the highest id in the draft vocabulary."""
        batch_logits = list(map(np.asarray, self.compute_logits(requests, full_vocabulary=True)))
        if self.token_map is None:
            return batch_logits
        mapped_tokens = self.token_map[self.token_map >= 0]
        results = []
        for logits in batch_logits:
            expanded_logits = np.full((len(logits), mapped_tokens.max() + 1), -np.inf, np.float32)
            expanded_logits[:, mapped_tokens] = logits[:, : len(mapped_tokens)]
            results.append(expanded_logits)
        return results

    def _select_top_tokens(
        self, logits: Logits, count: int, exact: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        is_last_column_unmapped = self.token_map is not None and self.token_map[-1] < 0
        column_limit = -1 if is_last_column_unmapped else None
        columns, probabilities = find_best_tokens(logits, count, exact, column_limit)
        if self.token_map is not None:
            columns = np.where(columns < 0, columns, self.token_map[columns])
        return columns, probabilities


class DeviceDrafter(NeuralDrafter):
    """A neural drafter that can also expand draft tokens that exist only on the device."""

    @abstractmethod
    def compute_device_logits(
        self, requests: Sequence[ProposalRequest], rows: Sequence[DeviceRows], parents: Tensor
    ) -> Sequence[Logits]:
        """Return full-vocabulary logits for one level of each tree.

        `parents` holds row indices in the previous level.
        """

    def build_device_trees(
        self, requests: Sequence[ProposalRequest], size: TreeSize, noise_keys: NoiseKeys | None
    ) -> list[DeviceTree]:
        """Build one tree below the root of each request."""
        root_logits = self.compute_logits(requests, full_vocabulary=True)
        compute_level = partial(self.compute_device_logits, requests)
        return self._tree_drafter.draft_trees(root_logits, compute_level, size, noise_keys)

    @cached_property
    def _tree_drafter(self) -> TreeDrafter:
        return create_tree_drafter(self.token_map)


class NodeSlots:
    """Maps the nodes of the current tree to their slots in a drafter's KV cache."""

    def __init__(self) -> None:
        self._slot_by_node: dict[int, int] = {}

    def assign_slots(
        self, nodes: np.ndarray, node_indices: np.ndarray, first_slot: int, max_depth: int = 1 << 30
    ) -> tuple[list[int], list[int]]:
        """Assign consecutive slots from `first_slot`. Returns the tokens and their parent slots.

        The root's parent is the preceding slot. Nodes deeper than `max_depth` attach to the root.
        """
        tokens = []
        parent_slots = []
        for slot, node in enumerate(node_indices.tolist(), first_slot):
            token, parent, depth, *_ = nodes[node].item()
            tokens.append(token)
            if node:
                parent_slots.append(self._slot_by_node[parent if depth <= max_depth else 0])
            else:
                parent_slots.append(slot - 1)
            self._slot_by_node[node] = slot
        return tokens, parent_slots
