"""The draft tokens that one target pass verifies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.base import DeviceRows
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import SequenceInput
from forerun.sampling.rejection_sampling import DraftSample


class Tree(NamedTuple):
    """Rows of a pass, parents before children. Row 0 is the root: the last committed token."""

    tokens: list[int]
    parents: list[int]  # Row indices; -1 for the root.
    sources: list[str]  # The name of the drafter that proposed each row.
    node_indices: np.ndarray | None = None  # Each row's index in the candidate pool.
    # With rejection sampling, how each row's only child was sampled.
    draft_samples: Sequence[DraftSample] = ()
    device_rows: DeviceRows | None = None  # Additional device-built rows below the root.

    @classmethod
    def from_chain(cls, tokens: list[int]) -> "Tree":
        return cls(tokens, list(range(-1, len(tokens) - 1)), [""] * len(tokens))

    @property
    def paths(self) -> np.ndarray:
        """[rows, rows - 1]: the draft tokens from the root to each row, padded with -1."""
        paths = np.full((len(self.tokens), len(self.tokens) - 1), -1)
        depths = [0]
        for row, parent in enumerate(self.parents[1:], 1):
            paths[row] = paths[parent]
            paths[row, depths[parent]] = self.tokens[row]
            depths.append(depths[parent] + 1)
        return paths

    def find_child(self, row: int, token: int) -> int | None:
        for child in range(row + 1, len(self.tokens)):
            if self.parents[child] == row and self.tokens[child] == token:
                return child
        return None

    def get_draft_sample(self, row: int) -> DraftSample | None:
        return self.draft_samples[row] if row < len(self.draft_samples) else None

    def to_sequence_input(
        self, cache: SequenceKVCache, token_ids: list[int], exit_threshold: float | None = None
    ) -> SequenceInput:
        """Return an input with the `token_ids` that are not in `cache`, followed by this tree.

        The last of `token_ids` is the root, which in a guidance branch may differ from row 0.
        """
        root_slot = len(token_ids) - 1
        tokens = token_ids[len(cache) :] + self.tokens[1:]
        parent_slots = list(range(len(cache) - 1, root_slot - 1))
        parent_slots += [root_slot + parent for parent in self.parents]
        logit_count = len(self.tokens)
        if self.device_rows:  # The host holds placeholders for them.
            device_row_count = len(self.device_rows.tokens)
            tokens += [0] * device_row_count
            parent_slots += [root_slot] * device_row_count
            logit_count += device_row_count
        return SequenceInput(
            cache, tokens, parent_slots, logit_count, exit_threshold, self.device_rows
        )
