"""OLMo 2 and 3, which normalize each block's output rather than its input.

x = x + rms_norm(attention(x)), with one RMSNorm over all query heads and one over all key heads
x = x + rms_norm(mlp(x))

OLMo 3 adds sliding-window layers, which have RoPE parameters of their own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.backends.base import Ops, Rows
from forerun.layers.attention import translate_layer_windows
from forerun.layers.loader import WeightLoader
from forerun.layers.norms import NormConfig, load_norm
from forerun.models.architecture import Architecture, LayerConfig
from forerun.models.families import llama, qwen3

WEIGHT_NAMES = replace(
    qwen3.WEIGHT_NAMES,
    modules={
        **qwen3.WEIGHT_NAMES.modules,
        "attention_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.post_feedforward_layernorm",
    },
)


class DecoderLayer:
    def __init__(self, loader: WeightLoader, config: LayerConfig) -> None:
        self.self_attention = config.attention.load(loader)
        self.attention_norm = load_norm(loader, "attention_norm", config.norm)
        self.mlp = config.mlp.load(loader)
        self.mlp_norm = load_norm(loader, "mlp_norm", config.norm)

    def forward(self, ops: Ops, x: Rows) -> Rows:
        attended = self.self_attention.forward(ops, x, input_norm=None, residual=None)
        x = ops.norm(attended, self.attention_norm, residual=x)
        transformed = self.mlp.forward(ops, x, input_norm=None, residual=None)
        return ops.norm(transformed, self.mlp_norm, residual=x)

    def write_cache(self, ops: Ops, x: Rows) -> None:
        self.self_attention.write_cache(ops, x, input_norm=None)


def translate_olmo2_config(config: Any) -> Architecture:
    return _translate_model(config, [_translate_layer(config)] * config.num_hidden_layers)


def translate_olmo3_config(config: Any) -> Architecture:
    layers = [
        _translate_layer(config, config.layer_types[index], window)
        for index, window in enumerate(translate_layer_windows(config))
    ]
    return _translate_model(config, layers)


def _translate_layer(
    config: Any, layer_type: str | None = None, window: int | None = None
) -> LayerConfig:
    attention = llama.translate_biased_attention(config, layer_type)
    qk_norm = NormConfig(attention.query_size, config.rms_norm_eps)
    return llama.translate_layer(config, replace(attention, qk_norm=qk_norm, window=window))


def _translate_model(config: Any, layers: Sequence[LayerConfig]) -> Architecture:
    return llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES)


MODEL_TYPES = {"olmo2": translate_olmo2_config, "olmo3": translate_olmo3_config}
