"""`torch.multinomial` for one sample per row, with the same result in a quarter of the time.

torch returns the argmax of probability / e, where e = -log(1 - u) for a uniform float64 u. Most of
its time goes to those logarithms, though u alone excludes nearly every token.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from forerun.jit import jit

_ROUNDING_MARGIN = 0.999


def sample_multinomial(probabilities: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Return a token id for each row of `probabilities`, advancing `generator` as torch does."""
    if probabilities.is_cpu and probabilities.dtype == torch.float32 and _matches_torch():
        values = probabilities.detach().contiguous().numpy()
        if values.ndim == 2 and _are_valid_rows(values):  # Otherwise torch reports the error.
            return _sample_rows(values, generator)
    return torch.multinomial(probabilities, 1, generator=generator)[:, 0]


@functools.cache
def _matches_torch() -> bool:
    """torch doesn't document how it draws exponentials, and some builds delegate that to MKL."""
    probabilities = torch.ones(8, 64, dtype=torch.float32, device="cpu")
    expected = torch.multinomial(probabilities, 1, generator=torch.Generator().manual_seed(0))
    tokens = _sample_rows(probabilities.numpy(), torch.Generator().manual_seed(0))
    return torch.equal(tokens, expected[:, 0])


def _are_valid_rows(probabilities: np.ndarray) -> bool:
    maxima = probabilities.max(1, initial=0)
    return bool(probabilities.min(initial=0) >= 0 and ((maxima > 0) & (maxima < np.inf)).all())


def _sample_rows(probabilities: np.ndarray, generator: torch.Generator | None) -> Tensor:
    uniforms = np.empty(probabilities.shape, np.float64)
    torch.from_numpy(uniforms).uniform_(generator=generator)
    return torch.from_numpy(_find_largest_ratios(probabilities, uniforms))


@jit
def _find_largest_ratios(probabilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    tokens = np.zeros(len(probabilities), np.int64)
    for row in range(len(probabilities)):
        max_ratio = np.float32(0)
        for token in range(probabilities.shape[1]):
            probability = probabilities[row, token]
            uniform = uniforms[row, token]
            if probability > _ROUNDING_MARGIN * max_ratio * uniform:  # e is at least u
                exponential = np.float32(max(-math.log1p(-uniform), 1e-30))
                if probability / exponential > max_ratio:
                    max_ratio = probability / exponential
                    tokens[row] = token
    return tokens
