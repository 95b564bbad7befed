"""Packs a layer's experts, and records the native ops that run them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from forerun.backends.base import MAX_ROWS
from forerun.backends.cpu.batch import BatchBuffers
from forerun.backends.cpu.compiler import get_kernel_address
from forerun.backends.cpu.formats.base import GROUPS_PER_CHUNK, QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.formats.precision import pad_group_count
from forerun.backends.cpu.formats.registry import FormatKey, get_format
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels import experts as kernels
from forerun.backends.cpu.kernels import routing as routing_kernels
from forerun.backends.cpu.kernels.linear import EncodeFields, MultiplyFields
from forerun.backends.cpu.memory import Arena, allocate_aligned, round_up
from forerun.backends.cpu.pool import OpTable, Pool
from forerun.backends.cpu.weights import PackedLinear, pack_linear, to_float32_array
from forerun.backends.experts import Experts, Routing


@dataclass(frozen=True)
class PackedExperts:
    routing: Routing
    ups: tuple[PackedLinear, ...]  # They share a center and a balance, and so an encoded input.
    downs: tuple[PackedLinear, ...]
    # float32 [experts, padded intermediate size]: `gain` and `bias` of the downs' `EncodeFields`
    down_input_gains: np.ndarray
    down_input_biases: np.ndarray
    scales: np.ndarray  # float32 [padded expert count]
    swiglu: np.ndarray | None  # a float32 `ClampedSwiglu`


def pack_experts(
    experts: Experts, requested_format: str, isa: Isa, pool: Pool, arena: Arena
) -> PackedExperts:
    ups: list[PackedLinear] = []
    downs: list[PackedLinear] = []
    for up, down in experts.matrices:
        balance = ups[0].balance if ups else None
        ups.append(pack_linear(up, requested_format, isa, pool, arena, balance))
        downs.append(pack_linear(down, requested_format, isa, pool, arena))
    scales = np.ones(round_up(len(ups), QUANTIZATION_GROUP_SIZE), np.float32)
    if experts.scales is not None:
        scales[: len(ups)] = to_float32_array(experts.scales)
    return PackedExperts(
        routing=experts.routing,
        ups=tuple(ups),
        downs=tuple(downs),
        down_input_gains=np.array([1 / down.balance for down in downs], np.float32),
        down_input_biases=np.array([-down.center / down.balance for down in downs], np.float32),
        scales=scales,
        swiglu=np.array(experts.swiglu, np.float32) if experts.swiglu else None,
    )


class ExpertRecorder:
    """Records the expert layers of one program, which share its scratch arrays.

    See kernels/routing.py for choices and slots.
    """

    def __init__(self, isa: Isa, batch: BatchBuffers, table: OpTable) -> None:
        self._isa = isa
        self._batch = batch
        self._table = table
        self._get_scratch = functools.cache(_allocate_scratch)
        self._input_version = allocate_aligned(1, np.int64)
        # The item counts that sorting writes.
        self._choice_count = allocate_aligned(1, np.int64)
        self._up_item_count = allocate_aligned(1, np.int64)
        self._down_item_count = allocate_aligned(1, np.int64)

    def record_layer(
        self,
        experts: PackedExperts,
        router_logits: np.ndarray,
        encode_rows: Callable[[PackedLinear], EncodeFields],
        scale: float,
        residual: np.ndarray | None,
        output: np.ndarray,
    ) -> None:
        """`encode_rows` records the op that encodes the layer's input for a matrix."""
        routing = self._add_routing_ops(experts, router_logits)
        slot_count = MAX_ROWS * experts.routing.active_count
        intermediate_shape = slot_count, experts.down_input_gains.shape[1]
        intermediate = self._get_scratch("intermediate", intermediate_shape)
        expert_outputs = self._get_scratch("outputs", (slot_count, output.shape[1]))
        for up in _select_one_per_format(experts.ups):
            rows = self._table.encode_record(encode_rows(up))
            slots = self._describe_slot_inputs(up, slot_count)
            self._add_input_op(kernels.gather_inputs, up.format, routing, slots, rows)
            self._add_multiply_op(experts, up, routing, slots, intermediate)
        for down in _select_one_per_format(experts.downs):
            slots = self._describe_slot_inputs(down, slot_count)._replace(
                x=intermediate, gain=experts.down_input_gains, bias=experts.down_input_biases
            )
            self._add_input_op(kernels.encode_slots, down.format, routing, slots)
            self._add_multiply_op(experts, down, routing, slots, expert_outputs)
        stride = output.shape[1]
        self._table.add(
            get_kernel_address(routing_kernels.combine_outputs, self._isa),
            -(-stride // routing_kernels.COMBINE_COLUMNS_PER_ITEM),
            routing_kernels.CombineFields(
                routing, expert_outputs, np.array([scale], np.float32), residual, output, stride
            ),
        )

    def _add_routing_ops(self, experts: PackedExperts, router_logits: np.ndarray) -> np.ndarray:
        """Return the record of `RoutingFields`."""
        expert_count = experts.routing.expert_count
        choice_count = MAX_ROWS * experts.routing.active_count
        assert router_logits.shape[1] == len(experts.scales) and len(experts.ups) == expert_count
        routing = self._table.encode_record(
            routing_kernels.RoutingFields(
                row_count_address=self._batch.row_count,
                expert_count=expert_count,
                active_count=experts.routing.active_count,
                choice_experts=self._get_scratch("choice_experts", choice_count, np.int64),
                choice_weights=self._get_scratch("choice_weights", choice_count),
                choice_slots=self._get_scratch("choice_slots", choice_count, np.int64),
                first_slots=self._get_scratch("first_slots", expert_count, np.int64),
                row_counts=self._get_scratch("row_counts", expert_count, np.int64),
                selected_experts=self._get_scratch("selected_experts", expert_count, np.int64),
            )
        )
        self._table.add(
            get_kernel_address(routing_kernels.select_experts, self._isa, len(experts.scales)),
            self._batch.row_count,
            routing_kernels.SelectFields(
                routing, router_logits, int(experts.routing.renormalizes), experts.scales
            ),
        )
        sort_fields = routing_kernels.SortFields(
            routing=routing,
            up_items_per_expert=self._count_items(experts.ups[0]),
            down_items_per_expert=self._count_items(experts.downs[0]),
            choice_count=self._choice_count,
            up_item_count=self._up_item_count,
            down_item_count=self._down_item_count,
        )
        sort_kernel = get_kernel_address(routing_kernels.sort_choices, self._isa)
        self._table.add(sort_kernel, 1, sort_fields)
        return routing

    def _describe_slot_inputs(self, matrix: PackedLinear, slot_count: int) -> EncodeFields:
        """The arrays that hold `matrix`'s encoded inputs, with a row for each slot."""
        padded_width = len(matrix.balance)
        group_count = padded_width // QUANTIZATION_GROUP_SIZE
        group_bytes = get_format(matrix.format).get_input_group_bytes(self._isa)
        row_bytes = round_up(group_count, GROUPS_PER_CHUNK) * group_bytes
        # Keyed by the unpadded group count, since the padding must stay zero.
        squared_steps = self._get_scratch(
            f"squared_steps_{group_count}", (slot_count, pad_group_count(group_count))
        )
        return EncodeFields(
            row_count_address=None,
            x=None,
            group_count=group_count,
            width=matrix.input_count,
            gain=None,
            bias=None,
            epsilon=None,
            encoded=self._get_scratch("encoded", (slot_count, row_bytes), np.uint8),
            input_version=self._input_version,
            float_inputs=self._get_scratch("float_inputs", (slot_count, padded_width)),
            squared_steps=squared_steps,
        )

    def _add_input_op(
        self,
        generator: Callable[..., None],
        format_name: FormatKey,
        routing: np.ndarray,
        slots: EncodeFields,
        rows: np.ndarray | None = None,
    ) -> None:
        self._table.add(
            get_kernel_address(generator, self._isa, format_name),
            self._choice_count,
            kernels.SlotInputFields(routing, self._table.encode_record(slots), rows),
        )

    def _add_multiply_op(
        self,
        experts: PackedExperts,
        matrix: PackedLinear,
        routing: np.ndarray,
        inputs: EncodeFields,
        output: np.ndarray,
    ) -> None:
        """Multiply by every expert's matrix that has the role and the format of `matrix`."""
        is_up = matrix.is_gated
        transposed_shape = self._batch.thread_count, 16 + MAX_ROWS * len(matrix.balance)
        transposed_inputs = self._get_scratch("transposed_inputs", transposed_shape)
        slots = MultiplyFields(
            row_count_address=None,
            encoded=inputs.encoded,
            group_count=inputs.group_count,
            activation=matrix.activation,
            is_gated=int(matrix.is_gated),
            residual=None,
            output=output,
            stride=output.shape[1],
            input_version=inputs.input_version,
            float_inputs=inputs.float_inputs,
            squared_steps=inputs.squared_steps,
            transposed_inputs=transposed_inputs,
            transposed_stride=transposed_inputs.strides[0],
            **dict.fromkeys(kernels.MatrixFields._fields),
        )
        matrices = [
            self._table.encode_record(_describe_matrix(expert_matrix, matrix.format))
            for expert_matrix in (experts.ups if is_up else experts.downs)
        ]
        fields = kernels.GroupedMultiplyFields(
            routing=routing,
            slots=self._table.encode_record(slots),
            matrices=np.array(matrices),
            items_per_expert=self._count_items(matrix),
            swiglu=experts.swiglu if is_up else None,
        )
        weight_count = matrix.panel_count * self._isa.panel_width * matrix.input_count
        self._table.add(
            get_kernel_address(kernels.multiply_experts, self._isa, matrix.format),
            self._up_item_count if is_up else self._down_item_count,
            fields,
            weight_count * experts.routing.active_count,
        )

    def _count_items(self, matrix: PackedLinear) -> int:
        return matrix.panel_count * self._isa.panel_width // kernels.COLUMNS_PER_ITEM


def _allocate_scratch(
    name: str, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32
) -> np.ndarray:
    """`name` only distinguishes the entries of a cache."""
    return allocate_aligned(shape, dtype, huge=True)


def _select_one_per_format(matrices: Sequence[PackedLinear]) -> list[PackedLinear]:
    """Formats differ if packing falls back for some matrices. Each format has its own ops."""
    return list({matrix.format: matrix for matrix in matrices}.values())


def _describe_matrix(matrix: PackedLinear, format_name: FormatKey) -> kernels.MatrixFields:
    return kernels.MatrixFields(
        packed=matrix.packed if matrix.format == format_name else None,
        stream_stride=matrix.stream_stride,
        bias=matrix.bias,
        weight_residuals=matrix.residuals,
        residual_offsets=matrix.residual_offsets,
        noise_models=matrix.noise_models,
    )
