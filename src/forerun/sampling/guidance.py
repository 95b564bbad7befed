"""Classifier-free guidance. The unconditional branch shares each pass and each tree."""

import sys
from collections.abc import Sequence

import numpy as np

from forerun.backends.base import Logits
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models.base import CausalModel
from forerun.numerics import compute_log_softmax


class GuidanceBranch:
    """As in transformers: `negative_ids`, or else the prompt's last token, and then the reply."""

    def __init__(
        self, scale: float, prompt_ids: Sequence[int], negative_ids: Sequence[int] | None
    ) -> None:
        self._scale = scale
        self._negative_ids = list(negative_ids or prompt_ids[-1:])
        self._prompt_length = len(prompt_ids)
        self._cache: SequenceKVCache | None = None
        self.logits: Logits | None = None  # of the current tree; valid until the next pass

    def prepare_cache(
        self, model: CausalModel, token_ids: list[int]
    ) -> tuple[SequenceKVCache, list[int]]:
        """Return the branch's cache, brought up to date with `token_ids`, and its tokens."""
        branch_ids = self._negative_ids + token_ids[self._prompt_length :]
        if self._cache is None:
            self._cache = model.create_kv_cache()
        self._cache.commit_accepted_tokens(branch_ids)
        if model.speculation_support != "nothing":  # Others rerun it all in the next pass.
            model.prefill(self._cache, branch_ids)
        return self._cache, branch_ids

    def compute_max_length(self, length: int, long_rope_threshold: int | None) -> int:
        """The length that one pass may take the guided sequence to, from `length`."""
        if length < self._prompt_length:  # A scored prompt has no branch until its last token.
            return self._prompt_length
        offset = self._prompt_length - len(self._negative_ids)
        if long_rope_threshold is None or length - offset > long_rope_threshold:
            return sys.maxsize
        return long_rope_threshold + 1 + offset

    def guide_logits(self, logits: np.ndarray, row: int) -> np.ndarray:
        assert self.logits is not None
        unconditional = compute_log_softmax(np.asarray(self.logits[row]))
        difference: np.ndarray = compute_log_softmax(logits) - unconditional
        guided: np.ndarray = self._scale * difference + unconditional
        return guided

    def release_cache(self) -> None:
        """It is recomputed if the sequence continues."""
        if self._cache is not None:
            self._cache.release()
        self._cache = None
        self.logits = None
