"""Mixtral: Mistral's attention, with a mixture of experts in place of the MLP.

x = x + sum(weight[e] * mlp[e](h) for the selected experts e), where h = rms_norm(x)
weight = softmax(top_k(router(h)))
"""

from dataclasses import replace
from typing import Any

from forerun.layers import moe
from forerun.layers.attention import SelfAttentionConfig
from forerun.layers.block import BlockConfig
from forerun.layers.mlp import translate_activation
from forerun.layers.moe import MoEConfig
from forerun.layers.norms import NormConfig
from forerun.models.architecture import Architecture, LayerConfig
from forerun.models.families import llama

WEIGHT_NAMES = replace(
    llama.WEIGHT_NAMES,
    modules={
        **llama.WEIGHT_NAMES.modules,
        **moe.MODULE_NAMES,
        "original_router": "layers.{}.block_sparse_moe.gate",
        "original_experts": (
            "layers.{}.block_sparse_moe.experts.{{}}.w1.weight",
            "layers.{}.block_sparse_moe.experts.{{}}.w3.weight",
            "layers.{}.block_sparse_moe.experts.{{}}.w2.weight",
        ),
    },
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    attention = replace(llama.translate_attention(config), window=config.sliding_window)
    layer = translate_layer(config, attention, translate_experts(config))
    layers = [layer] * config.num_hidden_layers
    return llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES)


def translate_experts(config: Any) -> MoEConfig:
    return MoEConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        expert_count=config.num_local_experts,
        active_expert_count=config.num_experts_per_tok,
        activation=translate_activation(config.hidden_act),
    )


def translate_layer(config: Any, attention: SelfAttentionConfig, mlp: BlockConfig) -> LayerConfig:
    return LayerConfig(NormConfig(config.hidden_size, config.rms_norm_eps), attention, mlp)


MODEL_TYPES = {"mixtral": translate_config}
