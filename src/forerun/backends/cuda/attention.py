"""Launches the attention kernels for the layers of one state group."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from forerun.backends.base import Attention, Rope
from forerun.backends.cuda.kernels import attention as attention_kernels
from forerun.backends.cuda.kernels import kv_cache as cache_kernels
from forerun.backends.cuda.kernels.launch import (
    UNFUSED_ARITHMETIC,
    divide_rounding_up,
    get_launch_options,
    round_up_to_power_of_2,
)
from forerun.backends.cuda.metadata import PassMetadata
from forerun.backends.state import StateLocation

_HEADS_PER_PROGRAM = 4
ATTENTION_OPTIONS = {"num_warps": 4, "num_stages": 3}


@dataclass(frozen=True)
class DeviceAttention:
    config: Attention  # with its tensors on the device
    location: StateLocation
    # float32 [queries, possibly keys, possibly values; head_dim], if the norms cover one head each.
    head_gains: torch.Tensor | None

    @classmethod
    def create(cls, config: Attention, location: StateLocation) -> "DeviceAttention":
        gains = None
        if config.query_norm and len(config.query_norm.gain) == config.kv.head_dim:
            norms = config.query_norm, config.key_norm, config.value_norm
            gains = torch.stack([norm.gain.float() for norm in norms if norm])
        assert config.value_norm is None or (gains is not None and config.key_norm is not None)
        assert gains is not None or not (config.query_norm and config.has_output_gate)
        return cls(config, location, gains)


class Queries(NamedTuple):
    heads: torch.Tensor  # normalized and rotated
    qkv: torch.Tensor | None  # the projection, if it has an output gate's logits


class AttentionLauncher:
    def __init__(self, metadata: PassMetadata, row_count: int, dtype: torch.dtype) -> None:
        """Completes the rows' records, so it must precede every other kernel of the pass."""
        self.metadata = metadata
        self._row_count = row_count
        self._dtype = dtype
        self._device = metadata.array.device
        self._options = get_launch_options(self._device)
        ropes: list[Rope | None] = [*metadata.rope_frequencies] or [None]
        self._rotations = {rope: self._resolve_rows(rope) for rope in ropes}

    def write_kv_cache(self, qkv_terms: tuple[Any, ...], weight: DeviceAttention) -> torch.Tensor:
        """Returns the queries, normalized and rotated."""
        config = weight.config
        kv_head_count = config.kv.kv_head_count
        query_width = config.query_head_count * config.kv.head_dim
        queries = torch.empty(self._row_count, query_width, dtype=self._dtype, device=self._device)
        head_count = config.query_head_count + (0 if config.shares_kv else 2 * kv_head_count)
        kv_norm_count = (config.key_norm is not None) + (config.value_norm is not None)
        grid = self._row_count, divide_rounding_up(head_count, _HEADS_PER_PROGRAM)
        cache_kernels.write_kv_cache[grid](
            *qkv_terms,
            self.metadata.array,
            self._rotations.get(config.rope),
            weight.head_gains,
            queries,
            config.query_norm.epsilon if config.query_norm else 0.0,
            weight.location.index_in_group,
            head_count=head_count,
            query_head_count=config.query_head_count,
            kv_head_count=kv_head_count,
            head_dim=config.kv.head_dim,
            rotary_dim=config.rope.rotary_dim if config.rope else 0,
            query_stride=config.kv.head_dim * (2 if config.has_output_gate else 1),
            value_column=config.value_column,
            width=config.input_width,
            normalized_head_count=config.query_head_count + kv_norm_count * kv_head_count,
            heads_per_program=_HEADS_PER_PROGRAM,
            block_size=_pad_head_dim(config) // 2,
            num_warps=2,
            **self._options,
        )
        return queries

    def attend(self, queries: Queries, weight: DeviceAttention) -> torch.Tensor:
        config = weight.config
        padded_head_dim = _pad_head_dim(config)
        partials = self.metadata.partial_values, self.metadata.partial_statistics
        # A graph's grid can't follow the context's length, so each program loops over items.
        program_count = max(self._row_count * 4, 64) if queries.heads.is_cuda else 1
        is_large = padded_head_dim * self._dtype.itemsize > 256
        attention_kernels.attend[config.kv.kv_head_count, min(program_count, 512)](
            queries.heads,
            self.metadata.array,
            *partials,
            config.scale * math.log2(math.e),
            config.kv.window or 1 << 30,
            weight.location.index_in_group,
            config.softcap and config.softcap * math.log2(math.e),
            config.is_causal,
            config.query_head_count,
            config.kv.kv_head_count,
            config.kv.head_dim,
            padded_head_dim,
            self.metadata.choose_tile_size(self._row_count),
            **ATTENTION_OPTIONS | ({"num_stages": 1} if is_large else {}),
            **self._options,
        )
        out = torch.empty_like(queries.heads)
        grid = self._row_count, divide_rounding_up(config.query_head_count, _HEADS_PER_PROGRAM)
        attention_kernels.merge_splits[grid](
            *partials,
            self.metadata.array,
            config.sinks,
            queries.qkv,
            out,
            config.input_width,
            config.query_head_count,
            config.kv.head_dim,
            padded_head_dim,
            _HEADS_PER_PROGRAM,
            unroll_count=2 if out.is_cpu else 10,  # the interpreter gains nothing from it
            **self._options,
        )
        return out

    def _resolve_rows(self, rope: Rope | None) -> torch.Tensor | None:
        rotations = None
        if rope:
            rotations = torch.empty(self._row_count, rope.rotary_dim + 1, device=self._device)
        half_dim = len(rope.frequencies) if rope else 1
        beta, period = rope.query_scaling if rope and rope.query_scaling else (0.0, 1)
        cache_kernels.resolve_rows[self._row_count,](
            self.metadata.array,
            self.metadata.rope_frequencies[rope] if rope else None,
            rotations,
            float(rope.amplitude) if rope else 1.0,
            float(beta),
            period,
            half_dim,
            round_up_to_power_of_2(half_dim),
            **UNFUSED_ARITHMETIC,
        )
        return rotations


def _pad_head_dim(config: Attention) -> int:
    return max(round_up_to_power_of_2(config.kv.head_dim), 16)
