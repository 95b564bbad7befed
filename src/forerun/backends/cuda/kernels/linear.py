"""The matmul kernels. See weights.py for the layout of a weight.

A row's sum runs over the inputs in order, in splits that depend on the weight's shape only. Tile
sizes therefore change the speed and never the bits.
"""

import triton
import triton.language as tl

from forerun.backends.cuda.kernels.dequantization import (
    PANEL_SIZE,
    QUANTIZED_TILE_SIZE,
    load_quantized_tile,
)
from forerun.backends.cuda.kernels.launch import wait_for_inputs

GATE_INTERLEAVE = tl.constexpr(8)  # a thread holds outputs n and n + 8, so gating needs no shuffle


@triton.jit
def _multiply_split(
    x_rows: tl.tensor,
    weight: tl.tensor,
    terms: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    start: tl.int32,
    split_size: tl.int32,
    input_size: tl.int32,
    padded_input_size: tl.int32,
    code_format: tl.constexpr,
    block_k: tl.constexpr,
    eviction_policy: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows] over `split_size` inputs. With the weight on the left, 8 rows fill a tile."""
    dtype: tl.constexpr = x_rows.dtype.element_ty
    total = tl.zeros([outputs.shape[0], x_rows.shape[1]], tl.float32)
    panel = (outputs // PANEL_SIZE).to(tl.int64)
    lane = outputs % PANEL_SIZE
    for step in tl.range(split_size // block_k):
        first_input = tl.multiple_of(start + step * block_k, block_k)
        inputs = first_input + tl.arange(0, block_k)
        if code_format is None:
            row_offsets = panel * PANEL_SIZE * padded_input_size + lane * 64
            input_offsets = inputs // 64 * (PANEL_SIZE * 64) + inputs % 64
            pointers = weight + row_offsets[:, None] + input_offsets[None, :]
            tile = tl.load(pointers, eviction_policy=eviction_policy)
        else:
            tl.static_assert(block_k == QUANTIZED_TILE_SIZE)
            tile = load_quantized_tile(
                weight, terms, outputs, first_input, padded_input_size, code_format, dtype
            )
        x = tl.load(x_rows + inputs[:, None], inputs[:, None] < input_size, 0.0)
        total = tl.dot(tile, x, total, input_precision="ieee")
    if bias is not None:
        total += tl.where(start == 0, tl.load(bias + outputs), 0.0)[:, None]
    return total


@triton.jit
def _prefetch_streams(
    weight_address: tl.int64, stream_count: tl.int32, stream_bytes: tl.int32, byte_count: tl.int32
) -> None:
    """Load into L2 the first `byte_count` bytes that each program of the next matmul will read."""
    program_count = tl.num_programs(1) * tl.num_programs(2)
    program = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    for first in range(0, stream_count, 128 * program_count):
        stream = first + tl.arange(0, 128) * program_count + program
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0;"
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [
                weight_address + stream.to(tl.int64) * stream_bytes,
                tl.where(stream < stream_count, byte_count, 0),
            ],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "silu":
        return x * tl.sigmoid(x)
    elif activation == "gelu_tanh":
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(activation == "relu")
        return tl.where(x < 0, 0.0, x)


@triton.jit
def _activate_outputs(
    total: tl.tensor,
    activation: tl.constexpr,
    gated: tl.constexpr,
    swiglu: tl.constexpr,
) -> tl.tensor:
    """Apply the activation and the gate, which halves the outputs."""
    if gated:
        output_count: tl.constexpr = total.shape[0] // 2
        row_count: tl.constexpr = total.shape[1]
        blocks = tl.reshape(total, [output_count // GATE_INTERLEAVE, 2, GATE_INTERLEAVE, row_count])
        gate, up = tl.split(tl.permute(blocks, 0, 2, 3, 1))
        if swiglu is None:
            product = _activate(gate, activation) * up
        else:  # `tl.minimum` would drop a NaN
            gate = tl.where(gate > swiglu.limit, swiglu.limit, gate)
            up = tl.where(up > swiglu.limit, swiglu.limit, up)
            up = tl.where(up < -swiglu.limit, -swiglu.limit, up)
            product = gate * tl.sigmoid(gate * swiglu.alpha) * (up + 1.0)
        return tl.reshape(product, [output_count, row_count])
    elif activation is not None:
        return _activate(total, activation)
    else:
        return total


@triton.jit(
    do_not_specialize=[
        "row_count",
        "serial_split_count",
        "next_address",
        "next_stream_count",
        "next_stream_bytes",
        "prefetch_bytes",
    ]
)
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor,
    offsets: tl.tensor,
    suboffsets: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.int32,
    input_size: tl.int32,
    output_size: tl.int32,
    output_stride: tl.int32,
    padded_input_size: tl.int32,
    split_size: tl.int32,
    serial_split_count: tl.int32,
    next_address: tl.int64,
    next_stream_count: tl.int32,
    next_stream_bytes: tl.int32,
    prefetch_bytes: tl.int32,
    code_format: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    serial_splits: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """out[split, row, output], on a grid of (row tiles, output tiles, splits).

    With `serial_splits`, one program adds all splits, in the order that a later kernel would.
    The first split includes the bias. A weight with an activation has no other.
    """
    rows = tl.program_id(0) * block_m + tl.arange(0, block_m)
    outputs = tl.program_id(1) * block_n + tl.arange(0, block_n)
    split = tl.program_id(2)
    x_rows = x + tl.minimum(rows, row_count - 1)[None, :] * input_size
    # A weight that one tile of rows reads must not evict activations, or the next weight.
    policy: tl.constexpr = "evict_first" if block_m <= 64 else ""
    terms = scales, subscales, offsets, suboffsets
    sizes = split_size, input_size, padded_input_size
    wait_for_inputs(pdl)
    if serial_splits:
        total = tl.zeros([block_n, block_m], tl.float32)
        for index in range(serial_split_count):
            start = index * split_size
            total += _multiply_split(
                x_rows, weight, terms, bias, outputs, start, *sizes, code_format, block_k, policy
            )
    else:
        start = split * split_size
        total = _multiply_split(
            x_rows, weight, terms, bias, outputs, start, *sizes, code_format, block_k, policy
        )
    if pdl:  # noqa: SIM102  # the instruction exists where PDL does
        if prefetch_bytes > 0:  # keeps DRAM busy during the small kernels between two matmuls
            _prefetch_streams(next_address, next_stream_count, next_stream_bytes, prefetch_bytes)

    result = _activate_outputs(total, activation, gated, None)
    columns = tl.program_id(1) * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    pointers = out + (split * row_count + rows[None, :]).to(tl.int64) * output_stride + columns
    tl.store(pointers, result, (rows[None, :] < row_count) & (columns < output_size))


@triton.jit
def multiply_experts(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    subscales: tl.tensor,
    offsets: tl.tensor,
    suboffsets: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tile_experts: tl.tensor,
    tile_choices: tl.tensor,
    matrix_indices: tl.tensor,
    input_size: tl.int32,
    output_size: tl.int32,
    padded_input_size: tl.int32,
    padded_output_size: tl.int32,
    choices_per_input: tl.constexpr,
    code_format: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    swiglu: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """out[choice, output], on a grid of (tiles of choices, output tiles). See experts.py.

    `matrix_indices` has each expert's index in the stacked `weight`, or -1 if it is in another.
    """
    wait_for_inputs(pdl)
    expert = tl.load(tile_experts + tl.program_id(0))
    matrix_index = tl.load(matrix_indices + expert, expert >= 0, -1)
    if matrix_index >= 0:
        choices = tl.load(tile_choices + tl.program_id(0) * block_m + tl.arange(0, block_m))
        x_rows = x + (tl.maximum(choices, 0) // choices_per_input)[None, :] * input_size
        first_output = tl.multiple_of(matrix_index * padded_output_size, block_n)
        outputs = first_output + tl.program_id(1) * block_n + tl.arange(0, block_n)
        terms = scales, subscales, offsets, suboffsets
        sizes = padded_input_size, input_size, padded_input_size
        total = _multiply_split(
            x_rows, weight, terms, bias, outputs, 0, *sizes, code_format, block_k, ""
        )
        result = _activate_outputs(total, activation, gated, swiglu)
        columns = tl.program_id(1) * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
        pointers = out + choices[None, :].to(tl.int64) * output_size + columns
        tl.store(pointers, result, (choices[None, :] >= 0) & (columns < output_size))
