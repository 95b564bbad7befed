"""Per-sequence drafting state: the candidate pool and each drafter's state."""

from collections.abc import Sequence

import numpy as np

from forerun.backends.device_decoding import DeviceTree
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.sampling.rejection_sampling import DraftSample
from forerun.sampling.sampler import Sampler
from forerun.sampling.settings import MAX_DEPTH
from forerun.sampling.tree_shapes import MAX_NODES, parse_tree_shape
from forerun.speculation import candidates
from forerun.speculation.drafters.base import NODE_DTYPE, Drafter, Proposal, ProposalRequest
from forerun.speculation.tree import Tree

_DEFAULT_CHAIN_LENGTH = 4


class DraftState:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        drafter_infos: Sequence[candidates.DrafterInfo],
        weights: np.ndarray,
        token_ids: list[int],
        cache: SequenceKVCache,
        max_length: int,
        sampler: Sampler,
        uses_keyed_noise: bool,
    ) -> None:
        """`token_ids` is shared with the sequence, which appends to it up to `max_length` tokens.

        `uses_keyed_noise` means that tokens are sampled with the sampler's position-keyed noise,
        which drafters can reproduce. `weights` is shared with the speculator, and learned online.
        """
        settings = sampler.settings
        self.token_ids = token_ids
        self._cache = cache
        self._drafter_infos = drafter_infos
        self._weights = weights
        self.max_length = max_length
        self.sampler = sampler
        self.is_sampled = settings.temperature > 0
        self.temperature = float(settings.temperature) if uses_keyed_noise else 0.0
        self.uses_rejection_sampling = self.is_sampled and settings.acceptance == "ratio"
        # None if the sequence drafts trees instead of chains.
        self.chain_length = (
            _DEFAULT_CHAIN_LENGTH if settings.acceptance == "ratio" or settings.draft_k else None
        )
        if settings.draft_k is not None and settings.draft_k != "adaptive":
            self.chain_length = int(settings.draft_k)
        self.shape = parse_tree_shape(settings.tree)
        self.drafter_states = [drafter.create_state(token_ids, cache) for drafter in drafters]
        self._source_names = [*(drafter.name for drafter in drafters), "grammar"]

        capacity = candidates.MAX_CANDIDATES + MAX_NODES  # Reserves space for a device-built tree.
        self.nodes = np.empty(capacity, NODE_DTYPE)
        self.features = np.empty((capacity, weights.shape[1]), np.float32)
        self._top_tokens = np.empty((capacity, len(drafters)), np.int32)
        self._acceptance_counts = np.zeros((len(drafters), 2))
        self.node_count = 0
        self.committed_length = 0
        self.max_depth = 0
        self._grammar_masks: dict[int, np.ndarray] = {}  # Allowed next tokens, by node index.
        # Whether the pool's probabilities were computed from `features`.
        self.has_feature_probabilities = False
        self.chain_indices: list[int] = []  # The nodes of the chain, including the root.
        self.draft_samples: list[DraftSample] = []  # Set only with rejection sampling.
        # Its nodes are not in the pool until `receive_device_tree`.
        self.device_tree: DeviceTree | None = None
        self._device_node_indices: list[int] = []

    def reset_tree(self) -> None:
        if self.chain_length:
            self._adapt_chain_length()
        candidates.initialize_node(self.nodes, 0, self.token_ids[-1], -1, 0)
        self.node_count = 1
        self.committed_length = len(self.token_ids)
        self.chain_indices = [0]
        self.draft_samples = []
        self.has_feature_probabilities = True
        self.device_tree = None
        # The final token needs no draft token: it is sampled from the preceding row's logits.
        self.max_depth = min(
            self.max_length - self.committed_length - 1, self.chain_length or MAX_DEPTH, MAX_DEPTH
        )
        self._grammar_masks = {}
        if self.sampler.grammar and not (self.chain_length or self.shape):
            for token in self.sampler.grammar.compute_forced_tokens()[: self.max_depth]:
                self._add_forced_child(self.node_count - 1, token)

    def _adapt_chain_length(self) -> None:
        """With `draft_k="adaptive"`, lengthen a fully accepted chain and shorten any other."""
        is_adaptive = self.sampler.settings.draft_k == "adaptive"
        if is_adaptive and self.chain_length and len(self.chain_indices) > 1:
            draft_tokens = self.nodes["token"][self.chain_indices[1:]].tolist()
            start = self.committed_length
            if self.token_ids[start : start + len(draft_tokens)] == draft_tokens:
                self.chain_length = min(self.chain_length + 2, MAX_DEPTH)
            else:
                self.chain_length = max(self.chain_length - 1, 1)

    def create_proposal_request(
        self, drafter_index: int, node_indices: np.ndarray
    ) -> ProposalRequest:
        """With a grammar, this also adds the child of each node that allows only one token."""
        drafter_state = self.drafter_states[drafter_index]
        grammar = self.sampler.grammar
        if not grammar:
            return ProposalRequest(drafter_state, self.nodes, node_indices)
        for node in node_indices.tolist():
            if node not in self._grammar_masks:
                mask = grammar.compute_mask_after(trace_draft_tokens(self.nodes, node))
                self._grammar_masks[node] = mask
                if np.count_nonzero(mask) == 1 and self.nodes["last_child"][node] < 0:
                    self._add_forced_child(node, int(mask.argmax()))
        masks = np.stack([self._grammar_masks[node] for node in node_indices.tolist()])
        return ProposalRequest(drafter_state, self.nodes, node_indices, masks)

    def _add_forced_child(self, parent: int, token: int) -> None:
        if self.node_count < len(self.nodes):
            grammar_source = len(self._source_names) - 1
            candidates.initialize_node(self.nodes, self.node_count, token, parent, grammar_source)
            self.nodes["has_forced_child"][parent] = 1
            self.nodes["miss_probability"][parent] = 0
            self.features[self.node_count] = 0
            self.node_count += 1

    def select_best_nodes(
        self,
        min_score: float,
        depth_limit: int,
        excluded_mask: int,
        max_count: int,
        required_parent_mask: int = 0,
    ) -> tuple[np.ndarray, ...]:
        pool = self.nodes[: self.node_count]
        return candidates.select_best_nodes(
            pool, min_score, depth_limit, excluded_mask, required_parent_mask, max_count
        )

    def create_merge_context(self, drafter_index: int) -> candidates.MergeContext:
        return (
            self.nodes,
            self.features,
            self._top_tokens,
            self._weights,
            self._drafter_infos[drafter_index],
            (self.sampler.seed, self.committed_length, self.temperature),
        )

    def merge_proposal(
        self, drafter_index: int, request: ProposalRequest, proposal: Proposal
    ) -> None:
        tokens, features = proposal
        if request.allowed_tokens is not None:
            is_allowed = np.take_along_axis(request.allowed_tokens, tokens, 1)
            tokens = np.where(is_allowed, tokens, np.int32(-1))
        context = self.create_merge_context(drafter_index)
        self.node_count = candidates.merge_proposal(
            context, self.node_count, request.node_indices, tokens, features
        )

    def update_weights(self) -> list[list[float]]:
        """Learn from the tokens committed since drafting. Returns each drafter's (hits, trials)."""
        if not self.has_feature_probabilities:
            return []
        committed_tokens = np.array(self.token_ids[self.committed_length :], np.int32)
        candidates.update_weights(
            self.nodes,
            self.features,
            self._top_tokens,
            self._weights,
            committed_tokens,
            self._acceptance_counts,
        )
        return list(self._acceptance_counts.tolist())

    def add_children(
        self, node_indices: np.ndarray, tokens: np.ndarray, probabilities: np.ndarray
    ) -> None:
        self.node_count = candidates.add_children(
            self.nodes, self.node_count, node_indices, tokens, probabilities
        )
        self.has_feature_probabilities = False

    def compute_coverage(self, min_score: float, max_depth: int) -> np.ndarray:
        """For depths 1 to `max_depth`, the probability of accepting a node above `min_score`."""
        pool = self.nodes[: self.node_count]
        scores = pool["score"] * (pool["score"] > min_score)
        return np.bincount(pool["depth"], scores, max_depth + 1)[1 : max_depth + 1]

    def receive_device_tree(self, tree: Tree, source: int) -> Tree:
        """Add the verified device-built nodes to the pool, and return `tree` extended with them."""
        assert self.device_tree and tree.node_indices is not None
        host_indices = tree.node_indices.tolist()
        device_indices = [0]
        for token, device_parent in self.device_tree.host_nodes.numpy().tolist():
            parent = device_indices[device_parent]
            index = candidates.find_child(self.nodes, parent, token)
            if index < 0:
                index = self.node_count
                candidates.initialize_node(self.nodes, index, token, parent, source)
                self.features[index] = 0
                self.node_count += 1
            elif index not in host_indices:
                self.nodes["source"][index] = source
            device_indices.append(index)
        self._device_node_indices = device_indices
        merged_tree = self.build_tree(np.array(host_indices + device_indices[1:], np.int32))
        merged_tree = merged_tree._replace(device_rows=None)
        sequence_input = merged_tree.to_sequence_input(self._cache, self.token_ids)
        self._cache.set_draft_tokens(sequence_input.tokens, sequence_input.parents)
        return merged_tree

    def count_accepted_levels(self) -> int:
        """Return how many levels of the device-built tree the committed tokens match."""
        node = 0
        for count, token in enumerate(self.token_ids[self.committed_length :]):
            node = candidates.find_child(self.nodes, node, token)
            if node not in self._device_node_indices:
                return count
        return len(self.token_ids) - self.committed_length

    def build_tree(self, node_indices: np.ndarray) -> Tree:
        """`node_indices` must include every ancestor, parents before children.

        A duplicated node yields identical rows, and the first of them gets all its children.
        """
        device_rows = self.device_tree.rows if self.device_tree else None
        if len(node_indices) == 1:
            return Tree(self.token_ids[-1:], [-1], [""], node_indices, (), device_rows)
        row_by_node: dict[int, int] = {}
        for row, node in enumerate(node_indices.tolist()):
            row_by_node.setdefault(node, row)
        tokens, parents, _, sources, *_ = zip(*self.nodes[node_indices].tolist(), strict=True)
        parent_rows = [row_by_node.get(parent, -1) for parent in parents]
        source_names = [self._source_names[source] for source in sources]
        return Tree(
            list(tokens), parent_rows, source_names, node_indices, self.draft_samples, device_rows
        )

    def extend_chain_greedily(self) -> bool:
        """Append the most probable child of the chain's last node. Returns False if it has none."""
        child = candidates.find_best_child(self.nodes, self.chain_indices[-1])
        if child >= 0:
            self.chain_indices.append(child)
        return child >= 0

    def extend_chain_by_sampling(self, logits: np.ndarray, source: int) -> bool:
        """Append a token sampled from a drafter's `logits`. Returns False if none is allowed."""
        draft_tokens = [sample.token for sample in self.draft_samples]
        sample = self.sampler.sample_draft_token(logits, self.token_ids + draft_tokens)
        if sample:
            parent = self.chain_indices[-1]
            candidates.initialize_node(self.nodes, self.node_count, sample.token, parent, source)
            self.chain_indices.append(self.node_count)
            self.draft_samples.append(sample)
            self.node_count += 1
            self.has_feature_probabilities = False
        return sample is not None

    def release(self) -> None:
        for drafter_state in self.drafter_states:
            drafter_state.release()


def trace_draft_tokens(nodes: np.ndarray, node: int) -> list[int]:
    """Return the tokens on the path from the root (exclusive) to `node` (inclusive)."""
    tokens = []
    while node:
        token, node, *_ = nodes[node].item()
        tokens.append(token)
    return tokens[::-1]
