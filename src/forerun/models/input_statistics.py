"""Summarizes a matrix's recorded inputs as a profile."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from forerun.backends.base import InputProfile
from forerun.backends.error_feedback import (
    GROUP_SIZE,
    MAX_RANK,
    RANK_ALIGNMENT,
    CovarianceProfile,
    compute_balance,
)

_DAMPING = 0.1  # Added to each standardized input's variance, since the sample is small.
_DEVIATION_FLOOR = 0.2  # Relative to the mean: an input that the sample leaves idle may not be.
_MAX_FIRST_TOKEN_NORM = 1e3  # Of the standardized inputs. It bounds the condition number.


def measure_profile(sequences: Sequence[torch.Tensor]) -> InputProfile:
    """`sequences` holds each sequence's inputs, [tokens, inputs]."""
    # A first token's activations are extreme outliers, so they are recorded separately.
    x = torch.cat([rows[1:] for rows in sequences])
    mean = x.mean(0)
    deviation = x.sub_(mean).square_().mean(0).sqrt()
    return InputProfile(mean.numpy(), deviation.numpy(), sequences[0][0].abs().numpy())


def measure_covariance(sequences: Sequence[torch.Tensor], weight: torch.Tensor) -> InputProfile:
    """Return a `CovarianceProfile`, unless a value isn't finite."""
    profile = measure_profile(sequences)
    weight_rms = torch.linalg.vector_norm(weight, dim=0).numpy()
    scales = np.hypot(profile.deviation, _DEVIATION_FLOOR * profile.deviation.mean() + 1e-20)
    first_rows = _standardize([rows[:1] for rows in sequences], profile.mean, scales)
    if not (np.isfinite(scales + weight_rms).all() and first_rows.isfinite().all()):
        return profile
    x = _standardize([rows[1:] for rows in sequences], profile.mean, scales)
    x *= len(x) ** -0.5
    rank = max(min(MAX_RANK, min(x.shape) // 4) - len(first_rows), 1)
    components = _remove_principal_components(x, rank)
    groups = x.unflatten(1, (-1, GROUP_SIZE)).transpose(0, 1)
    blocks = groups.mT @ groups + _DAMPING * torch.eye(GROUP_SIZE)
    # Every later token attends to the first, so the first tokens weigh as much as all others.
    first_rows = first_rows.renorm(2, 0, _MAX_FIRST_TOKEN_NORM) * len(first_rows) ** -0.5
    components = torch.cat([components, first_rows]).T
    components = functional.pad(components, (0, -components.shape[1] % RANK_ALIGNMENT))
    # Error feedback cancels the noise along the components, so only the residual is balanced.
    residual_variances = blocks.diagonal(dim1=1, dim2=2).flatten()[: len(scales)].numpy()
    balance = compute_balance(scales * np.sqrt(residual_variances), weight_rms).astype(np.float32)
    padding = 0, x.shape[1] - len(scales)
    return CovarianceProfile(
        **vars(profile),
        balance=np.pad(balance, padding, constant_values=1),
        input_scales=np.pad(scales, padding, constant_values=scales.min()),
        components=components.half().contiguous().numpy(),
        blocks=blocks.half().numpy(),
    )


def _standardize(parts: list[torch.Tensor], mean: np.ndarray, scales: np.ndarray) -> torch.Tensor:
    """Concatenate the rows, and pad them to whole groups."""
    x = torch.cat(parts).sub_(torch.from_numpy(mean)).div_(torch.from_numpy(scales))
    return functional.pad(x, (0, padding)) if (padding := -x.shape[1] % GROUP_SIZE) else x


def _remove_principal_components(x: torch.Tensor, rank: int) -> torch.Tensor:
    """Return U', [rank, inputs], and leave in `x` a residual r such that x'x = U U' + r'r."""
    projection = torch.randn(x.shape[1], rank, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(x @ projection).Q
    basis = torch.linalg.qr(x @ (x.T @ basis)).Q  # one power iteration
    components: torch.Tensor = basis.T @ x
    x.addmm_(basis, components, alpha=-1)
    return components
