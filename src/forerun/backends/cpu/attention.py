"""Describes an attention layer to the native kernels."""

import numpy as np

from forerun.backends.base import Attention, Norm, Rope
from forerun.backends.cpu.batch import BatchBuffers
from forerun.backends.cpu.kernels.kv_cache import AttentionFields, ProjectionFields
from forerun.backends.cpu.pool import OpTable


def create_attention_fields(
    attention: Attention, qkv: np.ndarray, batch: BatchBuffers, table: OpTable
) -> AttentionFields:
    """The result has no output or tiles. `table` keeps the nested records alive."""
    kv = attention.kv
    assert batch.layout.specs[attention.layer_index] == kv

    def describe_projection(
        column: int, head_stride: int, norm: Norm | None, rope: Rope | None
    ) -> np.ndarray:
        fields = ProjectionFields(
            column=column,
            head_stride=head_stride,
            gain=norm.gain if norm else None,
            norm_head_count=len(norm.gain) // kv.head_dim if norm else 0,
            epsilon=np.array([norm.epsilon if norm else 0], np.float32),
            rope_tables=batch.get_rope_tables(rope).addresses if rope else None,
            rotary_dim=rope.rotary_dim if rope else 0,
        )
        return table.encode_record(fields)

    query_stride = kv.head_dim * (2 if attention.has_output_gate else 1)
    location = batch.layout.locations[attention.layer_index]
    return AttentionFields(
        state=batch.state,
        qkv=qkv,
        qkv_stride=qkv.shape[1],
        queries=describe_projection(0, query_stride, attention.query_norm, attention.rope),
        keys=describe_projection(
            attention.key_column, kv.head_dim, attention.key_norm, attention.rope
        ),
        values=describe_projection(attention.value_column, kv.head_dim, attention.value_norm, None),
        query_head_count=attention.query_head_count,
        kv_head_count=kv.kv_head_count,
        group_index=location.group_index,
        index_in_group=location.index_in_group,
        tiles=None,
        window=kv.window or 1 << 40,
        scalars=np.array([attention.scale, attention.softcap or 0], np.float32),
        sinks=attention.sinks,
        has_output_gate=int(attention.has_output_gate),
        is_causal=int(attention.is_causal),
        output=None,
        output_stride=0,
    )
