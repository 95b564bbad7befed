"""Keyed sampling: Gumbel noise that is a pure function of (seed, position, token).

The token with the largest `logit / temperature + noise` is an exact sample from the softmax. As
the noise has no state, the output for a seed doesn't depend on drafters, trees or batches, and a
drafter can use the same noise to predict the sampled token.
"""

import math

import numpy as np

from forerun.jit import jit

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_BLOCK_SIZE = 64


@jit
def hash_splitmix64(x: np.uint64) -> np.uint64:
    """SplitMix64's finalizer: each bit of the result depends on every bit of x."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@jit
def derive_position_key(seed: int, position: int) -> np.uint64:
    return hash_splitmix64(
        hash_splitmix64(np.uint64(seed) + _GOLDEN_GAMMA) + np.uint64(position) * _GOLDEN_GAMMA
    )


@jit
def _hash_token(key: np.uint64, token: int) -> np.uint64:
    return hash_splitmix64(key + np.uint64(token) * _GOLDEN_GAMMA)


@jit
def compute_uniform(key: np.uint64, token: int) -> float:
    """Return a uniform sample in the open interval (0, 1)."""
    return float((_hash_token(key, token) >> np.uint64(12)) + 0.5) * 2.0**-52


@jit
def compute_gumbel(u: float) -> float:
    return -math.log(-math.log1p(-u))


@jit
def _compute_noise_bound(key: np.uint64, token: int) -> np.float32:
    """Bound a token's noise without a logarithm: gumbel(u) < -log(u) < -0.7 * exponent(u)."""
    leading_bits = np.int32(_hash_token(key, token) >> np.uint64(40))
    exponent = np.int32(np.float32(leading_bits).view(np.int32) >> 23) - np.int32(127 + 24)
    # If the leading bits are all 0, the bound exceeds 100.
    return np.float32(exponent) * np.float32(-0.7)


@jit
def find_noisy_argmax(
    scores: np.ndarray, min_score: np.float32, best_index: int, seed: int, position: int
) -> int:
    """Return the argmax of score plus noise, among scores of at least `min_score`.

    The largest score must be 0, at `best_index`.
    """
    key = derive_position_key(seed, position)
    max_noisy_score = compute_gumbel(compute_uniform(key, best_index))
    for start in range(0, len(scores), _BLOCK_SIZE):
        block = scores[start : start + _BLOCK_SIZE]
        threshold = np.float32(max_noisy_score - 1e-4)
        has_candidate = False
        for i in range(len(block)):  # branchless, so that it is vectorized
            has_candidate |= (block[i] >= min_score) & (
                block[i] + _compute_noise_bound(key, start + i) > threshold
            )
        # The range is empty if no token in the block can exceed the threshold.
        for token in range(start, start + len(block) * has_candidate):
            if (
                scores[token] >= min_score
                and scores[token] + _compute_noise_bound(key, token) > threshold
            ):
                noisy_score = scores[token] + compute_gumbel(compute_uniform(key, token))
                if noisy_score > max_noisy_score:
                    best_index = token
                    max_noisy_score = noisy_score
    return best_index
