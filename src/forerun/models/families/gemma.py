"""Gemma 2 and 3, which normalize each block's input and its output.

x = sqrt(hidden_size) * embedding
x = x + rms_norm(attention(rms_norm(x))), over all positions or a sliding window
x = x + rms_norm(mlp(rms_norm(x)))
logits = softcap(lm_head(rms_norm(x)))

Every norm's gain is 1 + weight. Gemma 2 softcaps the attention scores. Gemma 3 normalizes each
query and key head instead, and has RoPE parameters for each layer type.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.backends.base import Ops, Rows
from forerun.layers.attention import SelfAttentionConfig, translate_layer_windows
from forerun.layers.loader import WeightLoader
from forerun.layers.mlp import MLPConfig, translate_activation
from forerun.layers.norms import NormConfig, load_norm
from forerun.models.architecture import Architecture, LayerConfig
from forerun.models.families import llama, qwen3

WEIGHT_NAMES = replace(
    qwen3.WEIGHT_NAMES,
    modules={
        **qwen3.WEIGHT_NAMES.modules,
        "attention_output_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "mlp_output_norm": "layers.{}.post_feedforward_layernorm",
    },
)


class DecoderLayer:
    def __init__(self, loader: WeightLoader, config: LayerConfig) -> None:
        self.attention_norm = load_norm(loader, "attention_norm", config.norm)
        self.self_attention = config.attention.load(loader)
        self.attention_output_norm = load_norm(loader, "attention_output_norm", config.norm)
        self.mlp_norm = load_norm(loader, "mlp_norm", config.norm)
        self.mlp = config.mlp.load(loader)
        self.mlp_output_norm = load_norm(loader, "mlp_output_norm", config.norm)

    def forward(self, ops: Ops, x: Rows) -> Rows:
        y = self.self_attention.forward(ops, x, input_norm=self.attention_norm, residual=None)
        x = ops.norm(y, self.attention_output_norm, residual=x)
        y = self.mlp.forward(ops, x, input_norm=self.mlp_norm, residual=None)
        return ops.norm(y, self.mlp_output_norm, residual=x)

    def write_cache(self, ops: Ops, x: Rows) -> None:
        self.self_attention.write_cache(ops, x, input_norm=self.attention_norm)


def translate_gemma2_config(config: Any) -> Architecture:
    attention = replace(_translate_attention(config), softcap=config.attn_logit_softcapping)
    windows = translate_layer_windows(config)
    return _translate_model(config, [replace(attention, window=window) for window in windows])


def translate_gemma3_config(config: Any) -> Architecture:
    """As in transformers, `attn_logit_softcapping` has no effect on Gemma 3."""
    qk_norm = _translate_norm(config, config.head_dim)
    attentions = []
    for index, window in enumerate(translate_layer_windows(config)):
        attention = _translate_attention(config, config.layer_types[index])
        attentions.append(replace(attention, qk_norm=qk_norm, window=window))
    return _translate_model(config, attentions)


def _translate_norm(config: Any, size: int) -> NormConfig:
    return NormConfig(size, config.rms_norm_eps, gain_offset=1.0)


def _translate_attention(config: Any, layer_type: str | None = None) -> SelfAttentionConfig:
    attention = llama.translate_biased_attention(config, layer_type)
    return replace(attention, scale=config.query_pre_attn_scalar**-0.5)


def _translate_model(config: Any, attentions: Sequence[SelfAttentionConfig]) -> Architecture:
    norm = _translate_norm(config, config.hidden_size)
    mlp = MLPConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        activation=translate_activation(config.hidden_activation),
        gated=True,
        has_bias=False,
    )
    layers = [LayerConfig(norm, attention, mlp) for attention in attentions]
    return replace(
        llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES),
        final_norm=norm,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


MODEL_TYPES = {"gemma2": translate_gemma2_config, "gemma3_text": translate_gemma3_config}
