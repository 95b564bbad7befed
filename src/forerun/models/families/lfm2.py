"""LFM2: Qwen3's equations, with a gated short convolution in place of attention in most layers."""

from dataclasses import replace
from typing import Any

from forerun.layers.block import MixerConfig, select_by_layer_type
from forerun.layers.loader import WeightNames
from forerun.layers.mlp import MLPConfig
from forerun.layers.norms import NormConfig
from forerun.layers.short_convolution import ShortConvolutionConfig
from forerun.models.architecture import Architecture, LayerConfig
from forerun.models.config import compute_context_length
from forerun.models.families import llama

WEIGHT_NAMES = WeightNames(
    prefix="model.",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "layers.{}.operator_norm",
        "qkv": llama.WEIGHT_NAMES.modules["qkv"],
        "query_norm": "layers.{}.self_attn.q_layernorm",
        "key_norm": "layers.{}.self_attn.k_layernorm",
        "attention_output": "layers.{}.self_attn.out_proj",
        "convolution_input": "layers.{}.conv.in_proj",
        "convolution": "layers.{}.conv.conv",
        "convolution_output": "layers.{}.conv.out_proj",
        "mlp_norm": "layers.{}.ffn_norm",
        "mlp_up": ("layers.{}.feed_forward.w1", "layers.{}.feed_forward.w3"),
        "mlp_down": "layers.{}.feed_forward.w2",
        "final_norm": "embedding_norm",
    },
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    attention = llama.translate_attention(config)
    mixers: dict[str, MixerConfig] = {
        "full_attention": replace(
            attention, qk_norm=NormConfig(attention.head_dim, config.norm_eps)
        ),
        "conv": ShortConvolutionConfig(
            hidden_size=config.hidden_size,
            kernel_size=config.conv_L_cache,
            has_bias=config.conv_bias,
        ),
    }
    mlp = MLPConfig(
        hidden_size=config.hidden_size,
        intermediate_size=_compute_intermediate_size(config),
        activation="silu",
        gated=True,
        has_bias=False,
    )
    norm = NormConfig(config.hidden_size, config.norm_eps)
    layers = [LayerConfig(norm, mixer, mlp) for mixer in select_by_layer_type(config, mixers)]
    return Architecture(
        vocabulary_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context_length=compute_context_length(config, use_dynamic_rope=False) or 0,
        layer_class=DecoderLayer,
        layers=tuple(layers),
        final_norm=norm,
        tied=config.tie_word_embeddings,
        names=WEIGHT_NAMES,
    )


def _compute_intermediate_size(config: Any) -> int:
    size: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return size
    size = int(2 * size / 3)
    if config.block_ffn_dim_multiplier is None:
        return size
    size = int(config.block_ffn_dim_multiplier * size)
    multiple: int = config.block_multiple_of
    return -(-size // multiple) * multiple


MODEL_TYPES = {"lfm2": translate_config}
