"""The ops of one pass, as launches of the Triton kernels. Nothing here may wait for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from forerun.backends.base import Attention, Norm
from forerun.backends.cuda import layout
from forerun.backends.cuda.attention import AttentionLauncher, DeviceAttention, Queries
from forerun.backends.cuda.experts import ExpertLauncher, PackedExperts
from forerun.backends.cuda.kernels import rowwise
from forerun.backends.cuda.kernels.launch import (
    divide_rounding_up,
    get_launch_options,
    round_up_to_power_of_2,
)
from forerun.backends.cuda.matmul import MatmulLauncher, WeightStreams
from forerun.backends.cuda.metadata import PassMetadata
from forerun.backends.cuda.weights import DeviceLinear, PackedLinear
from forerun.backends.torch.attention import apply_softcap
from forerun.backends.torch.ops import ACTIVATION_FUNCTIONS

_BLOCK_SIZE = 1024


@dataclass
class PendingSum:
    """A matmul's result before its terms are added, which the kernel that reads it does."""

    partials: torch.Tensor  # float32 [splits, rows, width]
    residual: torch.Tensor | None = None

    def get_kernel_arguments(self) -> tuple[Any, ...]:
        residual = self.partials if self.residual is None else self.residual
        return self.partials, residual, len(self.partials), int(self.residual is not None)

    def set_total(self, total: torch.Tensor) -> None:
        self.partials = total[None]
        self.residual = None


Rows = torch.Tensor | PendingSum


class TritonOps:
    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        row_count: int,
        metadata: Mapping[int, PassMetadata],
        prefetch_order: Sequence[WeightStreams] = (),
    ) -> None:
        """`metadata` is by state group, and empty without sequences. See `MatmulLauncher`."""
        self._dtype = dtype
        self._row_count = row_count
        self._device = device
        self._options = get_launch_options(device)
        self._matmul = MatmulLauncher(row_count, dtype, device, prefetch_order)
        self.weight_order = self._matmul.weight_order
        self._launchers = {
            group_index: AttentionLauncher(group_metadata, row_count, dtype)
            for group_index, group_metadata in metadata.items()
        }

    def embed(
        self, tokens: torch.Tensor, positions: torch.Tensor | None = None, *, scale: float = 1.0
    ) -> Rows:
        metadata = next(iter(self._launchers.values())).metadata
        x = tokens[metadata.get_column(layout.TOKEN, self._row_count)].float()
        if scale != 1:
            x *= scale
        if positions is not None:
            x += positions[metadata.get_column(layout.POSITION, self._row_count)]
        return x

    def norm(self, x: Rows, norm: Norm, *, residual: Rows | None = None) -> Rows:
        normalized = self._normalize(x, norm)
        return normalized if residual is None else self.add(residual, normalized)

    def linear(
        self,
        x: Rows,
        linear: DeviceLinear,
        *,
        input_norm: Norm | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        residual: Rows | None = None,
        output_count: int | None = None,
    ) -> Rows:
        if scale != 1 or softcap:
            y = self.linear(x, linear, input_norm=input_norm, output_count=output_count)
            y = apply_softcap(self.materialize(self.scale(y, scale)), softcap)
            return y if residual is None else self.add(residual, y)
        inputs = [
            self._prepare_inputs(x, segment, input_norm, input_order)
            for segment, input_order in zip(linear.segments, linear.input_orders, strict=True)
        ]
        if residual is not None:
            residual = self.materialize(residual).float()
        product = self._matmul.multiply(inputs, linear, output_count or linear.output_size)
        if not linear.segments[0].activation:
            return PendingSum(product, residual)
        return product[0] if residual is None else product[0] + residual

    def experts(
        self,
        x: Rows,
        router_logits: Rows,
        experts: PackedExperts,
        *,
        input_norm: Norm | None = None,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        launcher = ExpertLauncher(experts, self.materialize(router_logits), self._dtype)
        intermediate_size = experts.ups[0].linear.output_size
        intermediate = self._allocate(launcher.choice_count, intermediate_size, dtype=self._dtype)
        for up in experts.ups:
            launcher.multiply(self._prepare_inputs(x, up.linear, input_norm), up, intermediate)
        outputs = self._allocate(launcher.choice_count, experts.downs[0].linear.output_size)
        for down in experts.downs:
            inputs = self._transform_rows(
                intermediate, down.linear, launcher.choice_experts, down.matrix_indices
            )
            launcher.multiply(inputs, down, outputs)
        y = launcher.combine_outputs(outputs, scale)
        return y if residual is None else self.add(residual, y)

    def scale(self, x: Rows, factor: float) -> Rows:
        return x if factor == 1 else self.materialize(x).float() * factor

    def add(self, x: Rows, y: Rows, *, scale: float = 1.0) -> Rows:
        addend = self.materialize(self.scale(y, scale)).float()
        return PendingSum(addend[None], self.materialize(x).float())

    def multiply(self, x: Rows, y: Rows, *, activation: str | None = None) -> Rows:
        return ACTIVATION_FUNCTIONS[activation](self.materialize(x).float()) * self.materialize(y)

    def write_kv_cache(self, qkv: Rows, attention: DeviceAttention) -> Queries:
        gated_qkv = self.materialize(qkv) if attention.config.has_output_gate else None
        if attention.config.query_norm and attention.head_gains is None:
            qkv = self._normalize_projections(self.materialize(qkv), attention.config)
        launcher = self._launchers[attention.location.group_index]
        terms = _to_pending_sum(qkv).get_kernel_arguments()
        return Queries(launcher.write_kv_cache(terms, attention), gated_qkv)

    def attention(self, queries: Queries, attention: DeviceAttention) -> Rows:
        return self._launchers[attention.location.group_index].attend(queries, attention)

    def materialize(self, x: Rows) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            return x
        split_count, _, width = x.partials.shape
        if split_count > 1 or x.residual is not None:
            total = self._allocate(self._row_count, width)
            grid = self._row_count, divide_rounding_up(width, _BLOCK_SIZE)
            arguments = *x.get_kernel_arguments(), total, width, _BLOCK_SIZE
            rowwise.add[grid](*arguments, **self._options)
            x.set_total(total)
        return x.partials[0]

    def _allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _prepare_inputs(
        self,
        x: Rows,
        linear: PackedLinear,
        norm: Norm | None,
        input_order: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Normalized, transformed and ordered as `linear` needs them, in the activations' dtype."""
        if norm:
            x = self._normalize(x, norm, linear.input_transform)
        else:
            x = self._transform_rows(self.materialize(x), linear)
        return x if input_order is None else x.index_select(1, input_order)

    def _normalize(
        self, x: Rows, norm: Norm, transform: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = _to_pending_sum(x)
        width = x.partials.shape[2]
        output_width = width if transform is None else transform.shape[2]
        total = self._allocate(self._row_count, width)
        normalized = self._allocate(self._row_count, output_width, dtype=self._dtype)
        block_size = round_up_to_power_of_2(output_width)
        rowwise.add_and_normalize[self._row_count,](
            *x.get_kernel_arguments(),
            total,
            normalized,
            norm.gain,
            norm.bias,
            transform,
            norm.epsilon,
            width,
            output_width,
            block_size,
            norm.centered,
            num_warps=min(max(block_size // 256, 1), 16),
            **self._options,
        )
        x.set_total(total)
        return normalized

    def _transform_rows(
        self,
        x: torch.Tensor,
        linear: PackedLinear,
        row_experts: torch.Tensor | None = None,
        matrix_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if linear.input_transform is None:
            return x.to(self._dtype)
        out = self._allocate(len(x), linear.input_size, dtype=self._dtype)
        rowwise.transform_rows[len(x), divide_rounding_up(linear.input_size, _BLOCK_SIZE)](
            x,
            linear.input_transform,
            row_experts,
            matrix_indices,
            out,
            x.shape[1],
            linear.input_size,
            _BLOCK_SIZE,
            **self._options,
        )
        return out

    def _normalize_projections(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        """For norms that cover all query heads, and all key heads."""
        *parts, values = qkv.tensor_split([attention.key_column, attention.value_column], dim=1)
        norms = filter(None, (attention.query_norm, attention.key_norm))
        normalized = map(self.norm, (part.contiguous() for part in parts), norms)
        return torch.cat([*map(self.materialize, normalized), values], dim=1)


def _to_pending_sum(x: Rows) -> PendingSum:
    return x if isinstance(x, PendingSum) else PendingSum(x.float()[None])
