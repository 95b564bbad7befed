"""Qwen2: Llama's equations and weight names, with biased queries, keys and values.

Each layer has full attention or a sliding window.
"""

from dataclasses import replace
from typing import Any

from forerun.layers.attention import translate_layer_windows
from forerun.models.architecture import Architecture
from forerun.models.families import llama

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    attention = replace(llama.translate_attention(config), has_qkv_bias=True)
    layers = [
        llama.translate_layer(config, replace(attention, window=window))
        for window in translate_layer_windows(config)
    ]
    return llama.translate_model(config, DecoderLayer, layers)


MODEL_TYPES = {"qwen2": translate_config}
