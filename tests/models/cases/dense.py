"""Families whose layers are attention and one MLP."""

from models.family_case import LAYER_TYPES, FamilyCase, build_rope_parameters

QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
SCALING = {"factor": 8.0, "original_max_position_embeddings": 64}
YARN = build_rope_parameters("yarn", **SCALING)
COMMON = {"rms_norm_eps": 0.01, "rope_parameters": build_rope_parameters()}
BIASES = {"attention_bias": True, "mlp_bias": True}
POST_NORM_OP_COUNTS = [(14, 3)] * 2


def build_rope_overrides(rope_type, **settings):
    return {"rope_parameters": build_rope_parameters(rope_type, **settings)}


def build_longrope_overrides(threshold):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2], "long_factor": [1.5, 2, 3, 4, 6, 8]}
    overrides = build_rope_overrides("longrope", partial_rotary_factor=0.75, **factors)
    return overrides | {"original_max_position_embeddings": threshold}


CASES = {
    "llama": FamilyCase(
        variants={
            "biased": COMMON | BIASES | {"hidden_act": "relu"},
            "default": {},
            "tied": {"tie_word_embeddings": True},
            "odd heads": {"head_dim": 20, "num_key_value_heads": 1},
            "wide heads": {"head_dim": 128, "num_key_value_heads": 6},
            "linear": build_rope_overrides("linear", factor=3.0),
            "dynamic": build_rope_overrides("dynamic", factor=3.0),
            "yarn": {"rope_parameters": YARN},
            "llama3": build_rope_overrides(
                "llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALING
            ),
        }
    ),
    "mistral": FamilyCase(
        variants={
            "short window": COMMON | {"sliding_window": 7},
            "long window": {"sliding_window": 70},
        }
    ),
    "ministral": FamilyCase(
        variants={"windowed": COMMON | {"sliding_window": 7, "layer_types": LAYER_TYPES}}
    ),
    "ministral3": FamilyCase(
        variants={
            "scaled queries": COMMON
            | build_rope_overrides(
                "yarn", llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=0.7, **SCALING
            ),
            "windowed": {"sliding_window": 40, "max_position_embeddings": 262144},
        }
    ),
    "qwen2": FamilyCase(variants={"windowed": COMMON | QWEN_WINDOW, "default": {}}),
    "qwen3": FamilyCase(
        variants={"windowed": COMMON | QWEN_WINDOW | {"head_dim": 32, "attention_bias": True}}
    ),
    "gpt2": FamilyCase(
        variants={
            "rescaled": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80},
            "default": {},
            "unscaled": {"scale_attn_weights": False, "tie_word_embeddings": False},
        }
    ),
    "smollm3": FamilyCase(
        variants={
            "windowed": COMMON
            | BIASES
            | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
            "listed": {"no_rope_layers": [0, 1], "tie_word_embeddings": False},
        }
    ),
    "granite": FamilyCase(
        variants={
            "multipliers": COMMON
            | BIASES
            | {
                "embedding_multiplier": 12.0,
                "attention_multiplier": 0.1,
                "residual_multiplier": 0.22,
                "logits_scaling": 6.0,
            }
        },
        op_counts=[(12, 3)] * 2,
    ),
    "phi3": FamilyCase(
        variants={
            "partial": COMMON
            | build_rope_overrides("default", partial_rotary_factor=0.5)
            | {"sliding_window": 70},
            "short factors": build_longrope_overrides(256),
            "long factors": build_longrope_overrides(32),
        }
    ),
    "olmo2": FamilyCase(
        variants={
            "biased": COMMON | {"attention_bias": True},
            "one KV head": {"num_key_value_heads": 1},
        },
        op_counts=POST_NORM_OP_COUNTS,
    ),
    "olmo3": FamilyCase(
        variants={
            "windowed": {
                "rms_norm_eps": 0.01,
                "sliding_window": 9,
                "layer_types": LAYER_TYPES,
                "rope_parameters": {
                    "full_attention": YARN,
                    "sliding_attention": build_rope_parameters(rope_theta=300.0),
                },
            }
        },
        op_counts=POST_NORM_OP_COUNTS,
    ),
}
