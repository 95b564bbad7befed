"""Qwen3-MoE: Qwen3's attention, with Mixtral's experts in some or all layers.

Without `norm_topk_prob`, weight = top_k(softmax(router(h))).
"""

from dataclasses import replace
from typing import Any

from forerun.layers import moe
from forerun.layers.block import BlockConfig
from forerun.layers.mlp import translate_activation
from forerun.models.architecture import Architecture
from forerun.models.families import llama, mixtral, qwen3

WEIGHT_NAMES = replace(
    qwen3.WEIGHT_NAMES, modules={**qwen3.WEIGHT_NAMES.modules, **moe.MODULE_NAMES}
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    return _translate_config(config, config.sliding_window, renormalizes=config.norm_topk_prob)


def translate_vl_config(config: Any) -> Architecture:
    return _translate_config(config, None, fused_layout="maybe_transposed")


def translate_mlps(config: Any, **moe_settings: Any) -> list[BlockConfig]:
    """Return each layer's block. `moe_settings` are fields of `MoEConfig`."""

    def translate_block(layer_index: int) -> BlockConfig:
        if (
            layer_index in config.mlp_only_layers
            or config.num_experts <= 0
            or (layer_index + 1) % config.decoder_sparse_step
        ):
            return llama.translate_mlp(config)
        return moe.MoEConfig(
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            expert_count=config.num_experts,
            active_expert_count=config.num_experts_per_tok,
            activation=translate_activation(config.hidden_act),
            **moe_settings,
        )

    return [translate_block(index) for index in range(config.num_hidden_layers)]


def _translate_config(config: Any, window: int | None, **moe_settings: Any) -> Architecture:
    attention = replace(qwen3.translate_attention(config), window=window)
    mlps = translate_mlps(config, **moe_settings)
    layers = [mixtral.translate_layer(config, attention, mlp) for mlp in mlps]
    return llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES)


MODEL_TYPES = {"qwen3_moe": translate_config, "qwen3_vl_moe_text": translate_vl_config}
