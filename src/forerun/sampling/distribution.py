"""Temperature, top-k, top-p and min-p, in transformers' order.

Equal logits are kept or removed together.
"""

import math
from functools import cached_property

import numpy as np

from forerun.numerics import compute_clipped_exp
from forerun.sampling.noise import find_noisy_argmax
from forerun.sampling.settings import Settings
from forerun.sampling.top_tokens import apply_mask

_MIN_FINITE_SCORE = np.finfo(np.float32).min


class Distribution:
    def __init__(self, logits: np.ndarray, settings: Settings) -> None:
        """The largest logit must be finite."""
        self._argmax = int(logits.argmax())
        self._top_p = settings.top_p
        self._scores = scores = logits - logits[self._argmax]
        if settings.temperature != 1:
            with np.errstate(over="ignore"):
                scores *= np.float32(min(1 / settings.temperature, 1e30))
        self._min_score = self._top_k_score = _MIN_FINITE_SCORE
        if 0 < settings.top_k < len(scores):
            top_k_score = np.partition(scores, -settings.top_k)[-settings.top_k]
            self._min_score = self._top_k_score = max(self._min_score, top_k_score)
        if settings.min_p > 0:
            self._min_score = max(self._min_score, np.float32(math.log(settings.min_p)))

    @cached_property
    def _nucleus(self) -> tuple[np.ndarray, float]:
        """Token weights, and the top-p mass.

        A token is in the nucleus if the total weight of more probable tokens is below that mass.
        """
        weights = compute_clipped_exp(self._scores)
        top_k_mass = apply_mask(weights, self._scores >= self._top_k_score, 0.0).sum()
        return weights, self._top_p * top_k_mass

    def sample(self, seed: int, position: int) -> int:
        """Sample by Gumbel-max, without sorting.

        If the noisy argmax of a superset of the nucleus is in the nucleus, it is the sample.
        Otherwise no token with an equal or lower score is in the nucleus, so those are excluded
        and the search repeats.
        """
        scores = self._scores
        min_score = self._min_score
        while True:
            token = find_noisy_argmax(scores, min_score, self._argmax, seed, position)
            if self._top_p == 1 or scores[token] == 0:
                return token
            weights, top_p_mass = self._nucleus
            if apply_mask(weights, scores > scores[token], 0.0).sum() < top_p_mass:
                return token
            min_score = np.nextafter(scores[token], np.float32(0))

    def compute_probabilities(self) -> np.ndarray:
        weights = compute_clipped_exp(self._scores) * (self._scores >= self._compute_min_score())
        return np.asarray(weights / weights.sum())

    def truncate_scores(self) -> np.ndarray:
        """Return the scaled scores, with -inf for the tokens that can't be sampled."""
        return apply_mask(self._scores, self._scores >= self._compute_min_score(), -np.inf)

    def _compute_min_score(self) -> np.float32:
        if self._top_p == 1:
            return self._min_score
        sorted_scores = np.sort(self._scores)[::-1]
        cumulative_weights = compute_clipped_exp(sorted_scores).cumsum(dtype=float)
        last_index = int(np.searchsorted(cumulative_weights, self._nucleus[1]))
        return np.float32(
            max(self._min_score, sorted_scores[min(last_index, len(sorted_scores) - 1)])
        )
