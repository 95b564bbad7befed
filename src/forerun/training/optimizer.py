"""Momentum, whitened along the hidden dimension: one-sided Shampoo with a fixed step size.

Hidden states have far more variance in some directions than in others, so Adam converges slowly on
them. torch's Muon would converge as well, but it computes in bfloat16, which is slow on most CPUs.
"""

from collections.abc import Iterable
from typing import Any

import torch

from forerun.training.linalg import run_linalg

_MOMENTUM = 0.9
_SECOND_MOMENT_DECAY = 0.97  # per step
# A matrix's second moment costs as much as its whitening, so it is sampled after the warm-up.
_SECOND_MOMENT_INTERVAL = 4  # steps
_WHITENING_UPDATE_INTERVAL = 32  # steps, after the first few powers of two


class WhitenedOptimizer(torch.optim.Optimizer):
    """The state's keys are stored in checkpoints. "spread" is the gradient's second moment."""

    def __init__(self, parameters: Iterable[torch.Tensor], hidden_size: int) -> None:
        """A step changes a matrix's outputs by about `lr` times the magnitude of its inputs."""
        super().__init__(parameters, {"lr": 0.0})
        self._hidden_size = hidden_size

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    self._update_parameter(parameter, parameter.grad, state, group["lr"])

    def _update_parameter(
        self, parameter: torch.Tensor, gradient: torch.Tensor, state: Any, learning_rate: float
    ) -> None:
        is_matrix = parameter.ndim == 2
        if is_matrix:
            parameter = self._view_as_blocks(parameter)
            gradient = self._view_as_blocks(gradient)
        step_count = state.get("steps", 0) + 1
        state["steps"] = step_count
        state["momentum"] = _MOMENTUM * state.get("momentum", 0) + gradient
        is_sampled = is_matrix and step_count > _WHITENING_UPDATE_INTERVAL
        interval = _SECOND_MOMENT_INTERVAL if is_sampled else 1
        if step_count % interval == 0:
            moment = gradient.mT @ gradient if is_matrix else gradient.square()
            decayed_moment = _SECOND_MOMENT_DECAY**interval * state.get("spread", 0)
            state["spread"] = moment.mul_(interval).add_(decayed_moment)
        update = gradient.add(state["momentum"], alpha=_MOMENTUM)
        if not is_matrix:
            parameter -= 0.05 * learning_rate * update / (state["spread"].sqrt() + 1e-12)
            return
        if step_count % _WHITENING_UPDATE_INTERVAL == 0 or step_count.bit_count() == 1:
            eigenvalues, eigenvectors = run_linalg(torch.linalg.eigh, state["spread"])
            damping = 1e-4 * eigenvalues.mean(1, keepdim=True)
            eigenvalues = eigenvalues.clamp(min=0) + damping + 1e-24
            state["whitening"] = (eigenvectors * eigenvalues.rsqrt()[:, None]) @ eigenvectors.mT
        update = update @ state["whitening"]
        update_rms = update.square().mean((1, 2), keepdim=True).sqrt() + 1e-12
        parameter.addcdiv_(update, update_rms, value=-learning_rate * update.shape[2] ** -0.5)

    def _view_as_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return a view of shape [blocks, rows, hidden_size], or one block if neither side fits."""
        if all(size % self._hidden_size for size in matrix.shape):
            return matrix[None]
        matrix = matrix.T if matrix.shape[1] % self._hidden_size else matrix
        return torch.unflatten(matrix, 1, (-1, self._hidden_size)).transpose(0, 1)
