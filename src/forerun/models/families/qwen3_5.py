"""Qwen3.5: each layer has Gated DeltaNet or gated attention, and then an MLP or experts.

Attention is Qwen3's, with RoPE over part of each head and a sigmoid gate on its output. The gain
of a norm is 1 + weight. For text, the three axes of multimodal RoPE hold the same position, which
makes it ordinary RoPE.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.layers import moe
from forerun.layers.block import BlockConfig, MixerConfig, select_by_layer_type
from forerun.layers.gated_delta_net import GatedDeltaNetConfig
from forerun.layers.loader import WeightNames
from forerun.layers.mlp import translate_activation
from forerun.layers.norms import NormConfig
from forerun.models.architecture import Architecture, LayerConfig
from forerun.models.families import llama, qwen3

WEIGHT_NAMES = replace(
    qwen3.WEIGHT_NAMES,
    modules={
        **qwen3.WEIGHT_NAMES.modules,
        **moe.MODULE_NAMES,
        **moe.SHARED_EXPERT_MODULE_NAMES,
        "delta_input": ("layers.{}.linear_attn.in_proj_qkv", "layers.{}.linear_attn.in_proj_z"),
        "delta_gates": ("layers.{}.linear_attn.in_proj_b", "layers.{}.linear_attn.in_proj_a"),
        "convolution": "layers.{}.linear_attn.conv1d",
        "delta_rule": "layers.{}.linear_attn",
        "delta_norm": "layers.{}.linear_attn.norm",
        "delta_output": "layers.{}.linear_attn.out_proj",
    },
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    return translate_model(config, [llama.translate_mlp(config)] * config.num_hidden_layers)


def translate_moe_config(config: Any) -> Architecture:
    experts = moe.MoEConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        expert_count=config.num_experts,
        active_expert_count=config.num_experts_per_tok,
        activation=translate_activation(config.hidden_act),
        shared_intermediate_size=config.shared_expert_intermediate_size,
    )
    return translate_model(config, [experts] * config.num_hidden_layers)


def translate_model(
    config: Any,
    mlps: Sequence[BlockConfig],
    names: WeightNames = WEIGHT_NAMES,
    is_interleaved: bool = False,
) -> Architecture:
    """`mlps` has each layer's feed-forward block. See `GatedDeltaNetConfig.is_interleaved`."""
    norm = NormConfig(config.hidden_size, config.rms_norm_eps, gain_offset=1.0)
    attention = llama.translate_attention(config, allow_partial_rope=True)
    mixers: dict[str, MixerConfig] = {
        "full_attention": replace(
            attention,
            qk_norm=replace(norm, size=attention.head_dim),
            has_qkv_bias=config.attention_bias,
            has_output_bias=config.attention_bias,
            has_output_gate=True,
        ),
        "linear_attention": GatedDeltaNetConfig(
            hidden_size=config.hidden_size,
            key_head_count=config.linear_num_key_heads,
            value_head_count=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            kernel_size=config.linear_conv_kernel_dim,
            activation=translate_activation(config.hidden_act),
            norm_epsilon=config.rms_norm_eps,
            is_interleaved=is_interleaved,
        ),
    }
    layers = [
        LayerConfig(norm, mixer, mlp)
        for mixer, mlp in zip(select_by_layer_type(config, mixers), mlps, strict=True)
    ]
    return replace(llama.translate_model(config, DecoderLayer, layers, names), final_norm=norm)


MODEL_TYPES = {"qwen3_5_text": translate_config, "qwen3_5_moe_text": translate_moe_config}
