"""Node-by-node tree expansion, for drafters that implement `propose_children`."""

import time
from collections.abc import Sequence
from itertools import compress
from typing import Protocol

import numpy as np

from forerun.sampling.settings import MAX_DEPTH
from forerun.speculation.draft_state import DraftState
from forerun.speculation.drafters.base import Proposal, ProposalRequest
from forerun.speculation.planner import DraftBudget

MAX_REQUEST_NODES = 24  # Nodes per sequence in one call to a drafter.


class NodeDrafter(Protocol):
    def propose_children(self, requests: Sequence[ProposalRequest]) -> list[Proposal]: ...


def expand_nodes(
    drafter: NodeDrafter,
    drafter_index: int,
    batch: Sequence[DraftState],
    node_lists: Sequence[np.ndarray],
) -> None:
    """Merge the drafter's children of `node_lists` into each pool."""
    states = list(compress(batch, map(len, node_lists)))
    if not states:
        return
    requests = [
        state.create_proposal_request(drafter_index, node_indices)
        for state, node_indices in zip(states, filter(len, node_lists), strict=True)
    ]
    proposals = drafter.propose_children(requests)
    for state, request, proposal in zip(states, requests, proposals, strict=True):
        state.merge_proposal(drafter_index, request, proposal)


def expand_all_nodes(
    drafter: NodeDrafter,
    batch: Sequence[DraftState],
    budget: DraftBudget,
    max_depth: int = MAX_DEPTH,
) -> bool:
    """Expand every node above `budget.min_free_score`. Returns whether there was one."""
    min_score = budget.min_free_score
    drafter_mask = 1 << budget.drafter_index
    has_expanded = False
    while batch:
        node_lists = [
            state.select_best_nodes(
                min_score, min(state.max_depth, max_depth), drafter_mask, MAX_REQUEST_NODES
            )[0]
            for state in batch
        ]
        expand_nodes(drafter, budget.drafter_index, batch, node_lists)
        batch = list(compress(batch, map(len, node_lists)))
        has_expanded |= bool(batch)
    return has_expanded


def expand_planned_nodes(
    drafter: NodeDrafter, batch: Sequence[DraftState], budget: DraftBudget, is_recurrent: bool
) -> bool:
    """Run one pass over the nodes that repay their rows, if any. Returns whether it ran.

    If `is_recurrent`, a node can be expanded only in a later pass than its parent.
    """
    min_score = budget.min_score
    drafter_mask = 1 << budget.drafter_index
    parent_mask = drafter_mask if is_recurrent else 0
    rankings = [
        state.select_best_nodes(
            min_score, state.max_depth, drafter_mask, MAX_REQUEST_NODES, parent_mask
        )
        for state in batch
    ]
    order, list_indices = merge_rankings([scores for _, scores in rankings])
    if not len(order):
        return False
    gains = [
        (scores - min_score) * state.nodes["miss_probability"][nodes]
        for state, (nodes, scores) in zip(batch, rankings, strict=True)
    ]
    backlogs, amortized_backlog = measure_backlogs(batch, budget)
    row_count = budget.choose_row_count(
        np.concatenate(gains)[order], sum(backlogs), amortized_backlog
    )
    if not row_count:
        return False

    counts = np.bincount(list_indices[:row_count], minlength=len(batch)).tolist()
    start_time = time.perf_counter()
    node_lists = [nodes[:count] for (nodes, _), count in zip(rankings, counts, strict=True)]
    expand_nodes(drafter, budget.drafter_index, batch, node_lists)
    budget.record_cost(row_count, max(backlogs), time.perf_counter() - start_time)
    return True


def measure_backlogs(batch: Sequence[DraftState], budget: DraftBudget) -> tuple[list[int], float]:
    """Return each sequence's backlog, and this step's share: later steps also benefit from it."""
    backlogs = [state.drafter_states[budget.drafter_index].backlog for state in batch]
    amortized_backlog = 0.0
    for state, backlog in zip(batch, backlogs, strict=True):
        remaining_token_count = state.max_length - state.committed_length
        amortized_backlog += backlog / budget.estimate_step_count(remaining_token_count)
    return backlogs, amortized_backlog


def merge_rankings(score_lists: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Merge descending lists of scores.

    Returns, in merged order, each score's index in the concatenation and the index of its list.
    """
    if len(score_lists) == 1:
        return np.arange(len(score_lists[0])), np.zeros(len(score_lists[0]), np.intp)
    order = np.argsort(-np.concatenate(score_lists), kind="stable")
    list_indices = np.repeat(np.arange(len(score_lists)), [len(scores) for scores in score_lists])
    return order, list_indices[order]
