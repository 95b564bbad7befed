"""Phi-3 and Phi-4: Mistral's equations over fused matrices, with partial RoPE or LongRoPE."""

from dataclasses import replace
from typing import Any

from forerun.models.architecture import Architecture
from forerun.models.families import llama

WEIGHT_NAMES = replace(
    llama.WEIGHT_NAMES,
    modules={
        **llama.WEIGHT_NAMES.modules,
        "qkv": "layers.{}.self_attn.qkv_proj",
        "mlp_up": "layers.{}.mlp.gate_up_proj",
    },
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    attention = llama.translate_attention(config, allow_partial_rope=True)
    layer = llama.translate_layer(config, replace(attention, window=config.sliding_window))
    layers = [layer] * config.num_hidden_layers
    return llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES)


MODEL_TYPES = {"phi3": translate_config}
