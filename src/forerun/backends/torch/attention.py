"""Tree attention in plain torch."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from forerun.backends.base import Attention, Rope, SequenceMetadata


class AttentionMask(NamedTuple):
    first_slot: int  # no row attends to an earlier one
    is_visible: torch.Tensor  # bool [rows, slots from `first_slot`]


def compute_rope_table(rope: Rope, positions: torch.Tensor, is_long: bool = False) -> torch.Tensor:
    """float32 [positions, rotary_dim + 1]: the cosines, the sines, and the queries' scale."""
    frequencies = rope.long_frequencies if is_long and rope.long_frequencies else rope.frequencies
    angles = positions[:, None].float() * torch.tensor(frequencies, device=positions.device)
    query_scales = torch.ones(len(positions), device=positions.device)
    if scaling := rope.query_scaling:
        query_scales += scaling.beta * (positions // scaling.period).log1p()
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
    return torch.cat([rotations, query_scales[:, None]], dim=1)


def apply_rope(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """`x` is [rows, heads, dim], and `table` has the rows' entries of `compute_rope_table`."""
    cos, sin = table[:, None, :-1].chunk(2, dim=2)
    half_dim = cos.shape[2]
    low, high, unrotated = x.split([half_dim, half_dim, x.shape[2] - 2 * half_dim], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], 2).to(x.dtype)


def build_attention_mask(sequence: SequenceMetadata, window: int | None) -> np.ndarray:
    """bool [rows, slots]: the slots that each of a sequence's rows attends to."""
    mask = np.zeros((len(sequence.tokens), sequence.first_slot + len(sequence.tokens)), bool)
    for row, position in enumerate(sequence.positions):
        slot = sequence.first_slot + row
        window_start = max(position + 1 - window, 0) if window else 0
        while slot != position:
            mask[row, slot] = position >= window_start
            slot = sequence.parent_slots[slot]
            position -= 1
        mask[row, window_start : position + 1] = True
    return mask


def create_window_mask(
    sequence: SequenceMetadata, window: int | None, is_causal: bool, device: torch.device
) -> AttentionMask:
    mask = build_attention_mask(sequence, window)
    if not is_causal:
        mask = np.logical_or.accumulate(mask, axis=1)
    first_slot = int(mask.any(axis=0).argmax())
    return AttentionMask(first_slot, torch.from_numpy(mask[:, first_slot:]).to(device))


def compute_attention(
    queries: torch.Tensor, cache: torch.Tensor, is_visible: torch.Tensor, attention: Attention
) -> torch.Tensor:
    """`queries` and the result are [rows, heads, dim]; `cache` is [2, KV heads, slots, dim]."""
    row_count, head_count, head_dim = queries.shape
    kv_head_count = cache.shape[1]
    # A KV head's query heads become rows: with a mask, `enable_gqa` has no fused kernel.
    grouped_queries = queries.transpose(0, 1).reshape(1, kv_head_count, -1, head_dim)
    mask = is_visible.repeat(head_count // kv_head_count, 1)
    keys, values = cache[:1], cache[1:]
    if attention.softcap is None and attention.sinks is None:
        attended = functional.scaled_dot_product_attention(
            grouped_queries, keys, values, mask, scale=attention.scale
        )
    else:
        scores = (grouped_queries @ keys.mT).float() * attention.scale
        scores = apply_softcap(scores, attention.softcap).masked_fill(~mask, -torch.inf)
        if attention.sinks is not None:
            sinks = attention.sinks.repeat_interleave(row_count).view(1, kv_head_count, -1, 1)
            scores = torch.cat([scores, sinks], dim=3)
        attended = scores.softmax(3)[..., : mask.shape[1]].to(values.dtype) @ values
    return attended.reshape(head_count, row_count, head_dim).transpose(0, 1)


def apply_softcap(x: torch.Tensor, softcap: float | None) -> torch.Tensor:
    return x if softcap is None else (x / softcap).tanh() * softcap


def gate_and_merge_heads(
    attended: torch.Tensor, gates: torch.Tensor, attention: Attention
) -> torch.Tensor:
    """[rows, heads, head_dim] to [rows, width]. `gates` is empty without an output gate."""
    return (attended * gates.sigmoid() if attention.has_output_gate else attended).flatten(1)
