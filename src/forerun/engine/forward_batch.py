"""What one pass of the target model computes."""

from typing import NamedTuple

from forerun.engine.sequence import SequenceState
from forerun.models.base import SequenceInput
from forerun.speculation.draft_state import DraftState
from forerun.speculation.tree import Tree


class BatchEntry(NamedTuple):
    """One sequence's rows: uncached tokens, and then its tree if it needs logits."""

    sequence: SequenceState
    sequence_input: SequenceInput
    tree: Tree | None = None
    draft_state: DraftState | None = None  # whose candidates the tree was selected from
    is_guidance_branch: bool = False  # Such entries have no `tree`, and follow all the others.


class ForwardBatch(NamedTuple):
    entries: list[BatchEntry]
    # Whether the next pass will have one row for each entry: the token that this pass samples.
    is_plain_decoding: bool = False

    @property
    def row_count(self) -> int:
        return sum(len(entry.sequence_input.tokens) for entry in self.entries)
