"""Builds each step's draft trees by best-first search over all drafters, as the planner directs.

In this module, `state` and `states` are `DraftState` objects, one per sequence.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from forerun.backends.base import Logits
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.sampling.sampler import Sampler
from forerun.sampling.settings import MAX_DEPTH
from forerun.sampling.top_tokens import find_best_tokens
from forerun.sampling.tree_shapes import MAX_RANKS
from forerun.speculation import candidates
from forerun.speculation.device_tree_builder import DeviceTreeBuilder
from forerun.speculation.draft_state import DraftState
from forerun.speculation.drafters.base import Drafter, ProposalRequest, VerificationResult
from forerun.speculation.drafters.neural import DeviceDrafter, NeuralDrafter
from forerun.speculation.expansion import expand_nodes, merge_rankings
from forerun.speculation.fixed_tree_builder import FixedTreeBuilder
from forerun.speculation.planner import DraftBudget, Planner
from forerun.speculation.tree import Tree

_MAX_TREE_NODES = 64
RECYCLED_TOKEN_COUNT = 8  # The target's top tokens per verified node that drafters observe.
# Prior weights of the shared features, without and with a neural drafter's features.
_SHARED_PRIOR_WEIGHTS = np.array([[-5.0, 1.0], [-4.3, 1.3]], np.float32)


class Speculator:
    def __init__(
        self, drafters: Sequence[Drafter], planner: Planner, target_supports_trees: bool = True
    ) -> None:
        """If `target_supports_trees` is False, only chains are proposed."""
        self.drafters = drafters
        self.planner = planner
        self.supports_branching = target_supports_trees and all(
            drafter.supports_branching for drafter in drafters
        )
        feature_counts = [
            candidates.SHARED_FEATURE_COUNT,
            *(drafter.prior_weights.shape[1] for drafter in drafters),
        ]
        first_columns = np.cumsum(feature_counts).tolist()
        self._drafter_infos = [
            (index, first_columns[index], drafter.weight_bytes > 0, self.supports_branching)
            for index, drafter in enumerate(drafters)
        ]
        self._budgets = [
            DraftBudget(planner, index, drafter.weight_bytes)
            for index, drafter in enumerate(drafters)
        ]
        pairs = list(zip(drafters, self._budgets, strict=True))
        self._model_free = [pair for pair in pairs if not pair[0].weight_bytes]
        self._neural = [pair for pair in pairs if pair[0].weight_bytes]
        # [greedy or sampled, without or with a neural drafter, features]
        self._weights = np.empty((2, 2, sum(feature_counts)), np.float32)
        self.clear_caches(clear_learned_state=True)

    def clear_caches(self, clear_learned_state: bool) -> None:
        for drafter in self.drafters:
            drafter.clear_caches(clear_learned_state)
        if clear_learned_state:
            # Neural drafters' features are strongly correlated, so their priors are averaged.
            priors = [
                drafter.prior_weights / (len(self._neural) if drafter.weight_bytes else 1)
                for drafter in self.drafters
            ]
            self._weights[:] = np.concatenate([_SHARED_PRIOR_WEIGHTS, *priors], axis=1)
            for budget in self._budgets:
                budget.reset_estimates()
            self.planner.reset_estimates()
            self._device_builder = self._create_device_builder()

    def _create_device_builder(self) -> DeviceTreeBuilder | None:
        """Requires a single neural drafter: the candidates of several are merged on the host."""
        if len(self._neural) != 1 or not self._neural[0][0].builds_on_device:
            return None
        drafter, budget = self._neural[0]
        return DeviceTreeBuilder(
            cast(DeviceDrafter, drafter), budget.drafter_index, budget.cost_model
        )

    def create_state(
        self,
        token_ids: list[int],
        cache: SequenceKVCache,
        max_length: int,
        sampler: Sampler,
        uses_keyed_noise: bool = True,
    ) -> DraftState:
        weights = self._weights[int(sampler.settings.temperature > 0)]
        return DraftState(
            self.drafters,
            self._drafter_infos,
            weights,
            token_ids,
            cache,
            max_length,
            sampler,
            uses_keyed_noise,
        )

    def propose_drafts(
        self,
        states: Sequence[DraftState],
        base_row_count: int,
        rows_per_token: int = 1,
        allow_device_trees: bool = False,
    ) -> list[Tree]:
        """Return one tree per sequence.

        The target pass has `base_row_count` rows without draft tokens, and `rows_per_token` more
        for each. With `allow_device_trees`, a tree may have device-built rows.
        """
        device_builder = self._device_builder if allow_device_trees else None
        for state in states:
            self._update_estimates(state)
            state.reset_tree()
        selected_nodes: dict[DraftState, np.ndarray] = {}
        if configured_states := [state for state in states if state.chain_length or state.shape]:
            selected_nodes = self._build_configured_trees(configured_states, device_builder)

        planned_states = [state for state in states if state not in selected_nodes]
        if planned_states:
            row_count = base_row_count
            for state, node_indices in selected_nodes.items():
                row_count += rows_per_token * (len(node_indices) - 1)
                if state.device_tree:
                    row_count += len(state.device_tree.host_nodes)
            self.planner.begin_step(len(planned_states), row_count, rows_per_token)
            # Grammar masks need the draft tokens on the host.
            if device_builder and any(state.sampler.grammar for state in planned_states):
                device_builder = None
            planned_nodes = self._plan_trees(planned_states, device_builder)
            selected_nodes |= zip(planned_states, planned_nodes, strict=True)
        return [state.build_tree(selected_nodes[state]) for state in states]

    def _build_configured_trees(
        self, states: list[DraftState], device_builder: DeviceTreeBuilder | None
    ) -> dict[DraftState, np.ndarray]:
        """Build the chains and the trees whose shape the settings specify."""
        selected_nodes = self._build_chains([state for state in states if state.chain_length])
        if device_builder and len(self.drafters) == 1:
            device_builder.build_fixed_trees(states)
            for state in states:
                if state.device_tree:
                    selected_nodes[state] = np.zeros(1, np.int32)
        fixed_states = [state for state in states if state not in selected_nodes]
        return selected_nodes | self._build_fixed_trees(fixed_states)

    def _build_fixed_trees(self, states: list[DraftState]) -> dict[DraftState, np.ndarray]:
        """Build trees of a configured shape. A sole neural drafter ranks by its probabilities."""
        sole_drafter = self.drafters[0] if len(self.drafters) == 1 else None
        builders = [FixedTreeBuilder(state) for state in states]
        while True:
            active_builders = [builder for builder in builders if len(builder.frontier)]
            if not active_builders:
                return {builder.draft_state: builder.select_nodes() for builder in builders}
            active_states = [builder.draft_state for builder in active_builders]
            frontiers = [builder.frontier for builder in active_builders]
            if isinstance(sole_drafter, NeuralDrafter):
                requests = [
                    ProposalRequest(state.drafter_states[0], state.nodes, frontier)
                    for state, frontier in zip(active_states, frontiers, strict=True)
                ]
                results = sole_drafter.compute_top_tokens(requests, MAX_RANKS)
                for builder, (tokens, probabilities) in zip(active_builders, results, strict=True):
                    builder.draft_state.add_children(builder.frontier, tokens, probabilities)
            else:
                for drafter_index, drafter in enumerate(self.drafters):
                    expand_nodes(drafter, drafter_index, active_states, frontiers)
            for builder in active_builders:
                builder.add_level()

    def _build_chains(self, states: list[DraftState]) -> dict[DraftState, np.ndarray]:
        active_states = states
        while True:
            active_states = [
                state for state in active_states if len(state.chain_indices) <= state.max_depth
            ]
            if not active_states:
                return {state: np.array(state.chain_indices, np.int32) for state in states}
            active_states = self._extend_chains(active_states)

    def _extend_chains(self, states: list[DraftState]) -> list[DraftState]:
        """Append one draft token to each chain. Returns the states whose chain was extended."""
        extended_states = []
        neural_drafters = [
            (index, drafter)
            for index, drafter in enumerate(self.drafters)
            if isinstance(drafter, NeuralDrafter)
        ]
        # Without a draft distribution, rejection sampling is equivalent to token matching.
        sampled_states = [
            state for state in states if state.uses_rejection_sampling and neural_drafters
        ]
        if sampled_states:
            drafter_index, drafter = neural_drafters[0]
            requests = [
                ProposalRequest(
                    state.drafter_states[drafter_index],
                    state.nodes,
                    np.array(state.chain_indices[-1:]),
                )
                for state in sampled_states
            ]
            batch_logits = drafter.compute_vocabulary_logits(requests)
            for state, logits in zip(sampled_states, batch_logits, strict=True):
                if state.extend_chain_by_sampling(logits[0], drafter_index):
                    extended_states.append(state)

        greedy_states = [state for state in states if state not in sampled_states]
        last_nodes = [np.array(state.chain_indices[-1:], np.int32) for state in greedy_states]
        for drafter_index, node_drafter in enumerate(self.drafters):
            expand_nodes(node_drafter, drafter_index, greedy_states, last_nodes)
        for state in greedy_states:
            if state.extend_chain_greedily():
                extended_states.append(state)
        return extended_states

    def _plan_trees(
        self, states: Sequence[DraftState], device_builder: DeviceTreeBuilder | None
    ) -> list[np.ndarray]:
        """Return the indices of the nodes to verify from each sequence's pool."""
        _propose_trees(self._model_free, states)
        device_plan = None
        if device_builder:
            device_plan = device_builder.plan_trees(states, self.planner)
        else:
            while _propose_trees(self._neural, states):
                _propose_trees(self._model_free, states)

        # A candidate somewhat below `min_score` can still fill a row that adds no latency.
        min_score = self.planner.min_score / 4
        rankings = [
            state.select_best_nodes(min_score, MAX_DEPTH + 1, 0, _MAX_TREE_NODES)
            for state in states
        ]
        score_lists = [scores[1:] for _, scores in rankings]
        if len(states) == 1 and not device_plan:
            return [rankings[0][0][: 1 + self.planner.choose_verification_count(score_lists[0])]]
        if device_plan:
            score_lists.append(device_plan.scores)
        order, list_indices = merge_rankings(score_lists)
        total_count = self.planner.choose_verification_count(np.concatenate(score_lists)[order])
        counts = np.bincount(list_indices[:total_count], minlength=len(score_lists)).tolist()
        if device_builder and device_plan:
            device_builder.build_planned_trees(device_plan, counts.pop())
        return [nodes[: 1 + count] for (nodes, _), count in zip(rankings, counts, strict=True)]

    def observe_verification(self, state: DraftState, tree: Tree, logits: Logits) -> Tree:
        """Report the target's logits for `tree` to the drafters, before tokens are committed.

        Returns `tree`, extended with the rows that the device built.
        """
        if self._device_builder and tree.device_rows:
            tree = state.receive_device_tree(tree, self._device_builder.drafter_index)
        assert tree.node_indices is not None
        tokens, probabilities = find_best_tokens(logits, RECYCLED_TOKEN_COUNT, exact=False)
        result = VerificationResult(state.nodes, tree.node_indices, tokens, probabilities)
        for drafter_state in state.drafter_states:
            drafter_state.observe_verification(result)
        return tree

    def _update_estimates(self, state: DraftState) -> None:
        """Update the weights and acceptance rates from the tokens committed since drafting."""
        if self._device_builder:
            self._device_builder.update_estimates(state)
        for budget, counts in zip(self._budgets, state.update_weights(), strict=False):
            budget.acceptance_estimator.record(*counts)


def _propose_trees(
    drafters: Sequence[tuple[Drafter, DraftBudget]], states: Sequence[DraftState]
) -> bool:
    """Give each drafter one turn, and return whether any added candidates."""
    has_added = False
    for drafter, budget in drafters:
        has_added |= drafter.propose_trees(states, budget)
    return has_added
