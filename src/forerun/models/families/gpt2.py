"""GPT-2: learned position embeddings instead of RoPE, and a bias on every projection.

x = x + attention(layer_norm(x))
x = x + down(activation(up(layer_norm(x))))
"""

from dataclasses import replace
from typing import Any

from forerun.errors import UnsupportedModelError
from forerun.layers.attention import SelfAttentionConfig
from forerun.layers.loader import WeightNames
from forerun.layers.mlp import MLPConfig, translate_activation
from forerun.layers.norms import NormConfig
from forerun.models.architecture import Architecture, LayerConfig
from forerun.models.families import llama

WEIGHT_NAMES = WeightNames(
    prefix="transformer.",
    modules={
        "embedding": "wte",
        "position_embedding": "wpe",
        "attention_norm": "h.{}.ln_1",
        "qkv": "h.{}.attn.c_attn",
        "attention_output": "h.{}.attn.c_proj",
        "mlp_norm": "h.{}.ln_2",
        "mlp_up": "h.{}.mlp.c_fc",
        "mlp_down": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
    },
    transposed=True,
)

DecoderLayer = llama.DecoderLayer  # The same two pre-norm residual blocks.


def translate_config(config: Any) -> Architecture:
    if config.add_cross_attention:
        raise UnsupportedModelError("add_cross_attention is not implemented")
    head_dim = config.n_embd // config.n_head
    norm = NormConfig(config.n_embd, config.layer_norm_epsilon, centered=True)
    attention = SelfAttentionConfig(
        hidden_size=config.n_embd,
        query_head_count=config.n_head,
        kv_head_count=config.n_head,
        head_dim=head_dim,
        scale=head_dim**-0.5 if config.scale_attn_weights else 1.0,
        rope=None,
        has_qkv_bias=True,
        has_output_bias=True,
    )
    mlp = MLPConfig(
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        activation=translate_activation(config.activation_function),
        gated=False,
        has_bias=True,
    )
    layers = []
    for index in range(config.n_layer):
        divisor = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        layers.append(LayerConfig(norm, replace(attention, scale=attention.scale / divisor), mlp))
    return Architecture(
        vocabulary_size=config.vocab_size,
        hidden_size=config.n_embd,
        context_length=config.n_positions,
        layer_class=DecoderLayer,
        layers=tuple(layers),
        final_norm=norm,
        tied=config.tie_word_embeddings,
        names=WEIGHT_NAMES,
    )


MODEL_TYPES = {"gpt2": translate_config}
