"""Granite: Llama's equations and weight names, with four constant multipliers.

x = embedding_multiplier * embedding
x = x + residual_multiplier * attention(rms_norm(x)), with scores scaled by attention_multiplier
x = x + residual_multiplier * mlp(rms_norm(x))
logits = lm_head(rms_norm(x)) / logits_scaling
"""

from dataclasses import replace
from typing import Any

from forerun.layers.attention import SelfAttentionConfig
from forerun.models.architecture import Architecture
from forerun.models.families import llama

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    mlp = replace(
        llama.translate_mlp(config, has_bias=config.mlp_bias),
        output_scale=config.residual_multiplier,
    )
    layer = replace(llama.translate_layer(config, translate_attention(config)), mlp=mlp)
    architecture = llama.translate_model(config, DecoderLayer, [layer] * config.num_hidden_layers)
    return apply_multipliers(config, architecture)


def translate_attention(config: Any) -> SelfAttentionConfig:
    return replace(
        llama.translate_biased_attention(config),
        scale=config.attention_multiplier,
        output_scale=config.residual_multiplier,
    )


def apply_multipliers(config: Any, architecture: Architecture) -> Architecture:
    """Scale the embedding and the logits."""
    return replace(
        architecture,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


MODEL_TYPES = {"granite": translate_config}
