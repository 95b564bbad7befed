"""Linear algebra for initializing and optimizing heads, on any device."""

from collections.abc import Callable
from typing import Any

import torch

_MAX_INLIER_MEAN_SQUARE = 16  # Of a row whose channels have an RMS of 1 over all rows.


def run_linalg(operation: Callable[..., Any], *matrices: torch.Tensor) -> Any:
    """Call a `torch.linalg` function, on the CPU if `matrices` are on MPS, which lacks it.

    The result, a tensor or a tuple of them, is on the matrices' device.
    """
    device = matrices[0].device
    if device.type != "mps":
        return operation(*matrices)
    result = operation(*(matrix.cpu() for matrix in matrices))
    if isinstance(result, tuple):
        return tuple(part.to(device) for part in result)
    return result.to(device)


def sample_matrix(row_count: int, column_count: int) -> torch.Tensor:
    """A random matrix [out, in] that preserves the RMS of its inputs."""
    return torch.normal(0, column_count**-0.5, (row_count, column_count))


def fit_ridge_regression(inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """Return the weight matrix [out, in]. The damping assumes `inputs` of about unit RMS."""
    damping = 1e-2 * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    gram = inputs.T @ inputs + damping
    solution: torch.Tensor = run_linalg(torch.linalg.solve, gram, inputs.T @ outputs)
    return solution.T.contiguous()


def fit_inlier_regression(inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """`fit_ridge_regression`, excluding the rows of `inputs` with massive activations."""
    is_inlier = inputs.square().mean(1) < _MAX_INLIER_MEAN_SQUARE
    return fit_ridge_regression(inputs[is_inlier], outputs[is_inlier])


def compute_principal_axes(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the RMS of `rows` along each principal axis, ascending, and the axes as columns."""
    eigenvalues, axes = run_linalg(torch.linalg.eigh, rows.T @ rows / len(rows))
    return (eigenvalues.clamp(min=0) + 1e-3 * eigenvalues.mean()).sqrt(), axes


def compute_channel_rms(hidden_states: torch.Tensor) -> torch.Tensor:
    """Each channel's RMS, excluding the few positions with massive activations."""
    norms = hidden_states.flatten(1).norm(dim=1)
    return hidden_states[norms <= 4 * norms.median()].square().mean(0).sqrt() + 1e-8
