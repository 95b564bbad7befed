"""Mistral: Llama's equations and weight names, without biases, over a sliding window.

transformers gives the model type "ministral" to a Mistral config that has `layer_types`.
Ministral 3 also scales each query by a function of its position.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.backends.base import QueryScaling
from forerun.layers.attention import translate_layer_windows
from forerun.layers.validation import check_positive_sizes
from forerun.models.architecture import Architecture
from forerun.models.families import llama

DecoderLayer = llama.DecoderLayer


def translate_mistral_config(config: Any) -> Architecture:
    return _translate_config(config, [config.sliding_window] * config.num_hidden_layers)


def translate_ministral_config(config: Any) -> Architecture:
    return _translate_config(config, translate_layer_windows(config))


def translate_ministral3_config(config: Any) -> Architecture:
    parameters = config.rope_parameters
    scaling = QueryScaling(
        parameters["llama_4_scaling_beta"], parameters["original_max_position_embeddings"]
    )
    check_positive_sizes(scaling.period)
    attention = llama.translate_attention(config)
    assert attention.rope
    rope = replace(attention.rope, query_scaling=scaling)
    attention = replace(attention, rope=rope, window=config.sliding_window)
    layers = [llama.translate_layer(config, attention)] * config.num_hidden_layers
    return llama.translate_model(config, DecoderLayer, layers)


def _translate_config(config: Any, windows: Sequence[int | None]) -> Architecture:
    attention = llama.translate_attention(config)
    layers = [llama.translate_layer(config, replace(attention, window=size)) for size in windows]
    return llama.translate_model(config, DecoderLayer, layers)


MODEL_TYPES = {
    "mistral": translate_mistral_config,
    "ministral": translate_ministral_config,
    "ministral3": translate_ministral3_config,
}
