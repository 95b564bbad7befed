"""Translates a GGUF file's metadata into a transformers config.

What the metadata leaves out has the value that llama.cpp assumes for the architecture. A key of
the architecture that isn't translated is refused by name.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from forerun.errors import ModelError
from forerun.weights.gguf.file import GgufFile
from forerun.weights.gguf.metadata import Metadata

Config = dict[str, Any]
_SSM_KEYS = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def translate_metadata(file: GgufFile) -> Config:
    architecture = file.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        supported_names = ", ".join(sorted(ARCHITECTURES))
        raise ModelError(f"the architecture {architecture!r:.40} is not one of {supported_names}")
    for key in file.metadata:
        if "hadamard" in key:
            raise ModelError(f"{key} (rotated weights) is not implemented")
    if "token_embd.weight" not in file.tensors:
        raise ModelError("the tensor token_embd.weight is missing")
    metadata = Metadata(file, architecture)
    config = ARCHITECTURES[architecture](metadata)
    metadata.reject_unused_keys()
    return config | {
        "vocab_size": file.tensors["token_embd.weight"].byte_shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # A config class's defaults are ids of another vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _translate_decoder(metadata: Metadata, model_type: str) -> Config:
    hidden_size = metadata.get("embedding_length")
    head_count = metadata.get("attention.head_count")
    if not head_count:
        raise ModelError("attention.head_count is 0")
    head_dim = metadata.get_head_size("attention.key_length", default=hidden_size // head_count)
    kv_head_counts = metadata.get_per_layer("attention.head_count_kv", default=[head_count])
    return {
        "model_type": model_type,
        "num_hidden_layers": metadata.layer_count,
        "max_position_embeddings": metadata.get("context_length"),
        "hidden_size": hidden_size,
        "intermediate_size": metadata.get_per_layer("feed_forward_length", default=[1])[0],
        "num_attention_heads": head_count,
        "num_key_value_heads": max(kv_head_counts),
        "head_dim": head_dim,
        "rms_norm_eps": metadata.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _translate_rope(metadata, head_dim),
        "attention_bias": "blk.0.attn_output.bias" in metadata.file.tensors,
    }


def _translate_rope(metadata: Metadata, head_dim: int) -> Config:
    rope: Config = {
        "rope_type": "default",
        "rope_theta": metadata.get("rope.freq_base", float, 1e4),
    }
    rotary_dim = metadata.get_head_size("rope.dimension_count", default=head_dim)
    if rotary_dim != head_dim:
        rope["partial_rotary_factor"] = (rotary_dim + 1e-6) / head_dim  # The product is floored.
    original_length = metadata.get("rope.scaling.original_context_length", default=None)
    rope |= _translate_rope_scaling(metadata, original_length)
    if long_factors := metadata.read_vector("rope_factors_long.weight"):
        rope |= {
            "rope_type": "longrope",
            "long_factor": long_factors,
            "short_factor": metadata.read_vector("rope_factors_short.weight"),
            "attention_factor": metadata.get("rope.scaling.attn_factor", float, 1.0),
            "original_max_position_embeddings": original_length,
        }
    elif factors := metadata.read_vector("rope_freqs.weight"):
        rope |= _identify_rope_factors(np.array(factors), rope, rotary_dim)
    return rope


def _translate_rope_scaling(metadata: Metadata, original_length: int | None) -> Config:
    scaling_type = metadata.get("rope.scaling.type", str, "linear")
    if scaling_type not in ("none", "linear", "yarn", "longrope"):
        raise ModelError(f"rope.scaling.type={scaling_type!r:.40} is not implemented")
    legacy_factor = metadata.get("rope.scale_linear", float, 1.0)
    factor = metadata.get("rope.scaling.factor", float, legacy_factor) or 1.0
    metadata.ignore_keys("rope.scaling.finetuned")
    if scaling_type == "linear" and factor != 1:
        return {"rope_type": "linear", "factor": factor}
    if scaling_type != "yarn":
        return {}
    # The converter stores transformers' `attention_factor` or vLLM's `attn_factor` here, which
    # differ in meaning. llama.cpp computes the value from `factor` instead.
    metadata.ignore_keys("rope.scaling.yarn_attn_factor")
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_length or metadata.get("context_length"),
        "truncate": metadata.get("rope.scaling.yarn_truncate", bool, True),
    }
    for name in ("beta_fast", "beta_slow"):
        if value := metadata.get(f"rope.scaling.yarn_{name}", float, None):
            scaling[name] = value
    return scaling


def _identify_rope_factors(factors: np.ndarray, rope: Config, rotary_dim: int) -> Config:
    """Recover the scaling from which the converter computed a divisor for each frequency."""
    if len(factors) == rotary_dim // 2 and rope["rope_type"] == "default" and rope["rope_theta"]:
        rotated_count = int((factors == 1).sum())
        if rotated_count and (factors[rotated_count:] > 1e29).all():
            fraction = (rotated_count + 1e-6) / len(factors)
            return {"rope_type": "proportional", "partial_rotary_factor": min(fraction, 1.0)}
        frequencies = rope["rope_theta"] ** -(np.arange(len(factors)) / len(factors))
        smoothing = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clip(0, 1)
        factor = float(factors[-1])
        if factor >= 1 and np.allclose(1 / factors, (1 - smoothing) / factor + smoothing, 1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            }
    raise ModelError("rope_freqs.weight holds a RoPE scaling that is not implemented")


def _translate_windows(metadata: Metadata, period: int, default_window: int = 0) -> Config:
    """By default, the last of every `period` layers has full attention."""
    window = metadata.get("attention.sliding_window", default=default_window)
    pattern = metadata.get_layer_pattern("attention.sliding_window_pattern", period)
    return {
        "sliding_window": window or None,
        "layer_types": [
            "sliding_attention" if window and is_windowed else "full_attention"
            for is_windowed in pattern
        ],
    }


def _split_rope_by_layer_type(metadata: Metadata, config: Config, window_theta: float) -> Config:
    """Windowed layers have no scaling."""
    theta = metadata.get("rope.freq_base_swa", float, window_theta)
    sections = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": {"rope_type": "default", "rope_theta": theta},
    }
    return config | {"rope_parameters": sections}


def _translate_experts(metadata: Metadata, count_key: str) -> Config:
    return {
        count_key: metadata.get("expert_count"),
        "num_experts_per_tok": metadata.get("expert_used_count"),
    }


def _translate_llama(metadata: Metadata) -> Config:
    """Mistral and Mixtral have this architecture too, and their files record no window."""
    config = _translate_decoder(metadata, "llama")
    if metadata.get("expert_count", default=0):
        experts = _translate_experts(metadata, "num_local_experts")
        return config | experts | {"model_type": "mixtral", "sliding_window": None}
    return config | {"mlp_bias": "blk.0.ffn_down.bias" in metadata.file.tensors}


def _translate_smollm3(metadata: Metadata) -> Config:
    pattern = metadata.get_layer_pattern("attention.rope_pattern", 4)
    return _translate_decoder(metadata, "smollm3") | {"no_rope_layers": list(map(int, pattern))}


def _translate_mistral3(metadata: Metadata) -> Config:
    config: Config = _translate_decoder(metadata, "mistral") | {"sliding_window": None}
    rope = config["rope_parameters"]
    if rope["rope_type"] != "yarn":
        return config
    rope["llama_4_scaling_beta"] = metadata.get("attention.temperature_scale", float, 0.0)
    if multiplier := metadata.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return config | {"model_type": "ministral3"}


def _translate_granite(metadata: Metadata, model_type: str = "granite") -> Config:
    config = _translate_decoder(metadata, model_type)
    if model_type == "granitemoe":
        config |= _translate_experts(metadata, "num_local_experts")
    if not metadata.get("rope.scaling.finetuned", bool, True):
        raise ModelError("rope.scaling.finetuned=False (no RoPE) is not implemented")
    # Granite 4's attention-only models keep these keys of the hybrid ones, without the tensors.
    metadata.ignore_keys("expert_shared_feed_forward_length", *(f"ssm.{key}" for key in _SSM_KEYS))
    default_scale = config["head_dim"] ** -0.5
    return config | {
        "attention_multiplier": metadata.get("attention.scale", float, default_scale),
        "embedding_multiplier": metadata.get("embedding_scale", float, 1.0),
        "residual_multiplier": metadata.get("residual_scale", float, 1.0),
        "logits_scaling": metadata.get("logit_scale", float),
    }


def _translate_phi3(metadata: Metadata) -> Config:
    config = _translate_decoder(metadata, "phi3")
    original_length = config["rope_parameters"].get("original_max_position_embeddings")
    return config | {
        "sliding_window": metadata.get("attention.sliding_window", default=0) or None,
        "original_max_position_embeddings": original_length or config["max_position_embeddings"],
    }


def _translate_olmo(metadata: Metadata) -> Config:
    config = _translate_decoder(metadata, "olmo2")
    if config["rope_parameters"]["rope_type"] == "yarn":
        # Earlier converters stored OLMo 3's `attention_factor` under LongRoPE's key.
        attention_factor = metadata.get("rope.scaling.attn_factor", float, 1.0)
        if attention_factor != 1:
            config["rope_parameters"]["attention_factor"] = attention_factor
    windows = _translate_windows(metadata, 4)
    if not windows["sliding_window"]:
        return config
    theta = config["rope_parameters"]["rope_theta"]
    return _split_rope_by_layer_type(metadata, config, theta) | windows | {"model_type": "olmo3"}


def _translate_gemma2(metadata: Metadata) -> Config:
    config = _translate_decoder(metadata, "gemma2") | _translate_windows(metadata, 2, 4096)
    return config | {
        "attn_logit_softcapping": metadata.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": metadata.get("final_logit_softcapping", float, 30.0) or None,
        "query_pre_attn_scalar": _infer_query_scalar(config, layer_count_of_27b=46),
    }


def _translate_gemma3(metadata: Metadata, model_type: str = "gemma3_text") -> Config:
    config = _translate_decoder(metadata, model_type) | _translate_windows(metadata, 6)
    config["final_logit_softcapping"] = metadata.get("final_logit_softcapping", float, 0) or None
    if model_type == "gemma3_text":
        config["query_pre_attn_scalar"] = _infer_query_scalar(config, layer_count_of_27b=62)
    return _split_rope_by_layer_type(metadata, config, 1e4)


def _infer_query_scalar(config: Config, layer_count_of_27b: int) -> int:
    """Gemma's files omit it. Only the 27B models' differs from the head size."""
    if config["num_hidden_layers"] == layer_count_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _translate_gemma4(metadata: Metadata) -> Config:
    config = _translate_gemma3(metadata, "gemma4_text")
    kv_head_counts = dict(
        zip(config["layer_types"], metadata.get_per_layer("attention.head_count_kv"), strict=True)
    )
    window_head_dim = metadata.get_head_size("attention.key_length_swa")
    if metadata.get("rope.dimension_count_swa", default=window_head_dim) != window_head_dim:
        raise ModelError("rope.dimension_count_swa below the head size is not implemented")
    shared_count = metadata.get("attention.shared_kv_layers", default=0)
    tensors = metadata.file.tensors
    config |= {
        "head_dim": window_head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_head_counts.get("sliding_attention", 1),
        "num_global_key_value_heads": kv_head_counts.get("full_attention"),
        "attention_k_eq_v": any(
            f"blk.{index}.attn_k.weight" in tensors and f"blk.{index}.attn_v.weight" not in tensors
            for index in range(metadata.layer_count - shared_count)
        ),
        "num_kv_shared_layers": shared_count,
        "use_double_wide_mlp": len(set(metadata.get_per_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", default=0),
        "vocab_size_per_layer_input": tensors["token_embd.weight"].byte_shape[0],
        "moe_intermediate_size": metadata.get("expert_feed_forward_length", default=None),
    }
    if expert_count := metadata.get("expert_count", default=0):
        config["enable_moe_block"] = True
        config |= {"num_experts": expert_count, "top_k_experts": metadata.get("expert_used_count")}
    return config


def _translate_qwen_experts(metadata: Metadata) -> Config:
    return _translate_experts(metadata, "num_experts") | {
        "moe_intermediate_size": metadata.get("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _translate_qwen3_moe(metadata: Metadata) -> Config:
    return _translate_decoder(metadata, "qwen3_moe") | _translate_qwen_experts(metadata)


def _translate_qwen3_5(metadata: Metadata, model_type: str = "qwen3_5_text") -> Config:
    config = _translate_decoder(metadata, model_type)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if model_type == "qwen3_5_moe_text":
        config |= _translate_qwen_experts(metadata)
        shared_size = metadata.get("expert_shared_feed_forward_length")
        config["shared_expert_intermediate_size"] = shared_size
    period = metadata.get("full_attention_interval", default=4) or 1
    pattern = metadata.get_layer_pattern("attention.recurrent_layers", period)
    value_head_count = metadata.get("ssm.time_step_rank")
    return config | {
        "layer_types": ["linear_attention" if entry else "full_attention" for entry in pattern],
        "linear_conv_kernel_dim": metadata.get("ssm.conv_kernel"),
        "linear_key_head_dim": metadata.get("ssm.state_size"),
        "linear_num_key_heads": metadata.get("ssm.group_count"),
        "linear_num_value_heads": value_head_count,
        "linear_value_head_dim": metadata.get("ssm.inner_size") // max(value_head_count, 1),
    }


def _translate_gpt_oss(metadata: Metadata) -> Config:
    config = _translate_decoder(metadata, "gpt_oss") | _translate_windows(metadata, 2)
    if config["rope_parameters"]["rope_type"] == "yarn":  # Earlier converters omit the key.
        truncate = metadata.get("rope.scaling.yarn_truncate", bool, False)
        config["rope_parameters"]["truncate"] = truncate
    config["intermediate_size"] = metadata.get("expert_feed_forward_length")
    return config | _translate_experts(metadata, "num_local_experts")


def _translate_lfm2(metadata: Metadata) -> Config:
    config = _translate_decoder(metadata, "lfm2")
    kv_head_counts = metadata.get_per_layer("attention.head_count_kv")
    return config | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_head_counts],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": metadata.get("shortconv.l_cache"),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in metadata.file.tensors),
        "block_auto_adjust_ff_dim": False,
    }


def _translate_gpt2(metadata: Metadata) -> Config:
    return {
        "model_type": "gpt2",
        "n_layer": metadata.layer_count,
        "n_positions": metadata.get("context_length"),
        "n_embd": metadata.get("embedding_length"),
        "n_inner": metadata.get("feed_forward_length"),
        "n_head": metadata.get("attention.head_count"),
        "layer_norm_epsilon": metadata.get("attention.layer_norm_epsilon", float),
    }


ARCHITECTURES: dict[str, Callable[[Metadata], Config]] = {
    "gemma2": _translate_gemma2,
    "gemma3": _translate_gemma3,
    "gemma4": _translate_gemma4,
    "gpt-oss": _translate_gpt_oss,
    "gpt2": _translate_gpt2,
    "granite": _translate_granite,
    "granitemoe": partial(_translate_granite, model_type="granitemoe"),
    "lfm2": _translate_lfm2,
    "llama": _translate_llama,
    "mistral3": _translate_mistral3,
    "olmo2": _translate_olmo,
    "phi3": _translate_phi3,
    "qwen2": partial(_translate_decoder, model_type="qwen2"),
    "qwen3": partial(_translate_decoder, model_type="qwen3"),
    "qwen35": _translate_qwen3_5,
    "qwen35moe": partial(_translate_qwen3_5, model_type="qwen3_5_moe_text"),
    "qwen3moe": _translate_qwen3_moe,
    "qwen3vl": partial(_translate_decoder, model_type="qwen3"),
    # The converter splits its fused projections, which leaves Qwen3.5's layer.
    "qwen3next": partial(_translate_qwen3_5, model_type="qwen3_5_moe_text"),
    "smollm3": _translate_smollm3,
}
