"""The per-row metadata of a pass, and the embedding kernel that reads its tokens."""

from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I8, I32, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE, WeightGroups
from forerun.backends.cpu.formats.quantized import Int8Format
from forerun.backends.cpu.formats.registry import FormatKey
from forerun.backends.cpu.formats.stored import dequantize_row
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import DTYPE_BYTES, apply_hadamard, load_floats


class RowFields(NamedTuple):
    token: Any
    slot: Any
    position: Any
    states: Any  # address of the sequence's int64 `address` of each state group
    parent_slots: Any  # address of the sequence's int32 parent slots
    uses_long_rope: Any
    last_slot: Any  # of the sequence's rows in this pass


class BatchFields(NamedTuple):
    """The fields that change from one pass to the next."""

    row_count: Any
    rows: Any  # address of the `RowFields` records
    scratch: Any  # per thread and query: `slot_capacity` float32 scores, then as many int32 slots
    slot_capacity: Any  # a multiple of PAGE_SIZE, greater than every slot in the pass


def load_row(builder: Builder, state: BatchFields, row_index: Value) -> RowFields:
    row: RowFields = builder.load_fields(
        state.rows + row_index * (8 * len(RowFields._fields)), RowFields
    )
    return row


class EmbedFields(NamedTuple):
    state: Any
    tokens: Any  # [vocabulary, stride]
    scale: Any  # address of the float32 factor of `tokens`
    positions: Any  # [context, stride], or 0
    stride: Any
    output: Any
    stream_stride: Any  # this and `balance` are for a tied int8 head: see `Embedding`
    balance: Any


def embed(builder: Builder, isa: Isa, token_dtype: FormatKey, position_dtype: str) -> None:
    """A work item is a row."""
    op = builder.load_fields(builder.parameters[0], EmbedFields)
    row_index = builder.parameters[1]
    row = load_row(builder, builder.load_fields(op.state, BatchFields), row_index)
    tokens = op.tokens.to_pointer(I8)
    positions = op.positions.to_pointer(I8)
    first_index = row.token * op.stride
    if token_dtype not in DTYPE_BYTES:  # The output holds the dequantized row meanwhile.
        output = op.output.to_pointer(F32)
        output_row = output + row_index * op.stride
        if isinstance(token_dtype, str):
            _dequantize_head_column(isa, op, row.token, output_row)
        else:
            dequantize_row(token_dtype, tokens, row.token, op.stride, output_row)
        tokens = output
        token_dtype = "float32"
        first_index = row_index * op.stride
    for i in builder.range(0, op.stride, QUANTIZATION_GROUP_SIZE):
        entry = load_floats(tokens, str(token_dtype), first_index + i, QUANTIZATION_GROUP_SIZE)
        x = builder.create_variable(entry * op.scale.to_pointer(F32)[0])
        with builder.if_then(op.positions.not_equals(0)):
            x.value += load_floats(
                positions, position_dtype, row.position * op.stride + i, QUANTIZATION_GROUP_SIZE
            )
        op.output.to_pointer(F32)[row_index * op.stride + i] = x.value


def _dequantize_head_column(isa: Isa, op: EmbedFields, token: Value, output: Pointer) -> None:
    """The inverse of `Int8Format.pack` and of the balance."""
    builder = output.builder
    group_size = QUANTIZATION_GROUP_SIZE
    weight_format = Int8Format()
    group_count = op.stride // group_size
    panel = WeightGroups(
        op.tokens.to_pointer(I8),
        weight_format.get_weight_group_bytes(isa),
        op.stream_stride,
        token // isa.panel_width * group_count,
    )
    column = token % isa.panel_width
    words = builder.allocate_array(I32, group_size // 4)
    for group in builder.range(0, group_count):
        for step in builder.range(0, group_size // 4):
            words[step] = panel[group].view(I32)[step * isa.panel_width + column]
        codes = words.view(I8).load(group_size) ^ -isa.byte_offset
        scales = weight_format.get_scale_pointer(isa, panel[group])
        weights = apply_hadamard(codes.to(F32)) * load_floats(scales, "bfloat16", column, 1)[0]
        balance = load_floats(op.balance.to_pointer(F32), "float32", group * group_size, group_size)
        output[group * group_size] = weights / balance
