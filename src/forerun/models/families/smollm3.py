"""SmolLM3: Llama's equations and weight names, with no RoPE in some layers."""

from dataclasses import replace
from typing import Any

from forerun.layers.attention import translate_layer_windows
from forerun.models.architecture import Architecture
from forerun.models.families import llama

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    attention = llama.translate_biased_attention(config)
    layers = []
    for index, window in enumerate(translate_layer_windows(config)):
        # Despite its name, `no_rope_layers` is 1 for a layer that has RoPE.
        rope = attention.rope if config.no_rope_layers[index] else None
        layer_attention = replace(attention, rope=rope, window=window)
        layers.append(llama.translate_layer(config, layer_attention, has_mlp_bias=config.mlp_bias))
    return llama.translate_model(config, DecoderLayer, layers)


MODEL_TYPES = {"smollm3": translate_config}
