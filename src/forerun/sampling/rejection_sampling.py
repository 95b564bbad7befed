"""The acceptance rule of classic speculative sampling (Chen et al., arXiv 2302.01318)."""

from typing import NamedTuple

import numpy as np

from forerun.sampling.noise import compute_uniform, derive_position_key

# The rule is exact only if these three random streams are independent.
_DRAFT_STREAM = -1
_ACCEPTANCE_STREAM = -2
_RESIDUAL_STREAM = -3


class DraftSample(NamedTuple):
    token: int
    probabilities: np.ndarray  # the distribution that `token` was sampled from


def sample_draft_token(probabilities: np.ndarray, seed: int, position: int) -> DraftSample:
    u = _sample_uniform(seed, position, _DRAFT_STREAM)
    return DraftSample(_sample_categorical(probabilities, u), probabilities)


def verify_draft_token(p: np.ndarray, draft_sample: DraftSample, seed: int, position: int) -> int:
    """Return a sample from `p` that equals the draft token as often as any exact rule allows."""
    token, q = draft_sample
    residual = np.maximum(p - q, 0)
    u = _sample_uniform(seed, position, _ACCEPTANCE_STREAM)
    if u * q[token] < p[token] or not residual.any():
        return token
    return _sample_categorical(residual, _sample_uniform(seed, position, _RESIDUAL_STREAM))


def _sample_uniform(seed: int, position: int, stream_id: int) -> float:
    return compute_uniform(np.uint64(derive_position_key(seed, position)), stream_id)


def _sample_categorical(weights: np.ndarray, u: float) -> int:
    cumulative_weights = weights.cumsum(dtype=float)
    return int(np.searchsorted(cumulative_weights, u * cumulative_weights[-1]))
