"""Model families. Each module here is one, and is registered by its `MODEL_TYPES`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from forerun.errors import ModelError, UnsupportedModelError
from forerun.models.architecture import Architecture
from forerun.models.config import check_causal, extract_text_config, load_config
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.files import get_first_line

# The function that translates a transformers config, by its `model_type`.
FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    model_type: translate
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for model_type, translate in importlib.import_module(module.name).MODEL_TYPES.items()
}
# The keys of `per_layer_config` that each family reads.
_PER_LAYER_KEYS = {"gemma4_text": {"head_dim", "num_key_value_heads"}}


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    return build_architecture(checkpoint.name, load_config(checkpoint))


def build_architecture(name: str, config: transformers.PreTrainedConfig) -> Architecture:
    with _translate_config_errors(name):
        return translate_config(config)


def parse_config(name: str, family: str, settings: dict[str, Any]) -> Architecture:
    with _translate_config_errors(name):
        return translate_config(transformers.CONFIG_MAPPING[family].from_dict(settings))


@contextmanager
def _translate_config_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError:
        raise
    except Exception as error:  # transformers' config checks raise many types
        reason = " ".join(str(error).split()) or get_first_line(error)
        raise ModelError(f"{name}: config.json: {reason}") from error


def translate_config(config: transformers.PreTrainedConfig) -> Architecture:
    check_causal(config)
    config = extract_text_config(config)
    if config.model_type not in FAMILIES:
        families = ", ".join(sorted(FAMILIES))
        raise UnsupportedModelError(
            f"the model type {config.model_type!r} is not one of {families}"
        )
    _check_per_layer_config(config)
    architecture = FAMILIES[config.model_type](config)
    _check_cache_windows(config, architecture)
    return architecture


def _check_per_layer_config(config: Any) -> None:
    if not getattr(config, "is_heterogeneous", False):
        return
    keys = set(config.per_layer_attributes)
    if any(getattr(layer, "skip", None) for layer in config.per_layer_config):
        keys.add("skip")
    if keys := keys - _PER_LAYER_KEYS.get(config.model_type, set()):
        raise UnsupportedModelError(f"{min(keys)} in per_layer_config is not implemented")


def _check_cache_windows(config: Any, architecture: Architecture) -> None:
    """Reject window keys that the family's attention mask ignores.

    transformers' cache still applies them, so its prefill and decode passes would disagree.
    """
    windows = [attention.window for attention in architecture.attention_configs]
    layer_types = getattr(config, "layer_types", None)
    window_keys = {
        "sliding_attention": "sliding_window",
        "chunked_attention": "attention_chunk_size",
    }
    for layer_type, key in window_keys.items():
        size: Any = getattr(config, key, None)
        is_active = size is not None and (layer_types is None or layer_type in layer_types)
        if is_active and size < architecture.context_length and size not in windows:
            raise ModelError(
                f"{key}={size} is not part of the model type {config.model_type!r}; "
                "remove the key, or correct model_type"
            )
