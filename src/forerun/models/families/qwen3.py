"""Qwen3: Llama's equations, with q = rope(rms_norm(q)) and k = rope(rms_norm(k)) in each head.

Each layer has full attention or a sliding window.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.layers.attention import SelfAttentionConfig, translate_layer_windows
from forerun.layers.norms import NormConfig
from forerun.models.architecture import Architecture
from forerun.models.families import llama

WEIGHT_NAMES = replace(
    llama.WEIGHT_NAMES,
    modules={
        **llama.WEIGHT_NAMES.modules,
        "query_norm": "layers.{}.self_attn.q_norm",
        "key_norm": "layers.{}.self_attn.k_norm",
    },
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    return _translate_config(config, translate_layer_windows(config))


def translate_vl_config(config: Any) -> Architecture:
    """Qwen3-VL's three RoPE axes have equal positions in text, so they reduce to plain RoPE."""
    return _translate_config(config, [None] * config.num_hidden_layers)


def translate_attention(config: Any) -> SelfAttentionConfig:
    attention = llama.translate_biased_attention(config)
    return replace(attention, qk_norm=NormConfig(attention.head_dim, config.rms_norm_eps))


def _translate_config(config: Any, windows: Sequence[int | None]) -> Architecture:
    attention = translate_attention(config)
    layers = [llama.translate_layer(config, replace(attention, window=size)) for size in windows]
    return llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES)


MODEL_TYPES = {"qwen3": translate_config, "qwen3_vl_text": translate_vl_config}
