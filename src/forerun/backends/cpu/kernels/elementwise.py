"""The kernel of the ops that combine rows lane by lane."""

from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I64, Builder, Value
from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import apply_activation, exp

COLUMNS_PER_ITEM = 8 * QUANTIZATION_GROUP_SIZE


class ElementwiseFields(NamedTuple):
    row_count_address: Any
    column_count: Any  # a multiple of the group size
    x: Any  # float32 [rows, x_stride]
    x_stride: Any
    is_broadcast: Any  # whether every column reads the first column of `x`
    scales: Any  # address of two float32s: the input's and the output's
    factor: Any  # shaped like `output`, or 0
    addend: Any  # shaped like `output`, or 0
    output: Any  # float32 [rows, stride]
    stride: Any


def combine(builder: Builder, isa: Isa, function_name: str | None) -> None:
    """output = addend + factor * output_scale * function(input_scale * x).

    A work item is COLUMNS_PER_ITEM columns of every row.
    """
    op = builder.load_fields(builder.parameters[0], ElementwiseFields)
    first_column = builder.parameters[1] * COLUMNS_PER_ITEM
    end_column = (first_column + COLUMNS_PER_ITEM).min(op.column_count)
    input_scale, output_scale = (op.scales.to_pointer(F32)[index] for index in range(2))
    lane_count = 2 * isa.lane_count
    for row in builder.range(0, op.row_count_address.to_pointer(I64)[0]):
        x = op.x.to_pointer(F32) + row * op.x_stride
        for column in builder.range(first_column, end_column, lane_count):
            value = builder.create_variable(x[0].splat(lane_count))
            with builder.if_then(op.is_broadcast.equals(0)):
                value.value = (x + column).load(lane_count)
            value.value = apply_function(function_name, value.value * input_scale) * output_scale
            offset = row * op.stride + column
            with builder.if_then(op.factor.not_equals(0)):
                value.value *= (op.factor.to_pointer(F32) + offset).load(lane_count)
            with builder.if_then(op.addend.not_equals(0)):
                value.value += (op.addend.to_pointer(F32) + offset).load(lane_count)
            op.output.to_pointer(F32)[offset] = value.value


def apply_function(name: str | None, x: Value) -> Value:
    """`name` is None, "sigmoid", "tanh" or an activation."""
    one = x.builder.constant(1.0, F32)
    if name == "sigmoid":
        return one / (exp(x * -1.0) + 1.0)
    if name == "tanh":
        decay = exp(x * -2.0)
        return (one - decay) / (one + decay)
    return apply_activation(name, x) if name else x
