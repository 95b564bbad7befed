"""Reads a causal model's config.json, and rejects unimplemented keys by name."""

from __future__ import annotations

import copy
from typing import Any

import transformers

from forerun.errors import ModelError
from forerun.weights.byte_order_marks import open_unmarked_directory
from forerun.weights.checkpoint import Checkpoint

# Given only text, these models compute the logits of the model that their `text_config` describes.
MULTIMODAL_TYPES = (
    "gemma3",
    "gemma4",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)
_SCALED_ROPE_TYPES = ("yarn", "dynamic", "linear")  # other types' configs state the scaled length


def load_config(checkpoint: Checkpoint) -> transformers.PreTrainedConfig:
    """Read no weights, so that an unusable model is rejected before they are downloaded."""
    checkpoint.check_quantization()
    settings = checkpoint.read_json("config.json")
    try:
        _check_model_type(settings.get("model_type"))
        config: transformers.PreTrainedConfig
        if checkpoint.is_gguf:
            config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        else:
            with open_unmarked_directory(checkpoint.directory) as directory:
                config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        check_causal(config)
        _check_rope_theta(settings, config)
    except Exception as error:  # transformers' config checks raise many types
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(f"{checkpoint.name}: config.json: {reason}") from error
    return config


def extract_text_config(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    """Return the config of the text model inside one of `MULTIMODAL_TYPES`, or else `config`."""
    if config.model_type not in MULTIMODAL_TYPES:
        return config
    text_config: Any = copy.copy(config.get_text_config(decoder=True))
    # Either config may declare it, and a stored LM head takes precedence over both.
    text_config.tie_word_embeddings = any(
        getattr(section, "tie_word_embeddings", False) for section in (config, text_config)
    )
    if config.model_type == "gemma3":
        text_config.final_logit_softcapping = None  # Only Gemma3ForCausalLM applies it.
    return text_config


def check_causal(config: transformers.PreTrainedConfig) -> None:
    """A KV cache is valid only if no position attends to a later one."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if config.is_encoder_decoder:
        raise ModelError(f"model type {config.model_type!r} is an encoder-decoder")
    text_config = config.get_text_config(decoder=True)
    bidirectional_values: dict[str, tuple[object, ...]] = {
        "is_causal": (False,),
        "use_bidirectional_attention": (True, "all"),
    }
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        bidirectional_values["is_decoder"] = (False,)
    for key, values in bidirectional_values.items():
        if (value := getattr(text_config, key, None)) in values:
            raise ModelError(f"{key}={value!r} (bidirectional attention) is not implemented")


def has_dynamic_rope(config: transformers.PreTrainedConfig) -> bool:
    """Whether the RoPE frequencies change with the sequence length."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    sections = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    return any(section.get("rope_type") == "dynamic" for section in sections)


def get_longrope_threshold(config: transformers.PreTrainedConfig) -> int | None:
    """The sequence length past which LongRoPE switches every position to its long factors."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_longrope = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"]) if is_longrope else None


def compute_context_length(config: Any, use_dynamic_rope: bool = True) -> int | None:
    """Return the context length after RoPE scaling, or None if the config states no limit.

    Without `use_dynamic_rope`, a dynamic model ends where its frequencies would start to change.
    """
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
    if not length or length < 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    # Gemma 3 scales its full-attention layers linearly, and `length` already includes that.
    scaled_types = ("yarn", "dynamic") if "full_attention" in rope else _SCALED_ROPE_TYPES
    rope = rope.get("full_attention") or rope
    rope_type = rope.get("rope_type")
    if rope_type not in scaled_types or (rope_type == "dynamic" and not use_dynamic_rope):
        return int(length)
    original_length = rope.get("original_max_position_embeddings") or length
    return int(max(length, original_length * (rope.get("factor") or 1)))


def _check_model_type(model_type: object) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if model_type not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL_TYPES):
        raise ModelError(f"model type {model_type!r} is not a causal model that transformers has")


def _check_rope_theta(settings: dict[str, Any], config: Any) -> None:
    """In transformers `rope_scaling` replaces `rope_parameters`, and drops its `rope_theta`."""
    if not settings.get("rope_scaling"):
        return
    stated_theta = (settings.get("rope_parameters") or {}).get("rope_theta")
    if stated_theta is not None and stated_theta != config.rope_parameters.get("rope_theta"):
        raise ModelError(
            f"rope_scaling overrides rope_parameters and drops its rope_theta={stated_theta}; "
            "move the entries of rope_scaling into rope_parameters"
        )
