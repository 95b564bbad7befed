"""Causal self-attention with grouped queries, over the KV cache."""

from dataclasses import dataclass, replace
from typing import Any

from forerun.backends.base import Attention, Ops, Rope, Rows, Weight
from forerun.backends.state import KVCacheSpec
from forerun.errors import ModelError
from forerun.layers.block import select_by_layer_type
from forerun.layers.loader import WeightLoader
from forerun.layers.norms import NormConfig, read_norm
from forerun.layers.validation import check_positive_sizes


@dataclass(frozen=True, kw_only=True)
class SelfAttentionConfig:
    hidden_size: int
    query_head_count: int
    kv_head_count: int
    head_dim: int
    scale: float  # Of the attention scores.
    rope: Rope | None
    window: int | None = None  # Positions attended to, the row's own included.
    # Before RoPE. If its size exceeds `head_dim`, it covers all query heads, and all key heads.
    qk_norm: NormConfig | None = None
    value_norm: NormConfig | None = None  # Over each head.
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    output_scale: float = 1.0  # Applied before the residual is added.
    kv_layer_index: int | None = None  # An earlier layer whose KV cache this one reads.
    # See `Attention`.
    softcap: float | None = None
    has_sinks: bool = False
    has_output_gate: bool = False
    uses_keys_as_values: bool = False

    def __post_init__(self) -> None:
        check_positive_sizes(self.query_head_count, self.kv_head_count, self.head_dim, self.window)
        if self.query_head_count % self.kv_head_count:
            raise ModelError(
                f"{self.query_head_count} query heads can't share {self.kv_head_count} key heads"
            )
        if self.softcap is not None and not self.softcap > 0:
            raise ModelError(f"the attention softcap must be positive, not {self.softcap}")

    @property
    def kv_spec(self) -> KVCacheSpec:
        return KVCacheSpec(self.kv_head_count, self.head_dim, self.window)

    @property
    def state_spec(self) -> KVCacheSpec | None:
        return self.kv_spec if self.kv_layer_index is None else None

    @property
    def query_size(self) -> int:
        return self.query_head_count * self.head_dim

    @property
    def qkv_sizes(self) -> list[int]:
        sizes = [self.query_size * (2 if self.has_output_gate else 1)]
        if self.kv_layer_index is None:
            sizes += [self.kv_head_count * self.head_dim] * (1 if self.uses_keys_as_values else 2)
        return sizes

    def count_matrix_weights(self) -> int:
        return (sum(self.qkv_sizes) + self.query_size) * self.hidden_size

    def load(self, loader: WeightLoader) -> "SelfAttention":
        return SelfAttention(loader, self)


class SelfAttention:
    """Loads the roles `qkv` and `attention_output`, and as the config requires `query_norm`,
    `key_norm` and `sinks`. A layer without its own keys or values loads `query` or `query_key`."""

    def __init__(self, loader: WeightLoader, config: SelfAttentionConfig) -> None:
        role = ("query", "query_key", "qkv")[len(config.qkv_sizes) - 1]
        self.qkv = loader.load_linear(
            role, config.qkv_sizes, config.hidden_size, has_bias=config.has_qkv_bias
        )
        self.attention = loader.backend.load_attention(read_attention(loader, config))
        self._output = loader.load_linear(
            "attention_output",
            [config.hidden_size],
            config.query_size,
            has_bias=config.has_output_bias,
        )
        self._output_scale = config.output_scale

    def forward(
        self, ops: Ops, x: Rows, *, input_norm: Weight | None, residual: Rows | None
    ) -> Rows:
        queries = self.write_cache(ops, x, input_norm=input_norm)
        return self.attend(ops, queries, residual=residual)

    def write_cache(self, ops: Ops, x: Rows, *, input_norm: Weight | None) -> Rows:
        """Store the rows' keys and values, and return their queries."""
        return ops.write_kv_cache(ops.linear(x, self.qkv, input_norm=input_norm), self.attention)

    def attend(self, ops: Ops, queries: Rows, *, residual: Rows | None) -> Rows:
        attended = ops.attention(queries, self.attention)
        return ops.linear(attended, self._output, scale=self._output_scale, residual=residual)


def read_attention(loader: WeightLoader, config: SelfAttentionConfig) -> Attention:
    shares_kv = config.kv_layer_index is not None
    query_norm = key_norm = value_norm = sinks = None
    if norm := config.qk_norm:
        query_norm = read_norm(loader, "query_norm", norm)
        if norm.size > config.head_dim:
            norm = replace(norm, size=config.kv_head_count * config.head_dim)
        key_norm = None if shares_kv else read_norm(loader, "key_norm", norm)
    if config.value_norm and not shares_kv:
        value_norm = read_norm(loader, "value_norm", config.value_norm)
    if config.has_sinks:
        sinks = loader.read_parameter("sinks", "sinks", config.query_head_count)
    return Attention(
        layer_index=loader.layer_index if config.kv_layer_index is None else config.kv_layer_index,
        kv=config.kv_spec,
        query_head_count=config.query_head_count,
        scale=config.scale,
        rope=config.rope,
        query_norm=query_norm,
        key_norm=key_norm,
        value_norm=value_norm,
        softcap=config.softcap,
        sinks=sinks,
        has_output_gate=config.has_output_gate,
        shares_kv=shares_kv,
        uses_keys_as_values=config.uses_keys_as_values,
    )


def translate_layer_windows(config: Any) -> list[int | None]:
    """Return each layer's window, from a transformers config that has `layer_types`."""
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    return select_by_layer_type(config, windows)
