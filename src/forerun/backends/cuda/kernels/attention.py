"""Tree attention over paged KV caches. See layout.py for the metadata.

A query sums its keys in position order, in blocks and splits at fixed positions, and merges the
splits from first to last. So its result doesn't depend on the slots of its ancestors, on the other
rows, or on who computes each split.
"""

import triton
import triton.language as tl

from forerun.backends.cuda import layout
from forerun.backends.cuda.kernels.kv_cache import BLOCK_SIZE, get_page, get_row_record
from forerun.backends.cuda.kernels.launch import wait_for_inputs

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that merging two empty results gives no NaN


@triton.jit
def _create_result(query_count: tl.constexpr, dim: tl.constexpr) -> tl.tensor:
    """Attention over no keys: each query's largest score, sum of weights, and weighted values."""
    max_score = tl.full([query_count], _NO_SCORE, tl.float32)
    return max_score, tl.zeros([query_count], tl.float32), tl.zeros([query_count, dim], tl.float32)


@triton.jit
def _merge_results(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Merging with an empty result changes no bit."""
    max_score = tl.maximum(first[0], second[0])
    first_scale = tl.exp2(first[0] - max_score)
    second_scale = tl.exp2(second[0] - max_score)
    weight_sum = first[1] * first_scale + second[1] * second_scale
    return (
        max_score,
        weight_sum,
        first[2] * first_scale[:, None] + second[2] * second_scale[:, None],
    )


@triton.jit
def _attend_range(
    query: tl.tensor,
    query_positions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    page_table: tl.tensor,
    path: tl.tensor,
    path_start: tl.tensor,
    key_offset: tl.tensor,
    scale: tl.float32,
    window: tl.int32,
    softcap: tl.constexpr,
    is_causal: tl.constexpr,
    kv_head_count: tl.constexpr,
    head_dim: tl.constexpr,
    uses_path: tl.constexpr,
) -> tl.tensor:
    query_count: tl.constexpr = query.shape[0]
    padded_dim: tl.constexpr = query.shape[1]
    lanes = tl.arange(0, padded_dim)[None, :]
    merged = _create_result(query_count, padded_dim)
    max_score, weight_sum, value_sum = _create_result(query_count, padded_dim)
    # `tl.sum` adds in an order that depends on the tile's shape, and a product with ones doesn't.
    ones = tl.full([BLOCK_SIZE, 16], 1.0, query.dtype)
    for block_start in tl.range(start, end, BLOCK_SIZE):
        positions = block_start + tl.arange(0, BLOCK_SIZE)
        if uses_path:
            on_path = (positions >= path_start) & (positions < end)
            slots = tl.load(path + positions - path_start, on_path, 0).to(tl.int32)
            slots = tl.where(on_path, slots, positions)
            pages = get_page(page_table, slots // BLOCK_SIZE, positions < end, query.dtype)
            slot_pointers = pages + slots % BLOCK_SIZE * head_dim
        else:
            page = get_page(page_table, block_start // BLOCK_SIZE, True, query.dtype)
            slot_pointers = page + tl.arange(0, BLOCK_SIZE) * head_dim
        pointers = slot_pointers[:, None] + key_offset + lanes
        mask = (positions[:, None] < end) & (lanes < head_dim)
        keys = tl.load(pointers, mask, 0.0)
        values = tl.load(pointers + kv_head_count * BLOCK_SIZE * head_dim, mask, 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2.0 * tl.sigmoid(scores * (2.0 / softcap)) - 1.0)  # tanh
        distances = query_positions[:, None] - positions[None, :]
        if is_causal:
            is_visible = distances.to(tl.uint32) < window.to(tl.uint32)
        else:
            is_visible = (distances < window) & (positions[None, :] < end)
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None]).to(query.dtype)
        rescale = tl.exp2(max_score - new_max)
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.max(tl.dot(weights, ones, input_precision="ieee"), 1)
        value_sum = tl.dot(weights, values, value_sum * rescale[:, None], input_precision="ieee")
        if not uses_path:  # An item with a path has one split.
            block_end = block_start + BLOCK_SIZE
            lowest_bit = block_end & -block_end
            is_split_end = block_end // layout.SPLIT_GROWTH <= lowest_bit
            if is_split_end & (lowest_bit >= layout.MIN_SPLIT_SIZE):
                merged = _merge_results(merged, (max_score, weight_sum, value_sum))
                max_score, weight_sum, value_sum = _create_result(query_count, padded_dim)
    return _merge_results(merged, (max_score, weight_sum, value_sum))


@triton.jit(do_not_specialize=["layer", "window"])
def attend(
    queries: tl.tensor,
    metadata: tl.tensor,
    partial_values: tl.tensor,
    partial_statistics: tl.tensor,
    scale: tl.float32,
    window: tl.int32,
    layer: tl.int32,
    softcap: tl.constexpr,
    is_causal: tl.constexpr,
    query_head_count: tl.constexpr,
    kv_head_count: tl.constexpr,
    head_dim: tl.constexpr,
    padded_dim: tl.constexpr,
    tile_size: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """Run work items for one KV head. `scale` and `softcap` include log2(e).

    An item covers one split, or a row's first several.
    """
    group_size: tl.constexpr = query_head_count // kv_head_count
    kv_head = tl.program_id(0)
    item_count = tl.load(metadata + layout.ITEM_COUNT).to(tl.int32)
    items = metadata + tl.load(metadata + layout.ITEM_OFFSET)
    key_offset = (layer * 2 * kv_head_count + kv_head) * (BLOCK_SIZE * head_dim)
    lanes = tl.arange(0, padded_dim)[None, :]
    for index in tl.range(tl.program_id(1), item_count, tl.num_programs(1), num_stages=1):
        item = items + (item_count - 1 - index) * layout.ITEM_SIZE  # a prompt's longest first
        first_query = tl.load(item + layout.FIRST_QUERY).to(tl.int32)
        query_count = tl.load(item + layout.QUERY_COUNT).to(tl.int32)
        query_indices = first_query + tl.minimum(tl.arange(0, tile_size), query_count - 1)
        rows = query_indices // group_size
        heads = kv_head * group_size + query_indices % group_size
        positions = tl.load(get_row_record(metadata, rows) + layout.POSITION).to(tl.int32)
        partials = tl.load(get_row_record(metadata, rows) + layout.FIRST_PARTIAL)
        partials = (partials + tl.load(item + layout.PARTIAL_INDEX)) * query_head_count + heads
        first_record = get_row_record(metadata, first_query // group_size)
        page_table = tl.load(first_record + layout.PAGE_TABLE)
        path = metadata + tl.load(first_record + layout.PATH_OFFSET)
        path_start = tl.load(item + layout.PATH_START).to(tl.int32)
        window_start = tl.maximum(tl.min(positions) + 1 - window, 0) // BLOCK_SIZE * BLOCK_SIZE
        start = tl.maximum(tl.load(item + layout.START).to(tl.int32), window_start)
        end = tl.load(item + layout.END).to(tl.int32)
        if is_causal:
            end = tl.minimum(end, tl.max(positions) + 1)

        wait_for_inputs(pdl)
        query_offsets = (rows * query_head_count + heads)[:, None] * head_dim + lanes
        query = tl.load(queries + query_offsets, lanes < head_dim, 0.0)
        inputs = (
            query,
            positions,
            start,
            end,
            page_table,
            path,
            path_start,
            key_offset,
            scale,
            window,
        )
        if path_start > 0:
            result = _attend_range(*inputs, softcap, is_causal, kv_head_count, head_dim, True)
        else:
            result = _attend_range(*inputs, softcap, is_causal, kv_head_count, head_dim, False)
        is_stored = tl.arange(0, tile_size) < query_count
        tl.store(partial_statistics + 2 * partials, result[0], is_stored)
        tl.store(partial_statistics + 2 * partials + 1, result[1], is_stored)
        value_out = partial_values + partials[:, None] * head_dim + lanes
        tl.store(value_out, result[2], is_stored[:, None] & (lanes < head_dim))


@triton.jit
def merge_splits(
    partial_values: tl.tensor,
    partial_statistics: tl.tensor,
    metadata: tl.tensor,
    sinks: tl.tensor,
    qkv: tl.tensor,
    out: tl.tensor,
    qkv_width: tl.constexpr,
    query_head_count: tl.constexpr,
    head_dim: tl.constexpr,
    padded_dim: tl.constexpr,
    heads_per_program: tl.constexpr,
    unroll_count: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """The attention output for some heads of one row. A padding row gets zeros.

    With an output gate, `qkv` has its logits after each query.
    """
    row = tl.program_id(0)
    heads = tl.program_id(1) * heads_per_program + tl.arange(0, heads_per_program)
    lanes = tl.arange(0, padded_dim)[None, :]
    first_partial = tl.load(get_row_record(metadata, row) + layout.FIRST_PARTIAL)
    partial_count = tl.load(get_row_record(metadata, row) + layout.PARTIAL_COUNT).to(tl.int32)
    merged = _create_result(heads_per_program, padded_dim)
    if sinks is not None:
        sink_scores = tl.load(sinks + heads, heads < query_head_count, 0.0).to(tl.float32)
        merged = sink_scores * _LOG2_E, merged[1] + 1.0, merged[2]
    wait_for_inputs(pdl)
    for first in range(0, partial_count, unroll_count):
        for offset in tl.static_range(unroll_count):  # unrolled, so that the loads overlap
            partials = (first_partial + first + offset) * query_head_count + heads
            mask = tl.where(first + offset < partial_count, heads < query_head_count, False)
            max_score = tl.load(partial_statistics + 2 * partials, mask, _NO_SCORE)
            weight_sum = tl.load(partial_statistics + 2 * partials + 1, mask, 0.0)
            value_pointers = partial_values + partials[:, None] * head_dim + lanes
            value_sum = tl.load(value_pointers, mask[:, None] & (lanes < head_dim), 0.0)
            merged = _merge_results(merged, (max_score, weight_sum, value_sum))
    result = merged[2] / tl.where(merged[1] == 0, 1.0, merged[1])[:, None]
    is_output = (heads[:, None] < query_head_count) & (lanes < head_dim)
    if qkv is not None:
        gate_offsets = row * qkv_width + (2 * heads[:, None] + 1) * head_dim + lanes
        result *= tl.sigmoid(tl.load(qkv + gate_offsets, is_output, 0.0).to(tl.float32))
    offsets = (row * query_head_count + heads)[:, None] * head_dim + lanes
    tl.store(out + offsets, result, is_output)
