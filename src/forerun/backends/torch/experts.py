"""Routed experts in torch: one pair of matmuls for each selected expert."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from forerun.backends.base import Linear, Ops, Weight
from forerun.backends.experts import ClampedSwiglu, Experts, Routing


@dataclass(frozen=True)
class TorchExperts:
    routing: Routing
    ups: tuple[Weight, ...]
    downs: tuple[Weight, ...]
    scales: torch.Tensor | None
    swiglu: ClampedSwiglu | None


def load_experts(experts: Experts, load_linear: Callable[[Linear], Weight]) -> TorchExperts:
    ups, downs = zip(*(map(load_linear, matrices) for matrices in experts.matrices), strict=True)
    scales = experts.scales
    if scales is not None:
        scales = scales.to(ups[0].weight.device, torch.float32, copy=True)
    return TorchExperts(experts.routing, ups, downs, scales, experts.swiglu)


def run_experts(
    ops: Ops, x: torch.Tensor, router_logits: torch.Tensor, experts: TorchExperts
) -> torch.Tensor:
    weights, choices = select_experts(router_logits, experts.routing)
    if experts.scales is not None:
        weights = weights * experts.scales[choices]
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in choices.unique().tolist():
        rows, ranks = (choices == expert).nonzero(as_tuple=True)
        y = ops.linear(compute_intermediate(ops, x[rows], experts, expert), experts.downs[expert])
        output.index_add_(0, rows, y * weights[rows, ranks, None])
    return output.to(x.dtype)


def select_experts(
    router_logits: torch.Tensor, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the float32 weights and the indices of each row's experts, both [rows, active]."""
    logits = router_logits.float()
    # `topk` leaves the order of equal logits unspecified.
    choices = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.active_count]
    if routing.renormalizes:
        return logits.gather(1, choices).softmax(1), choices
    return logits.softmax(1).gather(1, choices), choices


def compute_intermediate(
    ops: Ops, x: torch.Tensor, experts: TorchExperts, expert: int
) -> torch.Tensor:
    """Return the input of one expert's down projection."""
    matrix = experts.ups[expert]
    if experts.swiglu is None:
        intermediate: torch.Tensor = ops.linear(x, matrix)
        return intermediate
    alpha, limit = experts.swiglu
    gate, up = functional.linear(x, matrix.weight, matrix.bias).chunk(2, dim=1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
