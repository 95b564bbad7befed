"""Reorders a matrix's inputs to match its weights: see `QuantizedTensor.input_order`."""

from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I64, Builder
from forerun.backends.cpu.isa import Isa


class PermuteFields(NamedTuple):
    x: Any  # float32 [rows, stride]
    input_order: Any  # int64 [width]
    width: Any
    stride: Any
    output: Any  # shaped like `x`


def permute_columns(builder: Builder, isa: Isa) -> None:
    """A work item is a row."""
    op = builder.load_fields(builder.parameters[0], PermuteFields)
    row_offset = builder.parameters[1] * op.stride
    x, output = (address.to_pointer(F32) + row_offset for address in (op.x, op.output))
    for column in builder.range(0, op.width):
        output[column] = x[op.input_order.to_pointer(I64)[column]]
