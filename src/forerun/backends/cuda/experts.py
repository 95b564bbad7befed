"""Packs a layer's experts, and launches the kernels that route rows through them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from forerun.backends.base import Linear
from forerun.backends.cuda import tiling
from forerun.backends.cuda.kernels import experts as kernels
from forerun.backends.cuda.kernels import linear as linear_kernels
from forerun.backends.cuda.kernels.launch import (
    divide_rounding_up,
    get_launch_options,
    round_up_to_power_of_2,
)
from forerun.backends.cuda.matrices import load_matrix
from forerun.backends.cuda.weights import PackedLinear, pack_linear, stack_linears
from forerun.backends.experts import ClampedSwiglu, Experts, Routing

_COMBINE_BLOCK_SIZE = 1024
_MAX_TILE_SIZE = 64  # Up to this, every format has the same tiles of rows.


class ExpertStack(NamedTuple):
    """The matrices of one role that have one format, which is usually all of them."""

    linear: PackedLinear
    matrix_count: int
    matrix_indices: torch.Tensor  # int32 [experts]: the index in `linear`, or -1


@dataclass(frozen=True)
class PackedExperts:
    routing: Routing
    ups: list[ExpertStack]  # A stack's matrices all have its first input transform.
    downs: list[ExpertStack]
    scales: torch.Tensor  # float32 [experts]
    swiglu: ClampedSwiglu | None

    @property
    def nbytes(self) -> int:
        return sum(stack.linear.nbytes for stack in self.ups + self.downs)


def pack_experts(
    experts: Experts, weight_format: str, dtype: torch.dtype, device: torch.device
) -> PackedExperts:
    def pack_matrix(linear: Linear, balance: np.ndarray | None = None) -> PackedLinear:
        return pack_linear(linear, load_matrix(linear, weight_format, dtype, device, balance))

    ups = []
    downs = []
    balance = None
    for up, down in experts.matrices:
        ups.append(pack_matrix(up, balance))
        downs.append(pack_matrix(down))
        if balance is None and ups[-1].input_transform is not None:
            balance = ups[-1].input_transform[0, 1].cpu().numpy()
    scales = torch.ones(len(ups)) if experts.scales is None else experts.scales
    return PackedExperts(
        routing=experts.routing,
        ups=_stack_by_format(ups),
        downs=_stack_by_format(downs),
        scales=scales.to(device, torch.float32, copy=True),
        swiglu=experts.swiglu and ClampedSwiglu(*map(float, experts.swiglu)),
    )


def _stack_by_format(linears: Sequence[PackedLinear]) -> list[ExpertStack]:
    experts_by_format = defaultdict(list)
    for expert, linear in enumerate(linears):
        term_dtypes = (getattr(term, "dtype", None) for term in linear.terms)
        experts_by_format[linear.code_format, *term_dtypes].append(expert)
    stacks = []
    for experts in experts_by_format.values():
        stacked = stack_linears([linears[expert] for expert in experts])
        matrix_indices = torch.full((len(linears),), -1, dtype=torch.int32)
        matrix_indices[experts] = torch.arange(len(experts), dtype=torch.int32)
        stacks.append(ExpertStack(stacked, len(experts), matrix_indices.to(stacked.weight.device)))
    return stacks


class ExpertLauncher:
    """One layer's routing in one pass. Every grid depends on the row count alone, as graphs need.

    See kernels/experts.py for choices and tiles.
    """

    def __init__(
        self, experts: PackedExperts, router_logits: torch.Tensor, dtype: torch.dtype
    ) -> None:
        self._experts = experts
        self._dtype = dtype
        self._options = get_launch_options(router_logits.device)
        self._row_count = len(router_logits)
        routing = experts.routing
        self.choice_count = self._row_count * routing.active_count
        self.choice_experts = router_logits.new_empty(self.choice_count, dtype=torch.int32)
        self._choice_weights = router_logits.new_empty(self.choice_count)
        kernels.select_experts[self._row_count,](
            router_logits,
            experts.scales,
            self.choice_experts,
            self._choice_weights,
            routing.expert_count,
            routing.active_count,
            routing.renormalizes,
            round_up_to_power_of_2(routing.expert_count),
            num_warps=1,
            **self._options,
        )
        self._group_choices()

    def multiply(self, x: torch.Tensor, stack: ExpertStack, out: torch.Tensor) -> None:
        """Write the rows of `out` whose choices select `stack`.

        `x` has a row for each row of the pass, or for each choice.
        """
        linear = stack.linear
        tiles = self._choose_tiling(linear)
        output_tile_count = divide_rounding_up(out.shape[1] * (1 + linear.gated), tiles.block_n)
        linear_kernels.multiply_experts[len(self._tile_experts), output_tile_count](
            x,
            linear.weight,
            *linear.terms,
            linear.bias,
            out,
            self._tile_experts,
            self._tile_choices,
            stack.matrix_indices,
            linear.input_size,
            linear.output_size,
            linear.padded_input_size,
            linear.padded_output_size // stack.matrix_count,
            self.choice_count // len(x),
            linear.code_format,
            linear.activation,
            linear.gated,
            self._experts.swiglu if linear.gated else None,
            **tiles._asdict(),
            **self._options,
        )

    def combine_outputs(self, expert_outputs: torch.Tensor, scale: float) -> torch.Tensor:
        width = expert_outputs.shape[1]
        out = expert_outputs.new_empty(self._row_count, width)
        kernels.combine_outputs[self._row_count, divide_rounding_up(width, _COMBINE_BLOCK_SIZE)](
            expert_outputs,
            self._choice_weights,
            out,
            float(scale),
            width,
            self._experts.routing.active_count,
            _COMBINE_BLOCK_SIZE,
            **self._options,
        )
        return out

    def _group_choices(self) -> None:
        expert_count = self._experts.routing.expert_count
        tile_size = self._choose_tiling(self._experts.ups[0].linear).block_m
        # Each selected expert may have a tile with one choice.
        max_padding = min(expert_count, self.choice_count) * (tile_size - 1)
        max_tile_count = (self.choice_count + max_padding) // tile_size
        self._tile_experts = self.choice_experts.new_empty(max_tile_count)
        self._tile_choices = self.choice_experts.new_empty(max_tile_count, tile_size)
        kernels.group_choices[expert_count,](
            self.choice_experts,
            self._tile_experts,
            self._tile_choices,
            self.choice_count,
            max_tile_count,
            tile_size,
            max(round_up_to_power_of_2(expert_count + 1), 32),
            **self._options,
        )

    def _choose_tiling(self, linear: PackedLinear) -> tiling.Tiling:
        mean_row_count = divide_rounding_up(self.choice_count, self._experts.routing.expert_count)
        return tiling.choose_tiling(linear, min(mean_row_count, _MAX_TILE_SIZE), self._dtype)
