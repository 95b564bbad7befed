"""Selects a tree of a configured shape from a candidate pool, one level at a time."""

import numpy as np

from forerun.sampling.tree_shapes import DynamicTreeShape, StaticTreeShape
from forerun.speculation.candidates import rank_children
from forerun.speculation.draft_state import DraftState


class FixedTreeBuilder:
    def __init__(self, draft_state: DraftState) -> None:
        self.draft_state = draft_state
        self._depth = 0
        self._node_indices = [0]  # Ordered by depth, then by parent, then by rank.
        self._rank_paths: dict[int, tuple[int, ...]] = {0: ()}
        # Indices of the nodes to expand next.
        self.frontier = np.zeros(int(draft_state.max_depth > 0), np.int32)

    def add_level(self) -> None:
        """Add the children that the drafters have just proposed for the frontier."""
        shape = self.draft_state.shape
        pool = self.draft_state.nodes[: self.draft_state.node_count]
        level = []
        for parent in self.frontier.tolist():
            for rank, child in enumerate(rank_children(pool, parent).tolist()):
                path = (*self._rank_paths[parent], rank)
                if isinstance(shape, DynamicTreeShape):
                    is_in_shape = rank < shape.top_k
                else:
                    is_in_shape = path in self._static_paths
                if is_in_shape:
                    level.append(child)
                    self._rank_paths[child] = path
        self._node_indices += level
        self._depth += 1
        if isinstance(shape, DynamicTreeShape):
            frontier = self._select_best(level, shape.top_k) if self._depth <= shape.depth else []
        else:
            parent_paths = {path[:-1] for path in self._static_paths}
            frontier = [node for node in level if self._rank_paths[node] in parent_paths]
        if self._depth >= self.draft_state.max_depth:
            frontier = []
        self.frontier = np.array(frontier, np.int32)

    def select_nodes(self) -> np.ndarray:
        shape = self.draft_state.shape
        selected = self._node_indices
        if isinstance(shape, DynamicTreeShape):
            selected = self._select_best(self._node_indices, shape.total)
        return np.array(self._node_indices, np.int32)[np.isin(self._node_indices, selected)]

    @property
    def _static_paths(self) -> frozenset[tuple[int, ...]]:
        assert isinstance(self.draft_state.shape, StaticTreeShape)
        return self.draft_state.shape.paths

    def _select_best(self, node_indices: list[int], count: int) -> list[int]:
        """Return the `count` highest-scoring nodes.

        Parents rank before their children: no child has a higher score, and the sort is stable.
        """
        order = np.argsort(-self.draft_state.nodes["score"][node_indices], kind="stable")
        return [node_indices[index] for index in order[:count]]
