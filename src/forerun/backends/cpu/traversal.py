"""The order in which the recurrent kernels visit a tree."""

from collections.abc import Sequence
from typing import NamedTuple


class Visit(NamedTuple):
    """A step of a traversal. Level 0 is the committed matrix, and the others are scratch."""

    node: int
    source_level: int  # holds the parent's matrix
    target_level: int  # receives the node's matrix, or is 0 if no later visit reads that


def plan_traversal(parents: Sequence[int], first_node: int) -> list[Visit]:
    """Visit the nodes from `first_node` on, and their ancestors, depth first.

    A node's last child overwrites its level. That child has the largest subtree, so the levels
    are at most 1 + log2(nodes).
    """
    subtree_sizes = [1] * len(parents)
    children: dict[int, list[int]] = {}
    for node in reversed(range(len(parents))):
        if node >= first_node or node in children:
            children.setdefault(parents[node], []).append(node)
            if parents[node] >= 0:
                subtree_sizes[parents[node]] += subtree_sizes[node]
    visits = []
    stack = [Visit(node, 0, 1) for node in children[-1]]
    while stack:
        visit = stack.pop()
        if visit.node not in children:
            visits.append(visit._replace(target_level=0))
            continue
        visits.append(visit)
        level = visit.target_level
        *other_children, last_child = sorted(children[visit.node], key=subtree_sizes.__getitem__)
        stack.append(Visit(last_child, level, level))
        stack += [Visit(child, level, level + 1) for child in other_children]
    return visits
