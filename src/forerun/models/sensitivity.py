"""Chooses the matrices that keep 8 bits in an int4 model.

To second order, noise in a matrix's outputs adds to the KL divergence its variance times the
Fisher information of those outputs. A backward pass from a random gradient of the logits, whose
covariance is the logits' own Fisher information, estimates that for every matrix at once.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from forerun.backends.base import Norm
from forerun.backends.error_feedback import GROUP_SIZE, CovarianceProfile
from forerun.backends.torch.attention import apply_softcap
from forerun.backends.torch.experts import TorchExperts, select_experts
from forerun.backends.torch.ops import DenseLinear, TorchOps
from forerun.models.architecture import Architecture, Layer
from forerun.models.calibration_ops import SequenceOps

_HEAD_CHUNK_ROWS = 4096  # Converted to float32 at a time.
_MIN_RELATIVE_DIVERGENCE = 0.1  # Per weight. Below it, 8 bits would only slow decoding.


class MatrixId(NamedTuple):
    name: str  # `Linear.name`
    expert: int | None = None  # The index of a routed expert.


class SegmentSensitivity(NamedTuple):
    layer_index: int
    matrix: MatrixId
    parts: range  # Indices in `Linear.parts`.
    weight_count: int
    divergence: float  # Proportional to the KL divergence that 4 bits would add.


class OutputGradient(NamedTuple):
    energies: torch.Tensor  # Each output's sum of squared gradients.
    weight: torch.Tensor


class _Probe(NamedTuple):
    linear: DenseLinear  # It has a bias for each row, whose gradient is that of the product.
    has_first_token: bool


class GradientOps(SequenceOps):
    """Back-propagates through one sequence, from the last layer to the first."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.hidden_gradient = torch.empty(0)
        self._probes: dict[MatrixId, _Probe] = {}

    @torch.enable_grad()
    def backpropagate_head(
        self, architecture: Architecture, x: torch.Tensor, norm: Norm, head: torch.Tensor
    ) -> None:
        x = x.detach().requires_grad_()
        normalized = self.norm(x, norm)
        chunks = head.detach().split(_HEAD_CHUNK_ROWS)
        logits = torch.cat([normalized.detach() @ chunk.float().T for chunk in chunks], dim=1)
        logits = apply_softcap(logits.mul_(architecture.logit_scale), architecture.logit_softcap)
        probabilities = logits.softmax(1)
        noise = logits.normal_(generator=torch.Generator().manual_seed(len(x)))
        noise *= probabilities.sqrt()
        noise.addcmul_(probabilities, noise.sum(1, keepdim=True), value=-1)
        gradients = noise.split(_HEAD_CHUNK_ROWS, dim=1)
        gradient = torch.zeros_like(x)
        for chunk_gradient, chunk in zip(gradients, chunks, strict=True):
            gradient.addmm_(chunk_gradient, chunk.float())
        [self.hidden_gradient] = torch.autograd.grad(normalized, x, gradient)

    @torch.enable_grad()
    def backpropagate_layer(self, layer: Layer, x: torch.Tensor) -> dict[MatrixId, OutputGradient]:
        """`x` is the layer's input."""
        x = x.detach().requires_grad_()
        # A recurrent op writes to other parts of the records that autograd has saved views of.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            y = layer.forward(self, x)
        probes, self._probes = self._probes, {}
        biases: list[Any] = [probe.linear.bias for probe in probes.values()]
        self.hidden_gradient, *gradients = torch.autograd.grad(
            y, [x, *biases], self.hidden_gradient, materialize_grads=True
        )
        # Error feedback cancels most of the first token's error.
        return {
            matrix: OutputGradient(gradient[int(has_first_token) :].square().sum(0), linear.weight)
            for (matrix, (linear, has_first_token)), gradient in zip(
                probes.items(), gradients, strict=True
            )
        }

    def linear(self, x: torch.Tensor, linear: DenseLinear, **options: Any) -> torch.Tensor:
        if linear.name:
            linear = self._add_probe(linear, None, torch.ones(len(x), dtype=torch.bool))
        return super().linear(x, linear, **options)

    def experts(
        self, x: torch.Tensor, router_logits: torch.Tensor, experts: TorchExperts, **options: Any
    ) -> torch.Tensor:
        _, choices = select_experts(router_logits, experts.routing)
        ups, downs = (
            tuple(
                self._add_probe(linear, expert, (choices == expert).any(1))
                for expert, linear in enumerate(linears)
            )
            for linears in (experts.ups, experts.downs)
        )
        experts = replace(experts, ups=ups, downs=downs)
        return TorchOps([], self.device).experts(x, router_logits, experts, **options)

    def _add_probe(
        self, linear: DenseLinear, expert: int | None, token_mask: torch.Tensor
    ) -> DenseLinear:
        """`token_mask` is true for each token of the sequence that `linear` multiplies."""
        bias = torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias
        linear = replace(linear, bias=bias.expand(int(token_mask.sum()), -1).requires_grad_())
        self._probes[MatrixId(linear.name, expert)] = _Probe(linear, bool(token_mask[0]))
        return linear


def estimate_divergences(
    gradients: list[OutputGradient], profile: CovarianceProfile
) -> torch.Tensor:
    """Return each output's term of `SegmentSensitivity.divergence`, over all sequences."""
    weight = gradients[0].weight
    input_count = weight.shape[1]
    variances = profile.blocks.diagonal(axis1=1, axis2=2).ravel() * profile.input_scales**2
    column_energies = np.zeros_like(variances)
    column_energies[:input_count] = torch.linalg.vector_norm(weight, dim=0).square().numpy()
    # A group's rounding noise is the product of its weights' and its inputs' energies.
    weight_energies, input_energies = (
        energies.reshape(-1, GROUP_SIZE).sum(1)
        for energies in (column_energies * profile.balance**2, variances / profile.balance**2)
    )
    row_energies = torch.linalg.vector_norm(weight, dim=1).square()
    row_fractions = row_energies / (row_energies.sum() + 1e-30)  # A matrix may be all zeros.
    noise = float((weight_energies * input_energies).sum()) * row_fractions
    fisher_information = torch.stack([gradient.energies for gradient in gradients]).sum(0)
    divergences: torch.Tensor = noise * fisher_information
    return divergences


def select_segments(
    segments: list[SegmentSensitivity], max_weight_count: float
) -> list[SegmentSensitivity]:
    """Greedily, by divergence per weight."""
    total_divergence = sum(segment.divergence for segment in segments)
    total_weight_count = sum(segment.weight_count for segment in segments)
    selected = []
    for segment in sorted(segments, key=lambda entry: -entry.divergence / entry.weight_count):
        mean_divergence = total_divergence * segment.weight_count / total_weight_count
        is_significant = segment.divergence > _MIN_RELATIVE_DIVERGENCE * mean_divergence
        if is_significant and segment.weight_count <= max_weight_count:
            selected.append(segment)
            max_weight_count -= segment.weight_count
    return selected
