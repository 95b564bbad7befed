"""The ops of one pass, each run by torch when it is called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from forerun.backends.base import Attention, Norm, Rope, SequenceMetadata
from forerun.backends.recurrent import Convolution, DeltaRule
from forerun.backends.torch.attention import (
    AttentionMask,
    apply_rope,
    apply_softcap,
    compute_attention,
    compute_rope_table,
    create_window_mask,
    gate_and_merge_heads,
)
from forerun.backends.torch.experts import TorchExperts, run_experts
from forerun.backends.torch.recurrent import apply_convolution, apply_delta_rule

ACTIVATION_FUNCTIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class DenseLinear:
    weight: torch.Tensor
    bias: torch.Tensor | None
    activation: str | None
    gated: bool
    name: str


class TorchOps:
    def __init__(self, sequences: Sequence[SequenceMetadata], device: torch.device) -> None:
        self.sequences = sequences
        self.row_counts = [len(sequence.tokens) for sequence in sequences]
        self.device = device
        self._tokens = self._create_index_tensor(
            [token for sequence in sequences for token in sequence.tokens]
        )
        self._positions = self._create_index_tensor(
            [position for sequence in sequences for position in sequence.positions]
        )
        self._rope_tables: dict[Rope, torch.Tensor] = {}
        self._masks: dict[tuple[int | None, bool], list[AttentionMask]] = {}

    def embed(
        self, tokens: torch.Tensor, positions: torch.Tensor | None = None, *, scale: float = 1.0
    ) -> torch.Tensor:
        x = self.scale(tokens[self._tokens], scale)
        return x if positions is None else x + positions[self._positions]

    def norm(
        self, x: torch.Tensor, norm: Norm, *, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        if norm.centered:
            y = functional.layer_norm(x, x.shape[-1:], norm.gain, norm.bias, norm.epsilon)
        else:
            y = functional.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon)
            y = (y.to(norm.gain.dtype) * norm.gain).to(x.dtype)
        return y if residual is None else residual + y

    def linear(
        self,
        x: torch.Tensor,
        linear: DenseLinear,
        *,
        input_norm: Norm | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        residual: torch.Tensor | None = None,
        output_count: int | None = None,
    ) -> torch.Tensor:
        if input_norm:
            x = self.norm(x, input_norm)
        bias = None if linear.bias is None else linear.bias[:output_count]
        y = functional.linear(x.to(linear.weight.dtype), linear.weight[:output_count], bias)
        if linear.gated:
            gate, up = y.chunk(2, dim=1)
            y = self.multiply(gate, up, activation=linear.activation)
        else:
            y = ACTIVATION_FUNCTIONS[linear.activation](y)
        y = apply_softcap(self.scale(y, scale), softcap)
        return y if residual is None else residual + y

    def experts(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        experts: TorchExperts,
        *,
        input_norm: Norm | None = None,
        scale: float = 1.0,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if input_norm:
            x = self.norm(x, input_norm)
        y = self.scale(run_experts(self, x, router_logits, experts), scale)
        return y if residual is None else residual + y

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return x if factor == 1 else x * factor

    def add(self, x: torch.Tensor, y: torch.Tensor, *, scale: float = 1.0) -> torch.Tensor:
        return x + self.scale(y, scale)

    def multiply(
        self, x: torch.Tensor, y: torch.Tensor, *, activation: str | None = None
    ) -> torch.Tensor:
        return ACTIVATION_FUNCTIONS[activation](x) * y

    def write_kv_cache(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        if not attention.shares_kv:
            keys_and_values = torch.stack(self.extract_keys_and_values(qkv, attention))
            parts = keys_and_values.transpose(1, 2).split(self.row_counts, 2)
            for sequence, rows in zip(self.sequences, parts, strict=True):
                group_index, index = sequence.storage.layout.locations[attention.layer_index]
                sequence.storage.states[group_index].write_slots(index, sequence.first_slot, rows)
        return self.extract_queries(qkv, attention) if attention.query_head_count else qkv

    def attention(self, queries: torch.Tensor, attention: Attention) -> torch.Tensor:
        mask_type = attention.kv.window, attention.is_causal
        if mask_type not in self._masks:
            self._masks[mask_type] = [
                create_window_mask(sequence, *mask_type, self.device) for sequence in self.sequences
            ]
        queries, gates = queries.tensor_split([attention.kv.head_dim], dim=2)
        results = []
        for sequence, rows, mask in zip(
            self.sequences, queries.split(self.row_counts), self._masks[mask_type], strict=True
        ):
            group_index, index = sequence.storage.layout.locations[attention.layer_index]
            end_slot = sequence.first_slot + len(rows)
            cache = sequence.storage.states[group_index].read_slots(
                index, mask.first_slot, end_slot
            )
            results.append(compute_attention(rows, cache, mask.is_visible, attention))
        attended = torch.cat(results)
        return gate_and_merge_heads(attended, gates, attention)

    def causal_convolution(self, x: torch.Tensor, convolution: Convolution) -> torch.Tensor:
        activate = ACTIVATION_FUNCTIONS[convolution.activation]
        return apply_convolution(x, convolution, activate, self.sequences)

    def gated_delta_rule(
        self, qkv: torch.Tensor, gates: torch.Tensor, projection: torch.Tensor, rule: DeltaRule
    ) -> torch.Tensor:
        return apply_delta_rule(qkv, gates, projection, rule, self.sequences)

    def extract_queries(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        """[rows, heads, dim], normalized and rotated, with any output gate after each head."""
        heads = qkv[:, : attention.key_column].unflatten(1, (attention.query_head_count, -1))
        queries, gates = heads.tensor_split([attention.kv.head_dim], dim=2)
        queries = self._normalize_heads(queries, attention.query_norm)
        if attention.rope:
            table = self._get_rope_table(attention.rope)
            queries = apply_rope(queries, table)
            if attention.rope.query_scaling:
                queries = (queries * table[:, None, -1:]).to(qkv.dtype)
        return torch.cat([queries, gates], dim=2) if attention.has_output_gate else queries

    def extract_keys_and_values(
        self, qkv: torch.Tensor, attention: Attention
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each is [rows, KV heads, dim], as the cache stores it."""
        shape = attention.kv.kv_head_count, attention.kv.head_dim
        keys, values = (
            qkv.narrow(1, column, shape[0] * shape[1]).unflatten(1, shape)
            for column in (attention.key_column, attention.value_column)
        )
        keys = self._normalize_heads(keys, attention.key_norm)
        if attention.rope:
            keys = apply_rope(keys, self._get_rope_table(attention.rope))
        return keys, self._normalize_heads(values, attention.value_norm)

    def _normalize_heads(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        if norm is None:
            return x
        return self.norm(x.reshape(len(x), -1, len(norm.gain)), norm).view(x.shape)

    def _get_rope_table(self, rope: Rope) -> torch.Tensor:
        if rope not in self._rope_tables:
            table = compute_rope_table(rope, self._positions)
            if any(sequence.uses_long_rope for sequence in self.sequences):
                flags = [s.uses_long_rope for s in self.sequences for _ in s.tokens]
                is_long = torch.tensor(flags, device=self.device)[:, None]
                table = compute_rope_table(rope, self._positions, True).where(is_long, table)
            self._rope_tables[rope] = table
        return self._rope_tables[rope]

    def _create_index_tensor(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)
