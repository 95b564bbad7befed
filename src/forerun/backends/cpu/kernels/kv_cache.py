"""The KV cache's layout, and the kernel that writes it.

A page is [layer in its group][KV head][keys, values] for PAGE_SIZE slots. Keys are laid out
[dim][slot] and values [slot][dim], so that in both of attention's products each lane sums its own
terms in order. In int8, each matrix is followed by a float32 scale for each slot.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I8, I16, I32, I64, Builder, Pointer, Value
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import (
    DTYPE_BYTES,
    apply_hadamard,
    load_floats,
    narrow_floats,
)
from forerun.backends.cpu.kernels.rows import BatchFields, RowFields, load_row
from forerun.backends.cpu.memory import round_up
from forerun.backends.paged_storage import PAGE_SIZE


@dataclass(frozen=True)
class KVLayout:
    """The compile-time parameters of the attention kernels."""

    head_dim: int
    dtype: str  # of the cache

    @property
    def padded_head_dim(self) -> int:
        """The stride of a value vector: whole registers on every instruction set."""
        return round_up(self.head_dim, 16)

    @property
    def is_quantized(self) -> bool:
        return self.dtype == "int8"

    @property
    def element_bytes(self) -> int:
        return 1 if self.is_quantized else DTYPE_BYTES[self.dtype]

    @property
    def matrix_bytes(self) -> int:
        return PAGE_SIZE * self.padded_head_dim * self.element_bytes

    @property
    def head_page_bytes(self) -> int:
        """The size of one head's keys, or of its values, in one page."""
        return self.matrix_bytes + 4 * PAGE_SIZE * self.is_quantized

    def get_scale_pointer(self, matrix: Pointer) -> Pointer:
        return (matrix + self.matrix_bytes).view(F32)

    def load_elements(self, matrix: Pointer, index: Value, lane_count: int) -> Value:
        """Float32 lanes, without their scale."""
        if self.is_quantized:
            return (matrix + index).load(lane_count).to(F32)
        return load_floats(matrix, self.dtype, index, lane_count)

    def rotate(self, head: Value) -> Value:
        """An orthogonal transform that is its own inverse, and spreads outliers for int8."""
        if not self.is_quantized:
            return head
        block_size = math.gcd(self.head_dim, 64)
        return apply_hadamard(head, block_size) * (1 / math.sqrt(block_size))

    def encode_head(self, head: Value, matrix: Pointer, page_offset: Value) -> Value:
        """Return the elements to store in `matrix`, and write their scale if they have one."""
        if not self.is_quantized:
            return narrow_floats(head, self.dtype)
        head = self.rotate(head)
        scale = abs(head).reduce(Value.max) * (1 / 127) + 1e-30
        # The sum carries any NaN, which the maximum may drop.
        self.get_scale_pointer(matrix)[page_offset] = head.sum().fma(0.0, scale)
        return (head / scale).call_intrinsic("rint").to(I32).to(I8)


class ProjectionFields(NamedTuple):
    """Where the queries, keys or values are in a row of `qkv`, and how they are transformed."""

    column: Any
    head_stride: Any
    gain: Any  # float32 [norm_head_count * head_dim], or 0 for no RMSNorm
    norm_head_count: Any  # consecutive heads that are normalized together
    epsilon: Any  # address of a float32
    rope_tables: Any  # see `RopeTables.addresses`; 0 for no RoPE
    rotary_dim: Any


class AttentionFields(NamedTuple):
    state: Any
    qkv: Any  # float32 [rows, qkv_stride]
    qkv_stride: Any
    queries: Any  # this and the next two are addresses of `ProjectionFields`
    keys: Any
    values: Any
    query_head_count: Any
    kv_head_count: Any
    group_index: Any  # this and the next are the layer's `StateLocation`
    index_in_group: Any
    tiles: Any  # address of `TileFields`
    window: Any
    scalars: Any  # address of float32s: the scale of scores, and their softcap or 0
    sinks: Any  # float32 [query_head_count], or 0
    has_output_gate: Any
    is_causal: Any
    output: Any  # float32 [rows, output_stride]
    output_stride: Any


def get_head_pointer(
    op: AttentionFields, projection: ProjectionFields, row_index: Value, head: Value
) -> Pointer:
    column = projection.column + head * projection.head_stride
    pointer: Pointer = op.qkv.to_pointer(F32) + row_index * op.qkv_stride + column
    return pointer


def get_rope_entry(projection: ProjectionFields, row: RowFields) -> Pointer:
    """The row's entry in `RopeTables`."""
    table = projection.rope_tables.to_pointer(I64)[row.uses_long_rope].to_pointer(F32)
    entry: Pointer = table + row.position * (projection.rotary_dim + 1)
    return entry


def load_head(
    builder: Builder,
    op: AttentionFields,
    projection: ProjectionFields,
    row_index: Value,
    row: RowFields,
    head: Value,
    head_dim: int,
) -> Value:
    """One head of a row, after the optional RMSNorm and RoPE."""
    vector = builder.allocate_array(F32, head_dim)
    vector[0] = get_head_pointer(op, projection, row_index, head).load(head_dim)
    with builder.if_then(projection.gain.not_equals(0)):
        head_offset = head % projection.norm_head_count
        squares = builder.create_variable(builder.zeros(head_dim))
        for other in builder.range(0, projection.norm_head_count):
            x = get_head_pointer(op, projection, row_index, head - head_offset + other)
            squares.value += x.load(head_dim) * x.load(head_dim)
        mean_square = squares.value.sum() * (1 / head_dim) / projection.norm_head_count.to(F32)
        variance = mean_square + projection.epsilon.to_pointer(F32)[0]
        gain = (projection.gain.to_pointer(F32) + head_offset * head_dim).load(head_dim)
        vector[0] = vector.load(head_dim) / variance.call_intrinsic("sqrt") * gain
    with builder.if_then(projection.rope_tables.not_equals(0)):
        _apply_rope(builder, vector, get_rope_entry(projection, row), projection.rotary_dim // 2)
    return vector.load(head_dim)


def _apply_rope(builder: Builder, vector: Pointer, angles: Pointer, half_dim: Value) -> None:
    def rotate_lanes(index: Value, lane_count: int) -> None:
        cos, sin = ((angles + index + offset).load(lane_count) for offset in (0, half_dim))
        low, high = ((vector + index + offset).load(lane_count) for offset in (0, half_dim))
        vector[index] = low * cos - high * sin
        vector[index + half_dim] = high * cos + low * sin

    vector_end = half_dim // 8 * 8
    for index in builder.range(0, vector_end, 8):
        rotate_lanes(index, 8)
    for index in builder.range(vector_end, half_dim):
        rotate_lanes(index, 0)


def get_key_pointer(
    layout: KVLayout, op: AttentionFields, row: RowFields, head: Value, page: Value
) -> Pointer:
    """The start of a head's keys in a page. Its values start `head_page_bytes` later."""
    page_table = row.states.to_pointer(I64)[op.group_index].to_pointer(I64)
    head_index = op.index_in_group * op.kv_head_count + head
    keys: Pointer = page_table[page].to_pointer(I8) + head_index * (2 * layout.head_page_bytes)
    return keys


def write_kv_cache(builder: Builder, isa: Isa, layout: KVLayout) -> None:
    """Write every row's key and value to the KV cache. A work item is a KV head."""
    op = builder.load_fields(builder.parameters[0], AttentionFields)
    head = builder.parameters[1]
    head_dim = layout.head_dim
    state = builder.load_fields(op.state, BatchFields)
    projections = [builder.load_fields(x, ProjectionFields) for x in (op.keys, op.values)]
    element_type = {1: I8, 2: I16, 4: F32}[layout.element_bytes]
    narrowed_key = builder.allocate_array(element_type, head_dim)
    for row_index in builder.range(0, state.row_count):
        row = load_row(builder, state, row_index)
        key, value = (
            load_head(builder, op, projection, row_index, row, head, head_dim)
            for projection in projections
        )
        keys = get_key_pointer(layout, op, row, head, row.slot // PAGE_SIZE)
        page_offset = row.slot % PAGE_SIZE
        narrowed_key[0] = layout.encode_head(key, keys, page_offset)
        for channel in builder.range(0, head_dim):
            keys.view(element_type)[channel * PAGE_SIZE + page_offset] = narrowed_key[channel]
        values = keys + layout.head_page_bytes
        narrowed_value = layout.encode_head(value, values, page_offset)
        values.view(element_type)[page_offset * layout.padded_head_dim] = narrowed_value
