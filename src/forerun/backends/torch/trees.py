"""Builds dynamic draft trees on a device, without host synchronization."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from forerun.backends.base import DeviceRows
from forerun.backends.device_decoding import DeviceTree, TreeSize
from forerun.backends.logits import DeviceLogits

# Runs one level of each tree, given its rows and each row's parent among the previous level's rows.
# Returns logits of shape [trees * rows, columns].
LevelRunner = Callable[[Sequence[DeviceRows], torch.Tensor], DeviceLogits]


def build_device_trees(
    logits: DeviceLogits,
    run_level: LevelRunner,
    token_map: torch.Tensor,
    noise: torch.Tensor | None,
    size: TreeSize,
) -> list[DeviceTree]:
    """Build the trees that `FixedTreeBuilder` would select, from the `logits` of their roots.

    `token_map` holds each column's token. `noise` [trees, levels, columns] is added to the logits.
    """
    tree_count = len(logits)
    width = min(size.width, len(token_map))
    frontier_scores = token_map.new_ones(tree_count, 1, dtype=torch.float32)
    frontier_indices = token_map.new_zeros(tree_count, 1)
    identity = torch.eye(width, dtype=torch.int8, device=token_map.device)
    self_distances = identity.expand(tree_count, -1, -1)
    distances = self_distances[:, :1, :0]
    levels = []
    node_count = 1
    for level in range(size.depth):
        if noise is not None:
            logits.tensor.view(tree_count, -1, len(token_map)).add_(noise[:, level, None])
        columns, logprobs = (
            result.view(tree_count, -1, width + 1)[..., :width]
            for result in logits.select_tokens(width)
        )
        probabilities = logprobs.exp().nan_to_num()
        tokens = token_map[columns.flatten(1)]
        scores = (frontier_scores[..., None] * probabilities).flatten(1)
        parents = frontier_indices[..., None].expand_as(columns).flatten(1)
        levels.append((tokens, parents, scores))
        if level + 1 < size.depth:
            frontier_scores, best_indices = scores.topk(width)
            parent_rows = best_indices // width
            frontier_indices = node_count + best_indices
            ancestor_distances = _compute_ancestor_distances(distances, parent_rows)
            distances = torch.cat([ancestor_distances, self_distances], 2)
            rows = list(map(DeviceRows, tokens.gather(1, best_indices), distances))
            logits = run_level(rows, parent_rows)
        node_count += tokens.shape[1]
    tokens, parents, scores = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    return _prune_trees(tokens, parents, scores, size)


def _prune_trees(
    tokens: torch.Tensor, parents: torch.Tensor, scores: torch.Tensor, size: TreeSize
) -> list[DeviceTree]:
    """Keep the `size.node_count` highest-scoring nodes of each tree.

    This keeps their ancestors too: no child scores higher than its parent, and the sort is stable.
    """
    order = scores.argsort(dim=1, descending=True, stable=True)
    kept_indices = order[:, : size.node_count].sort().values
    tokens = tokens.gather(1, kept_indices)
    indices_with_root = functional.pad(kept_indices + 1, (1, 0))
    parents = torch.searchsorted(indices_with_root, parents.gather(1, kept_indices))
    identity = torch.eye(kept_indices.shape[1], dtype=torch.int8, device=kept_indices.device)
    distances = identity.expand(len(kept_indices), -1, -1)
    for _ in range(size.depth - 1):
        distances_with_root = functional.pad(distances, (0, 0, 1, 0))
        distances = identity + _compute_ancestor_distances(distances_with_root, parents)
    host_nodes = torch.stack([tokens, parents], 2).to("cpu", non_blocking=True)
    return [
        DeviceTree(rows, size.depth, nodes)
        for rows, nodes in zip(map(DeviceRows, tokens, distances), host_nodes, strict=True)
    ]


def _compute_ancestor_distances(distances: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
    """Return each child's distances to its ancestors, given the `distances` of its parent."""
    parent_distances = distances.gather(1, parents[..., None].expand(-1, -1, distances.shape[2]))
    return parent_distances + (parent_distances > 0)
