"""The parts of config.json that several kinds of draft head have."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.errors import ModelError, UnsupportedModelError
from forerun.layers.norms import NormConfig
from forerun.models.architecture import Architecture
from forerun.models.families import llama, parse_config, qwen3

_LLAMA_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "hidden_act", "rms_norm_eps", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "attention_bias", "mlp_bias"),
    *("partial_rotary_factor", "original_max_position_embeddings", "is_causal"),
    "attention_chunk_size",
)
# The types of the keys that transformers' config class doesn't check. Any of them may be null.
_KEY_TYPES: dict[str, type] = {
    **dict.fromkeys(("bias", "fusion_bias", "qkv_bias", "use_sliding_window"), bool),
    **dict.fromkeys(("causal", "is_causal", "sliding_window_non_causal"), bool),
    "sample_from_anchor": bool,
    **dict.fromkeys(("draft_vocab_size", "target_hidden_size", "num_target_layers"), int),
    "sliding_window": int,
    **dict.fromkeys(("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"), list),
    **dict.fromkeys(("target_layer_ids", "layer_types"), list),
    **dict.fromkeys(("eagle_config", "dflash_config", "transformer_layer_config"), dict),
}


def check_key_types(name: str, section: dict[str, Any]) -> None:
    """Checks the nested sections too. The string "false" would otherwise be true."""
    for key, expected_type in _KEY_TYPES.items():
        value = section.get(key)
        if value is not None and type(value) is not expected_type:
            reason = f"{key}={value!r:.40} has the wrong type; expected {expected_type.__name__}"
            raise ModelError(f"{name}: config.json: {reason}")
        if isinstance(value, dict):
            check_key_types(name, value)


@contextmanager
def translate_type_errors(name: str) -> Iterator[None]:
    """For the values that `check_key_types` doesn't cover."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise ModelError(f"{name}: config.json: a value has the wrong type: {error}") from error


def check_target_sizes(
    name: str,
    config: dict[str, Any],
    vocabulary_size: object,
    target_hidden_size: object,
    target: tuple[str, Architecture],
) -> None:
    """Reject a head that was made for another model than `target`."""
    target_name, target_architecture = target
    target_layer_count = len(target_architecture.layers)
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    base_model_name = verifier.get("name_or_path") or config.get("base_model_name_or_path")
    check_target(name, base_model_name, target_name)
    for quantity, expected, actual in (
        ("hidden size", target_hidden_size, target_architecture.hidden_size),
        ("vocabulary", vocabulary_size, target_architecture.vocabulary_size),
        (
            "layer count",
            config.get("num_target_layers", target_layer_count),
            target_layer_count,
        ),
    ):
        if expected != actual:
            raise ModelError(
                f"{name} was made for a {quantity} of {expected!r}, and this model's is {actual}"
            )


def parse_head_architecture(
    name: str,
    config: dict[str, Any],
    layer_config: dict[str, Any],
    tensor_names: Collection[str],
    is_eagle3: bool,
) -> Architecture:
    matches = (re.match(r"layers\.(\d+)\.", tensor_name) for tensor_name in tensor_names)
    layer_count = len({match[1] for match in matches if match})
    settings = {key: layer_config[key] for key in _LLAMA_KEYS if layer_config.get(key) is not None}
    if missing_keys := {"hidden_size", "num_attention_heads", "vocab_size"} - set(settings):
        raise ModelError(f"{name}: config.json lacks {min(missing_keys)}")
    scaling = settings.get("rope_scaling") or {}
    is_reference_layout = not is_eagle3 or config.get("architectures") == ["LlamaForCausalLM"]
    rope_type = scaling.get("type", scaling.get("rope_type")) if is_reference_layout else None
    if rope_type in ("linear", "dynamic"):
        settings["rope_theta"] = 10000.0  # The reference implementation's value.
    try:
        architecture = parse_config(name, "llama", settings | {"num_hidden_layers": layer_count})
    except UnsupportedModelError as error:
        raise ModelError(f"{name}: config.json: {error}") from error
    window = (
        layer_config.get("sliding_window") if layer_config.get("use_sliding_window", True) else None
    )
    layer_types = [*(layer_config.get("layer_types") or ()), *["sliding_attention"] * layer_count]
    if unknown_types := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise ModelError(
            f"{name}: config.json: layer_types has {min(unknown_types)!r}, not implemented"
        )
    has_qk_norm = "layers.0.self_attn.q_norm.weight" in tensor_names
    layers = []
    for layer, attention, layer_type in zip(
        architecture.layers, architecture.attention_configs, layer_types, strict=False
    ):
        qk_norm = NormConfig(attention.head_dim, layer.norm.epsilon)
        attention = replace(
            attention,
            window=window if window and layer_type == "sliding_attention" else None,
            qk_norm=qk_norm if has_qk_norm else None,
            has_qkv_bias=attention.has_qkv_bias or bool(layer_config.get("qkv_bias")),
        )
        layers.append(replace(layer, attention=attention))
    names = qwen3.WEIGHT_NAMES if has_qk_norm else llama.WEIGHT_NAMES
    return replace(architecture, layers=tuple(layers), names=replace(names, prefix=""))


def check_target(head_name: str, base_model_name: object, target_name: str) -> None:
    """Reject a head whose `base_model_name` is a different Hub model from `target_name`.

    Directory names are not compared. A Hub model may be mirrored, or renamed with a prefix.
    """
    names = [str(base_model_name or ""), target_name]
    if all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists() for name in names):
        shorter_name, longer_name = sorted((name.split("/")[1].lower() for name in names), key=len)
        if not longer_name.endswith(shorter_name):
            raise ModelError(f"{head_name} was made for {base_model_name}, not for {target_name}")
