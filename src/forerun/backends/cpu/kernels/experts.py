"""The grouped matmul: the kernels of linear.py, applied to each expert's slots.

See routing.py for choices and slots. Each expert's inputs are laid out like those of a linear
layer with that many rows, and begin at its first slot.
"""

from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I8, I64, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import (
    GROUPS_PER_CHUNK,
    QUANTIZATION_GROUP_SIZE,
    compute_input_index,
)
from forerun.backends.cpu.formats.precision import GROUP_VECTOR_LANES, pad_group_count
from forerun.backends.cpu.formats.registry import FormatKey, get_format
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels import linear
from forerun.backends.cpu.kernels.linear import EncodeFields, MultiplyFields
from forerun.backends.cpu.kernels.numerics import exp
from forerun.backends.cpu.kernels.routing import RoutingFields

# A small expert's panel is too little work to amortize claiming an item. Every matrix is padded
# to a multiple of this.
COLUMNS_PER_ITEM = QUANTIZATION_GROUP_SIZE


class SlotInputFields(NamedTuple):
    routing: Any  # address of `RoutingFields`
    slots: Any  # address of the `EncodeFields` whose outputs have a row for each slot
    rows: Any  # `gather_inputs` only: address of the `EncodeFields` that encoded the rows


def gather_inputs(builder: Builder, isa: Isa, format_name: FormatKey) -> None:
    """Copy a row's encoded inputs to one of its slots. A work item is a choice."""
    op = builder.load_fields(builder.parameters[0], SlotInputFields)
    routing = builder.load_fields(op.routing, RoutingFields)
    source = builder.load_fields(op.rows, EncodeFields)
    source_row = builder.parameters[1] // routing.active_count
    target, _, target_row = _locate_choice(builder, isa, format_name, op, routing)
    group_bytes = get_format(format_name).get_input_group_bytes(isa)

    def get_chunk(fields: EncodeFields, row: Value, group: Value) -> Pointer:
        index = compute_input_index(fields.row_count_address.to_pointer(I64)[0], row, group)
        chunk: Pointer = fields.encoded.to_pointer(I8) + index * group_bytes
        return chunk

    for group in builder.range(0, source.group_count, GROUPS_PER_CHUNK):
        chunk = get_chunk(source, source_row, group).load(GROUPS_PER_CHUNK * group_bytes)
        get_chunk(target, target_row, group)[0] = chunk
    if format_name == "fixed":
        width = source.group_count * QUANTIZATION_GROUP_SIZE
        for source_array, target_array, stride in (
            (source.float_inputs, target.float_inputs, width),
            (source.squared_steps, target.squared_steps, pad_group_count(source.group_count)),
        ):
            for column in builder.range(0, stride, GROUP_VECTOR_LANES):
                values = source_array.to_pointer(F32) + (source_row * stride + column)
                target_values = target_array.to_pointer(F32) + (target_row * stride + column)
                target_values[0] = values.load(GROUP_VECTOR_LANES)


def encode_slots(builder: Builder, isa: Isa, format_name: FormatKey) -> None:
    """A work item is a choice. `x` has a row for each slot, `gain` and `bias` for each expert."""
    op = builder.load_fields(builder.parameters[0], SlotInputFields)
    routing = builder.load_fields(op.routing, RoutingFields)
    fields, expert, row = _locate_choice(builder, isa, format_name, op, routing)
    row_bytes = fields.group_count * (4 * QUANTIZATION_GROUP_SIZE)
    fields = fields._replace(
        x=fields.x + routing.first_slots.to_pointer(I64)[expert] * row_bytes,
        gain=fields.gain + expert * row_bytes,
        bias=fields.bias + expert * row_bytes,
    )
    linear.encode_row(builder, isa, format_name, None, fields, row)


class MatrixFields(NamedTuple):
    """The `MultiplyFields` that differ between experts."""

    packed: Any
    stream_stride: Any
    bias: Any
    weight_residuals: Any
    residual_offsets: Any
    noise_models: Any


class GroupedMultiplyFields(NamedTuple):
    routing: Any
    slots: Any  # address of `MultiplyFields`, with a row for each slot
    matrices: Any  # `MatrixFields` [experts]. `packed` is 0 for an expert in another format.
    items_per_expert: Any
    swiglu: Any  # address of a float32 `ClampedSwiglu`, or 0


def multiply_experts(builder: Builder, isa: Isa, format_name: FormatKey) -> None:
    """A work item is COLUMNS_PER_ITEM columns of one selected expert."""
    op = builder.load_fields(builder.parameters[0], GroupedMultiplyFields)
    routing = builder.load_fields(op.routing, RoutingFields)
    item = builder.parameters[1]
    expert = routing.selected_experts.to_pointer(I64)[item // op.items_per_expert]
    matrix = builder.load_fields(op.matrices + expert * 8 * len(MatrixFields._fields), MatrixFields)
    fields = builder.load_fields(op.slots, MultiplyFields)
    # A thread's transposed inputs are those of one expert.
    input_version = builder.allocate_array(I64, 1)
    input_version[0] = fields.input_version.to_pointer(I64)[0] << 20 | expert
    fields = _select_expert_inputs(isa, format_name, fields, routing, expert)._replace(
        input_version=input_version.to_address(),
        output=fields.output + routing.first_slots.to_pointer(I64)[expert] * fields.stride * 4,
        **matrix._asdict(),
    )
    panels_per_item = COLUMNS_PER_ITEM // isa.panel_width
    first_panel = item % op.items_per_expert * panels_per_item
    with builder.if_then(matrix.packed.not_equals(0)):
        for panel in builder.range(first_panel, first_panel + panels_per_item):
            totals = linear.multiply_panel(builder, isa, format_name, fields, panel)
            with builder.if_then(op.swiglu.not_equals(0)):
                row_count = routing.row_counts.to_pointer(I64)[expert]
                _apply_clamped_swiglu(isa, totals, row_count, op.swiglu.to_pointer(F32))
            linear.write_outputs(builder, isa, fields, panel, totals)


def _apply_clamped_swiglu(isa: Isa, totals: Pointer, row_count: Value, swiglu: Pointer) -> None:
    """Replace the halves of a gated panel with the two factors of the result."""
    alpha = swiglu[0]
    limit = swiglu[1]
    width = isa.panel_width // 2
    for row in totals.builder.range(0, row_count):
        halves = totals + row * isa.panel_width
        gate = limit.min(halves.load(width))
        halves[0] = gate / (exp(gate * (alpha * -1.0)) + 1.0)
        halves[width] = (limit * -1.0).max(limit.min((halves + width).load(width))) + 1.0


def _locate_choice(
    builder: Builder, isa: Isa, format_name: FormatKey, op: SlotInputFields, routing: RoutingFields
) -> tuple[EncodeFields, Value, Value]:
    """The work item's expert's inputs, that expert, and the choice's row among those inputs."""
    choice = builder.parameters[1]
    fields = builder.load_fields(op.slots, EncodeFields)
    with builder.if_then(choice.equals(0)):
        fields.input_version.to_pointer(I64)[0] += 1
    expert = routing.choice_experts.to_pointer(I64)[choice]
    row = routing.choice_slots.to_pointer(I64)[choice] - routing.first_slots.to_pointer(I64)[expert]
    return _select_expert_inputs(isa, format_name, fields, routing, expert), expert, row


def _select_expert_inputs[Fields: (EncodeFields, MultiplyFields)](
    isa: Isa, format_name: FormatKey, fields: Fields, routing: RoutingFields, expert: Value
) -> Fields:
    first_slot = routing.first_slots.to_pointer(I64)[expert]
    chunked_group_count = (fields.group_count + (GROUPS_PER_CHUNK - 1)) & -GROUPS_PER_CHUNK
    encoded_row_bytes = chunked_group_count * get_format(format_name).get_input_group_bytes(isa)
    float_row_bytes = fields.group_count * (4 * QUANTIZATION_GROUP_SIZE)
    return fields._replace(
        row_count_address=routing.row_counts + expert * 8,
        encoded=fields.encoded + first_slot * encoded_row_bytes,
        float_inputs=fields.float_inputs + first_slot * float_row_bytes,
        squared_steps=fields.squared_steps + first_slot * pad_group_count(fields.group_count) * 4,
    )
