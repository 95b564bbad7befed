"""For each GGUF architecture, a tiny model with only settings that the format records."""

import model_factories

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MULTIPLIERS = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
MULTIPLIERS |= {"residual_multiplier": 0.7, "logits_scaling": 2.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID_EXPERTS = QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
DELTA_NET |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0}
YARN["original_max_position_embeddings"] = 128
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LONGROPE = {"rope_type": "longrope", "rope_theta": 5000.0, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 4.0, 5.0]}
GEMMA4 = WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": 260}

# name: (the GGUF architecture, the model type, config overrides)
CASES = {
    "llama": ("llama", "llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 16384}),
    "llama_biased": ("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "mixtral": ("llama", "mixtral", EXPERTS),
    "mistral3": (
        "mistral3",
        "ministral3",
        {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
            | {"original_max_position_embeddings": 16, "factor": 32.0}
        },
    ),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", "granite", MULTIPLIERS),
    "granitemoe": ("granitemoe", "granitemoe", MULTIPLIERS | EXPERTS),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3vl": ("qwen3vl", "qwen3", {}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen35", "qwen3_5_text", DELTA_NET),
    "qwen35moe": ("qwen35moe", "qwen3_5_moe_text", DELTA_NET | HYBRID_EXPERTS),
    "qwen3next": ("qwen3next", "qwen3_next", DELTA_NET | HYBRID_EXPERTS),
    "phi3": ("phi3", "phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    "olmo2": ("olmo2", "olmo2", {}),
    "olmo3": ("olmo2", "olmo3", WINDOWS),
    "gemma2": ("gemma2", "gemma2", {"sliding_window": 8, "query_pre_attn_scalar": 16}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        {"sliding_window": 8, "query_pre_attn_scalar": 16, "num_hidden_layers": 6},
    ),
    "gemma4": (
        "gemma4",
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32},
    ),
    "gemma4_experts": (
        "gemma4",
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": (
        "gpt-oss",
        "gpt_oss",
        EXPERTS | {"sliding_window": 8, "rope_parameters": YARN | {"truncate": False}},
    ),
    "lfm2": (
        "lfm2",
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "gpt2": ("gpt2", "gpt2", {"n_embd": 64, "n_head": 4}),
}


def create_case_model(name, **overrides):
    _, model_type, settings = CASES[name]
    sizes = {} if model_type == "gpt2" else SIZES
    model = model_factories.create_random_model(model_type, **sizes | settings | overrides)
    model.set_attn_implementation("eager")  # SDPA ignores attention softcaps.
    return model
