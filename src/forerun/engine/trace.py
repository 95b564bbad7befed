"""Records each step of a request with `trace=True`: its tree, accepted path and times."""

from dataclasses import dataclass

from forerun.clock import clock
from forerun.speculation.draft_state import DraftState
from forerun.speculation.tree import Tree


@dataclass(frozen=True, slots=True)
class TraceNode:
    token: int
    parent: int  # an index into the step's nodes; -1 for the root
    source: str  # the drafter that proposed it first; empty for the root
    # The estimate of acceptance, given that of its parent. With `acceptance="ratio"`, the draft
    # distribution's value. None for the root, and for a node that a device drafted.
    probability: float | None


@dataclass(frozen=True, slots=True)
class TraceStep:
    """One verified tree. Sequences in a batch share `draft_seconds` and `target_seconds`."""

    nodes: list[TraceNode]  # Parents precede children. The root is the last committed token.
    accepted_path: list[int]  # the indices of the accepted nodes, without the root
    tokens: list[int]  # those of the accepted path, then the target's unless the reply ended
    draft_seconds: float
    target_seconds: float  # in the first step, all prefill passes
    sample_seconds: float  # sampling, detokenizing and the drafters' feedback


class Tracer:
    """For each step: `add_pass` at least once, `set_tree`, `add_token`s, then `finish_step`."""

    def __init__(self) -> None:
        self._reset_step()

    def add_pass(self, draft_seconds: float, target_seconds: float) -> None:
        self._draft_seconds += draft_seconds
        self._target_seconds += target_seconds
        self._sample_start_time = clock.read_seconds()

    def set_tree(self, tree: Tree, host_row_count: int, draft_state: DraftState | None) -> None:
        """The rows of `tree` from `host_row_count` were built on a device."""
        probabilities: list[float | None] = [None] * len(tree.tokens)
        if tree.draft_samples:
            for row, sample in enumerate(tree.draft_samples, 1):
                probabilities[row] = float(sample.probabilities[sample.token])
        elif draft_state and tree.node_indices is not None:
            node_indices = tree.node_indices[1:host_row_count]
            probabilities[1:host_row_count] = draft_state.nodes["probability"][
                node_indices
            ].tolist()
        sources = ["", *tree.sources[1:]]
        self._nodes = list(map(TraceNode, tree.tokens, tree.parents, sources, probabilities))

    def add_token(self, token: int, row: int | None) -> None:
        """`row` is None if the tree doesn't have `token`."""
        self._tokens.append(token)
        if row is not None:
            self._accepted_path.append(row)

    def finish_step(self) -> TraceStep:
        step = TraceStep(
            self._nodes,
            self._accepted_path,
            self._tokens,
            self._draft_seconds,
            self._target_seconds,
            clock.read_seconds() - self._sample_start_time,
        )
        self._reset_step()
        return step

    def _reset_step(self) -> None:
        self._nodes = []
        self._accepted_path: list[int] = []
        self._tokens: list[int] = []
        self._draft_seconds = 0.0
        self._target_seconds = 0.0
