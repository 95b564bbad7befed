"""Granite MoE: Granite's attention and multipliers, with Mixtral's experts."""

from dataclasses import replace
from typing import Any

from forerun.models.architecture import Architecture
from forerun.models.families import granite, llama, mixtral

WEIGHT_NAMES = replace(
    llama.WEIGHT_NAMES,
    modules={
        **llama.WEIGHT_NAMES.modules,
        "router": "layers.{}.block_sparse_moe.router",
        "experts": "layers.{}.block_sparse_moe.experts",
        "original_router": "layers.{}.block_sparse_moe.router.layer",
        "original_experts": (
            "layers.{}.block_sparse_moe.input_linear.weight",
            "layers.{}.block_sparse_moe.output_linear.weight",
        ),
    },
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    experts = replace(mixtral.translate_experts(config), output_scale=config.residual_multiplier)
    layer = mixtral.translate_layer(config, granite.translate_attention(config), experts)
    layers = [layer] * config.num_hidden_layers
    architecture = llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES)
    return granite.apply_multipliers(config, architecture)


MODEL_TYPES = {"granitemoe": translate_config}
