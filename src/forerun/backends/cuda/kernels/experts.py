"""Kernels that route rows to experts, and combine the experts' outputs.

A choice is one row's selection of one expert, with the index row * active_count + rank. A tile
holds choices of one expert, padded with -1, and is a tile of rows to the matmul.
"""

import triton
import triton.language as tl

from forerun.backends.cuda.kernels.launch import wait_for_inputs
from forerun.backends.cuda.kernels.sampling import (
    NO_CANDIDATE,
    decode_index,
    encode_candidates,
)

_SCAN_SIZE = tl.constexpr(512)


@triton.jit
def select_experts(
    router_logits: tl.tensor,
    expert_scales: tl.tensor,
    choice_experts: tl.tensor,
    choice_weights: tl.tensor,
    expert_count: tl.constexpr,
    active_count: tl.constexpr,
    renormalizes: tl.constexpr,
    block_size: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """One row's choices and their weights. See `Routing`."""
    row = tl.program_id(0)
    experts = tl.arange(0, block_size)
    is_expert = experts < expert_count
    scales = tl.load(expert_scales + experts, is_expert, 0.0)
    wait_for_inputs(pdl)
    logits = tl.load(router_logits + row * expert_count + experts, is_expert, float("-inf"))
    candidates = tl.where(is_expert, encode_candidates(logits, experts), NO_CANDIDATE)
    ranks = tl.full([block_size], active_count, tl.int32)
    for rank in range(active_count):
        is_best = experts == decode_index(tl.max(candidates))
        ranks = tl.where(is_best, rank, ranks)
        candidates = tl.where(is_best, NO_CANDIDATE, candidates)
    is_selected = ranks < active_count
    weights = tl.exp(logits - tl.max(logits))
    total = tl.sum(tl.where(is_selected, weights, 0.0) if renormalizes else weights)
    tl.store(choice_experts + row * active_count + ranks, experts, is_selected)
    tl.store(choice_weights + row * active_count + ranks, weights / total * scales, is_selected)


@triton.jit(do_not_specialize=["choice_count", "max_tile_count"])
def group_choices(
    choice_experts: tl.tensor,
    tile_experts: tl.tensor,
    tile_choices: tl.tensor,
    choice_count: tl.int32,
    max_tile_count: tl.int32,
    tile_size: tl.constexpr,
    bin_count: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """A counting sort, in which each program fills the tiles of one expert.

    An unused tile gets the expert -1. `bin_count` exceeds the number of experts.
    """
    expert = tl.program_id(0)
    expert_count = tl.num_programs(0)
    lanes = tl.arange(0, _SCAN_SIZE)
    bins = tl.arange(0, bin_count)
    counts = tl.zeros([bin_count], tl.int32)
    wait_for_inputs(pdl)
    for start in range(0, choice_count, _SCAN_SIZE):
        experts = tl.load(
            choice_experts + start + lanes, start + lanes < choice_count, expert_count
        )
        counts += tl.histogram(experts, bin_count)
    tile_counts = (counts + (tile_size - 1)) // tile_size
    slot = tl.sum(tl.where(bins < expert, tile_counts, 0)) * tile_size
    for start in range(0, choice_count, _SCAN_SIZE):
        choices = start + lanes
        is_own = tl.load(choice_experts + choices, choices < choice_count, -1) == expert
        slots = slot + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(tile_choices + slots, choices, is_own)
        tl.store(tile_experts + slots // tile_size, expert, is_own & (slots % tile_size == 0))
        slot += tl.sum(is_own.to(tl.int32))
    padding = tl.arange(0, tile_size)
    tl.store(tile_choices + slot + padding, -1, padding < (-slot & (tile_size - 1)))
    if expert == expert_count - 1:
        for start in range((slot + (tile_size - 1)) // tile_size, max_tile_count, _SCAN_SIZE):
            tl.store(tile_experts + start + lanes, -1, start + lanes < max_tile_count)


@triton.jit
def combine_outputs(
    expert_outputs: tl.tensor,
    choice_weights: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    width: tl.int32,
    active_count: tl.constexpr,
    block_size: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """scale * the weighted sum of a row's outputs, in rank order."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * block_size + tl.arange(0, block_size)
    total = tl.zeros([block_size], tl.float32)
    wait_for_inputs(pdl)
    for rank in tl.static_range(active_count):
        choice = row * active_count + rank
        outputs = tl.load(expert_outputs + choice * width + columns, columns < width)
        total += tl.load(choice_weights + choice) * outputs
    tl.store(out + row * width + columns, total * scale, columns < width)
