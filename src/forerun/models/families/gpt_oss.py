"""gpt-oss: Mixtral's equations, with attention sinks, biases and a clamped SwiGLU.

Each layer has full attention or a sliding window. transformers ignores `hidden_act`.
"""

from dataclasses import replace
from typing import Any

from forerun.backends.experts import ClampedSwiglu
from forerun.layers.attention import translate_layer_windows
from forerun.layers.moe import MoEConfig
from forerun.models.architecture import Architecture
from forerun.models.families import llama, mixtral

WEIGHT_NAMES = replace(
    llama.WEIGHT_NAMES,
    modules={
        **llama.WEIGHT_NAMES.modules,
        "sinks": "layers.{}.self_attn",
        "router": "layers.{}.mlp.router",
        "experts": "layers.{}.mlp.experts",
    },
)

DecoderLayer = llama.DecoderLayer


def translate_config(config: Any) -> Architecture:
    attention = replace(llama.translate_biased_attention(config), has_sinks=True)
    experts = MoEConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        expert_count=config.num_local_experts,
        active_expert_count=config.num_experts_per_tok,
        # transformers 5.17 has no defaults for these keys.
        activation=ClampedSwiglu(
            getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        ),
        has_bias=True,
        fused_layout="interleaved",
    )
    layers = [
        mixtral.translate_layer(config, replace(attention, window=window), experts)
        for window in translate_layer_windows(config)
    ]
    return llama.translate_model(config, DecoderLayer, layers, WEIGHT_NAMES)


MODEL_TYPES = {"gpt_oss": translate_config}
