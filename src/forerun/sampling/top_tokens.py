"""Top-k selection over rows of logits."""

import numpy as np

from forerun.backends.base import Logits
from forerun.backends.device_decoding import fetch_summary
from forerun.jit import jit
from forerun.numerics import compute_clipped_exp

_BLOCK_SIZE = 64


@jit
def find_top_tokens(scores: np.ndarray, tokens: np.ndarray, values: np.ndarray) -> None:
    """Fill `tokens` and `values` with the largest `scores`, descending, ties to the lower id.

    Entries that no score above -inf fills get the token -1.
    """
    last_index = len(tokens) - 1
    tokens[:] = -1
    values[:] = -np.inf
    for start in range(0, len(scores), _BLOCK_SIZE):
        block = scores[start : start + _BLOCK_SIZE]
        threshold = values[last_index]
        has_candidate = False
        for i in range(len(block)):  # branchless, so that it is vectorized
            has_candidate |= block[i] > threshold
        if has_candidate:
            for i in range(len(block)):
                if block[i] > values[last_index]:
                    insert_sorted(tokens, values, start + i, block[i])


@jit
def insert_sorted(tokens: np.ndarray, values: np.ndarray, token: int, value: float) -> None:
    """Insert an entry into arrays sorted by descending value, dropping the last entry."""
    index = len(tokens) - 1
    while index > 0 and value > values[index - 1]:
        tokens[index] = tokens[index - 1]
        values[index] = values[index - 1]
        index -= 1
    tokens[index] = token
    values[index] = value


@jit
def find_top_probabilities(logits: np.ndarray, top_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's top `top_count` tokens, and the softmax over those tokens."""
    tokens = np.empty((len(logits), top_count), np.int32)
    probabilities = np.empty((len(logits), top_count), np.float32)
    for row in range(len(logits)):
        find_top_tokens(np.ascontiguousarray(logits[row]), tokens[row], probabilities[row])
        max_logit = probabilities[row, 0]
        total = 0.0
        for i in range(top_count):
            probabilities[row, i] = (
                np.exp(probabilities[row, i] - max_logit) if np.isfinite(max_logit) else 0.0
            )
            total += probabilities[row, i]
        for i in range(top_count):
            probabilities[row, i] /= max(total, 1.0)
    return tokens, probabilities


@jit
def apply_mask(scores: np.ndarray, allowed: np.ndarray, fill_value: float) -> np.ndarray:
    """Several times as fast as `np.where`, which branches on each token."""
    result = np.empty(len(scores), np.float32)
    for i in range(len(scores)):
        result[i] = scores[i] if allowed[i] else np.float32(fill_value)
    return result


def find_best_tokens(
    logits: Logits, top_count: int, exact: bool, column_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's top columns among the first `column_count`, and their probabilities.

    These are normalized over the whole row if `exact`, and otherwise over the top columns.
    """
    summary = fetch_summary(logits, top_count) if column_count is None else None
    if summary:
        columns = summary.tokens[:, :top_count].copy()
        probabilities = np.nan_to_num(np.exp(summary.logprobs[:, :top_count]))
        if exact:
            return columns, probabilities
        return columns, probabilities / probabilities.sum(1, keepdims=True).clip(1e-30)
    logits = np.asarray(logits)
    columns, probabilities = find_top_probabilities(logits[:, :column_count], top_count)
    if not exact:
        return columns, probabilities
    weights = compute_clipped_exp(logits - logits.max(axis=1, keepdims=True))
    top_weights = weights[np.arange(len(weights))[:, None], columns]
    return columns, top_weights / weights.sum(axis=1, keepdims=True)
