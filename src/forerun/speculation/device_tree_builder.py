"""Builds draft trees on the device, so that a step synchronizes with the device only once.

The host receives those draft tokens together with their verification result. Node count and depth
are therefore planned in advance, from the recent acceptance depth of device-built trees.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.device_decoding import NoiseKeys, TreeSize
from forerun.sampling.tree_shapes import DynamicTreeShape
from forerun.speculation.candidates import MAX_NOISE_WEIGHT
from forerun.speculation.cost_model import CostModel
from forerun.speculation.draft_state import DraftState
from forerun.speculation.drafters.base import ProposalRequest
from forerun.speculation.drafters.neural import DeviceDrafter
from forerun.speculation.planner import AcceptanceEstimator, Planner

_MAX_DEPTH = 8
_MAX_WIDTH = 8
_MAX_DRAFT_ROWS = 32  # Rows in one draft pass, over all trees.


class DeviceTreePlan(NamedTuple):
    draft_states: list[DraftState]
    depth: int
    width: int
    scores: np.ndarray  # Expected scores of the nodes of all trees, in descending order.


class DeviceTreeBuilder:
    def __init__(self, drafter: DeviceDrafter, drafter_index: int, cost_model: CostModel) -> None:
        self._drafter = drafter
        self.drafter_index = drafter_index
        self._cost_model = cost_model
        # Estimates the probability that one more level of a tree is accepted.
        self._acceptance_estimator = AcceptanceEstimator()

    def build_fixed_trees(self, draft_states: Sequence[DraftState]) -> None:
        """Build trees for the sequences whose settings specify a `DynamicTreeShape`."""
        groups = defaultdict(list)
        for draft_state in draft_states:
            shape = draft_state.shape
            if isinstance(shape, DynamicTreeShape) and shape.total > 1 and draft_state.max_depth:
                depth = min(shape.depth + 1, draft_state.max_depth)
                groups[TreeSize(shape.total - 1, depth, shape.top_k)].append(draft_state)
        for size, group in groups.items():
            self._build_trees(group, size, add_noise=False)

    def plan_trees(self, draft_states: Sequence[DraftState], planner: Planner) -> DeviceTreePlan:
        """Estimate what device-built trees would add to the model-free drafters' candidates."""
        states = [state for state in draft_states if state.max_depth]
        if not states:
            return DeviceTreePlan([], 0, 0, np.empty(0))
        max_depth = min(_MAX_DEPTH, *(state.max_depth for state in states))
        width = min(max(_MAX_DRAFT_ROWS // len(states), 1), _MAX_WIDTH)
        miss_probabilities = sum(
            1 - state.compute_coverage(planner.min_score, max_depth) for state in states
        )
        backlog = sum(state.drafter_states[self.drafter_index].backlog for state in states)
        depth, scores = planner.choose_draft_depth(
            self._cost_model,
            self._acceptance_estimator.acceptance_rate,
            np.asarray(miss_probabilities),
            width * len(states),
            backlog,
        )
        return DeviceTreePlan(states, depth, width, scores.repeat(len(states)) / len(states))

    def build_planned_trees(self, plan: DeviceTreePlan, total_node_count: int) -> None:
        """Build equal-sized trees with about `total_node_count` draft tokens between them."""
        if total_node_count:
            node_count = -(-total_node_count // len(plan.draft_states))
            size = TreeSize(node_count, min(plan.depth, node_count), plan.width)
            self._build_trees(plan.draft_states, size, add_noise=True)

    def update_estimates(self, draft_state: DraftState) -> None:
        if draft_state.device_tree:
            accepted_count = draft_state.count_accepted_levels()
            attempted_count = min(accepted_count + 1, draft_state.device_tree.depth)
            self._acceptance_estimator.record(accepted_count, attempted_count)

    def _build_trees(self, states: list[DraftState], size: TreeSize, add_noise: bool) -> None:
        requests = [
            ProposalRequest(
                state.drafter_states[self.drafter_index], state.nodes, np.zeros(1, np.int32)
            )
            for state in states
        ]
        noise_keys = None
        if add_noise and any(state.temperature for state in states):
            weights = [min(state.temperature, MAX_NOISE_WEIGHT) for state in states]
            noise_keys = NoiseKeys(
                seeds=np.array([state.sampler.seed for state in states]),
                positions=np.array([state.committed_length for state in states]),
                weights=np.array(weights, np.float32),
            )
        device_trees = self._drafter.build_device_trees(requests, size, noise_keys)
        for state, device_tree in zip(states, device_trees, strict=True):
            state.device_tree = device_tree
