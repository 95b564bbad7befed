"""Kernels between matmuls: they complete one's float32 sums, and prepare the next one's inputs."""

import triton
import triton.language as tl

from forerun.backends.cuda.kernels.dequantization import concatenate_columns
from forerun.backends.cuda.kernels.launch import wait_for_inputs

MAX_SPLITS = tl.constexpr(8)


@triton.jit
def load_sum(
    terms: tl.tensor, width: tl.constexpr, row: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The splits of a product in order, then the residual."""
    partials, residual, split_count, row_count, has_residual = terms
    total = tl.zeros(columns.shape, tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        offsets = (split * row_count + row).to(tl.int64) * width + columns
        total += tl.load(partials + offsets, tl.where(split < split_count, mask, False), 0.0)
    residual_mask = tl.where(has_residual != 0, mask, False)
    return total + tl.load(residual + row * width + columns, residual_mask, 0.0)


@triton.jit(do_not_specialize=["split_count", "has_residual"])
def add(
    partials: tl.tensor,
    residual: tl.tensor,
    split_count: tl.int32,
    has_residual: tl.int32,
    out: tl.tensor,
    width: tl.int32,
    block_size: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    terms = partials, residual, split_count, tl.num_programs(0), has_residual
    row = tl.program_id(0)
    columns = tl.program_id(1) * block_size + tl.arange(0, block_size)
    wait_for_inputs(pdl)
    total = load_sum(terms, width, row, columns, columns < width)
    tl.store(out + row * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["split_count", "has_residual"])
def add_and_normalize(
    partials: tl.tensor,
    residual: tl.tensor,
    split_count: tl.int32,
    has_residual: tl.int32,
    sum_out: tl.tensor,
    normalized_out: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    transform: tl.tensor,
    epsilon: tl.float32,
    width: tl.constexpr,
    output_width: tl.constexpr,
    block_size: tl.constexpr,
    centered: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """Passes of every size share one binary, and so one order of reduction: `split_count` and the
    flags must stay run-time values."""
    terms = partials, residual, split_count, tl.num_programs(0), has_residual
    row = tl.program_id(0)
    columns = tl.arange(0, block_size)
    mask = columns < width
    gains = tl.load(gain + columns, mask).to(tl.float32)
    wait_for_inputs(pdl)
    x = load_sum(terms, width, row, columns, mask)
    tl.store(sum_out + row * width + columns, x, mask)
    if centered:
        x = tl.where(mask, x - tl.sum(x) / width, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * gains
    if shift is not None:
        x += tl.load(shift + columns, mask).to(tl.float32)
    if transform is not None:
        x = _apply_transform(tl.where(mask, x, 0.0), transform, columns, output_width)
    tl.store(normalized_out + row * output_width + columns, x, columns < output_width)


@triton.jit
def transform_rows(
    x: tl.tensor,
    transforms: tl.tensor,
    row_experts: tl.tensor,
    matrix_indices: tl.tensor,
    out: tl.tensor,
    width: tl.int32,
    output_width: tl.int32,
    block_size: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """With `row_experts`, a row takes the transform of its expert's matrix, if that has one."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * block_size + tl.arange(0, block_size)
    wait_for_inputs(pdl)
    if row_experts is not None:
        matrix_index = tl.load(matrix_indices + tl.load(row_experts + row))
        transforms += tl.maximum(matrix_index, 0) * 2 * output_width
    values = tl.load(x + row * width + columns, columns < width, 0.0).to(tl.float32)
    values = _apply_transform(values, transforms, columns, output_width)
    tl.store(out + row * output_width + columns, values, columns < output_width)


@triton.jit
def _apply_transform(
    x: tl.tensor, transform: tl.tensor, columns: tl.tensor, width: tl.int32
) -> tl.tensor:
    """See `DeviceMatrix.input_transform`. Each stage is elementwise, so its sums have one order."""
    center = tl.load(transform + columns, columns < width, 0.0)
    balance = tl.load(transform + width + columns, columns < width, 1.0)
    group_count: tl.constexpr = x.shape[0] // 64
    groups = tl.reshape((x - center) / balance, [group_count, 64])
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(groups, [group_count, 32, 2]))
        groups = concatenate_columns(even + odd, even - odd)
    return tl.reshape(groups * 0.125, x.shape)
