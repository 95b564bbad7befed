"""Arithmetic on logits that several packages share."""

import numpy as np


def compute_clipped_exp(scores: np.ndarray) -> np.ndarray:
    """`exp(scores)` for scores <= 0, clipped to avoid subnormal results, which are very slow."""
    weights: np.ndarray = scores.clip(-80, 0)
    np.exp(weights, out=weights)
    return weights


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """`logits` is one row."""
    shifted: np.ndarray = logits - logits.max()
    shifted -= np.log(compute_clipped_exp(shifted).sum())
    return shifted
