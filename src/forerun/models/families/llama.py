"""Llama, and the parts of it that other families reuse.

x = x + attention(rms_norm(x)), with RoPE
x = x + down(activation(gate(h)) * up(h)), where h = rms_norm(x)
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.backends.base import Ops, Rows
from forerun.layers.attention import SelfAttentionConfig
from forerun.layers.loader import WeightLoader, WeightNames
from forerun.layers.mlp import MLPConfig, translate_activation
from forerun.layers.norms import NormConfig, load_norm
from forerun.layers.rope import translate_rope
from forerun.models.architecture import Architecture, Layer, LayerConfig
from forerun.models.config import compute_context_length

WEIGHT_NAMES = WeightNames(
    prefix="model.",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "layers.{}.input_layernorm",
        "qkv": (
            "layers.{}.self_attn.q_proj",
            "layers.{}.self_attn.k_proj",
            "layers.{}.self_attn.v_proj",
        ),
        "attention_output": "layers.{}.self_attn.o_proj",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "mlp_up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "mlp_down": "layers.{}.mlp.down_proj",
        "final_norm": "norm",
    },
)


class DecoderLayer:
    def __init__(self, loader: WeightLoader, config: LayerConfig) -> None:
        self.attention_norm = load_norm(loader, "attention_norm", config.norm)
        self.self_attention = config.attention.load(loader)
        self.mlp_norm = load_norm(loader, "mlp_norm", config.norm)
        self.mlp = config.mlp.load(loader)

    def forward(self, ops: Ops, x: Rows) -> Rows:
        x = self.self_attention.forward(ops, x, input_norm=self.attention_norm, residual=x)
        return self.mlp.forward(ops, x, input_norm=self.mlp_norm, residual=x)

    def write_cache(self, ops: Ops, x: Rows) -> None:
        self.self_attention.write_cache(ops, x, input_norm=self.attention_norm)


def translate_config(config: Any) -> Architecture:
    attention = translate_biased_attention(config)
    layer = translate_layer(config, attention, has_mlp_bias=config.mlp_bias)
    return translate_model(config, DecoderLayer, [layer] * config.num_hidden_layers)


def translate_attention(
    config: Any, allow_partial_rope: bool = False, layer_type: str | None = None
) -> SelfAttentionConfig:
    """Full attention, without biases. See `translate_rope` for the options."""
    query_head_count = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // query_head_count
    return SelfAttentionConfig(
        hidden_size=config.hidden_size,
        query_head_count=query_head_count,
        kv_head_count=config.num_key_value_heads or query_head_count,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=translate_rope(config, head_dim, layer_type, allow_partial=allow_partial_rope),
    )


def translate_biased_attention(config: Any, layer_type: str | None = None) -> SelfAttentionConfig:
    """Full attention, with a bias on all four projections if `attention_bias` is set."""
    return replace(
        translate_attention(config, layer_type=layer_type),
        has_qkv_bias=config.attention_bias,
        has_output_bias=config.attention_bias,
    )


def translate_mlp(config: Any, has_bias: bool = False) -> MLPConfig:
    return MLPConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        activation=translate_activation(config.hidden_act),
        gated=True,
        has_bias=has_bias,
    )


def translate_layer(
    config: Any, attention: SelfAttentionConfig, has_mlp_bias: bool = False
) -> LayerConfig:
    mlp = translate_mlp(config, has_mlp_bias)
    return LayerConfig(NormConfig(config.hidden_size, config.rms_norm_eps), attention, mlp)


def translate_model(
    config: Any,
    layer_class: type[Layer],
    layers: Sequence[LayerConfig],
    names: WeightNames = WEIGHT_NAMES,
) -> Architecture:
    return Architecture(
        vocabulary_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context_length=compute_context_length(config, use_dynamic_rope=False) or 0,
        layer_class=layer_class,
        layers=tuple(layers),
        final_norm=NormConfig(config.hidden_size, config.rms_norm_eps),
        tied=config.tie_word_embeddings,
        names=names,
    )


MODEL_TYPES = {"llama": translate_config}
