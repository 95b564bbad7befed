"""Kernels that complete the rows' records and write the KV cache. See layout.py for the metadata.

A page is [layer in its group][keys, values][KV head][slot][dim].
"""

import triton
import triton.language as tl

from forerun.backends.cuda import layout
from forerun.backends.cuda.kernels.launch import wait_for_inputs
from forerun.backends.cuda.kernels.rowwise import load_sum

BLOCK_SIZE = tl.constexpr(layout.KEY_BLOCK_SIZE)


@triton.jit
def get_row_record(metadata: tl.tensor, row: tl.tensor) -> tl.tensor:
    return metadata + layout.HEADER_SIZE + row * layout.ROW_SIZE


@triton.jit
def get_page(
    page_table: tl.tensor, page_index: tl.tensor, mask: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    address = tl.load(page_table.to(tl.pointer_type(tl.int64)) + page_index, mask, 0)
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def resolve_rows(
    metadata: tl.tensor,
    frequencies: tl.tensor,
    rotations: tl.tensor,
    amplitude: tl.float32,
    query_beta: tl.float32,
    query_period: tl.constexpr,
    half_dim: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Complete the record of a row that only the device knew, and find each row's RoPE rotation.

    A row of `rotations` has the cosines, the sines and the queries' scale.
    It runs first, and without PDL, so that later kernels may read the metadata at once.
    """
    row = tl.program_id(0)
    record = get_row_record(metadata, row)
    position = tl.load(record + layout.POSITION)
    distance_count = tl.load(record + layout.DISTANCE_COUNT)
    if distance_count > 0:
        columns = tl.arange(0, layout.MAX_DISTANCE_COUNT)
        address = tl.load(record + layout.DISTANCES_ADDRESS).to(tl.pointer_type(tl.int8))
        distances = tl.load(address + columns, columns < distance_count, 0).to(tl.int64)
        depth = tl.max(distances)
        path = metadata + tl.load(record + layout.PATH_OFFSET)
        slots = tl.load(record + layout.FIRST_DISTANCE_SLOT) + columns
        tl.store(path + depth - distances, slots, distances > 0)
        token = tl.load(tl.load(record + layout.TOKEN_ADDRESS).to(tl.pointer_type(tl.int64)))
        position += depth - 1
        tl.debug_barrier()  # every thread has read the record
        tl.store(record + layout.TOKEN, tl.maximum(token, 0))  # -1 is a failed sample
        tl.store(record + layout.POSITION, position)
        tl.store(record + layout.DISTANCE_COUNT, 0)
    if frequencies is not None:
        lanes = tl.arange(0, block_size)
        frequencies += tl.load(record + layout.USES_LONG_ROPE) * half_dim
        angles = position.to(tl.float32) * tl.load(frequencies + lanes, lanes < half_dim, 0.0)
        cosines = rotations + row * (2 * half_dim + 1) + lanes
        tl.store(cosines, tl.cos(angles) * amplitude, lanes < half_dim)
        tl.store(cosines + half_dim, tl.sin(angles) * amplitude, lanes < half_dim)
        query_scale = 1.0 + query_beta * tl.log(1.0 + (position // query_period).to(tl.float32))
        tl.store(rotations + row * (2 * half_dim + 1) + 2 * half_dim, query_scale)


@triton.jit(do_not_specialize=["split_count", "has_residual", "layer"])
def write_kv_cache(
    partials: tl.tensor,
    residual: tl.tensor,
    split_count: tl.int32,
    has_residual: tl.int32,
    metadata: tl.tensor,
    rotations: tl.tensor,
    gains: tl.tensor,
    queries: tl.tensor,
    epsilon: tl.float32,
    layer: tl.int32,
    head_count: tl.constexpr,
    query_head_count: tl.constexpr,
    kv_head_count: tl.constexpr,
    head_dim: tl.constexpr,
    rotary_dim: tl.constexpr,
    query_stride: tl.constexpr,
    value_column: tl.constexpr,
    width: tl.constexpr,
    normalized_head_count: tl.constexpr,
    heads_per_program: tl.constexpr,
    block_size: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """Complete, normalize and rotate some heads of one row's QKV product.

    A lane holds the two channels that RoPE mixes, or two that it leaves unchanged. Queries go to
    `queries`, and keys and values to the cache.
    """
    terms = partials, residual, split_count, tl.num_programs(0), has_residual
    half_dim: tl.constexpr = (head_dim + 1) // 2
    first_value_head: tl.constexpr = query_head_count + kv_head_count
    row = tl.program_id(0)
    heads = (tl.program_id(1) * heads_per_program + tl.arange(0, heads_per_program))[:, None]
    lanes = tl.arange(0, block_size)[None, :]
    is_rotated = lanes < rotary_dim // 2
    low_channels = tl.where(is_rotated, lanes, lanes + rotary_dim // 2)
    high_channels = tl.where(is_rotated, lanes + rotary_dim // 2, lanes + half_dim)
    low_mask = (heads < head_count) & (lanes < half_dim)
    high_mask = (heads < head_count) & (lanes < head_dim - half_dim)
    is_query = heads < query_head_count
    is_value = heads >= first_value_head
    record = get_row_record(metadata, row)
    slot = tl.load(record + layout.SLOT)
    page_table = tl.load(record + layout.PAGE_TABLE)
    page = get_page(page_table, slot // BLOCK_SIZE, page_table != 0, queries.dtype.element_ty)

    wait_for_inputs(pdl)
    # With an output gate, `query_stride` is twice `head_dim`.
    columns = heads * head_dim + tl.minimum(heads, query_head_count) * (query_stride - head_dim)
    columns = tl.where(is_value, value_column + (heads - first_value_head) * head_dim, columns)
    low = load_sum(terms, width, row, columns + low_channels, low_mask)
    high = load_sum(terms, width, row, columns + high_channels, high_mask)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / head_dim + epsilon)[:, None]
        is_normalized = heads < normalized_head_count
        head_gains = gains + tl.where(is_query, 0, tl.where(is_value, 2, 1)) * head_dim
        low_gains = tl.load(head_gains + low_channels, low_mask & is_normalized)
        high_gains = tl.load(head_gains + high_channels, high_mask & is_normalized)
        low = tl.where(is_normalized, low * scale * low_gains, low)
        high = tl.where(is_normalized, high * scale * high_gains, high)
    if rotations is not None:
        entry = rotations + row * (rotary_dim + 1)
        cosines = tl.load(entry + lanes, is_rotated, 1.0)
        sines = tl.load(entry + rotary_dim // 2 + lanes, is_rotated, 0.0)
        query_scale = tl.where(is_query, tl.load(entry + rotary_dim), 1.0)
        rotated_low = tl.where(is_value, low, (low * cosines - high * sines) * query_scale)
        high = tl.where(is_value, high, (high * cosines + low * sines) * query_scale)
        low = rotated_low

    query_out = queries + (row * query_head_count + heads) * head_dim
    tl.store(query_out + low_channels, low, low_mask & is_query)
    tl.store(query_out + high_channels, high, high_mask & is_query)
    cache_heads = layer * 2 * kv_head_count + heads - query_head_count
    cache_out = page + (cache_heads * BLOCK_SIZE + slot % BLOCK_SIZE) * head_dim
    is_cached = tl.where(page_table != 0, heads >= query_head_count, False)
    tl.store(cache_out + low_channels, low, low_mask & is_cached)
    tl.store(cache_out + high_channels, high, high_mask & is_cached)
