"""The `tree` setting: a fixed draft tree shape that replaces the planner's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import InputTypeError, InputValueError

MAX_NODES = 128
MAX_RANKS = 16
_MAX_DEPTH = 24


@dataclass(frozen=True)
class StaticTreeShape:
    paths: frozenset[tuple[int, ...]]  # (0, 2) is the third-best child of the root's best child


@dataclass(frozen=True)
class DynamicTreeShape:
    """As in EAGLE-2: `depth` passes over the `top_k` best nodes, and then the `total` best."""

    total: int
    depth: int
    top_k: int


def parse_tree_shape(tree: Any) -> StaticTreeShape | DynamicTreeShape | None:
    if tree is None:
        return None
    if _is_integer_sequence(tree) and len(tree) == 3:
        limits = {"total": (1, MAX_NODES), "depth": (0, _MAX_DEPTH), "top-k": (1, MAX_RANKS)}
        for value, (name, (low, high)) in zip(tree, limits.items(), strict=True):
            if not low <= value <= high:
                raise InputValueError(f"tree's {name} must be from {low} to {high}, not {value}")
        return DynamicTreeShape(*tree)
    if not isinstance(tree, list | tuple) or not tree or not all(map(_is_integer_sequence, tree)):
        raise InputTypeError(
            f"tree must be (total, depth, top-k) or a list of paths, not {tree!r:.60}"
        )
    paths = frozenset(map(tuple, tree))
    if len(paths) >= MAX_NODES:
        raise InputValueError(f"tree has {len(paths)} paths, but the maximum is {MAX_NODES - 1}")
    for path in sorted(paths):
        if not 0 <= min(path) <= max(path) < MAX_RANKS:
            raise InputValueError(
                f"tree's path {list(path)} has a rank outside 0 to {MAX_RANKS - 1}"
            )
        if len(path) > 1 and path[:-1] not in paths:
            raise InputValueError(f"tree has the path {list(path)} but not {list(path[:-1])}")
    return StaticTreeShape(paths)


def _is_integer_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and {type(entry) for entry in value} == {int}
